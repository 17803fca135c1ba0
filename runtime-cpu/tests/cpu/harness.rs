//! The runtimes under test: the code generator with each instruction set that the processor has, and
//! the evaluator, between guard pages and over poisoned memory.

use std::sync::Arc;

use pleach_graph::{Graph, Sizes, Value};
use pleach_harness::Subject;
use pleach_kernel::{Kernel, Runtime, Schedule};
use pleach_runtime_cpu::{CpuOptions, CpuRuntime};

pub type Case = pleach_harness::Case<Cpu>;

pub struct Cpu;

pub fn guarded() -> CpuOptions {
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

    /// With no cache, every kernel is large enough to prefetch its inputs and stream its outputs.
    fn enlarged(best: &Schedule, kernel: &Kernel, sizes: &Sizes) -> Option<Schedule> {
        best.name.starts_with("jit/").then(|| {
            let uncached = CpuRuntime::new(CpuOptions { cache_bytes: Some(0), ..guarded() });
            uncached.unwrap().schedules(kernel, sizes).unwrap().remove(0)
        })
    }
}

/// Checks the graph that `build` makes, with random inputs.
#[track_caller]
pub fn check(build: impl for<'g> FnOnce(&'g Graph) -> Vec<Value<'g>>) {
    Case::new(&[], build).check();
}
