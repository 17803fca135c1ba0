//! Elementwise ops as instructions on register types.

use pleach_graph::{BinaryOp, DType, Op, Scalar};
use pleach_kernel::{Body, Index, Inst, Ty, Value};

/// The elementwise `op`, whose result has `dtype`.
pub(super) fn elementwise(body: &mut Body, op: &Op, dtype: DType, operands: &[Value]) -> Value {
    let value = match (op, operands) {
        (&Op::Unary(op), &[x]) => body.unary(op, x),
        (&Op::Binary(op), &[a, b]) => binary(body, op, a, b),
        (Op::Select, &[condition, a, b]) => return body.push(Inst::Select(condition, a, b)),
        (Op::Cast(_), &[x]) => return cast(body, dtype, x),
        _ => unreachable!("the type rules admit no other elementwise node"),
    };
    wrap(body, dtype, value)
}

/// Brings the result of arithmetic in `I32` back into the range of a one-byte integer.
pub(super) fn wrap(body: &mut Body, dtype: DType, value: Value) -> Value {
    match dtype {
        DType::I8 | DType::U8 => body.push(Inst::Narrow(dtype, value)),
        _ => value,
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
    if let (BinaryOp::Div, Ty::F32, Some(divisor)) = (op, body.ty(b), body.as_constant(b)) {
        let reciprocal = 1.0 / divisor.to_f64();
        if (reciprocal as f32).is_normal() {
            let reciprocal = body.constant(Ty::F32, Scalar::Float(reciprocal));
            return body.binary(BinaryOp::Mul, a, reciprocal);
        }
    }
    body.binary(op, a, b)
}

fn cast(body: &mut Body, dtype: DType, x: Value) -> Value {
    let from_float = body.ty(x).dtype().is_float();
    let x = as_i32(body, x).unwrap_or(x);
    let converted = body.push(Inst::Convert(Ty::of(dtype), x));
    match (dtype, dtype.integer_range()) {
        (DType::I8 | DType::U8, Some((least, greatest))) if from_float => {
            let [least, greatest] =
                [least, greatest].map(|n| body.constant(Ty::I32, Scalar::Int(n)));
            let raised = body.binary(BinaryOp::Max, converted, least);
            body.binary(BinaryOp::Min, raised, greatest)
        }
        (DType::I8 | DType::U8 | DType::F16 | DType::BF16, _) => {
            body.push(Inst::Narrow(dtype, converted))
        }
        _ => converted,
    }
}
