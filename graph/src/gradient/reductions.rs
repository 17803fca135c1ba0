//! The rules of ops that combine elements. Elements that tie for a maximum or a minimum share its
//! cotangent evenly, except that in a pool the first has it all, and in a scan the last.

use super::step::{Step, zeros_like};
use crate::ReduceOp::{self, Max, Min, Product, Sum};
use crate::{DType, Dim, Op, Shape, Value};

/// No axis that a kernel can run along is longer than 2 to this power.
const MAX_LENGTH_BITS: u32 = 31;

pub(super) fn reduce<'g>(
    step: &Step<'_, 'g>,
    op: ReduceOp,
    x: Value<'g>,
    axes: &[isize],
) -> Value<'g> {
    let Step { y, dy, .. } = *step;
    match op {
        Sum => dy.broadcast(x.shape()),
        Product => {
            let (mut share, mut partial) = (dy, x);
            for &axis in axes {
                share *= before(partial, axis) * before(partial.flip(axis), axis).flip(axis);
                partial = partial.reduce(Product, &[axis]);
            }
            share
        }
        Max | Min if is_pool(x) => {
            let kept = |(axis, size)| if axes.contains(&axis) { size } else { &Dim::ONE };
            let taps = positions(x, (0..).zip(x.shape().iter()).map(kept).collect());
            let first = loses(op, x, y).select(i32::MAX, taps).reduce(Min, axes);
            taps.equal(first).select(dy, 0)
        }
        Max | Min => {
            let loses = loses(op, x, y);
            let ties = (!loses).cast(dy.widened().dtype()).reduce(Sum, axes);
            loses.select(0, (dy.widened() / ties).cast(dy.dtype()))
        }
    }
}

pub(super) fn scan<'g>(step: &Step<'_, 'g>, op: ReduceOp, x: Value<'g>, axis: isize) -> Value<'g> {
    let Step { y, dy, .. } = *step;
    match op {
        Sum => dy.flip(axis).scan(Sum, axis).flip(axis),
        Product => {
            // `later[i] = dy[i] + x[i + 1] * later[i + 1]`, by doubling: no element is divided by.
            let length = x.dim(axis);
            let ahead = |x: Value<'g>, by: i64| {
                let by = length.at_most(by);
                x.pad(axis, 0, &by, 0).slice(axis, by, &length)
            };
            let (mut later, mut factors) = (dy, ahead(x, 1));
            let distances = (0..MAX_LENGTH_BITS).map(|bits| 1_i64 << bits);
            for by in distances.take_while(|&by| length.known().is_none_or(|length| by < length)) {
                (later, factors) =
                    (later + factors * ahead(later, by), factors * ahead(factors, by));
            }
            later * before(x, axis)
        }
        Max | Min => {
            let leaders = loses(op, x, y).select(0, positions(x, x.shape())).scan(Max, axis);
            let zeros = zeros_like(x).flattened();
            zeros.scatter(leaders.flattened(), dy.flattened(), Some(Sum)).reshape(x.shape())
        }
    }
}

/// The shares of what is written over, and of the updates.
pub(super) fn scatter<'g>(
    step: &Step<'_, 'g>,
    combine: Option<ReduceOp>,
    [x, indices, updates]: [Value<'g>; 3],
) -> [Value<'g>; 2] {
    let Step { y, dy, .. } = *step;
    let at = |rows: Value<'g>| rows.gather(0, indices);
    let count = |[own, updates]: [Value<'g>; 2]| {
        own.cast(DType::I32).scatter(indices, updates.cast(DType::I32), Some(Sum))
    };
    match combine {
        None => {
            let column =
                |rows: Dim| Shape::from([vec![rows], vec![Dim::ONE; x.rank() - 1]].concat());
            let turns = positions(x, column(indices.dim(0)));
            let last =
                turns.scalar_like(-1).broadcast(column(x.dim(0))).scatter(indices, turns, None);
            [last.less(0).select(dy, 0), at(last).equal(turns).select(at(dy), 0)]
        }
        Some(Sum) => [dy, at(dy)],
        Some(Product) => {
            let [own, others] = [x, updates].map(|x| x.equal(0).select(1, x));
            let (zeros, rest) =
                (count([x.equal(0), updates.equal(0)]), own.scatter(indices, others, combine));
            let alone = zeros.equal(1).select(rest, 0);
            [
                dy * x.equal(0).select(alone, y / own),
                at(dy) * updates.equal(0).select(at(alone), at(y) / others),
            ]
        }
        Some(op @ (Max | Min)) => {
            let [own, others] = [!loses(op, x, y), !loses(op, updates, at(y))];
            let share = dy / count([own, others]).cast(dy.dtype());
            [own.select(share, 0), others.select(at(share), 0)]
        }
    }
}

/// Where `x` is not the `extreme`.
fn loses<'g>(op: ReduceOp, x: Value<'g>, extreme: Value<'g>) -> Value<'g> {
    if op == Max { x.less(extreme) } else { extreme.less(x) }
}

/// The product of the elements before each along `axis`.
fn before(x: Value, axis: isize) -> Value {
    x.pad(axis, 1, 0, 1).slice(axis, 0, x.dim(axis)).scan(Product, axis)
}

/// Each element's row-major position in `shape`, in the graph of `beside`.
fn positions(beside: Value, shape: Shape) -> Value {
    beside.graph().iota(shape.elements()).cast(DType::I32).reshape(shape)
}

fn is_pool(taps: Value) -> bool {
    let (op, operands) = taps.definition();
    matches!(op, Op::Permute(_)) && matches!(operands[0].definition().0, Op::Window { .. })
}
