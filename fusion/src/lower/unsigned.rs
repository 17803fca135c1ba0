//! Ops on `u64`s, which kernels hold as the `I64`s with the same bits.

use pleach_graph::BinaryOp::{self, *};
use pleach_graph::{DType, ReduceOp, Scalar};
use pleach_kernel::{Body, Inst, Ty, Value};

/// `op` of two `u64`s.
pub(super) fn binary(body: &mut Body, op: BinaryOp, a: Value, b: Value) -> Value {
    match op {
        Lt | Le | Max | Min => {
            let [a, b] = [a, b].map(|x| flipped(body, x));
            let result = body.binary(op, a, b);
            if op.is_comparison() { result } else { flipped(body, result) }
        }
        Shr => {
            let (half, fewer) = (halved(body, a), with(body, Sub, b, 1));
            let (shifted, stays) = (body.binary(Shr, half, fewer), with(body, Eq, b, 0));
            body.push(Inst::Select(stays, a, shifted))
        }
        Pow => {
            // The powers of an odd number repeat after this many, and an even one's are 0 by then.
            const PERIOD: i64 = 1 << 62;
            let (rest, is_huge) = (with(body, And, b, i64::MAX), with(body, Lt, b, 0));
            let smaller = with(body, Or, rest, PERIOD);
            let exponent = body.push(Inst::Select(is_huge, smaller, b));
            body.binary(Pow, a, exponent)
        }
        Div | Rem => divide(body, op, a, b),
        _ => body.binary(op, a, b),
    }
}

/// The reduction or scan `inst` of an `element` of any `dtype`.
pub(super) fn combined(
    body: &mut Body,
    op: ReduceOp,
    dtype: DType,
    element: Value,
    inst: impl Fn(Value) -> Inst,
) -> Value {
    if dtype != DType::U64 || matches!(op, ReduceOp::Sum | ReduceOp::Product) {
        return body.push(inst(element));
    }
    let element = flipped(body, element);
    let extreme = body.push(inst(element));
    flipped(body, extreme)
}

/// A large one is halved first. Its last bit stays, to break a tie.
pub(super) fn to_float(body: &mut Body, ty: Ty, x: Value) -> Value {
    let (half, last, is_large) = (halved(body, x), with(body, And, x, 1), with(body, Lt, x, 0));
    let half = body.binary(Or, half, last);
    let signed = body.push(Inst::Select(is_large, half, x));
    let float = body.push(Inst::Convert(ty, signed));
    let doubled = body.binary(Add, float, float);
    body.push(Inst::Select(is_large, doubled, float))
}

pub(super) fn from_float(body: &mut Body, x: Value) -> Value {
    let middle = body.constant(body.ty(x), Scalar::Float(-(i64::MIN as f64)));
    let (is_large, excess) = (body.binary(Le, middle, x), body.binary(Sub, x, middle));
    let [small, excess] = [x, excess].map(|float| body.push(Inst::Convert(Ty::I64, float)));
    let (small, large) = (with(body, Max, small, 0), flipped(body, excess));
    body.push(Inst::Select(is_large, large, small))
}

/// Twice the signed quotient of half the dividend is at most 1 short.
fn divide(body: &mut Body, op: BinaryOp, a: Value, b: Value) -> Value {
    let zero = body.constant(Ty::I64, Scalar::Int(0));
    let (half, is_huge) = (halved(body, a), body.binary(Lt, b, zero));
    let guess = body.binary(Div, half, b);
    let guess = body.binary(Add, guess, guess);
    let guess = body.push(Inst::Select(is_huge, zero, guess));
    let taken = body.binary(Mul, guess, b);
    let rest = body.binary(Sub, a, taken);
    let is_short = binary(body, Le, b, rest);
    let (uncorrected, corrected) = match op {
        Div => (guess, with(body, Add, guess, 1)),
        _ => (rest, body.binary(Sub, rest, b)),
    };
    let result = body.push(Inst::Select(is_short, corrected, uncorrected));
    let is_by_zero = body.binary(Eq, b, zero);
    body.push(Inst::Select(is_by_zero, zero, result))
}

/// With the top bit flipped, signed and unsigned numbers are in the same order.
pub(super) fn flipped(body: &mut Body, x: Value) -> Value {
    with(body, Xor, x, i64::MIN)
}

fn halved(body: &mut Body, x: Value) -> Value {
    let shifted = with(body, Shr, x, 1);
    with(body, And, shifted, i64::MAX)
}

fn with(body: &mut Body, op: BinaryOp, a: Value, number: i64) -> Value {
    let b = body.constant(Ty::I64, Scalar::Int(number));
    body.binary(op, a, b)
}
