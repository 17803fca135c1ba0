//! Times of kernels in live runs, of which a few are timed launch by launch.
//!
//! It is all atomics, because the telemetry thread reads it, and a fork would inherit that thread's lock.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use pleach_dispatch::{Identity, identity};
use pleach_graph::Sizes;
use pleach_plan::Seen;
use rustc_hash::FxHashMap;

/// A plan's first runs are all timed. It takes this many for a median to leave out the cold one.
pub(super) const FIRST_RUNS: u64 = 3;

/// After those, at most one run in this many is timed,
const LEAST_PERIOD: u64 = 64;
/// and so few that what timing adds is one part in this many of the kernels' time.
const PARTS: f64 = 200.0;

/// How many of a kernel's latest times are kept.
const KEPT: usize = 31;

pub(crate) struct Samples {
    series: FxHashMap<Identity, Series>,
    runs: AtomicU64,
    timed_runs: AtomicU64,
    /// The number of the run that is to be timed next.
    next: AtomicU64,
}

#[derive(Default)]
struct Series {
    /// How often a run launches the kernel.
    launches: u64,
    /// A ring of times and their floors, which differ with the sizes.
    latest: [[AtomicU64; 2]; KEPT],
    written: AtomicU64,
}

/// The medians of a kernel's latest times and floors.
#[derive(Clone, Copy)]
pub(super) struct Median {
    pub(super) ns: u64,
    pub(super) floor_ns: u64,
    pub(super) launches: u64,
}

/// A run that is being timed.
pub(crate) struct Sampling<'a> {
    samples: &'a Samples,
    start: Instant,
    kernels_ns: Cell<f64>,
}

impl Samples {
    /// For a plan with these launches.
    pub(super) fn new(launches: impl Iterator<Item = Identity>) -> Self {
        let mut series = FxHashMap::<_, Series>::default();
        launches.for_each(|kernel| series.entry(kernel).or_default().launches += 1);
        Self { series, runs: 0.into(), timed_runs: 0.into(), next: 0.into() }
    }

    /// Counts a run, and says whether it is to be timed.
    pub(crate) fn begin(&self) -> Option<Sampling<'_>> {
        let run = self.runs.fetch_add(1, Relaxed);
        self.next.fetch_update(Relaxed, Relaxed, |next| (run >= next).then_some(u64::MAX)).ok()?;
        Some(Sampling { samples: self, start: Instant::now(), kernels_ns: 0.0.into() })
    }

    pub(super) fn timed_runs(&self) -> u64 {
        self.timed_runs.load(Relaxed)
    }

    /// Those of the kernels that have been timed.
    pub(super) fn medians(&self) -> FxHashMap<Identity, Median> {
        self.series.iter().filter_map(|(&id, series)| Some((id, series.median()?))).collect()
    }
}

impl Series {
    fn median(&self) -> Option<Median> {
        let median = |field: usize| {
            let all = self.latest.iter().map(|sample| sample[field].load(Relaxed));
            let mut written: Vec<u64> = all.filter(|&ns| ns > 0).collect();
            let middle = written.len().checked_sub(1)? / 2;
            Some(*written.select_nth_unstable(middle).1)
        };
        Some(Median { ns: median(0)?, floor_ns: median(1)?, launches: self.launches })
    }
}

impl Sampling<'_> {
    pub(crate) fn see(&self, launch: &Seen<'_>, sizes: &Sizes) {
        let (signature, (.., device)) = (launch.signature(), launch.describe());
        let series = self.samples.series.get(&identity(signature, device));
        let (Some(series), Some(time)) = (series, launch.time) else { return };
        let floor_ns = device.floor_ns(signature.work(sizes));
        let sample = &series.latest[series.written.fetch_add(1, Relaxed) as usize % KEPT];
        for (field, ns) in sample.iter().zip([time.ns, floor_ns]) {
            field.store((ns as u64).max(1), Relaxed);
        }
        self.kernels_ns.set(self.kernels_ns.get() + time.ns);
    }
}

impl Drop for Sampling<'_> {
    fn drop(&mut self) {
        let (Self { samples, start, .. }, kernels_ns) = (&*self, self.kernels_ns.get());
        let has_times = kernels_ns > 0.0;
        let timed_runs = samples.timed_runs.fetch_add(has_times.into(), Relaxed) + 1;
        let added = start.elapsed().as_nanos() as f64 / kernels_ns - 1.0;
        let period = match has_times {
            true if timed_runs < FIRST_RUNS => 0,
            true => ((PARTS * added) as u64).max(LEAST_PERIOD),
            false => LEAST_PERIOD,
        };
        samples.next.store(samples.runs.load(Relaxed).saturating_add(period), Relaxed);
    }
}
