//! Pooling over regions of interest, each of which is cut into a fixed number of *bins*.
//!
//! The work is laid out as `[regions, bin rows, bin columns, rows in a bin, columns in a bin]`, for
//! the largest bin of the run. What a smaller one does not have is masked.

use pleach_graph::{DType, Dim, ReduceOp, Value};

use super::Expansion::One;
use super::interpolation::{Beyond, Filter, sample, weighted_taps};
use super::{Output, Table, along, dims};
use crate::Node;

pub const OPERATORS: Table = &[("MaxRoiPool", One(max_pool)), ("RoiAlign", One(align))];

const RANK: usize = 5;

/// The column `at` of a matrix with a row for each region.
fn column(regions: Value, at: usize) -> Value {
    along(regions.slice(1, at, 1), 0, RANK)
}

/// `0, 1, ...` along `axis`, in the dtype of `like`.
fn counting(count: impl Into<Dim>, axis: usize, like: Value) -> Value {
    along(like.graph().iota(count).cast(like.dtype()), axis, RANK)
}

/// The greatest of `counts`, as the size of an axis.
fn most(counts: Value) -> Dim {
    counts.cast(DType::I64).flattened().max(0).maximum(0).to_dim()
}

/// The `samples` of each bin that are `present`, combined by `op`, as `[regions, channels, bins...]`.
/// An empty bin gives 0.
fn pooled<'g>(samples: Value<'g>, present: Value<'g>, op: ReduceOp) -> Value<'g> {
    let (present, nothing) = (present.unsqueeze(-1), op.identity(samples.dtype()));
    let mut bins = present.select(samples, nothing).reduce(op, &[-3, -2]);
    if op != ReduceOp::Sum {
        bins = present.cast(DType::I32).reduce(ReduceOp::Max, &[-3, -2]).greater(0).select(bins, 0);
    }
    bins.squeeze(4).squeeze(3).permute(&[0, 3, 1, 2])
}

fn align<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (graph, x, boxes) = (node.graph(), node.input(0)?.widened(), node.input(1)?.widened());
    let ([count, _], which) = (dims(boxes)?, node.input(2)?);
    node.sizes().equate(&count, &which.dim(0));
    let which = along(graph.iota(x.dim(0)).gather(0, which), 0, RANK);
    let is_centred = match node.string("coordinate_transformation_mode") {
        Some(mode) => mode == "half_pixel",
        None => node.opset >= 16,
    };
    let (scale, ratio) = (node.float("spatial_scale").unwrap_or(1.0), node.int("sampling_ratio"));
    let [(y, rows, row), (across, columns, place)] = [(0, "output_height"), (1, "output_width")]
        .map(|(axis, name)| {
            let bins = node.int(name).unwrap_or(1);
            let [start, end] = [1 - axis, 3 - axis]
                .map(|at| column(boxes, at) * scale - if is_centred { 0.5 } else { 0.0 });
            let bin = if is_centred { end - start } else { (end - start).maximum(1) } / bins;
            let (steps, room) = match ratio {
                Some(ratio @ 1..) => (bin.scalar_like(ratio), ratio.into()),
                _ => (bin.ceil(), most(bin.ceil())),
            };
            let step = counting(room, 3 + axis, bin);
            (start + counting(bins, 1 + axis, bin) * bin + (step + 0.5) * bin / steps, steps, step)
        });
    let is_near = |at: Value<'g>, axis| {
        at.greater_equal(-1) & at.less_equal(graph.size(x.dim(axis)).cast(at.dtype()))
    };
    let (is_inside, present) =
        (is_near(y, 2) & is_near(across, 3), row.less(rows) & place.less(columns));
    let (at, filter, beyond) = ([y, across], Filter::Linear, Beyond::Edge);
    let bins = match node.string("mode").unwrap_or("avg") {
        "avg" => {
            let samples = sample(x, which, &at, filter, beyond)? / (rows * columns).unsqueeze(-1);
            pooled(samples, is_inside & present, ReduceOp::Sum)
        }
        // ONNX takes the greatest term of an interpolation, not the greatest of their sums.
        "max" => {
            let terms = weighted_taps(x, which, &at, filter, beyond)?;
            let greatest = terms[1..].iter().fold(terms[0], |a, &b| a.maximum(b));
            pooled(is_inside.unsqueeze(-1).select(greatest, 0), present, ReduceOp::Max)
        }
        other => return Err(format!("the mode {other:?} is not supported")),
    };
    Ok(bins.cast(node.input(0)?.dtype()))
}

fn max_pool<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (graph, x, boxes) = (node.graph(), node.input(0)?, node.input(1)?.widened());
    let Some(&[height, width]) = node.ints("pooled_shape") else {
        return Err("its pooled_shape is not 2 numbers".into());
    };
    let which = graph.iota(x.dim(0)).gather(0, column(boxes, 0).cast(DType::I64));
    let scale = node.float("spatial_scale").unwrap_or(1.0);
    let [(y, has_row), (across, has_column)] = [(0, height), (1, width)].map(|(axis, bins)| {
        let [first, last] = [2 - axis, 4 - axis].map(|at| {
            // Halves round away from zero.
            let edge = column(boxes, at) * scale;
            edge.less(0).select((edge - 0.5).ceil(), (edge + 0.5).floor())
        });
        let (bin, index) = ((last - first + 1).maximum(1) / bins, counting(bins, 1 + axis, first));
        let size = graph.size(x.dim(2 + axis as isize)).cast(first.dtype());
        let [start, end] = [(index * bin).floor(), ((index + 1) * bin).ceil()]
            .map(|edge| (first + edge).clamp(0, size));
        let at = start + counting(most(end - start), 3 + axis, start);
        (at, at.less(end))
    });
    let pixels = sample(x, which, &[y, across], Filter::Nearest, Beyond::Edge)?;
    Ok(pooled(pixels, has_row & has_column, ReduceOp::Max))
}
