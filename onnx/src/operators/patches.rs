//! Operators that put the elements of windows back into an image.

use pleach_graph::{Dim, ReduceOp, Shape};

use super::Expansion::One;
use super::convolution::list;
use super::{Output, Table, dims, number, share};
use crate::Node;

pub const OPERATORS: Table = &[("Col2Im", One(fold)), ("MaxUnpool", One(unpool))];

fn fold<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (graph, columns) = (node.graph(), node.input(0)?);
    let (image, block) = (node.known_dims(node.input(1)?), node.known_dims(node.input(2)?));
    let (image, block, [batch, depth, count]) = (image?, block?, dims(columns)?);
    let rank = image.len();
    require!(block.len() == rank, "{block:?} is not a block of the image {image:?}");
    let (strides, pads) = (list(node, "strides", rank, 1)?, list(node, "pads", 2 * rank, 0)?);
    let dilations = list(node, "dilations", rank, 1)?;

    // Cutting the pixels' positions into windows tells where each element of a column belongs.
    let padded = Shape::from_iter((0..rank).map(|i| &image[i] + pads[i] + pads[rank + i]));
    let mut places = graph.iota(padded.elements()).reshape(padded.clone());
    for i in (0..rank).rev() {
        let [size, stride, dilation] =
            [number(&block[i])?, strides[i], dilations[i]].map(|n| n.max(0) as usize);
        places = places.windows(i as isize, size, stride, dilation);
    }
    let order = Vec::from_iter((1..2 * rank).step_by(2).chain((0..2 * rank).step_by(2)));
    let (taps, elements) = (block.iter().product::<Dim>(), places.shape().elements());
    node.sizes().equate(&share(&elements, &taps)?, &count);
    let channels = share(&depth, &taps)?;
    let planes = &batch * &channels;

    let updates = columns.reshape([&planes, &elements]).transpose(0, 1);
    let zeros = columns.scalar_like(0).broadcast([padded.elements(), planes]);
    let sums =
        zeros.scatter(places.permute(&order).reshape([elements]), updates, Some(ReduceOp::Sum));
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
    let [places, values] = [places, x].map(|x| x.reshape([x.shape().elements()]));
    Ok(x.scalar_like(0).broadcast([shape.elements()]).scatter(places, values, None).reshape(shape))
}
