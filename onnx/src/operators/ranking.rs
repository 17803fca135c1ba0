//! Operators that put elements in order. NaN is greater than any number, and ties keep their order.

use pleach_graph::{DType, ReduceOp, Value};

use super::Expansion::Many;
use super::indexing::gather_along;
use super::{Outputs, Table, positions};
use crate::Node;

pub const OPERATORS: Table = &[("TopK", Many(top))];

/// Up to this many are found one pass at a time. For more, every pair of elements is compared.
const MAX_PASSES: i64 = 64;

fn top<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let input = node.input(0)?;
    let axis = node.axis(input, -1)? as isize;
    let count = match node.int("k") {
        Some(count) => count.into(),
        None => node.known_dims(super::scalar(node.input(1)?))?.swap_remove(0),
    };
    let x = input.transpose(axis, -1);
    let is_descending = node.int("largest") != Some(0);
    let places = match count.known().zip(x.dim(-1).known()) {
        Some((count @ 1..=MAX_PASSES, size)) if count < size => by_passes(x, count, is_descending),
        _ => by_pairs(x, is_descending).slice(-1, 0, count),
    };
    let places = places.transpose(axis, -1);
    Ok(vec![gather_along(node, input, axis as usize, places)?, places])
}

/// The places of the first `count` of the `keys` along the last axis, once they are in order.
fn by_passes<'g>(keys: Value<'g>, count: i64, is_descending: bool) -> Value<'g> {
    let (graph, places) = (keys.graph(), keys.graph().iota(keys.dim(-1)));
    let (end, is_nan) = (graph.size(keys.dim(-1)), keys.not_equal(keys));
    let next = |is_left: Value<'g>| {
        if is_descending {
            let best = is_left.select(keys, ReduceOp::Max.identity(keys.dtype())).max(-1);
            return (is_left & (keys.equal(best) | is_nan)).select(places, end).min(-1);
        }
        let best = (is_left & !is_nan).select(keys, ReduceOp::Min.identity(keys.dtype())).min(-1);
        // The others are placed after the end, so a NaN is taken only when no number is left.
        is_left.select(keys.equal(best).select(places, places + end), end * 2).min(-1) % end
    };
    let all = graph.scalar(DType::Bool, 1);
    let mut found = vec![if is_descending { keys.argmax(-1) } else { next(all) }];
    let mut is_left = places.not_equal(found[0]);
    for _ in 1..count {
        let place = next(is_left);
        is_left = is_left & places.not_equal(place);
        found.push(place);
    }
    graph.concat(&found, -1)
}

/// The places of all the `keys` along the last axis, in order.
fn by_pairs<'g>(keys: Value<'g>, is_descending: bool) -> Value<'g> {
    let (own, other) = (keys.unsqueeze(-1), keys.unsqueeze(-2));
    let (row, column) = (positions(own, keys.rank() - 1), positions(other, keys.rank()));
    let [low, high] = if is_descending { [own, other] } else { [other, own] };
    let [low_is_nan, high_is_nan] = [low, high].map(|x| x.not_equal(x));
    let is_tied = low.equal(high) | (low_is_nan & high_is_nan);
    let is_ahead = low.less(high) | (high_is_nan & !low_is_nan) | (is_tied & column.less(row));
    let rank = is_ahead.cast(DType::I32).sum(-1).cast(DType::I64);
    rank.equal(column).select(row, 0).sum(-2).squeeze(-2)
}
