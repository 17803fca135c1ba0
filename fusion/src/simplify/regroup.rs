//! Lets permutes sink past reshapes, such as the one that cuts channels into a norm's groups.
//!
//! A reshape of a permuted value takes its elements in *pieces*: the longest runs that both
//! leave whole. With an axis for each piece, it is a plain permute again.

use pleach_graph::{Dim, GraphError, MAX_RANK, Node, NodeId, Op, OpClass, Shape};
use smallvec::SmallVec;

use super::{Rewrite, Rewriter};

/// A value as a permute of the pieces of its `source`.
struct Pieces {
    source: NodeId,
    /// The value's axis that each is a part of, and its size. They are in the value's order.
    parts: Vec<(usize, Dim)>,
    /// The place of each in the source.
    order: SmallVec<[usize; 4]>,
}

impl Pieces {
    fn of(graph: &Rewriter, id: NodeId) -> Option<Self> {
        let node = &graph.dag[id];
        let permuted = if let Op::Reshape(_) = node.op { &graph.dag[node.args[0]] } else { node };
        let Op::Permute(order) = &permuted.op else { return None };
        let source = permuted.args[0];
        let mut runs = runs(&graph.dag[source].ty.shape, order).into_iter();
        let (mut parts, mut starts) = (Vec::new(), Vec::new());
        let (mut start, mut rest_of_run) = (0, Dim::ONE);
        for (axis, size) in node.ty.shape.iter().enumerate() {
            let mut rest = size.clone();
            loop {
                if rest_of_run == Dim::ONE && rest != Dim::ONE {
                    (start, rest_of_run) = runs.next()?;
                }
                let fits = rest_of_run.exact_div(&rest).is_some();
                let piece = if fits { rest.clone() } else { rest_of_run.clone() };
                (rest, rest_of_run) = (rest.exact_div(&piece)?, rest_of_run.exact_div(&piece)?);
                starts.push((start, parts.len()));
                parts.push((axis, piece));
                if rest == Dim::ONE {
                    break;
                }
            }
        }
        let place = |own: &(usize, usize)| starts.iter().filter(|&other| other < own).count();
        let order = starts.iter().map(place).collect();
        (parts.len() <= MAX_RANK && rest_of_run == Dim::ONE && runs.next().is_none())
            .then_some(Self { source, parts, order })
    }

    /// Adds the permute.
    fn permuted(&self, graph: &mut Rewriter) -> Result<NodeId, GraphError> {
        let mut sizes = vec![Dim::ONE; self.parts.len()];
        self.order.iter().zip(&self.parts).for_each(|(&at, (_, size))| sizes[at] = size.clone());
        let pieces = graph.add(Op::Reshape(sizes.into()), &[self.source])?;
        graph.add(Op::Permute(self.order.clone()), &[pieces])
    }

    /// A `shape` that broadcasts to the value's, cut into the same pieces.
    fn cut(&self, shape: &Shape) -> Shape {
        let rank = self.parts.last().map_or(0, |(axis, _)| axis + 1);
        let has = |axis: usize| {
            (axis + shape.len()).checked_sub(rank).is_some_and(|own| shape[own] != Dim::ONE)
        };
        let size = |(axis, size): &(usize, Dim)| if has(*axis) { size.clone() } else { Dim::ONE };
        self.parts.iter().map(size).collect()
    }
}

/// The axes of `shape` in this `order`, with those that stay neighbours joined: the first axis of
/// each run, and its size.
fn runs(shape: &Shape, order: &[usize]) -> Vec<(usize, Dim)> {
    let axes = Vec::from_iter(order.iter().copied().filter(|&axis| shape[axis] != Dim::ONE));
    let are_neighbours =
        |&a: &usize, &b: &usize| a < b && shape[a + 1..b].iter().all(|size| *size == Dim::ONE);
    let run = |axes: &[usize]| (axes[0], axes.iter().map(|&axis| &shape[axis]).product());
    axes.chunk_by(are_neighbours).map(run).collect()
}

/// `f(reshape permute x, others...)` becomes `reshape f(permute x, others...)`, wherever that
/// permute can then sink further.
pub(super) fn bare_permutes(graph: &mut Rewriter, node: &Node) -> Rewrite {
    let is_elementwise = node.op.class() == OpClass::Elementwise;
    let may_cut = is_elementwise || matches!(node.op, Op::Reduce { .. });
    let keeps_axes =
        matches!(node.op, Op::Slice { .. } | Op::Pad { .. } | Op::Concat { .. } | Op::Permute(_));
    if !(may_cut || keeps_axes) {
        return Ok(None);
    }
    let is_whole = |arg: NodeId| match graph.dag[arg].op {
        Op::Constant(_) => false,
        _ if is_elementwise => graph.dag[arg].ty.shape == node.ty.shape,
        _ => !graph.dag[arg].ty.shape.is_empty(),
    };
    let is_hidden = |&arg: &NodeId| is_whole(arg) && matches!(graph.dag[arg].op, Op::Reshape(_));
    let hidden = node.args.iter().copied().find(is_hidden);
    let Some(leading) = hidden.and_then(|arg| Pieces::of(graph, arg)) else { return Ok(None) };
    let is_cut = leading.parts.windows(2).any(|pair| pair[0].0 == pair[1].0);
    let follows = |own: &Pieces| {
        let is_alike =
            |(a, b): (&(usize, Dim), &(usize, Dim))| a.0 == b.0 && (keeps_axes || a == b);
        own.order == leading.order && own.parts.iter().zip(&leading.parts).all(is_alike)
    };
    let is_free = |arg: NodeId| {
        matches!(graph.dag[arg].op, Op::Constant(_))
            || graph.elements(arg) != node.ty.shape.elements()
    };
    let operands = node.args.iter().map(|&arg| match is_whole(arg) {
        true => Pieces::of(graph, arg).filter(follows).map(Some),
        false => is_free(arg).then_some(None),
    });
    let operands: Option<Vec<_>> = operands.collect();
    let Some(operands) = operands.filter(|_| may_cut || !is_cut) else { return Ok(None) };

    let mut args = node.args.clone();
    for (arg, pieces) in args.iter_mut().zip(operands) {
        let shape = &graph.dag[*arg].ty.shape;
        *arg = match pieces {
            Some(pieces) => pieces.permuted(graph)?,
            None if is_cut && !shape.is_empty() => {
                graph.add(Op::Reshape(leading.cut(shape)), &[*arg])?
            }
            None => *arg,
        };
    }
    let mut op = node.op.clone();
    if let Op::Reduce { axes, .. } = &mut op {
        let pieces = 0..leading.parts.len();
        *axes = pieces.filter(|&piece| axes.contains(&leading.parts[piece].0)).collect();
    }
    let result = graph.add(op, &args)?;
    graph.replace(Op::Reshape(node.ty.shape.clone()), &[result])
}
