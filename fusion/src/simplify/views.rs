//! Rules that remove and merge views.

use pleach_graph::{Dim, Node, Op};

use super::{Rewrite, Rewriter};

/// An op that leaves every element where it is, is at most a reshape.
pub(super) fn drop_identities(graph: &mut Rewriter, node: &Node) -> Rewrite {
    let Some(&x) = node.args.first() else { return Ok(None) };
    let operand = &graph.dag[x].ty;
    let moves_nothing = node.ty.shape.elements() == operand.shape.elements()
        && match &node.op {
            Op::Reshape(_) => return Ok((node.ty == *operand).then_some(x)),
            Op::Broadcast(_) | Op::Reduce { .. } | Op::Pad { .. } => true,
            Op::Concat { .. } => node.args.len() == 1,
            Op::Slice { start, step, .. } => *start == Dim::ZERO && *step == 1,
            Op::Window { size, stride, .. } => (*size, *stride) == (1, 1),
            Op::Scan { axis, .. } => operand.shape[*axis] == Dim::ONE,
            Op::Cast(dtype) => *dtype == operand.dtype,
            Op::Permute(order) => {
                order.iter().filter(|&&axis| operand.shape[axis] != Dim::ONE).is_sorted()
            }
            _ => false,
        };
    if moves_nothing && node.ty.shape.elements() != Dim::ZERO {
        return graph.replace(Op::Reshape(node.ty.shape.clone()), &[x]);
    }
    Ok(None)
}

/// Two views of one kind in a row are one.
pub(super) fn merge_neighbours(graph: &mut Rewriter, node: &Node) -> Rewrite {
    let [x] = node.args[..] else { return Ok(None) };
    let merged = match (&node.op, &graph.dag[x].op) {
        (Op::Reshape(_), Op::Reshape(_)) | (Op::Broadcast(_), Op::Broadcast(_)) => node.op.clone(),
        (Op::Permute(outer), Op::Permute(inner)) => {
            Op::Permute(outer.iter().map(|&axis| inner[axis]).collect())
        }
        (
            Op::Slice { axis, start, length, step },
            Op::Slice { axis: same, start: first, step: stride, .. },
        ) if axis == same => Op::Slice {
            axis: *axis,
            start: first + start * *stride,
            length: length.clone(),
            step: step.saturating_mul(*stride),
        },
        _ => return Ok(None),
    };
    let beneath = graph.dag[x].args[0];
    graph.replace(merged, &[beneath])
}

/// A gather of one known index is a slice, and needs no check at run time.
pub(super) fn slice_for_constant_index(graph: &mut Rewriter, node: &Node) -> Rewrite {
    let (&Op::Gather { axis }, &[x, index]) = (&node.op, &node.args[..]) else { return Ok(None) };
    let (Some(index), Some(size)) =
        (graph.dag[index].as_scalar(), graph.dag[x].ty.shape[axis].known())
    else {
        return Ok(None);
    };
    if !(-size..size).contains(&index.to_i64()) {
        return Ok(None);
    }
    let start = index.to_i64().rem_euclid(size).into();
    let slice = graph.add(Op::Slice { axis, start, length: Dim::ONE, step: 1 }, &[x])?;
    graph.replace(Op::Reshape(node.ty.shape.clone()), &[slice])
}
