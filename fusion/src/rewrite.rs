//! The rewrite into Branch nodes, whose arms are the ways to compute each region.

use std::sync::Arc;

use pleach_graph::{Arm, Backing, Branch, Dag, Fused, Gate, GraphError, Op, OpClass};

use crate::region::{Region, Replacement, contract};
use crate::search::{Policy, Refusal, partition};
use crate::simplify::{canonicalise, simplify};

/// Which kernels are offered beside a region's primitives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fusion {
    /// Generated and adopted ones.
    #[default]
    On,
    /// Adopted ones only.
    Adopted,
    /// None: the primitives run, and each region that would have been fused counts as a miss.
    Off,
}

/// A graph with its alternatives spelled out.
#[derive(Clone, Debug)]
pub struct Rewritten {
    /// The graph. Outside its Branches are the primitives for which there is no alternative.
    pub dag: Dag,
    /// The fusions that were refused.
    pub refusals: Vec<Refusal>,
}

/// Simplifies `dag`, and wraps each region that can be computed in several ways in a Branch.
pub fn rewrite(dag: &Dag, fusion: Fusion) -> Result<Rewritten, GraphError> {
    let dag = simplify(&canonicalise(dag)?)?;
    if fusion == Fusion::Adopted {
        return Ok(Rewritten { dag, refusals: Vec::new() });
    }
    let partition = partition(&dag, Policy::BOLD)?;
    let dag = contract(&dag, partition.regions, branch)?;
    if cfg!(debug_assertions) {
        dag.verify()?;
    }
    Ok(Rewritten { dag, refusals: partition.refusals })
}

fn branch(region: &Region) -> Result<Replacement, GraphError> {
    if is_one_primitive(&region.body) {
        return Ok(Replacement::Primitives);
    }
    let mut bodies = vec![region.body.clone()];
    let whole =
        Region::extract(&region.body, &region.body.results().collect::<Vec<_>>(), |_| false)?;
    bodies.push(contract(&region.body, vec![whole], fuse)?);
    for policy in [Policy::PLAIN, Policy::NARROW] {
        let regions = partition(&region.body, policy)?.regions;
        if regions.len() > 1 {
            let body = contract(&region.body, regions, fuse)?;
            if !body.has_only_primitives() && !bodies.contains(&body) {
                bodies.push(body);
            }
        }
    }
    let arms = bodies.into_iter().map(|body| Arm { gate: Gate::default(), body }).collect();
    Ok(Replacement::Node(Op::Branch(Arc::new(Branch { arms }))))
}

fn fuse(region: &Region) -> Result<Replacement, GraphError> {
    Ok(if is_one_primitive(&region.body) {
        Replacement::Primitives
    } else {
        let fused = Fused { backing: Backing::Generated, body: region.body.clone() };
        Replacement::Node(Op::Fused(Arc::new(fused)))
    })
}

/// Whether fusing would save nothing. A reshape is free: it is the same memory.
fn is_one_primitive(body: &Dag) -> bool {
    let is_free = |op: &Op| op.class() == OpClass::Source || matches!(op, Op::Reshape(_));
    body.nodes().filter(|(_, node)| !is_free(&node.op)).count() <= 1
}
