//! What a program keeps for one size bucket: its choices, and the executors of their plans.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};

use pleach_dispatch::{Auditor, Entry, Plans, Residence, Rewrite, Selection, Table};
use pleach_fusion::flow::{adopted_in, bucket};
use pleach_graph::{DeviceKind, GraphError, Sizes};
use pleach_plan::{Budget, Device, Executor, Plan};
use rustc_hash::FxHashSet;

use crate::feed::{PlanFeed, Samples};

/// What a run needs a plan for.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) sizes: Sizes,
    pub(crate) residence: Residence,
    /// Whether a GPU has turned out to have no room for it.
    pub(crate) avoids_gpus: bool,
    /// Whether it must do without guarded kernels: a guard has declined it, or none can be asked.
    pub(crate) avoids_guards: bool,
}

impl Request {
    pub(crate) fn new(sizes: Sizes, residence: Residence) -> Self {
        Self { sizes, residence, avoids_gpus: false, avoids_guards: false }
    }
}

pub(crate) struct Bucket {
    /// The first request that it served.
    pub(crate) request: Request,
    pub(crate) rewrite: Arc<Rewrite>,
    pub(crate) selection: Selection,
    pub(crate) plain: Executor,
    /// For runs that the application submits. That may happen between two submits of another run, so
    /// the two must not share buffers.
    pub(crate) recording: Executor,
    /// For steps of a session that has its state to itself.
    pub(crate) in_place: Option<Executor>,
    /// Whether a run may return before its bad index shows.
    pub(crate) reports_late: bool,
    /// The generation of the binding table for which it needs no second look.
    pub(super) generation: AtomicU64,
    pub(super) last_used: AtomicU64,
    /// Whether its tuning in the background is queued, under way or over.
    pub(super) is_tuning: AtomicBool,
    /// The time that its runs have earned for tuning, less that which tuning took.
    pub(super) credit_ns: AtomicI64,
    pub(super) tuned_ns: AtomicI64,
    pub(super) adopted: Vec<Arc<Entry>>,
    pub(super) auditors: Vec<Auditor>,
    /// Counted only if it has adopted kernels.
    pub(super) runs: AtomicU64,
    pub(super) samples: Option<Arc<Samples>>,
    has_guards: bool,
    gates: Vec<Gated>,
}

/// An arm whose gate may judge differently within the bucket, and how it judged.
struct Gated {
    region: usize,
    arm: usize,
    device: DeviceKind,
    admitted: bool,
}

impl Bucket {
    pub(super) fn new(
        request: &Request,
        rewrite: &Arc<Rewrite>,
        selection: Selection,
        plans: Plans,
        PlanFeed { counter, samples }: PlanFeed,
        budget: &Arc<Budget>,
    ) -> Result<Self, GraphError> {
        let mut seen = FxHashSet::default();
        let adopted =
            selection.kernels().filter_map(|own| own.entry()).filter(|own| seen.insert(own.id));
        let executor = |plan: Arc<Plan>| Executor::new(plan, counter.clone(), budget);
        let plain = Arc::new(plans.plain);
        Ok(Self {
            request: request.clone(),
            rewrite: Arc::clone(rewrite),
            has_guards: plain.has_guards(),
            auditors: plans.auditors,
            reports_late: plain.reports_late(),
            recording: executor(Arc::clone(&plain)),
            plain: executor(plain),
            in_place: plans.in_place.map(|plan| executor(plan.into())),
            generation: AtomicU64::new(u64::MAX),
            last_used: AtomicU64::new(0),
            is_tuning: AtomicBool::new(false),
            credit_ns: AtomicI64::new(0),
            tuned_ns: AtomicI64::new(0),
            adopted: adopted.cloned().collect(),
            runs: AtomicU64::new(0),
            samples,
            gates: gates(rewrite, &selection.choices.devices, &request.sizes)?,
            selection,
        })
    }

    /// The plan that leaves its inputs alone.
    pub(crate) fn plan(&self) -> &Plan {
        self.plain.plan()
    }

    /// The devices that were considered. Results that no kernel makes go to the first.
    pub(crate) fn devices(&self) -> &[Device] {
        &self.selection.choices.devices
    }

    /// Frees the memory that it keeps for runs, so that the trials for its successor do not add to it.
    pub(super) fn make_room(&self) {
        [&self.plain].into_iter().chain(&self.in_place).for_each(Executor::drop_idle_workspaces);
        self.devices().iter().flat_map(Device::reach).for_each(|runtime| runtime.trim());
    }

    /// Whether it is the one for `request`.
    pub(super) fn serves(&self, request: &Request) -> bool {
        (self.devices().len() == 1 || self.request.residence == request.residence)
            && self.suits(request)
    }

    /// Whether it can run `request`, wherever the inputs are, with the arms that it would have there.
    pub(super) fn suits(
        &self,
        Request { sizes, avoids_gpus, avoids_guards, .. }: &Request,
    ) -> bool {
        let own = &self.request.sizes;
        let judges_alike = |gated: &Gated| {
            let region = &self.rewrite.regions.flow.nodes[gated.region].work;
            let refusal = self.rewrite.refusal(region, gated.arm, gated.device, sizes);
            matches!(refusal, Ok(None)) == gated.admitted
        };
        own.iter().zip(sizes.iter()).all(|((_, a), (_, b))| bucket(a) == bucket(b))
            && (own == sizes || self.gates.iter().all(judges_alike))
            && (!avoids_gpus || self.devices().iter().all(Device::is_cpu))
            && !(*avoids_guards && self.has_guards)
    }

    /// Whether each of its size buckets is that of `sizes`, or next to it.
    pub(super) fn borders_on(&self, sizes: &Sizes) -> bool {
        let is_near = |a: i64, b: i64| a.max(b) / 2 <= a.min(b);
        self.request
            .sizes
            .iter()
            .zip(sizes.iter())
            .all(|((_, a), (_, b))| is_near(bucket(a), bucket(b)))
    }

    pub(super) fn has_lost_device(&self) -> bool {
        self.devices().iter().any(|device| device.loss().is_some())
    }

    /// Whether it must not run any more.
    pub(super) fn is_void(&self, table: &Table) -> bool {
        self.has_lost_device() || self.adopted.iter().any(|entry| !table.serves(entry))
    }
}

fn gates(rewrite: &Rewrite, devices: &[Device], sizes: &Sizes) -> Result<Vec<Gated>, GraphError> {
    let (mut gates, mut seen) = (Vec::new(), FxHashSet::default());
    for (position, region) in rewrite.regions.iter().enumerate() {
        let arms = region.arms().iter().enumerate();
        let arms = arms.filter(|(_, arm)| adopted_in(arm).next().is_some()).map(|(arm, _)| arm);
        for arm in arms.filter(|&arm| seen.insert((Arc::as_ptr(&region.signature), arm))) {
            for device in devices.iter().map(Device::kind) {
                let admitted = rewrite.refusal(region, arm, device, sizes)?.is_none();
                gates.push(Gated { region: position, arm, device, admitted });
            }
        }
    }
    Ok(gates)
}
