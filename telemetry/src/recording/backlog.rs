//! Counts that the sink has not taken yet, merged by entry and served oldest first.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::entry::LiveTime;
use crate::histogram::Histogram;
use crate::{Details, Record, ShapeCount};

/// Bounds memory when plans keep changing while the sink stays broken.
const MAX_ENTRIES: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Backlog {
    order: VecDeque<Arc<Record>>,
    tallies: HashMap<Arc<Record>, Tally>,
    /// Executions that found no room, and that no record has reported yet.
    dropped: u64,
}

#[derive(Default)]
struct Tally {
    count: u64,
    shapes: Histogram,
    live: LiveSums,
}

/// Sums over the executions that have a live time.
#[derive(Default)]
struct LiveSums {
    count: f64,
    ns: f64,
    floor_ns: f64,
    share: f64,
    /// The most behind any one of those times.
    runs: u64,
}

impl LiveSums {
    fn add(&mut self, live: LiveTime, count: f64) {
        self.count += count;
        self.ns += count * live.ns as f64;
        self.floor_ns += count * live.floor_ns as f64;
        self.share += count * live.share;
        self.runs = self.runs.max(live.runs);
    }

    fn write_means(&self, details: &mut Details) {
        let mean = |sum: f64| Some(((sum / self.count).round() as u64).max(1));
        details.measured_ns = mean(self.ns);
        details.floor_ns = mean(self.floor_ns);
        details.share_ppm = mean(self.share * 1e6).filter(|_| self.runs > 0);
        details.sampled_runs = Some(self.runs).filter(|&runs| runs > 0);
    }
}

impl Backlog {
    pub fn add(
        &mut self,
        template: &Arc<Record>,
        count: u64,
        shapes: impl Iterator<Item = ShapeCount>,
        live: Option<LiveTime>,
    ) {
        if !self.tallies.contains_key(template) {
            if self.order.len() == MAX_ENTRIES {
                self.dropped = self.dropped.saturating_add(count);
                return;
            }
            self.order.push_back(Arc::clone(template));
        }
        let tally = self.tallies.entry(Arc::clone(template)).or_default();
        tally.count = tally.count.saturating_add(count);
        shapes.for_each(|shapes| tally.shapes.add(&shapes));
        if let Some(live) = live {
            tally.live.add(live, count as f64);
        }
    }

    /// The oldest entry's record, which also reports what was dropped.
    pub fn oldest(&self) -> Option<Record> {
        let template = self.order.front()?;
        let tally = &self.tallies[template];
        let mut record = Record { count: tally.count, ..Record::clone(template) };
        if let Some(details) = &mut record.details {
            details.shapes = tally.shapes.most_common();
            details.dropped = (self.dropped > 0).then_some(self.dropped);
            if tally.live.count > 0.0 {
                tally.live.write_means(details);
            }
        }
        Some(record)
    }

    pub fn remove_oldest(&mut self) {
        if let Some(template) = self.order.pop_front() {
            self.tallies.remove(&template);
            self.dropped = 0;
        }
    }

    /// Every execution that has not reached the sink.
    pub fn executions(&self) -> u64 {
        self.tallies.values().fold(self.dropped, |sum, tally| sum.saturating_add(tally.count))
    }
}
