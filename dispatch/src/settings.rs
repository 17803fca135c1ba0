//! The choices that users make for an engine and for a program.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use pleach_fusion::Fusion;
use pleach_graph::DeviceKind;
use pleach_kernel::Timing;

use crate::PinnedPlans;
use crate::program::Ranges;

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
    pub(crate) fn allows(self, kind: DeviceKind) -> bool {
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
    /// Before the first run at each size bucket.
    #[default]
    Blocking,
    /// On another thread: the first run answers at once, and the better plan is swapped in.
    Background,
    /// Never: choices come from the cache, and then from the cost model.
    Off,
}

/// How much of each tuning is kept, for [`Program::explain`](crate::Program::explain) in this process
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
    pub(crate) mode: TuningMode,
    pub(crate) budget: Option<Duration>,
    pub(crate) min_samples: usize,
    pub(crate) max_samples: usize,
    pub(crate) patience: usize,
    pub(crate) near_floor: Option<f64>,
    pub(crate) exhaustive: bool,
    pub(crate) records: Records,
    pub(crate) progress: Option<Callback<dyn Fn(Progress) + Send + Sync>>,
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

    /// How much of each tuning is kept.
    pub fn records(self, records: Records) -> Self {
        Self { records, ..self }
    }

    /// Calls `report` as tuning goes on. It is not called for a plan that needs none.
    pub fn progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Callback(Arc::new(report))), ..self }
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

/// How one program is compiled. What is not set here is as in the engine.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ProgramOptions {
    pub(crate) label: Option<String>,
    pub(crate) placement: Option<Placement>,
    pub(crate) fusion: Option<Fusion>,
    pub(crate) tuning: Option<Tuning>,
    pub(crate) observer: Option<Observer>,
    pub(crate) ranges: Ranges,
    pub(crate) max_runs: Option<usize>,
    pub(crate) max_memory: Option<u64>,
    pub(crate) pinned_plans: Option<PinnedPlans>,
    forced: Option<(usize, usize)>,
}

impl ProgramOptions {
    /// Options that change nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The program's name in telemetry.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: Some(label.into()), ..self }
    }

    /// Where the program runs.
    pub fn placement(self, placement: Placement) -> Self {
        Self { placement: Some(placement), ..self }
    }

    /// Which kernels are offered beside the primitives.
    pub fn fusion(self, fusion: Fusion) -> Self {
        Self { fusion: Some(fusion), ..self }
    }

    /// How candidates are measured.
    pub fn tuning(self, tuning: impl Into<Tuning>) -> Self {
        Self { tuning: Some(tuning.into()), ..self }
    }

    /// Shows every launch to `observer`. Launches are then issued one by one, which is slower.
    pub fn observer(self, observer: Observer) -> Self {
        Self { observer: Some(observer), ..self }
    }

    /// The sizes that the named `dimension` may have. Any other is an error, and
    /// [`Program::warm_up`](crate::Program::warm_up) prepares them all. A single size is compiled in.
    pub fn range(mut self, dimension: &str, sizes: RangeInclusive<usize>) -> Self {
        self.ranges.declare(dimension, sizes);
        self
    }

    /// How many runs may be in flight, those that wait their turn among them: 4096 by default.
    /// One more fails with [`Error::TooManyRuns`](crate::Error::TooManyRuns).
    pub fn max_runs(self, runs: usize) -> Self {
        Self { max_runs: Some(runs), ..self }
    }

    /// How many bytes the intermediate values and outputs of the runs in flight may take together.
    /// A run that would pass it fails with [`Error::MemoryLimit`](crate::Error::MemoryLimit).
    pub fn max_memory(self, bytes: u64) -> Self {
        Self { max_memory: Some(bytes), ..self }
    }

    /// Takes these plans and no others. Nothing is tuned, and later adoptions change nothing.
    pub fn pinned_plans(self, plans: PinnedPlans) -> Self {
        Self { pinned_plans: Some(plans), ..self }
    }

    /// For tests: takes this arm and schedule everywhere, each modulo how many there are, unchecked.
    #[doc(hidden)]
    pub fn forced(self, arm: usize, schedule: usize) -> Self {
        Self { forced: Some((arm, schedule)), ..self }
    }
}

/// Sees every launch of a program.
#[derive(Clone, Debug)]
#[must_use]
pub struct Observer {
    pub(crate) timed: bool,
    pub(crate) see: Callback<Sight>,
}

type Sight = dyn Fn(&Observation<'_>) + Send + Sync;

impl Observer {
    /// Calls `see` after each launch is issued, on the thread that runs the program.
    pub fn new(see: impl Fn(&Observation<'_>) + Send + Sync + 'static) -> Self {
        Self { timed: false, see: Callback(Arc::new(see)) }
    }

    /// Also waits for each launch, and times it.
    pub fn timed(self) -> Self {
        Self { timed: true, ..self }
    }
}

/// One launch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Observation<'a> {
    /// The position of its region in [`Explanation::regions`](crate::Explanation::regions).
    pub region: usize,
    /// The ops that it computes, in brief.
    pub ops: &'a str,
    /// The schedule, or the adopted kernel.
    pub kernel: &'a str,
    /// The name of its device.
    pub device: &'a str,
    /// What it took, if that was asked for and the device could tell.
    pub time: Option<Timing>,
}

/// An engine's settings.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the engine's builder documents them")]
pub struct Settings {
    pub placement: Placement,
    pub fusion: Fusion,
    pub tuning: Tuning,
    /// Whether a faulty generated kernel is an error, and not just a candidate that loses.
    pub strict: bool,
    /// The arm and the schedule to take everywhere, each modulo how many there are.
    pub forced: Option<(usize, usize)>,
}

impl Settings {
    pub(crate) fn with(&self, options: &ProgramOptions) -> Self {
        Self {
            placement: options.placement.unwrap_or(self.placement),
            fusion: options.fusion.unwrap_or(self.fusion),
            tuning: options.tuning.as_ref().unwrap_or(&self.tuning).clone(),
            forced: options.forced,
            strict: self.strict,
        }
    }
}

/// A user's function, in a type that can be cloned and printed.
pub(crate) struct Callback<F: ?Sized>(pub(crate) Arc<F>);

impl<F: ?Sized> Clone for Callback<F> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<F: ?Sized> fmt::Debug for Callback<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Callback")
    }
}
