//! Checks on a whole graph, beyond the type rules that each node passed when it was added.

use crate::{Dag, Dim, GraphError, Op, OpClass, Sizes, infer};

impl Dag {
    /// Checks that the graph can be run: it has results, its inputs give every named dimension a
    /// value, and its regions nest only as a Fused node within an arm.
    pub fn verify(&self) -> Result<(), GraphError> {
        if self.results().next().is_none() {
            return Err(GraphError::NoOutputs);
        }
        let axes = || self.inputs().values().flat_map(|&id| self[id].ty.shape.iter());
        for name in self.dimension_names() {
            if !axes().filter_map(Dim::as_name).any(|bound| *bound == *name) {
                return Err(GraphError::UnboundDimension(name.to_string()));
            }
        }
        self.verify_regions(true)
    }

    /// Checks everything that depends on the values of named dimensions.
    pub fn verify_sizes(&self, sizes: &Sizes) -> Result<(), GraphError> {
        self.nodes().try_for_each(|(_, node)| {
            let args: Vec<_> = node.args.iter().map(|&arg| &self[arg].ty).collect();
            infer::check_sizes(&node.op, &args, &node.ty, sizes).map_err(|problem| {
                let values: Vec<_> =
                    sizes.iter().map(|(name, n)| format!("{name} = {n}")).collect();
                let problem = format!("{problem}, with {}", values.join(", "));
                GraphError::op(node.op.name(), &node.origin, problem)
            })
        })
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

    /// Whether it holds no Branch or Fused node.
    pub fn has_only_primitives(&self) -> bool {
        self.nodes().all(|(_, node)| node.op.class() != OpClass::Region)
    }
}
