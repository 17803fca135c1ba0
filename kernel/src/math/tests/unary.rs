//! Functions of one operand.

use super::*;

type Exact = fn(f64) -> f64;

const FUNCTIONS: [(UnaryOp, Exact); 9] = [
    (UnaryOp::Exp, libm::exp),
    (UnaryOp::Expm1, libm::expm1),
    (UnaryOp::Log, libm::log),
    (UnaryOp::Log1p, libm::log1p),
    (UnaryOp::Sin, libm::sin),
    (UnaryOp::Cos, libm::cos),
    (UnaryOp::Atan, libm::atan),
    (UnaryOp::Tanh, libm::tanh),
    (UnaryOp::Erf, libm::erf),
];

/// Where its roundings can add up, with fused multiply-add and without.
const HARD_FOR_ERF: [f64; 2] = [0.11081075, 0.027700372];

fn expanded(op: UnaryOp, ty: Ty, machine: Machine) -> impl Fn(f64) -> f64 {
    let kernel = machine.expand(&kernel(ty, |body, x, _| body.unary(op, x)));
    move |x| float_result(machine, &kernel, rounded(ty, x), 0.0)
}

/// Landmarks, hard cases, the edges of `exp`'s range, numbers of any size, and many of ordinary size.
fn arguments(ty: Ty, count: usize) -> Vec<f64> {
    let [least, greatest, gap] = limits(ty);
    let mut random = fastrand::Rng::with_seed(1);
    let mut arguments = landmarks(ty);
    arguments.extend(HARD_FOR_ERF);
    for edge in [least.ln(), greatest.ln()] {
        arguments.extend((-8..8).map(|step| edge * (1.0 + f64::from(step) * gap / 2.0)));
    }
    for _ in 0..count {
        arguments.push(any_float(ty, &mut random));
        arguments.extend([1.0, 4.0, greatest.ln()].map(|reach| reach * (2.0 * random.f64() - 1.0)));
    }
    arguments.into_iter().map(|x| rounded(ty, x)).collect()
}

/// Every `stride`th `F32` of each sign from 2^-13, below which the series are their first term,
/// to 2^7, above which only the periodic functions still have work to do.
fn sweep(stride: usize) -> impl Iterator<Item = f64> {
    let bits = (127 - 13) << 23..(127 + 7) << 23;
    bits.step_by(stride).map(|bits| f64::from(f32::from_bits(bits))).flat_map(|x| [x, -x])
}

/// The documented bound in ulp: a fixed part, and a part that depends on the argument.
fn bound(op: UnaryOp, ty: Ty, machine: Machine, x: f64, exact: f64) -> (f64, f64) {
    match op {
        UnaryOp::Exp if ty == Ty::F32 => {
            (3.5, x.abs().min(1e3) * if machine.fuses { 0.05 } else { 1.1 })
        }
        UnaryOp::Sin | UnaryOp::Cos if x.abs() >= 1.0 => {
            (3.5, if exact.is_nan() { 0.0 } else { limits(ty)[2] / 16.0 / last_place(ty, exact) })
        }
        UnaryOp::Erf => (5.5, 0.0),
        _ => (3.5, 0.0),
    }
}

fn check_bounds(count: usize, stride: usize) {
    for ((ty, machine), (op, exact)) in every_target().flat_map(|on| FUNCTIONS.map(|f| (on, f))) {
        if op == UnaryOp::Exp && machine.has_exp {
            continue;
        }
        let function = expanded(op, ty, machine);
        let mut worst = 0f64;
        for x in arguments(ty, count).into_iter().chain(sweep(stride).filter(|_| ty == Ty::F32)) {
            let (actual, exact) = (function(x), exact(x));
            let (fixed, varying) = bound(op, ty, machine, x, exact);
            let error = ulps(ty, actual, exact) - varying;
            assert!(error <= fixed, "{op} {x:e} is {actual:e} in {ty:?} on {machine:?}: {error}");
            worst = worst.max(error);
        }
        println!("{op} in {ty:?} on {machine:?}: {worst:.2} ulp");
    }
}

#[test]
fn functions_are_within_their_bounds() {
    check_bounds(500, 50_021);
}

#[test]
#[ignore = "takes minutes; with --nocapture it prints the greatest errors"]
fn functions_are_within_their_bounds_on_a_dense_sweep() {
    check_bounds(40_000, 251);
}

#[test]
fn limits_and_simple_values_are_exact() {
    use UnaryOp::*;
    const INF: f64 = f64::INFINITY;
    let cases: [(UnaryOp, &[(f64, f64)]); 7] = [
        (Exp, &[(0.0, 1.0), (-INF, 0.0), (-1e4, 0.0), (1e4, INF)]),
        (Expm1, &[(0.0, 0.0), (-INF, -1.0), (-50.0, -1.0)]),
        (Log, &[(1.0, 0.0), (0.0, -INF), (-0.0, -INF)]),
        (Log1p, &[(0.0, 0.0), (-1.0, -INF)]),
        (Cos, &[(0.0, 1.0)]),
        (Tanh, &[(0.0, 0.0), (INF, 1.0), (-INF, -1.0), (50.0, 1.0), (-200.0, -1.0)]),
        (Erf, &[(0.0, 0.0), (INF, 1.0), (-INF, -1.0), (6.0, 1.0), (-200.0, -1.0)]),
    ];
    for (ty, machine) in every_target() {
        for (op, pairs) in cases {
            let function = expanded(op, ty, machine);
            for &(x, expected) in pairs {
                assert_eq!(function(x), expected, "{op} {x} in {ty:?} on {machine:?}");
            }
        }
    }
}

/// Otherwise `sqrt(1 - tanh²)` or `log(1 - exp(-x))` could be NaN.
#[test]
fn bounded_functions_never_pass_one() {
    for (ty, machine) in every_target() {
        for op in [UnaryOp::Sin, UnaryOp::Cos, UnaryOp::Tanh, UnaryOp::Erf, UnaryOp::Exp] {
            let function = expanded(op, ty, machine);
            for x in arguments(ty, 1000).into_iter().filter(|x| x.is_finite()) {
                let result = function(-x.abs());
                assert!(result.abs() <= 1.0, "{op} -{x} is {result} in {ty:?} on {machine:?}");
            }
        }
    }
}
