//! Sites: the places in a rewritten graph where there is something to decide.
//!
//! A *site* is a Branch, or a primitive outside any, which counts as a Branch with one arm. An arm
//! is a flow of *pieces*, each of which is one kernel.

use std::sync::{Arc, OnceLock};

use indexmap::IndexMap;
use pleach_fusion::{Fusion, Refusal, Region};
use pleach_graph::{
    Arm, Backing, Branch, Dag, DeviceKind, Gate, GraphError, KernelId, NodeId, Op, OpClass, Origin,
};

use crate::flow::{Described, Flow, Step, Wire};
use crate::structure::{Structure, Structures};
use crate::table::{Entry, Table};

pub(crate) type Piece = Step<Arc<Structure>>;
pub(crate) type Pieces = Flow<Arc<Structure>>;

/// A program's graph, rewritten for one generation of the binding table.
pub(crate) struct Optimized {
    /// The adopted kernels that match somewhere, each as it stood then.
    adoptions: IndexMap<KernelId, Adoption>,
    pub(crate) dag: Dag,
    pub(crate) refusals: Vec<Refusal>,
    pub(crate) sites: Flow<Site>,
    pub(crate) structures: Arc<Structures>,
}

struct Adoption {
    entry: Arc<Entry>,
    pinned: bool,
    quarantined: bool,
}

pub(crate) struct Site {
    pub(crate) branch: Arc<Branch>,
    /// The structure of all its primitives together.
    pub(crate) region: Arc<Structure>,
    pub(crate) origin: Origin,
    /// The kind of device that one of its nodes is pinned to.
    pub(crate) pin: Option<DeviceKind>,
    /// Made on demand: most arms lose on their floor, or are never looked at.
    pieces: Vec<OnceLock<Result<Pieces, GraphError>>>,
}

impl Optimized {
    pub(crate) fn new(
        source: &Dag,
        fusion: Fusion,
        table: &Table,
        structures: Arc<Structures>,
    ) -> Result<Self, GraphError> {
        let rewritten = pleach_fusion::rewrite_with(source, fusion, table.catalog())?;
        let dag = rewritten.dag;
        let sites = Flow::of(&dag, |id, wire| Site::describe(&dag, id, wire, &structures))?;
        structures.forget_unused();
        let backings = sites.steps.iter().flat_map(|site| site.work.arms()).flat_map(adopted_in);
        let adoptions = backings.filter_map(|backing| table.entry(backing)).map(|entry| {
            let (pinned, quarantined) = (entry.is_pinned(), entry.quarantine.get().is_some());
            (entry.id, Adoption { entry: Arc::clone(entry), pinned, quarantined })
        });
        let adoptions = adoptions.collect();
        Ok(Self { adoptions, dag, refusals: rewritten.refusals, sites, structures })
    }

    /// The adoption behind `backing`.
    pub(crate) fn entry(&self, backing: &Backing) -> Option<&Arc<Entry>> {
        match backing {
            Backing::Generated => None,
            Backing::Adopted { id, .. } => Some(&self.adoptions.get(id)?.entry),
        }
    }

    pub(crate) fn offers(&self, id: KernelId) -> bool {
        self.adoptions.contains_key(&id)
    }

    /// The adopted kernels that it offers.
    pub(crate) fn adopted(&self) -> impl Iterator<Item = &Entry> {
        self.adoptions.values().map(|adoption| &*adoption.entry)
    }

    /// Whether a kernel or a node is pinned.
    pub(crate) fn has_pins(&self) -> bool {
        self.adoptions.values().any(|adoption| adoption.pinned)
            || self.sites.steps.iter().any(|site| site.work.pin.is_some())
    }

    /// Whether it offers a kernel that `table` does not have.
    pub(crate) fn outlives(&self, table: &Table) -> bool {
        self.adoptions.keys().any(|id| !table.entries.contains_key(id))
    }

    /// Whether it offers what `other`, a rewrite of the same graph, does.
    pub(crate) fn offers_same_as(&self, other: &Self) -> bool {
        let terms =
            |(&id, adoption): (&KernelId, &Adoption)| (id, adoption.pinned, adoption.quarantined);
        self.adoptions.iter().map(terms).eq(other.adoptions.iter().map(terms))
    }
}

impl Site {
    fn describe(
        dag: &Dag,
        id: NodeId,
        wire: &dyn Fn(NodeId) -> Wire,
        structures: &Structures,
    ) -> Result<Described<Self>, GraphError> {
        let (branch, operands) = match &dag[id].op {
            Op::Branch(branch) => (Arc::clone(branch), dag[id].args.to_vec()),
            _ => {
                let Region { body, inputs, .. } = Region::of_node(dag, id)?;
                (Arc::new(Branch { arms: vec![Arm { gate: Gate::default(), body }] }), inputs)
            }
        };
        let wires: Vec<Wire> = operands.into_iter().map(wire).collect();
        let constant = wires.iter().map(|wire| matches!(wire, Wire::Constant(_))).collect();
        let (region, _) = structures.intern(&branch.arms[0].body, constant, Backing::Generated)?;
        let outputs = region.output_types().len();
        let computed =
            branch.arms[0].body.nodes().filter(|(_, node)| node.op.class() != OpClass::Source);
        let pin = computed.filter_map(|(_, node)| node.origin.pin()).next();
        let pieces = branch.arms.iter().map(|_| OnceLock::new()).collect();
        Ok((Self { branch, region, origin: dag[id].origin.clone(), pin, pieces }, wires, outputs))
    }

    pub(crate) fn arms(&self) -> &[Arm] {
        &self.branch.arms
    }

    pub(crate) fn pieces(
        &self,
        arm: usize,
        structures: &Structures,
    ) -> Result<&Pieces, GraphError> {
        let body = &self.arms()[arm].body;
        let describe = |id: NodeId, wire: &dyn Fn(NodeId) -> Wire| {
            let primitive;
            let (body, operands, backing) = match &body[id].op {
                Op::Fused(fused) => (&fused.body, &body[id].args[..], fused.backing.clone()),
                _ => {
                    primitive = Region::of_node(body, id)?;
                    (&primitive.body, &primitive.inputs[..], Backing::Generated)
                }
            };
            let mut wires: Vec<Wire> = operands.iter().map(|&operand| wire(operand)).collect();
            let constant = wires.iter().map(|wire| self.is_constant(wire)).collect();
            let (structure, fillings) = structures.intern(body, constant, backing)?;
            wires.extend(fillings.into_iter().map(Wire::Constant));
            Ok((structure, wires, body.outputs().len()))
        };
        let pieces = self.pieces[arm].get_or_init(|| Flow::of(body, describe));
        pieces.as_ref().map_err(GraphError::clone)
    }

    /// Whether `wire`, which is in one of the arms, carries the same in every run.
    fn is_constant(&self, wire: &Wire) -> bool {
        match wire {
            Wire::Input(input) => self.region.outline.constant[*input],
            Wire::Constant(_) => true,
            Wire::Made(_) => false,
        }
    }
}

/// How many kernels `arm` has.
pub(crate) fn piece_count(arm: &Arm) -> usize {
    let is_free =
        |op: &Op| op.class() == OpClass::Source || matches!(op, Op::Reshape(_) | Op::Output(_));
    arm.body.nodes().filter(|(_, node)| !is_free(&node.op)).count()
}

/// The backings of the adopted kernels in `arm`.
pub(crate) fn adopted_in(arm: &Arm) -> impl Iterator<Item = &Backing> {
    arm.body.nodes().filter_map(|(_, node)| match &node.op {
        Op::Fused(fused) if fused.backing != Backing::Generated => Some(&fused.backing),
        _ => None,
    })
}
