//! Recognises attention among primitives: `softmax(f(query @ key)) @ value`, for any elementwise `f`.
//!
//! A *safe* softmax, which is how PyTorch exports its attention, has 0 in place of each NaN.

use std::collections::BTreeSet;

use pleach_graph::{BinaryOp, DType, Dag, NodeId, Op, OpClass, ReduceOp, Table, UnaryOp};
use smallvec::SmallVec;

/// A kernel keeps a query and a row of results close at hand, which wider heads would outgrow.
const MAX_HEAD_SIZE: i64 = 256;

/// How many nodes `f` may have. Masks, scales and biases take a handful.
const MAX_SCORE_NODES: usize = 32;

/// The parts of an attention, found from its second product.
pub(crate) struct Attention {
    /// The first product.
    pub(crate) product: NodeId,
    /// What the softmax is taken of.
    pub(crate) scores: NodeId,
    /// Whether the softmax is a safe one.
    pub(crate) safe: bool,
    /// The nodes from the first product to the weights, which nothing else reads.
    pub(crate) interior: Vec<NodeId>,
}

/// The users of each node, with `None` for a use as one of the graph's results.
pub(crate) struct Uses(Table<SmallVec<[Option<NodeId>; 4]>>);

impl Uses {
    pub(crate) fn of(dag: &Dag) -> Self {
        let mut uses = dag.table(SmallVec::new());
        for (id, node) in dag.nodes() {
            node.args.iter().for_each(|&arg| uses[arg].push(Some(id)));
        }
        dag.results().for_each(|id| uses[id].push(None));
        Self(uses)
    }

    fn all_among(&self, id: NodeId, nodes: &[NodeId]) -> bool {
        self.0[id].iter().all(|user| user.is_some_and(|user| nodes.contains(&user)))
    }
}

impl Attention {
    /// The attention that ends in the node `last`, if one does.
    pub(crate) fn ending_at(dag: &Dag, uses: &Uses, last: NodeId) -> Option<Self> {
        let (Op::MatMul, &[weights, values]) = (&dag[last].op, &dag[last].args[..]) else {
            return None;
        };
        let (result, rows) = (&dag[last].ty.shape, &dag[weights].ty.shape);
        let keys = rows.last()?;
        let is_head = |id: NodeId| {
            dag[id].ty.dtype.is_float()
                && dag[id].ty.dtype != DType::F64
                && dag[id]
                    .ty
                    .shape
                    .last()
                    .and_then(|n| n.known())
                    .is_some_and(|n| n <= MAX_HEAD_SIZE)
        };
        if !is_head(values) || rows[..rows.len() - 1] != result[..result.len() - 1] {
            return None;
        }

        let mut inside = vec![last];
        let unsafe_softmax = beneath_zero_for_nan(dag, weights, &mut inside);
        let softmax = unsafe_softmax.unwrap_or_else(|| beneath_casts(dag, weights, &mut inside));
        let scores = softmax_operand(dag, softmax, &mut inside)?;
        let is_private = inside[1..].iter().all(|&id| uses.all_among(id, &inside));
        let fits = dag[scores].ty.shape.last() == Some(keys) && dag[scores].ty.dtype == DType::F32;
        if !is_private || !fits {
            return None;
        }

        let product = first_product(dag, uses, scores, &mut inside)?;
        let interior = inside.split_off(1);
        (is_head(dag[product].args[0])
            && dag[product].ty.shape.ends_with(&rows[rows.len() - 2..])
            && !interior.contains(&values))
        .then_some(Self { product, scores, safe: unsafe_softmax.is_some(), interior })
    }
}

/// The value of which `id` is another shape or another kind of float.
fn beneath_casts(dag: &Dag, mut id: NodeId, inside: &mut Vec<NodeId>) -> NodeId {
    while matches!(dag[id].op, Op::Reshape(_) | Op::Cast(_)) && dag[id].ty.dtype.is_float() {
        inside.push(id);
        id = dag[id].args[0];
    }
    id
}

/// The `x` for which `id` is `select(is_nan x, 0, x)`, apart from reshapes and casts of `x`.
fn beneath_zero_for_nan(dag: &Dag, id: NodeId, inside: &mut Vec<NodeId>) -> Option<NodeId> {
    if let Op::Reshape(_) = dag[id].op {
        inside.push(id);
        return beneath_zero_for_nan(dag, dag[id].args[0], inside);
    }
    let (Op::Select, &[mut test, zero, x]) = (&dag[id].op, &dag[id].args[..]) else { return None };
    let shape = &dag[id].ty.shape;
    if dag[zero].as_scalar()?.to_f64() != 0.0
        || [test, x].iter().any(|&a| dag[a].ty.shape != *shape)
    {
        return None;
    }
    inside.extend([id, test]);
    if let Op::Reshape(_) = dag[test].op {
        test = dag[test].args[0];
        inside.push(test);
    }
    let tested = (dag[test].op == Op::Unary(UnaryOp::IsNan)).then(|| dag[test].args[0])?;
    let x = beneath_casts(dag, x, inside);
    (beneath_casts(dag, tested, inside) == x).then_some(x)
}

/// The `x` for which `id` is `exp(x - max x) / sum exp(x - max x)` along the last axis.
fn softmax_operand(dag: &Dag, id: NodeId, inside: &mut Vec<NodeId>) -> Option<NodeId> {
    let mut operands = |id: NodeId, op: Op| {
        inside.push(id);
        (dag[id].op == op).then(|| dag[id].args.clone())
    };
    let last_axis = [dag[id].ty.shape.len().checked_sub(1)?];
    let along_last = |op| Op::Reduce { op, axes: last_axis[..].into() };
    let ratio = operands(id, Op::Binary(BinaryOp::Div))?;
    let summed = operands(ratio[1], along_last(ReduceOp::Sum))?[0];
    let shifted = operands(ratio[0], Op::Unary(UnaryOp::Exp))?[0];
    let difference = operands(shifted, Op::Binary(BinaryOp::Sub))?;
    let searched = operands(difference[1], along_last(ReduceOp::Max))?[0];
    (summed == ratio[0] && searched == difference[0]).then_some(searched)
}

/// The matmul that `scores` is an elementwise function of, through nodes that nothing else reads.
fn first_product(
    dag: &Dag,
    uses: &Uses,
    scores: NodeId,
    inside: &mut Vec<NodeId>,
) -> Option<NodeId> {
    let elements = dag[scores].ty.shape.elements();
    // Latest first, so that a node's users have all been seen before it.
    let mut pending = BTreeSet::from([scores]);
    for _ in 0..MAX_SCORE_NODES {
        let id = pending.pop_last()?;
        let node = &dag[id];
        if node.ty.shape.elements() != elements || !uses.all_among(id, inside) {
            continue;
        }
        if node.op == Op::MatMul {
            inside.push(id);
            return Some(id);
        }
        if node.op.class() == OpClass::Elementwise || matches!(node.op, Op::Reshape(_)) {
            inside.push(id);
            pending.extend(&node.args);
        }
    }
    None
}
