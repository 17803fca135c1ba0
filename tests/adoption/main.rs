//! Users' kernels, through the public API.

mod breaking_values;
mod faults;
mod features;
mod feed;
mod guards;
#[cfg(feature = "wgpu")]
mod manifests;
mod rewrites;
#[cfg(feature = "wgpu")]
mod scaffolds;
mod swapping;
#[cfg(feature = "wgpu")]
mod wgsl;

use pleach::{
    CpuCall, DType, Engine, EngineBuilder, Fusion, Graph, Kernel, Pattern, Placement, Program,
    Shape, Tensor, TuningMode,
};

fn builder() -> EngineBuilder {
    Engine::builder()
        .placement(Placement::Cpu)
        .fusion(Fusion::Adopted)
        .threads(2)
        .tuning(TuningMode::Blocking)
        .strict(true)
}

fn engine() -> Engine {
    builder().build().unwrap()
}

/// An engine on a GPU. Without one the test is skipped, except in CI.
#[cfg(feature = "wgpu")]
fn gpu_engine(builder: EngineBuilder) -> Option<Engine> {
    let engine = builder.placement(Placement::Wgpu).build().map_err(|error| error.to_string());
    let opened = engine.and_then(|engine| {
        engine.device(pleach::DeviceKind::Wgpu).map(|_| engine).map_err(|error| error.to_string())
    });
    if let Err(why) = &opened {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "CI needs a GPU: {why}");
        eprintln!("skipped: {why}");
    }
    opened.ok()
}

fn relu_add() -> Pattern {
    Pattern::new(|[a, b]| (a + b).relu()).unwrap()
}

/// Unlike `f32::max`, it keeps a NaN.
fn relu(x: f32) -> f32 {
    if x < 0.0 { 0.0 } else { x }
}

/// Computes the first `count` elements of `relu(a + b)`.
fn relu_add_first(call: &CpuCall<'_>, count: usize) {
    let (a, b) = (call.input::<f32>(0), call.input::<f32>(1));
    for (y, (a, b)) in call.output::<f32>(0).iter_mut().zip(a.iter().zip(b)).take(count) {
        *y = relu(a + b);
    }
}

/// A right kernel for `relu(a + b)` that calls `note` at each run.
fn relu_add_kernel(name: &str, note: impl Fn() + Send + Sync + 'static) -> Kernel {
    Kernel::cpu(name, relu_add(), move |call| {
        note();
        relu_add_first(call, usize::MAX);
    })
}

/// `y = -relu(a + b)`.
fn graph(shape: impl Into<Shape> + Clone) -> Graph {
    let g = Graph::new();
    let [a, b] = ["a", "b"].map(|name| g.input(name, DType::F32, shape.clone()));
    g.output("y", -(a + b).relu());
    g
}

/// Small multiples of a quarter, so that sums and products of them are exact.
fn values(shape: &[usize], seed: usize) -> Tensor {
    Tensor::from_fn(shape, |i| ((i * (2 * seed + 5) + seed) % 13) as f32 / 4.0 - 1.5)
}

fn floats(tensor: &Tensor) -> &[f32] {
    tensor.as_slice().unwrap()
}

/// Runs a program of [`graph`], and checks every element.
fn run(program: &Program, shape: &[usize]) {
    let (a, b) = (values(shape, 0), values(shape, 1));
    let outputs = program.run([("a", &a), ("b", &b)]).unwrap();
    let expected: Vec<_> = floats(&a).iter().zip(floats(&b)).map(|(a, b)| -relu(a + b)).collect();
    assert_eq!(floats(&outputs["y"]), expected);
}

/// The adopted kernels that the newest plan runs.
fn serving(program: &Program) -> Vec<String> {
    let regions = program.explain().unwrap().regions.into_iter();
    regions
        .flat_map(|mut r| r.choice.map(|c| r.arms.swap_remove(c.arm).adopted))
        .flatten()
        .collect()
}

#[track_caller]
fn refusal(kernel: Kernel) -> String {
    let engine = engine();
    let error = engine.adopt(kernel.pinned()).unwrap_err();
    assert!(engine.kernels().is_empty());
    error.to_string()
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
}

const NONE: [&str; 0] = [];
