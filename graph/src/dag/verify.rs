//! Checks on a whole graph, beyond the type rules that each node passed when it was added.

use std::sync::Arc;

use indexmap::IndexSet;

use super::infer;
use crate::{Dag, Dim, GraphError, Node, Op, OpClass, Sizes};

impl Dag {
    /// Checks that the graph can be run: it has results, every named dimension is given a
    /// value, and its regions nest only as a Fused node within an arm.
    pub fn verify(&self) -> Result<(), GraphError> {
        if self.results().next().is_none() {
            return Err(GraphError::NoOutputs);
        }
        let axes = self.input_types().flat_map(|ty| &*ty.shape);
        self.verify_names(&mut axes.filter_map(Dim::as_shared_name).cloned().collect())?;
        self.with_nested().into_iter().try_for_each(|dag| dag.verify_regions(true))
    }

    /// Checks that each name has a value where it is used, and is given one just once. Those that
    /// are `bound` have one from the start.
    fn verify_names(&self, bound: &mut IndexSet<Arc<str>>) -> Result<(), GraphError> {
        let outer = bound.len();
        for (_, Node { op, origin, .. }) in self.nodes() {
            let fault = |problem: String| Err(GraphError::op(op.name(), origin, problem));
            if let Some(name) = op.used_names().iter().find(|name| !bound.contains(*name)) {
                return Err(GraphError::UnboundDimension(name.to_string()));
            }
            // A conditional repeats a name for the axes that have one size.
            let taken = if let Op::If(_) = op { bound.len() } else { usize::MAX };
            for name in op.given_names() {
                if matches!(bound.insert_full(name.clone()), (place, false) if place < taken) {
                    return fault(format!("the dimension {name:?} has a value already"));
                }
            }
            for body in op.nested().iter().chain(op.body()) {
                if !body.updates().is_empty() {
                    return fault("a body has no state".into());
                }
                body.verify_names(bound)?;
            }
        }
        bound.truncate(outer);
        Ok(())
    }

    /// Checks everything that depends on the values of named dimensions.
    pub fn verify_sizes(&self, sizes: &Sizes) -> Result<(), GraphError> {
        self.nodes().try_for_each(|(_, node)| {
            let args: Vec<_> = node.args.iter().map(|&arg| &self[arg].ty).collect();
            infer::check_sizes(&node.op, &args, &node.ty, sizes).map_err(|problem| {
                let problem = self.in_users_words(node, sizes, problem);
                let op = if let Op::Iota(_) = node.op { "a size" } else { node.op.name() };
                GraphError::op(op, &node.origin, format!("{problem}, with {sizes}"))
            })
        })
    }

    /// `problem`, which `node` has, with its cause if that is a length beyond its limit.
    fn in_users_words(&self, node: &Node, sizes: &Sizes, problem: String) -> String {
        let whole = node.args.first().map(|&id| &self[id].ty);
        let room = |axis: &usize| self[node.args[0]].ty.shape[*axis].clone();
        let (length, limit) = match &node.op {
            Op::Slice { axis, start, length, step: 1 } => (start + length, room(axis)),
            Op::UpdateSlice { axis } => (self[node.args[1]].ty.shape[*axis].clone(), room(axis)),
            // An importer states what it assumes as the length of a value that is never used.
            Op::Iota(slack) => slack.sides(),
            _ => return problem,
        };
        let values = length.evaluate(sizes).zip(limit.evaluate(sizes));
        let Some((needed, most)) = values.filter(|(needed, most)| needed > most) else {
            return problem;
        };
        let cache =
            self.updates().iter().map(|it| &self[it.state]).find(|it| Some(&it.ty) == whole);
        match (cache.map(|state| &state.op), whole, length.known()) {
            (Some(Op::Input { name, .. }), _, None) => {
                format!(
                    "the cache {name:?} is full: its capacity is {most}, and {needed} is needed"
                )
            }
            (_, Some(_), None) => format!("the sequence is too long: {problem}"),
            (_, Some(_), Some(_)) => format!("the sequence is too short: {problem}"),
            (_, None, None) => {
                format!("the sequence is too long: {length} must be at most {limit}")
            }
            (_, None, Some(_)) => {
                format!("the sequence is too short: {limit} must be at least {needed}")
            }
        }
    }

    fn verify_regions(&self, outermost: bool) -> Result<(), GraphError> {
        for (_, node) in self.nodes() {
            let fault = |problem| Err(GraphError::op(node.op.name(), &node.origin, problem));
            match &node.op {
                Op::Branch(_) if !outermost => return fault("Branches do not nest"),
                Op::Branch(branch) if !branch.arms[0].body.has_only_primitives() => {
                    return fault("arm 0 must hold primitives only");
                }
                Op::Branch(branch) => {
                    branch.arms.iter().try_for_each(|arm| arm.body.verify_regions(false))?;
                }
                Op::Fused(fused) if !fused.body.has_only_primitives() => {
                    return fault("its body must hold primitives only");
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether it holds an op of the user's own.
    pub fn has_opaque_ops(&self) -> bool {
        let is_opaque = |op: &Op| op.class() == OpClass::Opaque;
        self.with_nested().iter().any(|dag| dag.nodes().any(|(_, node)| is_opaque(&node.op)))
    }

    /// Whether it holds no Branch or Fused node, and no control flow.
    pub fn has_only_primitives(&self) -> bool {
        self.nodes().all(|(_, node)| !matches!(node.op.class(), OpClass::Region | OpClass::Control))
    }
}
