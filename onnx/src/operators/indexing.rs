//! Operators that read or write at positions given by data.

use pleach_graph::{DType, Dim, Op, ReduceOp, Value};

use super::Expansion::One;
use super::{Output, Table, along, as_size, moved, positions, scalar};
use crate::Node;

pub const OPERATORS: Table = &[
    ("Gather", One(gather)),
    ("GatherElements", One(|node| Ok(Places::of_elements(node)?.read(node.input(0)?)))),
    ("GatherND", One(gather_tuples)),
    ("Scatter", One(scatter_elements)),
    ("ScatterElements", One(scatter_elements)),
    ("ScatterND", One(scatter_tuples)),
    ("TensorScatter", One(write_sequences)),
    ("OneHot", One(one_hot)),
    ("Trilu", One(triangle)),
];

fn gather<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, indices) = (node.input(0)?, node.input(1)?);
    let axis = node.axis(x, 0)?;
    let single = node.known.single(indices).filter(|_| indices.dtype().is_integer());
    let Some(index) = single.and_then(|index| index.known()) else {
        return Ok(x.gather(axis as isize, indices));
    };
    let size = x.dim(axis as isize);
    require!(
        size.known().is_none_or(|size| (-size..size).contains(&index)),
        "the index {index} is out of range for an axis of size {size}"
    );
    let picked = x.slice(axis as isize, if index < 0 { size + index } else { index.into() }, 1);
    Ok(picked.reshape(x.shape().with_axis(axis, indices.shape().iter())))
}

/// Where an operator reads or writes: the slices or the single elements at `indices` along `axis`.
#[derive(Clone, Copy)]
struct Places<'g> {
    axis: isize,
    indices: Value<'g>,
    are_slices: bool,
}

impl<'g> Places<'g> {
    /// Those of a node whose first two inputs are a value and the indices of its elements.
    fn of_elements(node: &Node<'_, 'g>) -> Result<Self, String> {
        let (x, indices) = (node.input(0)?, node.input(1)?);
        let axis = node.axis(x, 0)?;
        let slices = slice_indices(x, axis, indices);
        Ok(Self {
            axis: axis as isize,
            indices: slices.unwrap_or(indices),
            are_slices: slices.is_some(),
        })
    }

    fn read(self, x: Value<'g>) -> Value<'g> {
        let read = if self.are_slices { Value::gather } else { Value::take_along };
        read(x, self.axis, self.indices)
    }

    fn write(self, x: Value<'g>, updates: Value<'g>, combine: Option<ReduceOp>) -> Value<'g> {
        let write = if self.are_slices { Value::scatter_slices } else { Value::scatter_along };
        write(x, self.axis, self.indices, updates, combine)
    }
}

/// The vector that `indices` repeat across all of `x` but `axis`, if they do. They then address
/// whole slices, which move far faster than single elements.
fn slice_indices<'g>(x: Value<'g>, axis: usize, indices: Value<'g>) -> Option<Value<'g>> {
    let (Op::Broadcast(picked), operands) = indices.definition() else { return None };
    let (vector, count) = (operands[0].shape(), picked.get(axis)?);
    let along_axis = vector.iter().nth_back(picked.len() - 1 - axis);
    (along_axis == Some(count)
        && vector.elements() == *count
        && x.shape().with_axis(axis, [count]) == picked)
        .then(|| operands[0].flattened())
}

fn scatter_elements<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    scattered(node, node.input(0)?, Places::of_elements(node)?, node.input(2)?)
}

/// `x` as a list of the slices that the tuples in `indices` address, and the place of each tuple's.
fn addressed<'g>(x: Value<'g>, indices: Value<'g>, batch: usize) -> Result<[Value<'g>; 2], String> {
    let (shape, picked) = (x.shape(), indices.shape());
    let misfit = || format!("{picked} are not tuples of indices into {shape}");
    let (length, tuples) = picked.split_last().ok_or_else(misfit)?;
    let length = super::number(length)? as usize;
    require!(batch <= tuples.len() && batch + length <= shape.len(), "{}", misfit());
    require!(tuples[..batch] == shape[..batch], "{}", misfit());
    let (outer, inner) = shape.split_at(batch + length);
    let component = |at: usize| indices.slice(-1, at, 1).squeeze(-1);
    if (batch, length) == (0, 1) {
        return Ok([x, component(0)]);
    }
    let own = (0..batch).map(|axis| along(x.graph().iota(&shape[axis]), axis, tuples.len()));
    let given = (0..length).map(|at| component(at).checked_against(&shape[batch + at]));
    let places = Value::flat_position(outer, &Vec::from_iter(own.chain(given)));
    let places = places.unwrap_or_else(|| x.graph().size(0)).broadcast(tuples);
    Ok([x.reshape([&[outer.iter().product()], inner].concat()), places])
}

fn gather_tuples<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let batch = node.int("batch_dims").unwrap_or(0).try_into();
    let batch = batch.map_err(|_| "its batch_dims is negative")?;
    let [slices, places] = addressed(node.input(0)?, node.input(1)?, batch)?;
    Ok(slices.gather(0, places))
}

fn scatter_tuples<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let [slices, indices] = addressed(x, node.input(1)?, 0)?;
    let places = Places { axis: 0, indices, are_slices: true };
    let updates = node.input(2)?.reshape(places.read(slices).shape());
    Ok(scattered(node, slices, places, updates)?.reshape(x.shape()))
}

/// `x` with `updates` combined into it at `places`, as the node says.
fn scattered<'g>(node: &Node, x: Value<'g>, places: Places<'g>, updates: Value<'g>) -> Output<'g> {
    let combine = match node.string("reduction").unwrap_or("none") {
        "none" => None,
        "add" => Some(ReduceOp::Sum),
        "mul" => Some(ReduceOp::Product),
        "max" => Some(ReduceOp::Max),
        "min" => Some(ReduceOp::Min),
        "mean" => return Ok(scattered_mean(x, places, updates).cast(x.dtype())),
        other => return Err(format!("the reduction {other:?} is not supported")),
    };
    Ok(places.write(x, updates, combine))
}

/// Each term is divided before the sum, which could overflow where the mean does not.
fn scattered_mean<'g>(x: Value<'g>, places: Places<'g>, updates: Value<'g>) -> Value<'g> {
    let wide = if x.dtype().is_float() { x.widened().dtype() } else { DType::I64 };
    let (x, updates, sum) = (x.cast(wide), updates.cast(wide), Some(ReduceOp::Sum));
    let ones = |like: Value| x.scalar_like(1).broadcast(like.shape());
    let counts = places.write(ones(x), ones(updates), sum);
    let shares = places.read(counts);
    let quotients = places.write(x / counts, updates / shares, sum);
    if wide.is_float() {
        return quotients;
    }
    let rest = places.write(x % counts, updates % shares, sum);
    quotients + rest / counts - (rest % counts).less(0).cast(wide)
}

fn write_sequences<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (graph, cache, update) = (node.graph(), node.input(0)?, node.input(1)?);
    let axis = node.axis(cache, -2)?;
    require!(
        axis > 0 && update.rank() == cache.rank(),
        "it has no axis of positions to write along"
    );
    let is_circular = node.choice("mode", &["linear", "circular"])? == "circular";
    let starts = node.optional_input(2).unwrap_or_else(|| graph.size(0));
    if starts.shape().elements() == Dim::ONE && !is_circular {
        return Ok(cache.update_slice(axis as isize, update, scalar(starts)));
    }
    let mut places = along(starts, 0, update.rank()) + positions(update, axis);
    if is_circular {
        places = places % graph.size(cache.dim(axis as isize));
    }
    Ok(cache.scatter_along(axis as isize, places.broadcast(update.shape()), update, None))
}

fn one_hot<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (graph, values) = (node.graph(), node.input(2)?.reshape([2]));
    let depth = as_size(node, node.input(1)?.cast(DType::I64))?;
    let mut indices = node.input(0)?.cast(DType::I64);
    let rank = indices.rank() + 1;
    let axis = super::axis(node.int("axis").unwrap_or(-1), rank)?;
    if node.opset >= 11 {
        indices = indices.less(0).select(indices + graph.size(&depth), indices);
    }
    let is_hot = moved(indices.one_hot(depth, DType::Bool), rank - 1, axis);
    Ok(is_hot.select(scalar(values.slice(0, 1, 1)), scalar(values.slice(0, 0, 1))))
}

fn triangle<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    require!(x.rank() >= 2, "{} holds no matrices", x.ty());
    let diagonal = positions(x, x.rank() - 1) - positions(x, x.rank() - 2);
    let k = node.optional_input(1).map_or_else(|| diagonal.scalar_like(0), scalar);
    let is_upper = node.int("upper") != Some(0);
    Ok(if is_upper { diagonal.greater_equal(k) } else { diagonal.less_equal(k) }.select(x, 0))
}
