//! The choices that users make for one program.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use pleach_dispatch::{Forced, Settings};

use crate::ranges::Ranges;
use crate::{Fusion, PinnedPlans, Placement, Timing, Tuning};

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
    pub(crate) forced: Option<Forced>,
    is_part_of_a_large_model: bool,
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
        Self { forced: Some(Forced { arm, schedule, is_wide: false }), ..self }
    }

    /// The same among all that a search may try.
    #[doc(hidden)]
    pub fn forced_widely(self, arm: usize, schedule: usize) -> Self {
        Self { forced: Some(Forced { arm, schedule, is_wide: true }), ..self }
    }

    /// Whether to tune as if other weights pushed the program's own out of the caches.
    #[doc(hidden)]
    pub fn part_of_a_large_model(self, is_part_of_a_large_model: bool) -> Self {
        Self { is_part_of_a_large_model, ..self }
    }

    pub(crate) fn applied_to(&self, engine: &Settings) -> Settings {
        Settings {
            placement: self.placement.unwrap_or(engine.placement),
            fusion: self.fusion.unwrap_or(engine.fusion),
            tuning: self.tuning.as_ref().unwrap_or(&engine.tuning).clone(),
            strict: engine.strict,
            is_part_of_a_large_model: self.is_part_of_a_large_model,
        }
    }
}

/// Sees every launch of a program.
#[derive(Clone)]
#[must_use]
pub struct Observer {
    pub(crate) timed: bool,
    pub(crate) see: Arc<Sight>,
}

type Sight = dyn Fn(&Observation<'_>) + Send + Sync;

impl Observer {
    /// Calls `see` after each launch is issued, on the thread that runs the program.
    pub fn new(see: impl Fn(&Observation<'_>) + Send + Sync + 'static) -> Self {
        Self { timed: false, see: Arc::new(see) }
    }

    /// Also waits for each launch, and times it.
    pub fn timed(self) -> Self {
        Self { timed: true, ..self }
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observer").field("timed", &self.timed).finish_non_exhaustive()
    }
}

/// One launch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Observation<'a> {
    /// The position of its region in [`Explanation::regions`](crate::explain::Explanation::regions).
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
