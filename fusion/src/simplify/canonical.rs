//! Rules that give one spelling to what can be written in several.

use pleach_graph::{
    BinaryOp, DType, Dim, Node, NodeId, Op, OpClass, ReduceOp, Scalar, Shape, Tensor, Type,
};

use super::{Rewrite, Rewriter};

/// A rule for the gradient is no part of what is computed.
pub(super) fn drop_gradient_rules(_: &mut Rewriter, node: &Node) -> Rewrite {
    Ok((node.op == Op::WithGradient).then(|| node.args[0]))
}

/// Every run checks that `[n]` has as many elements as `[n / 2, 2]`. Kernels must see that they do.
pub(super) fn cut_to_reshape(graph: &mut Rewriter, node: &Node) -> Rewrite {
    let Op::Reshape(shape) = &node.op else { return Ok(None) };
    let (own, length) = (graph.elements(node.args[0]), shape.elements());
    if own == length {
        return Ok(None);
    }
    let flat = graph.add(Op::Reshape([own].into()), &node.args)?;
    let cut = graph.add(Op::Slice { axis: 0, start: Dim::ZERO, length, step: 1 }, &[flat])?;
    graph.replace(node.op.clone(), &[cut])
}

/// Nothing is computed for, or from, a value that can be seen to have no elements.
pub(super) fn drop_empty_values(graph: &mut Rewriter, node: &Node) -> Rewrite {
    let is_empty = |id: &NodeId| graph.elements(*id) == Dim::ZERO;
    let is_filled =
        matches!(node.op, Op::Broadcast(_)) && graph.dag[node.args[0]].as_scalar().is_some();
    if is_filled || matches!(node.op.class(), OpClass::Source | OpClass::Opaque) {
        return Ok(None);
    }
    if node.ty.shape.elements() == Dim::ZERO {
        return graph.filled(&node.ty, Scalar::Int(0)).map(Some);
    }
    if !node.args.iter().any(is_empty) {
        return Ok(None);
    }
    match node.op {
        Op::Reduce { op, .. } => graph.filled(&node.ty, op.identity(node.ty.dtype)).map(Some),
        Op::MatMul => graph.filled(&node.ty, Scalar::Int(0)).map(Some),
        Op::Pad { .. } => graph.replace(Op::Broadcast(node.ty.shape.clone()), &node.args[1..]),
        Op::Scatter { .. } | Op::UpdateSlice { .. } => Ok(Some(node.args[0])),
        Op::Concat { .. } => {
            let parts: Vec<_> = node.args.iter().copied().filter(|part| !is_empty(part)).collect();
            graph.replace(node.op.clone(), &parts)
        }
        _ => Ok(None),
    }
}

/// An elementwise op broadcasts by itself, so it can work on the small values and repeat its result.
pub(super) fn drop_explicit_broadcasts(graph: &mut Rewriter, node: &Node) -> Rewrite {
    let unrepeated = |&arg: &NodeId| match graph.dag[arg].op {
        Op::Broadcast(_) => graph.dag[arg].args[0],
        _ => arg,
    };
    let args: Vec<_> = node.args.iter().map(unrepeated).collect();
    if node.op.class() != OpClass::Elementwise || args[..] == node.args[..] {
        return Ok(None);
    }
    let small = graph.add(node.op.clone(), &args)?;
    graph.replace(Op::Broadcast(node.ty.shape.clone()), &[small])
}

/// `x^1`, `x^2` and `x^3` are products, with the same special values.
pub(super) fn multiply_out_powers(graph: &mut Rewriter, node: &Node) -> Rewrite {
    let (Op::Binary(BinaryOp::Pow), &[x, exponent]) = (&node.op, &node.args[..]) else {
        return Ok(None);
    };
    let exponent = graph.dag[exponent].as_scalar().map(Scalar::to_f64);
    let Some(multiplications) = [1.0, 2.0, 3.0].iter().position(|n| Some(*n) == exponent) else {
        return Ok(None);
    };
    let mut power = x;
    for _ in 0..multiplications {
        power = graph.add(Op::Binary(BinaryOp::Mul), &[power, x])?;
    }
    graph.replace(Op::Reshape(Shape::clone(&node.ty.shape)), &[power])
}

/// A scatter compares in memory, where kernels take a `u64` for an `i64`. With the top bit flipped,
/// the two are in the same order.
pub(super) fn scatter_unsigned_extremes(graph: &mut Rewriter, node: &Node) -> Rewrite {
    let is_extreme =
        matches!(node.op, Op::Scatter { combine: Some(ReduceOp::Max | ReduceOp::Min) });
    if !is_extreme || node.ty.dtype != DType::U64 {
        return Ok(None);
    }
    let top = graph.add(Op::Constant(Tensor::scalar(i64::MIN)), &[])?;
    let mut args = node.args.clone();
    for at in [0, 2] {
        let signed = graph.add(Op::Cast(DType::I64), &[args[at]])?;
        args[at] = graph.add(Op::Binary(BinaryOp::Xor), &[signed, top])?;
    }
    let extremes = graph.add(node.op.clone(), &args)?;
    let extremes = graph.add(Op::Binary(BinaryOp::Xor), &[extremes, top])?;
    graph.replace(Op::Cast(DType::U64), &[extremes])
}

/// A scatter keeps its totals in the result, where a 16-bit sum would soon stop growing. So they are
/// made in `f32` first, for the rows that are hit alone: each in the place of its last update.
pub(super) fn widen_scatter_totals(graph: &mut Rewriter, node: &Node) -> Rewrite {
    let (Op::Scatter { combine: Some(ReduceOp::Sum | ReduceOp::Product) }, &[x, indices, updates]) =
        (&node.op, &node.args[..])
    else {
        return Ok(None);
    };
    let count = graph.elements(indices);
    if !node.ty.dtype.is_half() || count == Dim::ONE {
        return Ok(None);
    }
    let (write, read) = (|| Op::Scatter { combine: None }, || Op::Gather { axis: 0 });
    let zeros = graph.filled(&Type::new(DType::I32, &node.ty.shape[..1]), Scalar::Int(0))?;
    let turns = graph.add(Op::Iota(count), &[])?;
    let turns = graph.add(Op::Cast(DType::I32), &[turns])?;
    let last_turns = graph.add(write(), &[zeros, indices, turns])?;
    let places = graph.add(read(), &[last_turns, indices])?;

    let held = graph.add(read(), &[x, indices])?;
    let held = graph.add(Op::Cast(DType::F32), &[held])?;
    let updates = graph.add(Op::Cast(DType::F32), &[updates])?;
    let totals = graph.add(node.op.clone(), &[held, places, updates])?;
    let totals = graph.add(read(), &[totals, places])?;
    let totals = graph.add(Op::Cast(node.ty.dtype), &[totals])?;
    graph.replace(write(), &[x, indices, totals])
}
