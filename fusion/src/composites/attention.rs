//! Attention that one kernel can compute: `softmax(f(query @ key)) @ value`, for any elementwise `f`.
//!
//! A *safe* softmax, which is how PyTorch exports its attention, has 0 in place of each NaN.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use pleach_graph::{DType, Dag, Dim, NodeId, Op, OpClass, Table, UnaryOp, Value, shape};

use super::template;
use crate::pattern::{Subject, Template};
use crate::subgraph::cone;

/// A kernel keeps a query and a row of results close at hand, which wider heads would outgrow.
const MAX_HEAD_SIZE: i64 = 256;

/// How many nodes `f` may have. Masks, scales and biases take a handful.
const MAX_SCORE_NODES: usize = 32;

type Function = for<'g> fn(Value<'g>) -> Value<'g>;

/// The matcher sees through the order and grouping of sums and products, so these stand for many.
const SOFTMAXES: [Function; 2] =
    [|x| x.softmax(1), |x| (x - (x.max(1) + powers(x).sum(1).log())).exp()];

/// The ways to make a softmax safe.
const GUARDS: [Function; 3] =
    [|w| w.is_nan().select(0, w), |w| w.not_equal(w).select(0, w), |w| w.equal(w).select(w, 0)];

/// Functions of the scores and the values that end in the second product.
static WEIGHTED: LazyLock<Vec<Template>> = LazyLock::new(|| {
    let guards = [(|weights| weights) as Function].into_iter().chain(GUARDS);
    let all = guards.flat_map(|guard| SOFTMAXES.map(|softmax| (guard, softmax)));
    all.map(|(guard, softmax)| spelling(|x, values| guard(softmax(x)).matmul(values))).collect()
});

/// The one that divides after that product.
static DIVIDED_LAST: LazyLock<Template> =
    LazyLock::new(|| spelling(|x, values| powers(x).matmul(values) / powers(x).sum(1)));

fn powers(scores: Value) -> Value {
    (scores - scores.max(1)).exp()
}

fn spelling(attend: impl for<'g> FnOnce(Value<'g>, Value<'g>) -> Value<'g>) -> Template {
    template(|graph| {
        let scores = graph.input("scores", DType::F32, shape!["queries", "keys"]);
        attend(scores, graph.input("values", DType::F32, shape!["keys", "features"]))
    })
}

/// The parts of an attention.
pub(crate) struct Attention {
    /// The first product.
    pub(crate) product: NodeId,
    /// What the softmax is taken of.
    pub(crate) scores: NodeId,
    /// The second product, or the division after it.
    pub(crate) result: NodeId,
    /// Whether the softmax is a safe one.
    pub(crate) safe: bool,
    /// The nodes from the first product up to the result, which nothing else reads.
    pub(crate) interior: Vec<NodeId>,
}

/// Finds the attentions in one graph.
pub(crate) struct Attentions<'g> {
    subject: Subject<'g>,
    is_result: Table<bool>,
}

impl<'g> Attentions<'g> {
    pub(crate) fn new(dag: &'g Dag) -> Self {
        Self { subject: Subject::seeing_through(dag, keeps_rows), is_result: dag.result_table() }
    }

    /// The attention whose second product is `second`, if there is one.
    pub(crate) fn around(&self, second: NodeId) -> Option<Attention> {
        let dag = self.subject.dag;
        let (Op::MatMul, &[weights, values]) = (&dag[second].op, &dag[second].args[..]) else {
            return None;
        };
        let shape = &dag[weights].ty.shape;
        if !is_head(dag, values) || rows(dag, weights) != rows(dag, second) {
            return None;
        }
        let at = |root, spelling: &Template| Some((root, spelling.holes_at(&self.subject, root)?));
        let (result, holes) = (WEIGHTED.iter().find_map(|spelling| at(second, spelling)))
            .or_else(|| at(self.only_reader(second)?, &DIVIDED_LAST))?;
        let scores = holes[0];
        let mut inside = cone(dag, &[result], |id| holes.contains(&id));
        inside.retain(|id| !holes.contains(id) && !self.subject.is_scalar[*id]);
        let is_sound = self.is_softmax_of_rows(scores, &inside, dag[weights].ty.dtype)
            && inside.iter().all(|&id| id == result || self.is_private(id, &inside));
        if !is_sound || dag[scores].ty.dtype != DType::F32 {
            return None;
        }
        let safe = inside.iter().any(|&id| dag[id].op == Op::Select);
        let product = self.first_product(scores, &mut inside)?;
        inside.retain(|&id| id != result);
        (is_head(dag, dag[product].args[0])
            && dag[product].ty.shape.ends_with(&shape[shape.len() - 2..])
            && !inside.contains(&values))
        .then_some(Attention { product, scores, result, safe, interior: inside })
    }

    /// Whether the `nodes` that a spelling matched work along each row of `scores`, and round or
    /// scale nothing that the kernel would not. It may round the weights to their `dtype`.
    fn is_softmax_of_rows(&self, scores: NodeId, nodes: &[NodeId], dtype: DType) -> bool {
        let dag = self.subject.dag;
        let count = |id| rows(dag, id).iter().product::<Dim>();
        let width = |id: NodeId| dag[id].ty.shape.last();
        let has_one_key = width(scores) == Some(&Dim::ONE);
        let last_power = nodes.iter().rfind(|&&id| dag[id].op == Op::Unary(UnaryOp::Exp));
        let is_idle = |&arg: &NodeId| {
            let number = dag[arg].as_scalar().map(|number| number.to_f64());
            !self.subject.is_scalar[arg] || matches!(number, Some(0.0 | 1.0))
        };
        nodes.iter().all(|id| {
            let node = &dag[*id];
            let fits = match &node.op {
                Op::Reduce { axes, .. } => axes[..] == [node.ty.shape.len() - 1],
                Op::Cast(to) => {
                    [DType::F32, dtype].contains(to)
                        && Some(id) > last_power
                        && (width(*id) != Some(&Dim::ONE) || has_one_key)
                }
                _ => true,
            };
            fits && count(*id) == count(scores) && node.args.iter().all(is_idle)
        })
    }

    /// The matmul that `scores` is an elementwise function of, through nodes that nothing else reads.
    fn first_product(&self, scores: NodeId, inside: &mut Vec<NodeId>) -> Option<NodeId> {
        let dag = self.subject.dag;
        let elements = dag[scores].ty.shape.elements();
        // Latest first, so that a node's users have all been seen before it.
        let mut pending = BTreeSet::from([scores]);
        for _ in 0..MAX_SCORE_NODES {
            let id = pending.pop_last()?;
            let node = &dag[id];
            if node.ty.shape.elements() != elements || !self.is_private(id, inside) {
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

    /// The one node that reads `id`, through any reshapes and casts.
    fn only_reader(&self, mut id: NodeId) -> Option<NodeId> {
        loop {
            [id] = self.subject.users[id][..].try_into().ok()?;
            if !keeps_rows(self.subject.dag, id) {
                return Some(id);
            }
        }
    }

    fn is_private(&self, id: NodeId, among: &[NodeId]) -> bool {
        !self.is_result[id] && self.subject.users[id].iter().all(|user| among.contains(user))
    }
}

/// Whether `id` is its operand's rows in another shape, or as another kind of float.
fn keeps_rows(dag: &Dag, id: NodeId) -> bool {
    let (ty, operand) = (&dag[id].ty, || &dag[dag[id].args[0]].ty);
    match dag[id].op {
        Op::Reshape(_) => ty.shape.last() == operand().shape.last(),
        Op::Cast(_) => ty.dtype.is_float() && operand().dtype.is_float(),
        _ => false,
    }
}

/// The sizes of all but the last axis.
fn rows(dag: &Dag, id: NodeId) -> &[Dim] {
    dag[id].ty.shape.split_last().map_or(&[], |(_, rows)| rows)
}

fn is_head(dag: &Dag, id: NodeId) -> bool {
    let (dtype, size) = (dag[id].ty.dtype, dag[id].ty.shape.last().and_then(Dim::known));
    dtype.is_float() && dtype != DType::F64 && size.is_some_and(|size| size <= MAX_HEAD_SIZE)
}
