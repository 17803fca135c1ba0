//! The exact remainder of floats, in a fixed number of steps.
//!
//! With whole significands, `|x| = a 2^(e + d)` and `|y| = m 2^e`, so the remainder is
//! `(a 2^d mod m) 2^e`. The power comes from squaring modulo `m`, once for each bit of `d`. A
//! product is too wide for an integer, but floats give its quotient to within a few units, and
//! then the wrapped difference is the true one.

use super::expr::{Argument, Expr, PerFloat};

/// The low bits of `d`, which take a squaring each. Two to the power of the rest fits a significand.
const SQUARINGS: PerFloat<i64> = PerFloat { single: 4, double: 6 };

/// Arithmetic modulo a significand, on residues of either sign.
struct Modulus<'a> {
    m: Expr<'a>,
    reciprocal: Expr<'a>,
}

impl<'a> Modulus<'a> {
    /// The residue nearest 0 of a number that is `wrapped` as an integer and `rounded` as a float.
    /// It is off by a few multiples of `m` if the quotient fills a significand.
    fn reduce_wide(&self, wrapped: Expr<'a>, rounded: Expr<'a>) -> Expr<'a> {
        wrapped - (rounded * self.reciprocal).round().integer() * self.m
    }

    fn reduce(&self, a: Expr<'a>) -> Expr<'a> {
        self.reduce_wide(a, a.float())
    }

    /// A residue of `a b`, within a few multiples of `m` of 0.
    fn multiply(&self, a: Expr<'a>, b: Expr<'a>) -> Expr<'a> {
        self.reduce_wide(a * b, a.float() * b.float())
    }
}

/// `x` less the multiple of `y` next towards 0, like C's `fmod`.
pub fn float_rem<'a>(x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    let (format, squarings) = (x.format(), x.pick(SQUARINGS));
    let ((a, x_field), (m, y_field)) = (x.decomposed(), y.decomposed());
    let modulus = Modulus { m, reciprocal: 1.0 / m.float() };

    let d = x_field - y_field;
    let mut power = modulus.reduce(1.like(d) << (d >> squarings));
    for position in (0..squarings).rev() {
        power = modulus.reduce(modulus.multiply(power, power) << ((d >> position) & 1));
    }
    let residue = modulus.reduce(modulus.multiply(power, a));
    let residue = residue.unless(residue.lt(0), residue + m);

    // The last place of `y` may be subnormal, so it is applied in two steps.
    let fraction = (residue.float() * (1.0 / format.least_normal() as f64)).behind_barrier();
    let size = fraction * (y_field << format.fraction_bits).reinterpreted();
    let (x_bits, y_bits) = (x.magnitude_bits(), y.magnitude_bits());
    let is_undefined = x_bits.ge(format.infinity()) | y_bits.eq(0) | y.nan();
    size.flipped_by(x.bits()).unless(x_bits.lt(y_bits), x).unless(is_undefined, f64::NAN)
}
