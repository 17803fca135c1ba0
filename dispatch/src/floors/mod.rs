//! Floors from measured rates.
//!
//! The tuner prunes by guesses on the high side, which cost nothing. What users are told must be
//! true, so each rate that a report needs is measured once by a [probe], and kept in the tuning cache.

mod calibrate;
mod probe;

use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use pleach_fusion::flow::Signature;
use pleach_graph::Sizes;
use pleach_kernel::{Clock, Form, Inst, Kernel, ProductTypes, Timing, Ty};
use pleach_plan::Device;
use pleach_platform::Instant;

pub(crate) use self::calibrate::calibrate;
use self::probe::Unit;
use crate::{CandidateRecord, Dispatcher, Interrupt, PlanningError, Stop, TuningRecord};

/// For how long a probe waits for the tuner, before it measures beside it.
const WAIT: Duration = Duration::from_secs(2);

/// Calls a timing when no run disturbs it, or else anyway; and gives whether none did.
pub type Quieten<'a> = dyn Fn(&mut dyn FnMut()) -> bool + 'a;

/// What one launch cannot do without.
#[derive(Clone, Default)]
pub struct Needs {
    operations: IndexMap<Unit, f64>,
    /// The bytes of constants that it reads, and of all else that it reads and writes.
    weights: f64,
    traffic: f64,
}

impl Needs {
    /// Those of one kernel for `whole`, or if there is none, of one with the arithmetic of `parts`.
    pub fn of<'a>(
        whole: &Signature,
        parts: impl IntoIterator<Item = &'a Signature>,
        sizes: &Sizes,
    ) -> Self {
        let weights = whole.weights_read(sizes);
        let mut needs = Self { weights, ..Self::moving(whole.work(sizes).bytes - weights) };
        match whole.generated() {
            Ok(generated) => needs.add_operations(&generated.kernel, sizes),
            Err(_) => (parts.into_iter().filter_map(|own| own.generated().ok()))
                .for_each(|generated| needs.add_operations(&generated.kernel, sizes)),
        }
        needs
    }

    /// Those of reading or writing so many `bytes`.
    pub fn moving(bytes: f64) -> Self {
        Self { traffic: bytes, ..Self::default() }
    }

    /// Those of one kernel for it and `next`, if `spared` bytes then never reach memory.
    pub fn joined(mut self, next: Self, spared: f64) -> Self {
        for (unit, count) in next.operations {
            *self.operations.entry(unit).or_default() += count;
        }
        let traffic = (self.traffic + next.traffic - spared).max(0.0);
        Self { weights: self.weights + next.weights, traffic, ..self }
    }

    fn add_operations(&mut self, kernel: &Kernel, sizes: &Sizes) {
        let counts = kernel.operations(sizes).unwrap_or_default();
        // Tiles take a quantised factor's codes, so the arithmetic that makes floats is not needed.
        let factors = kernel.product_types().map(|_| kernel.form.values()).unwrap_or_default();
        let codes =
            Vec::from_iter(factors.iter().copied().filter(|&own| kernel.codes_of(own).is_some()));
        let spared = kernel.body.needed_by(codes.iter().copied(), |_| false);
        for ((value, inst), count) in kernel.body.iter().zip(counts) {
            if count == 0.0 || spared.contains(&value) {
                continue;
            }
            let dtype = match kernel.body.ty(value) {
                Ty::Bool => Ty::I32.dtype(),
                ty => ty.dtype(),
            };
            let unit = match (inst, &kernel.form) {
                (Inst::Product(_), _) if codes.len() == 2 => Unit::Product(ProductTypes::BYTES),
                (Inst::Product(_), &Form::Contraction { types, .. }) => Unit::Product(types),
                (Inst::Product(_) | Inst::Attended, &Form::Attention { precision, .. }) => {
                    Unit::Product(ProductTypes::of(precision))
                }
                (&Inst::Unary(op, _), _) if inst.cost() > 1 => Unit::Unary(op, dtype),
                (&Inst::Binary(op, ..), _) if inst.cost() > 1 => Unit::Binary(op, dtype),
                _ => Unit::Plain(dtype),
            };
            *self.operations.entry(unit).or_default() += count / unit.cost();
        }
    }
}

/// Gives the floors of one plan's kernels.
pub struct Floors<'a> {
    /// The engine's.
    pub dispatcher: &'a Arc<Dispatcher>,
    /// The bytes of constants that a run reads. They decide which cache holds them, if any does.
    pub weight_bytes: f64,
    /// With it, rates that are not on record are measured. Without it, they are guessed.
    pub quieten: Option<&'a Quieten<'a>>,
}

impl Floors<'_> {
    /// The least time for `needs` on `device`, in nanoseconds.
    pub fn floor_ns(&self, device: &Device, needs: &Needs) -> f64 {
        let time =
            |unit, count: f64| if count > 0.0 { count * self.ns_per(unit, device) } else { 0.0 };
        let arithmetic: f64 =
            needs.operations.iter().map(|(&unit, &count)| time(unit, count)).sum();
        let weights = time(Unit::byte_among(self.weight_bytes), needs.weights);
        let traffic = time(Unit::byte_among(needs.traffic), needs.traffic);
        arithmetic.max(weights + traffic).max(device.info().rates.launch_ns)
    }

    fn ns_per(&self, unit: Unit, device: &Device) -> f64 {
        let (dispatcher, name) = (self.dispatcher, unit.to_string());
        let measure =
            |own| measured(dispatcher, device, &name, || unit.probe(dispatcher, device, own));
        let record = recorded(dispatcher, device, &name).or_else(|| self.quieten.map(measure));
        let ns = record.and_then(|record| Some(record.winner()?.time?.ns));
        let Some(ns) = ns else { return unit.guessed_ns(device.rates()) };
        match unit {
            // Their probes also make each operand, and add up the results.
            Unit::Unary(_, dtype) | Unit::Binary(_, dtype) => {
                (ns - 2.0 * self.ns_per(Unit::Plain(dtype), device)).max(ns / 2.0)
            }
            _ => ns,
        }
    }
}

/// The record of the probe with this `name`.
fn recorded(dispatcher: &Dispatcher, device: &Device, name: &str) -> Option<Arc<TuningRecord>> {
    dispatcher.cache.load(device.info(), &format!("rate/{name}"))
}

/// The same, made anew. `probe` gives the time, and whether no run disturbed it.
fn measured(
    dispatcher: &Dispatcher,
    device: &Device,
    name: &str,
    probe: impl FnOnce() -> Result<(f64, bool), PlanningError>,
) -> Arc<TuningRecord> {
    let (start, cache, key) = (Instant::now(), &dispatcher.cache, format!("rate/{name}"));
    let is_due = &|| start.elapsed() > WAIT;
    let _alone = dispatcher.measuring.lock(Interrupt { is_due, ..Interrupt::NEVER });
    let mut record = TuningRecord::settled(&Sizes::default(), Stop::Finished);
    let probed = probe().ok();
    let won = |&(ns, _): &(f64, bool)| {
        CandidateRecord::won(name.to_owned(), Timing { ns, clock: Clock::Wall })
    };
    record.candidates.extend(probed.iter().map(won));
    match probed {
        Some((_, true)) => cache.store(device.info(), &key, record),
        _ => cache.note(device.info(), &key, record),
    }
}
