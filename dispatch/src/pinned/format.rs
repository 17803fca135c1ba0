//! The stored form of pinned plans: versioned JSON.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::misfit;
use crate::PlanningError;

pub(super) const VERSION: u32 = 1;

/// The choices of a program's plans.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedFile {
    /// The version of this format.
    pub(super) pleach_plans: u32,
    /// The release that wrote them. The first did not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) release: Option<String>,
    pub(super) devices: Vec<PinnedDevice>,
    /// The kernels that were on offer. Even one that lost may have shaped the regions.
    pub(super) adopted: Vec<PinnedAdoption>,
    /// One for each size bucket.
    pub plans: Vec<PinnedPlan>,
}

/// What every version starts with.
#[derive(Deserialize)]
struct Heading {
    pleach_plans: u32,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PinnedDevice {
    /// Its place among the engine's devices, by which the plans name it.
    pub(super) position: usize,
    pub(super) backend: String,
    pub(super) name: String,
    pub(super) driver: String,
    pub(super) configuration: String,
    pub(super) revision: u32,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PinnedAdoption {
    pub(super) name: String,
    pub(super) revision: Option<String>,
}

/// The choices of one plan.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedPlan {
    /// The block of the program that it is for.
    #[serde(default, skip_serializing_if = "is_first")]
    pub block: usize,
    pub(super) sizes: BTreeMap<String, i64>,
    pub(super) inputs_on_gpus: Vec<(usize, usize)>,
    pub(super) inputs_stay: bool,
    pub(super) outputs_stay: bool,
    /// Those that were considered.
    pub(super) devices: Vec<usize>,
    pub(super) regions: Vec<PinnedRegion>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PinnedRegion {
    pub(super) device: usize,
    pub(super) arm: usize,
    pub(super) kernels: Vec<PinnedKernel>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PinnedKernel {
    pub(super) ops: String,
    pub(super) key: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) adopted: Option<String>,
    pub(super) schedule: String,
    /// The sizes at which the schedule was offered, where they are not the plan's.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) tuned_at: BTreeMap<String, i64>,
}

fn is_first(block: &usize) -> bool {
    *block == 0
}

impl FromStr for PinnedFile {
    type Err = PlanningError;

    fn from_str(text: &str) -> Result<Self, PlanningError> {
        let text = &pleach_graph::without_mark(text);
        let malformed = |error| misfit(format!("the text is not in their format: {error}"));
        match serde_json::from_str::<Heading>(text).map_err(malformed)?.pleach_plans {
            VERSION => serde_json::from_str(text).map_err(malformed),
            other => Err(misfit(format!("their format is version {other}, not {VERSION}"))),
        }
    }
}

impl fmt::Display for PinnedFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", serde_json::to_string_pretty(self).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Display for PinnedDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { position, backend, name, driver, configuration, revision } = self;
        write!(f, "{name} (device {position}, {backend}, driver {driver}, {configuration}, ")?;
        write!(f, "generator {revision})")
    }
}
