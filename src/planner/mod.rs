//! The plans of a program, or of one of its blocks, and how they are kept up to date.
//!
//! A run finds its plan without a lock. One thread at a time makes plans. If the binding table has
//! changed meanwhile, the others go on with the plan that there is, unless it is void.
//! A program with pinned plans makes them all at the start, and never another.

mod background;
mod bucket;
mod make;
mod pinned;
mod recover;
mod watch;

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use pleach_dispatch::{Compiler, Effort, ForkSafeLock, Interrupt, PlanningError, Rewrite, Table};
use pleach_graph::Dag;
use pleach_plan::{Budget, Data, Device, SizeRules};
use pleach_platform::OnceLock;

pub(crate) use self::bucket::{Bucket, Request};
pub(crate) use self::pinned::pin;
use crate::diagnosis::Indices;
use crate::feed::BlockShare;
use crate::interface::Interface;
use crate::job_queue::JobQueue;
use crate::shared::Shared;
use crate::{Cancellation, Error, Placement, ProgramOptions, TuningMode};

/// How many buckets a program keeps, besides those that a warm-up may make: as many as have this many
/// regions together, within these bounds. Past that, the one unused for longest is dropped.
const KEPT_REGIONS: usize = 1 << 18;
const KEPT_BUCKETS: RangeInclusive<usize> = 64..=4096;

pub(crate) struct Planner {
    pub(crate) shared: Arc<Shared>,
    pub(crate) compiler: Arc<Compiler>,
    pub(crate) interface: Arc<Interface>,
    pub(crate) source: Dag,
    pub(crate) size_rules: Arc<SizeRules>,
    pub(crate) options: ProgramOptions,
    /// Where tuning goes on in the background.
    pub(crate) tuning: Arc<JobQueue>,
    /// Whether the program is gone, so that tuning is of no more use.
    pub(crate) is_abandoned: AtomicBool,
    /// Its place among the program's blocks, and the one before it.
    block: usize,
    previous: Weak<Self>,
    keeps_journal: bool,
    share: BlockShare,
    indices: OnceLock<Option<Arc<Indices>>>,
    budget: Arc<Budget>,
    rewrite: ArcSwap<Current>,
    /// The newest is last.
    buckets: ArcSwap<Vec<Arc<Bucket>>>,
    /// Counts the buckets published, and so tells how recently each was used.
    clock: AtomicU64,
    planning: ForkSafeLock,
}

/// What one planner is for: a graph without control flow.
pub(crate) struct Source {
    pub(crate) dag: Dag,
    pub(crate) interface: Arc<Interface>,
    /// Whether what it writes in place must be saved first.
    pub(crate) keeps_journal: bool,
}

/// The rewritten graph, and the generation of the binding table that it is right for.
struct Current {
    generation: u64,
    rewrite: Arc<Rewrite>,
}

impl Planner {
    /// One for each of `sources`, which are a whole program or else its blocks. They share their
    /// kernels, weights and memory.
    pub(crate) fn each(
        shared: &Arc<Shared>,
        sources: Vec<Source>,
        options: &ProgramOptions,
    ) -> Result<Vec<Arc<Self>>, Error> {
        let table = shared.dispatcher.table.load_full();
        let offered = options.pinned_plans.as_ref().map(|pinned| pinned.0.offered_in(&table));
        let table = offered.transpose()?.map_or(table, Arc::new);
        let mut compiler = Compiler::new(&shared.dispatcher, options.applied_to(&shared.settings));
        compiler.max_memory = options.max_memory;
        let (compiler, budget) = (Arc::new(compiler), Budget::new(options.max_memory));
        let (tuning, mut planners) = (JobQueue::new("pleach-tune", 1), Vec::<Arc<Self>>::new());
        let shares = BlockShare::each(sources.len());
        for (block, (source, share)) in sources.into_iter().zip(shares).enumerate() {
            let Source { dag: source, interface, keeps_journal } = source;
            let size_rules = Arc::new(SizeRules::of(&source)?);
            let source = interface.ranges.apply(source)?;
            let rewrite = Arc::new(compiler.rewrite(&source, &table)?);
            let planner = Self {
                shared: Arc::clone(shared),
                compiler: Arc::clone(&compiler),
                interface,
                source,
                size_rules,
                budget: Arc::clone(&budget),
                options: options.clone(),
                tuning: Arc::clone(&tuning),
                is_abandoned: AtomicBool::new(false),
                block,
                keeps_journal,
                previous: planners.last().map_or_else(Weak::new, Arc::downgrade),
                share,
                indices: OnceLock::new(),
                rewrite: ArcSwap::from_pointee(Current { generation: table.generation, rewrite }),
                buckets: ArcSwap::default(),
                clock: AtomicU64::new(0),
                planning: ForkSafeLock::default(),
            };
            if let Some(pinned) = &options.pinned_plans {
                planner.buckets.store(Arc::new(planner.replay(&pinned.0)?));
            }
            planners.push(Arc::new(planner));
        }
        Ok(planners)
    }

    /// How many regions the blocks before it have.
    fn first_region(&self) -> usize {
        let earlier = std::iter::successors(self.previous.upgrade(), |own| own.previous.upgrade());
        earlier.map(|own| own.rewrite.load().rewrite.regions.iter().len()).sum()
    }

    /// The bucket that is to serve `request`. `inputs` are those of the run, if they are at hand.
    pub(crate) fn bucket(
        self: &Arc<Self>,
        request: &Request,
        inputs: &[Data],
        cancellation: Option<&Cancellation>,
    ) -> Result<Arc<Bucket>, Error> {
        let table = self.shared.dispatcher.table.load();
        if self.is_pinned() {
            return self.find_pinned(request, &table);
        }
        let found = self.find(request);
        if let Some(bucket) = found.as_ref().filter(|bucket| is_current(bucket, &table)) {
            bucket.last_used.store(self.clock.load(Relaxed), Relaxed);
            return Ok(found.expect("seen above"));
        }
        let usable = found.filter(|bucket| !bucket.is_void(&table));
        drop(table);
        self.until(cancellation, |interrupt| {
            let planning = match usable {
                Some(_) if self.shared.adopting.load(SeqCst) > 0 => None,
                Some(_) => self.planning.try_lock(),
                None => self.planning.lock(interrupt)?,
            };
            match (planning, usable) {
                (Some(_planning), _) => self.bring_up_to_date(request, inputs, false, interrupt),
                (None, Some(bucket)) => Ok(bucket),
                (None, None) => {
                    self.make(&self.rewrite()?, request, Effort::Recall, &[], interrupt)
                }
            }
        })
    }

    /// Makes the bucket for `request`, and tunes it now unless that is for the background or for never.
    pub(crate) fn prepare(
        self: &Arc<Self>,
        request: &Request,
        cancellation: Option<&Cancellation>,
    ) -> Result<(), Error> {
        let tune = |interrupt: Interrupt<'_>| match self.planning.lock(interrupt)? {
            Some(_planning) => self.bring_up_to_date(request, &[], true, interrupt).map(drop),
            None => Ok(()),
        };
        if !self.is_pinned() {
            self.until(cancellation, tune)?;
        }
        self.bucket(request, &[], cancellation).map(drop)
    }

    /// Waits for the tuning in the background, and does now what was left for later.
    pub(crate) fn finish_tuning(
        self: &Arc<Self>,
        cancellation: Option<&Cancellation>,
    ) -> Result<(), Error> {
        self.tuning.wait();
        let is_adaptive = self.compiler.settings.tuning.mode == TuningMode::Adaptive;
        let buckets = self.buckets.load_full();
        let mut open = buckets.iter().filter(|bucket| is_adaptive && bucket.selection.is_open);
        open.try_for_each(|bucket| self.prepare(&bucket.request, cancellation))
    }

    /// Does `work`, which is interrupted by `cancellation` or by the end of the program.
    fn until<T>(
        &self,
        cancellation: Option<&Cancellation>,
        work: impl FnOnce(Interrupt<'_>) -> Result<T, PlanningError>,
    ) -> Result<T, Error> {
        let check = || cancellation.map_or(Ok(()), Cancellation::check);
        let is_due = &|| self.is_abandoned.load(Relaxed) || check().is_err();
        let outcome = work(Interrupt {
            is_due,
            deadline: cancellation.and_then(|own| own.deadline),
            pace: None,
        });
        if let Err(PlanningError::Interrupted) = outcome {
            check()?;
        }
        Ok(outcome?)
    }

    /// Whether a run of `request` can begin without making a plan.
    pub(crate) fn is_ready_for(&self, request: &Request) -> bool {
        let table = self.shared.dispatcher.table.load();
        // While another thread plans, a run goes on with the plan that there is.
        let will_do = |bucket: &Bucket| self.planning.is_held() && !bucket.is_void(&table);
        self.is_pinned()
            || self.find(request).is_some_and(|own| is_current(&own, &table) || will_do(&own))
    }

    /// The bucket that was published last, but for those that only serve what a guard turns away.
    pub(crate) fn newest(&self) -> Option<Arc<Bucket>> {
        let buckets = self.buckets.load();
        buckets.iter().rfind(|bucket| !bucket.request.avoids_guards).or(buckets.last()).cloned()
    }

    /// A device that it may use, found without opening a GPU if the CPU will do.
    pub(crate) fn first_device(&self) -> Result<Device, PlanningError> {
        let placement = match self.compiler.settings.placement {
            Placement::Auto => Placement::Cpu,
            placement => placement,
        };
        Ok(self.shared.dispatcher.devices.usable(placement)?.remove(0))
    }

    /// The graph, rewritten for the kernels that are adopted now.
    pub(crate) fn rewrite(&self) -> Result<Arc<Rewrite>, PlanningError> {
        Ok(Arc::clone(&self.current()?.rewrite))
    }

    fn current(&self) -> Result<Arc<Current>, PlanningError> {
        let (old, table) = (self.rewrite.load_full(), self.shared.dispatcher.table.load_full());
        if old.generation == table.generation || self.is_pinned() {
            return Ok(old);
        }
        let new = self.compiler.rewrite(&self.source, &table)?;
        let is_same = new.offers_same_as(&old.rewrite);
        let rewrite = if is_same { Arc::clone(&old.rewrite) } else { Arc::new(new) };
        let new = Arc::new(Current { generation: table.generation, rewrite });
        self.rewrite
            .rcu(|other| Arc::clone(if other.generation > new.generation { other } else { &new }));
        Ok(new)
    }

    fn find(&self, request: &Request) -> Option<Arc<Bucket>> {
        self.buckets.load().iter().find(|bucket| bucket.serves(request)).cloned()
    }

    /// Called with `planning` held. `is_patient` says that no request is waiting.
    fn bring_up_to_date(
        self: &Arc<Self>,
        request: &Request,
        inputs: &[Data],
        is_patient: bool,
        interrupt: Interrupt<'_>,
    ) -> Result<Arc<Bucket>, PlanningError> {
        let (current, table) = (self.current()?, self.shared.dispatcher.table.load_full());
        let (rewrite, mode) = (&current.rewrite, self.compiler.settings.tuning.mode);
        let waits = mode == TuningMode::Blocking || mode == TuningMode::Adaptive && is_patient;
        let will_do = |bucket: &Arc<Bucket>| {
            Arc::ptr_eq(&bucket.rewrite, rewrite)
                && !bucket.is_void(&table)
                && !(bucket.selection.is_open && waits)
        };
        let make = |effort| self.make(rewrite, request, effort, inputs, interrupt);
        let bucket = match self.find(request) {
            Some(bucket) if will_do(&bucket) => bucket,
            old if waits => {
                old.inspect(|old| old.make_room());
                self.publish(make(Effort::Measure)?)
            }
            _ if mode == TuningMode::Adaptive => {
                self.publish(self.make_briefly(rewrite, request, inputs, interrupt)?)
            }
            _ => self.publish(make(Effort::Recall)?),
        };
        bucket.generation.store(current.generation, SeqCst);
        self.begin_tuning(&bucket);
        Ok(bucket)
    }

    /// Called with `planning` held.
    fn publish(&self, bucket: Arc<Bucket>) -> Arc<Bucket> {
        bucket.last_used.store(self.clock.fetch_add(1, Relaxed) + 1, Relaxed);
        let mut buckets = Vec::clone(&self.buckets.load());
        buckets.retain(|old| !old.serves(&bucket.request));
        let kept = KEPT_REGIONS / bucket.rewrite.regions.iter().len().max(1);
        let kept = kept.clamp(*KEPT_BUCKETS.start(), *KEPT_BUCKETS.end());
        if buckets.len() >= kept + self.interface.ranges.plans() {
            let stalest = (0..buckets.len()).min_by_key(|&i| buckets[i].last_used.load(Relaxed));
            buckets.remove(stalest.unwrap_or(0));
        }
        buckets.push(Arc::clone(&bucket));
        self.buckets.store(Arc::new(buckets));
        bucket
    }

    /// Publishes `bucket`, which was made without the lock, unless the kernels have changed since.
    fn swap_in(&self, bucket: Arc<Bucket>, interrupt: Interrupt<'_>) -> Result<(), PlanningError> {
        let planning = self.planning.lock(interrupt)?;
        if planning.is_some() && Arc::ptr_eq(&self.rewrite.load().rewrite, &bucket.rewrite) {
            self.publish(bucket);
        }
        Ok(())
    }

    /// Makes anew the plans that the kernels adopted now have outdated, while runs go on with them. If
    /// that fails, the next run does it; a void plan never runs.
    pub(crate) fn catch_up(&self) {
        let effort = match self.compiler.settings.tuning.mode {
            TuningMode::Off => Effort::Recall,
            TuningMode::Blocking => Effort::Measure,
            _ => Effort::Contests,
        };
        let (buckets, table) = (self.buckets.load_full(), self.shared.dispatcher.table.load_full());
        // A program that has not run yet need only let go of revoked kernels.
        if buckets.is_empty() && !self.rewrite.load().rewrite.outlives(&table) {
            return;
        }
        let Ok(rewrite) = self.rewrite() else { return };
        for old in buckets.iter().filter(|old| !Arc::ptr_eq(&old.rewrite, &rewrite)) {
            // What has won or lost is on record, and a revocation must not wait for more.
            let is_revoked =
                old.rewrite.outlives(&table) && !rewrite.offers_more_than(&old.rewrite);
            let effort = if is_revoked { Effort::Recall } else { effort };
            _ = self.until(None, |interrupt| {
                self.swap_in(self.make(&rewrite, &old.request, effort, &[], interrupt)?, interrupt)
            });
        }
    }
}

fn is_current(bucket: &Bucket, table: &Table) -> bool {
    bucket.generation.load(SeqCst) == table.generation && !bucket.has_lost_device()
}
