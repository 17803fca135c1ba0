//! The stored form of pinned plans: versioned JSON.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::misfit;
use crate::Error;

const VERSION: u32 = 1;

/// The choices of a program's plans: a device, an arm and a schedule everywhere. They hold no
/// weights and no code.
///
/// [`Program::pin_plans`](crate::Program::pin_plans) gives them, and
/// [`ProgramOptions::pinned_plans`](crate::ProgramOptions::pinned_plans) takes them. Store them
/// with `to_string`, and read them back with `parse`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PinnedPlans(Arc<Contents>);

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Contents {
    /// The version of this format.
    pleach_plans: u32,
    pub(super) devices: Vec<PinnedDevice>,
    /// The kernels that were on offer. Even one that lost may have shaped the regions.
    pub(super) adopted: Vec<PinnedAdoption>,
    pub(crate) plans: Vec<PinnedPlan>,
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

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PinnedPlan {
    pub(crate) sizes: BTreeMap<String, i64>,
    pub(super) inputs_on_gpus: Vec<(usize, usize)>,
    pub(super) inputs_stay: bool,
    pub(super) outputs_stay: bool,
    /// Those that were considered.
    pub(crate) devices: Vec<usize>,
    pub(crate) regions: Vec<PinnedRegion>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PinnedRegion {
    pub(crate) device: usize,
    pub(crate) arm: usize,
    pub(crate) kernels: Vec<PinnedKernel>,
}

#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct PinnedKernel {
    pub(crate) ops: String,
    pub(crate) key: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) adopted: Option<String>,
    pub(crate) schedule: String,
    /// The sizes at which the schedule was offered, where they are not the plan's.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) tuned_at: BTreeMap<String, i64>,
}

impl PinnedPlans {
    pub(super) fn new(
        devices: Vec<PinnedDevice>,
        adopted: Vec<PinnedAdoption>,
        plans: Vec<PinnedPlan>,
    ) -> Self {
        Self(Arc::new(Contents { pleach_plans: VERSION, devices, adopted, plans }))
    }

    pub(crate) fn contents(&self) -> &Contents {
        &self.0
    }
}

impl FromStr for PinnedPlans {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim_start_matches('\u{feff}');
        let malformed = |error| misfit(format!("the text is not in their format: {error}"));
        match serde_json::from_str::<Heading>(text).map_err(malformed)?.pleach_plans {
            VERSION => Ok(Self(serde_json::from_str(text).map_err(malformed)?)),
            other => Err(misfit(format!("their format is version {other}, not {VERSION}"))),
        }
    }
}

impl fmt::Display for PinnedPlans {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", serde_json::to_string_pretty(&self.0).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Display for PinnedDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { position, backend, name, driver, configuration, revision } = self;
        write!(f, "{name} (device {position}, {backend}, driver {driver}, {configuration}, ")?;
        write!(f, "generator {revision})")
    }
}
