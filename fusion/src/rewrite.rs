//! The rewrite into Branch nodes, whose arms are the ways to compute each region.

use std::sync::Arc;

use pleach_graph::{Arm, Branch, Condition, Dag, Gate, GraphError, Op, OpClass, Origin};

use crate::offer::arms::{self, MAX_ADOPTED_ARMS};
use crate::offer::merge::{Merged, around_matches};
use crate::offer::{Catalog, simplify_and_match};
use crate::search::{Partition, Policy, Reason, Refusal, partition};
use crate::subgraph::{Replacement, Subgraph, contract, primitives};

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
    rewrite_with(dag, fusion, &Catalog::from_iter([]))
}

/// Like [`rewrite`], with arms for the adopted kernels in `catalog` wherever their patterns match.
pub fn rewrite_with(dag: &Dag, fusion: Fusion, catalog: &Catalog) -> Result<Rewritten, GraphError> {
    let catalog = if fusion == Fusion::Off { &Catalog::from_iter([]) } else { catalog };
    if dag.has_control_flow() {
        let problem = "a conditional, a loop or a size from data cannot be part of a kernel";
        return Err(GraphError::op("fusion", &Origin::Unknown, problem));
    }
    // A part of a graph may have names that its own inputs do not give.
    let verifies = cfg!(debug_assertions) && dag.verify().is_ok();
    let (dag, matches) = simplify_and_match(&primitives(dag)?, catalog)?;
    let generates = fusion != Fusion::Adopted;
    if !generates && matches.is_empty() {
        return Ok(Rewritten { dag, refusals: Vec::new() });
    }
    let Partition { regions, mut refusals } = partition(&dag, Policy::BOLD)?;
    refusals.retain(|_| generates);
    let (regions, merged): (Vec<_>, Vec<_>) =
        around_matches(&dag, regions, &matches)?.into_iter().unzip();
    let mut merged = merged.into_iter();
    let dag = contract(&dag, regions, |Subgraph { body, .. }| {
        let merged = merged.next().expect("one for each region");
        let mut arms = vec![Arm { gate: Gate::default(), body: body.clone() }];
        if generates {
            add_generated_arms(&mut arms, body, merged)?;
        }
        if merged != Merged::Untouched {
            let mut bodies = arms::bodies(body, catalog);
            if bodies.len() > MAX_ADOPTED_ARMS {
                bodies.truncate(MAX_ADOPTED_ARMS);
                refusals.push(arm_cap(body));
            }
            for (device, mut body) in bodies {
                if generates {
                    body = fuse_the_rest(&body)?;
                }
                let gate =
                    device.map(Condition::Device).into_iter().fold(Gate::default(), Gate::and);
                arms.push(Arm { gate, body });
            }
        }
        Ok(match arms.len() {
            1 => Replacement::Primitives,
            _ => Replacement::Node(Op::Branch(Arc::new(Branch { arms }))),
        })
    })?;
    if verifies {
        dag.verify()?;
    }
    Ok(Rewritten { dag, refusals })
}

fn add_generated_arms(arms: &mut Vec<Arm>, body: &Dag, merged: Merged) -> Result<(), GraphError> {
    if is_one_primitive(body) {
        return Ok(());
    }
    let boldest = match merged {
        Merged::Several => partition(body, Policy::BOLD)?.regions,
        _ => vec![Subgraph::extract(body, &body.results().collect::<Vec<_>>(), |_| false)?],
    };
    let mut covers = vec![boldest];
    for policy in [Policy::PLAIN, Policy::NARROW] {
        covers.extend(Some(partition(body, policy)?.regions).filter(|regions| regions.len() > 1));
    }
    for regions in covers {
        let body = contract(body, regions, fuse)?;
        if !body.has_only_primitives() && arms.iter().all(|arm| arm.body != body) {
            arms.push(Arm { gate: Gate::default(), body });
        }
    }
    Ok(())
}

/// `body` with generated kernels for the primitives that its Fused nodes leave over.
pub(crate) fn fuse_the_rest(body: &Dag) -> Result<Dag, GraphError> {
    contract(body, partition(body, Policy::BOLD)?.regions, fuse)
}

fn arm_cap(body: &Dag) -> Refusal {
    let last = &body[body.results().next().expect("a region has an output")];
    let (consumer, origin) = (last.op.name(), last.origin.clone());
    Refusal { producer: "every adopted kernel", consumer, origin, reason: Reason::ArmCap }
}

fn fuse(region: &Subgraph) -> Result<Replacement, GraphError> {
    Ok(if is_one_primitive(&region.body) {
        Replacement::Primitives
    } else {
        Replacement::generated(region)
    })
}

/// Whether the search would leave the primitives `body` in one piece.
pub fn is_one_kernel(body: &Dag) -> bool {
    partition(body, Policy::BOLD).is_ok_and(|cut| cut.regions.len() <= 1)
}

/// Whether fusing would save nothing. A reshape is free: it is the same memory.
fn is_one_primitive(body: &Dag) -> bool {
    let is_free = |op: &Op| op.class() == OpClass::Source || matches!(op, Op::Reshape(_));
    body.nodes().filter(|(_, node)| !is_free(&node.op)).count() <= 1
}
