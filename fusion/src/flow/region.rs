//! Regions: the places in a rewritten graph where there is something to decide.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use pleach_graph::{
    Arm, Backing, Branch, Dag, DeviceKind, Gate, GraphError, NodeId, Op, OpClass, Origin, Sizes,
};

use super::{Described, Flow, Signature, Signatures, Wire, Wired};
use crate::cuts::cuts;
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
    /// By arm.
    calls: Vec<Calls>,
    /// Arms that only a search asks for. They are numbered after the Branch's.
    cuts: OnceLock<Vec<(Arm, Calls)>>,
    signatures: Arc<Signatures>,
}

/// Made on demand: most arms lose on their floor, or are never looked at.
type Calls = OnceLock<Result<Flow<Arc<Signature>>, GraphError>>;

impl Regions {
    /// The regions of `rewritten`, whose signatures are looked for in `signatures` and added there.
    pub fn new(rewritten: Rewritten, signatures: &Arc<Signatures>) -> Result<Self, GraphError> {
        let Rewritten { dag, refusals } = rewritten;
        let flow = Flow::of(&dag, |id, wire| Region::describe(&dag, id, wire, signatures))?;
        signatures.forget_unused();
        Ok(Self { dag, refusals, flow })
    }

    /// The bytes of constants that one run reads.
    pub fn weights_read(&self, sizes: &Sizes) -> f64 {
        self.iter().map(|region| region.signature.weights_read(sizes)).sum()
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
        let cuts = OnceLock::new();
        let region = Self { signature, origin, device_constraint, branch, calls, cuts, signatures };
        Ok((region, wires, outputs))
    }

    /// The ways to compute it. Arm 0 is its primitives.
    pub fn arms(&self) -> &[Arm] {
        &self.branch.arms
    }

    /// The numbers of further arms, which cut it in more places. Only a search tries them.
    pub fn cuts(&self) -> Range<usize> {
        self.arms().len()..self.arms().len() + self.made_cuts().len()
    }

    /// Whether `arm` is among its [`arms`](Self::arms) or its [`cuts`](Self::cuts).
    pub fn has_arm(&self, arm: usize) -> bool {
        arm < self.arms().len() || self.cuts().contains(&arm)
    }

    /// One of those.
    pub fn arm(&self, arm: usize) -> &Arm {
        self.arms().get(arm).unwrap_or_else(|| &self.made_cuts()[arm - self.arms().len()].0)
    }

    fn made_cuts(&self) -> &[(Arm, Calls)] {
        self.cuts.get_or_init(|| {
            let has_adopted = self.offers_adopted();
            let arms = if has_adopted { Vec::new() } else { cuts(&self.arms()[0].body) };
            arms.into_iter().map(|arm| (arm, Calls::new())).collect()
        })
    }

    /// Whether some arm has an adopted kernel.
    pub fn offers_adopted(&self) -> bool {
        self.arms().iter().flat_map(adopted_in).next().is_some()
    }

    /// The kernel calls of `arm`. Their inputs are the region's.
    pub fn calls(&self, arm: usize) -> Result<&Flow<Arc<Signature>>, GraphError> {
        let body = &self.arm(arm).body;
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
        let cut = || &self.made_cuts()[arm - self.calls.len()].1;
        let calls = self.calls.get(arm).unwrap_or_else(cut);
        calls.get_or_init(|| Flow::of(body, describe)).as_ref().map_err(GraphError::clone)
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
