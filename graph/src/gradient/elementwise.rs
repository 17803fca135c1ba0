//! The rules of elementwise ops.
//!
//! A cotangent of 0 passes on 0, even where the slope is infinite or NaN. So the side that a `select`
//! did not take, or an overflow that was divided away, spoils no gradient.

use std::collections::HashSet;
use std::f64::consts::FRAC_2_SQRT_PI;

use super::layers;
use super::step::{Step, became_nan, number};
use crate::{BinaryOp, Op, OpClass, UnaryOp, Value};

/// How many values the search for a singularity visits before it assumes one.
const MAX_SEARCH: usize = 64;

pub(super) fn unary<'g>(step: &Step<'_, 'g>, op: UnaryOp, x: Value<'g>) -> Option<Value<'g>> {
    use UnaryOp::*;
    let Step { y, dy, .. } = *step;
    let share = match op {
        Not | IsNan | Floor | Ceil | Round => return None,
        Neg => return Some(-dy),
        Abs => return Some(x.less(0).select(-dy, x.greater(0).select(dy, 0))),
        Sqrt => 0.5 * dy / y,
        Exp => dy * y,
        Expm1 => dy * x.exp(),
        Log => dy / x,
        Log1p => dy / (x + 1.0),
        Sin => dy * x.cos(),
        Cos => -dy * x.sin(),
        Atan => dy / (x * x + 1.0),
        Tanh => dy * (1.0 - y * y),
        Erf => dy * FRAC_2_SQRT_PI * (-(x * x)).exp(),
    };
    Some(guarded(step, y, share))
}

pub(super) fn binary<'g>(
    step: &Step<'_, 'g>,
    op: BinaryOp,
    [a, b]: [Value<'g>; 2],
    side: usize,
) -> Option<Value<'g>> {
    use BinaryOp::*;
    let (Step { y, dy, .. }, [own, other]) = (*step, if side == 0 { [a, b] } else { [b, a] });
    Some(match (op, side) {
        (And | Or | Xor | Shl | Shr | Eq | Ne | Lt | Le, _) => return None,
        (Add, _) | (Sub | Rem, 0) => dy,
        (Sub, _) => -dy,
        (Mul, _) => guarded(step, other, dy * other),
        (Div, 0) if is_plain_divisor(b) => dy / b,
        (Div, 0) => absorbed(dy, dy / b),
        (Div, _) => absorbed(dy, -dy * y / b),
        (Rem, _) => absorbed(dy, -dy * ((a - y) / b).round()),
        (Pow, 0) if is_whole_power(b) => guarded(step, a, dy * b * a.pow(b - 1.0)),
        (Pow, 0) => absorbed(dy, dy * absorbed(b, b * a.pow(b - 1.0))),
        (Pow, _) => absorbed(dy, dy * absorbed(y, y * a.log())),
        // At a fixed bound the slope is 0, as a ReLU's is. The result tells, so `own` need not be kept.
        (Max | Min, _) if number(other).is_some() && !step.activity.is_active(other) => {
            y.equal(other).select(0, dy)
        }
        (Max | Min, _) => {
            let loses = if op == Max { own.less(other) } else { other.less(own) };
            loses.select(0, own.equal(other).select(0.5 * dy, dy))
        }
    })
}

/// `product`, but 0 where it is NaN because its `factor` is 0.
fn absorbed<'g>(factor: Value<'g>, product: Value<'g>) -> Value<'g> {
    (product.is_nan() & became_nan(factor, factor * f64::INFINITY)).select(0, product)
}

/// `share`, which is the cotangent times a function of `read`.
fn guarded<'g>(step: &Step<'_, 'g>, read: Value<'g>, share: Value<'g>) -> Value<'g> {
    if may_be_singular(step, read) { absorbed(step.dy, share) } else { share }
}

/// Whether `value` may be infinite or NaN although the inputs and matmuls before it are not.
fn may_be_singular<'g>(step: &Step<'_, 'g>, value: Value<'g>) -> bool {
    use {BinaryOp::*, UnaryOp::*};
    let (mut seen, mut pending) = (HashSet::new(), vec![value]);
    while let Some(value) = pending.pop() {
        if !seen.insert(value.id()) || !value.dtype().is_float() {
            continue;
        }
        if let Some(operand) = layers::operand_of_bounded(step, value) {
            pending.push(operand);
            continue;
        }
        let (op, operands) = value.definition();
        let is_singular = match op {
            Op::Unary(op) => matches!(op, Sqrt | Exp | Expm1 | Log | Log1p),
            Op::Binary(Mul) => operands.iter().all(|&factor| number(factor).is_none()),
            Op::Binary(Div | Rem) => !is_plain_divisor(operands[1]),
            Op::Binary(Pow) => !is_whole_power(operands[1]),
            _ => number(value).is_some_and(|number| !number.is_finite()),
        };
        if is_singular || seen.len() > MAX_SEARCH {
            return true;
        }
        pending.extend(operands.into_iter().filter(|_| op.class() != OpClass::Contraction));
    }
    false
}

/// Whether it is a number other than 0, or the size that a mean divides by.
fn is_plain_divisor(mut value: Value) -> bool {
    while let (Op::Cast(_) | Op::Unary(UnaryOp::Sqrt), operands) = value.definition() {
        value = operands[0];
    }
    matches!(value.definition().0, Op::Size(_)) || number(value).is_some_and(f64::is_normal)
}

fn is_whole_power(exponent: Value) -> bool {
    number(exponent).is_some_and(|exponent| exponent >= 1.0 && exponent.fract() == 0.0)
}
