//! The times and floors of a plan's entries. The telemetry thread works them out at each flush.

use std::sync::Arc;

use pleach_dispatch::{Dispatcher, Floors, Identity, Needs, identity};
use pleach_fusion::flow::Signature;
use pleach_graph::Sizes;
use pleach_plan::Device;
use pleach_telemetry::recording::LiveTime;
use rustc_hash::FxHashMap;

use super::samples::{FIRST_RUNS, Median, Samples};
use crate::traffic::Traffic;

/// A kernel this many times slower than its floor is a miss,
const FAR_ABOVE_FLOOR: f64 = 2.5;
/// and so are two kernels that spend this share of their time on the value between them,
const MUCH_TRAFFIC: f64 = 0.25;
/// if that comes to this long. Below it, the floor is too rough a guide.
const NOTABLE_NS: f64 = 20e3;

/// What an entry's time is that of.
pub(super) struct Timed {
    pub(super) device: Device,
    /// One, or two neighbours.
    pub(super) parts: Vec<Part>,
    pub(super) tuned_ns: Option<f64>,
    pub(super) claim: Option<Claim>,
}

/// A signature, and those of the kernels that are launched for it.
pub(super) struct Part {
    pub(super) whole: Arc<Signature>,
    pub(super) kernels: Vec<Arc<Signature>>,
}

/// What an entry's times must bear out, for it to be written.
#[derive(Clone, Copy)]
pub(super) enum Claim {
    FarAboveFloor,
    /// That writing and reading so many bytes between its parts is much of its time.
    Traffic(f64),
}

pub(super) struct Times {
    pub(super) dispatcher: Arc<Dispatcher>,
    pub(super) traffic: Arc<Traffic>,
    pub(super) samples: Arc<Samples>,
    /// Those that the plan was made for.
    pub(super) sizes: Sizes,
    pub(super) weight_bytes: f64,
    pub(super) entries: Vec<Timed>,
}

impl Times {
    /// By entry.
    pub(super) fn now(&self) -> Vec<Option<LiveTime>> {
        let quieten = |timing: &mut dyn FnMut()| self.traffic.undisturbed(timing);
        let Self { dispatcher, weight_bytes, .. } = self;
        let floors = Floors { dispatcher, weight_bytes: *weight_bytes, quieten: Some(&quieten) };
        let medians = self.samples.medians();
        let run_ns: u64 = medians.values().map(|median| median.ns * median.launches).sum();
        let program_ns = run_ns.max(1) as f64 / self.samples.share.get();
        let of = |entry: &Timed| {
            let runs = self.samples.timed_runs();
            // The tuner's time is better than that of a cold run.
            let is_live = runs >= if entry.tuned_ns.is_some() { FIRST_RUNS } else { 1 };
            let live = entry.live(&medians, &self.sizes).filter(|_| is_live);
            let (ns, growth, executions) = live.or(entry.tuned_ns.map(|ns| (ns, 1.0, 0.0)))?;
            let floor_ns = |needs: &Needs| growth * floors.floor_ns(&entry.device, needs);
            let floor = floor_ns(&entry.needs(&self.sizes));
            let is_borne_out = match entry.claim {
                None => true,
                Some(Claim::FarAboveFloor) => {
                    ns > (FAR_ABOVE_FLOOR * floor).max(floor + NOTABLE_NS)
                }
                Some(Claim::Traffic(bytes)) => {
                    floor_ns(&Needs::moving(bytes)).min(ns - floor)
                        > (MUCH_TRAFFIC * ns).max(NOTABLE_NS)
                }
            };
            let (share, runs) = (ns * executions / program_ns, live.map_or(0, |_| runs));
            is_borne_out.then_some(LiveTime { ns: ns as u64, floor_ns: floor as u64, runs, share })
        };
        self.entries.iter().map(of).collect()
    }
}

impl Timed {
    /// Its time in live runs, their work over that at `sizes`, and its executions in a run.
    fn live(
        &self,
        medians: &FxHashMap<Identity, Median>,
        sizes: &Sizes,
    ) -> Option<(f64, f64, f64)> {
        let kernels = || self.parts.iter().flat_map(|part| &part.kernels);
        let seen = kernels().map(|own| medians.get(&identity(own, &self.device)));
        let seen: Vec<_> = seen.collect::<Option<_>>()?;
        let sum = |field: fn(&Median) -> u64| seen.iter().map(|own| field(own) as f64).sum::<f64>();
        let planned: f64 = kernels().map(|own| self.device.floor_ns(own.work(sizes))).sum();
        let executions = seen.iter().map(|own| own.launches).min()?;
        Some((sum(|own| own.ns), sum(|own| own.floor_ns) / planned, executions as f64))
    }

    fn needs(&self, sizes: &Sizes) -> Needs {
        let spared = if let Some(Claim::Traffic(bytes)) = self.claim { bytes } else { 0.0 };
        let of = |part: &Part| Needs::of(&part.whole, part.kernels.iter().map(|own| &**own), sizes);
        self.parts
            .iter()
            .map(of)
            .reduce(|first, next| first.joined(next, spared))
            .unwrap_or_default()
    }
}
