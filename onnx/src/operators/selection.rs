//! Operators whose results take a size from data.

use pleach_graph::{DType, Value};

use super::Expansion::{Many, One};
use super::{Output, Outputs, Table, moved};
use crate::Node;

pub const OPERATORS: Table =
    &[("Compress", One(compress)), ("NonZero", One(nonzero)), ("Unique", Many(unique))];

/// A model that indexes with one mask several times needs the count to be one size.
fn places<'g>(node: &Node<'_, 'g>, mask: Value<'g>) -> Value<'g> {
    let mask = mask.cast(DType::Bool);
    node.known.once("NonZero", &[mask], || mask.nonzero())
}

fn nonzero<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    Ok(places(node, node.input(0)?).transpose(0, 1))
}

/// The condition may be shorter than the axis.
fn compress<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, condition) = (node.input(0)?, node.input(1)?);
    require!(condition.rank() == 1, "the condition is {}, not a vector", condition.ty());
    let (x, axis) = along_or_flat(node, x)?;
    Ok(x.gather(axis, places(node, condition).squeeze(1)))
}

/// `x` and the node's axis, or else all of `x` along one.
fn along_or_flat<'g>(node: &Node<'_, 'g>, x: Value<'g>) -> Result<(Value<'g>, isize), String> {
    let x = if node.int("axis").is_some() { x } else { x.flattened() };
    Ok((x, node.axis(x, 0)? as isize))
}

fn unique<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let (x, axis) = along_or_flat(node, node.input(0)?)?;
    let found = moved(x, axis as usize, 0).unique();
    let (mut firsts, mut inverse, mut counts) = (found.firsts, found.inverse, found.counts);
    if node.int("sorted") == Some(0) {
        let order = firsts.argsort(0);
        inverse = order.argsort(0).gather(0, inverse);
        [firsts, counts] = [firsts, counts].map(|own| own.gather(0, order));
    }
    Ok(vec![x.gather(axis, firsts), firsts, inverse, counts])
}
