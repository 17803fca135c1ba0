use std::sync::Arc;
use std::time::Duration;

use crate::{Candidate, Details, Hardware, Implementation, Kind, Mode, Reason, Record};

/// A dispatch or a miss that happens on every run of a plan.
#[derive(Clone, Debug)]
#[must_use]
pub struct Entry {
    record: Record,
    details: Details,
    is_provisional: bool,
}

/// An entry's record, without the count, shapes and stamps.
pub(super) struct Template {
    pub record: Arc<Record>,
    pub is_provisional: bool,
}

/// What an entry has lately taken: in live runs, or else for the tuner.
#[derive(Clone, Copy, Debug)]
pub struct LiveTime {
    /// The median time of one execution.
    pub ns: u64,
    /// The floor at the sizes of those executions.
    pub floor_ns: u64,
    /// How many runs were timed. With 0 the time is the tuner's, and there is no share.
    pub runs: u64,
    /// The part of a run's time that the entry and its equals take.
    pub share: f64,
}

impl Entry {
    /// `chosen` runs for the region with this structure key.
    pub fn dispatch(key: impl Into<String>, chosen: Implementation, hardware: Hardware) -> Self {
        let record = Record {
            kind: Kind::Dispatch,
            structure_key: Some(key.into()),
            implementation: chosen,
            candidates: Vec::new(),
            count: 0,
            hardware: Some(hardware),
            details: None,
        };
        Self { record, details: Details::blank(), is_provisional: false }
    }

    /// `fallback` runs for the region with this structure key, for want of something better.
    pub fn miss(
        key: impl Into<String>,
        fallback: Implementation,
        hardware: Hardware,
        reason: Reason,
    ) -> Self {
        let mut entry = Self::dispatch(key, fallback, hardware);
        entry.record.kind = Kind::Miss;
        entry.details.reason = Some(reason);
        entry
    }

    /// Adds a competitor, which may be the winner, with its median time if it was measured.
    /// Only a detailed feed's dispatches carry them.
    pub fn candidate(mut self, implementation: Implementation, time: Option<Duration>) -> Self {
        self.record.candidates.push(Candidate { implementation, latency_ns: time.map(nanos) });
        self
    }

    /// Has it written only while it is given a [`LiveTime`], which says that its times bear it out.
    pub fn provisional(self) -> Self {
        Self { is_provisional: true, ..self }
    }

    /// The program's label.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.details.label = Some(label.into());
        self
    }

    /// A miss's reason in words: which kernel, which condition. Each wording is ranked apart, so it
    /// should hold no times or sizes.
    pub fn explanation(mut self, explanation: impl Into<String>) -> Self {
        self.details.explanation = Some(explanation.into());
        self
    }

    /// What the region computes, in brief.
    pub fn ops(mut self, ops: impl Into<String>) -> Self {
        self.details.ops = Some(ops.into());
        self
    }

    /// The region as a pattern in the text form, with holes for tensor constants.
    pub fn pattern(mut self, pattern: impl Into<String>) -> Self {
        self.details.pattern = Some(pattern.into());
        self
    }

    /// The positions of the inputs that are constants.
    pub fn constant_operands(mut self, positions: impl IntoIterator<Item = usize>) -> Self {
        self.details.constant_operands = positions.into_iter().collect();
        self
    }

    pub(super) fn into_template(self, mode: Mode) -> Template {
        let Self { mut record, details, is_provisional } = self;
        if mode != Mode::Detailed || record.kind != Kind::Dispatch {
            record.candidates = Vec::new();
        }
        Template { record: Arc::new(Record { details: Some(details), ..record }), is_provisional }
    }
}

/// The schema forbids a time of 0.
fn nanos(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX).max(1)
}
