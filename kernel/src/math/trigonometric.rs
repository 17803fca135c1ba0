//! `sin`, `cos` and `atan`.
//!
//! An angle of 1 or more is `m 2^e` with a whole `m`. The bits of `2^e / 2π` before the point only
//! add whole turns, so two words after the point are all that `m` need be multiplied by. Counted in
//! `2^-width` turns, the angle wraps as integers do, however large it is.

use std::f64::consts::{FRAC_PI_2, TAU};

use super::coefficients::{ATAN, COS, SIN, TURNS_PER_RADIAN};
use super::expr::{Argument, Expr};

pub fn sin(x: Expr<'_>) -> Expr<'_> {
    let (phase, rest) = reduce(x);
    sine_at(x, phase, rest).flipped_by(x.bits())
}

pub fn cos(x: Expr<'_>) -> Expr<'_> {
    let (phase, rest) = reduce(x);
    sine_at(x, phase + (1 << (x.format().width - 2)), rest)
}

/// The sine of `rest` radians more than the quarter turns in the top two bits of `phase`.
fn sine_at<'a>(x: Expr<'a>, phase: Expr<'a>, rest: Expr<'a>) -> Expr<'a> {
    let format = x.format();
    let square = rest * rest;
    let cosine = square.polynomial(x.pick(COS)).mul_add(square, 1.0);
    let value = rest.odd_series(SIN).unless((phase << 1).lt(0), cosine).flipped_by(phase);
    value.unless(x.magnitude_bits().gt(format.infinity() - 1), f64::NAN)
}

/// `|x|` as quarter turns, in the top two bits of an integer, and a rest of less than 1 radian.
fn reduce(x: Expr<'_>) -> (Expr<'_>, Expr<'_>) {
    let format = x.format();
    let bits = x.magnitude_bits();
    let significand = (bits & (format.least_normal() - 1)) | format.least_normal();
    let [high, low] = turns_per_unit((bits >> format.fraction_bits) - format.bias);

    // The low word is taken as signed, which halves its product, and the high word makes up for it.
    let turns = significand * (high - (low >> (format.width - 1)));
    let unit = (-format.width as f64).exp2();
    let fine = significand.float() * (low.float() * (4.0 * unit));
    let rest = ((turns << 2).float() + fine).behind_barrier() * (TAU / 4.0 * unit);
    let phase = turns + (1 << (format.width - 3));

    let is_small = bits.lt(format.bits(1.0));
    (phase.unless(is_small, 0), rest.unless(is_small, bits.reinterpreted()))
}

/// The first two words after the point of `u / 2π`, where `u` is the last place of a float with this
/// `exponent`, which is not negative.
fn turns_per_unit(exponent: Expr<'_>) -> [Expr<'_>; 2] {
    let width = exponent.format().width;
    let table = exponent.pick(TURNS_PER_RADIAN);
    let mut words: Vec<_> = table.iter().map(|&word| (word as i64).like(exponent)).collect();
    // Each bit of the exponent that counts whole words halves the choice, down to three words.
    while words.len() > 3 {
        let skip = words.len() / 2 - 1;
        let is_set = exponent.bit((skip as i64 * width).ilog2().into());
        let choices = words.iter().zip(&words[skip..]);
        words = choices.map(|(near, &far)| near.unless(is_set, far)).collect();
    }
    let shift = exponent & (width - 1);
    [0, 1].map(|at| (words[at] << shift) | words[at + 1].shr_unsigned(width.like(shift) - shift))
}

/// Beyond 1 it is a quarter turn less the arctangent of the reciprocal.
pub fn atan(x: Expr<'_>) -> Expr<'_> {
    let size = x.magnitude_bits().reinterpreted();
    let is_large = x.magnitude_bits().gt(x.format().bits(1.0));
    let angle = size.unless(is_large, 1.0 / size).odd_series(ATAN);
    angle.unless(is_large, FRAC_PI_2 - angle).flipped_by(x.bits())
}
