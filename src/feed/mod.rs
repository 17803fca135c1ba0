//! What one run of a plan amounts to in the telemetry feed.
//!
//! A region that runs as one kernel is one dispatch, with every arm among its candidates. One that
//! runs as several has a dispatch for each, and one for the whole only if an adopted kernel competed.

mod samples;

use std::sync::Arc;
use std::time::Duration;

use pleach_dispatch::{Candidates, Decision, Implementation::Host, Selection, Standing};
use pleach_dispatch::{Identity, identity};
use pleach_fusion::Fusion;
use pleach_fusion::flow::{Region, Regions, Signature};
use pleach_graph::{BinaryOp, Dag, Op, OpClass, ReduceOp, Sizes, Type, UnaryOp};
use pleach_plan::Device;
use pleach_telemetry::recording::{self, LiveTime, PlanCounter, Recorder};
use pleach_telemetry::{Hardware, Implementation, Mode, Reason};
use xxhash_rust::xxh3::xxh3_64;

use self::samples::FIRST_RUNS;
pub(crate) use self::samples::{Samples, Sampling};

/// What a plan's runs tell the feed. The default one tells nothing.
#[derive(Default)]
pub(crate) struct PlanFeed {
    pub(crate) counter: PlanCounter,
    pub(crate) samples: Option<Arc<Samples>>,
}

pub(crate) fn register(
    recorder: &Recorder,
    regions: &Regions,
    selection: &Selection,
    sizes: &Sizes,
    fusion: Fusion,
    label: Option<&str>,
) -> PlanFeed {
    if recorder.mode() == Mode::Off {
        return PlanFeed::default();
    }
    let mut entries = Entries { sizes, label, entries: vec![], operands: vec![], timed: vec![] };
    for (position, (region, all)) in regions.iter().zip(&selection.decisions).enumerate() {
        entries.add_region(region, selection.taken(position), all, fusion);
    }
    let Entries { entries, operands, timed, .. } = entries;
    let kernels = (0..selection.decisions.len()).flat_map(|own| selection.taken(own).kernels());
    let samples = Arc::new(Samples::new(launched(kernels)));
    let names: Vec<Arc<str>> = sizes.iter().map(|(name, _)| name.clone()).collect();
    let shapes = move |entry: usize, values: &[u64]| {
        let sizes: Sizes =
            names.iter().cloned().zip(values.iter().map(|&value| value as i64)).collect();
        let shapes = operands[entry].iter().filter_map(|ty| ty.shape.evaluate(&sizes));
        shapes.map(|shape| shape.iter().map(|&size| size as u64).collect()).collect()
    };
    let live = Arc::clone(&samples);
    let counter = recorder.register(entries, shapes, move || live_times(&live, &timed));
    PlanFeed { counter, samples: Some(samples) }
}

fn launched<'a>(
    kernels: impl IntoIterator<Item = &'a Arc<Candidates>>,
) -> impl Iterator<Item = Identity> {
    let busy = kernels.into_iter().filter(|kernel| !kernel.signature.is_idle());
    busy.map(|kernel| identity(&kernel.signature, &kernel.device))
}

/// The kernels whose times add up to an entry's.
struct Timed {
    kernels: Vec<Identity>,
    /// Whether the tuner has a time for them, which is better than that of a cold run.
    is_tuned: bool,
}

fn live_times(samples: &Samples, entries: &[Timed]) -> Vec<Option<LiveTime>> {
    let (runs, medians) = (samples.timed_runs(), samples.medians());
    let run_ns: u64 = medians.values().map(|median| median.ns * median.launches).sum();
    let of = |Timed { kernels, is_tuned }: &Timed| {
        let parts: Vec<_> = kernels.iter().map(|id| medians.get(id)).collect::<Option<_>>()?;
        let ns: u64 = parts.iter().map(|part| part.ns).sum();
        let executions = parts.iter().map(|part| part.launches).min()?;
        let floor_ns = if let [only] = parts[..] { Some(only.floor_ns) } else { None };
        let share = (ns * executions) as f64 / run_ns as f64;
        (runs >= if *is_tuned { FIRST_RUNS } else { 1 }).then_some(LiveTime {
            ns,
            floor_ns,
            runs,
            share,
        })
    };
    entries.iter().map(of).collect()
}

struct Entries<'a> {
    sizes: &'a Sizes,
    label: Option<&'a str>,
    entries: Vec<recording::Entry>,
    operands: Vec<Vec<Type>>,
    timed: Vec<Timed>,
}

/// A signature, and the kernels that compute it.
#[derive(Clone, Copy)]
struct Subject<'a> {
    signature: &'a Signature,
    device: &'a Device,
    kernels: &'a [Arc<Candidates>],
}

impl Entries<'_> {
    fn add_region(
        &mut self,
        region: &Region,
        decision: &Decision,
        all: &[Decision],
        fusion: Fusion,
    ) {
        let whole = Subject {
            signature: &region.signature,
            device: &decision.device,
            kernels: decision.kernels(),
        };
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
            entry = entry.candidate(implementation, ns.map(duration));
        }
        self.add(entry, subject);
    }

    fn add_miss(&mut self, subject: Subject<'_>, reason: Reason, why: &str) {
        let entry = recording::Entry::miss(
            subject.signature.key(self.sizes),
            subject.winner(),
            subject.hardware(),
            reason,
        );
        self.add(entry.explanation(why), subject);
    }

    fn add(&mut self, entry: recording::Entry, subject: Subject<'_>) {
        let Subject { signature, device, .. } = subject;
        let constant = signature.constant();
        let entry = entry
            .ops(signature.summary())
            .pattern(signature.body().to_string())
            .constant_operands((0..constant.len()).filter(|&input| constant[input]))
            .measured(subject.measured_ns().map(duration))
            .floor(duration(device.floor_ns(signature.work(self.sizes))));
        self.entries.push(match self.label {
            Some(label) => entry.label(label),
            None => entry,
        });
        self.operands.push(signature.input_types().cloned().collect());
        let is_tuned = subject.measured_ns().is_some();
        self.timed.push(Timed { kernels: launched(subject.kernels).collect(), is_tuned });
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

impl Subject<'_> {
    fn hardware(self) -> Hardware {
        Hardware::new(&self.device.info().name, &self.device.info().driver)
    }

    fn measured_ns(self) -> Option<f64> {
        self.kernels.iter().map(|kernel| Some(kernel.time()?.ns)).sum()
    }

    fn winner(self) -> Implementation {
        self.implementation(self.kernels.iter().map(|kernel| (&**kernel, &*kernel.schedule().name)))
    }

    /// Each timed schedule of a single kernel, or several kernels as one.
    fn candidates(self) -> Vec<(Implementation, Option<f64>)> {
        match self.kernels {
            [kernel] if kernel.time().is_some() => {
                let records = kernel.record.iter().flat_map(|record| &record.candidates);
                let timed = records.filter_map(|record| Some((&*record.name, record.time?.ns)));
                timed
                    .map(|(name, ns)| {
                        (self.implementation([(&**kernel, name)].into_iter()), Some(ns))
                    })
                    .collect()
            }
            _ => vec![(self.winner(), self.measured_ns())],
        }
    }

    fn implementation<'a>(
        self,
        chosen: impl Iterator<Item = (&'a Candidates, &'a str)>,
    ) -> Implementation {
        let (mut sources, mut revisions) = (indexmap::IndexSet::new(), String::new());
        for (kernel, candidate) in chosen {
            sources.insert(kernel.source(candidate));
            let revision = kernel.entry().map_or(self.device.info().revision.into(), |entry| {
                entry.kernel.revision().unwrap_or(0)
            });
            revisions += &format!("{candidate}@{revision};");
        }
        let dtypes = self.signature.operand_types().map(|ty| format!("{:?}", ty.dtype));
        let (source, op) = (Vec::from_iter(sources).join(" + "), op_kind(self.signature.body()));
        Implementation::new(
            &self.device.info().backend,
            op,
            dtypes,
            source,
            xxh3_64(revisions.as_bytes()) >> 11,
        )
    }
}

fn duration(ns: f64) -> Duration {
    Duration::from_nanos(ns as u64)
}

/// The name that schema 2 has for `body`, if it is one op that has a name there.
/// Its remainder is floored, so ours has none, and its `Gather` takes single elements.
fn op_kind(body: &Dag) -> String {
    use {BinaryOp::*, UnaryOp::*};
    let is_work = |op: &&Op| op.class() != OpClass::Source && !matches!(op, Op::Reshape(_));
    let ops: Vec<&Op> = body.nodes().map(|(_, node)| &node.op).filter(is_work).take(2).collect();
    match ops[..] {
        [
            Op::Unary(
                op @ (Neg | Abs | Sqrt | Tanh | Exp | Log | Sin | Cos | Floor | Ceil | Round | Erf),
            ),
        ] => format!("{op:?}Elementwise"),
        [Op::Binary(op @ (Add | Sub | Mul | Div | Pow))] => format!("{op:?}Elementwise"),
        [Op::Reduce { op: op @ (ReduceOp::Sum | ReduceOp::Max | ReduceOp::Min), .. }] => {
            format!("{op:?}Reduce")
        }
        [Op::Binary(Max)] => "MaximumElementwise".into(),
        [Op::Binary(Min)] => "MinimumElementwise".into(),
        [Op::Binary(Eq)] => "EqualElementwise".into(),
        [Op::Binary(Ne)] => "NotEqualElementwise".into(),
        [Op::Binary(Lt)] => "LessElementwise".into(),
        [Op::Binary(Le)] => "LessEqualElementwise".into(),
        [Op::MatMul] => "MatMul".into(),
        [Op::Cast(_)] => "Cast".into(),
        [Op::Select] => "Where".into(),
        [Op::Gather { .. }] => "IndexSelect".into(),
        [Op::Concat { .. }] => "Concat".into(),
        [Op::Pad { .. }] => "Pad".into(),
        [Op::Scan { op: ReduceOp::Sum, .. }] => "CumSum".into(),
        [Op::UpdateSlice { .. }] => "WriteSlice".into(),
        [Op::Permute(_) | Op::Slice { .. } | Op::Broadcast(_)] => "Copy".into(),
        _ => "RuntimeFused".into(),
    }
}
