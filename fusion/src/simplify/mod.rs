//! Simplification: local rules, applied as each node is copied into a new graph.
//!
//! The copy shares common subexpressions and leaves dead code behind. No rule changes a special
//! value or regroups arithmetic. Whatever stands for a node is rounded as strictly as it must be.

mod canonical;
mod fold;
mod layout;
mod regroup;
mod siblings;
mod views;

use pleach_graph::{
    Dag, Dim, GraphError, Instance, Node, NodeId, Op, Origin, Rounding, Scalar, Tensor, Type,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// Gives a value that can stand for `node`, which is not in the graph yet, if it knows a simpler one.
type Rule = fn(&mut Rewriter, &Node) -> Rewrite;
type Rewrite = Result<Option<NodeId>, GraphError>;

/// Rules call on rules for the nodes that they add. Past this depth those are added as they are,
/// which keeps the work for each node bounded.
const MAX_RULE_DEPTH: usize = 12;

/// Brings different spellings of one computation together, and leaves weights and views alone.
pub(crate) fn canonicalise(dag: &Dag) -> Result<Dag, GraphError> {
    apply(
        dag,
        &[
            canonical::drop_gradient_rules,
            canonical::cut_to_reshape,
            canonical::drop_empty_values,
            canonical::drop_explicit_broadcasts,
            canonical::multiply_out_powers,
            canonical::scatter_unsigned_extremes,
            canonical::widen_scatter_totals,
            fold::fold_scalars,
            views::drop_identities,
        ],
        |_| false,
    )
}

/// Does at compile time what can be done, and moves views out of the way of fusion. The
/// nodes that are `frozen` stay as they are.
pub(crate) fn simplify(dag: &Dag, frozen: impl Fn(NodeId) -> bool) -> Result<Dag, GraphError> {
    let has_frozen = dag.nodes().any(|(id, _)| frozen(id));
    let simplified = apply(
        dag,
        &[
            views::drop_identities,
            views::merge_neighbours,
            views::slice_for_constant_index,
            fold::fold_constants,
            fold::fold_quantisation,
            layout::sink_reshapes,
            layout::sink_permutes,
            regroup::bare_permutes,
            // Sinking may bare a broadcast. A region must stay canonical to match as a pattern.
            canonical::drop_explicit_broadcasts,
        ],
        frozen,
    )?;
    if has_frozen { Ok(simplified) } else { siblings::join_projections(simplified) }
}

fn apply(
    dag: &Dag,
    rules: &'static [Rule],
    frozen: impl Fn(NodeId) -> bool,
) -> Result<Dag, GraphError> {
    let mut rewriter = Rewriter {
        dag: Dag::default(),
        rules,
        added: FxHashMap::default(),
        shared_weights: Vec::new(),
        is_factor: false,
        origin: Origin::Unknown,
        rounding: Rounding::Free,
        part_of: None,
        depth: 0,
    };
    let (live, users, roundings) = (dag.live(), dag.users(), dag.roundings());
    let (factors, mut moved) = (fold::factor_views(dag), dag.table(None));
    for (id, node) in
        dag.nodes().filter(|(id, node)| live[*id] || matches!(node.op, Op::Input { .. }))
    {
        let args: SmallVec<[_; 4]> = node.args.iter().filter_map(|&arg| moved[arg]).collect();
        rewriter.origin.clone_from(&node.origin);
        (rewriter.rounding, rewriter.part_of) = (roundings[id], node.part_of);
        rewriter.is_factor = factors[id];
        rewriter.rules = if frozen(id) { &[] } else { rules };
        let new = rewriter.add(node.op.clone(), &args)?;
        if users[id].len() > 1 && fold::is_weight(&rewriter.dag[new]) {
            rewriter.shared_weights.push(new);
        }
        moved[id] = Some(new);
    }
    rewriter.dag.copy_results(dag, |id| moved[id].expect("results are live"))?;
    // Shared subexpressions and merged views may show more, such as a value that meets its maximum.
    let (rewritten, roundings) = (&rewriter.dag, rewriter.dag.roundings());
    rewritten.rebuild(|new, id, args| {
        new.push_like(&rewritten[id], args).inspect(|&copy| new.tighten(copy, roundings[id]))
    })
}

/// The graph being written.
struct Rewriter {
    dag: Dag,
    rules: &'static [Rule],
    added: FxHashMap<Node, NodeId>,
    /// Large constants with several users: a folded copy would not replace them.
    shared_weights: Vec<NodeId>,
    /// Whether the node being copied is a view that only products read.
    is_factor: bool,
    origin: Origin,
    rounding: Rounding,
    part_of: Option<Instance>,
    depth: usize,
}

impl Rewriter {
    /// The simplest value that the rules know for `op` of `args`.
    fn add(&mut self, op: Op, args: &[NodeId]) -> Result<NodeId, GraphError> {
        let node = Node { part_of: self.part_of, ..self.dag.node(op, args, self.origin.clone())? };
        let id = match self.added.get(&node) {
            Some(&id) => id,
            None => self.add_new(node)?,
        };
        self.dag.tighten(id, self.rounding);
        Ok(id)
    }

    fn add_new(&mut self, node: Node) -> Result<NodeId, GraphError> {
        let rules = if self.depth < MAX_RULE_DEPTH { self.rules } else { &[] };
        self.depth += 1;
        let simpler = rules.iter().find_map(|rule| rule(self, &node).transpose());
        self.depth -= 1;
        let id = simpler.unwrap_or_else(|| self.dag.push_like(&node, &node.args))?;
        self.added.insert(node, id);
        Ok(id)
    }

    /// Like [`add`](Self::add), as the outcome of a rule.
    fn replace(&mut self, op: Op, args: &[NodeId]) -> Rewrite {
        self.add(op, args).map(Some)
    }

    /// A value of type `ty` whose elements are all `value`.
    fn filled(&mut self, ty: &Type, value: Scalar) -> Result<NodeId, GraphError> {
        let scalar = self.add(Op::Constant(Tensor::from_scalars(ty.dtype, &[], |_| value)), &[])?;
        self.add(Op::Broadcast(ty.shape.clone()), &[scalar])
    }

    fn elements(&self, id: NodeId) -> Dim {
        self.dag[id].ty.shape.elements()
    }
}
