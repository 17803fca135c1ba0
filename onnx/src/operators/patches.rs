//! Operators that put the elements of windows back into an image.

use pleach_graph::{DType, Dim, ReduceOp, Shape};

use super::Expansion::One;
use super::convolution::list;
use super::{Output, Table, along, dims, share};
use crate::Node;
use crate::known::comes_from_data;

pub const OPERATORS: Table = &[("Col2Im", One(fold)), ("MaxUnpool", One(unpool))];

fn fold<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (graph, mut columns) = (node.graph(), node.input(0)?);
    let (image, block) = (node.known_dims(node.input(1)?), node.known_dims(node.input(2)?));
    let (image, block, [batch, depth, count]) = (image?, block?, dims(columns)?);
    let rank = image.len();
    require!(block.len() == rank, "{block:?} is not a block of the image {image:?}");
    let (strides, pads) = (list(node, "strides", rank, 1)?, list(node, "pads", 2 * rank, 0)?);
    let dilations = list(node, "dilations", rank, 1)?;
    require!(
        strides.iter().chain(&dilations).all(|&own| own > 0),
        "a stride or a dilation is not positive"
    );

    // Where each tap of each window lies in the padded image.
    let padded = Shape::from_iter((0..rank).map(|i| &image[i] + pads[i] + pads[rank + i]));
    let (mut places, mut windows) = (graph.scalar(DType::I32, 0), Dim::ONE);
    for i in 0..rank {
        let starts = (&padded[i] - (&block[i] - 1) * dilations[i] - 1).floor_div(strides[i]) + 1;
        let steps =
            |count: &Dim, axis: usize| along(graph.iota(count).cast(DType::I32), axis, 2 * rank);
        let within = steps(&block[i], i) * dilations[i] + steps(&starts, rank + i) * strides[i];
        (places, windows) =
            (places * graph.size(&padded[i]).cast(DType::I32) + within, windows * starts);
    }
    let taps = block.iter().product::<Dim>();
    let channels = if image.iter().chain(&block).any(comes_from_data) {
        let channels = depth.floor_div(&taps);
        node.sizes().assume_equal(&(&channels * &taps), &depth);
        node.sizes().assume_equal(&windows, &count);
        columns = columns.slice(1, 0, &channels * &taps).slice(2, 0, &windows);
        channels
    } else {
        node.sizes().equate(&windows, &count);
        share(&depth, &taps)?
    };
    let planes = &batch * &channels;

    let updates = columns.reshape([&planes, &(taps * windows)]).transpose(0, 1);
    let zeros = columns.scalar_like(0).broadcast([padded.elements(), planes]);
    let sums = zeros.scatter(places.flattened(), updates, Some(ReduceOp::Sum));
    let whole = sums.transpose(0, 1).reshape([&[batch, channels], &padded[..]].concat());
    Ok((0..rank).fold(whole, |y, i| y.slice(i as isize + 2, pads[i], &image[i])))
}

fn unpool<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, places) = (node.input(0)?, node.input(1)?);
    let window = node.ints("kernel_shape").ok_or("it has no kernel_shape")?;
    let (mut shape, rank) = (x.shape().to_vec(), window.len());
    require!(shape.len() == rank + 2, "{} was not pooled by {window:?}", x.shape());
    let (strides, pads) = (list(node, "strides", rank, 1)?, list(node, "pads", 2 * rank, 0)?);
    for (i, size) in shape[2..].iter_mut().enumerate() {
        *size = (&*size - 1) * strides[i] + window[i] - pads[i] - pads[rank + i];
    }
    let shape = Shape::from(node.list("output_shape", 2)?.unwrap_or(shape));
    let [places, values] = [places, x].map(|x| x.flattened());
    Ok(x.scalar_like(0).broadcast([shape.elements()]).scatter(places, values, None).reshape(shape))
}
