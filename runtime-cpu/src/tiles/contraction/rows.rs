//! Products as sums of scaled rows, for a few rows against a factor whose lines lie side by side.
//! That factor is read once and in the order of its memory, with no panels made.

use fearless_simd::{dispatch, prelude::*};

use super::micro::Micro;
use super::parts::Parts;
use super::vector::{load, per_line, prefetch, store};
use crate::tiles::layout::{Grid, Lines, Rows};

impl Micro {
    /// Writes the product of `left` with `right` to `sums`, or adds it.
    ///
    /// # Safety
    /// Both must be readable over one depth, each line of `left` as one contiguous run. `sums` must
    /// be this thread's own, with a row for each left-hand line and a column for each right-hand one.
    pub unsafe fn add_rows(self, left: Lines, right: Rows, sums: Grid, accumulates: bool) {
        if !accumulates {
            // SAFETY: these are the rows of `sums`.
            (0..left.count).for_each(|row| unsafe { sums.row(row, right.count) }.fill(0.0));
        }
        // SAFETY: the caller's promise is passed on.
        dispatch!(self.level, simd => unsafe { all_tiles(simd, left, right, sums) });
    }
}

/// # Safety
/// As for [`Micro::add_rows`].
#[inline(always)]
unsafe fn all_tiles<S: Simd>(simd: S, left: Lines, right: Rows, sums: Grid) {
    // Each row needs a register for each depth that is taken at once.
    let together = if left.count == 1 { 8 } else { 4 };
    let (tiles, whole) = (Parts::of_at_most(left.count, 3, 1), right.depth / together * together);
    for depth in (0..whole).step_by(together) {
        for rows in tiles.iter() {
            let sums = sums.at(rows.start, 0);
            // SAFETY: these are lines and depths of the two factors.
            unsafe {
                match left.starts[rows] {
                    [a] => tile::<S, 1, 8>(simd, [a], right, depth, sums),
                    [a, b] => tile::<S, 2, 4>(simd, [a, b], right, depth, sums),
                    [a, b, c] => tile::<S, 3, 4>(simd, [a, b, c], right, depth, sums),
                    _ => unreachable!("a tile has one to three rows"),
                }
            }
        }
    }
    for depth in whole..right.depth {
        for (row, &line) in left.starts.iter().enumerate() {
            // SAFETY: this is a line and a depth of the two factors.
            unsafe { tile::<S, 1, 1>(simd, [line], right, depth, sums.at(row, 0)) };
        }
    }
}

/// Adds the products at the depths from `first` on.
///
/// # Safety
/// The factors must have those depths, and `sums` a row for each line.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
unsafe fn tile<S: Simd, const ROWS: usize, const DEPTHS: usize>(
    simd: S,
    left: [*const f32; ROWS],
    right: Rows,
    first: usize,
    sums: Grid,
) {
    // SAFETY: every access is to those depths of the factors, or to the first `count` of the sums.
    unsafe {
        let Some(last) = right.count.checked_sub(S::f32s::LEN) else {
            for (row, depth) in (0..ROWS).flat_map(|row| (0..DEPTHS).map(move |n| (row, first + n)))
            {
                for (column, sum) in sums.row(row, right.count).iter_mut().enumerate() {
                    *sum += *left[row].add(depth) * *right.at(depth, column);
                }
            }
            return;
        };
        let mut factors = [[S::f32s::splat(simd, 0.0); DEPTHS]; ROWS];
        for row in 0..ROWS {
            for depth in 0..DEPTHS {
                factors[row][depth] = S::f32s::splat(simd, *left[row].add(first + depth));
            }
        }
        // The last vector may overlap the one before, so it starts from the sums as they are now.
        let ending = totals(simd, &factors, right, (first, last), sums);
        for column in (0..last).step_by(S::f32s::LEN) {
            // One row only waits for memory, where the processor's own prefetching does better.
            if ROWS > 1 && column % per_line::<f32>() == 0 {
                for depth in first..first + DEPTHS {
                    prefetch(right.at(depth + DEPTHS, column));
                }
            }
            let totals = totals(simd, &factors, right, (first, column), sums);
            for row in 0..ROWS {
                store::<S, _>(totals[row], sums.at(row, column).start);
            }
        }
        for row in 0..ROWS {
            store::<S, _>(ending[row], sums.at(row, last).start);
        }
    }
}

/// A vector of each row's sums, with the products at the depths from `first` on.
///
/// # Safety
/// `right` and `sums` must have a whole vector from `column` on.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
unsafe fn totals<S: Simd, const ROWS: usize, const DEPTHS: usize>(
    simd: S,
    factors: &[[S::f32s; DEPTHS]; ROWS],
    right: Rows,
    (first, column): (usize, usize),
    sums: Grid,
) -> [S::f32s; ROWS] {
    let mut totals = [S::f32s::splat(simd, 0.0); ROWS];
    for row in 0..ROWS {
        // SAFETY: the caller vouches for this vector.
        totals[row] = unsafe { load(simd, sums.at(row, column).start) };
    }
    for depth in 0..DEPTHS {
        // SAFETY: the caller vouches for this vector.
        let vector = unsafe { load(simd, right.at(first + depth, column)) };
        for row in 0..ROWS {
            totals[row] = factors[row][depth].mul_add(vector, totals[row]);
        }
    }
    totals
}
