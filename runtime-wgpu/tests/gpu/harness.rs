//! The devices under test: one with all that the adapter has, and one with WebGPU's defaults.

use std::sync::{Arc, LazyLock};

use pleach_fusion::lower;
use pleach_graph::{Graph, Sizes, Value};
use pleach_harness::Subject;
use pleach_kernel::{Launch, Runtime};
use pleach_runtime_wgpu::{GpuError, GpuOptions, WgpuRuntime};

/// A case that runs on the device with every feature.
pub type FullCase = pleach_harness::Case<Full>;

/// A case that runs on the device with WebGPU's limits.
pub type LimitedCase = pleach_harness::Case<Limited>;

pub struct Both;
pub struct Full;
pub struct Limited;

/// Devices as an application would open them.
pub struct OwnDevices {
    pub plain: (wgpu::Device, wgpu::Queue),
    pub without_compute: (wgpu::Device, wgpu::Queue),
    /// With limits that small tensors pass.
    pub cramped: (wgpu::Device, wgpu::Queue),
    /// For a test to destroy.
    pub doomed: (wgpu::Device, wgpu::Queue),
}

/// They are opened before any runtime and kept, since the runtimes' lock on the drivers is private.
pub static OWN_DEVICES: LazyLock<Option<OwnDevices>> = LazyLock::new(|| {
    open_now(GpuOptions::default())?;
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::PRIMARY,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let open = |required_limits| {
        let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
        let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
        pollster::block_on(adapter.request_device(&descriptor)).unwrap()
    };
    Some(OwnDevices {
        plain: open(wgpu::Limits::default()),
        without_compute: open(wgpu::Limits::downlevel_webgl2_defaults()),
        cramped: open(wgpu::Limits {
            max_storage_buffer_binding_size: 16 << 10,
            max_buffer_size: 4 << 20,
            max_compute_workgroups_per_dimension: 9,
            max_compute_invocations_per_workgroup: 128,
            ..Default::default()
        }),
        doomed: open(wgpu::Limits::default()),
    })
});

/// A runtime of the test's own, or none if the machine has no adapter.
pub fn open(options: GpuOptions) -> Option<WgpuRuntime> {
    OWN_DEVICES.as_ref().and_then(|_| open_now(options))
}

fn open_now(options: GpuOptions) -> Option<WgpuRuntime> {
    match WgpuRuntime::open(&options) {
        Err(GpuError::NoSuchAdapter { selector: None, .. }) => {
            skip("no adapter");
            None
        }
        opened => Some(opened.unwrap()),
    }
}

/// Says why a test does nothing. In CI that is a failure.
pub fn skip(cause: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "CI must run every test: {cause}");
    // The test runner hides what `eprintln!` writes.
    let line = format!("GPU tests skipped: {cause}\n");
    let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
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
    launch_at(runtime, &Sizes::default(), inputs, output, build)
}

/// The same, by the most promising schedule at `sizes`.
pub fn launch_at(
    runtime: &dyn Runtime,
    sizes: &Sizes,
    inputs: &[usize],
    output: usize,
    build: impl for<'g> FnOnce(&'g Graph) -> Value<'g>,
) -> Launch {
    let graph = Graph::new();
    graph.output("y", build(&graph));
    let kernel = lower(&graph.finish().unwrap()).unwrap().kernel;
    let schedule = runtime.schedules(&kernel, sizes).unwrap().remove(0);
    Launch {
        compiled: runtime.compile(&kernel, &schedule).unwrap(),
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
