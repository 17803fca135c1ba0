//! The runtimes under test: with and without the code generator, between guard pages and over
//! poisoned memory.

use std::sync::Arc;

use pleach_graph::{Graph, Value};
use pleach_harness::Subject;
use pleach_kernel::{Runtime, Schedule};
use pleach_runtime_cpu::{CpuOptions, CpuRuntime};

pub type Case = pleach_harness::Case<Cpu>;

pub struct Cpu;

pub fn runtime(jit: bool) -> CpuRuntime {
    let options = CpuOptions { threads: Some(3), pool: None, jit, guard_pages: true, poison: true };
    CpuRuntime::new(options).unwrap()
}

impl Subject for Cpu {
    fn runtimes() -> Vec<Arc<dyn Runtime>> {
        vec![Arc::new(runtime(true)), Arc::new(runtime(false))]
    }

    fn enlarged(best: &Schedule) -> Option<Schedule> {
        let name = format!("{}/p/s", best.name);
        name.starts_with("jit/").then(|| Schedule { name, ..best.clone() })
    }
}

/// Checks the graph that `build` makes, with random inputs.
#[track_caller]
pub fn check(build: impl for<'g> FnOnce(&'g Graph) -> Vec<Value<'g>>) {
    Case::new(&[], build).check();
}
