//! Each `f32` function of one argument, swept against `f64` on each runtime.

use pleach_fusion::lower;
use pleach_graph::reference::evaluate_op;
use pleach_graph::{DType, Graph, Op, Sizes, Tensor, Type, UnaryOp};
use pleach_kernel::Runtime;
use pleach_random::Run;

use crate::devices;
use crate::hunt::setting;
use crate::kernels::Launcher;

/// How many arguments one launch takes.
const BATCH: usize = 1 << 16;

#[test]
fn functions_are_within_their_bounds_on_the_cpu() {
    // Without fused multiply-add, which the portable evaluator may lack.
    sweep(&devices::guarded_cpu(true), 1.1);
}

#[cfg(feature = "wgpu")]
#[test]
fn functions_are_within_their_bounds_on_a_gpu() {
    let Some(runtime) = devices::gpu(false) else { return };
    sweep(&runtime, 2.0);
}

/// Tries every `PLEACH_STRIDE`th bit pattern. The error of `exp` may grow by `exp_slope` times its
/// argument.
fn sweep(runtime: &dyn Runtime, exp_slope: f64) {
    let stride = setting("PLEACH_STRIDE").unwrap_or(16_411);
    let functions = UnaryOp::ALL.iter().filter(|op| op.is_math() || **op == UnaryOp::Sqrt);
    for &op in functions {
        let graph = Graph::new();
        graph.output("y", graph.apply(Op::Unary(op), &[graph.input("x", DType::F32, [BATCH])]));
        let (dag, sizes) = (graph.finish().unwrap(), Sizes::default());
        let lowered = lower(&dag).unwrap();
        let schedule = runtime.schedules(&lowered.kernel, &sizes).unwrap().remove(0);
        let compiled = runtime.compile(&lowered.kernel, &schedule).unwrap();
        let mut kernel = Launcher::new(runtime, &dag, &lowered, compiled).unwrap();

        let mut worst = (0.0, 0.0);
        for first in (0..=u32::MAX as usize).step_by(stride * BATCH) {
            let x =
                Tensor::from_fn(&[BATCH], |i| normal(f32::from_bits((first + i * stride) as u32)));
            let wide = Tensor::from_scalars(DType::F64, &[BATCH], |i| x.get(i));
            let exact =
                evaluate_op(&Op::Unary(op), &[wide], &Type::new(DType::F64, [BATCH])).unwrap();
            let got = kernel.run(&Run { sizes: sizes.clone(), inputs: vec![x.clone()] }).unwrap();
            let [x, got] = [&x, &got[0]].map(|tensor| tensor.as_slice::<f32>().unwrap());
            for ((&x, &got), &exact) in x.iter().zip(got).zip(exact.as_slice::<f64>().unwrap()) {
                let error = ulps(got, exact);
                let (fixed, varying) = bound(op, x.abs().into(), exact, exp_slope);
                assert!(error <= fixed + varying, "{op} {x:e} is {got:e}: {error} ulp off");
                if varying <= 1.0 && error > worst.0 {
                    worst = (error, x);
                }
            }
        }
        println!("{op} by {}: {:.2} ulp, at {:e}", schedule.name, worst.0, worst.1);
    }
}

fn normal(x: f32) -> f32 {
    if x.is_subnormal() { 0.0 } else { x }
}

fn last_place(exact: f64) -> f64 {
    let size = (exact as f32).abs().clamp(f32::MIN_POSITIVE, f32::MAX);
    f64::from(size) - f64::from(size.next_down())
}

/// Special values must match, and one at the bottom of the normal range may be flushed.
fn ulps(got: f32, exact: f64) -> f64 {
    let rounded = exact as f32;
    let is_flushed = got == 0.0 && rounded.abs() < 1.0001 * f32::MIN_POSITIVE;
    if is_flushed || (got.is_nan() && exact.is_nan()) || (got.is_infinite() && got == rounded) {
        0.0
    } else if got.is_finite() && rounded.is_finite() {
        (f64::from(got) - exact).abs() / last_place(exact.abs() * (1.0 + f64::from(f32::EPSILON)))
    } else {
        f64::INFINITY
    }
}

/// The bound in `docs/graphs.md`: a fixed part, and one that depends on the argument's `size`.
fn bound(op: UnaryOp, size: f64, exact: f64, exp_slope: f64) -> (f64, f64) {
    match op {
        UnaryOp::Sqrt => (3.0, 0.0),
        UnaryOp::Erf => (5.5, 0.0),
        UnaryOp::Exp => (3.5, exp_slope * size.min(1e3)),
        UnaryOp::Sin | UnaryOp::Cos if size >= 1.0 && size.is_finite() => {
            (3.5, f64::from(f32::EPSILON) / 16.0 / last_place(exact))
        }
        _ => (3.5, 0.0),
    }
}
