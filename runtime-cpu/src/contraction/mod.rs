//! Schedules for contraction kernels.

use pleach_graph::Sizes;
use pleach_kernel::{Kernel, RuntimeError, Schedule};

use crate::launch::Launcher;
use crate::machine::Machine;

pub(crate) fn schedules(_: &Machine, _: &Kernel, _: &Sizes) -> Vec<Schedule> {
    Vec::new()
}

pub(crate) fn compile(
    _: &Machine,
    _: &Kernel,
    schedule: &Schedule,
) -> Result<Box<dyn Launcher>, RuntimeError> {
    Err(RuntimeError::Compile(format!("there is no schedule {:?}", schedule.name)))
}
