//! `log` and `log1p`.
//!
//! A positive number is `2^e (1 + f)` with `1 + f` between `√½` and `√2`, so its logarithm is
//! `e ln 2` plus a polynomial of `f`. Near 1, `e` is 0 and `f` is exact.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2};

use super::coefficients::LOG;
use super::expr::Expr;

/// `e` and `f` of a positive normal number. They are finite for any other.
pub fn split(x: Expr<'_>) -> (Expr<'_>, Expr<'_>) {
    let format = x.format();
    let lowest = format.bits(FRAC_1_SQRT_2);
    let above_lowest = x.bits() - lowest;
    let significand = (above_lowest & (format.least_normal() - 1)) + lowest;
    ((above_lowest >> format.fraction_bits).float(), significand.reinterpreted() - 1.0)
}

/// `log (1 + f)` for an `f` from [`split`].
pub fn log_near_one(f: Expr<'_>) -> Expr<'_> {
    (f.polynomial(f.pick(LOG)) * f).mul_add(f, f)
}

pub fn log(x: Expr<'_>) -> Expr<'_> {
    let (e, f) = split(x);
    with_special_values(x, e.mul_add(LN_2, log_near_one(f)))
}

/// Rounding `1 + x` matters only where `e` is 0, and there `x` is `f` itself.
pub fn log1p(x: Expr<'_>) -> Expr<'_> {
    let sum = x + 1.0;
    let (e, f) = split(sum);
    with_special_values(sum, e.mul_add(LN_2, log_near_one(f.unless(e.eq(0.0), x))))
}

/// The logarithm of any `x`, given what it is for a positive normal one.
fn with_special_values<'a>(x: Expr<'a>, ordinary: Expr<'a>) -> Expr<'a> {
    let format = x.format();
    let if_positive = ordinary.unless(x.bits().gt(format.infinity() - 1), x);
    // A word of ones is a NaN.
    let if_not_zero = (if_positive.bits() | (x.bits() >> (format.width - 1))).reinterpreted();
    if_not_zero.unless(x.magnitude_bits().lt(format.least_normal()), f64::NEG_INFINITY)
}
