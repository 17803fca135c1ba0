//! The runtimes under test: the code generator with each instruction set that the processor has, and
//! the evaluator, between guard pages and over poisoned memory.

use std::sync::Arc;

use pleach_graph::{Graph, Value};
use pleach_harness::Subject;
use pleach_kernel::{Runtime, Schedule};
use pleach_runtime_cpu::{CpuOptions, CpuRuntime};

pub type Case = pleach_harness::Case<Cpu>;

pub struct Cpu;

fn guarded() -> CpuOptions {
    CpuOptions { threads: Some(3), guard_pages: true, poison: true, ..CpuOptions::default() }
}

pub fn runtime(jit: bool) -> CpuRuntime {
    CpuRuntime::new(CpuOptions { jit, ..guarded() }).unwrap()
}

impl Subject for Cpu {
    fn runtimes() -> Vec<Arc<dyn Runtime>> {
        let narrower = CpuRuntime::new(CpuOptions { avx512: false, ..guarded() }).unwrap();
        let mut runtimes: Vec<Arc<dyn Runtime>> =
            vec![Arc::new(narrower), Arc::new(runtime(true)), Arc::new(runtime(false))];
        runtimes.dedup_by(|a, b| a.info().configuration == b.info().configuration);
        runtimes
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
