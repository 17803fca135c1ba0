//! A program's plans, and how they are kept up to date.
//!
//! A run finds its plan without a lock. One thread at a time makes plans. If the binding table has
//! changed meanwhile, the others go on with the plan that there is, unless it is void.
//! A program with pinned plans makes them all at the start, and never another.

mod pinned;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::{Mutex, MutexGuard};
use pleach_graph::{Dag, Sizes};

use super::rules::size_rules;
use super::signature::Signature;
use crate::dispatcher::lock_unless_unsafe;
use crate::plan::{Budget, Plan, Request, check_indexable};
use crate::select::{Effort, Selection, select};
use crate::site::Optimized;
use crate::table::Table;
use crate::tune::Grounds;
use crate::weights::Weights;
use crate::{
    Cancellation, Device, Dispatcher, Error, Placement, ProgramOptions, Settings, TuningMode, feed,
};

/// How many plans a program keeps, besides those that a warm-up may make. Past it, the one unused
/// for longest is dropped.
const MAX_PLANS: usize = 64;

/// How often a caller that waits for another's planning looks at its own cancellation.
const PATIENCE: Duration = Duration::from_millis(5);

pub(crate) struct Planner {
    pub(crate) dispatcher: Arc<Dispatcher>,
    pub(crate) settings: Settings,
    pub(crate) signature: Signature,
    pub(crate) source: Arc<Dag>,
    pub(super) size_rules: Arc<Dag>,
    pub(super) options: ProgramOptions,
    weights: Weights,
    budget: Arc<Budget>,
    rewrite: ArcSwap<Rewrite>,
    /// The newest is last.
    plans: ArcSwap<Vec<Arc<Plan>>>,
    /// Counts the plans published, and so tells how recently each was used.
    clock: AtomicU64,
    planning: Mutex<()>,
    background: Mutex<Vec<JoinHandle<()>>>,
    cancelled: AtomicBool,
}

/// The rewritten graph, and the generation of the binding table that it is right for.
struct Rewrite {
    generation: u64,
    optimized: Arc<Optimized>,
}

impl Planner {
    pub(crate) fn new(
        dispatcher: Arc<Dispatcher>,
        source: Dag,
        options: ProgramOptions,
    ) -> Result<Self, Error> {
        let (settings, table) = (dispatcher.settings.with(&options), dispatcher.table.load_full());
        if source.dimension_names().is_empty() {
            source.verify_sizes(&Sizes::default())?;
        }
        let signature = Signature::of(&source, options.ranges.clone())?;
        let size_rules = Arc::new(size_rules(&source)?);
        let source = signature.ranges.apply(source)?;
        let offered = options.pinned_plans.as_ref().map(|pinned| pinned.offered_in(&table));
        let table = offered.transpose()?.map_or(table, Arc::new);
        let optimized = Arc::new(Optimized::new(&source, settings.fusion, &table, Arc::default())?);
        let planner = Self {
            dispatcher,
            settings,
            signature,
            budget: Budget::new(options.max_memory),
            size_rules,
            source: Arc::new(source),
            options,
            weights: Weights::default(),
            rewrite: ArcSwap::from_pointee(Rewrite { generation: table.generation, optimized }),
            plans: ArcSwap::default(),
            clock: AtomicU64::new(0),
            planning: Mutex::default(),
            background: Mutex::default(),
            cancelled: AtomicBool::new(false),
        };
        if let Some(pinned) = &planner.options.pinned_plans {
            planner.plans.store(Arc::new(planner.load(pinned)?));
        }
        Ok(planner)
    }

    /// The plan that is to serve `request`.
    pub(crate) fn plan(
        self: &Arc<Self>,
        request: &Request,
        cancellation: Option<&Cancellation>,
    ) -> Result<Arc<Plan>, Error> {
        let table = self.dispatcher.table.load();
        if self.is_pinned() {
            return self.find_pinned(request, &table);
        }
        let found = self.find(request);
        if let Some(plan) = found.as_ref().filter(|plan| is_current(plan, &table)) {
            plan.last_used.store(self.clock.load(Relaxed), Relaxed);
            return Ok(found.expect("seen above"));
        }
        let usable = found.filter(|plan| !plan.is_void(&table));
        drop(table);
        let planning = match usable {
            Some(_) => self.planning.try_lock(),
            None => self.wait_to_plan(cancellation)?,
        };
        match (planning, usable) {
            (Some(_planning), _) => self.bring_up_to_date(request, cancellation),
            (None, Some(plan)) => Ok(plan),
            (None, None) => {
                self.make(&self.rewrite()?.optimized, request, Effort::Recall, cancellation)
            }
        }
    }

    /// Whether a run of `request` can begin without making a plan.
    pub(crate) fn is_ready_for(&self, request: &Request) -> bool {
        let table = self.dispatcher.table.load();
        // While another thread plans, a run goes on with the plan that there is.
        let will_do = |plan: &Plan| self.planning.is_locked() && !plan.is_void(&table);
        self.is_pinned()
            || self.find(request).is_some_and(|plan| is_current(&plan, &table) || will_do(&plan))
    }

    fn wait_to_plan(
        &self,
        cancellation: Option<&Cancellation>,
    ) -> Result<Option<MutexGuard<'_, ()>>, Error> {
        let Some(cancellation) = cancellation.filter(|_| rayon::current_thread_index().is_none())
        else {
            return Ok(lock_unless_unsafe(&self.planning));
        };
        loop {
            cancellation.check()?;
            if let Some(planning) = self.planning.try_lock_for(PATIENCE) {
                return Ok(Some(planning));
            }
        }
    }

    /// The plan that was published last.
    pub(crate) fn newest(&self) -> Option<Arc<Plan>> {
        self.plans.load().last().cloned()
    }

    /// A device that it may use, found without opening a GPU if the CPU will do.
    pub(crate) fn first_device(&self) -> Result<Device, Error> {
        let placement = match self.settings.placement {
            Placement::Auto => Placement::Cpu,
            placement => placement,
        };
        Ok(self.dispatcher.usable_devices(placement)?.remove(0))
    }

    /// The graph, rewritten for the kernels that are adopted now.
    pub(crate) fn optimized(&self) -> Result<Arc<Optimized>, Error> {
        Ok(Arc::clone(&self.rewrite()?.optimized))
    }

    fn find(&self, request: &Request) -> Option<Arc<Plan>> {
        self.plans.load().iter().find(|plan| plan.serves(request)).cloned()
    }

    fn rewrite(&self) -> Result<Arc<Rewrite>, Error> {
        let (old, table) = (self.rewrite.load_full(), self.dispatcher.table.load_full());
        if old.generation == table.generation || self.is_pinned() {
            return Ok(old);
        }
        let structures = Arc::clone(&old.optimized.structures);
        let new = Optimized::new(&self.source, self.settings.fusion, &table, structures)?;
        let optimized = if new.offers_same_as(&old.optimized) {
            Arc::clone(&old.optimized)
        } else {
            Arc::new(new)
        };
        let new = Arc::new(Rewrite { generation: table.generation, optimized });
        self.rewrite
            .rcu(|other| Arc::clone(if other.generation > new.generation { other } else { &new }));
        Ok(new)
    }

    /// Called with `planning` held.
    fn bring_up_to_date(
        self: &Arc<Self>,
        request: &Request,
        cancellation: Option<&Cancellation>,
    ) -> Result<Arc<Plan>, Error> {
        let (rewrite, table) = (self.rewrite()?, self.dispatcher.table.load_full());
        let usable = self.find(request).filter(|plan| !plan.is_void(&table));
        let plan = match (usable, self.settings.tuning.mode) {
            (Some(plan), _) if is_current(&plan, &table) => return Ok(plan),
            (Some(plan), mode)
                if Arc::ptr_eq(&plan.optimized, &rewrite.optimized)
                    && (!plan.is_open || mode != TuningMode::Blocking) =>
            {
                plan
            }
            (_, TuningMode::Blocking) => self.publish(self.make(
                &rewrite.optimized,
                request,
                Effort::Measure,
                cancellation,
            )?),
            _ => self.publish(self.make(
                &rewrite.optimized,
                request,
                Effort::Recall,
                cancellation,
            )?),
        };
        plan.generation.store(rewrite.generation, SeqCst);
        if plan.is_open && self.settings.tuning.mode == TuningMode::Background {
            self.tune_in_background(Arc::clone(&rewrite.optimized), request.clone());
        }
        Ok(plan)
    }

    fn make(
        &self,
        optimized: &Arc<Optimized>,
        request: &Request,
        effort: Effort,
        cancellation: Option<&Cancellation>,
    ) -> Result<Arc<Plan>, Error> {
        let grounds = self.grounds(optimized, &request.sizes)?;
        // Tuning allocates too, so a run that cannot fit is refused before it.
        let is_wary = effort == Effort::Measure && self.budget.is_limited();
        let untuned = is_wary.then(|| self.make(optimized, request, Effort::Recall, cancellation));
        let untuned = untuned.transpose()?;
        untuned
            .iter()
            .try_for_each(|plan| self.budget.admit(plan.layout.peak_bytes(&request.sizes)))?;
        let check = || cancellation.map_or(Ok(()), Cancellation::check);
        let cancelled = || self.cancelled.load(Relaxed) || check().is_err();
        let selection =
            select(grounds, &self.settings, optimized, &request.residence, effort, &cancelled)?;
        check()?;
        self.lay_out(grounds, optimized, request, selection, cancellation)
    }

    /// What a plan is made on, if the graph allows `sizes`.
    fn grounds<'a>(
        &'a self,
        optimized: &Optimized,
        sizes: &'a Sizes,
    ) -> Result<Grounds<'a>, Error> {
        self.size_rules.verify_sizes(sizes)?;
        for region in optimized.sites.steps.iter().map(|site| &site.work.region) {
            region
                .input_types()
                .chain(region.output_types())
                .try_for_each(|ty| check_indexable(ty, sizes))?;
        }
        Ok(Grounds { dispatcher: &self.dispatcher, weights: &self.weights, sizes })
    }

    fn lay_out(
        &self,
        grounds: Grounds<'_>,
        optimized: &Arc<Optimized>,
        request: &Request,
        selection: Selection,
        cancellation: Option<&Cancellation>,
    ) -> Result<Arc<Plan>, Error> {
        let Self { size_rules, budget, .. } = self;
        let mut plan =
            Plan::new(grounds, size_rules, optimized, request, selection, budget, cancellation)?;
        plan.counter = feed::register(
            &self.dispatcher.recorder,
            &plan,
            &self.settings,
            self.options.label.as_deref(),
        );
        plan.observer.clone_from(&self.options.observer);
        Ok(Arc::new(plan))
    }

    /// Called with `planning` held.
    fn publish(&self, plan: Arc<Plan>) -> Arc<Plan> {
        plan.last_used.store(self.clock.fetch_add(1, Relaxed) + 1, Relaxed);
        let mut plans = Vec::clone(&self.plans.load());
        plans.retain(|old| !old.serves(&plan.request));
        if plans.len() >= MAX_PLANS + self.signature.ranges.plans() {
            let stalest = (0..plans.len()).min_by_key(|&i| plans[i].last_used.load(Relaxed));
            plans.remove(stalest.unwrap_or(0));
        }
        plans.push(Arc::clone(&plan));
        self.plans.store(Arc::new(plans));
        plan
    }

    fn tune_in_background(self: &Arc<Self>, optimized: Arc<Optimized>, request: Request) {
        let planner = Arc::clone(self);
        let tune = move || match planner.make(&optimized, &request, Effort::Measure, None) {
            Ok(plan) => {
                let _planning = planner.planning.lock();
                if Arc::ptr_eq(&planner.rewrite.load().optimized, &optimized) {
                    planner.publish(plan);
                }
            }
            Err(error) => tracing::warn!("tuning in the background failed: {error}"),
        };
        let mut background = self.background.lock();
        background.retain(|thread| !thread.is_finished());
        match std::thread::Builder::new().name("pleach-tune".into()).spawn(tune) {
            Ok(thread) => background.push(thread),
            Err(error) => tracing::warn!("no thread could be started for tuning: {error}"),
        }
    }

    /// Waits until no tuning goes on in the background.
    pub(crate) fn wait_for_tuning(&self) {
        let threads = std::mem::take(&mut *self.background.lock());
        if threads.into_iter().filter_map(|thread| thread.join().err()).count() > 0 {
            tracing::warn!("tuning in the background panicked");
        }
    }

    pub(crate) fn cancel_tuning(&self) {
        self.cancelled.store(true, Relaxed);
    }

    /// Replaces, from recorded times, the plans that offer a kernel which was revoked.
    pub(crate) fn replace_void_plans(&self) {
        if self.is_pinned() {
            return;
        }
        let table = self.dispatcher.table.load_full();
        // Otherwise the next run does it; a void plan never runs.
        let Some(_planning) = lock_unless_unsafe(&self.planning) else { return };
        let plans = self.plans.load_full();
        let (void, sound): (Vec<_>, Vec<_>) =
            plans.iter().cloned().partition(|plan| plan.optimized.outlives(&table));
        if void.is_empty() && !self.rewrite.load().optimized.outlives(&table) {
            return;
        }
        let Ok(optimized) = self.optimized() else { return };
        let anew = void
            .iter()
            .filter_map(|plan| self.make(&optimized, &plan.request, Effort::Recall, None).ok());
        self.plans.store(Arc::new(sound.into_iter().chain(anew).collect()));
    }
}

fn is_current(plan: &Plan, table: &Table) -> bool {
    plan.generation.load(SeqCst) == table.generation && !plan.has_lost_device()
}
