//! What one run of a plan amounts to in the telemetry feed.
//!
//! A region that runs as one kernel is one dispatch, with every arm among its candidates. One that
//! runs as several has a dispatch for each, and one for the whole only if an adopted kernel competed.

mod blocks;
mod samples;
mod subject;
mod times;

use std::sync::Arc;
use std::time::Duration;

use pleach_dispatch::{Candidates, Decision, Implementation::Host, Selection, Standing};
use pleach_fusion::Fusion;
use pleach_fusion::flow::{Region, Regions, bytes_of};
use pleach_graph::{Sizes, Type};
use pleach_telemetry::recording::{self, PlanCounter};
use pleach_telemetry::{Mode, Reason};

pub(crate) use self::blocks::BlockShare;
pub(crate) use self::samples::{Samples, Sampling};
use self::subject::{Subject, launched};
use self::times::{Claim, Timed, Times};
use crate::shared::Shared;

/// Two regions are watched as a pair if, by the cost model, the value between them takes this long,
/// and this share of their floors.
const LEAST_TRAFFIC: (f64, f64) = (4e3, 0.2);

/// What a plan's runs tell the feed. The default one tells nothing.
#[derive(Default)]
pub(crate) struct PlanFeed {
    pub(crate) counter: PlanCounter,
    pub(crate) samples: Option<Arc<Samples>>,
}

pub(crate) fn register(
    Shared { recorder, dispatcher, traffic, .. }: &Shared,
    regions: &Regions,
    selection: &Selection,
    sizes: &Sizes,
    fusion: Fusion,
    label: Option<&str>,
    share: &BlockShare,
) -> PlanFeed {
    if recorder.mode() == Mode::Off {
        return PlanFeed::default();
    }
    let mut entries = Entries { sizes, label, entries: vec![], operands: vec![], timed: vec![] };
    for (position, (region, all)) in regions.iter().zip(&selection.decisions).enumerate() {
        entries.add_region(region, selection.taken(position), all, fusion);
    }
    regions
        .neighbours()
        .into_iter()
        .for_each(|pair| entries.add_neighbours(regions, selection, pair));
    let Entries { entries, operands, timed, .. } = entries;
    let samples = Arc::new(Samples::new(launched(selection.kernels()), share.clone()));
    let names: Vec<Arc<str>> = sizes.iter().map(|(name, _)| name.clone()).collect();
    let shapes = move |entry: usize, values: &[u64]| {
        let sizes: Sizes =
            names.iter().cloned().zip(values.iter().map(|&value| value as i64)).collect();
        let shapes = operands[entry].iter().filter_map(|ty| ty.shape.evaluate(&sizes));
        shapes.map(|shape| shape.iter().map(|&size| size as u64).collect()).collect()
    };
    let times = Times {
        dispatcher: Arc::clone(dispatcher),
        traffic: Arc::clone(traffic),
        samples: Arc::clone(&samples),
        sizes: sizes.clone(),
        weight_bytes: regions.weights_read(sizes),
        entries: timed,
    };
    let counter = recorder.register(entries, shapes, move || times.now());
    PlanFeed { counter, samples: Some(samples) }
}

struct Entries<'a> {
    sizes: &'a Sizes,
    label: Option<&'a str>,
    entries: Vec<recording::Entry>,
    operands: Vec<Vec<Type>>,
    timed: Vec<Timed>,
}

impl Entries<'_> {
    fn add_region(
        &mut self,
        region: &Region,
        decision: &Decision,
        all: &[Decision],
        fusion: Fusion,
    ) {
        let whole = Subject::of(region, decision);
        if whole.kernels.iter().all(|kernel| kernel.signature.is_idle()) {
            return;
        }
        let arms = || all.iter().flat_map(|decision| &decision.standings).map(Standing::kernels);
        if whole.kernels.len() == 1 || arms().flatten().any(|kernel| kernel.entry().is_some()) {
            let rivals = arms().filter_map(|kernels| {
                Some(Subject { device: &kernels.first()?.device, kernels, ..whole })
            });
            self.add_dispatch(whole, rivals);
        }
        for (position, kernel) in whole.kernels.iter().enumerate() {
            let part = Subject {
                signature: &kernel.signature,
                kernels: &whole.kernels[position..=position],
                ..whole
            };
            if whole.kernels.len() > 1 {
                self.add_dispatch(part, [part].into_iter());
            }
            let (reason, why) = shortcoming(kernel);
            self.add_miss(if whole.kernels.len() > 1 { part } else { whole }, reason, why);
        }
        if whole.kernels.len() > 1 && whole.kernels.iter().all(|kernel| kernel.entry().is_none()) {
            let why = if fusion == Fusion::On {
                "no single kernel was faster"
            } else {
                "fusion is turned off"
            };
            self.add_miss(whole, Reason::Unfused, why);
        }
        for standing in &decision.standings {
            if let Standing::Refused { miss: Some(reason), why } = standing {
                self.add_miss(whole, *reason, why);
            }
        }
    }

    /// A miss for two regions together, while the value between them is what costs the time.
    fn add_neighbours(&mut self, regions: &Regions, selection: &Selection, pair: [usize; 2]) {
        let both = pair.map(|own| Subject::of(&regions.flow.nodes[own].work, selection.taken(own)));
        let ([maker, reader], sizes) = (both, self.sizes);
        let bytes = 2.0 * maker.signature.output_types().map(|ty| bytes_of(ty, sizes)).sum::<f64>();
        let kernels = [maker.kernels, reader.kernels].concat();
        let floors_ns: f64 = kernels.iter().map(|own| own.floor_ns).sum();
        let traffic_ns = bytes / maker.device.info().rates.memory_gbps;
        if maker.device != reader.device
            || traffic_ns < LEAST_TRAFFIC.0.max(LEAST_TRAFFIC.1 * floors_ns)
            || kernels.iter().any(|own| own.entry().is_some())
        {
            return;
        }
        let Ok(signature) = &regions.joined(pair) else { return };
        let joined = Subject { signature, kernels: &kernels, ..maker };
        let entry = joined.miss(sizes, Reason::Unfused, "two regions pass a value through memory");
        let parts = both.map(Subject::part).into();
        self.add(entry, joined, Timed { parts, ..joined.timed(Some(Claim::Traffic(bytes))) });
    }

    fn add_dispatch<'a>(
        &mut self,
        subject: Subject<'_>,
        rivals: impl Iterator<Item = Subject<'a>>,
    ) {
        let mut entry = recording::Entry::dispatch(
            subject.signature.key(self.sizes),
            subject.winner(),
            subject.hardware(),
        );
        for (implementation, ns) in rivals.flat_map(Subject::candidates) {
            entry = entry.candidate(implementation, ns.map(|ns| Duration::from_nanos(ns as u64)));
        }
        self.add(entry, subject, subject.timed(None));
    }

    fn add_miss(&mut self, subject: Subject<'_>, reason: Reason, why: &str) {
        let claim = (reason == Reason::AboveFloor).then_some(Claim::FarAboveFloor);
        self.add(subject.miss(self.sizes, reason, why), subject, subject.timed(claim));
    }

    fn add(&mut self, entry: recording::Entry, subject: Subject<'_>, timed: Timed) {
        let (signature, entry) =
            (subject.signature, if timed.claim.is_some() { entry.provisional() } else { entry });
        let constant = signature.constant();
        let entry = entry
            .ops(signature.summary())
            .pattern(signature.body().to_string())
            .constant_operands((0..constant.len()).filter(|&input| constant[input]));
        self.entries.push(match self.label {
            Some(label) => entry.label(label),
            None => entry,
        });
        self.operands.push(signature.input_types().cloned().collect());
        self.timed.push(timed);
    }
}

/// The miss that a kernel is. One above its floor counts only while its times show that.
fn shortcoming(kernel: &Candidates) -> (Reason, &'static str) {
    match kernel.implementation {
        Host => (Reason::GenericSchedule, "the op's reference function ran"),
        _ if kernel.schedule().generic => (Reason::GenericSchedule, "no other schedule covers it"),
        _ => (Reason::AboveFloor, "the kernel is far above the floor"),
    }
}
