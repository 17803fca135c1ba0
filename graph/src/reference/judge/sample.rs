//! Which elements to judge, when there are too many to judge all.

use indexmap::IndexSet;

/// How many elements are taken from one row. They share most of their work after a reduction.
const PER_ROW: usize = 6;

/// About `count` positions in a tensor of `shape`, the most telling first: corners, the tails of
/// each axis, and a spread of others. A smaller count gives the start of the same list.
pub(super) fn positions(shape: &[usize], count: usize) -> Vec<usize> {
    let len = shape.iter().product();
    if len <= count {
        return (0..len).collect();
    }
    let axes: Vec<_> = shape.iter().copied().filter(|&size| size > 1).collect();
    let Some((&width, outer)) = axes.split_last() else { return Vec::new() };
    let (mut chosen, mut random) = (IndexSet::new(), Random(0));
    for round in 0.. {
        let row = outer.iter().enumerate().fold(0, |row, (axis, &size)| {
            let along = match round {
                0 => size - 1,
                1 => 0,
                _ if round % 2 == 1 && round / 2 % outer.len() == axis => random.in_tail(size),
                _ => random.below(size),
            };
            row * size + along
        });
        let ends = [width - 1, 0, random.in_tail(width)];
        let others = std::iter::repeat_with(|| random.below(width));
        let columns = ends.into_iter().take(if round < 2 { 3 } else { round % 2 }).chain(others);
        chosen.extend(columns.take(PER_ROW).map(|column| row * width + column));
        if chosen.len() >= count {
            break;
        }
    }
    chosen.into_iter().take(count).collect()
}

/// The same numbers on every machine, so that a verdict can be repeated.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((u128::from(self.0) * limit as u128) >> u64::BITS) as usize
    }

    /// One of the last few, where a partial tile would be.
    fn in_tail(&mut self, size: usize) -> usize {
        size - 1 - self.below(size.min(8))
    }
}
