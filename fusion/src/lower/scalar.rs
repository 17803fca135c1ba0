//! Elementwise ops as instructions on register types.

use pleach_graph::{BinaryOp, DType, Node, Op, Rounding, Scalar, UnaryOp};
use pleach_kernel::{Body, Index, Inst, Ty, Value};

use super::unsigned;

/// The elementwise `node`, whose first operand has the dtype `from`.
pub(super) fn elementwise(
    body: &mut Body,
    node: &Node,
    from: DType,
    rounding: Rounding,
    operands: &[Value],
) -> Value {
    let dtype = node.ty.dtype;
    let value = match (&node.op, operands) {
        (Op::Unary(UnaryOp::Sqrt), &[x]) if rounding == Rounding::Exact => {
            body.push(Inst::ExactSqrt(x))
        }
        (Op::Unary(UnaryOp::Abs), &[x]) if from == DType::U64 => x,
        (&Op::Binary(op), &[a, b]) if from == DType::U64 => unsigned::binary(body, op, a, b),
        (Op::Binary(BinaryOp::Div), &[a, b]) => divide(body, a, b, rounding),
        (&Op::Unary(op), &[x]) => body.unary(op, x),
        (&Op::Binary(op), &[a, b]) => binary(body, op, a, b),
        (Op::Select, &[condition, a, b]) => return body.push(Inst::Select(condition, a, b)),
        (Op::Cast(_), &[x]) => return cast(body, from, dtype, x),
        (&Op::Random(distribution), &[a, b, c, d]) => {
            return body.random(distribution, [a, b, c, d]);
        }
        (Op::Bitcast(_), &[x]) => body.push(Inst::Bitcast(Ty::of(dtype), x)),
        _ => unreachable!("the type rules admit no other elementwise node"),
    };
    narrow(body, dtype, rounding, value)
}

/// Brings a result of arithmetic back to the values of `dtype`: a narrow integer always, and a
/// float unless its `rounding` is free.
pub(super) fn narrow(body: &mut Body, dtype: DType, rounding: Rounding, value: Value) -> Value {
    let is_needed = match dtype {
        _ if !dtype.is_float() => dtype.is_narrow_integer(),
        _ => rounding != Rounding::Free && (dtype.is_half() || may_end_in_product(body, value)),
    };
    if is_needed { body.push(Inst::Narrow(dtype, value)) } else { value }
}

/// Whether a device could fuse the last step of `value` with an addition, and so not round it.
fn may_end_in_product(body: &Body, value: Value) -> bool {
    let only_halves = |factor: Scalar| factor.to_f64().abs() <= 1.0 && is_power_of_two(factor);
    match body[value] {
        Inst::Binary(BinaryOp::Mul, _, factor) => {
            !body.as_constant(factor).is_some_and(only_halves)
        }
        Inst::Binary(BinaryOp::Add | BinaryOp::Sub, ..) | Inst::Narrow(..) | Inst::Product(_) => {
            false
        }
        ref other => !other.is_exact(),
    }
}

fn is_power_of_two(number: Scalar) -> bool {
    number.to_f64().is_normal()
        && number.to_f64().to_bits().trailing_zeros() >= f64::MANTISSA_DIGITS - 1
}

/// An `I32` or `I64` that is ordered as `x` is among the elements of `dtype`.
pub(super) fn sort_key(body: &mut Body, dtype: DType, x: Value) -> Value {
    match dtype {
        _ if dtype.is_float() => body.ordinal(x),
        DType::U64 => unsigned::flipped(body, x),
        DType::I64 => as_i32(body, x).unwrap_or(x),
        DType::U32 => {
            let top = body.constant(Ty::U32, Scalar::Int(1 << 31));
            let flipped = body.binary(BinaryOp::Xor, x, top);
            body.push(Inst::Bitcast(Ty::I32, flipped))
        }
        _ => body.push(Inst::Convert(Ty::I32, x)),
    }
}

/// An index as the graph's `i64`.
pub(super) fn index(body: &mut Body, index: Index) -> Value {
    if let Some(number) = index.offset().known().filter(|_| index.terms().is_empty()) {
        return body.constant(Ty::I64, Scalar::Int(number));
    }
    let narrow = body.push(Inst::Index(index));
    body.push(Inst::Convert(Ty::I64, narrow))
}

/// An `I64` that is known to fit, as an `I32`. Positions then never need 64-bit arithmetic, which
/// is slow in vectors and missing on many GPUs.
pub(super) fn as_i32(body: &mut Body, value: Value) -> Option<Value> {
    match body[value] {
        Inst::Convert(Ty::I64, narrow) if body.ty(narrow) == Ty::I32 => Some(narrow),
        Inst::Const(Ty::I64, bits) if i32::try_from(bits as i64).is_ok() => {
            Some(body.constant(Ty::I32, Scalar::Int(bits as i64)))
        }
        _ => None,
    }
}

fn binary(body: &mut Body, op: BinaryOp, a: Value, b: Value) -> Value {
    if op.is_comparison()
        && let (Some(a), Some(b)) = (as_i32(body, a), as_i32(body, b))
    {
        return body.binary(op, a, b);
    }
    body.binary(op, a, b)
}

/// `a / b`, as a product where `b` is a constant whose reciprocal will do.
fn divide(body: &mut Body, a: Value, b: Value, rounding: Rounding) -> Value {
    if let (Ty::F32, Some(divisor)) = (body.ty(b), body.as_constant(b)) {
        let reciprocal = (1.0 / divisor.to_f64()) as f32;
        if reciprocal.is_normal() && (is_power_of_two(divisor) || rounding != Rounding::Exact) {
            let reciprocal = body.constant(Ty::F32, reciprocal.into());
            return body.binary(BinaryOp::Mul, a, reciprocal);
        }
    }
    // A runtime may take a reciprocal in one loop and not in another, which is not repeatable.
    let is_free = rounding == Rounding::Free;
    body.push(if is_free { Inst::Binary(BinaryOp::Div, a, b) } else { Inst::ExactDiv(a, b) })
}

fn cast(body: &mut Body, from: DType, dtype: DType, x: Value) -> Value {
    let converted = match (from, dtype) {
        (DType::U64, _) if dtype.is_float() => unsigned::to_float(body, Ty::of(dtype), x),
        (_, DType::U64) if from.is_float() => unsigned::from_float(body, x),
        _ => {
            let x = as_i32(body, x).unwrap_or(x);
            body.push(Inst::Convert(Ty::of(dtype), x))
        }
    };
    match dtype.integer_range() {
        Some((least, greatest)) if dtype.is_narrow_integer() && from.is_float() => {
            let [least, greatest] =
                [least, greatest].map(|n| body.constant(Ty::I32, Scalar::Int(n)));
            let raised = body.binary(BinaryOp::Max, converted, least);
            body.binary(BinaryOp::Min, raised, greatest)
        }
        _ if dtype.is_narrow_integer() || dtype.is_half() => {
            body.push(Inst::Narrow(dtype, converted))
        }
        _ => converted,
    }
}
