//! Operators that combine the elements along some axes.

use pleach_graph::ReduceOp::{self, Max, Min, Product, Sum};
use pleach_graph::{DType, Dim, Shape, Value};

use super::Expansion::One;
use super::chosen_axes::{only_axis, with_axes};
use super::{Output, Table, positions};
use crate::Node;

pub const OPERATORS: Table = &[
    ("ReduceSum", One(|node| reduction(node, |x, axes| reduce(x, Sum, axes)))),
    ("ReduceProd", One(|node| reduction(node, |x, axes| reduce(x, Product, axes)))),
    ("ReduceMax", One(|node| reduction(node, |x, axes| reduce(x, Max, axes)))),
    ("ReduceMin", One(|node| reduction(node, |x, axes| reduce(x, Min, axes)))),
    ("ReduceMean", One(|node| reduction(node, mean))),
    ("ReduceL1", One(|node| reduction(node, |x, axes| reduce(x.abs(), Sum, axes)))),
    ("ReduceL2", One(|node| reduction(node, |x, axes| sum_of_squares(real(x), axes).sqrt()))),
    ("ReduceSumSquare", One(|node| reduction(node, sum_of_squares))),
    ("ReduceLogSum", One(|node| reduction(node, |x, axes| reduce(real(x), Sum, axes).log()))),
    ("ReduceLogSumExp", One(|node| reduction(node, log_sum_exp))),
    ("GlobalAveragePool", One(|node| global(node, mean))),
    ("GlobalMaxPool", One(|node| global(node, |x, axes| reduce(x, Max, axes)))),
    ("GlobalLpPool", One(global_norm)),
    ("ArgMax", One(|node| position_of(node, Value::argmax))),
    ("ArgMin", One(|node| position_of(node, Value::argmin))),
    ("CumSum", One(|node| cumulative(node, Sum))),
    ("CumProd", One(|node| cumulative(node, Product))),
    ("LogCumSumExp", One(cumulative_log_sum_exp)),
    ("Softmax", One(|node| over_rows(node, Value::softmax))),
    ("LogSoftmax", One(|node| over_rows(node, Value::log_softmax))),
    ("Hardmax", One(|node| over_rows(node, hardmax))),
];

type Reduction<'g> = fn(Value<'g>, &[usize]) -> Value<'g>;
type AlongAxis<'g> = fn(Value<'g>, isize) -> Value<'g>;

/// The elements along `axes`, of which there may be none, combined by `op`.
pub fn reduce<'g>(x: Value<'g>, op: ReduceOp, axes: &[usize]) -> Value<'g> {
    if axes.is_empty() { x } else { x.reduce(op, &signed(axes)) }
}

pub fn signed(axes: &[usize]) -> Vec<isize> {
    axes.iter().map(|&axis| axis as isize).collect()
}

/// The mean along `axes`, in f32 for 16-bit floats.
pub fn mean<'g>(x: Value<'g>, axes: &[usize]) -> Value<'g> {
    x.widened().mean_over(&signed(axes))
}

pub fn sum_of_squares<'g>(x: Value<'g>, axes: &[usize]) -> Value<'g> {
    let x = x.widened();
    reduce(x * x, Sum, axes)
}

/// `x` as floats that keep its digits through a sum.
fn real(x: Value) -> Value {
    if x.dtype().is_float() { x.widened() } else { x.cast(DType::F64) }
}

fn log_sum_exp<'g>(x: Value<'g>, axes: &[usize]) -> Value<'g> {
    let x = real(x);
    let greatest = reduce(x, Max, axes);
    let shift = greatest.abs().less(f64::INFINITY).select(greatest, 0);
    reduce((x - shift).exp(), Sum, axes).log() + shift
}

fn reduction<'g>(node: &Node<'_, 'g>, combine: Reduction<'g>) -> Output<'g> {
    with_axes(
        node,
        (1, node.input(0)?.rank()),
        |_| true,
        |x, axes| {
            let mut axes = axes.unwrap_or_default();
            if axes.is_empty() && !node.flag("noop_with_empty_axes") {
                axes.extend(0..x.rank());
            }
            Ok(keep_dims(node, combine(x, &axes).cast(x.dtype()), &axes))
        },
    )
}

fn keep_dims<'g>(node: &Node, reduced: Value<'g>, axes: &[usize]) -> Value<'g> {
    if node.int("keepdims") != Some(0) {
        return reduced;
    }
    let kept = |(axis, dim)| (!axes.contains(&axis)).then_some(dim);
    reduced.reshape(reduced.shape().iter().enumerate().filter_map(kept).collect::<Shape>())
}

fn global<'g>(node: &Node<'_, 'g>, combine: Reduction<'g>) -> Output<'g> {
    let x = node.input(0)?;
    Ok(combine(x, &Vec::from_iter(2..x.rank())).cast(x.dtype()))
}

/// The attribute `p` of a norm, which is a float in opset 1.
pub fn order(node: &Node) -> f64 {
    if node.opset < 2 { node.float("p") } else { node.int("p").map(|p| p as f64) }.unwrap_or(2.0)
}

fn global_norm<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, p) = (node.input(0)?, order(node));
    let sums = reduce(x.widened().abs().pow(p), Sum, &Vec::from_iter(2..x.rank()));
    Ok(sums.pow(p.recip()).cast(x.dtype()))
}

fn position_of<'g>(node: &Node<'_, 'g>, first: AlongAxis<'g>) -> Output<'g> {
    let x = node.input(0)?;
    let axis = node.axis(x, 0)? as isize;
    require!(x.dim(axis) != Dim::ZERO, "axis {axis} of {} is empty", x.shape());
    let found = if node.flag("select_last_index") {
        node.graph().size(x.dim(axis) - 1) - first(x.flip(axis), axis)
    } else {
        first(x, axis)
    };
    Ok(keep_dims(node, found, &[axis as usize]))
}

fn cumulative<'g>(node: &Node<'_, 'g>, op: ReduceOp) -> Output<'g> {
    with_axes(
        node,
        (1, node.input(0)?.rank()),
        |_| true,
        |x, axes| {
            let axis = only_axis(axes)?;
            let directed = |x: Value<'g>| if node.flag("reverse") { x.flip(axis) } else { x };
            let mut running = directed(x).scan(op, axis);
            if node.flag("exclusive") {
                running =
                    running.pad(axis, 1, 0, op.identity(x.dtype())).slice(axis, 0, x.dim(axis));
            }
            Ok(directed(running))
        },
    )
}

/// No one shift keeps every prefix in range. So each trip doubles how far back an element reaches,
/// and each pair is added with a shift of its own.
fn cumulative_log_sum_exp<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (graph, x) = (node.graph(), node.input(0)?);
    let axis = node.axis(x, 0)?;
    let length = x.dim(axis as isize);
    let [sums, _] = graph.while_loop(
        [x.widened(), graph.size(1)],
        |[_, reach]| reach.less(graph.size(&length)),
        |[own, reach]| {
            let earlier = own.gather(axis as isize, (graph.iota(&length) - reach).maximum(0));
            let gap = own.equal(earlier).select(0, (own - earlier).abs());
            let both = own.maximum(earlier) + (-gap).exp().log1p();
            [positions(x, axis).less(reach).select(own, both), reach * 2]
        },
    );
    Ok(sums.cast(x.dtype()))
}

/// Before opset 13, a row is everything from the axis on.
fn over_rows<'g>(node: &Node<'_, 'g>, function: AlongAxis<'g>) -> Output<'g> {
    let x = node.input(0)?;
    if node.opset >= 13 {
        return Ok(function(x, node.axis(x, -1)? as isize));
    }
    let shape = x.shape();
    let (outer, row) = shape.split_at(node.axis(x, 1)?);
    Ok(function(x.reshape([outer, &[row.iter().product()]].concat()), -1).reshape(shape))
}

fn hardmax(x: Value, axis: isize) -> Value {
    let from_start = axis.rem_euclid(x.rank().max(1) as isize) as usize;
    positions(x, from_start).equal(x.argmax(axis)).cast(x.dtype())
}
