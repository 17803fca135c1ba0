//! Kernel table, tuner, planner and executor of Pleach.
