//! What a graph requires of its named dimensions, without the repeats.
//!
//! A decoder meets new sizes at every step, and its layers all require the same of them.

use pleach_graph::{Dag, GraphError, NodeId, Op, OpClass, Type, Update};
use rustc_hash::{FxHashMap, FxHashSet};

/// A graph with each op of `source` once for each list of operand types, applied to new inputs. It
/// allows the same sizes, and refuses the others with the same error.
pub(super) fn size_rules(source: &Dag) -> Result<Dag, GraphError> {
    let (mut rules, mut seen) = (Dag::default(), FxHashSet::default());
    if source.dimension_names().is_empty() {
        return Ok(rules);
    }
    let mut inputs = FxHashMap::<&Type, NodeId>::default();
    // State keeps its name, for the error that says that it is full.
    for state in source.updates().iter().map(|update| &source[update.state]) {
        if !inputs.contains_key(&state.ty) {
            let id = rules.push_like(state, &[])?;
            rules.add_update(Update { state: id, next: id }, &state.origin)?;
            inputs.insert(&state.ty, id);
        }
    }
    for (_, node) in source.nodes() {
        let types: Vec<&Type> = node.args.iter().map(|&arg| &source[arg].ty).collect();
        let is_plain = !matches!(node.op, Op::Input { .. } | Op::Constant(_))
            && node.op.class() != OpClass::Region;
        if is_plain && seen.insert((&node.op, types.clone())) {
            rules.push_like(node, &types.iter().map(|ty| inputs[ty]).collect::<Vec<_>>())?;
        }
        if !inputs.contains_key(&node.ty) {
            let input =
                Op::Input { name: format!("operand {}", rules.len()).into(), ty: node.ty.clone() };
            inputs.insert(&node.ty, rules.push(input, &[], node.origin.clone())?);
        }
    }
    Ok(rules)
}
