//! Layout: rules that move permutes and reshapes toward the results.
//!
//! Work then happens in the layout in which its operand was computed, where it can join that
//! kernel. A convolution's result is a permute of a channels-last product, and the next one starts
//! with the opposite permute; once the two meet they cancel, so a chain stays channels-last.

use pleach_graph::{Dim, GraphError, Node, NodeId, Op, OpClass, Shape};
use smallvec::SmallVec;

use super::{Rewrite, Rewriter};

/// `f(reshape x, scalars...)` becomes `reshape f(x, scalars...)`.
pub(super) fn sink_reshapes(graph: &mut Rewriter, node: &Node) -> Rewrite {
    let mut tensors = node.args.iter().filter(|&&arg| !graph.dag[arg].ty.shape.is_empty());
    let (Some(&reshaped), None) = (tensors.next(), tensors.next()) else { return Ok(None) };
    if node.op.class() != OpClass::Elementwise || !matches!(graph.dag[reshaped].op, Op::Reshape(_))
    {
        return Ok(None);
    }
    let x = graph.dag[reshaped].args[0];
    let args: Vec<_> = node.args.iter().map(|&arg| if arg == reshaped { x } else { arg }).collect();
    let result = graph.add(node.op.clone(), &args)?;
    graph.replace(Op::Reshape(node.ty.shape.clone()), &[result])
}

/// `f(permute x, others...)` becomes `permute f(x, others...)`, if the others follow at no cost.
pub(super) fn sink_permutes(graph: &mut Rewriter, node: &Node) -> Rewrite {
    let is_elementwise = node.op.class() == OpClass::Elementwise;
    let elements = node.ty.shape.elements();
    let leading = node.args.iter().find_map(|&arg| match &graph.dag[arg].op {
        Op::Permute(order) if !is_elementwise || graph.dag[arg].ty.shape == node.ty.shape => {
            Some(order.clone())
        }
        _ => None,
    });
    let Some(order) = leading else { return Ok(None) };
    let mut op = node.op.clone();
    match &mut op {
        Op::Slice { axis, .. } | Op::Pad { axis, .. } | Op::Concat { axis } => *axis = order[*axis],
        Op::Reduce { axes, .. } => {
            axes.iter_mut().for_each(|axis| *axis = order[*axis]);
            axes.sort_unstable();
        }
        _ if is_elementwise => {}
        _ => return Ok(None),
    }
    let follows = |&arg: &NodeId| match &graph.dag[arg].op {
        Op::Permute(own) if *own == order => true,
        Op::Constant(_) => true,
        _ => {
            graph.dag[arg].ty.shape.is_empty()
                || (is_elementwise && graph.elements(arg) != elements)
        }
    };
    if !node.args.iter().all(follows) {
        return Ok(None);
    }
    let args = node.args.iter().map(|&arg| unpermuted(graph, arg, &order));
    let args = args.collect::<Result<Vec<_>, _>>()?;
    let result = graph.add(op, &args)?;
    graph.replace(Op::Permute(order), &[result])
}

/// The value that `order` permutes into `x`, or into `x` with leading axes of size 1.
fn unpermuted(graph: &mut Rewriter, x: NodeId, order: &[usize]) -> Result<NodeId, GraphError> {
    let shape = &graph.dag[x].ty.shape;
    if shape.is_empty() {
        return Ok(x);
    }
    let ones = std::iter::repeat_n(&Dim::ONE, order.len() - shape.len());
    let full_rank: Shape = ones.chain(shape.iter()).collect();
    let mut inverse = SmallVec::from_slice(order);
    order.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
    let x = graph.add(Op::Reshape(full_rank), &[x])?;
    graph.add(Op::Permute(inverse), &[x])
}
