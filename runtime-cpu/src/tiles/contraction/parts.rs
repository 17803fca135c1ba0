//! Cutting a length into parts of nearly equal size.

use std::ops::Range;

/// `0..length` in `count` parts, each starting at a multiple of a unit.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Parts {
    pub count: usize,
    length: usize,
    unit: usize,
    /// The size of the smaller parts.
    small: usize,
    /// How many parts, the first ones, have one unit more.
    larger: usize,
}

impl Parts {
    /// `count` parts, or as many as there are units.
    #[inline]
    pub fn new(length: usize, count: usize, unit: usize) -> Self {
        let units = length.div_ceil(unit);
        let count = count.max(1).min(units);
        let (small, larger) = (units / count.max(1) * unit, units % count.max(1));
        Self { count, length, unit, small, larger }
    }

    /// As few parts as keep each within `size`, or within one unit.
    #[inline]
    pub fn of_at_most(length: usize, size: usize, unit: usize) -> Self {
        Self::new(length, length.div_ceil(unit).div_ceil((size / unit).max(1)), unit)
    }

    #[inline]
    pub fn get(&self, part: usize) -> Range<usize> {
        let edge = |part: usize| part * self.small + part.min(self.larger) * self.unit;
        edge(part)..edge(part + 1).min(self.length)
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = Range<usize>> + Clone {
        (0..self.count).map(move |part| self.get(part))
    }

    /// The size of the largest part.
    pub fn largest(&self) -> usize {
        self.get(0).len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_even_and_cover_the_length() {
        let sizes = |parts: Parts| parts.iter().map(|part| part.len()).collect::<Vec<_>>();
        assert_eq!(sizes(Parts::of_at_most(13, 6, 1)), [5, 4, 4]);
        assert_eq!(sizes(Parts::of_at_most(100, 48, 16)), [48, 32, 20]);
        assert_eq!(sizes(Parts::new(20, 8, 16)), [16, 4]);
        assert_eq!(sizes(Parts::new(0, 8, 16)), [0; 0]);
    }
}
