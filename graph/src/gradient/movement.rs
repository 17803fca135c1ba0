//! The rules of ops that move elements: each cotangent goes back to where its element came from.

use super::step::zeros_like;
use crate::{DType, Dim, ReduceOp, Shape, Value};

/// Up to this many windows that overlap are added one by one, which needs no division of indices.
const MAX_UNROLLED_OVERLAP: usize = 8;

pub(super) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = order.to_vec();
    order.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
    inverse
}

/// `x` from `start` along an `axis` of zeros, and cut off where that ends.
pub(super) fn placed(x: Value, axis: isize, start: Dim, length: Dim) -> Value {
    // An empty slice may start anywhere.
    let before = start.at_least(0);
    let after = (&length - &before - x.dim(axis)).at_least(0);
    let padded = x.pad_or_crop(axis, before, after, x.scalar_like(0));
    if padded.dim(axis) == length { padded } else { padded.slice(axis, 0, length) }
}

/// For a slice of an axis of this `length`.
pub(super) fn slice(dy: Value, axis: isize, start: Dim, step: i64, length: Dim) -> Value {
    let (dy, start) =
        if step < 0 { (dy.flip(axis), start + (dy.dim(axis) - 1) * step) } else { (dy, start) };
    let stride = if dy.dim(axis) == Dim::ONE { 1 } else { step.unsigned_abs() as usize };
    placed(spread(dy, axis as usize, stride), axis, start, length)
}

/// The sum of the windows at `axis`, each in its place. It may be longer than what they were of.
pub(super) fn overlap_add(
    windows: Value,
    axis: usize,
    size: usize,
    stride: usize,
    dilation: usize,
) -> Value {
    // A window is cut into `parts` of `width` taps, which lie `gap` rows of that width apart.
    let (windows, width, gap) = match dilation {
        1 => (windows, stride, 1),
        _ => (spread(windows, axis, stride), 1, dilation),
    };
    let (at, parts) = (axis as isize, size.div_ceil(width));
    let windows = placed(windows, at + 1, Dim::ZERO, (parts * width).into());
    let windows = windows.reshape(windows.shape().with_axis(axis + 1, [parts, width]));
    let rows = windows.dim(at) + Dim::from(parts - 1) * gap;
    let sum = if parts <= MAX_UNROLLED_OVERLAP {
        let shifted =
            |n: usize| placed(windows.slice(at + 1, n, 1), at, Dim::from(n) * gap, rows.clone());
        (1..parts).fold(shifted(0), |sum, part| sum + shifted(part))
    } else {
        // Lines that are written `gap` longer than they are read each start `gap` later.
        let lines = placed(windows.transpose(at, at + 1), at + 1, Dim::ZERO, &rows + gap);
        let flat = merged(lines, axis).slice(at, 0, &rows * parts);
        flat.reshape(flat.shape().with_axis(axis, [parts.into(), rows])).sum(at)
    };
    merged(merged(sum, axis), axis)
}

pub(super) fn gather<'g>(
    dy: Value<'g>,
    axis: usize,
    x: Value<'g>,
    indices: Value<'g>,
) -> Value<'g> {
    let count = indices.shape().elements();
    let order = Vec::from_iter([axis].into_iter().chain((0..x.rank()).filter(|&n| n != axis)));
    let rows = dy.reshape(x.shape().with_axis(axis, [&count])).permute(&order);
    let zeros = dy.scalar_like(0).broadcast(rows.shape().with_axis(0, [x.dim(axis as isize)]));
    zeros.scatter(indices.reshape([count]), rows, Some(ReduceOp::Sum)).permute(&inverse(&order))
}

pub(super) fn update_slice<'g>(
    dy: Value<'g>,
    axis: usize,
    operands: &[Value<'g>],
    operand: usize,
) -> Value<'g> {
    let (axis, update, start) = (axis as isize, operands[1], operands[2]);
    match operand {
        0 => dy.update_slice(axis, zeros_like(update), start),
        _ => dy.gather(axis, dy.graph().iota(update.dim(axis)) + start.cast(DType::I64)),
    }
}

/// With `stride - 1` zeros after each element along `axis`.
fn spread(x: Value, axis: usize, stride: usize) -> Value {
    let after = axis as isize + 1;
    if stride == 1 { x } else { merged(x.unsqueeze(after).pad(after, 0, stride - 1, 0), axis) }
}

/// With `axis` and the next as one.
fn merged(x: Value, axis: usize) -> Value {
    let (shape, both) = (x.shape(), x.dim(axis as isize) * x.dim(axis as isize + 1));
    let (before, after) = (shape.iter().take(axis), shape.iter().skip(axis + 2));
    x.reshape(Shape::from_iter(before.chain([&both]).chain(after)))
}
