//! Correctly rounded quotients and roots, for devices whose own are a few units off.
//!
//! The device's result for the whole significands is a guess. What it leaves over is small, so
//! wrapping integers give that exactly, and it tells how far the guess must move. Values that are
//! not normal numbers get the device's own result.

use super::expr::Expr;

/// `x / y`.
pub fn quotient<'a>(x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    let format = x.format();
    let ((a, x_field), (b, y_field)) = (x.decomposed(), y.decomposed());
    let (is_less, field) = (a.lt(b), x_field - y_field + format.bias);
    let (a, field) = (a.unless(is_less, a + a), field.unless(is_less, field - 1));

    let reciprocal = 1.0 / b.float();
    let left_by = |guess: Expr<'a>| (a << format.fraction_bits) - guess * b;
    let guess = (a.float() * reciprocal * format.least_normal() as f64).integer();
    let below = guess + (left_by(guess).float() * reciprocal).floor().integer();
    let nearest = below.unless((left_by(below) << 1).gt(b), below + 1);

    let size = composed(nearest, field).unless(field.gt(2 * format.bias), f64::INFINITY);
    let has_normal_divisor = is_normal(y.magnitude_bits());
    let is_ordinary = is_normal(x.magnitude_bits()) & has_normal_divisor & field.gt(0);
    // A huge divisor's reciprocal may be 0, and infinity times that is NaN.
    let stays = x.magnitude_bits().ge(format.infinity()) & has_normal_divisor;
    (x / y)
        .unless(stays, x.flipped_by(y.bits()))
        .unless(is_ordinary, size.flipped_by(x.bits() ^ y.bits()))
}

/// The square root of `x`.
pub fn root<'a>(x: Expr<'a>) -> Expr<'a> {
    let (format, (a, field)) = (x.format(), x.decomposed());
    let twice_field = field + format.bias;
    let a = a.unless(twice_field.bit(0), a + a);

    let left_by = |guess: Expr<'a>| (a << format.fraction_bits) - guess * guess;
    let guess = (a.float() * format.least_normal() as f64).sqrt().integer();
    let below = guess + (left_by(guess).float() / (guess + guess).float()).floor().integer();
    let nearest = below.unless(left_by(below).gt(below), below + 1);
    x.sqrt().unless(is_normal(x.bits()), composed(nearest, twice_field >> 1))
}

/// The float with this whole significand and exponent field.
fn composed<'a>(significand: Expr<'a>, field: Expr<'a>) -> Expr<'a> {
    (((field - 1) << field.format().fraction_bits) + significand).reinterpreted()
}

/// Whether `bits` are those of a positive normal number.
fn is_normal(bits: Expr<'_>) -> Expr<'_> {
    bits.ge(bits.format().least_normal()) & bits.lt(bits.format().infinity())
}
