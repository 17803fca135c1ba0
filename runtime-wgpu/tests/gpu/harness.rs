//! The devices under test: one with all that the adapter has, and one with WebGPU's defaults.

use std::sync::{Arc, LazyLock};

use pleach_fusion::lower;
use pleach_graph::{Graph, Sizes, Value};
use pleach_harness::Subject;
use pleach_kernel::{Launch, Runtime};
use pleach_runtime_wgpu::{GpuError, GpuOptions, WgpuRuntime};

/// A case that runs on both devices.
pub type Case = pleach_harness::Case<Both>;

/// A case that runs on the device with every feature.
pub type FullCase = pleach_harness::Case<Full>;

/// A case that runs on the device with WebGPU's limits.
pub type LimitedCase = pleach_harness::Case<Limited>;

pub struct Both;
pub struct Full;
pub struct Limited;

/// A device of the test's own, or none if the machine has no adapter.
pub fn open(options: GpuOptions) -> Option<WgpuRuntime> {
    match WgpuRuntime::open(&options) {
        Err(GpuError::NoSuchAdapter { selector: None, .. })
            if !std::env::var("CI").is_ok_and(|ci| ci == "true") =>
        {
            // The test runner hides what `eprintln!` writes.
            let _ = std::io::Write::write_all(
                &mut std::io::stderr(),
                b"GPU tests skipped: no adapter\n",
            );
            None
        }
        opened => Some(opened.unwrap()),
    }
}

fn shared(webgpu_limits: bool) -> Vec<Arc<dyn Runtime>> {
    let runtime = open(GpuOptions::default().webgpu_limits(webgpu_limits));
    runtime.into_iter().map(|runtime| Arc::new(runtime) as _).collect()
}

impl Subject for Full {
    fn runtimes() -> Vec<Arc<dyn Runtime>> {
        static DEVICE: LazyLock<Vec<Arc<dyn Runtime>>> = LazyLock::new(|| shared(false));
        DEVICE.clone()
    }
}

impl Subject for Limited {
    fn runtimes() -> Vec<Arc<dyn Runtime>> {
        static DEVICE: LazyLock<Vec<Arc<dyn Runtime>>> = LazyLock::new(|| shared(true));
        DEVICE.clone()
    }
}

impl Subject for Both {
    fn runtimes() -> Vec<Arc<dyn Runtime>> {
        [Full::runtimes(), Limited::runtimes()].concat()
    }
}

/// A launch of the graph that `build` makes, by its most promising schedule. The graph must read its
/// inputs in the order in which it declares them.
pub fn launch(
    runtime: &dyn Runtime,
    inputs: &[usize],
    output: usize,
    build: impl for<'g> FnOnce(&'g Graph) -> Value<'g>,
) -> Launch {
    let graph = Graph::new();
    graph.output("y", build(&graph));
    let kernel = lower(&graph.finish().unwrap()).unwrap().kernel;
    let schedule = &runtime.schedules(&kernel, &Sizes::default()).unwrap()[0];
    Launch {
        compiled: runtime.compile(&kernel, schedule).unwrap(),
        inputs: inputs.to_vec(),
        outputs: vec![output],
    }
}

/// Whether the device with every feature computes in `f64`.
pub fn has_f64() -> bool {
    let features = |runtime: &Arc<dyn Runtime>| {
        let runtime: &dyn std::any::Any = &**runtime;
        runtime.downcast_ref::<WgpuRuntime>().unwrap().device().features()
    };
    Full::runtimes()
        .iter()
        .map(features)
        .any(|features| features.contains(wgpu::Features::SHADER_F64))
}
