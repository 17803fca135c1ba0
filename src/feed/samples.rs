//! Times of kernels in live runs, of which a few are timed launch by launch.
//!
//! On a GPU a launch takes longer by itself than among others. So every other sample is of whole
//! submits, and what the launches add up to beyond those is taken off them.
//!
//! It is all atomics, because the telemetry thread reads it, and a fork would inherit that thread's lock.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pleach_dispatch::{Candidates, Identity, identity};
use pleach_graph::Sizes;
use pleach_kernel::Timing;
use pleach_plan::Seen;
use pleach_platform::Stopwatch;
use rustc_hash::FxHashMap;

use super::BlockShare;

/// A plan's first runs are all timed. It takes this many for a median to leave out the cold one.
pub(super) const FIRST_RUNS: u64 = 3;

/// After those, timed runs are ever further apart, up to one in this many,
const LEAST_PERIOD: u64 = 64;
/// and so few that what timing adds is one part in this many of the kernels' time.
const PARTS: f64 = 200.0;

/// How many of a kernel's latest times are kept.
const KEPT: usize = 31;

/// The most that is taken off a launch. More would be from runs at other sizes.
const MAX_EXCESS_NS: u64 = 20_000;

pub(crate) struct Samples {
    series: FxHashMap<Identity, Series>,
    /// The time of all of a run's submits, if it has any.
    submits: Option<Ring>,
    runs: AtomicU64,
    /// The runs that were to be timed, and those in which launches were.
    turns: AtomicU64,
    timed_runs: AtomicU64,
    /// The number of the run that is to be timed next.
    next: AtomicU64,
    /// The time of the kernels in the run that was timed last, which the runs after it are taken to have.
    latest_ns: AtomicU64,
    pub(super) share: BlockShare,
}

#[derive(Default)]
struct Series {
    /// How often a run launches the kernel.
    launches: u64,
    is_on_gpu: bool,
    times: Ring,
    /// The cost model's floors for those, which differ with the sizes.
    floors: Ring,
}

/// The latest of some times.
#[derive(Default)]
struct Ring {
    latest: [AtomicU64; KEPT],
    written: AtomicU64,
}

/// The medians of a kernel's latest times and floors.
#[derive(Clone, Copy)]
pub(super) struct Median {
    pub(super) ns: u64,
    pub(super) floor_ns: u64,
    pub(super) launches: u64,
    is_on_gpu: bool,
}

/// A run that is being timed.
pub(crate) struct Sampling<'a> {
    samples: &'a Samples,
    turn: u64,
    start: Stopwatch,
    launches_ns: Cell<f64>,
    submits_ns: Cell<f64>,
}

impl Samples {
    /// For a plan with these launches.
    pub(super) fn new<'a>(
        launches: impl Iterator<Item = &'a Candidates>,
        share: BlockShare,
    ) -> Self {
        let mut series = FxHashMap::<_, Series>::default();
        for Candidates { signature, device, .. } in launches {
            let own = series.entry(identity(signature, device)).or_default();
            own.launches += 1;
            own.is_on_gpu = !device.is_cpu() && !signature.runs_on_host();
        }
        let submits = series.values().any(|own| own.is_on_gpu).then(Ring::default);
        let (runs, turns, timed_runs, next, latest_ns) = Default::default();
        Self { series, submits, runs, turns, timed_runs, next, latest_ns, share }
    }

    /// Counts a run, and says whether it is to be timed.
    pub(crate) fn begin(&self) -> Option<Sampling<'_>> {
        let run = self.runs.fetch_add(1, Relaxed);
        if self
            .next
            .fetch_update(Relaxed, Relaxed, |next| (run >= next).then_some(u64::MAX))
            .is_err()
        {
            self.share.add(self.latest_ns.load(Relaxed));
            return None;
        }
        let (turn, (launches_ns, submits_ns)) =
            (self.turns.fetch_add(1, Relaxed), Default::default());
        Some(Sampling { samples: self, turn, start: Stopwatch::start(), launches_ns, submits_ns })
    }

    /// How many runs there are before the next that is to be timed.
    pub(crate) fn untimed_runs(&self) -> usize {
        let runs = self.next.load(Relaxed).saturating_sub(self.runs.load(Relaxed));
        runs.try_into().unwrap_or(usize::MAX)
    }

    /// Counts so many of those.
    pub(crate) fn count_untimed(&self, runs: u64) {
        self.runs.fetch_add(runs, Relaxed);
        self.share.add(runs * self.latest_ns.load(Relaxed));
    }

    pub(super) fn timed_runs(&self) -> u64 {
        self.timed_runs.load(Relaxed)
    }

    /// Those of the kernels that have been timed.
    pub(super) fn medians(&self) -> FxHashMap<Identity, Median> {
        let all = self.series.iter().filter_map(|(&id, series)| Some((id, series.median()?)));
        let mut medians: FxHashMap<_, _> = all.collect();
        let on_gpus = || medians.values().filter(|own| own.is_on_gpu);
        let launches: u64 = on_gpus().map(|own| own.launches).sum();
        let singly: u64 = on_gpus().map(|own| own.ns * own.launches).sum();
        if let Some(together) = self.submits.as_ref().and_then(Ring::median) {
            let excess = (singly.saturating_sub(together) / launches.max(1)).min(MAX_EXCESS_NS);
            let on_gpus = medians.values_mut().filter(|own| own.is_on_gpu);
            on_gpus.for_each(|own| own.ns -= excess.min(own.ns * 3 / 4));
        }
        medians
    }
}

impl Series {
    fn median(&self) -> Option<Median> {
        let Self { launches, is_on_gpu, .. } = *self;
        Some(Median {
            ns: self.times.median()?,
            floor_ns: self.floors.median()?,
            launches,
            is_on_gpu,
        })
    }
}

impl Ring {
    fn push(&self, ns: f64) {
        let place = self.written.fetch_add(1, Relaxed) as usize % KEPT;
        self.latest[place].store((ns as u64).max(1), Relaxed);
    }

    fn median(&self) -> Option<u64> {
        let all = self.latest.iter().map(|sample| sample.load(Relaxed));
        let mut written: Vec<u64> = all.filter(|&ns| ns > 0).collect();
        let middle = written.len().checked_sub(1)? / 2;
        Some(*written.select_nth_unstable(middle).1)
    }
}

impl Sampling<'_> {
    /// Whether it is the turn of whole submits.
    pub(crate) fn wants_submits(&self) -> bool {
        self.samples.submits.is_some()
            && self.turn >= FIRST_RUNS
            && (self.turn < 2 * FIRST_RUNS || self.turn % 2 == 1)
    }

    pub(crate) fn see_submit(&self, time: Timing) {
        self.submits_ns.update(|ns| ns + time.ns);
    }

    pub(crate) fn see(&self, launch: &Seen<'_>, sizes: &Sizes) {
        let (signature, (.., device)) = (launch.signature(), launch.describe());
        let series = self.samples.series.get(&identity(signature, device));
        let (Some(series), Some(time)) = (series, launch.time) else { return };
        series.times.push(time.ns);
        series.floors.push(device.floor_ns(signature.work(sizes)));
        self.launches_ns.update(|ns| ns + time.ns);
    }
}

impl Drop for Sampling<'_> {
    fn drop(&mut self) {
        let (samples, submits_ns) = (self.samples, self.submits_ns.get());
        let kernels_ns = self.launches_ns.get() + submits_ns;
        match &samples.submits {
            Some(submits) if submits_ns > 0.0 => submits.push(submits_ns),
            _ => _ = samples.timed_runs.fetch_add((kernels_ns > 0.0).into(), Relaxed),
        }
        samples.share.add(kernels_ns as u64);
        samples.latest_ns.store(kernels_ns as u64, Relaxed);
        let runs = samples.runs.load(Relaxed);
        let first_turns = FIRST_RUNS * if samples.submits.is_some() { 2 } else { 1 };
        let added = self.start.elapsed().as_nanos() as f64 / kernels_ns - 1.0;
        let period = match kernels_ns > 0.0 {
            true if self.turn + 1 < first_turns => 0,
            true => ((PARTS * added) as u64).max((runs / 2).min(LEAST_PERIOD)),
            false => LEAST_PERIOD,
        };
        samples.next.store(runs.saturating_add(period), Relaxed);
    }
}
