//! Adopts a WGSL kernel of two passes into a program that is already running.
//!
//! The kernel knows something that the generator may not assume: with no softmax between them,
//! `(q kᵀ) v` can be grouped as `q (kᵀ v)`, which takes time linear in the length.

use pleach::{DType, Engine, Graph, Kernel, Pattern, Placement, Tensor, Wgsl, shape};

const LENGTH: usize = 1024;
const FEATURES: usize = 16;

const PATTERN: &str = "
    input q: f32[queries, d]
    input k: f32[keys, d]
    input v: f32[keys, e]
    output y = matmul(matmul(q, permute(k, order=[1, 0])), v)";

// Variables are bound by name: to the pattern's inputs and outputs, or to scratch buffers.
const SHADER: &str = "
@group(0) @binding(0) var<storage, read> q: array<f32>;
@group(0) @binding(1) var<storage, read> k: array<f32>;
@group(0) @binding(2) var<storage, read> v: array<f32>;
@group(0) @binding(3) var<storage, read_write> summary: array<f32>;
@group(0) @binding(4) var<storage, read_write> y: array<f32>;

struct Sizes { keys: u32, d: u32, e: u32 }
@group(0) @binding(5) var<uniform> sizes: Sizes;

var<workgroup> sums: array<f32, THREADS>;

// One workgroup for each element of kᵀ v.
@compute @workgroup_size(THREADS)
fn summarise(@builtin(global_invocation_id) id: vec3<u32>) {
  var sum = 0.0;
  for (var key = id.x; key < sizes.keys; key += THREADS) {
    sum += k[key * sizes.d + id.y] * v[key * sizes.e + id.z];
  }
  sums[id.x] = sum;
  for (var half = THREADS / 2u; half > 0; half /= 2) {
    workgroupBarrier();
    if id.x < half { sums[id.x] += sums[id.x + half]; }
  }
  if id.x == 0 { summary[id.y * sizes.e + id.z] = sums[0]; }
}

@compute @workgroup_size(64)
fn apply(@builtin(global_invocation_id) id: vec3<u32>) {
  if id.x >= arrayLength(&y) { return; }
  var sum = 0.0;
  for (var i = 0u; i < sizes.d; i++) {
    sum += q[id.x / sizes.e * sizes.d + i] * summary[i * sizes.e + id.x % sizes.e];
  }
  y[id.x] = sum;
}";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let g = Graph::new();
    let [q, k, v] = ["q", "k", "v"].map(|name| g.input(name, DType::F32, shape![LENGTH, FEATURES]));
    g.output("y", q.matmul(k.transpose(0, 1)).matmul(v));

    let engine = Engine::builder().placement(Placement::Wgpu).build()?;
    let program = engine.compile(&g)?;
    let wave = |rate: f32| Tensor::from_fn(&[LENGTH, FEATURES], |i| (i as f32 * rate).sin());
    let inputs = [("q", wave(1.0)), ("k", wave(0.7)), ("v", wave(0.7))];
    let before = program.run(inputs.clone())?;

    let shader = Wgsl::new(SHADER)
        .scratch("summary", "4 * d * e")
        .pass("summarise", ["THREADS", "d", "e"])
        .pass("apply", ["queries * e"]);
    let kernel = Kernel::wgsl("linear_attention", PATTERN.parse::<Pattern>()?, shader)
        .tunable("THREADS", [64, 256]);
    // The two groupings differ on infinities, so the kernel must rule those out.
    engine.adopt((0..3).fold(kernel, |kernel, input| kernel.domain(input, -100.0..=100.0)))?;

    // The same program now checks the kernel at its own sizes, times it, and switches over.
    let after = program.run(inputs)?;
    let explanation = program.explain()?;
    println!("{explanation}");
    let winner = explanation.regions[0].winner().ok_or("nothing was timed")?;
    assert_eq!(winner.adopted, ["linear_attention"]);
    for (a, b) in before["y"].as_slice::<f32>()?.iter().zip(after["y"].as_slice::<f32>()?) {
        assert!((a - b).abs() < 1e-4 * LENGTH as f32, "{a} became {b}");
    }
    Ok(())
}
