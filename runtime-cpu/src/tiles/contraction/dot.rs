//! Products as dot products of lines, for a few rows against a factor that is contiguous in depth.
//! That factor is read once and as it lies, with no panels made.

use fearless_simd::{dispatch, prelude::*};

use super::element::Element;
use super::micro::Micro;
use super::parts::Parts;
use super::vector::{load, prefetch};
use crate::tiles::layout::{Grid, Lines};

/// The right-hand lines that are read side by side.
const STREAMS: usize = 4;

impl Micro {
    /// Writes the dot product of each line of `left` with each of `right` to `sums`, or adds it.
    ///
    /// # Safety
    /// Both must be readable, each line as one contiguous run of the same length. `sums` must be
    /// this thread's own, with a row for each left-hand line and a column for each right-hand one.
    pub unsafe fn dots<T: Element>(
        self,
        left: Lines,
        right: Lines<T>,
        sums: Grid,
        accumulates: bool,
    ) {
        // SAFETY: the caller's promise is passed on.
        dispatch!(self.level, simd => unsafe { all_tiles(simd, left, right, sums, accumulates) });
    }
}

/// # Safety
/// As for [`Micro::dots`].
#[inline(always)]
unsafe fn all_tiles<S: Simd, T: Element>(
    simd: S,
    left: Lines,
    right: Lines<T>,
    sums: Grid,
    accumulates: bool,
) {
    let tiles = Parts::of_at_most(left.count, 3, 1);
    // Lines far apart make long streams, which the processor prefetches well.
    let apart = right.count.div_ceil(STREAMS);
    for first in 0..apart {
        let line =
            |nth: usize, stream: usize| right.starts[(nth + stream * apart).min(right.count - 1)];
        let lines = [line(first, 0), line(first, 1), line(first, 2), line(first, 3)];
        for (turn, rows) in tiles.iter().enumerate() {
            // Only the first tile reads memory, so each asks for one of the lines that come next.
            let next = (tiles.count > 1).then(|| line(first + 1, turn % STREAMS));
            let mut put = |row: usize, stream: usize, total: f32| {
                let column = first + stream * apart;
                let place = sums.at(rows.start + row, column).start;
                if column < right.count {
                    // SAFETY: the row and column are among the lines.
                    unsafe { *place = if accumulates { *place + total } else { total } };
                }
            };
            // SAFETY: these are lines of the two factors.
            unsafe {
                match left.starts[rows.clone()] {
                    [a] => tile(simd, [a], lines, next, left.run, &mut put),
                    [a, b] => tile(simd, [a, b], lines, next, left.run, &mut put),
                    [a, b, c] => tile(simd, [a, b, c], lines, next, left.run, &mut put),
                    _ => unreachable!("a tile has one to three rows"),
                }
            }
        }
    }
}

/// # Safety
/// `length` elements must be readable from each start.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
unsafe fn tile<S: Simd, T: Element, const ROWS: usize>(
    simd: S,
    left: [*const f32; ROWS],
    right: [*const T; STREAMS],
    next: Option<*const T>,
    length: usize,
    put: &mut impl FnMut(usize, usize, f32),
) {
    let mut totals = [[S::f32s::splat(simd, 0.0); STREAMS]; ROWS];
    let mut at = 0;
    while at + S::f32s::LEN <= length {
        if let Some(next) = next {
            prefetch(next.wrapping_add(at));
        }
        for stream in 0..STREAMS {
            // SAFETY: the vectors end within `length`.
            unsafe {
                let column = T::load(simd, right[stream].add(at));
                for row in 0..ROWS {
                    let total = &mut totals[row][stream];
                    *total = load(simd, left[row].add(at)).mul_add(column, *total);
                }
            }
        }
        at += S::f32s::LEN;
    }
    for row in 0..ROWS {
        for stream in 0..STREAMS {
            let mut total = totals[row][stream].reduce_sum();
            for rest in at..length {
                // SAFETY: `rest` is below `length`.
                total += unsafe { *left[row].add(rest) * right[stream].add(rest).read().widen() };
            }
            put(row, stream, total);
        }
    }
}
