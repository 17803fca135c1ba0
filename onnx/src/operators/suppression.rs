//! Non-maximum suppression. Each trip of a loop keeps the next best box that is left, for every
//! image and class at once, and drops the worse ones that overlap it.

use pleach_graph::{DType, Dim, ReduceOp, Value};

use super::Expansion::One;
use super::{Output, Table, dims, scalar};
use crate::Node;

pub const OPERATORS: Table = &[("NonMaxSuppression", One(suppress))];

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
    let (counts, keys) = match setting(4).map(|least| scores.greater(least)) {
        Some(passes) => (passes.cast(DType::I32).sum(2), passes.select(scores, f64::NAN)),
        None => (
            graph.size(&count).cast(DType::I32).broadcast([images, classes.clone(), Dim::ONE]),
            scores.is_nan().select(f64::INFINITY, scores),
        ),
    };

    // Few boxes pass the threshold, and the loop looks at only so many of each class, best first.
    let most = scalar(counts.reduce(ReduceOp::Max, &[0, 1]).maximum(0)).to_dim_at_most(&count);
    let (_, candidates) = keys.top_k(2, &most);
    let of_candidates = |x: Value<'g>| x.broadcast(scores.shape()).take_along(2, candidates);
    let edges = edges(node, boxes.transpose(1, 2)).map(of_candidates);
    let [place, end] = [graph.iota(&most), graph.size(&most)].map(|own| own.cast(DType::I32));
    let first = |flags: Value<'g>| flags.select(place, end).min(2);
    let passes = place.less(counts);
    let [_, is_left, next] = graph.while_loop(
        [graph.size(0), passes, first(passes)],
        |[trip, _, next]| trip.less(limit) & scalar(next.reduce(ReduceOp::Min, &[0, 1])).less(end),
        |[trip, is_left, best]| {
            let own = edges.map(|edge| edge.take_along(2, best.minimum(end - 1)));
            let is_worse = place.greater(best);
            let is_left = is_left & !(is_worse & overlap(own, edges).greater(tolerated));
            [trip + 1, is_left, first(is_left & is_worse)]
        },
    );

    let slots = (is_left & place.less(next)).flattened().nonzero().squeeze(1);
    let (row, classes) = (slots / graph.size(most), graph.size(classes));
    Ok(graph.stack(&[row / classes, row % classes, candidates.flattened().gather(0, slots)], 1))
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
