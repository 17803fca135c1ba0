//! Kernels in WGSL.

use pleach::{Wgsl, shape};

use crate::*;

pub const RELU_ADD: &str = "\
@group(0) @binding(0) var<storage, read> in0: array<f32>;
@group(0) @binding(1) var<storage, read> in1: array<f32>;
@group(0) @binding(2) var<storage, read_write> out0: array<f32>;
struct Sizes { rows: u32, columns: u32 }
@group(0) @binding(3) var<uniform> sizes: Sizes;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
  if id.x < sizes.rows * sizes.columns {
    out0[id.x] = max(in0[id.x] + in1[id.x], 0.0);
  }
}
";

fn relu_add_shader(source: &str, grid: &str) -> Kernel {
    let kernel =
        Kernel::wgsl("k", relu_add(), Wgsl::new(source).file("k.wgsl").pass("main", [grid]));
    kernel.tunable("THREADS", [32, 64]).domain(0, -9.0..=9.0).domain(1, -9.0..=9.0).pinned()
}

#[test]
fn each_setting_of_a_tunable_is_a_candidate() {
    let Some(engine) = gpu_engine(builder()) else { return };
    let program = engine.compile(&graph(shape!["n", 3, 5])).unwrap();
    engine.adopt(relu_add_shader(RELU_ADD, "rows * columns").audit(2)).unwrap();
    [9, 16, 11].iter().for_each(|&n| run(&program, &[n, 3, 5]));
    assert_eq!(serving(&program), ["k"]);
    let explanation = program.explain().unwrap();
    let record = explanation.kernels().find(|it| it.name == "k").unwrap().record.as_ref().unwrap();
    let names: Vec<_> = record.candidates.iter().map(|candidate| &*candidate.name).collect();
    assert_eq!(names, ["k/THREADS=32", "k/THREADS=64"]);
}

#[test]
fn faulty_shaders_are_refused_with_their_line() {
    let Some(engine) = gpu_engine(builder()) else { return };
    for (right, wrong, cause) in [
        ("in1[id.x], 0.0", "in1[id.x] 0.0", "k.wgsl:10"),
        ("= max(in0[id.x] + in1[id.x], 0.0)", "= id.x", "k.wgsl:10"),
        ("in1", "bias", "k.wgsl:2: `bias`: no buffer has that name"),
        ("read> in0", "read_write> in0", "k.wgsl:1: `in0`: an input must be declared `read`"),
        ("columns", "width", "k.wgsl:5: `sizes`: there is no size \"width\""),
        ("@group(0) @binding(2)", "@group(1) @binding(2)", "group 0"),
        ("fn main", "fn other", "no entry point"),
        ("id.x < sizes.rows * sizes.columns", "id.x < 64", "was not written"),
        ("+ in1", "- in1", "but should be"),
    ] {
        let kernel = relu_add_shader(&RELU_ADD.replace(right, wrong), "rows * columns");
        let error = engine.adopt(kernel).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    for (grid, cause) in
        [("rows *", "expected a dimension"), ("n", "no size"), ("rows", "not written")]
    {
        let error = engine.adopt(relu_add_shader(RELU_ADD, grid)).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(engine.kernels().is_empty());
}

#[test]
fn passes_share_scratch_and_read_captures_and_prepared_inputs() {
    let Some(engine) = gpu_engine(builder().fusion(Fusion::On)) else { return };
    let pattern = "input x: f32[rows, n] input q: i8[n] input shift: f32[]
        output y = add(mul(x, sum(mul(x, cast(q, to=f32)), axis=-1)), shift)";
    let source = "
        @group(0) @binding(0) var<storage, read> x: array<f32>;
        @group(0) @binding(1) var<storage, read> q: array<f32>;
        @group(0) @binding(2) var<storage, read> shift: f32;
        @group(0) @binding(3) var<storage, read_write> dots: array<f32>;
        @group(0) @binding(4) var<storage, read_write> y: array<f32>;
        struct Sizes { n: u32, rows: u32 }
        @group(0) @binding(5) var<uniform> sizes: Sizes;

        @compute @workgroup_size(1)
        fn dot_rows(@builtin(global_invocation_id) id: vec3<u32>) {
          var sum = 0.0;
          for (var i = 0u; i < sizes.n; i++) { sum += x[id.x * sizes.n + i] * q[i]; }
          dots[id.x] = sum;
        }

        @compute @workgroup_size(8)
        fn scale(@builtin(global_invocation_id) id: vec3<u32>) {
          let at = id.y * sizes.n + id.x;
          if id.x < sizes.n { y[at] = x[at] * dots[id.y] + shift; }
        }";
    let shader = Wgsl::new(source).scratch("dots", "4 * rows");
    let shader = shader.pass("dot_rows", ["rows"]).pass("scale", ["n", "rows"]);
    let kernel = Kernel::wgsl("two passes", pattern.parse().unwrap(), shader)
        .prepare(1, |q| Tensor::from_scalars(DType::F32, q.shape(), |i| q.get(i)));
    engine.adopt(kernel.domain(0, -9.0..=9.0).pinned()).unwrap();
    let g = "input x: f32[2, 3]
        output y = add(0.5, mul(x, sum(mul(x, cast(i8[3] {1, -2, 3}, to=f32)), axis=1)))";
    let program = engine.compile(&g.parse().unwrap()).unwrap();
    let x = Tensor::new(&[2, 3], vec![1.0_f32, 1.0, 1.0, 0.0, 1.0, 2.0]).unwrap();
    assert_eq!(floats(&program.run([("x", x)]).unwrap()["y"]), [2.5, 2.5, 2.5, 0.5, 4.5, 8.5]);
    assert_eq!(serving(&program), ["two passes"]);
}
