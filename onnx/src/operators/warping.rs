//! Operators that sample images on a grid that is data.

use pleach_graph::{Dim, Shape};

use super::Expansion::One;
use super::convolution::list;
use super::interpolation::{Beyond, Filter, sample};
use super::{Output, Table, along, floating, moved, positions, regrouped, share};
use crate::Node;

pub const OPERATORS: Table = &[
    ("AffineGrid", One(affine_grid)),
    ("DeformConv", One(deformable_conv)),
    ("GridSample", One(grid_sample)),
    ("com.microsoft.GridSample", One(grid_sample)),
];

fn affine_grid<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (graph, theta) = (node.graph(), node.input(0)?.widened());
    let sizes = node.known_dims(node.input(1)?)?;
    let (spatial, rank) = (sizes.get(2..).unwrap_or_default(), sizes.len());
    require!(
        theta.shape().get(1..) == Some(&[spatial.len(), spatial.len() + 1].map(Dim::from)),
        "{} are not affine maps for {sizes:?}",
        theta.shape()
    );
    let column = |at: usize| {
        let ones = spatial.iter().map(|_| Dim::ONE);
        theta
            .slice(2, at, 1)
            .reshape(Shape::from_iter([theta.dim(0)].into_iter().chain(ones).chain([theta.dim(1)])))
    };
    let mut grid = column(spatial.len());
    for (axis, size) in spatial.iter().enumerate() {
        let [place, size] = [graph.iota(size), graph.size(size)].map(|x| x.cast(theta.dtype()));
        let coordinate = if node.flag("align_corners") {
            2.0 * place / (size - 1).maximum(1) - 1
        } else {
            (2.0 * place + 1) / size - 1
        };
        // Coordinates are listed from the innermost axis outwards.
        grid += along(coordinate, axis + 1, rank) * column(spatial.len() - 1 - axis);
    }
    Ok(grid.cast(node.input(0)?.dtype()))
}

fn grid_sample<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, grid) = (node.input(0)?, floating(node.input(1)?));
    let (rank, aligns_corners) = (x.rank(), node.flag("align_corners"));
    require!(
        rank > 2 && grid.rank() == rank && grid.dim(-1) == (rank - 2).into(),
        "{} is not a grid for {}",
        grid.shape(),
        x.shape()
    );
    node.sizes().equate(&x.dim(0), &grid.dim(0));
    require!(x.dim(0) == grid.dim(0), "it has {} grids for {} images", grid.dim(0), x.dim(0));
    let filter = match node.string("mode").unwrap_or("linear") {
        "nearest" => Filter::Nearest,
        "linear" | "bilinear" => Filter::Linear,
        "cubic" | "bicubic" => Filter::Cubic,
        other => return Err(format!("the mode {other:?} is not supported")),
    };
    let beyond = match node.string("padding_mode").unwrap_or("zeros") {
        "zeros" => Beyond::Zeros,
        "border" => Beyond::Edge,
        "reflection" => Beyond::Mirror { repeats_edge: !aligns_corners },
        other => return Err(format!("the padding_mode {other:?} is not supported")),
    };
    let coordinate = |axis: usize| {
        let size = node.graph().size(x.dim(axis as isize)).cast(grid.dtype());
        let shifted = grid.slice(-1, rank - 1 - axis, 1).squeeze(-1) + 1;
        if aligns_corners { shifted / 2 * (size - 1) } else { (shifted * size - 1) / 2 }
    };
    let at = Vec::from_iter((2..rank).map(coordinate));
    let images = if matches!(filter, Filter::Nearest) { x } else { floating(x) };
    let samples = sample(images, positions(at[0], 0), &at, filter, beyond)?;
    Ok(moved(samples.cast(x.dtype()), rank - 1, 1))
}

fn deformable_conv<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (graph, x, weights) = (node.graph(), node.input(0)?, node.input(1)?);
    let (shape, filters, offsets) = (x.shape(), weights.shape(), node.input(2)?.widened());
    require!(
        shape.len() > 2 && [filters.len(), offsets.rank()] == [shape.len(); 2],
        "its input, weights and offsets differ in their number of axes"
    );
    let (window, result, count) = (&filters[2..], &offsets.shape()[2..], shape.len() - 2);
    let (strides, pads) = (list(node, "strides", count, 1)?, list(node, "pads", 2 * count, 0)?);
    let dilations = list(node, "dilations", count, 1)?;
    let [groups, fields] =
        ["group", "offset_group"].map(|name| Dim::from(node.int(name).unwrap_or(1)));
    let [taps, places] = [window, result].map(|dims| dims.iter().product::<Dim>());

    // The channels that share a field of offsets are an image of their own.
    let (batch, channels) = (&shape[0] * &fields, share(&shape[1], &fields)?);
    let images = x.widened().reshape([&[batch.clone(), channels.clone()], &shape[2..]].concat());
    let offsets = offsets.reshape([&batch, &taps, &count.into(), &places]);
    let mut at = Vec::new();
    for axis in 0..count {
        let steps = |dims: &[Dim], step: i64| {
            let steps = along(graph.iota(&dims[axis]) * step, axis, count);
            steps.broadcast(dims).reshape([dims.iter().product::<Dim>()])
        };
        let regular = steps(window, dilations[axis]).unsqueeze(1) + steps(result, strides[axis]);
        let moved = offsets.slice(2, axis, 1).squeeze(2);
        at.push((regular - pads[axis]).cast(offsets.dtype()) + moved);
    }
    let mut samples = sample(images, positions(at[0], 0), &at, Filter::Linear, Beyond::Zeros)?;
    if let Some(mask) = node.optional_input(4) {
        samples *= mask.widened().reshape([&batch, &taps, &places, &Dim::ONE]);
    }

    let depth = share(&shape[1], &groups)? * &taps;
    let columns = regrouped(samples, 0, &[shape[0].clone(), fields]).permute(&[0, 1, 4, 2, 3]);
    let columns = columns.cast(x.dtype()).reshape([&shape[0], &groups, &depth, &places]);
    let rows = weights.reshape([&groups, &share(&filters[0], &groups)?, &depth]);
    let y =
        rows.matmul(columns).reshape([&[shape[0].clone(), filters[0].clone()], result].concat());
    Ok(node.optional_input(3).map_or(y, |bias| y + along(bias, 1, shape.len())))
}
