//! Plans: everything that a run needs, decided and compiled, for one size bucket.

mod audit;
mod layout;
mod overwrite;
mod run;
mod shelf;
mod slots;
mod spares;
mod stage;
mod tasks;
mod workspace;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use indexmap::IndexSet;
use pleach_graph::{Dag, DeviceKind, Dim, Sizes, Type};
use pleach_kernel::MAX_INDEX;
use pleach_telemetry::recording::PlanCounter;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use self::layout::{Layout, SUBMIT_NS};
pub(crate) use self::run::{Failure, Issue, Run};
pub(crate) use self::shelf::Budget;
use self::shelf::Shelf;
pub(crate) use self::spares::Spares;
use self::tasks::Tasks;
pub(crate) use self::workspace::Workspace;
use crate::key::bucket;
use crate::select::{Choice, Means, Pick, Residence, Selection};
use crate::site::{Optimized, adopted_in};
use crate::table::{Entry, Table};
use crate::tune::Grounds;
use crate::{Cancellation, Device, Error, Observer};

/// What a run needs a plan for.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) sizes: Sizes,
    pub(crate) residence: Residence,
}

pub(crate) struct Plan {
    /// The first request that it served.
    pub(crate) request: Request,
    pub(crate) optimized: Arc<Optimized>,
    pub(crate) choices: Vec<Choice>,
    pub(crate) layout: Layout,
    /// Whether tuning might give a better one.
    pub(crate) is_open: bool,
    /// The generation of the binding table for which it needs no second look.
    pub(crate) generation: AtomicU64,
    pub(crate) last_used: AtomicU64,
    pub(crate) counter: PlanCounter,
    pub(crate) observer: Option<Observer>,
    expected_ns: f64,
    size_rules: Arc<Dag>,
    /// Those that were considered.
    pub(crate) devices: Vec<Device>,
    adopted: Vec<Arc<Entry>>,
    gates: Vec<Gated>,
    /// The types of the values in memory whose sizes can change.
    varying: IndexSet<Type>,
    budget: Arc<Budget>,
    running: Arc<Shelf>,
    recording: Arc<Shelf>,
}

/// An arm whose gate may judge differently within the bucket, and how it judged.
struct Gated {
    site: usize,
    arm: usize,
    device: DeviceKind,
    admitted: bool,
}

impl Plan {
    pub(crate) fn new(
        grounds: Grounds<'_>,
        size_rules: &Arc<Dag>,
        optimized: &Arc<Optimized>,
        request: &Request,
        selection: Selection,
        budget: &Arc<Budget>,
        cancellation: Option<&Cancellation>,
    ) -> Result<Self, Error> {
        let Selection { choices, devices, is_open } = selection;
        let tasks = Tasks::new(optimized, &choices)?;
        let picks = tasks.list.iter().flat_map(|task| task.pick.copy.iter().chain([&task.pick]));
        let mut seen = FxHashSet::default();
        let picks: Vec<&Arc<Pick>> = picks.filter(|pick| seen.insert(Arc::as_ptr(pick))).collect();
        let types = picks
            .iter()
            .flat_map(|pick| pick.structure.input_types().chain(pick.structure.output_types()));
        let mut varying: IndexSet<Type> = types.cloned().collect();
        varying.iter().try_for_each(|ty| check_indexable(ty, grounds.sizes))?;
        varying.retain(|ty| ty.shape.iter().any(|dim| dim.known().is_none()));
        build(grounds, &picks, cancellation)?;
        let layout = Layout::new(&tasks, grounds.weights, grounds.sizes)?;
        grounds.weights.forget_unused();
        // Tuning may have read them since they were copied.
        layout.weights.iter().for_each(|weight| weight.release_source());
        grounds.dispatcher.counters.planned.fetch_add(1, Relaxed);
        Ok(Self {
            request: request.clone(),
            gates: gates(optimized, &devices, grounds.sizes)?,
            optimized: Arc::clone(optimized),
            adopted: picks.iter().filter_map(|pick| pick.entry()).cloned().collect(),
            expected_ns: tasks.list.iter().map(|task| task.pick.expected_ns()).sum(),
            choices,
            layout,
            is_open,
            generation: AtomicU64::new(u64::MAX),
            last_used: AtomicU64::new(0),
            counter: PlanCounter::default(),
            observer: None,
            size_rules: Arc::clone(size_rules),
            devices,
            varying,
            budget: Arc::clone(budget),
            running: budget.new_shelf(),
            recording: budget.new_shelf(),
        })
    }

    /// Whether it is the plan for `request`.
    pub(crate) fn serves(&self, request: &Request) -> bool {
        (self.devices.len() == 1 || self.request.residence == request.residence)
            && self.suits(&request.sizes)
    }

    /// Whether it can run at `sizes`, with the arms that it would have there.
    pub(crate) fn suits(&self, sizes: &Sizes) -> bool {
        let own = &self.request;
        let judges_alike = |gated: &Gated| {
            let site = &self.optimized.sites.steps[gated.site].work;
            let refusal = self.optimized.refusal(site, gated.arm, gated.device, sizes);
            matches!(refusal, Ok(None)) == gated.admitted
        };
        own.sizes.iter().zip(sizes.iter()).all(|((_, a), (_, b))| bucket(a) == bucket(b))
            && (own.sizes == *sizes || self.gates.iter().all(judges_alike))
    }

    pub(crate) fn has_lost_device(&self) -> bool {
        self.devices.iter().any(Device::is_lost)
    }

    /// Whether it must not run any more.
    pub(crate) fn is_void(&self, table: &Table) -> bool {
        self.has_lost_device() || self.adopted.iter().any(|entry| !table.serves(entry))
    }

    /// The device of results that no kernel makes.
    pub(crate) fn home(&self) -> &Device {
        &self.devices[0]
    }

    /// How many runs in a row make up one submit's worth of time.
    pub(crate) fn runs_per_submit(&self) -> usize {
        (SUBMIT_NS / self.expected_ns) as usize
    }

    /// Lends `work` a workspace, without waiting for one.
    pub(crate) fn with_workspace<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&mut Workspace) -> Result<T, E>,
    ) -> Result<T, E> {
        self.running.lend(self, work)
    }

    /// Like [`with_workspace`](Self::with_workspace), for a run that the application submits. That
    /// may happen between two submits of another run, so the two must not share buffers.
    pub(crate) fn with_recording_workspace<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&mut Workspace) -> Result<T, E>,
    ) -> Result<T, E> {
        self.recording.lend(self, work)
    }

    /// How many times a run launches something. A runtime may join or split kernels.
    pub(crate) fn count_launches(&self) -> Result<usize, Error> {
        let mut count = self.layout.stages.len() - self.layout.launches().count();
        for stage in self.layout.launches().filter(|stage| !stage.launches.is_empty()) {
            let mut sequence = stage.device.runtime().sequence(&stage.launches)?;
            sequence.resize(&self.request.sizes)?;
            count += sequence.launches();
        }
        Ok(count)
    }

    fn check_sizes(&self, sizes: &Sizes) -> Result<(), Error> {
        if *sizes != self.request.sizes {
            self.size_rules.verify_sizes(sizes)?;
            self.varying.iter().try_for_each(|ty| check_indexable(ty, sizes))?;
        }
        Ok(())
    }
}

fn build(
    grounds: Grounds<'_>,
    picks: &[&Arc<Pick>],
    cancellation: Option<&Cancellation>,
) -> Result<(), Error> {
    let is_due = |pick: &&&Arc<Pick>| {
        !matches!(pick.means, Means::Idle | Means::Host) && pick.compiled().is_none()
    };
    let due: Vec<_> = picks.iter().filter(is_due).collect();
    let build = |pick: &&&Arc<Pick>| {
        cancellation.map_or(Ok(()), Cancellation::check)?;
        pick.build(grounds.dispatcher)?;
        Ok(())
    };
    match due.len() {
        0 | 1 => due.iter().try_for_each(build),
        _ => grounds.dispatcher.in_parallel(|| due.par_iter().try_for_each(build))?,
    }
}

fn gates(optimized: &Optimized, devices: &[Device], sizes: &Sizes) -> Result<Vec<Gated>, Error> {
    let (mut gates, mut seen) = (Vec::new(), FxHashSet::default());
    for (site, step) in optimized.sites.steps.iter().enumerate() {
        for (arm, _) in
            step.work.arms().iter().enumerate().filter(|(_, arm)| adopted_in(arm).next().is_some())
        {
            if !seen.insert((Arc::as_ptr(&step.work.region), arm)) {
                continue;
            }
            for device in devices.iter().map(Device::kind) {
                let admitted = optimized.refusal(&step.work, arm, device, sizes)?.is_none();
                gates.push(Gated { site, arm, device, admitted });
            }
        }
    }
    Ok(gates)
}

/// Kernels index with 32 bits.
pub(crate) fn check_indexable(ty: &Type, sizes: &Sizes) -> Result<(), Error> {
    let fits = |dim: &Dim| dim.evaluate(sizes).is_some_and(|size| size <= MAX_INDEX);
    if ty.shape.iter().all(fits) && fits(&ty.shape.elements()) {
        return Ok(());
    }
    let shape = ty.shape.evaluate(sizes).map_or_else(|| ty.shape.clone(), |shape| shape[..].into());
    Err(Error::TooLarge(Type::new(ty.dtype, shape).to_string()))
}
