//! The runtimes under test.

use pleach_graph::{DType, Dag, DeviceKind};
use pleach_kernel::Runtime;
use pleach_runtime_cpu::{CpuOptions, CpuRuntime};

/// With a page that faults beside each buffer, and an odd number of threads.
pub fn guarded_cpu(avx512: bool) -> CpuRuntime {
    let options = CpuOptions {
        threads: Some(3),
        avx512,
        guard_pages: true,
        poison: true,
        ..Default::default()
    };
    CpuRuntime::new(options).unwrap()
}

/// Whether the device may lack what `dag` needs: `f64` is optional on a GPU.
pub fn may_refuse(runtime: &dyn Runtime, dag: &Dag) -> bool {
    runtime.info().kind == DeviceKind::Wgpu
        && dag.nodes().any(|(_, node)| node.ty.dtype == DType::F64)
}

/// The best adapter, with all its features or with WebGPU's defaults. With none, the test says that
/// it is skipped, except under `CI=true`.
#[cfg(feature = "wgpu")]
pub fn gpu(webgpu_limits: bool) -> Option<pleach_runtime_wgpu::WgpuRuntime> {
    use pleach_runtime_wgpu::{GpuOptions, WgpuRuntime, adapters};
    use std::io::Write;

    if adapters().is_empty() && !std::env::var("CI").is_ok_and(|ci| ci == "true") {
        // The test runner hides what `eprintln!` writes.
        _ = writeln!(std::io::stderr(), "GPU test skipped: no adapter");
        return None;
    }
    let options = GpuOptions::default().webgpu_limits(webgpu_limits).validation(true);
    Some(WgpuRuntime::open(&options).unwrap())
}
