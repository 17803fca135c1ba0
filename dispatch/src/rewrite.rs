//! A program's graph as it is rewritten for one generation of the binding table, and its gates.

use std::sync::Arc;

use indexmap::IndexMap;
use pleach_fusion::Fusion;
use pleach_fusion::flow::{Region, Regions, Signature, Signatures, adopted_in};
use pleach_graph::{Backing, Condition, Dag, DeviceKind, GateOperand, GraphError, KernelId, Sizes};
use pleach_telemetry::Reason;

use crate::{Entry, Table};

/// The regions of a graph, and the adopted kernels that their arms offer.
pub struct Rewrite {
    /// The regions.
    pub regions: Regions,
    /// The adopted kernels that match somewhere, each as it stood then.
    adoptions: IndexMap<KernelId, Adoption>,
}

struct Adoption {
    entry: Arc<Entry>,
    pinned: bool,
    quarantined: bool,
}

/// What computes a signature.
#[derive(Clone)]
pub enum Implementation {
    /// Nothing: its outputs are empty.
    Idle,
    /// An opaque op's reference function.
    Host,
    /// A kernel that the runtime generates.
    Generated,
    /// A user's kernel.
    Adopted(Arc<Entry>),
}

impl Rewrite {
    pub(crate) fn new(
        source: &Dag,
        fusion: Fusion,
        table: &Table,
        signatures: &Arc<Signatures>,
    ) -> Result<Self, GraphError> {
        let rewritten = pleach_fusion::rewrite_with(source, fusion, table.catalog())?;
        let regions = Regions::new(rewritten, signatures)?;
        let backings = regions.iter().flat_map(Region::arms).flat_map(adopted_in);
        let adoptions = backings.filter_map(|backing| table.entry(backing)).map(|entry| {
            let (pinned, quarantined) = (entry.is_pinned(), entry.quarantine.get().is_some());
            (entry.id, Adoption { entry: Arc::clone(entry), pinned, quarantined })
        });
        Ok(Self { adoptions: adoptions.collect(), regions })
    }

    /// The adoption behind `backing`.
    pub fn entry(&self, backing: &Backing) -> Option<&Arc<Entry>> {
        match backing {
            Backing::Generated => None,
            Backing::Adopted { id, .. } => Some(&self.adoptions.get(id)?.entry),
        }
    }

    pub(crate) fn implementation(&self, signature: &Signature) -> Implementation {
        match self.entry(signature.backing()) {
            _ if signature.is_idle() => Implementation::Idle,
            Some(entry) => Implementation::Adopted(Arc::clone(entry)),
            None if signature.runs_on_host() => Implementation::Host,
            None => Implementation::Generated,
        }
    }

    /// Whether some arm has the kernel `id`.
    pub fn offers(&self, id: KernelId) -> bool {
        self.adoptions.contains_key(&id)
    }

    /// The adopted kernels that it offers.
    pub(crate) fn adopted(&self) -> impl Iterator<Item = &Entry> {
        self.adoptions.values().map(|adoption| &*adoption.entry)
    }

    /// Whether it offers a kernel that wins wherever it is right.
    pub fn has_forced_kernels(&self) -> bool {
        self.adoptions.values().any(|adoption| adoption.pinned)
    }

    /// Whether a kernel is forced, or a node is bound to a kind of device.
    pub(crate) fn has_constraints(&self) -> bool {
        self.has_forced_kernels()
            || self.regions.iter().any(|region| region.device_constraint.is_some())
    }

    /// Whether it offers a kernel that `table` does not have.
    pub fn outlives(&self, table: &Table) -> bool {
        self.adoptions.keys().any(|id| !table.entries.contains_key(id))
    }

    /// Whether it offers a kernel that `other` does not.
    pub fn offers_more_than(&self, other: &Self) -> bool {
        self.adoptions.keys().any(|&id| !other.offers(id))
    }

    /// Whether it offers what `other`, a rewrite of the same graph, does.
    pub fn offers_same_as(&self, other: &Self) -> bool {
        let terms =
            |(&id, adoption): (&KernelId, &Adoption)| (id, adoption.pinned, adoption.quarantined);
        self.adoptions.iter().map(terms).eq(other.adoptions.iter().map(terms))
    }

    /// Why `arm` may not run, if a gate refuses it or one of its kernels is quarantined; and the
    /// miss that this counts as.
    pub fn refusal(
        &self,
        region: &Region,
        arm: usize,
        device: DeviceKind,
        sizes: &Sizes,
    ) -> Result<Option<(Option<Reason>, String)>, GraphError> {
        let refused = |miss, why| Ok(Some((miss, why)));
        if let Some(pin) = region.device_constraint.filter(|&pin| pin != device) {
            return refused(None, format!("it is pinned to {pin}"));
        }
        let gate = &region.arm(arm).gate;
        if gate.device().is_some_and(|required| required != device) {
            return refused(None, format!("its gate is {gate}"));
        }
        if let Some(condition) = failed_condition(region, arm, device, sizes)? {
            return refused(Some(Reason::GateRefused), format!("its gate needs {condition}"));
        }
        if adopted_in(region.arm(arm)).next().is_none() {
            return Ok(None);
        }
        for call in &region.calls(arm)?.nodes {
            let Some(entry) = self.entry(call.work.backing()) else { continue };
            let name = entry.kernel.name();
            if let Some(cause) = entry.quarantine.get() {
                return refused(
                    Some(Reason::Quarantined),
                    format!("{name} is quarantined: {cause}"),
                );
            }
            if let Some(condition) = entry.kernel.refusal(&call.work, sizes) {
                return refused(
                    Some(Reason::GateRefused),
                    format!("the gate of {name} needs {condition}"),
                );
            }
        }
        Ok(None)
    }
}

fn failed_condition<'a>(
    region: &'a Region,
    arm: usize,
    device: DeviceKind,
    sizes: &Sizes,
) -> Result<Option<&'a Condition>, GraphError> {
    let arm = region.arm(arm);
    if arm.gate.conditions().iter().all(|condition| matches!(condition, Condition::Device(_))) {
        return Ok(None);
    }
    let types = || region.signature.input_types().take(arm.body.inputs().len());
    let shapes: Vec<_> = types().map(|ty| sizes.shape(&ty.shape)).collect::<Result<_, _>>()?;
    let operands = types().zip(&shapes).zip(region.signature.constant());
    let operands =
        operands.map(|((ty, shape), &constant)| GateOperand { dtype: ty.dtype, shape, constant });
    Ok(arm.gate.refusal(device, &operands.collect::<Vec<_>>()))
}
