//! Which records have been seen, to drop duplicates and find gaps.
//!
//! An engine numbers each kind of record apart, and each kind has its own files, so the numbers
//! arrive in long runs. Keeping runs makes memory follow the engines and gaps, not the records.

use std::collections::BTreeMap;

use super::Gap;
use crate::{Details, Kind};

#[derive(Debug, Default)]
pub(super) struct Sequences {
    by_engine: BTreeMap<String, [Runs; Kind::ALL.len()]>,
}

impl Sequences {
    /// Returns whether the record is new.
    pub fn insert(&mut self, details: &Details, kind: Kind) -> bool {
        let runs = match self.by_engine.get_mut(&details.engine) {
            Some(runs) => runs,
            None => self.by_engine.entry(details.engine.clone()).or_default(),
        };
        runs[kind as usize].insert(details.sequence)
    }

    pub fn gaps(&self) -> Vec<Gap> {
        let mut gaps = Vec::new();
        for (engine, runs) in &self.by_engine {
            for (kind, runs) in Kind::ALL.into_iter().zip(runs) {
                let mut expected = 0;
                for (&first, &last) in &runs.0 {
                    if first > expected {
                        gaps.push(Gap { engine: engine.clone(), kind, sequences: expected..first });
                    }
                    expected = last.saturating_add(1);
                }
            }
        }
        gaps
    }
}

/// The first number of each run, and its last.
#[derive(Debug, Default)]
struct Runs(BTreeMap<u64, u64>);

impl Runs {
    fn insert(&mut self, number: u64) -> bool {
        let first = match self.0.range(..=number).next_back() {
            Some((_, &last)) if number <= last => return false,
            Some((&first, &last)) if number - 1 == last => first,
            _ => number,
        };
        let following = number.checked_add(1).and_then(|next| self.0.remove(&next));
        self.0.insert(first, following.unwrap_or(number));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_in_any_order_join_into_runs() {
        let mut runs = Runs::default();
        assert!([5, 3, u64::MAX, 4, 0, 6, 1].into_iter().all(|number| runs.insert(number)));
        assert!([0, 3, 4, 6, u64::MAX].into_iter().all(|number| !runs.insert(number)));
        assert_eq!(Vec::from_iter(runs.0), [(0, 1), (3, 6), (u64::MAX, u64::MAX)]);
    }
}
