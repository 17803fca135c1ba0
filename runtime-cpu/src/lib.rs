//! The CPU runtime of Pleach.
