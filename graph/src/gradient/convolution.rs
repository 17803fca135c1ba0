//! The gradient of a convolution's operand is a convolution too. The rules of its primitives would
//! store a cotangent for every tap of every window.

use super::movement::placed;
use super::primitives::matmul;
use super::step::{Shares, Step};
use crate::{Dim, Op, Shape, Sliding, Value};

/// How the windows lie along one spatial axis.
struct Slide {
    size: usize,
    stride: usize,
    dilation: usize,
    /// The padding before the operand.
    before: Dim,
}

/// A product of `[batch, windows, taps * channels]` and weights, as the builder writes a convolution.
pub(super) fn convolution<'g>(step: &Step<'_, 'g>) -> Option<Shares<'g>> {
    let factors @ [rows, weights] = step.operands(step.y, &Op::MatMul)?;
    let [taps] = step.operands(rows, &Op::Reshape(rows.shape()))?;
    let (x, slides) = slides(step, taps)?;
    let (n, shape) = (slides.len(), taps.shape());
    let depth = shape[n + 1..].iter().product();
    if weights.rank() != 2 || rows.shape().last() != Some(&depth) || !step.activity.is_active(x) {
        return None;
    }

    let dy = step.dy.reshape([&shape[..=n], &[weights.dim(1)]].concat());
    let dy = dy.permute(&Vec::from_iter([0, n + 1].into_iter().chain(1..=n)));
    let filter = weights.reshape([&shape[n + 1..], &[weights.dim(1)]].concat());
    let filter = filter.permute(&Vec::from_iter([n + 1, n].into_iter().chain(0..n)));
    let share = transposed(dy, filter, &slides, &x.shape());
    let mut shares =
        vec![(x, share.permute(&Vec::from_iter([0].into_iter().chain(2..n + 2).chain([1]))))];
    shares.extend(step.activity.is_active(weights).then(|| (weights, matmul(step.dy, factors, 1))));
    Some(shares)
}

/// The `[batch, spatial..., channels]` that `taps` are the windows of, before any padding with zeros.
fn slides<'g>(step: &Step<'_, 'g>, taps: Value<'g>) -> Option<(Value<'g>, Vec<Slide>)> {
    let n = taps.rank().checked_sub(2)? / 2;
    let (windows, within) = ((0..n).map(|axis| 1 + 2 * axis), (0..n).map(|axis| 2 + 2 * axis));
    let order = [0].into_iter().chain(windows).chain(within).chain([2 * n + 1]).collect();
    let ([mut x], mut slides) = (step.operands(taps, &Op::Permute(order))?, Vec::new());
    for spatial in (0..n).rev() {
        let (Op::Window { axis, size, stride, dilation }, operands) = step.inside(x)? else {
            return None;
        };
        slides.insert(0, Slide { size, stride, dilation, before: Dim::ZERO });
        x = Some(operands[0]).filter(|_| axis == 1 + 2 * spatial)?;
    }
    while let Some((Op::Pad { axis, before, .. }, operands)) = step.inside(x)
        && (1..=n).contains(&axis)
        && !step.activity.is_active(operands[1])
    {
        slides[axis - 1].before = &slides[axis - 1].before + before;
        x = operands[0];
    }
    (n > 0).then_some((x, slides))
}

/// The transposed convolution, channels-first, for a channels-last operand of `shape`.
fn transposed<'g>(dy: Value<'g>, filter: Value<'g>, slides: &[Slide], shape: &Shape) -> Value<'g> {
    let sliding = Sliding::new().dilation(slides.iter().map(|slide| slide.dilation));
    // With no strides it is a plain one, which computes nothing for the padding.
    let padding = |(axis, slide): (usize, &Slide)| {
        let before = Dim::from(slide.size - 1) * slide.dilation - &slide.before;
        let after = &shape[axis + 1] + &slide.before - dy.dim(axis as isize + 2);
        (slide.stride == 1).then_some((before.known()?, after.known()?))
    };
    if let Some(padding) = slides.iter().enumerate().map(padding).collect::<Option<Vec<_>>>() {
        let flipped = (2..filter.rank() as isize).fold(filter, Value::flip).transpose(0, 1);
        return dy.conv(flipped, None, &sliding.uneven_padding(padding));
    }
    let sliding = sliding.stride(slides.iter().map(|slide| slide.stride));
    let mut share = dy.conv_transpose(filter, None, 1, &sliding);
    for (axis, (slide, length)) in (2..).zip(slides.iter().zip(&shape[1..])) {
        let padded = placed(share, axis, Dim::ZERO, &slide.before + length);
        share = padded.slice(axis, &slide.before, length);
    }
    share
}
