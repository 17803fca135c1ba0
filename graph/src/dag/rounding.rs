//! Finds the nodes whose rounding would be amplified into another answer, and so must be fixed.
//!
//! An *amplifier* turns the last bit of its operand into a whole step, as `floor` does. A *meeting*
//! subtracts a maximum or minimum from a value, which must give 0 where the two are the same.

use crate::{BinaryOp, Dag, Node, NodeId, Op, OpClass, ReduceOp, Rounding, Table, UnaryOp};

impl Dag {
    /// How each node must be rounded: as it says itself, or as its readers here need.
    ///
    /// A matmul's sums have no fixed bits, so only the quotients and roots before it are held to
    /// what comes after it.
    pub fn roundings(&self) -> Table<Rounding> {
        self.roundings_as_body(0, Rounding::Free)
    }

    /// Like [`roundings`](Self::roundings), for a body that passes `carried` values on to its next
    /// trip, and whose node has the rounding `around`.
    pub fn roundings_as_body(&self, carried: usize, around: Rounding) -> Table<Rounding> {
        let (live, extremes) = (self.live(), self.extremes());
        let (amplified, upstream) = self.amplified(carried, around);
        let nodes = self.nodes().filter(|(id, _)| live[*id]);
        let meetings = nodes.filter(|(_, node)| self.is_meeting(node, &extremes));
        let keeps_bits = |node: &Node| node.op != Op::MatMul;
        let repeatable = self.ancestors(meetings.map(|(id, _)| id).collect(), keeps_bits);
        let exact = self.ancestors_over_trips(amplified, carried, keeps_bits);

        let mut roundings = self.table(Rounding::Free);
        for (id, node) in self.nodes().filter(|(_, node)| node.rounds()) {
            let divides = matches!(node.op, Op::Binary(BinaryOp::Div) | Op::Unary(UnaryOp::Sqrt));
            roundings[id] = match () {
                _ if exact[id] || (upstream[id] && divides) => Rounding::Exact,
                _ if repeatable[id] => node.rounding.max(Rounding::Repeatable),
                _ => node.rounding,
            };
        }
        for (id, _) in self.nodes().filter(|(_, node)| !node.op.nested().is_empty()) {
            if upstream[id] || repeatable[id] {
                roundings[id] = Rounding::Exact;
            }
        }
        roundings
    }

    /// The values whose last bits are amplified, and all that those are computed from.
    fn amplified(&self, carried: usize, around: Rounding) -> (Vec<NodeId>, Table<bool>) {
        let live = self.live();
        let nodes = self.nodes().filter(|(id, _)| live[*id]);
        let mut amplified: Vec<_> = nodes.flat_map(|(_, node)| self.amplified_by(node)).collect();
        amplified.extend(self.results().filter(|_| around != Rounding::Free));
        (amplified.clone(), self.ancestors_over_trips(amplified, carried, |_| true))
    }

    /// The operands of `node` whose last bits something in its bodies amplifies.
    fn amplified_within(&self, node: &Node) -> Vec<NodeId> {
        let (carried, operands) = match &node.op {
            Op::Loop(own) => (own.carried, &node.args[..]),
            Op::If(_) => (0, &node.args[1..]),
            _ => return Vec::new(),
        };
        let within = node.op.nested().iter().flat_map(|body| {
            let (_, upstream) = body.amplified(carried, Rounding::Free);
            let pairs = body.inputs().values().zip(operands);
            pairs.filter_map(move |(&input, &operand)| upstream[input].then_some(operand))
        });
        within.collect()
    }

    /// The values whose last bits `node` amplifies. An opaque op may do anything.
    fn amplified_by(&self, node: &Node) -> impl Iterator<Item = NodeId> {
        use {BinaryOp::*, UnaryOp::*};
        let operands = match node.op {
            Op::Unary(Floor | Ceil | Round) | Op::Binary(Rem | Eq | Ne | Lt | Le) => &node.args[..],
            Op::Cast(to) | Op::Bitcast(to) if !to.is_float() => &node.args,
            // Only a whole exponent gives a negative base a power.
            Op::Binary(Pow) => &node.args[1..],
            Op::Order { .. } | Op::Opaque { .. } => &node.args,
            _ => &[],
        };
        let operands = operands.iter().copied().chain(self.amplified_within(node));
        operands.filter(|&operand| self[operand].ty.dtype.is_float())
    }

    /// The maxima and minima, and what views, casts and scalars make of them.
    fn extremes(&self) -> Table<bool> {
        let mut extremes = self.table(false);
        for (id, node) in self.nodes() {
            let is_scalar = |arg: NodeId| self[arg].ty.shape.elements().known() == Some(1);
            extremes[id] = match (&node.op, node.op.class()) {
                (Op::Reduce { op, .. } | Op::Scan { op, .. }, _)
                | (Op::Scatter { combine: Some(op) }, _) => {
                    matches!(op, ReduceOp::Max | ReduceOp::Min)
                }
                (Op::If(_) | Op::Loop(_), _) => node.op.nested().iter().any(|body| {
                    let within = body.extremes();
                    body.results().any(|id| within[id])
                }),
                (Op::Output(_), _) => extremes[node.args[0]],
                (op, _) if is_choice(op) => node.ty.dtype.is_float(),
                (Op::Unary(op), _) if op.is_math() => false,
                (_, OpClass::View | OpClass::Gather) => node.args.iter().any(|&arg| extremes[arg]),
                (_, OpClass::Elementwise) => {
                    node.args.iter().any(|&arg| extremes[arg])
                        && node.args.iter().all(|&arg| extremes[arg] || is_scalar(arg))
                }
                _ => false,
            };
        }
        extremes
    }

    fn is_meeting(&self, node: &Node, extremes: &Table<bool>) -> bool {
        let mut met = node.args.iter().filter(|&&arg| extremes[arg]);
        match node.op {
            _ if node.args.iter().any(|&arg| self[arg].as_scalar().is_some()) => false,
            Op::Binary(BinaryOp::Sub) => met.next().is_some(),
            // The extreme may have been negated, unless it comes straight from a `relu` or the like.
            Op::Binary(BinaryOp::Add) => met.any(|&arg| !is_choice(&self[arg].op)),
            _ => false,
        }
    }
}

fn is_choice(op: &Op) -> bool {
    matches!(op, Op::Binary(BinaryOp::Max | BinaryOp::Min))
}
