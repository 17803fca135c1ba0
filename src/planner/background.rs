//! Tuning that no request waits long for.
//!
//! Under [`TuningMode::Adaptive`] a bucket's runs earn it a share of their time. Whenever that comes
//! to a slice, some kernels are tuned on another thread. Their records add up in the cache, and the
//! tuned plan is swapped in after the last slice.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pleach_dispatch::{Effort, Interrupt, Pace, PlanningError, Rewrite};
use pleach_plan::Data;
use pleach_platform::{Instant, sleep};

use super::{Bucket, Planner, Request};
use crate::{Error, TuningMode};

/// Tuning gets one part in this many of the time that runs take. It wins about as much.
const SHARE: u32 = 10;

/// The least that is worth starting a thread and recalling every record for.
const SLICE: Duration = Duration::from_millis(100);

/// A first run may be held this long. Kernels are taken up in the first half of it.
const BRIEFLY: Duration = Duration::from_millis(200);

/// Plans with a floor under this may be tuned whole in that time.
const SMALL_PLAN_NS: f64 = 500e3;

/// Runs are held for each timing, so a slower kernel is left to the cost model.
const SLOWEST_KERNEL_NS: f64 = 30e6;

/// After a timing, runs get this many times as long.
const REST: u32 = 4;

/// Takes up kernels until `end`.
struct Slice<'a> {
    planner: &'a Planner,
    end: Option<Instant>,
    is_in_background: bool,
}

impl Slice<'_> {
    fn is_over(&self) -> bool {
        self.end.is_some_and(|end| Instant::now() >= end)
    }

    /// Gives whether the program is still there.
    fn rest(&self, time: Duration) -> bool {
        let end = Instant::now() + time;
        while Instant::now() < end && !self.planner.is_abandoned.load(Relaxed) {
            sleep(end.duration_since(Instant::now()).min(Duration::from_millis(5)));
        }
        !self.planner.is_abandoned.load(Relaxed)
    }
}

impl Pace for Slice<'_> {
    fn takes_up(&self, expected_ns: f64) -> bool {
        !self.is_over() && (expected_ns < SLOWEST_KERNEL_NS || self.end.is_none())
    }

    fn is_spent(&self) -> bool {
        !self.is_in_background && self.end.is_some_and(|end| Instant::now() >= end + BRIEFLY / 2)
    }

    fn is_in_background(&self) -> bool {
        self.is_in_background
    }

    fn undisturbed(&self, timing: &mut dyn FnMut()) {
        if !self.is_in_background {
            return timing();
        }
        let mut quiet = self.planner.shared.traffic.quieten();
        while quiet.is_none() && self.rest(REST * SLICE) {
            quiet = self.planner.shared.traffic.quieten();
        }
        let start = Instant::now();
        timing();
        drop(quiet);
        self.rest(REST * start.elapsed());
    }
}

impl Planner {
    /// A bucket with a moment's tuning, if the graph is small or has kernels to try.
    pub(super) fn make_briefly(
        &self,
        rewrite: &Arc<Rewrite>,
        request: &Request,
        inputs: &[Data],
        interrupt: Interrupt<'_>,
    ) -> Result<Arc<Bucket>, PlanningError> {
        self.size_rules.verify(&request.sizes)?;
        let device = self.first_device()?;
        let floors =
            rewrite.regions.iter().map(|own| device.floor_ns(own.signature.work(&request.sizes)));
        let effort = match floors.sum::<f64>() < SMALL_PLAN_NS {
            // A forced kernel's check must be finished, however long it takes.
            _ if rewrite.has_forced_kernels() => {
                return self.make(rewrite, request, Effort::Recall, inputs, interrupt);
            }
            true => Effort::Measure,
            false => Effort::Contests,
        };
        let slice = Slice {
            planner: self,
            end: Some(Instant::now() + BRIEFLY / 2),
            is_in_background: false,
        };
        self.make(rewrite, request, effort, inputs, Interrupt { pace: Some(&slice), ..interrupt })
    }

    /// Starts what is due when `bucket` begins to serve.
    pub(super) fn begin_tuning(self: &Arc<Self>, bucket: &Arc<Bucket>) {
        match self.compiler.settings.tuning.mode {
            TuningMode::Background if bucket.selection.is_open => {
                self.queue(bucket, Effort::Measure, None)
            }
            TuningMode::Adaptive if bucket.selection.has_open_contests => {
                self.queue(bucket, Effort::Contests, None)
            }
            _ => {}
        }
    }

    /// Does `runs` of `bucket` in `work`, apart from any timing, and credits their time to its tuning.
    pub(crate) fn serve<T>(
        self: &Arc<Self>,
        bucket: &Arc<Bucket>,
        runs: usize,
        work: impl FnOnce() -> T,
    ) -> T {
        let earns = bucket.selection.is_open
            && self.compiler.settings.tuning.mode == TuningMode::Adaptive
            && !bucket.is_tuning.load(Relaxed);
        let running = self.shared.traffic.enter();
        let (start, outcome) = (earns.then(Instant::now), work());
        drop(running);
        if let Some(start) = start {
            // A GPU's run may go on after it has returned.
            let ns =
                (start.elapsed().as_nanos() as f64).max(runs as f64 * bucket.plan().expected_ns());
            let earned = (ns / f64::from(SHARE)) as i64;
            let credit = bucket.credit_ns.fetch_add(earned, Relaxed) + earned;
            if credit >= SLICE.as_nanos() as i64 {
                self.queue(bucket, Effort::Measure, Some(Duration::from_nanos(credit as u64)));
            }
        }
        outcome
    }

    fn queue(self: &Arc<Self>, bucket: &Arc<Bucket>, effort: Effort, allowed: Option<Duration>) {
        if bucket.is_tuning.swap(true, Relaxed) {
            return;
        }
        let (planner, bucket) = (Arc::clone(self), Arc::downgrade(bucket));
        let tune = move || {
            let Some(bucket) = bucket.upgrade() else { return };
            let tuned =
                planner.until(None, |interrupt| planner.tune(&bucket, effort, allowed, interrupt));
            if let Some(error) = tuned.err().filter(|error| *error != Error::Cancelled) {
                tracing::warn!("tuning in the background failed: {error}");
            }
        };
        if let Err(error) = self.tuning.push(tune) {
            tracing::warn!("no thread could be started for tuning: {error}");
        }
    }

    /// Tunes for about the time `allowed`, and swaps in the outcome unless there is more to come.
    fn tune(
        &self,
        old: &Bucket,
        effort: Effort,
        allowed: Option<Duration>,
        interrupt: Interrupt<'_>,
    ) -> Result<(), PlanningError> {
        let (start, tuning) = (Instant::now(), &self.compiler.settings.tuning);
        let slice =
            Slice { planner: self, end: allowed.map(|own| start + own), is_in_background: true };
        let pace = (tuning.mode == TuningMode::Adaptive).then_some(&slice as _);
        let tuned =
            self.make(&old.rewrite, &old.request, effort, &[], Interrupt { pace, ..interrupt })?;
        let ns = start.elapsed().as_nanos() as i64;
        let spent = Duration::from_nanos((old.tuned_ns.fetch_add(ns, Relaxed) + ns) as u64);
        if tuned.selection.is_open && slice.is_over() && tuning.budget.is_none_or(|all| spent < all)
        {
            old.credit_ns.fetch_sub(ns, Relaxed);
            old.is_tuning.store(false, Relaxed);
            return Ok(());
        }
        // What a full search has left open stays so.
        tuned.is_tuning.store(effort == Effort::Measure, Relaxed);
        self.swap_in(tuned, interrupt)
    }
}
