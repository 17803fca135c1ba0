//! How each elementwise op carries a range of values from its operands to its result.

use super::estimate::{Carrier, Estimate, nearest};
use crate::reference::scalar;
use crate::{BinaryOp, DType, Scalar, UnaryOp};

/// Shaders may divide and take roots through a reciprocal, which rounds more than once.
const QUOTIENT_ULPS: f64 = 3.0;

/// The error that any math function may have, besides what its argument's size adds.
const MATH_ULPS: f64 = 6.0;

/// Beyond this size of exponent, every power is 0 or infinite.
const GREATEST_EXPONENT: f64 = 1e3;

/// `op` of a value of `dtype`. An `exact` root of a normal number is correctly rounded.
pub(super) fn unary(op: UnaryOp, dtype: DType, exact: bool, x: Estimate) -> Estimate {
    use UnaryOp::*;
    let value = scalar::unary(op, dtype, x.value);
    if op == IsNan {
        return truth(value, x.may_be_nan, x.has_numbers());
    }
    let value = value.cast(dtype);
    if !dtype.is_float() {
        return if x.is_exact() {
            Estimate::exact(value)
        } else {
            Estimate::anything(dtype, value)
        };
    }
    let turns = [if op == Log1p { -1.0 } else { 0.0 }];
    let results = x.probes(&turns).into_iter().map(|x| scalar::float_unary(op, x));
    let range = results.fold(Estimate::empty(value), Estimate::with);
    let epsilon = Carrier::of(dtype).epsilon;
    let approximate = |ulps: f64, absolute: f64| range.widened(ulps * epsilon, absolute);
    let within_one = |range: Estimate| range.mapped(|end| end.clamp(-1.0, 1.0));
    match op {
        Sqrt if exact && !x.may_be_tiny() => range,
        Sqrt => approximate(QUOTIENT_ULPS, 0.0),
        Exp => approximate(MATH_ULPS + 2.0 * x.magnitude().min(GREATEST_EXPONENT), 0.0),
        Expm1 => approximate(MATH_ULPS, 0.0).mapped(|end| end.max(-1.0)),
        Log | Log1p | Atan => approximate(MATH_ULPS, 0.0),
        Tanh | Erf => within_one(approximate(MATH_ULPS, 0.0)),
        Sin | Cos if x.low < x.high && x.magnitude().is_infinite() => range.with(-1.0).with(1.0),
        Sin | Cos if x.has_numbers() => {
            // Between the ends the wave strays from its chord by at most this.
            let bulge = (x.high - x.low).powi(2) / 8.0;
            let reduction = if x.magnitude() < 1.0 { 0.0 } else { epsilon / 8.0 };
            within_one(approximate(MATH_ULPS, bulge.max(0.0) + reduction))
        }
        _ => range,
    }
    .rounded(dtype)
}

/// `op` of two values of `dtype`.
pub(super) fn binary(op: BinaryOp, dtype: DType, a: Estimate, b: Estimate) -> Estimate {
    let value = scalar::binary(op, dtype, a.value, b.value);
    let is_certain = a.is_exact() && b.is_exact();
    match op {
        _ if op.is_comparison() && is_certain => Estimate::exact(value),
        _ if op.is_comparison() && dtype == DType::U64 => truth(value, true, true),
        _ if op.is_comparison() => comparison(op, value, a, b),
        _ if dtype.is_float() => float_binary(op, dtype, value.cast(dtype), a, b),
        _ if is_certain => Estimate::exact(value.cast(dtype)),
        _ => integer_binary(op, dtype, value.cast(dtype), a, b),
    }
}

/// A product or quotient that will be correctly rounded, as long as all three are normal numbers.
pub(super) fn exactly(op: BinaryOp, dtype: DType, a: Estimate, b: Estimate) -> Estimate {
    let loose = binary(op, dtype, a, b);
    let is_tiny = [a, b, loose].iter().any(Estimate::may_be_tiny);
    if is_tiny { loose } else { corners(op, loose.value, [a, b], &[0.0]) }
}

/// A quotient that may go through a reciprocal. That of a power of two is exact, so ties stay ties.
pub(super) fn regrouped_quotient(dtype: DType, a: Estimate, b: Estimate) -> Estimate {
    let divisor = b.value.to_f64().abs();
    let is_power_of_two = divisor.log2().round().clamp(-14.0, 14.0).exp2() == divisor;
    if b.is_exact() && is_power_of_two {
        let quotient = exactly(BinaryOp::Div, dtype, a, b);
        quotient.rounded(dtype).or(quotient)
    } else {
        binary(BinaryOp::Div, dtype, a, b)
    }
}

/// `x * x`, which is never negative, whatever the range of `x`.
pub(super) fn square(dtype: DType, x: Estimate) -> Estimate {
    let product = binary(BinaryOp::Mul, dtype, x, x);
    if dtype.is_float() { product.mapped(|end| end.max(0.0)) } else { product }
}

/// `a` where `condition` holds and `b` elsewhere, for a condition that may go either way.
pub(super) fn either(condition: Estimate, a: Estimate, b: Estimate) -> Estimate {
    if condition.value == Scalar::Int(1) { a.or(b) } else { b.or(a) }
}

/// `x` converted. It always rounds.
pub(super) fn cast(from: DType, to: DType, x: Estimate) -> Estimate {
    let value = x.value.convert(from, to);
    match (from.is_float(), to.is_float()) {
        _ if [from, to].contains(&DType::U64) && !x.is_exact() => Estimate::anything(to, value),
        (_, true) if from == DType::U64 => {
            let by_way_of_carrier = x.value.convert(from, Carrier::of(to).dtype).cast(to);
            Estimate::exact(value).with(by_way_of_carrier.to_f64())
        }
        _ if is_lossless(from, to) => Estimate { value, ..x },
        (_, true) => {
            // A device may convert by way of `f32`, and so round twice.
            let twice = x.mapped(|end| nearest(to, nearest(Carrier::of(to).dtype, end)));
            let once = x.mapped(|end| nearest(to, end));
            Estimate { value, ..once }.or(twice).with(value.to_f64()).flushed(to)
        }
        _ if x.is_exact() => Estimate::exact(value),
        _ if to == DType::Bool => truth(value, x.may_be_nan || x.magnitude() > 0.0, x.spans(0.0)),
        (true, false) => {
            let numbers = Estimate { value, may_be_nan: false, ..x }.mapped(|end| nearest(to, end));
            if x.may_be_nan { numbers.with(0.0) } else { numbers }
        }
        (false, false) => Estimate { value, ..x }.wrapped(to),
    }
}

/// The bits of `x` as a `to`. Those of a zero or a NaN are not fixed.
pub(super) fn bitcast(from: DType, to: DType, x: Estimate) -> Estimate {
    let value = match (x.value, to) {
        (Scalar::Int(bits), DType::F32) => f32::from_bits(bits as u32).into(),
        (Scalar::Int(bits), _) => f64::from_bits(bits as u64).into(),
        (Scalar::Float(x), _) if from == DType::F32 => Scalar::from((x as f32).to_bits()).cast(to),
        (Scalar::Float(x), _) => x.to_bits().into(),
    };
    let is_fixed = x.is_exact() && (to.is_float() || x.magnitude() > 0.0);
    match (is_fixed, to.is_float()) {
        (true, true) => Estimate::stored(to, value),
        (true, false) => Estimate::exact(value),
        (false, _) => Estimate::anything(to, value),
    }
}

/// Whether `to` is a float type that holds every value of the float type `from`.
pub(super) fn is_lossless(from: DType, to: DType) -> bool {
    from.is_float() && to.is_float() && (from == to || from.size() < to.size())
}

/// A weight of attention, converted. Online softmax rounds its weights before it divides them,
/// which errs by as much but in either direction.
pub(super) fn cast_weight(from: DType, to: DType, x: Estimate) -> Estimate {
    let rounded = cast(from, to, x);
    narrow_rounding(to).map_or(rounded, |error| rounded.or(x.widened(error, 0.0)))
}

/// The greatest relative error of one rounding, if `dtype` is a 16-bit float.
pub(super) fn narrow_rounding(dtype: DType) -> Option<f64> {
    match dtype {
        DType::F16 => Some(crate::f16::EPSILON.to_f64() / 2.0),
        DType::BF16 => Some(crate::bf16::EPSILON.to_f64() / 2.0),
        _ => None,
    }
}

/// Every result of `op` on the two ranges, unrounded, for an op that is monotonic between `turns`.
pub(super) fn corners(
    op: BinaryOp,
    value: Scalar,
    [a, b]: [Estimate; 2],
    turns: &[f64],
) -> Estimate {
    let (lefts, rights) = (a.probes(turns), b.probes(turns));
    let pairs = lefts.iter().flat_map(|&a| rights.iter().map(move |&b| (a, b)));
    pairs.fold(Estimate::empty(value), |range, (a, b)| range.with(scalar::float_binary(op, a, b)))
}

fn float_binary(op: BinaryOp, dtype: DType, value: Scalar, a: Estimate, b: Estimate) -> Estimate {
    let epsilon = Carrier::of(dtype).epsilon;
    let range = |turns| corners(op, value, [a, b], turns);
    // A product, also one that stands for a quotient or a power, may stay unrounded for a sum.
    let fusable = |range: Estimate| range.rounded(dtype).or(range);
    match op {
        BinaryOp::Mul if dtype == DType::F64 => {
            let product = range(&[0.0]).widened(epsilon, 0.0).rounded(dtype);
            let overflows = a.magnitude().max(b.magnitude()).is_finite() && product.has_numbers();
            let finite = product.mapped(|end| end.clamp(f64::MIN, f64::MAX));
            if overflows { product.or(finite) } else { product }
        }
        BinaryOp::Mul => fusable(range(&[0.0])),
        BinaryOp::Div => fusable(range(&[0.0]).widened(QUOTIENT_ULPS * epsilon, 0.0)),
        BinaryOp::Pow if a.low < 0.0 && b.low < b.high => Estimate::anything(dtype, value),
        BinaryOp::Pow => {
            let ulps = MATH_ULPS + 2.0 * b.magnitude().min(GREATEST_EXPONENT);
            // A cube is two products, and the first may be rounded too.
            let first = narrow_rounding(dtype).filter(|_| b.spans(3.0)).unwrap_or(0.0);
            fusable(range(&[0.0, 1.0]).widened(ulps * epsilon + first, 0.0))
        }
        BinaryOp::Rem if wraps_around(a, b) => {
            let size = a.magnitude().min(b.magnitude());
            let ends = range(&[0.0]).with(0.0);
            ends.with(a.low.clamp(-size, 0.0)).with(a.high.clamp(0.0, size))
        }
        // An unrounded product may lie on a tie, which an addend too small for `f64` still breaks.
        BinaryOp::Add | BinaryOp::Sub if dtype != DType::F64 && one_dwarfs_other(a, b, epsilon) => {
            range(&[0.0]).widened(f64::EPSILON, 0.0).rounded(dtype)
        }
        _ => range(&[0.0]).rounded(dtype),
    }
}

fn one_dwarfs_other(a: Estimate, b: Estimate, epsilon: f64) -> bool {
    let (a, b) = (a.magnitude(), b.magnitude());
    a.min(b) > 0.0 && a.min(b) < a.max(b) * epsilon
}

/// Whether the remainder may jump within these ranges.
fn wraps_around(a: Estimate, b: Estimate) -> bool {
    if (a.is_exact() && b.is_exact()) || !a.has_numbers() || !b.has_numbers() {
        return false;
    }
    let quotients = corners(BinaryOp::Div, a.value, [a, b], &[0.0]).widened(f64::EPSILON, 0.0);
    quotients.magnitude().is_infinite() || quotients.low.trunc() != quotients.high.trunc()
}

fn integer_binary(op: BinaryOp, dtype: DType, value: Scalar, a: Estimate, b: Estimate) -> Estimate {
    use BinaryOp::*;
    let monotonic = match (op, dtype) {
        (Add | Sub | Mul | Max | Min, _) if dtype != DType::U64 => op,
        (And, DType::Bool) => Min,
        (Or, DType::Bool) => Max,
        _ => return Estimate::anything(dtype, value),
    };
    corners(monotonic, value, [a, b], &[]).wrapped(dtype)
}

fn comparison(op: BinaryOp, value: Scalar, a: Estimate, b: Estimate) -> Estimate {
    let are_numbers = a.has_numbers() && b.has_numbers();
    let less = are_numbers && a.low < b.high;
    let greater = are_numbers && a.high > b.low;
    let equal = are_numbers && a.low <= b.high && b.low <= a.high;
    let unordered = a.may_be_nan || b.may_be_nan;
    match op {
        BinaryOp::Eq => truth(value, equal, less || greater || unordered),
        BinaryOp::Ne => truth(value, less || greater || unordered, equal),
        BinaryOp::Lt => truth(value, less, equal || greater || unordered),
        _ => truth(value, less || equal, greater || unordered),
    }
}

fn truth(value: Scalar, may_hold: bool, may_fail: bool) -> Estimate {
    Estimate { value, low: f64::from(!may_fail), high: f64::from(may_hold), may_be_nan: false }
}
