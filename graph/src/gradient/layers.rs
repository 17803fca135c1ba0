//! Layers whose gradient is more exact, or needs less kept, than that of their primitives.

use super::step::{Shares, Step, became_nan};
use crate::BinaryOp::{Add, Div, Max, Mul, Pow, Sub};
use crate::UnaryOp::{Abs, Exp, Log, Log1p, Neg, Sqrt};
use crate::{Dim, Op, ReduceOp, Value};

/// The parts of a softmax, or of its logarithm.
pub(super) struct Softmax<'g> {
    pub x: Value<'g>,
    pub axes: Vec<isize>,
    greatest: Value<'g>,
}

impl<'g> Softmax<'g> {
    pub fn at(step: &Step<'_, 'g>, y: Value<'g>) -> Option<Self> {
        let [powers, total] = step.binary(y, Div)?;
        Self::summed(step, step.unary(powers, Exp)?, total)
    }

    fn summed(step: &Step<'_, 'g>, shifted: Value<'g>, total: Value<'g>) -> Option<Self> {
        let ([x, greatest], (powers, axes)) =
            (step.binary(shifted, Sub)?, step.reduced(total, ReduceOp::Sum)?);
        let fits = step.unary(powers, Exp)? == shifted
            && step.reduced(greatest, ReduceOp::Max)? == (x, axes.clone());
        fits.then_some(Self { x, axes, greatest })
    }

    /// `weights`, with 0 in place of the NaNs of a row that is all masked.
    pub fn seen(&self, weights: Value<'g>) -> Value<'g> {
        became_nan(self.greatest, self.greatest + f64::INFINITY).select(0, weights)
    }
}

/// The parts of a layer norm or an RMS norm.
struct Norm<'g> {
    x: Value<'g>,
    axes: Vec<isize>,
    deviation: Value<'g>,
    is_centred: bool,
}

impl<'g> Norm<'g> {
    fn at(step: &Step<'_, 'g>, y: Value<'g>) -> Option<Self> {
        let [scaled, deviation] = step.binary(y, Div)?;
        let [variance, epsilon] = step.binary(step.unary(deviation, Sqrt)?, Add)?;
        let (square, axes) = averaged(step, variance)?;
        let is_square = step.binary(square, Mul) == Some([scaled; 2])
            || step.binary(square, Pow).is_some_and(|[x, n]| x == scaled && step.is_number(n, 2.0));
        if !is_square || epsilon.rank() > 0 || step.activity.is_active(epsilon) {
            return None;
        }
        let uncentred = (step.binary(scaled, Sub))
            .filter(|&[x, mean]| averaged(step, mean) == Some((x, axes.clone())))
            .map(|[x, _]| x);
        Some(Self {
            x: uncentred.unwrap_or(scaled),
            axes,
            deviation,
            is_centred: uncentred.is_some(),
        })
    }
}

/// What `mean` is the mean of, and along which axes.
fn averaged<'g>(step: &Step<'_, 'g>, mean: Value<'g>) -> Option<(Value<'g>, Vec<isize>)> {
    let [sum, count] = step.binary(mean, Div)?;
    let ((x, axes), [size]) =
        (step.reduced(sum, ReduceOp::Sum)?, step.operands(count, &Op::Cast(mean.dtype()))?);
    let count = axes.iter().map(|&axis| x.dim(axis)).product::<Dim>();
    (size.definition().0 == Op::Size(count)).then_some((x, axes))
}

fn sigmoid_operand<'g>(step: &Step<'_, 'g>, y: Value<'g>) -> Option<Value<'g>> {
    let [one, sum] = step.binary(y, Div)?;
    let [other_one, power] = step.binary(sum, Add)?;
    let x = step.unary(step.unary(power, Exp)?, Neg)?;
    (step.is_number(one, 1.0) && step.is_number(other_one, 1.0)).then_some(x)
}

/// The operand of `y`, if that is a layer whose result is finite where its operand is.
pub(super) fn operand_of_bounded<'g>(step: &Step<'_, 'g>, y: Value<'g>) -> Option<Value<'g>> {
    sigmoid_operand(step, y).or_else(|| Some(Norm::at(step, y)?.x))
}

pub(super) fn sigmoid<'g>(step: &Step<'_, 'g>) -> Option<Shares<'g>> {
    let (x, y) = (sigmoid_operand(step, step.y)?, step.y);
    Some(vec![(x, step.dy * y * (1.0 - y))])
}

/// `max(x, 0) + log1p(exp(-|x|))` is smooth at 0, although its terms are not.
pub(super) fn softplus<'g>(step: &Step<'_, 'g>) -> Option<Shares<'g>> {
    let [ramp, rest] = step.binary(step.y, Add)?;
    let ([x, zero], power) = (step.binary(ramp, Max)?, step.unary(rest, Log1p)?);
    let magnitude = step.unary(step.unary(power, Exp)?, Neg)?;
    (step.is_number(zero, 0.0) && step.unary(magnitude, Abs)? == x)
        .then(|| vec![(x, step.dy * x.sigmoid())])
}

pub(super) fn softmax<'g>(step: &Step<'_, 'g>) -> Option<Shares<'g>> {
    let softmax = Softmax::at(step, step.y)?;
    let (y, dy) = (softmax.seen(step.y), step.dy);
    Some(vec![(softmax.x, y * (dy - (dy * y).reduce(ReduceOp::Sum, &softmax.axes)))])
}

pub(super) fn log_softmax<'g>(step: &Step<'_, 'g>) -> Option<Shares<'g>> {
    let [shifted, logarithm] = step.binary(step.y, Sub)?;
    let softmax = Softmax::summed(step, shifted, step.unary(logarithm, Log)?)?;
    let total = step.dy.reduce(ReduceOp::Sum, &softmax.axes);
    Some(vec![(softmax.x, step.dy - softmax.seen(step.y.exp()) * total)])
}

pub(super) fn norm<'g>(step: &Step<'_, 'g>) -> Option<Shares<'g>> {
    let (Norm { x, axes, deviation, is_centred }, Step { y, dy, .. }) =
        (Norm::at(step, step.y)?, *step);
    // With a batch norm's gain taken out, the two sums are the gradients of the gain and the bias.
    let (dy, gain) = factored(dy, &axes).map_or((dy, None), |[dy, gain]| (dy, Some(gain)));
    let centred = if is_centred { dy - dy.mean_over(&axes) } else { dy };
    let share = (centred - y * (dy * y).mean_over(&axes)) / deviation;
    Some(vec![(x, gain.map_or(share, |gain| share * gain))])
}

/// The factors of `product`, if the second is the same all along `axes`.
fn factored<'g>(product: Value<'g>, axes: &[isize]) -> Option<[Value<'g>; 2]> {
    let (Op::Binary(Mul), factors) = product.definition() else { return None };
    let [rest, gain] = factors.try_into().ok()?;
    let lacking = (product.rank() - gain.rank()) as isize;
    let is_even = axes.iter().all(|&axis| axis < lacking || gain.dim(axis - lacking) == Dim::ONE);
    (is_even && rest.shape() == product.shape()).then_some([rest, gain])
}
