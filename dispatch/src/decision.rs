//! How the arms of one region stand on one device.

use std::sync::Arc;

use pleach_plan::Device;
use pleach_telemetry::Reason;

use crate::Candidates;

/// How one arm stands.
#[derive(Clone)]
#[allow(missing_docs, reason = "each variant's doc describes its fields")]
pub enum Standing {
    /// It can run, with these candidates for each of its kernel calls.
    Ready(Vec<Arc<Candidates>>),
    /// It cannot take less than this, which is too long.
    Behind { floor_ns: f64 },
    /// It cannot run here, for a reason that may count as a miss.
    Refused { miss: Option<Reason>, why: String },
    /// It was not looked at.
    Unweighed,
}

/// Which arm of a region would run on a device, and why.
#[derive(Clone)]
pub struct Decision {
    /// The device.
    pub device: Device,
    /// By arm. It goes on past the Branch's own if a cut was weighed.
    pub standings: Vec<Standing>,
    pub(crate) winner: Option<usize>,
    /// Whether tuning might change it.
    pub(crate) is_open: bool,
}

impl Standing {
    /// The candidates of its kernel calls, if it can run.
    pub fn kernels(&self) -> &[Arc<Candidates>] {
        if let Self::Ready(kernels) = self { kernels } else { &[] }
    }

    /// The sum of its kernels' times, if all were measured.
    pub fn measured_ns(&self) -> Option<f64> {
        let Self::Ready(kernels) = self else { return None };
        let busy = kernels.iter().filter(|kernel| !kernel.signature.is_idle());
        busy.map(|kernel| Some(kernel.time()?.ns)).sum()
    }

    pub(crate) fn expected_ns(&self) -> f64 {
        self.kernels().iter().map(|kernel| kernel.expected_ns()).sum()
    }

    /// How many of its kernels win wherever they are right.
    pub(crate) fn forced_kernels(&self) -> usize {
        self.kernels().iter().filter_map(|own| own.entry()).filter(|own| own.is_pinned()).count()
    }

    pub(crate) fn refused(miss: impl Into<Option<Reason>>, why: impl Into<String>) -> Self {
        Self::Refused { miss: miss.into(), why: why.into() }
    }
}

impl Decision {
    pub(crate) fn unweighed(device: &Device, arms: usize) -> Self {
        let standings = vec![Standing::Unweighed; arms];
        Self { device: device.clone(), standings, winner: None, is_open: false }
    }

    pub(crate) fn set(&mut self, arm: usize, standing: Standing) {
        self.standings.resize(self.standings.len().max(arm + 1), Standing::Unweighed);
        self.standings[arm] = standing;
    }

    /// The standing of the arm that would run.
    pub fn leader(&self) -> Option<&Standing> {
        Some(&self.standings[self.winner?])
    }

    /// The candidates of that arm's kernel calls.
    pub fn kernels(&self) -> &[Arc<Candidates>] {
        self.leader().map_or(&[], Standing::kernels)
    }

    pub(crate) fn expected_ns(&self) -> f64 {
        self.leader().map_or(f64::INFINITY, Standing::expected_ns)
    }

    pub(crate) fn forced_kernels(&self) -> usize {
        self.leader().map_or(0, Standing::forced_kernels)
    }
}
