//! The most common shapes of a stream, in bounded memory.
//!
//! This is the space-saving algorithm. When the table is full, new shapes take the lightest entry's
//! place and inherit its weight, so shapes that become common late still rise to the top. Only
//! executions that were really seen are reported, so a count is exact or a lower bound.

use std::cmp::Reverse;

use crate::ShapeCount;

/// Shapes with more than one part in this many of the executions are never lost.
const TRACKED: usize = 32;
/// Enough to choose a gate and test sizes, and few enough to keep a line short.
const REPORTED: usize = 8;

#[derive(Clone, Debug, Default)]
pub(crate) struct Histogram {
    entries: Vec<Entry>,
}

#[derive(Clone, Debug)]
struct Entry {
    shapes: ShapeCount,
    inherited: u64,
}

impl Entry {
    fn weight(&self) -> u64 {
        self.shapes.count.saturating_add(self.inherited)
    }
}

impl Histogram {
    pub fn add(&mut self, shapes: ShapeCount) {
        let entries = &mut self.entries;
        if let Some(entry) = entries.iter_mut().find(|e| e.shapes.operands == shapes.operands) {
            entry.shapes.count = entry.shapes.count.saturating_add(shapes.count);
        } else if entries.len() < TRACKED {
            entries.push(Entry { shapes, inherited: 0 });
        } else if let Some(lightest) = entries.iter_mut().min_by_key(|entry| entry.weight()) {
            *lightest = Entry { shapes, inherited: lightest.weight() };
        }
    }

    pub fn most_common(&self) -> Vec<ShapeCount> {
        let mut all: Vec<_> = self.entries.iter().map(|entry| &entry.shapes).collect();
        all.sort_by_key(|shapes| (Reverse(shapes.count), &shapes.operands));
        all.into_iter().take(REPORTED).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_that_become_common_late_reach_the_top() {
        let mut histogram = Histogram::default();
        let mut add = |size, count| histogram.add(ShapeCount { operands: vec![vec![size]], count });
        (0..100).for_each(|size| add(size, 5));
        for noise in 1000..1200 {
            add(777, 1);
            add(noise, 1);
        }
        let common = histogram.most_common();
        assert_eq!(common.len(), REPORTED);
        assert_eq!(common[0], ShapeCount { operands: vec![vec![777]], count: 200 });
        assert_eq!(histogram.entries.len(), TRACKED);
    }
}
