//! What a graph and its kernels require of named dimensions.

use pleach_graph::{Dag, Dim, GraphError, NodeId, Op, OpClass, Sizes, Type, Update};
use pleach_kernel::MAX_INDEX;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::RunError;

/// What a graph requires, without the repeats: a decoder meets new sizes at every step, and its
/// layers all require the same of them.
#[derive(Default)]
pub struct SizeRules(Dag);

impl SizeRules {
    /// Each op of `source` once for each list of operand types, applied to new inputs.
    pub fn of(source: &Dag) -> Result<Self, GraphError> {
        let (mut rules, mut seen) = (Dag::default(), FxHashSet::default());
        if source.dimension_names().is_empty() {
            return Ok(Self(rules));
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
                let input = Op::Input {
                    name: format!("operand {}", rules.len()).into(),
                    ty: node.ty.clone(),
                };
                inputs.insert(&node.ty, rules.push(input, &[], node.origin.clone())?);
            }
        }
        Ok(Self(rules))
    }

    /// Refuses the sizes that the graph refuses, with the same error.
    pub fn verify(&self, sizes: &Sizes) -> Result<(), GraphError> {
        self.0.verify_sizes(sizes)
    }
}

/// Refuses a value that kernels, which index with 32 bits, cannot reach the end of.
pub fn check_indexable(ty: &Type, sizes: &Sizes) -> Result<(), RunError> {
    let fits = |dim: &Dim| dim.evaluate(sizes).is_some_and(|size| size <= MAX_INDEX);
    if ty.shape.iter().all(fits) && fits(&ty.shape.elements()) {
        return Ok(());
    }
    let shape = ty.shape.evaluate(sizes).map_or_else(|| ty.shape.clone(), |shape| shape[..].into());
    Err(RunError::TooLarge(Type::new(ty.dtype, shape).to_string()))
}
