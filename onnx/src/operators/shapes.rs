//! Operators that read shapes, make values from them, or give elements another shape.

use pleach_graph::{Dim, Shape, Tensor, Value};

use super::Expansion::{One, Unary};
use super::chosen_axes::with_axes;
use super::{Output, Table, floating, number, positions, regrouped, scalar, share};
use crate::Node;
use crate::known::{Assuming, Element, comes_from_data};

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
    let fixed = [start, limit, step].map(|x| node.known.if_fixed(x));
    let length = match fixed {
        _ if fixed.contains(&Ok(None)) => return Ok(computed_range(node, [start, limit, step])),
        [Ok(Some(start)), Ok(Some(limit)), Ok(Some(step))] => {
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

fn computed_range<'g>(
    node: &Node<'_, 'g>,
    bounds @ [start, limit, step]: [Value<'g>; 3],
) -> Value<'g> {
    node.known.once("Range", &bounds, || node.graph().range(start, limit, step))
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
    let x = node.input(0)?;
    let mut dims = match node.optional_input(1) {
        Some(shape) => asked_sizes(node, x, shape)?,
        None => node.list("shape", 1)?.ok_or("it has no shape")?,
    };
    let (old, asked) = (x.shape(), Shape::from(&dims[..]));
    let misfit = || format!("{old} cannot be reshaped to {asked}");
    for (axis, dim) in dims.iter_mut().enumerate() {
        if *dim == Dim::ZERO && !node.flag("allowzero") {
            *dim = old.get(axis).ok_or_else(misfit)?.clone();
        }
    }
    let is_open = old.iter().chain(&dims).any(comes_from_data);
    if let Some(free) = dims.iter().position(|dim| dim.known() == Some(-1)) {
        dims[free] = Dim::ONE;
        let (all, others) = (old.elements(), dims.iter().product());
        let rounded = || is_open.then(|| all.floor_div(&others));
        dims[free] = all.exact_div(&others).or_else(rounded).ok_or_else(misfit)?;
    }
    if is_open && old.elements() != dims.iter().product() {
        let count = dims.iter().product();
        node.sizes().assume_equal(&old.elements(), &count);
        return Ok(x.flattened().slice(0, 0, count).reshape(dims));
    }
    if old.elements() != dims.iter().product() {
        old.iter().zip(&dims).take(1).for_each(|(old, new)| node.sizes().equate(new, old));
        node.sizes().find_mistake(&old.elements(), &dims.iter().product());
    }
    Ok(x.reshape(dims))
}

/// The elements of `shape`, where a run works out what a 0 or a -1 of its own stands for in `x`.
fn asked_sizes<'g>(
    node: &Node<'_, 'g>,
    x: Value<'g>,
    shape: Value<'g>,
) -> Result<Vec<Dim>, String> {
    let (graph, elements) = (node.graph(), node.known.elements(shape)?);
    if let Some(dims) = elements.iter().map(|element| element.dim()).collect() {
        return Ok(dims);
    }
    let kept = elements.iter().enumerate().map(|(axis, own)| match x.shape().get(axis) {
        Some(old) if !node.flag("allowzero") => {
            own.value.equal(0).select(graph.size(old), own.value)
        }
        _ => own.value,
    });
    let kept: Vec<_> = kept.collect();
    let others = kept.iter().fold(graph.size(1), |product, size| product * size.abs());
    let rest = graph.size(x.shape().elements()) / others;
    let size = |(own, kept): (&Element<'g>, Value<'g>)| {
        own.dim().unwrap_or_else(|| node.known.dim(kept.equal(-1).select(rest, kept)))
    };
    Ok(elements.iter().zip(kept).map(size).collect())
}

fn flatten<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let is_last = node.int("axis").unwrap_or(1) == x.rank() as i64;
    let shape = x.shape();
    let (outer, inner) = shape.split_at(if is_last { x.rank() } else { node.axis(x, 1)? });
    Ok(x.reshape([outer, inner].map(|dims| dims.iter().product::<Dim>())))
}

fn squeeze<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let shape = node.input(0)?.shape();
    let may_be_one = |axis: usize| shape[axis].known().is_none_or(|size| size == 1);
    with_axes(node, (1, shape.len()), may_be_one, |x, axes| squeezed(node, x, axes))
}

fn squeezed<'g>(node: &Node<'_, 'g>, x: Value<'g>, axes: Option<Vec<usize>>) -> Output<'g> {
    let axes = axes.filter(|axes| !axes.is_empty());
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
    let added = match node.ints("axes") {
        Some(axes) => axes.len(),
        None => number(&node.input(1)?.shape().elements())? as usize,
    };
    with_axes(
        node,
        (1, node.input(0)?.rank() + added),
        |_| true,
        |x, axes| {
            let (mut axes, mut dims) = (axes.unwrap_or_default(), x.shape().to_vec());
            axes.sort_unstable();
            axes.into_iter().for_each(|axis| dims.insert(axis, Dim::ONE));
            Ok(x.reshape(dims))
        },
    )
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
    let (mut x, elements) = (node.input(0)?, node.known.elements(node.input(1)?)?);
    let (graph, mut asked) = (node.graph(), Vec::new());
    for (axis, own) in (-(elements.len() as isize)..0).zip(&elements) {
        let old = if axis.unsigned_abs() > x.rank() { Dim::ONE } else { x.dim(axis) };
        let computed = || node.known.dim(own.value.equal(1).select(graph.size(&old), own.value));
        asked.push(match (own.dim(), old.known()) {
            (Some(size), _) => size,
            (None, Some(1)) => node.known.dim(own.value),
            (None, Some(_)) => {
                node.sizes().assume_equal(&computed(), &old);
                old
            }
            // The name may stand for 1, or else for the size that is asked for.
            (None, None) => {
                let new = computed();
                x = node.known.stretched(x, axis, &new);
                new
            }
        });
    }
    let asked = Shape::from(asked);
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
    let mode = node.choice("mode", &["DCR", "CRD"])?;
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
