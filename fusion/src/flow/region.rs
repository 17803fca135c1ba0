//! Regions: the places in a rewritten graph where there is something to decide.

use std::sync::{Arc, OnceLock};

use pleach_graph::{
    Arm, Backing, Branch, Dag, DeviceKind, Gate, GraphError, NodeId, Op, OpClass, Origin,
};

use super::{Described, Flow, Signature, Signatures, Wire, Wired};
use crate::subgraph::Subgraph;
use crate::{Refusal, Rewritten};

/// One kernel of an arm, and what it reads there.
pub type KernelCall = Wired<Arc<Signature>>;

/// A rewritten graph, and its regions.
pub struct Regions {
    /// The graph.
    pub dag: Dag,
    /// The fusions that were refused.
    pub refusals: Vec<Refusal>,
    /// The regions, in the order in which they run.
    pub flow: Flow<Region>,
}

/// A Branch, or a primitive outside any, which counts as a Branch with one arm.
pub struct Region {
    /// That of all its primitives together.
    pub signature: Arc<Signature>,
    /// Where its first output was written.
    pub origin: Origin,
    /// The kind of device that one of its nodes must run on.
    pub device_constraint: Option<DeviceKind>,
    branch: Arc<Branch>,
    /// By arm, and made on demand: most arms lose on their floor, or are never looked at.
    calls: Vec<OnceLock<Result<Flow<Arc<Signature>>, GraphError>>>,
    signatures: Arc<Signatures>,
}

impl Regions {
    /// The regions of `rewritten`, whose signatures are looked for in `signatures` and added there.
    pub fn new(rewritten: Rewritten, signatures: &Arc<Signatures>) -> Result<Self, GraphError> {
        let Rewritten { dag, refusals } = rewritten;
        let flow = Flow::of(&dag, |id, wire| Region::describe(&dag, id, wire, signatures))?;
        signatures.forget_unused();
        Ok(Self { dag, refusals, flow })
    }

    /// The regions, without their wires.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Region> {
        self.flow.nodes.iter().map(|node| &node.work)
    }
}

impl Region {
    fn describe(
        dag: &Dag,
        id: NodeId,
        wire: &dyn Fn(NodeId) -> Wire,
        signatures: &Arc<Signatures>,
    ) -> Result<Described<Self>, GraphError> {
        let (branch, operands) = match &dag[id].op {
            Op::Branch(branch) => (Arc::clone(branch), dag[id].args.to_vec()),
            _ => {
                let Subgraph { body, inputs, .. } = Subgraph::of_node(dag, id)?;
                (Arc::new(Branch { arms: vec![Arm { gate: Gate::default(), body }] }), inputs)
            }
        };
        let wires: Vec<Wire> = operands.into_iter().map(wire).collect();
        let constant = wires.iter().map(|wire| matches!(wire, Wire::Constant(_))).collect();
        let primitives = &branch.arms[0].body;
        let (signature, _) = signatures.intern(primitives, constant, Backing::Generated)?;
        let outputs = signature.output_types().len();
        let computed = primitives.nodes().filter(|(_, node)| node.op.class() != OpClass::Source);
        let device_constraint = computed.filter_map(|(_, node)| node.origin.pin()).next();
        let calls = branch.arms.iter().map(|_| OnceLock::new()).collect();
        let (origin, signatures) = (dag[id].origin.clone(), Arc::clone(signatures));
        let region = Self { signature, origin, device_constraint, branch, calls, signatures };
        Ok((region, wires, outputs))
    }

    /// The ways to compute it. Arm 0 is its primitives.
    pub fn arms(&self) -> &[Arm] {
        &self.branch.arms
    }

    /// Whether some arm has an adopted kernel.
    pub fn offers_adopted(&self) -> bool {
        self.arms().iter().flat_map(adopted_in).next().is_some()
    }

    /// The kernel calls of `arm`. Their inputs are the region's.
    pub fn calls(&self, arm: usize) -> Result<&Flow<Arc<Signature>>, GraphError> {
        let body = &self.arms()[arm].body;
        let describe = |id: NodeId, wire: &dyn Fn(NodeId) -> Wire| {
            let primitive;
            let (body, operands, backing) = match &body[id].op {
                Op::Fused(fused) => (&fused.body, &body[id].args[..], fused.backing.clone()),
                _ => {
                    primitive = Subgraph::of_node(body, id)?;
                    (&primitive.body, &primitive.inputs[..], Backing::Generated)
                }
            };
            let mut wires: Vec<Wire> = operands.iter().map(|&operand| wire(operand)).collect();
            let constant = wires.iter().map(|wire| self.is_constant(wire)).collect();
            let (signature, fillings) = self.signatures.intern(body, constant, backing)?;
            wires.extend(fillings.into_iter().map(Wire::Constant));
            Ok((signature, wires, body.outputs().len()))
        };
        let calls = self.calls[arm].get_or_init(|| Flow::of(body, describe));
        calls.as_ref().map_err(GraphError::clone)
    }

    /// Whether `wire`, which is in one of the arms, carries the same in every run.
    fn is_constant(&self, wire: &Wire) -> bool {
        match wire {
            Wire::Input(input) => self.signature.constant()[*input],
            Wire::Constant(_) => true,
            Wire::Made(_) => false,
        }
    }
}

/// How many kernels `arm` has.
pub fn kernel_count(arm: &Arm) -> usize {
    let is_free =
        |op: &Op| op.class() == OpClass::Source || matches!(op, Op::Reshape(_) | Op::Output(_));
    arm.body.nodes().filter(|(_, node)| !is_free(&node.op)).count()
}

/// The backings of the adopted kernels in `arm`.
pub fn adopted_in(arm: &Arm) -> impl Iterator<Item = &Backing> {
    arm.body.nodes().filter_map(|(_, node)| match &node.op {
        Op::Fused(fused) if fused.backing != Backing::Generated => Some(&fused.backing),
        _ => None,
    })
}
