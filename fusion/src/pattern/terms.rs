//! Ops as the matcher sees them. Additions, subtractions and negations are parts of one *sum*, and
//! multiplications and divisions of one *product*, whose *terms* may come in any order.

use pleach_graph::{BinaryOp, Dag, Node, NodeId, Op, UnaryOp};

/// What two nodes must have in common to be paired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Head {
    Sum,
    Product,
    /// Any other op, by name.
    Other(&'static str),
}

impl Head {
    pub(super) fn of(node: &Node) -> Self {
        match node.op {
            Op::Binary(BinaryOp::Add | BinaryOp::Sub) | Op::Unary(UnaryOp::Neg) => Self::Sum,
            Op::Binary(BinaryOp::Mul) => Self::Product,
            Op::Binary(BinaryOp::Div) if node.ty.dtype.is_float() => Self::Product,
            _ => Self::Other(node.op.name()),
        }
    }

    pub(super) fn is_group(self) -> bool {
        matches!(self, Self::Sum | Self::Product)
    }
}

/// A value in a sum or product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Term {
    pub(super) node: NodeId,
    /// Whether it is subtracted, or divided by.
    pub(super) inverse: bool,
}

impl Term {
    pub(super) fn plain(node: NodeId) -> Self {
        Self { node, inverse: false }
    }
}

/// The operands of `term`, which is a sum or product, as terms of whatever `term` is a part of.
pub(super) fn parts(dag: &Dag, term: Term) -> impl DoubleEndedIterator<Item = Term> {
    let node = &dag[term.node];
    let inverted = match node.op {
        Op::Unary(UnaryOp::Neg) => Some(0),
        Op::Binary(BinaryOp::Sub | BinaryOp::Div) => Some(1),
        _ => None,
    };
    node.args.iter().enumerate().map(move |(position, &node)| Term {
        node,
        inverse: term.inverse != (inverted == Some(position)),
    })
}

/// Whether two ops with one head agree in everything but axes and dimensions.
pub(super) fn attributes_agree(a: &Op, b: &Op) -> bool {
    match (a, b) {
        (
            Op::Constant(_) | Op::Cast(_) | Op::Bitcast(_) | Op::Random(_) | Op::Scatter { .. },
            _,
        ) => a == b,
        (Op::Reduce { op: a, .. }, Op::Reduce { op: b, .. })
        | (Op::Scan { op: a, .. }, Op::Scan { op: b, .. }) => a == b,
        (Op::Slice { step: a, .. }, Op::Slice { step: b, .. }) => a == b,
        (
            Op::Window { size, stride, dilation, .. },
            Op::Window { size: taps, stride: step, dilation: spacing, .. },
        ) => (size, stride, dilation) == (taps, step, spacing),
        (Op::Opaque { op: a, .. }, Op::Opaque { op: b, .. }) => a == b,
        _ => true,
    }
}

/// How a message names the op of `node`.
pub(super) fn describe(node: &Node) -> String {
    match (&node.op, node.as_scalar()) {
        (_, Some(value)) => format!("the constant {value}"),
        (Op::Input { name, .. }, _) => format!("the input {name:?}"),
        (Op::Cast(dtype), _) => format!("a cast to {dtype}"),
        (Op::Reduce { op, .. } | Op::Scan { op, .. }, _) => format!("{}({op})", node.op.name()),
        (Op::Slice { step, .. }, _) => format!("a slice with step {step}"),
        (Op::Opaque { op, .. }, _) => format!("the opaque op {:?}", op.name()),
        (op, _) => op.name().into(),
    }
}
