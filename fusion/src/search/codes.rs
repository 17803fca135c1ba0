//! Finds quantised values: those that a few cheap steps make from 8-bit *codes*.
//!
//! The search stores the codes and repeats the steps for each reader, so that activations stay
//! narrow between layers, and a product sees the integers in both of its factors.

use pleach_graph::{BinaryOp, Dag, Node, NodeId, Op, OpClass, Table};

use super::nominal;

/// A widening, a zero point, a conversion, and two scales.
const MAX_STEPS: u32 = 5;

pub(super) struct Codes {
    /// How many elementwise steps make each value from codes, if it is dequantised.
    steps: Table<Option<u32>>,
    /// Whether it is a weight that comes from bytes in any way.
    is_packed: Table<bool>,
    /// Whether it is codes that the epilogue of a product or a reduction can make.
    is_requantised: Table<bool>,
}

impl Codes {
    /// `largest_source` gives the elements of the largest buffer that a node is computed from.
    pub(super) fn of(
        dag: &Dag,
        is_fixed: impl Fn(NodeId) -> bool,
        largest_source: impl Fn(NodeId) -> f64,
    ) -> Self {
        let (mut steps, mut is_packed) = (dag.table(None), dag.table(false));
        let (mut follows_sum, mut is_requantised) = (dag.table(false), dag.table(false));
        for (id, node) in dag.nodes() {
            let elements = nominal(&node.ty.shape.elements());
            let after = |x: NodeId, parameter: Option<NodeId>| {
                let is_spread = parameter.is_none_or(|own| largest_source(own) < elements)
                    && dag[x].ty.shape == node.ty.shape;
                steps[x].map(|so_far: u32| so_far + 1).filter(|&all| is_spread && all <= MAX_STEPS)
            };
            steps[id] = match (&node.op, &node.args[..]) {
                _ if node.ty.dtype.size() == 1 => None,
                (Op::Cast(_), &[x]) if dag[x].ty.dtype.is_byte() => Some(1),
                (Op::Cast(to), &[x]) if to.is_float() => after(x, None),
                (Op::Binary(BinaryOp::Sub), &[x, zero]) => after(x, Some(zero)),
                (Op::Binary(BinaryOp::Mul), &[a, b]) => after(a, Some(b)).or(after(b, Some(a))),
                (Op::Concat { .. }, _) => None,
                (op, &[x, ..]) if op.class() == OpClass::View => steps[x],
                _ => None,
            };
            is_packed[id] = is_fixed(id)
                && (node.ty.dtype.is_byte() || node.args.iter().any(|&arg| is_packed[arg]));
            let is_in_step = |&arg: &NodeId| {
                follows_sum[arg] && dag[arg].ty.shape.elements() == node.ty.shape.elements()
            };
            follows_sum[id] = match node.op.class() {
                OpClass::Contraction | OpClass::Reduce => true,
                class => {
                    (class == OpClass::Elementwise || matches!(node.op, Op::Reshape(_)))
                        && node.args.iter().any(is_in_step)
                }
            };
            is_requantised[id] = follows_sum[id]
                && matches!(node.op, Op::Cast(to) if to.is_byte() && dag[node.args[0]].ty.dtype.is_float());
        }
        Self { steps, is_packed, is_requantised }
    }

    pub(super) fn is_dequantised(&self, id: NodeId) -> bool {
        self.steps[id].is_some()
    }

    pub(super) fn is_packed(&self, id: NodeId) -> bool {
        self.is_packed[id]
    }

    pub(super) fn is_requantised(&self, id: NodeId) -> bool {
        self.is_requantised[id]
    }

    /// Whether `node` is a matmul of two quantised values, or their elementwise product.
    pub(super) fn are_multiplied_by(&self, node: &Node) -> bool {
        matches!(node.op, Op::MatMul | Op::Binary(BinaryOp::Mul))
            && node.args.iter().all(|&arg| self.is_dequantised(arg) || self.is_packed[arg])
    }
}
