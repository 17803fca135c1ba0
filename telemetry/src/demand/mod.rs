//! Ranks misses by the time that a better kernel could win.
//!
//! Misses are *pooled* into one row when they agree on region, back end, hardware, driver and
//! reason. A record's *loss* is its count times the gap between its measured time and its floor;
//! a row's loss is the sum over its records. `docs/telemetry.md` has the same ranking in SQL.

mod filter;
mod row;

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

pub use filter::Filter;
pub use row::Demand;

use crate::escape::escape_json;
use crate::histogram::Histogram;
use crate::{Details, Hardware, Implementation, Kind, Reason, Record};

/// Labels are the user's own text, and could be as many as the records.
const LISTED_LABELS: usize = 8;

/// Accumulates misses, in memory that follows the number of rows.
#[derive(Debug, Default)]
pub struct Ranking {
    filter: Filter,
    pools: HashMap<Key, Pool>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Key {
    structure_key: String,
    backend: String,
    hardware: Option<Hardware>,
    reason: Option<Reason>,
    explanation: Option<String>,
    /// Two unknown devices may differ, so each engine's timings on one stay apart.
    engine: Option<String>,
}

#[derive(Debug)]
struct Pool {
    fallback: Implementation,
    pattern: Option<String>,
    constant_operands: Vec<usize>,
    labels: BTreeSet<String>,
    shapes: Histogram,
    count: u64,
    measured_count: u64,
    /// Sums over the measured executions, in integers so that the order of records cannot matter.
    measured_ns: u128,
    floor_ns: u128,
    lost_ns: u128,
}

impl Ranking {
    /// An empty ranking of the misses that pass `filter`.
    pub fn new(filter: Filter) -> Self {
        Self { filter, pools: HashMap::new() }
    }

    /// Counts a miss that passes the filter, and ignores any other record.
    pub fn add(&mut self, record: Record) {
        if record.kind != Kind::Miss || !self.filter.matches(&record) {
            return;
        }
        let Record { structure_key, implementation, count, hardware, mut details, .. } = record;
        let known = hardware.as_ref().is_some_and(is_known);
        let key = Key {
            structure_key: structure_key.unwrap_or_default(),
            backend: implementation.backend.clone(),
            hardware,
            reason: details.as_ref().and_then(|details| details.reason),
            explanation: details.as_mut().and_then(|details| details.explanation.take()),
            engine: details.as_ref().filter(|_| !known).map(|details| details.engine.clone()),
        };
        let pool = self.pools.entry(key).or_insert_with(|| Pool::new(implementation));
        pool.count = pool.count.saturating_add(count);
        if let Some(details) = details {
            pool.add(details, count);
        }
    }

    /// The rows: most time lost first, then the unmeasured ones, most executions first.
    pub fn rows(&self) -> Vec<Demand> {
        let mut pools: Vec<_> = self.pools.iter().collect();
        pools.sort_by_cached_key(|&(key, pool)| {
            let wanted = Reverse(((pool.measured_count > 0).then_some(pool.lost_ns), pool.count));
            let reason = key.reason.map(|reason| reason.to_string());
            let place = (&key.structure_key, &key.backend, &key.hardware);
            (wanted, place, reason, &key.explanation, &key.engine)
        });
        pools.into_iter().map(|(key, pool)| pool.row(key)).collect()
    }

    /// The rows as a JSON array that is also safe to print on a terminal.
    pub fn to_json(&self) -> String {
        let rows = self.rows();
        let lines = rows.iter().map(|row| {
            format!("\n{}", serde_json::to_string(row).expect("a row has only string keys"))
        });
        escape_json(&format!("[{}\n]", lines.collect::<Vec<_>>().join(",")))
    }
}

fn is_known(hardware: &Hardware) -> bool {
    [&hardware.hardware_sku, &hardware.driver_version]
        .into_iter()
        .all(|name| !name.is_empty() && !name.eq_ignore_ascii_case("unknown"))
}

impl Pool {
    fn new(fallback: Implementation) -> Self {
        Self {
            fallback,
            pattern: None,
            constant_operands: Vec::new(),
            labels: BTreeSet::new(),
            shapes: Histogram::default(),
            count: 0,
            measured_count: 0,
            measured_ns: 0,
            floor_ns: 0,
            lost_ns: 0,
        }
    }

    fn add(&mut self, details: Details, count: u64) {
        if let (Some(measured), Some(floor)) = (details.measured_ns, details.floor_ns) {
            let add = |sum: &mut u128, each: u64| {
                *sum = sum.saturating_add(u128::from(each) * u128::from(count));
            };
            add(&mut self.measured_ns, measured);
            add(&mut self.floor_ns, floor);
            add(&mut self.lost_ns, measured.saturating_sub(floor));
            self.measured_count = self.measured_count.saturating_add(count);
        }
        if self.pattern.is_none() {
            self.pattern = details.pattern;
            self.constant_operands = details.constant_operands;
        }
        if self.labels.len() < LISTED_LABELS {
            self.labels.extend(details.label);
        }
        details.shapes.into_iter().for_each(|shapes| self.shapes.add(shapes));
    }

    fn row(&self, key: &Key) -> Demand {
        let measured = self.measured_count > 0;
        let mean = |sum: u128| sum.checked_div(self.measured_count.into())?.try_into().ok();
        Demand {
            structure_key: key.structure_key.clone(),
            count: self.count,
            lost_ms: measured.then_some(self.lost_ns as f64 / 1e6),
            measured_count: self.measured_count,
            measured_ns: mean(self.measured_ns),
            floor_ns: mean(self.floor_ns),
            reason: key.reason,
            explanation: key.explanation.clone(),
            pattern: self.pattern.clone(),
            shapes: self.shapes.most_common(),
            constant_operands: self.constant_operands.clone(),
            fallback: self.fallback.clone(),
            hardware: key.hardware.clone(),
            engine: key.engine.clone(),
            labels: self.labels.iter().cloned().collect(),
        }
    }
}
