//! Tensors, op graphs and the reference interpreter of Pleach.
