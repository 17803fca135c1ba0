//! What one run of a plan amounts to in the telemetry feed.
//!
//! A region that runs as one kernel is one dispatch, with every arm among its candidates. One that
//! runs as several has a dispatch for each, and one for the whole only if an adopted kernel competed.

use std::sync::Arc;
use std::time::Duration;

use pleach_fusion::Fusion;
use pleach_graph::{BinaryOp, Dag, Op, OpClass, ReduceOp, Sizes, Type, UnaryOp};
use pleach_telemetry::recording::{self, PlanCounter, Recorder};
use pleach_telemetry::{Hardware, Implementation, Mode, Reason};
use xxhash_rust::xxh3::xxh3_64;

use crate::plan::Plan;
use crate::select::{Choice, Means, Pick, Standing};
use crate::site::Site;
use crate::structure::Structure;
use crate::{Device, Settings};

/// A winner this many times slower than its floor is a miss,
const FAR_ABOVE_FLOOR: f64 = 4.0;
/// if the gap is also at least this long. Below it, the floor is too rough a guide.
const NOTABLE_GAP_NS: f64 = 20e3;

pub(crate) fn register(
    recorder: &Recorder,
    plan: &Plan,
    settings: &Settings,
    label: Option<&str>,
) -> PlanCounter {
    if recorder.mode() == Mode::Off {
        return PlanCounter::default();
    }
    let sizes = &plan.request.sizes;
    let mut entries = Entries { sizes, label, sites: Vec::new(), operands: Vec::new() };
    for (site, choice) in plan.optimized.sites.steps.iter().zip(&plan.choices) {
        entries.add_site(&site.work, choice, settings.fusion);
    }
    let Entries { sites, operands, .. } = entries;
    let names: Vec<Arc<str>> = sizes.iter().map(|(name, _)| name.clone()).collect();
    recorder.register(sites, move |site, values| {
        let sizes: Sizes =
            names.iter().cloned().zip(values.iter().map(|&value| value as i64)).collect();
        let shapes = operands[site].iter().filter_map(|ty| ty.shape.evaluate(&sizes));
        shapes.map(|shape| shape.iter().map(|&size| size as u64).collect()).collect()
    })
}

struct Entries<'a> {
    sizes: &'a Sizes,
    label: Option<&'a str>,
    sites: Vec<recording::Site>,
    operands: Vec<Vec<Type>>,
}

/// A structure, and the kernels that compute it.
#[derive(Clone, Copy)]
struct Subject<'a> {
    structure: &'a Structure,
    device: &'a Device,
    picks: &'a [Arc<Pick>],
}

impl Entries<'_> {
    fn add_site(&mut self, site: &Site, choice: &Choice, fusion: Fusion) {
        let decision = choice.decision();
        let whole =
            Subject { structure: &site.region, device: &decision.device, picks: decision.picks() };
        if whole.picks.iter().all(|pick| matches!(pick.means, Means::Idle)) {
            return;
        }
        let arms = || {
            choice.decisions.iter().flat_map(|decision| &decision.standings).map(Standing::picks)
        };
        if whole.picks.len() == 1 || arms().flatten().any(|pick| pick.entry().is_some()) {
            let rivals = arms().filter_map(|picks| {
                Some(Subject { device: &picks.first()?.device, picks, ..whole })
            });
            self.add_dispatch(whole, rivals);
        }
        for (position, pick) in whole.picks.iter().enumerate() {
            let part = Subject {
                structure: &pick.structure,
                picks: &whole.picks[position..=position],
                ..whole
            };
            if whole.picks.len() > 1 {
                self.add_dispatch(part, [part].into_iter());
            }
            if let Some((reason, why)) = shortcoming(pick) {
                self.add_miss(if whole.picks.len() > 1 { part } else { whole }, reason, why);
            }
        }
        if whole.picks.len() > 1 && whole.picks.iter().all(|pick| pick.entry().is_none()) {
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
        let mut site = recording::Site::dispatch(
            subject.structure.key(self.sizes),
            subject.winner(),
            subject.hardware(),
        );
        for (implementation, ns) in rivals.flat_map(Subject::candidates) {
            site = site.candidate(implementation, ns.map(duration));
        }
        self.add(site, subject);
    }

    fn add_miss(&mut self, subject: Subject<'_>, reason: Reason, why: &str) {
        let site = recording::Site::miss(
            subject.structure.key(self.sizes),
            subject.winner(),
            subject.hardware(),
            reason,
        );
        self.add(site.explanation(why), subject);
    }

    fn add(&mut self, site: recording::Site, subject: Subject<'_>) {
        let Subject { structure, device, .. } = subject;
        let constant = &structure.outline.constant;
        let site = site
            .pattern(structure.body().to_string())
            .constant_operands((0..constant.len()).filter(|&input| constant[input]))
            .measured(subject.measured_ns().map(duration))
            .floor(duration(device.floor_ns(structure.work(self.sizes))));
        self.sites.push(match self.label {
            Some(label) => site.label(label),
            None => site,
        });
        self.operands.push(structure.input_types().cloned().collect());
    }
}

fn shortcoming(pick: &Pick) -> Option<(Reason, &'static str)> {
    let is_slow =
        |ns: f64| ns > pick.floor_ns * FAR_ABOVE_FLOOR && ns > pick.floor_ns + NOTABLE_GAP_NS;
    match pick.means {
        Means::Host => Some((Reason::GenericSchedule, "the op's reference function ran")),
        _ if pick.schedule().generic => {
            Some((Reason::GenericSchedule, "no other schedule covers it"))
        }
        _ if is_slow(pick.time()?.ns) => {
            Some((Reason::AboveFloor, "the fastest kernel is far above the floor"))
        }
        _ => None,
    }
}

impl Subject<'_> {
    fn hardware(self) -> Hardware {
        Hardware::new(&self.device.info().name, &self.device.info().driver)
    }

    fn measured_ns(self) -> Option<f64> {
        self.picks.iter().map(|pick| Some(pick.time()?.ns)).sum()
    }

    fn winner(self) -> Implementation {
        self.implementation(self.picks.iter().map(|pick| (&**pick, &*pick.schedule().name)))
    }

    /// Each timed schedule of a single kernel, or several kernels as one.
    fn candidates(self) -> Vec<(Implementation, Option<f64>)> {
        match self.picks {
            [pick] if pick.time().is_some() => {
                let records = pick.record.iter().flat_map(|record| &record.candidates);
                let timed = records.filter_map(|record| Some((&*record.name, record.time?.ns)));
                timed
                    .map(|(name, ns)| {
                        (self.implementation([(&**pick, name)].into_iter()), Some(ns))
                    })
                    .collect()
            }
            _ => vec![(self.winner(), self.measured_ns())],
        }
    }

    fn implementation<'a>(
        self,
        kernels: impl Iterator<Item = (&'a Pick, &'a str)>,
    ) -> Implementation {
        let (mut sources, mut revisions) = (indexmap::IndexSet::new(), String::new());
        for (pick, candidate) in kernels {
            sources.insert(pick.source(candidate));
            let revision = pick.entry().map_or(self.device.info().revision.into(), |entry| {
                entry.kernel.revision().unwrap_or(0)
            });
            revisions += &format!("{candidate}@{revision};");
        }
        let types = self.structure.input_types().chain(self.structure.output_types());
        let dtypes = types.map(|ty| format!("{:?}", ty.dtype));
        let (source, op) = (Vec::from_iter(sources).join(" + "), op_kind(self.structure.body()));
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
