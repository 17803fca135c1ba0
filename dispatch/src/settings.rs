//! The choices that users make for an engine and for a program.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use pleach_fusion::Fusion;
use pleach_graph::DeviceKind;

/// Where programs run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// Each node where it is fastest, transfers counted. Software adapters are left out.
    #[default]
    Auto,
    /// On the CPU.
    Cpu,
    /// On the engine's GPUs, a software one too, and never on the CPU.
    Wgpu,
}

impl Placement {
    #[doc(hidden)]
    pub fn allows(self, kind: DeviceKind) -> bool {
        match self {
            Self::Auto => true,
            Self::Cpu => kind == DeviceKind::Cpu,
            Self::Wgpu => kind == DeviceKind::Wgpu,
        }
    }
}

/// When candidates are measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TuningMode {
    /// When that costs no request much: for a moment at the first run in a size bucket, and then on
    /// another thread, within a tenth of the time that the runs take. Preparing tunes at once.
    #[default]
    Adaptive,
    /// Before the first run at each size bucket.
    Blocking,
    /// On another thread: the first run answers at once, and the better plan is swapped in.
    Background,
    /// Never: choices come from the cache, and then from the cost model.
    Off,
}

/// How much of each tuning is kept, for `Program::explain` in this process
/// and in later ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Records {
    /// Only what later runs need: the winner, and the candidates that must not run.
    Off,
    /// Every candidate, with its time and outcome.
    #[default]
    Basic,
    /// Also the WGSL or assembly of those that were compiled, as text that is never run.
    WithCode,
}

/// How candidates are measured.
///
/// ```
/// # use pleach_dispatch::{Tuning, TuningMode};
/// # use std::time::Duration;
/// let tuning = Tuning::new(TuningMode::Background).budget(Duration::from_secs(60));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Tuning {
    #[doc(hidden)]
    pub mode: TuningMode,
    #[doc(hidden)]
    pub budget: Option<Duration>,
    pub(crate) min_samples: usize,
    pub(crate) max_samples: usize,
    pub(crate) patience: usize,
    pub(crate) near_floor: Option<f64>,
    pub(crate) exhaustive: bool,
    pub(crate) search: bool,
    pub(crate) records: Records,
    pub(crate) progress: Option<Reporter>,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            mode: TuningMode::default(),
            budget: Some(Duration::from_secs(15)),
            min_samples: 3,
            max_samples: 9,
            patience: 3,
            near_floor: Some(1.05),
            exhaustive: false,
            search: false,
            records: Records::default(),
            progress: None,
        }
    }
}

impl Tuning {
    /// The default settings, in `mode`.
    pub fn new(mode: TuningMode) -> Self {
        Self { mode, ..Self::default() }
    }

    /// The time after which a plan's remaining regions are left to the cost model: 15 s by default,
    /// and no limit with `None`. A region that is being measured is finished.
    pub fn budget(self, budget: impl Into<Option<Duration>>) -> Self {
        Self { budget: budget.into(), ..self }
    }

    /// How often every candidate is timed, and how often those that are close: 3 and 9 by default.
    /// Kernels that take tens of milliseconds are timed less often.
    pub fn samples(self, least: usize, most: usize) -> Self {
        Self { min_samples: least.max(1), max_samples: most.max(least).max(1), ..self }
    }

    /// After how many losses in a row the rest of a group of candidates is skipped: 3 by default.
    pub fn patience(self, losses: usize) -> Self {
        Self { patience: losses.max(1), ..self }
    }

    /// A candidate within this factor of the floor ends the search: 1.05 by default, and never
    /// with `None`.
    pub fn near_floor(self, factor: impl Into<Option<f64>>) -> Self {
        Self { near_floor: factor.into(), ..self }
    }

    /// Whether to time every candidate of every arm equally often. The budget still applies.
    pub fn exhaustive(self, exhaustive: bool) -> Self {
        Self { exhaustive, ..self }
    }

    /// Whether to go on to a wide search of schedules and cuts, and to confirm each choice in runs of
    /// the whole plan. It takes several times as long, so set a [budget](Self::budget) to match.
    pub fn search(self, search: bool) -> Self {
        Self { search, ..self }
    }

    /// How much of each tuning is kept.
    pub fn records(self, records: Records) -> Self {
        Self { records, ..self }
    }

    /// Calls `report` as tuning goes on. It is not called for a plan that needs none.
    pub fn progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Reporter(Arc::new(report))), ..self }
    }
}

impl From<TuningMode> for Tuning {
    fn from(mode: TuningMode) -> Self {
        Self::new(mode)
    }
}

/// How far the tuning of one plan has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The regions that are decided.
    pub done: usize,
    /// All the regions.
    pub total: usize,
}

/// The settings of an engine, or of one of its programs.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the engine's builder documents them")]
pub struct Settings {
    pub placement: Placement,
    pub fusion: Fusion,
    pub tuning: Tuning,
    /// Whether a faulty generated kernel is an error, and not just a candidate that loses.
    pub strict: bool,
    /// Whether to tune as if other weights pushed the program's own out of the caches.
    pub is_part_of_a_large_model: bool,
}

/// The user's function that is told of progress.
#[derive(Clone)]
pub(crate) struct Reporter(pub(crate) Arc<dyn Fn(Progress) + Send + Sync>);

impl fmt::Debug for Reporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Reporter")
    }
}
