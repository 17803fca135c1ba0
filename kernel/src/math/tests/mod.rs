//! The expansions against `libm`, on each kind of machine.

mod binary;
mod machine;
mod unary;

use pleach_graph::{BinaryOp, Scalar, UnaryOp};

use crate::{Inst, Kernel, Ty};
use machine::{MACHINES, Machine, kernel};

const FLOATS: [Ty; 2] = [Ty::F32, Ty::F64];

fn every_target() -> impl Iterator<Item = (Ty, Machine)> {
    FLOATS.into_iter().flat_map(|ty| MACHINES.map(|machine| (ty, machine)))
}

fn rounded(ty: Ty, value: f64) -> f64 {
    Scalar::Float(value).cast(ty.dtype()).to_f64()
}

/// The least normal number, the greatest finite one, and the gap above 1.
fn limits(ty: Ty) -> [f64; 3] {
    match ty {
        Ty::F32 => [f32::MIN_POSITIVE, f32::MAX, f32::EPSILON].map(f64::from),
        _ => [f64::MIN_POSITIVE, f64::MAX, f64::EPSILON],
    }
}

/// The numbers at which functions change their ways, with both signs.
fn landmarks(ty: Ty) -> Vec<f64> {
    let [least, greatest, gap] = limits(ty);
    let edges = [0.0, least, 1e-20, 1.0 - gap / 2.0, 1.0 + gap, 1e20, greatest];
    let whole = [1.0, 2.0, 3.0, 1.0 / gap - 1.0, 1.0 / gap + 1.0, 2.0 / gap];
    let sizes = edges.into_iter().chain(whole).chain([0.5, 1.0001, 2.5, f64::INFINITY, f64::NAN]);
    sizes.map(|size| rounded(ty, size)).flat_map(|size| [size, -size]).collect()
}

/// Any float but a subnormal one, with every exponent as likely.
fn any_float(ty: Ty, random: &mut fastrand::Rng) -> f64 {
    let value = ty.scalar(random.u64(..)).to_f64();
    if value.abs() < limits(ty)[0] { 0.0 } else { value }
}

fn float_result(machine: Machine, kernel: &Kernel, x: f64, y: f64) -> f64 {
    machine.run(kernel, [x, y].map(Scalar::Float)).to_f64()
}

fn last_place(ty: Ty, value: f64) -> f64 {
    let [least, _, gap] = limits(ty);
    libm::ldexp(gap, libm::ilogb(value.abs().max(least)))
}

/// How far `actual` is from `exact`, in units of the last place of `exact`. Special values must
/// match, and one below the normal range may be flushed.
fn ulps(ty: Ty, actual: f64, exact: f64) -> f64 {
    let is_flushed = actual == 0.0 && exact.abs() < limits(ty)[0] * (1.0 + 1e-5);
    if actual == exact || is_flushed || (actual.is_nan() && exact.is_nan()) {
        0.0
    } else if !actual.is_finite() || !rounded(ty, exact).is_finite() || exact == 0.0 {
        if actual == rounded(ty, exact) { 0.0 } else { f64::INFINITY }
    } else {
        (actual - exact).abs() / last_place(ty, exact)
    }
}

/// A kernel with every op that has an expansion.
fn every_op(ty: Ty) -> Kernel {
    kernel(ty, |body, x, y| {
        let functions = UnaryOp::ALL.iter().filter(|op| op.is_math());
        let x = functions.fold(x, |x, &op| body.unary(op, x));
        let power = body.binary(BinaryOp::Pow, x, y);
        body.binary(BinaryOp::Rem, power, y)
    })
}

#[test]
fn native_ops_stay() {
    let kernel = every_op(Ty::F32);
    assert_eq!(kernel.expand_math(&|_, ty| ty == Ty::F32).to_string(), kernel.to_string());
}

#[test]
fn single_precision_needs_no_wide_type() {
    let body = every_op(Ty::F32).expand_math(&|_, _| false).body;
    assert!(body.iter().all(|(value, _)| body.ty(value).dtype().size() <= 4));
}

#[test]
fn hot_functions_stay_short() {
    let operations = |op, machine: Machine| {
        let body = machine.expand(&kernel(Ty::F32, |body, x, _| body.unary(op, x))).body;
        let is_free =
            |inst: &Inst| matches!(inst, Inst::Const(..) | Inst::Load { .. } | Inst::Bitcast(..));
        body.iter().filter(|(_, inst)| !is_free(inst)).count()
    };
    let hot = [UnaryOp::Exp, UnaryOp::Tanh, UnaryOp::Erf, UnaryOp::Log];
    assert_eq!(hot.map(|op| operations(op, MACHINES[0])), [13, 16, 17, 23]);
}
