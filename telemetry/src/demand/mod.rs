//! Ranks misses by the time that a better kernel could win.
//!
//! Misses are *pooled* into one row when they agree on region, back end, hardware, driver and
//! reason. A record's *loss* is its count times the gap between its measured time and its floor;
//! a row's loss is the sum over its records. `docs/telemetry.md` has the same ranking in SQL.

mod filter;
mod row;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};

use indexmap::{Equivalent, IndexMap};
use rustc_hash::{FxBuildHasher, FxHashMap};

pub use filter::Filter;
pub use row::Demand;

use crate::escape::escape_json;
use crate::histogram::Histogram;
use crate::{Details, Error, Hardware, Kind, Reader, Reason, Record};

/// Labels are the user's own text, and could be as many as the records.
const LISTED_LABELS: usize = 8;

/// Accumulates misses, in memory that follows the number of rows.
#[derive(Debug, Default)]
pub struct Ranking {
    filter: Filter,
    pools: IndexMap<First, Pool, FxBuildHasher>,
}

/// What the records of one row agree on.
#[derive(PartialEq, Eq, Hash)]
struct Key<'a> {
    structure_key: &'a str,
    backend: &'a str,
    hardware: Option<&'a Hardware>,
    reason: Option<Reason>,
    explanation: Option<&'a str>,
    /// Two unknown devices may differ, so each engine's timings on one stay apart.
    engine: Option<&'a str>,
}

impl<'a> Key<'a> {
    fn of(record: &'a Record) -> Self {
        let (hardware, details) = (record.hardware.as_ref(), record.details.as_ref());
        let known = hardware.is_some_and(is_known);
        Self {
            structure_key: record.structure_key.as_deref().unwrap_or_default(),
            backend: &record.implementation.backend,
            hardware,
            reason: details.and_then(|details| details.reason),
            explanation: details.and_then(|details| details.explanation.as_deref()),
            engine: details.filter(|_| !known).map(|details| details.engine.as_str()),
        }
    }
}

/// A row's first record. It stands for its key in the map, so that a look-up copies nothing.
#[derive(Debug, PartialEq, Eq)]
struct First(Record);

impl Hash for First {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Key::of(&self.0).hash(hasher);
    }
}

impl Equivalent<First> for Key<'_> {
    fn equivalent(&self, first: &First) -> bool {
        *self == Key::of(&first.0)
    }
}

#[derive(Debug, Default)]
struct Pool {
    ops: Option<String>,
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
    sampled_runs: Option<u64>,
    /// The time of the executions whose share is known, and that of the runs that they were in.
    shared_ns: [u128; 2],
}

impl Ranking {
    /// An empty ranking of the misses that pass `filter`.
    pub fn new(filter: Filter) -> Self {
        Self { filter, pools: IndexMap::default() }
    }

    /// Adds every record that `reader` has left. This is quicker than iterating over it.
    pub fn read(&mut self, reader: &mut Reader) -> Result<(), Error> {
        let mut pool_of_entry = FxHashMap::default();
        while let Some((record, entry)) = reader.next_record()? {
            if !self.wants(record) {
                continue;
            }
            let remembered = entry.and_then(|entry| pool_of_entry.get(&entry).copied());
            let pool = remembered.unwrap_or_else(|| {
                let pool = self.pool_of(record);
                // On unknown hardware the pool also depends on the engine.
                if let (Some(entry), None) = (entry, Key::of(record).engine) {
                    pool_of_entry.insert(entry, pool);
                }
                pool
            });
            self.pools[pool].count(record);
        }
        Ok(())
    }

    /// Counts a miss that passes the filter, and ignores any other record.
    pub fn add(&mut self, record: &Record) {
        if self.wants(record) {
            let pool = self.pool_of(record);
            self.pools[pool].count(record);
        }
    }

    fn wants(&self, record: &Record) -> bool {
        record.kind == Kind::Miss && self.filter.matches(record)
    }

    /// Finds or makes the record's pool, and gives it the record's pattern and label.
    fn pool_of(&mut self, record: &Record) -> usize {
        let pool = match self.pools.get_index_of(&Key::of(record)) {
            Some(pool) => pool,
            None => self.pools.insert_full(First(record.clone()), Pool::default()).0,
        };
        if let Some(details) = &record.details {
            self.pools[pool].describe(details);
        }
        pool
    }

    /// The rows: most time lost first, then the unmeasured ones, most executions first.
    pub fn rows(&self) -> Vec<Demand> {
        let mut pools: Vec<_> = self.pools.iter().collect();
        pools.sort_by_cached_key(|&(First(first), pool)| {
            let key = Key::of(first);
            let wanted = Reverse(((pool.measured_count > 0).then_some(pool.lost_ns), pool.count));
            let reason = key.reason.map(|reason| reason.to_string());
            let place = (key.structure_key, key.backend, key.hardware);
            (wanted, place, reason, key.explanation, key.engine)
        });
        pools.into_iter().map(|(First(first), pool)| pool.row(first)).collect()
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
    fn count(&mut self, record: &Record) {
        let count = record.count;
        self.count = self.count.saturating_add(count);
        let Some(details) = &record.details else { return };
        if let (Some(measured), Some(floor)) = (details.measured_ns, details.floor_ns) {
            let add = |sum: &mut u128, each: u64| {
                *sum = sum.saturating_add(u128::from(each) * u128::from(count));
            };
            add(&mut self.measured_ns, measured);
            add(&mut self.floor_ns, floor);
            add(&mut self.lost_ns, measured.saturating_sub(floor));
            self.measured_count = self.measured_count.saturating_add(count);
            self.sampled_runs = self.sampled_runs.max(details.sampled_runs);
            let own = u128::from(measured) * u128::from(count);
            let share = details.share_ppm.map_or(0, u128::from);
            if let Some(whole) = own.saturating_mul(1_000_000).checked_div(share) {
                let [part, all] = self.shared_ns;
                self.shared_ns = [part.saturating_add(own), all.saturating_add(whole)];
            }
        }
        details.shapes.iter().for_each(|shapes| self.shapes.add(shapes));
    }

    fn describe(&mut self, details: &Details) {
        self.ops = self.ops.take().or_else(|| details.ops.clone());
        if self.pattern.is_none() {
            self.pattern.clone_from(&details.pattern);
            self.constant_operands.clone_from(&details.constant_operands);
        }
        if let Some(label) = &details.label
            && self.labels.len() < LISTED_LABELS
            && !self.labels.contains(label)
        {
            self.labels.insert(label.clone());
        }
    }

    fn row(&self, first: &Record) -> Demand {
        let key = Key::of(first);
        let measured = self.measured_count > 0;
        let mean = |sum: u128| sum.checked_div(self.measured_count.into())?.try_into().ok();
        let [part, all] = self.shared_ns;
        Demand {
            structure_key: key.structure_key.into(),
            count: self.count,
            lost_ms: measured.then_some(self.lost_ns as f64 / 1e6),
            measured_count: self.measured_count,
            measured_ns: mean(self.measured_ns),
            floor_ns: mean(self.floor_ns),
            sampled_runs: self.sampled_runs,
            share: (all > 0).then(|| part as f64 / all as f64),
            reason: key.reason,
            explanation: key.explanation.map(String::from),
            ops: self.ops.clone(),
            pattern: self.pattern.clone(),
            shapes: self.shapes.most_common(),
            constant_operands: self.constant_operands.clone(),
            fallback: first.implementation.clone(),
            hardware: key.hardware.cloned(),
            engine: key.engine.map(String::from),
            labels: self.labels.iter().cloned().collect(),
        }
    }
}
