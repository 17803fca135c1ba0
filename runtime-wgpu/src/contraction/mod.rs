//! Schedules for contraction.

use pleach_graph::Sizes;
use pleach_kernel::{Kernel, Schedule};

use crate::caps::Caps;
use crate::program::Program;

pub(crate) fn schedules(_kernel: &Kernel, _sizes: &Sizes, _caps: &Caps) -> Vec<Schedule> {
    Vec::new()
}

pub(crate) fn generate(_kernel: &Kernel, _name: &str, _caps: &Caps) -> Option<Program> {
    None
}
