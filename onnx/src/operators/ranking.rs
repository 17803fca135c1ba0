//! Operators that put elements in order.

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
    // Complementing reverses the order of integers without the overflow of negating them.
    let keys = match node.int("largest") {
        Some(0) if x.dtype().is_float() => -x,
        Some(0) => !x,
        _ => x,
    };
    let places = match count.known().zip(x.dim(-1).known()) {
        Some((count @ 1..=MAX_PASSES, size)) if count < size => by_passes(keys, count),
        _ => by_pairs(keys).slice(-1, 0, count),
    };
    let places = places.transpose(axis, -1);
    Ok(vec![gather_along(node, input, axis as usize, places)?, places])
}

/// The places of the `count` greatest `keys` along the last axis.
fn by_passes(keys: Value, count: i64) -> Value {
    let (graph, places) = (keys.graph(), keys.graph().iota(keys.dim(-1)));
    let mut found = vec![keys.argmax(-1)];
    let mut is_left = places.not_equal(found[0]);
    for _ in 1..count {
        let best = is_left.select(keys, ReduceOp::Max.identity(keys.dtype())).max(-1);
        let is_best = is_left & (keys.equal(best) | keys.not_equal(keys));
        let place = is_best.select(places, graph.size(keys.dim(-1))).min(-1);
        is_left = is_left & places.not_equal(place);
        found.push(place);
    }
    graph.concat(&found, -1)
}

/// The places of all the `keys` along the last axis, greatest first. NaN is the greatest.
fn by_pairs(keys: Value) -> Value {
    let (own, other) = (keys.unsqueeze(-1), keys.unsqueeze(-2));
    let (row, column) = (positions(own, keys.rank() - 1), positions(other, keys.rank()));
    let [own_is_nan, other_is_nan] = [own, other].map(|x| x.not_equal(x));
    let is_tied = own.equal(other) | (own_is_nan & other_is_nan);
    let is_ahead = own.less(other) | (other_is_nan & !own_is_nan) | (is_tied & column.less(row));
    let rank = is_ahead.cast(DType::I32).sum(-1).cast(DType::I64);
    rank.equal(column).select(row, 0).sum(-2).squeeze(-2)
}
