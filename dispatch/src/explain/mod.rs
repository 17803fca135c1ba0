//! Explanations: a program's regions, their arms, and what its plan chose, as plain data.

mod text;

use std::collections::BTreeMap;
use std::sync::Arc;

use pleach_graph::{Backing, Dag, DeviceKind, Gate, Sizes};
use pleach_kernel::Compiled;
use serde::{Serialize, Serializer};

use crate::flow::{Step, Wire};
use crate::plan::Plan;
use crate::select::{Choice, Decision, Pick, Standing};
use crate::site::{Optimized, Site, adopted_in, piece_count};
use crate::table::Table;
use crate::{Dispatcher, Error, MemoryRecord, TuningRecord};

/// What a program does, and why. It prints as text, and serialises to JSON.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The regions, in the order in which they run.
    pub regions: Vec<RegionReport>,
    /// Why values go through memory between regions, where a fusion was tried.
    pub refusals: Vec<String>,
    /// The adopted kernels whose patterns match nowhere.
    pub unmatched: Vec<UnmatchedReport>,
    /// The plan, if there is one yet for the kernels that are adopted now.
    pub plan: Option<PlanReport>,
    /// The engine's memory records, oldest first.
    pub memory: Vec<MemoryRecord>,
    /// The rewritten graph in the text form, without the elements of large constants.
    pub graph: String,
}

/// An adopted kernel whose pattern matches nowhere in a program.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct UnmatchedReport {
    /// Its name.
    pub kernel: String,
    /// The place that comes nearest, and the first difference there.
    pub why: String,
}

/// A plan in figures.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlanReport {
    /// The values of the named dimensions that it was made at.
    pub sizes: BTreeMap<String, i64>,
    /// Launches per run.
    pub launches: usize,
    /// The memory that one run works in, outputs included, without inputs and weights.
    pub peak_bytes: u64,
}

/// A Branch, or a primitive to which there is no alternative.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RegionReport {
    /// Its ops in brief, such as `add, mul x3, tanh`.
    pub ops: String,
    /// Where its first output was written.
    pub origin: String,
    /// The types of its inputs, weights included.
    pub inputs: Vec<String>,
    /// The types of its outputs.
    pub outputs: Vec<String>,
    /// The regions whose outputs it reads.
    pub reads: Vec<usize>,
    /// Its primitives in the text form, with holes for its weights.
    pub pattern: String,
    /// The ways to compute it. Arm 0 is its primitives.
    pub arms: Vec<ArmReport>,
    /// What the plan runs.
    pub choice: Option<ChoiceReport>,
}

/// What a plan runs for one region.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ChoiceReport {
    /// The region's structure key, as in telemetry.
    pub key: String,
    /// The arm that runs.
    pub arm: usize,
    /// The kind of device that it runs on.
    pub device: DeviceKind,
    /// That device's name.
    pub device_name: String,
    /// The time of the arm's kernels, if all were measured.
    pub time_ns: Option<f64>,
    /// The least time in which the device could compute the region.
    pub floor_ns: f64,
}

/// One way to compute a region.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ArmReport {
    /// What must hold for it to run.
    #[serde(serialize_with = "as_text")]
    pub gate: Gate,
    /// How many kernels it has.
    pub kernel_count: usize,
    /// The names of the adopted kernels among them.
    pub adopted: Vec<String>,
    /// How it stands on each device that the plan considered.
    pub standings: Vec<StandingReport>,
}

/// How one arm stands on one device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StandingReport {
    /// The kind of device.
    pub device: DeviceKind,
    /// The device's name.
    pub device_name: String,
    /// Whether this is what the plan runs.
    pub chosen: bool,
    /// The time of its kernels, if all were measured.
    pub time_ns: Option<f64>,
    /// Why it has no kernels here: it was refused, is behind on its floor, or was not weighed.
    pub dismissal: Option<String>,
    /// Its kernels, in order.
    pub kernels: Vec<KernelReport>,
}

/// One kernel of an arm, on one device.
#[derive(Clone, Serialize)]
#[non_exhaustive]
pub struct KernelReport {
    /// Its ops in brief.
    pub ops: String,
    /// The schedule that runs or would, or the adopted kernel.
    pub name: String,
    /// Whether that is the plain fallback.
    pub generic: bool,
    /// The least time in which the device could run it.
    pub floor_ns: f64,
    /// Its tuning.
    pub record: Option<Arc<TuningRecord>>,
    #[serde(skip)]
    compiled: Option<Arc<dyn Compiled>>,
}

impl KernelReport {
    /// Its WGSL or assembly, if it is compiled, as the kernels of a plan are.
    pub fn code(&self) -> Option<String> {
        self.compiled.as_ref().map(|compiled| compiled.code())
    }

    fn new(pick: &Pick) -> Self {
        Self {
            ops: pick.structure.fingerprint().summary.clone(),
            name: pick.source(&pick.schedule().name).to_owned(),
            generic: pick.schedule().generic,
            floor_ns: pick.floor_ns,
            record: pick.record.clone(),
            compiled: pick.compiled().cloned(),
        }
    }
}

impl std::fmt::Debug for KernelReport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("KernelReport");
        fields.field("ops", &self.ops).field("name", &self.name).finish_non_exhaustive()
    }
}

impl Explanation {
    /// The regions that have more than one arm.
    pub fn branches(&self) -> impl Iterator<Item = &RegionReport> {
        self.regions.iter().filter(|region| region.arms.len() > 1)
    }

    /// The kernels that the plan runs, in order.
    pub fn kernels(&self) -> impl Iterator<Item = &KernelReport> {
        self.regions.iter().flat_map(RegionReport::kernels)
    }

    /// Adds why each kernel in `table` that `optimized` does not offer has no place in `source`.
    pub(crate) fn with_unmatched(
        mut self,
        source: &Dag,
        optimized: &Optimized,
        table: &Table,
    ) -> Result<Self, Error> {
        let entries = table.entries.values().filter(|entry| !optimized.offers(entry.id));
        let templates: Vec<_> = entries.clone().map(|entry| &*entry.kernel.template).collect();
        for (entry, near_miss) in entries.zip(pleach_fusion::near_misses(source, &templates)?) {
            let not_offered = || {
                "it matches, but is not offered: fusion is off, or the match cannot be cut out"
                    .into()
            };
            let why = near_miss.map_or_else(not_offered, |near_miss| near_miss.to_string());
            self.unmatched.push(UnmatchedReport { kernel: entry.kernel.name().into(), why });
        }
        Ok(self)
    }

    pub(crate) fn new(
        dispatcher: &Dispatcher,
        optimized: &Optimized,
        plan: Option<&Plan>,
    ) -> Result<Self, Error> {
        let sites = &optimized.sites.steps;
        let makers: Vec<usize> = sites
            .iter()
            .enumerate()
            .flat_map(|(site, step)| step.outputs.clone().map(move |_| site))
            .collect();
        let regions = sites.iter().enumerate().map(|(site, step)| {
            RegionReport::new(
                step,
                &makers,
                plan.map(|plan| (&plan.choices[site], &plan.request.sizes)),
            )
        });
        Ok(Self {
            regions: regions.collect(),
            refusals: optimized.refusals.iter().map(ToString::to_string).collect(),
            unmatched: Vec::new(),
            plan: plan.map(PlanReport::new).transpose()?,
            memory: dispatcher.memory_records.lock().iter().cloned().collect(),
            graph: optimized.dag.abridged().to_string(),
        })
    }
}

impl PlanReport {
    fn new(plan: &Plan) -> Result<Self, Error> {
        let sizes = &plan.request.sizes;
        Ok(Self {
            sizes: sizes.iter().map(|(name, size)| (name.to_string(), size)).collect(),
            launches: plan.count_launches()?,
            peak_bytes: plan.layout.peak_bytes(sizes),
        })
    }
}

impl RegionReport {
    /// The arm that runs, if it was measured; `None` while the region is untuned.
    pub fn winner(&self) -> Option<&ArmReport> {
        self.choice
            .as_ref()
            .filter(|choice| choice.time_ns.is_some())
            .map(|choice| &self.arms[choice.arm])
    }

    /// The kernels that the plan runs for it, in order.
    pub fn kernels(&self) -> impl Iterator<Item = &KernelReport> {
        let standings = self.arms.iter().flat_map(|arm| &arm.standings);
        standings.filter(|standing| standing.chosen).flat_map(|standing| &standing.kernels)
    }

    fn new(step: &Step<Site>, makers: &[usize], planned: Option<(&Choice, &Sizes)>) -> Self {
        let (site, region) = (&step.work, &step.work.region);
        let reads = step.inputs.iter().filter_map(|wire| match wire {
            Wire::Made(value) => Some(makers[*value]),
            _ => None,
        });
        let arms = site.arms().iter().enumerate().map(|(position, arm)| ArmReport {
            gate: arm.gate.clone(),
            kernel_count: piece_count(arm),
            adopted: adopted_in(arm).filter_map(name_of).collect(),
            standings: planned.map_or_else(Vec::new, |(choice, _)| {
                let is_chosen = |decision: &Decision| {
                    decision.device == choice.decision().device && position == choice.arm()
                };
                choice
                    .decisions
                    .iter()
                    .map(|decision| StandingReport::new(decision, position, is_chosen(decision)))
                    .collect()
            }),
        });
        let choice = planned.map(|(choice, sizes)| {
            let (decision, device) = (choice.decision(), &choice.decision().device);
            ChoiceReport {
                key: region.key(sizes),
                arm: choice.arm(),
                device: device.kind(),
                device_name: device.name().into(),
                time_ns: decision.leader().and_then(Standing::measured_ns),
                floor_ns: device.floor_ns(region.work(sizes)),
            }
        });
        Self {
            ops: region.fingerprint().summary.clone(),
            origin: site.origin.to_string(),
            inputs: region.input_types().map(ToString::to_string).collect(),
            outputs: region.output_types().map(ToString::to_string).collect(),
            reads: reads.collect::<std::collections::BTreeSet<_>>().into_iter().collect(),
            pattern: region.body().to_string(),
            arms: arms.collect(),
            choice,
        }
    }
}

impl StandingReport {
    fn new(decision: &Decision, arm: usize, chosen: bool) -> Self {
        let standing = &decision.standings[arm];
        Self {
            device: decision.device.kind(),
            device_name: decision.device.name().into(),
            chosen,
            time_ns: standing.measured_ns(),
            dismissal: match standing {
                Standing::Ready(_) => None,
                Standing::Behind { floor_ns } => {
                    Some(format!("behind: it takes at least {}", text::Time(*floor_ns)))
                }
                Standing::Refused { why, .. } => Some(format!("refused: {why}")),
                Standing::Unweighed => Some("not weighed".into()),
            },
            kernels: standing.picks().iter().map(|pick| KernelReport::new(pick)).collect(),
        }
    }
}

fn name_of(backing: &Backing) -> Option<String> {
    match backing {
        Backing::Generated => None,
        Backing::Adopted { name, .. } => Some(name.to_string()),
    }
}

fn as_text<S: Serializer>(gate: &Gate, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(gate)
}
