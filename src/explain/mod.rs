//! What [`Program::explain`](crate::Program::explain) gives: a program's regions, their arms, and
//! what its plan chose, as plain data.

mod gather;
mod text;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use pleach_dispatch::{CandidateRecord, Outcome, Stop, TuningRecord};
use pleach_graph::{DeviceKind, Gate};
use pleach_kernel::Compiled;
use serde::{Serialize, Serializer};

pub use crate::shared::MemoryRecord;

/// What a program does, and why. It prints as text, and serialises to JSON.
#[derive(Clone, Debug, Default, Serialize)]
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
    /// Launches per run, where each branch and each loop counts once.
    pub launches: usize,
    /// The memory that one run works in, outputs included, without inputs and weights.
    pub peak_bytes: u64,
    /// What a run does, a line for each transfer and launch. The wording may change.
    pub steps: String,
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
}

fn as_text<S: Serializer>(gate: &Gate, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(gate)
}
