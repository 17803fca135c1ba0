//! Constant folding, by the reference interpreter.
//!
//! A fold never makes a large constant larger, so weights stay as narrow as they were stored. An op
//! that the interpreter refuses stays in the graph, to fail the run that reaches it.

use std::collections::{BTreeMap, BTreeSet};

use pleach_graph::reference::evaluate_op;
use pleach_graph::{
    BinaryOp, DType, Dag, Node, NodeId, Op, OpClass, ReduceOp, Rounding, Table, Tensor, UnaryOp,
};

use super::{Rewrite, Rewriter};

/// Up to this size a constant is small, and may be larger than what it was folded from.
const SMALL_BYTES: usize = 16 << 10;

/// The interpreter is slow at products; larger ones are left to a kernel.
const MAX_FOLDED_MULTIPLICATIONS: usize = 1 << 24;

/// A chain that quantises a weight is sought this many nodes back.
const MAX_CHAIN: usize = 24;

pub(super) fn is_weight(node: &Node) -> bool {
    matches!(&node.op, Op::Constant(tensor) if tensor.bytes().len() > SMALL_BYTES)
}

/// The permutes and reshapes that nothing but products read, directly or through more of them.
pub(super) fn factor_views(dag: &Dag) -> Table<bool> {
    let mut is_factor = dag.table(true);
    dag.results().for_each(|id| is_factor[id] = false);
    for (id, node) in dag.nodes().rev() {
        is_factor[id] &= matches!(node.op, Op::Permute(_) | Op::Reshape(_));
        if !is_factor[id] && node.op != Op::MatMul {
            node.args.iter().for_each(|&arg| is_factor[arg] = false);
        }
    }
    is_factor
}

pub(super) fn fold_scalars(graph: &mut Rewriter, node: &Node) -> Rewrite {
    let is_scalar = |node: &Node| node.ty.shape.elements().known() == Some(1);
    if is_scalar(node) && node.args.iter().all(|&arg| is_scalar(&graph.dag[arg])) {
        return fold_constants(graph, node);
    }
    Ok(None)
}

pub(super) fn fold_constants(graph: &mut Rewriter, node: &Node) -> Rewrite {
    folded(graph, node).map_or(Ok(None), |tensor| graph.replace(Op::Constant(tensor), &[]))
}

/// Folds the codes and the extremes of a float weight, through steps that would not pay by themselves:
/// the scales and the codes share the weight, and a block's scale is broadcast.
pub(super) fn fold_quantisation(graph: &mut Rewriter, node: &Node) -> Rewrite {
    let narrows = match node.op {
        Op::Cast(to) => to.is_byte() && graph.dag[node.args[0]].ty.dtype.is_float(),
        Op::Reduce { op, .. } => matches!(op, ReduceOp::Max | ReduceOp::Min),
        _ => false,
    };
    let operand = narrows.then(|| exactly(&graph.dag, node.args[0])).flatten();
    let tensor = operand.and_then(|operand| evaluate_op(&node.op, &[operand], &node.ty).ok());
    tensor.map_or(Ok(None), |tensor| graph.replace(Op::Constant(tensor), &[]))
}

/// The value of `root`, if a short chain makes it of a float constant that is as large. The chain may
/// also stay in the graph, so it must be one to which a kernel gives the same bits.
fn exactly(dag: &Dag, root: NodeId) -> Option<Tensor> {
    use {BinaryOp::*, UnaryOp::*};
    let (mut chain, mut pending) = (BTreeSet::new(), vec![root]);
    while let Some(id) = pending.pop() {
        let node = &dag[id];
        let is_exact = match &node.op {
            Op::Constant(_) | Op::Unary(Abs | Neg | Round) | Op::Binary(Max | Min) => true,
            Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Cast(_) => true,
            Op::Binary(Add | Sub | Mul | Div) => node.rounding == Rounding::Exact,
            _ => false,
        };
        (is_exact && chain.len() < MAX_CHAIN).then_some(())?;
        pending.extend(node.args.iter().filter(|_| !chain.contains(&id)));
        chain.insert(id);
    }
    let elements = usize::try_from(dag[root].ty.shape.elements().known()?).ok()?;
    let is_source = |&id: &NodeId| matches!(&dag[id].op, Op::Constant(own) if own.dtype().is_float() && own.len() == elements);
    chain.iter().any(is_source).then_some(())?;
    let mut values = BTreeMap::<_, Tensor>::new();
    for id in chain {
        let Node { op, args, ty, .. } = &dag[id];
        let operands = Vec::from_iter(args.iter().map(|arg| values[arg].clone()));
        values.insert(id, evaluate_op(op, &operands, ty).ok()?);
    }
    values.remove(&root)
}

fn folded(graph: &Rewriter, node: &Node) -> Option<Tensor> {
    let constant = |&arg| match &graph.dag[arg].op {
        Op::Constant(tensor) => Some(tensor.clone()),
        _ => None,
    };
    let operands: Vec<Tensor> = node.args.iter().map(constant).collect::<Option<_>>()?;
    let elements = usize::try_from(node.ty.shape.elements().known()?).ok()?;
    let bytes = elements.checked_mul(node.ty.dtype.size())?;
    let held: usize = operands.iter().map(|tensor| tensor.bytes().len()).sum();
    let keeps_original = node.args.iter().any(|arg| graph.shared_weights.contains(arg));
    let pays = match &node.op {
        Op::Reshape(_) => true,
        // A product packs its weights through the view, so a folded copy would only take memory.
        Op::Permute(_) if graph.is_factor && node.ty.dtype == DType::F32 && bytes > SMALL_BYTES => {
            false
        }
        // Nor is a matrix of `f16`s turned: a few rows are multiplied fastest along its lines.
        Op::Permute(order)
            if graph.is_factor && node.ty.dtype == DType::F16 && order.len() == 2 =>
        {
            bytes <= SMALL_BYTES
        }
        // Products multiply codes as integers, however few there are.
        Op::Cast(to) if operands[0].dtype().is_byte() && !to.is_byte() => elements == 1,
        // A product packs the fields of its weights' blocks ahead only if they are in one constant.
        Op::Slice { .. } if keeps_original && node.ty.dtype.is_byte() => false,
        Op::Size(dim) | Op::Slice { start: dim, .. } if dim.known().is_none() => false,
        Op::Pad { before, .. } if before.known().is_none() => false,
        // Kernels make these from nothing, which beats loading them.
        Op::Broadcast(_) | Op::Iota(_) => elements == 1,
        Op::Dft => bytes <= SMALL_BYTES,
        Op::MatMul => {
            let depth = operands[0].shape().last()?;
            elements.saturating_mul(*depth) <= MAX_FOLDED_MULTIPLICATIONS
                && bytes <= held.max(SMALL_BYTES)
        }
        op if matches!(op.class(), OpClass::Source | OpClass::Opaque | OpClass::Region) => false,
        _ => bytes <= SMALL_BYTES || (bytes <= held && !keeps_original),
    };
    pays.then(|| evaluate_op(&node.op, &operands, &node.ty).ok())?
}
