//! The Fused node that runs an adopted kernel at one match.

use std::sync::Arc;

use indexmap::IndexMap;
use pleach_graph::{Backing, Dag, Dim, Fused, NodeId, Op, Shape, Type};
use rustc_hash::FxHashMap;

use super::Offer;
use crate::pattern::{Binding, Match, Placement, contiguous, in_place};
use crate::subgraph::cone;

/// A Fused node for a match, and its operands: the site's values, each with the shape that it must
/// have been broadcast to.
#[derive(Clone)]
pub(super) struct Call {
    pub(super) op: Op,
    pub(super) operands: IndexMap<NodeId, Shape>,
}

impl Call {
    /// The node that runs `offer` at `found`. Its body is the site's own nodes, not the template's, so
    /// that the kernel is checked against what the graph says.
    pub(super) fn new(dag: &Dag, found: &Match, offer: &Offer) -> Option<Self> {
        let template = &offer.template;
        let size = template.sized(&found.sizes);
        let (mut holes, mut operands) = (Vec::new(), IndexMap::new());
        for (filling, (_, ty)) in found.holes.iter().zip(template.holes()) {
            let strided = offer.strided.then(|| in_place(dag, filling)).flatten();
            let shape = strided.as_ref().map_or(&filling.shape, |(id, ..)| &dag[*id].ty.shape);
            let (source, offset, strides) = strided.unwrap_or_else(|| {
                let dims: Vec<_> = ty.shape.iter().map(|dim| dim.substitute(&size)).collect();
                (filling.node, Dim::ZERO, contiguous(&dims))
            });
            let (operand, earlier) = operands.insert_full(source, shape.clone());
            // One value cannot be an operand in two shapes.
            earlier.is_none_or(|earlier| earlier == *shape).then_some(())?;
            holes.push(Placement { operand, offset, strides });
        }

        let (mut body, mut moved) = (Dag::default(), FxHashMap::default());
        for (&id, shape) in &operands {
            let ty = Type::new(dag[id].ty.dtype, shape.clone());
            moved.insert(id, body.push_numbered_input(ty).ok()?);
        }
        for id in cone(dag, &found.outputs, |id| operands.contains_key(&id)) {
            if !operands.contains_key(&id) {
                let args: Vec<_> = dag[id].args.iter().map(|arg| moved[arg]).collect();
                moved.insert(id, body.push_like(&dag[id], &args).ok()?);
            }
        }
        for output in &found.outputs {
            (body[moved[output]].ty == dag[*output].ty).then_some(())?;
            body.add_numbered_output(moved[output]).ok()?;
        }
        let arguments =
            Binding { sizes: found.sizes.clone(), axis: found.axis, holes }.to_arguments();
        let backing = Backing::Adopted { id: offer.id, name: offer.name.clone(), arguments };
        Some(Self { op: Op::Fused(Arc::new(Fused { backing, body })), operands })
    }
}
