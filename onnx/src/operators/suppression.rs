//! Non-maximum suppression. Each trip of a loop takes the best box that is left, for every image
//! and class at once, and drops those that overlap it.

use pleach_graph::{DType, Dim, ReduceOp, Value};

use super::Expansion::One;
use super::{Output, Table, dims, scalar};
use crate::Node;

pub const OPERATORS: Table = &[("NonMaxSuppression", One(suppress))];

/// Whether any of `flags` along `axes` is true.
fn any<'g>(flags: Value<'g>, axes: &[isize]) -> Value<'g> {
    flags.cast(DType::I32).reduce(ReduceOp::Max, axes).greater(0)
}

fn suppress<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (graph, boxes, scores) = (node.graph(), node.input(0)?, node.input(1)?);
    let ([images, count, _], [batch, classes, scored]) = (dims(boxes)?, dims(scores)?);
    node.sizes().align(&[[&images, &count].into(), [&batch, &scored].into()]);
    require!(
        [&images, &count] == [&batch, &scored],
        "{} are not scores of {}",
        scores.shape(),
        boxes.shape()
    );
    let setting = |position| {
        node.optional_input(position).filter(|x| x.shape().elements() != Dim::ZERO).map(scalar)
    };
    let limit = setting(2).unwrap_or_else(|| graph.size(0));
    let tolerated = setting(3).unwrap_or_else(|| scores.scalar_like(0));
    let passes = setting(4)
        .map_or(graph.scalar(DType::Bool, 1).broadcast(scores.shape()), |least| {
            scores.greater(least)
        });

    // Few boxes pass the threshold, and the loop looks at only so many of each class.
    let most = passes.cast(DType::I32).sum(2).reduce(ReduceOp::Max, &[0, 1]).maximum(0);
    let most = scalar(most).to_dim_at_most(&count);
    let (_, candidates) = passes.select(scores, f64::NAN).top_k(2, most);
    let of_candidates = |x: Value<'g>| x.broadcast(scores.shape()).take_along(2, candidates);
    let edges = edges(node, boxes.transpose(1, 2)).map(of_candidates);
    let [scores, passes] = [scores, passes].map(of_candidates);
    let (place, end) = (graph.iota(scores.dim(2)), graph.size(scores.dim(2)));
    let none = graph.size(-1).broadcast(scores.shape());
    let [_, _, picks] = graph.while_loop(
        [graph.size(0), passes, none],
        |[trip, is_left, _]| trip.less(limit) & scalar(any(is_left, &[0, 1, 2])),
        |[trip, is_left, picks]| {
            let top = is_left.select(scores, f64::NEG_INFINITY).max(2);
            let best = (is_left & (scores.equal(top) | scores.is_nan())).select(place, end).min(2);
            let own = edges.map(|edge| edge.take_along(2, best.minimum(end - 1)));
            let is_left = is_left & place.not_equal(best) & !overlap(own, edges).greater(tolerated);
            [trip + 1, is_left, (place.equal(trip) & best.less(end)).select(best, picks)]
        },
    );

    let picks = picks.reshape([picks.shape().elements()]);
    let slots = graph.iota(picks.dim(0)).compress(0, picks.greater_equal(0));
    let (row, classes) = (slots / end, graph.size(classes));
    let picked = candidates.flattened().gather(0, row * end + picks.gather(0, slots));
    Ok(graph.stack(&[row / classes, row % classes, picked], 1))
}

/// The least and the greatest coordinate along one axis, and then along the other, of boxes that
/// are `[images, 4, boxes]`.
fn edges<'g>(node: &Node, boxes: Value<'g>) -> [Value<'g>; 4] {
    let [[a, b], [c, d]] = [0, 1].map(|axis| {
        let [first, second] = [axis, axis + 2].map(|at| boxes.slice(1, at, 1));
        if node.flag("center_point_box") {
            [first - second / 2, first + second / 2]
        } else {
            [first.minimum(second), first.maximum(second)]
        }
    });
    [a, b, c, d]
}

/// The intersection over the union of boxes with these [`edges`], or NaN if they do not meet.
fn overlap<'g>(a: [Value<'g>; 4], b: [Value<'g>; 4]) -> Value<'g> {
    let area =
        |[top, bottom, left, right]: [Value<'g>; 4]| (bottom - top).relu() * (right - left).relu();
    let shared =
        area([a[0].maximum(b[0]), a[1].minimum(b[1]), a[2].maximum(b[2]), a[3].minimum(b[3])]);
    shared.greater(0).select(shared / (area(a) + area(b) - shared), f64::NAN)
}
