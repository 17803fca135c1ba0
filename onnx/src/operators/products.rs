//! Matrix products.

use pleach_graph::Value;

use super::Expansion::One;
use super::{Output, Table};
use crate::Node;

pub const OPERATORS: Table = &[
    ("MatMul", One(|node| Ok(matmul(node, node.input(0)?, node.input(1)?)))),
    ("Gemm", One(gemm)),
    ("Einsum", One(einsum)),
];

pub fn matmul<'g>(node: &Node<'_, 'g>, a: Value<'g>, b: Value<'g>) -> Value<'g> {
    if let ([a_batch @ .., _, a_inner], [b_batch @ .., b_inner, _]) = (&*a.shape(), &*b.shape()) {
        node.sizes().align(&[a_batch.into(), b_batch.into()]);
        node.sizes().equate(a_inner, b_inner);
    }
    a.matmul(b)
}

pub fn gemm<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (a, b) = (node.input(0)?, node.input(1)?);
    require!(b.rank() == 2, "{} is not a matrix", b.ty());
    let a = if node.flag("transA") && a.rank() > 1 { a.transpose(-2, -1) } else { a };
    let b = if node.flag("transB") { b.transpose(0, 1) } else { b };
    let scaled = |x: Value<'g>, name| match node.float(name) {
        None | Some(1.0) => x,
        Some(scale) => x * scale,
    };
    let product = scaled(matmul(node, a, b), "alpha");
    Ok(match node.optional_input(2).filter(|_| node.float("beta") != Some(0.0)) {
        Some(addend) => product + scaled(addend, "beta"),
        None => product,
    })
}

fn einsum<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let equation = node.string("equation").ok_or("it has no equation")?;
    Ok(node.graph().einsum(equation, &node.inputs()))
}
