//! Operators that read shapes, make values from them, or give elements another shape.

use pleach_graph::{Dim, Shape, Tensor};

use super::Expansion::{One, Unary};
use super::{Output, Table, floating, number, positions, regrouped, scalar, share};
use crate::Node;
use crate::known::Assuming;

pub const OPERATORS: Table = &[
    ("Constant", One(constant)),
    ("ConstantOfShape", One(constant_of_shape)),
    ("EyeLike", One(eye)),
    ("Range", One(range)),
    ("Shape", One(shape)),
    ("Size", Unary(|x| x.graph().size(x.shape().elements()))),
    ("Reshape", One(reshape)),
    ("Flatten", One(flatten)),
    ("Squeeze", One(squeeze)),
    ("Unsqueeze", One(unsqueeze)),
    ("Transpose", One(transpose)),
    ("Expand", One(expand)),
    ("Tile", One(tile)),
    ("DepthToSpace", One(depth_to_space)),
    ("SpaceToDepth", One(space_to_depth)),
];

fn constant<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    if let Some(value) = node.constant("value") {
        return Ok(value);
    }
    let tensor = (node.int("value_int").map(Tensor::scalar))
        .or_else(|| node.float("value_float").map(|value| Tensor::scalar(value as f32)))
        .or_else(|| node.ints("value_ints").map(|values| values.to_vec().into()))
        .or_else(|| node.floats("value_floats").map(|values| values.to_vec().into()));
    Ok(node.graph().constant(tensor.ok_or("only dense tensors of numbers are supported")?))
}

fn constant_of_shape<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let value = node.tensor("value").unwrap_or(Tensor::scalar(0.0_f32));
    let value =
        value.reshape(&[]).map_err(|_| format!("the value {value:?} is not one element"))?;
    Ok(node.graph().constant(value).broadcast(node.known_dims(node.input(0)?)?))
}

fn eye<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    require!(x.rank() == 2, "{} is not a matrix", x.ty());
    let on_diagonal = (positions(x, 1) - positions(x, 0)).equal(node.int("k").unwrap_or(0));
    Ok(on_diagonal.cast(node.dtype("dtype")?.unwrap_or(x.dtype())))
}

fn range<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (start, limit, step) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let [start, limit, step] = [start, limit, step].map(scalar);
    let length = match [start, limit, step].map(|x| node.known_dims(x)) {
        [Ok(start), Ok(limit), Ok(step)] => {
            let step = number(&step[0])?;
            require!(step != 0, "the step is 0");
            let distance = (&limit[0] - &start[0]) * step.signum();
            let distance = node.sizes().greater(&distance, &Dim::ZERO, Assuming::NamedBounds);
            (distance + step.unsigned_abs() - 1).floor_div(step.unsigned_abs())
        }
        _ => {
            let [start, limit, step] = [start, limit, step].map(floating);
            let length = node.known_tensor(((limit - start) / step).ceil())?.get(0);
            require!(length.to_f64().is_finite(), "its length is {length}");
            length.to_i64().max(0).into()
        }
    };
    let mut values = node.graph().iota(length).cast(start.widened().dtype());
    if node.known.single(step) != Some(Dim::ONE) {
        values *= step.widened();
    }
    if node.known.single(start) != Some(Dim::ZERO) {
        values += start.widened();
    }
    Ok(values.cast(start.dtype()))
}

fn shape<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (graph, shape) = (node.graph(), node.input(0)?.shape());
    let rank = shape.len() as i64;
    let place = |name, default| match node.int(name).unwrap_or(default) {
        from_end @ ..0 => (from_end + rank).max(0) as usize,
        from_start => from_start.min(rank) as usize,
    };
    let dims = shape.get(place("start", 0)..place("end", rank)).unwrap_or_default();
    if let Some(numbers) = dims.iter().map(Dim::known).collect::<Option<Vec<_>>>() {
        return Ok(graph.constant(numbers));
    }
    node.sizes().note_sizes(dims);
    Ok(graph.concat(&Vec::from_iter(dims.iter().map(|dim| graph.size(dim).reshape([1]))), 0))
}

fn reshape<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, mut dims) = (node.input(0)?, node.list("shape", 1)?.ok_or("it has no shape")?);
    let (old, asked) = (x.shape(), Shape::from(&dims[..]));
    let misfit = || format!("{old} cannot be reshaped to {asked}");
    for (axis, dim) in dims.iter_mut().enumerate() {
        if *dim == Dim::ZERO && !node.flag("allowzero") {
            *dim = old.get(axis).ok_or_else(misfit)?.clone();
        }
    }
    if let Some(free) = dims.iter().position(|dim| dim.known() == Some(-1)) {
        dims[free] = Dim::ONE;
        dims[free] = old.elements().exact_div(&dims.iter().product()).ok_or_else(misfit)?;
    }
    if old.elements() != dims.iter().product() {
        old.iter().zip(&dims).take(1).for_each(|(old, new)| node.sizes().equate(new, old));
        node.sizes().find_mistake(&old.elements(), &dims.iter().product());
    }
    Ok(x.reshape(dims))
}

fn flatten<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let is_last = node.int("axis").unwrap_or(1) == x.rank() as i64;
    let shape = x.shape();
    let (outer, inner) = shape.split_at(if is_last { x.rank() } else { node.axis(x, 1)? });
    Ok(x.reshape([outer, inner].map(|dims| dims.iter().product::<Dim>())))
}

fn squeeze<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let axes = node.axes(1, x.rank())?.filter(|axes| !axes.is_empty());
    let mut kept = Vec::new();
    for (axis, dim) in x.shape().iter().enumerate() {
        let is_dropped = match &axes {
            Some(axes) => axes.contains(&axis),
            None if node.sizes().holds(&(dim - 2), Assuming::AllBounds) => false,
            None => number(dim)? == 1,
        };
        if is_dropped {
            node.sizes().equate(&Dim::ONE, dim);
            require!(*dim == Dim::ONE, "axis {axis} of {} is not of size 1", x.shape());
        } else {
            kept.push(dim.clone());
        }
    }
    Ok(x.reshape(kept))
}

fn unsqueeze<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let added = node.list("axes", 1)?.ok_or("it has no axes")?.len();
    let mut axes = node.axes(1, x.rank() + added)?.unwrap_or_default();
    axes.sort_unstable();
    let mut dims = x.shape().to_vec();
    axes.into_iter().for_each(|axis| dims.insert(axis, Dim::ONE));
    Ok(x.reshape(dims))
}

fn transpose<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let order: Vec<_> = match node.ints("perm") {
        Some(order) => order.iter().map(|&a| super::axis(a, x.rank())).collect::<Result<_, _>>()?,
        None => (0..x.rank()).rev().collect(),
    };
    Ok(x.permute(&order))
}

fn expand<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, asked) = (node.input(0)?, Shape::from(node.known_dims(node.input(1)?)?));
    node.sizes().align(&[asked.clone(), x.shape()]);
    Ok(x.broadcast(x.shape().broadcast(&asked).unwrap_or(asked)))
}

fn tile<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (mut x, mut counts) = (node.input(0)?, node.known_dims(node.input(1)?)?);
    let mut shape = x.shape();
    // Before opset 6 it repeats along one axis.
    if let Some(axis) = node.optional_input(2) {
        let axis = super::axis(node.known_int(axis)?, shape.len())?;
        counts = Shape::from(vec![Dim::ONE; shape.len()]).with_axis(axis, &counts).to_vec();
    }
    require!(counts.len() == shape.len(), "{counts:?} are not repeats for {shape}");
    for (axis, count) in counts.iter().enumerate().filter(|(_, count)| **count != Dim::ONE) {
        let copies = shape.with_axis(axis, [count, &shape[axis]]);
        shape = shape.with_axis(axis, [count * &shape[axis]]);
        x = x.unsqueeze(axis as isize).broadcast(copies).reshape(shape.clone());
    }
    Ok(x)
}

/// The image's four sizes, the block's size, and whether a block's places are outside the channels.
fn blocks(node: &Node) -> Result<([Dim; 4], Dim, bool), String> {
    let sizes = super::dims(node.input(0)?)?;
    let mode = node.string("mode").unwrap_or("DCR");
    require!(["DCR", "CRD"].contains(&mode), "the mode {mode:?} is neither DCR nor CRD");
    Ok((sizes, node.required_int("blocksize")?.into(), mode == "DCR"))
}

fn depth_to_space<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, ([batch, depth, height, width], block, places_first)) = (node.input(0)?, blocks(node)?);
    let channels = share(&depth, &(&block * &block))?;
    let woven = if places_first {
        regrouped(x, 1, &[&block, &block, &channels].map(Dim::clone)).permute(&[0, 3, 4, 1, 5, 2])
    } else {
        regrouped(x, 1, &[&channels, &block, &block].map(Dim::clone)).permute(&[0, 1, 4, 2, 5, 3])
    };
    Ok(woven.reshape([batch, channels, height * &block, width * &block]))
}

fn space_to_depth<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let ([batch, channels, height, width], block, places_first) = blocks(node)?;
    let (rows, columns) = (share(&height, &block)?, share(&width, &block)?);
    let cut = node.input(0)?.reshape([&batch, &channels, &rows, &block, &columns, &block]);
    let order = if places_first { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    Ok(cut.permute(&order).reshape([batch, channels * &block * &block, rows, columns]))
}
