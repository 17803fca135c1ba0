//! Further arms for a search: each stores one more of a region's costly values.

use pleach_graph::{Arm, Dag, Gate, GraphError, NodeId, Op, OpClass};
use pleach_kernel::unary_cost;

use crate::rewrite::fuse_the_rest;
use crate::search::{Policy, partition};
use crate::subgraph::{Replacement, Subgraph, beneath_reshapes, contract, inline};

/// Each cut costs the tuning of two more kernels.
const MAX_CUTS: usize = 6;

/// Ways to compute the primitives `body`. Products are cut after first, then reductions, then math.
pub(crate) fn cuts(body: &Dag) -> Vec<Arm> {
    let results = Vec::from_iter(body.results().map(|id| beneath_reshapes(body, id)));
    let rank = |id: NodeId| match (&body[id].op, body[id].op.class()) {
        (_, OpClass::Contraction) => Some(0),
        (_, OpClass::Reduce) => Some(1),
        (&Op::Unary(op), _) if unary_cost(op) > 1 => Some(2),
        _ => None,
    };
    let inner = body.nodes().map(|(id, _)| id).filter(|id| !results.contains(id));
    let mut places = Vec::from_iter(inner.filter_map(|id| Some((rank(id)?, id))));
    places.sort_unstable();
    let bodies = places.into_iter().filter_map(|(_, id)| cut_after(body, id).ok());
    bodies.map(|body| Arm { gate: Gate::default(), body }).take(MAX_CUTS).collect()
}

fn cut_after(body: &Dag, place: NodeId) -> Result<Dag, GraphError> {
    let head = Subgraph::extract(body, &[place], |_| false)?;
    // Even a lone primitive is wrapped, so that it does not join the rest again.
    let kernels = contract(&head.body, partition(&head.body, Policy::BOLD)?.regions, |region| {
        Ok(Replacement::generated(region))
    })?;
    let mut moved = body.table(None);
    let cut = body.rebuild(|new, id, args| {
        if id == place {
            let operands = Vec::from_iter(head.inputs.iter().filter_map(|&input| moved[input]));
            return Ok(inline(new, &kernels, &operands)?[0]);
        }
        Ok(*moved[id].insert(new.push_like(&body[id], args)?))
    })?;
    fuse_the_rest(&cut.pruned()?)
}
