//! Operators that take a part of an image, or give it a border.

use pleach_graph::Dim;

use super::Expansion::One;
use super::{Output, Table, dims};
use crate::Node;

pub const OPERATORS: Table = &[("CenterCropPad", One(centred)), ("Crop", One(crop))];

fn centred<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (mut x, sizes) = (node.input(0)?, node.known_dims(node.input(1)?)?);
    let axes = node.axes(usize::MAX, x.rank())?.unwrap_or((0..x.rank()).collect());
    require!(sizes.len() == axes.len(), "{sizes:?} are not sizes for {} axes", axes.len());
    for (axis, size) in axes.into_iter().map(|axis| axis as isize).zip(sizes) {
        let missing = (&size - x.dim(axis)).at_least(0);
        let (start, before) =
            ((x.dim(axis) - &size).at_least(0).floor_div(2), missing.floor_div(2));
        x = x.pad(axis, &before, &missing - &before, 0).slice(axis, start, size);
    }
    Ok(x)
}

fn crop<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let [_, _, height, width] = dims(x)?;
    let Some(&[left, top, right, bottom]) = node.ints("border") else {
        return Err("its border is not 4 numbers".into());
    };
    let [height, width] = match node.ints("scale") {
        Some(&[height, width]) => [height, width].map(Dim::from),
        _ => [height - top - bottom, width - left - right],
    };
    Ok(x.slice(2, top, height).slice(3, left, width))
}
