//! Each family of schedules against the reference interpreter, on the best adapter. Small kernels are
//! offered only one schedule, so the tests spell out the others.

mod attention;
mod contraction;
pub(crate) mod harness;
mod map_reduce;
