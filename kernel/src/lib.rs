//! The kernel IR and runtime interface of Pleach.
