//! What one tuning found. The cache stores these, so their serialised form is a stored format.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use pleach_fusion::flow::bucket;
use pleach_graph::Sizes;
use pleach_kernel::Timing;
use serde::{Deserialize, Serialize};

/// The tuning of one kernel on one device, for one size bucket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TuningRecord {
    /// The values of the named dimensions that it was tuned at.
    pub sizes: BTreeMap<String, i64>,
    /// The candidates, in the order of the cost model.
    pub candidates: Vec<CandidateRecord>,
    /// Why it ended.
    pub stop: Stop,
    /// How long it took.
    pub duration: Duration,
}

/// What became of one candidate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CandidateRecord {
    /// The schedule, or the adopted kernel's variant.
    pub name: String,
    /// How it fared.
    pub outcome: Outcome,
    /// The median time of a launch in its last round, if it was timed.
    pub time: Option<Timing>,
    /// The quickest of its samples, in nanoseconds.
    pub least_ns: Option<f64>,
    /// How many samples were taken.
    pub samples: usize,
    /// Its WGSL or assembly, with [`Records::WithCode`](crate::Records::WithCode).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
}

/// How a candidate fared.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// It was right, and the fastest.
    Won,
    /// It was right, but slower.
    Lost,
    /// It disagreed with the reference, as described.
    Wrong(String),
    /// It did not compile, failed or panicked, as described.
    Failed(String),
    /// The device cannot run it, as described.
    Unsupported(String),
    /// It was not tried, after so many losses in its group.
    OutOfPatience,
    /// It was not tried: the search had ended, or it is a fallback that was not needed.
    NotNeeded,
}

/// Why a tuning ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stop {
    /// Every candidate was tried or skipped.
    Finished,
    /// A candidate came close enough to the floor.
    NearFloor,
    /// A search through many more schedules found no better one.
    Searched,
    /// This budget ran out first, so the cost model chose. A larger one takes the tuning up.
    OverBudget(Duration),
    /// No candidate could be checked, as described, so the cost model chose.
    Uncheckable(String),
    /// Nothing was measured: a pinned plan chose.
    Pinned,
}

impl TuningRecord {
    /// A record of no measurement.
    pub(crate) fn settled(sizes: &Sizes, stop: Stop) -> Self {
        let sizes = sizes.iter().map(|(name, size)| (name.to_string(), size)).collect();
        Self { sizes, candidates: Vec::new(), stop, duration: Duration::ZERO }
    }

    /// The fastest right candidate, if any was measured.
    pub fn winner(&self) -> Option<&CandidateRecord> {
        self.candidates.iter().find(|candidate| candidate.outcome == Outcome::Won)
    }

    /// Whether it is worth storing. That every candidate failed may be the moment's doing.
    pub(crate) fn is_telling(&self) -> bool {
        self.winner().is_some() || self.candidates.is_empty()
    }

    /// Makes the candidate called `name` the winner. If it is not on record, it gets the old one's time.
    pub(crate) fn crown(&mut self, name: &str) {
        let Some(old) = self.candidates.iter_mut().find(|own| own.outcome == Outcome::Won) else {
            return;
        };
        let heir = CandidateRecord { name: name.into(), code: None, ..old.clone() };
        old.outcome = Outcome::Lost;
        match self.candidates.iter_mut().find(|own| own.name == name) {
            Some(own) if own.time.is_some() => own.outcome = Outcome::Won,
            Some(own) => *own = heir,
            None => self.candidates.push(heir),
        }
    }

    /// Whether a tuner with `budget` should measure again.
    pub(crate) fn is_open_to(&self, budget: Option<Duration>) -> bool {
        matches!(self.stop, Stop::OverBudget(spent) if budget.is_none_or(|budget| budget > spent))
    }
}

/// `sizes`, with each of `stored` that is in the same bucket in the place of its own.
pub(crate) fn within_buckets(stored: &BTreeMap<String, i64>, sizes: &Sizes) -> Sizes {
    let then = sizes.iter().map(|(name, size)| {
        let then = stored.get(&**name).filter(|&&then| bucket(then) == bucket(size));
        (name.clone(), then.map_or(size, |&then| then.max(0)))
    });
    then.collect()
}

impl CandidateRecord {
    /// One that had no rival.
    pub(crate) fn won(name: String, time: Timing) -> Self {
        let (outcome, time) = (Outcome::Won, Some(time));
        Self { name, outcome, time, least_ns: None, samples: 1, code: None }
    }
}

impl Outcome {
    /// Whether the candidate has a bug.
    pub(crate) fn is_fault(&self) -> bool {
        matches!(self, Self::Wrong(_) | Self::Failed(_))
    }

    /// What was the matter with it, if anything.
    pub fn problem(&self) -> Option<&str> {
        match self {
            Self::Wrong(why) | Self::Failed(why) | Self::Unsupported(why) => Some(why),
            _ => None,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Won => f.write_str("won"),
            Self::Lost => f.write_str("lost"),
            Self::Wrong(why) => write!(f, "wrong: {why}"),
            Self::Failed(why) => write!(f, "failed: {why}"),
            Self::Unsupported(why) => write!(f, "unsupported: {why}"),
            Self::OutOfPatience => f.write_str("skipped after losses in its group"),
            Self::NotNeeded => f.write_str("not needed"),
        }
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Finished => f.write_str("finished"),
            Self::NearFloor => f.write_str("stopped near the floor"),
            Self::Searched => f.write_str("searched widely"),
            Self::OverBudget(budget) => write!(f, "not reached in the budget of {budget:?}"),
            Self::Pinned => f.write_str("pinned"),
            Self::Uncheckable(why) => write!(f, "not measured: {why}"),
        }
    }
}
