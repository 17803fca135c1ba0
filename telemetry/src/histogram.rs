//! The most common shapes of a stream, in bounded memory.
//!
//! This is the space-saving algorithm. When the table is full, new shapes take the lightest entry's
//! place and inherit its weight, so shapes that become common late still rise to the top. Only
//! executions that were really seen are reported, so a count is exact or a lower bound.

use std::cmp::Reverse;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::ShapeCount;

/// Shapes with more than one part in this many of the executions are never lost.
const TRACKED: usize = 32;
/// Enough to choose a gate and test sizes, and few enough to keep a line short.
const REPORTED: usize = 8;

/// Each operand's rank and then its sizes. A ranking visits many histograms in turn, and would
/// spend most of its time waiting for memory if their shapes lay behind pointers.
type Flat = SmallVec<[u64; 14]>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Histogram {
    /// Kept apart from `seen`, so that a search reads few cache lines.
    entries: Vec<Entry>,
    seen: Vec<(Flat, u64)>,
}

#[derive(Clone, Debug)]
struct Entry {
    hash: u64,
    weight: u64,
}

impl Histogram {
    pub fn add(&mut self, &ShapeCount { ref operands, count }: &ShapeCount) {
        let new = flatten(operands);
        let hash = FxBuildHasher.hash_one(&new);
        let has_room = self.entries.len() < TRACKED;
        let mut slots = self.entries.iter_mut().zip(&mut self.seen);
        if let Some((entry, (_, seen))) =
            slots.find(|(entry, (flat, _))| entry.hash == hash && *flat == new)
        {
            entry.weight = entry.weight.saturating_add(count);
            *seen = seen.saturating_add(count);
        } else if has_room {
            self.entries.push(Entry { hash, weight: count });
            self.seen.push((new, count));
        } else if let Some((entry, seen)) =
            self.entries.iter_mut().zip(&mut self.seen).min_by_key(|(entry, _)| entry.weight)
        {
            *entry = Entry { hash, weight: entry.weight.saturating_add(count) };
            *seen = (new, count);
        }
    }

    pub fn most_common(&self) -> Vec<ShapeCount> {
        let mut all: Vec<_> = self.seen.iter().collect();
        all.sort_by_key(|(flat, count)| (Reverse(*count), flat));
        let common = all.into_iter().take(REPORTED);
        common
            .map(|(flat, count)| ShapeCount { operands: unflatten(flat), count: *count })
            .collect()
    }
}

fn flatten(operands: &[Vec<u64>]) -> Flat {
    let mut flat = Flat::new();
    for shape in operands {
        flat.push(shape.len() as u64);
        flat.extend(shape.iter().copied());
    }
    flat
}

fn unflatten(mut flat: &[u64]) -> Vec<Vec<u64>> {
    let mut operands = Vec::new();
    while let Some((&rank, rest)) = flat.split_first() {
        let (shape, rest) = rest.split_at(rank as usize);
        operands.push(shape.to_vec());
        flat = rest;
    }
    operands
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_that_become_common_late_reach_the_top() {
        let mut histogram = Histogram::default();
        let mut add = |size, count| {
            histogram.add(&ShapeCount { operands: vec![vec![], vec![size, 3]], count })
        };
        (0..100).for_each(|size| add(size, 5));
        for noise in 1000..1200 {
            add(777, 1);
            add(noise, 1);
        }
        let common = histogram.most_common();
        assert_eq!(common.len(), REPORTED);
        assert_eq!(common[0], ShapeCount { operands: vec![vec![], vec![777, 3]], count: 200 });
        assert_eq!(histogram.entries.len(), TRACKED);
    }
}
