//! The elementwise ops on single values. Results are not yet rounded or wrapped to their dtype.

use crate::{BinaryOp, DType, Scalar, UnaryOp};

/// `op` of a value of `dtype`.
#[inline]
pub(super) fn unary(op: UnaryOp, dtype: DType, x: Scalar) -> Scalar {
    match (op, x) {
        (UnaryOp::IsNan, _) => Scalar::Int(x.to_f64().is_nan().into()),
        (_, Scalar::Float(x)) => Scalar::Float(float_unary(op, x)),
        (UnaryOp::Neg, Scalar::Int(x)) => Scalar::Int(x.wrapping_neg()),
        (UnaryOp::Abs, _) if dtype == DType::U64 => x,
        (UnaryOp::Abs, Scalar::Int(x)) => Scalar::Int(x.wrapping_abs()),
        (UnaryOp::Not, Scalar::Int(x)) if dtype == DType::Bool => Scalar::Int(1 - x),
        (UnaryOp::Not, Scalar::Int(x)) => Scalar::Int(!x),
        (_, Scalar::Int(_)) => unreachable!("{op} takes no integer"),
    }
}

/// `op` of two values of `dtype`.
#[inline]
pub(super) fn binary(op: BinaryOp, dtype: DType, a: Scalar, b: Scalar) -> Scalar {
    match (a, b) {
        (Scalar::Int(a), Scalar::Int(b)) if dtype == DType::U64 => {
            unsigned_binary(op, a as u64, b as u64).into()
        }
        (Scalar::Int(a), Scalar::Int(b)) => Scalar::Int(integer_binary(op, dtype, a, b)),
        _ if op.is_comparison() => Scalar::Int(compare(op, a.to_f64(), b.to_f64()).into()),
        _ => Scalar::Float(float_binary(op, a.to_f64(), b.to_f64())),
    }
}

pub(super) fn float_unary(op: UnaryOp, x: f64) -> f64 {
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Round => x.round_ties_even(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Exp => libm::exp(x),
        UnaryOp::Expm1 => libm::expm1(x),
        UnaryOp::Log => libm::log(x),
        UnaryOp::Log1p => libm::log1p(x),
        UnaryOp::Sin => libm::sin(x),
        UnaryOp::Cos => libm::cos(x),
        UnaryOp::Atan => libm::atan(x),
        UnaryOp::Tanh => libm::tanh(x),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::Not | UnaryOp::IsNan => unreachable!("{op} does not give a float"),
    }
}

#[inline]
pub(super) fn float_binary(op: BinaryOp, a: f64, b: f64) -> f64 {
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Rem => a % b,
        BinaryOp::Pow => libm::pow(a, b),
        BinaryOp::Max | BinaryOp::Min if a.is_nan() || b.is_nan() => f64::NAN,
        BinaryOp::Max => a.max(b),
        BinaryOp::Min => a.min(b),
        _ => unreachable!("{op} does not give a float"),
    }
}

pub(super) fn compare<T: PartialOrd>(op: BinaryOp, a: T, b: T) -> bool {
    match op {
        BinaryOp::Eq => a == b,
        BinaryOp::Ne => a != b,
        BinaryOp::Lt => a < b,
        BinaryOp::Le => a <= b,
        _ => unreachable!("{op} is not a comparison"),
    }
}

fn integer_binary(op: BinaryOp, dtype: DType, a: i64, b: i64) -> i64 {
    let shifts_out = !(0..8 * dtype.size() as i64).contains(&b);
    match op {
        BinaryOp::Add => a.wrapping_add(b),
        BinaryOp::Sub => a.wrapping_sub(b),
        BinaryOp::Mul => a.wrapping_mul(b),
        BinaryOp::Div | BinaryOp::Rem if b == 0 => 0,
        BinaryOp::Div => a.wrapping_div(b),
        BinaryOp::Rem => a.wrapping_rem(b),
        BinaryOp::Pow if b < 0 && a.unsigned_abs() != 1 => 0,
        BinaryOp::Pow => integer_pow(a, b.unsigned_abs()),
        BinaryOp::Max => a.max(b),
        BinaryOp::Min => a.min(b),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::Shl if shifts_out => 0,
        BinaryOp::Shl => a << b,
        BinaryOp::Shr if shifts_out => a >> (i64::BITS - 1),
        BinaryOp::Shr => a >> b,
        BinaryOp::Eq | BinaryOp::Ne | BinaryOp::Lt | BinaryOp::Le => compare(op, a, b).into(),
    }
}

fn unsigned_binary(op: BinaryOp, a: u64, b: u64) -> u64 {
    match op {
        BinaryOp::Div => a.checked_div(b).unwrap_or(0),
        BinaryOp::Rem => a.checked_rem(b).unwrap_or(0),
        BinaryOp::Pow => integer_pow(a as i64, b) as u64,
        BinaryOp::Max => a.max(b),
        BinaryOp::Min => a.min(b),
        BinaryOp::Shr if b < u64::BITS.into() => a >> b,
        BinaryOp::Shr => 0,
        _ if op.is_comparison() => compare(op, a, b).into(),
        _ => integer_binary(op, DType::I64, a as i64, b as i64) as u64,
    }
}

fn integer_pow(base: i64, exponent: u64) -> i64 {
    let (mut result, mut square, mut bits) = (1_i64, base, exponent);
    while bits != 0 {
        if bits & 1 == 1 {
            result = result.wrapping_mul(square);
        }
        (square, bits) = (square.wrapping_mul(square), bits >> 1);
    }
    result
}
