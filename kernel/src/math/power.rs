//! Powers of floats and of integers.

use std::f64::consts::{LN_2, LOG2_E};

use super::exponential::scaled_exp;
use super::expr::{Argument, Expr, PerFloat};
use super::logarithm::{log_near_one, split};
use crate::Ty;

/// The bits of the greatest exponent to which 3 can be raised exactly. Any other whole base has no
/// more exact powers, except for a power of two, whose powers are exact in any case.
const EXACT_EXPONENT_BITS: PerFloat<i64> = PerFloat { single: 4, double: 6 };

/// `x^y` as in C.
pub fn float_pow<'a>(x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    match y.as_constant().map(|constant| constant.to_f64()) {
        Some(-1.0) => 1.0 / x,
        // Up to here, the roundings of the products add up to less than the general error.
        Some(whole @ (0.0 | 1.0 | 2.0 | 3.0 | 4.0)) => constant_power(x, whole as u64),
        Some(fraction) if fraction.fract().abs() > 0.0 => {
            positive_power(x, y).unless(is_negative_and_finite(x) | x.nan(), f64::NAN)
        }
        _ => general_power(x, y),
    }
}

fn general_power<'a>(x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    let (size, is_whole) = (x.abs(), y.floor().eq(y));

    // Nobody expects 10^2 to be just under 100.
    let bits = x.pick(EXACT_EXPONENT_BITS);
    let is_listed = is_whole & y.ge(0.0) & y.lt(1 << bits) & size.floor().eq(size);
    let by_squaring = variable_power(size, (y + x.format().least_normal()).bits(), bits);
    let magnitude = positive_power(x, y).unless(is_listed, by_squaring).unless(size.eq(1.0), 1.0);

    let half = y * 0.5;
    let is_odd = is_whole & half.floor().ne(half);
    let is_one = x.bits().eq(x.format().bits(1.0)) | y.magnitude_bits().eq(0);
    magnitude
        .unless(is_odd, magnitude.flipped_by(x.bits()))
        .unless((is_negative_and_finite(x) & !is_whole) | x.nan() | y.nan(), f64::NAN)
        .unless(is_one, 1.0)
}

/// A subnormal number counts as 0.
fn is_negative_and_finite(x: Expr<'_>) -> Expr<'_> {
    let (format, bits) = (x.format(), x.magnitude_bits());
    x.bits().lt(0) & bits.ge(format.least_normal()) & bits.lt(format.infinity())
}

/// `2^(y e + y log2 (1 + f))` for `|x| = 2^e (1 + f)`. The first product is kept exact, so that only
/// the second, which is at most `|y| / 2`, brings an error into the exponent.
fn positive_power<'a>(x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    let (format, bits) = (x.format(), x.magnitude_bits());
    let (e, f) = split(bits.reinterpreted());
    let fraction = log_near_one(f) * LOG2_E;
    let log2 = (e + fraction)
        .unless(bits.lt(format.least_normal()), f64::NEG_INFINITY)
        .unless(bits.eq(format.infinity()), f64::INFINITY);
    let estimate = y * log2;

    let greatest = format.bias as f64;
    let n = estimate.floor().min(greatest);
    let y_high = (y.bits() & (-1 << 12)).reinterpreted();
    let rest = y.mul_add(fraction, (y - y_high).mul_add(e, y_high.mul_add(e, -n).behind_barrier()));
    scaled_exp(n, rest * LN_2)
        .unless(estimate.gt(greatest + 2.0), f64::INFINITY)
        .unless(estimate.lt(1.0 - greatest), 0.0)
}

/// `x^y`, wrapping. A negative power truncates to 0, except that those of 1 and -1 go by parity.
pub fn integer_pow<'a>(x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    if let Some(Ok(exponent)) = y.as_constant().map(|constant| constant.to_i64().try_into()) {
        return constant_power(x, exponent);
    }
    let width = x.format().width;
    if x.ty() == Ty::U32 {
        return variable_power(x, y, width);
    }
    variable_power(x, y, width - 1).unless(y.lt(0) & x.abs().ne(1), 0)
}

/// `base` to the power of the lowest `bits` of the integer `exponent`.
fn variable_power<'a>(base: Expr<'a>, exponent: Expr<'a>, bits: i64) -> Expr<'a> {
    let (mut square, mut product) = (base, 1.like(base).unless(exponent.bit(0), base));
    for position in 1..bits {
        square = square * square;
        product = product.unless(exponent.bit(position), product * square);
    }
    product
}

fn constant_power(base: Expr<'_>, exponent: u64) -> Expr<'_> {
    match exponent {
        0 => 1.like(base),
        1 => base,
        _ => {
            let root = constant_power(base, exponent / 2);
            if exponent % 2 == 1 { root * root * base } else { root * root }
        }
    }
}
