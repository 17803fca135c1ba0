//! Operators whose results take a size from data.

use pleach_graph::{DType, Value};

use super::Expansion::One;
use super::{Output, Table};
use crate::Node;

pub const OPERATORS: Table = &[("Compress", One(compress)), ("NonZero", One(nonzero))];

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
    let x = if node.int("axis").is_some() { x } else { x.reshape([x.shape().elements()]) };
    Ok(x.gather(node.axis(x, 0)? as isize, places(node, condition).squeeze(1)))
}
