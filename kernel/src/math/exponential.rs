//! `exp` and the functions made from it.
//!
//! Each writes its argument as `n ln 2 + r` with a whole `n`, takes a polynomial of the small `r`,
//! and scales by `2^n`, which is built from its bits.

use std::f64::consts::{LN_2, LOG2_E};

use pleach_graph::UnaryOp;

use super::coefficients::{
    ERF_ABOVE, ERF_BELOW, ERF_LARGE, ERF_SATURATION, ERF_SMALL, EXP, EXPM1, TANH_REDUCED,
    TANH_SMALL,
};
use super::expr::{Expr, PerFloat};
use crate::{Inst, Ty};

/// `ln 2` is the sum of these. The first has so few bits that its product with an exponent is exact.
const LN_2_PARTS: [f64; 2] = [2839.0 / 4096.0, 3.194_618_494_530_941_5e-5];

/// `2^(n + shift)` for a whole `n`: 0 at the exponent below the normal ones, and infinite above.
pub fn power_of_two(n: Expr<'_>, shift: i64) -> Expr<'_> {
    let format = n.format();
    // The sum is exact, and has the biased exponent in its lowest bits.
    let biased = n + (format.least_normal() + format.bias + shift);
    (biased.bits() << format.fraction_bits).reinterpreted()
}

/// `2^n exp r`, for `r` from 0 to `ln 2`.
pub fn scaled_exp<'a>(n: Expr<'a>, r: Expr<'a>) -> Expr<'a> {
    r.polynomial(r.pick(EXP)).mul_add(r, 1.0) * power_of_two(n, 0)
}

/// `x - n ln 2`, with no more error than one rounding of the result.
fn reduce_closely<'a>(x: Expr<'a>, n: Expr<'a>) -> Expr<'a> {
    let [high, low] = LN_2_PARTS;
    n.mul_add(-low, n.mul_add(-high, x).behind_barrier())
}

/// Rounding `n` down puts `exp r` between 1 and 2, so `2^n` overflows just when the result does.
pub fn exp(x: Expr<'_>) -> Expr<'_> {
    let bias = x.format().bias as f64;
    let x = x.clamp((0.5 - bias) * LN_2, (bias + 1.5) * LN_2);
    let n = (x * LOG2_E).floor();
    if x.ty() == Ty::F32 {
        return scaled_exp(n, n.mul_add(-LN_2, x));
    }
    // In `F64` the product rounds up to the overflowing `n` just before the result overflows.
    let n = n.min(bias);
    // The last product may be all that overflows, so no later sum may be fused with it.
    scaled_exp(n, reduce_closely(x, n)).behind_barrier()
}

/// The runtime's own `exp` if it has one.
fn any_exp(x: Expr<'_>) -> Expr<'_> {
    if x.has_native(UnaryOp::Exp) { x.push(Inst::Unary(UnaryOp::Exp, x.value)) } else { exp(x) }
}

/// `2^n expm1 r + (2^n - 1)`, computed at half its size because `2^n` may overflow when it does not.
pub fn expm1(x: Expr<'_>) -> Expr<'_> {
    let x = x.clamp(-40.0, (x.format().bias as f64 + 1.25) * LN_2);
    let n = (x * LOG2_E).round();
    let r = reduce_closely(x, n);
    let small = r.polynomial(r.pick(EXPM1)).mul_add(r * r, r);
    let half_scale = power_of_two(n, -1);
    let half = half_scale.mul_add(small, half_scale - 0.5);
    (half + half).unless(n.eq(0.0), small)
}

pub fn tanh(x: Expr<'_>) -> Expr<'_> {
    if x.has_native(UnaryOp::Exp) { tanh_from_exp(x) } else { tanh_by_addition(x) }
}

/// A series near 0, where `1 - 2 / (exp 2x + 1)` would cancel.
fn tanh_from_exp(x: Expr<'_>) -> Expr<'_> {
    let size = x.abs();
    let large = (1.0 / (any_exp(size * 2.0) + 1.0)).mul_add(-2.0, 1.0);
    // Either way gives NaN for NaN.
    large.unless(size.lt(0.75), size.odd_series(TANH_SMALL)).flipped_by(x.bits())
}

/// With `x = n ln 2 / 2 + r` and `s = 2^n`, the addition formula joins `(s - 1) / (s + 1)` to
/// `tanh r`. That has one form for every `x`, and needs only two coefficients in `F32`.
fn tanh_by_addition(x: Expr<'_>) -> Expr<'_> {
    // At these limits `r` is 0 and the quotient is of powers of two, so it is exactly 1.
    let limit = LN_2 * x.pick(PerFloat { single: 16.0, double: 32.0 });
    let x = x.clamp(-limit, limit);
    let n = (x * (2.0 * LOG2_E)).round();
    let t = n.mul_add(-LN_2 / 2.0, x).odd_series(TANH_REDUCED);
    let s = power_of_two(n, 0);
    let (below, above) = (s - 1.0, s + 1.0);
    above.mul_add(t, below) / below.mul_add(t, above)
}

pub fn erf(x: Expr<'_>) -> Expr<'_> {
    if x.has_native(UnaryOp::Exp) || x.ty() == Ty::F64 { erf_from_exp(x) } else { erf_as_ratio(x) }
}

/// A series near 0; elsewhere the logarithm of `1 - erf` is close to a parabola.
fn erf_from_exp(x: Expr<'_>) -> Expr<'_> {
    let size = x.abs();
    let small = size * (size * size).polynomial(x.pick(ERF_SMALL));
    let beyond_one = (size - 1.0).min(5.0);
    let large = 1.0 - any_exp(beyond_one.polynomial(x.pick(ERF_LARGE)));
    large.unless(size.lt(1.0), small).flipped_by(x.bits())
}

/// `2v / (1 + v²)` of a rational `v = a / 2b`. It is flat at `v = 1`, which damps the errors of `v`
/// in the tails. Written as `ab / (|ab| + gap²)`, it cannot pass 1.
fn erf_as_ratio(x: Expr<'_>) -> Expr<'_> {
    let x = x.clamp(-ERF_SATURATION, ERF_SATURATION);
    let square = x * x;
    let (a, b) = (x * square.polynomial(ERF_ABOVE), square.polynomial(ERF_BELOW));
    let (product, gap) = (a * b, a.abs().mul_add(-0.5, b));
    product / gap.mul_add(gap, product.abs())
}
