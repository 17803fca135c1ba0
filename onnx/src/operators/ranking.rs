//! Operators that put elements in order. NaN is greater than any number, and ties keep their order.

use pleach_graph::{DType, ReduceOp, Value};

use super::Expansion::Many;
use super::{Outputs, Table, as_size};
use crate::Node;

pub const OPERATORS: Table = &[("TopK", Many(top))];

fn top<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let x = node.input(0)?;
    let axis = node.axis(x, -1)? as isize;
    let count = match node.int("k") {
        Some(count) => count.into(),
        None => as_size(node, node.input(1)?)?,
    };
    let keys = if node.int("largest") == Some(0) { x } else { greatest_first(x) };
    let places = keys.least_positions(axis, count);
    Ok(vec![x.take_along(axis, places), places])
}

/// Integers that are ordered the other way round than `x`.
fn greatest_first(x: Value) -> Value {
    if !x.dtype().is_float() {
        return !x;
    }
    let integer = if x.dtype() == DType::F64 { DType::I64 } else { DType::I32 };
    let bits = x.widened().bitcast(integer);
    let size = bits & ReduceOp::Min.identity(integer);
    x.is_nan().select(ReduceOp::Max.identity(integer), bits.less(0).select(size, -size))
}
