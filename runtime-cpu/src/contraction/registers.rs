//! The register tile: a few rows times a few panels, summed without leaving the vector registers.

use super::footprint::Touched;
use super::lanes::Lanes;
use super::layout::{Grid, Lines, Panels};
use super::micro::Block;
use super::vector::{CACHE_LINE, prefetch, prefetch_to_write};

/// How many depths one turn of the inner loop takes.
const UNROLL: usize = 4;

/// The part of a block that one register tile computes.
pub(super) struct Tile<'a> {
    pub block: &'a Block<'a>,
    pub first_row: usize,
    pub first_column: usize,
    pub right: Panels,
    pub sums: Grid,
    pub ahead: Ahead,
}

/// Panels to ask for, a little at each turn, while a tile is computed.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    start: *const f32,
    step: isize,
    /// If one line a turn is too few, the distance between the places from which more are taken.
    /// Memory serves several streams faster than one.
    spread: isize,
}

impl Ahead {
    /// What the first of `tiles` asks for, so that together they cover `panels` over `depth`.
    #[inline]
    pub fn new(panels: Panels, depth: usize, tiles: usize) -> Self {
        let (streams, spread) = if tiles < UNROLL { (UNROLL, depth / UNROLL) } else { (1, 0) };
        let step = (panels.step.unsigned_abs() * UNROLL / streams).div_ceil(tiles) as isize;
        Self { start: panels.start, step, spread: spread as isize * panels.step }
    }

    /// What the tile after this one asks for.
    #[inline]
    pub fn after(self, depth: usize) -> Self {
        Self { start: self.start.wrapping_offset(self.step * (depth / UNROLL) as isize), ..self }
    }

    #[inline(always)]
    fn fetch<S: Lanes>(&mut self, panels: usize, gap: isize) {
        for panel in 0..panels as isize {
            for line in 0..(2 * S::LEN).div_ceil(CACHE_LINE) {
                let start = self.start.wrapping_offset(panel * gap).wrapping_add(line * CACHE_LINE);
                prefetch(start);
                if self.spread != 0 {
                    for stream in 1..UNROLL as isize {
                        prefetch(start.wrapping_offset(stream * self.spread));
                    }
                }
            }
        }
        self.start = self.start.wrapping_offset(self.step);
    }
}

/// How many rows times panels fit in the registers, beside the operands.
#[inline]
pub(super) const fn capacity(lanes: usize) -> usize {
    if lanes == 16 || cfg!(target_arch = "aarch64") { 12 } else { 6 }
}

impl Tile<'_> {
    /// # Safety
    /// As for [`compute`](Self::compute).
    #[inline(always)]
    pub unsafe fn compute_as<S: Lanes>(&self, simd: S, rows: usize, vectors: usize) {
        macro_rules! shapes {
            ($($vectors:literal: $($rows:literal)*),*) => {
                match (rows, vectors) {
                    $($(($rows, $vectors) if const { $rows * usize::div_ceil($vectors, 2) <= capacity(S::LEN) } => {
                        // SAFETY: the caller's promise is passed on.
                        unsafe { self.compute::<S, $rows, $vectors>(simd) }
                    })*)*
                    _ => unreachable!("every tile fits the registers"),
                }
            };
        }
        shapes!(1: 1 2 3 4 5 6 7 8 9 10 11 12, 2: 1 2 3 4 5 6 7 8 9 10 11 12, 4: 1 2 3 4 5 6, 8: 1 2);
    }

    /// # Safety
    /// The block must have that many rows and vectors, and the rest is as for
    /// [`Micro::multiply`](super::micro::Micro::multiply).
    #[inline(never)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
    unsafe fn compute<S: Lanes, const ROWS: usize, const VECTORS: usize>(&self, simd: S) {
        simd.enable(
            #[inline(always)]
            // SAFETY: every access is to an element of these lines, panels or sums.
            move || unsafe {
                self.prefetch(ROWS, VECTORS * S::LEN);
                let (left, width) = (self.block.left, 2 * S::LEN as isize);
                let is_usual = left.step == 1 && self.right.step == width && self.ahead.spread == 0;
                // Tall tiles are bound by their instructions. Known steps let the compiler save some.
                let totals: [[_; VECTORS]; ROWS] = if ROWS > 3 && (1..=3).contains(&left.run) {
                    self.sum_short_runs(simd)
                } else if ROWS > 3 && is_usual {
                    let right = Panels { step: width, ..self.right };
                    let ahead = Ahead { spread: 0, ..self.ahead };
                    self.sum(simd, Lines { step: 1, ..left }, right, ahead)
                } else {
                    self.sum(simd, left, self.right, self.ahead)
                };
                let (sums, accumulates) = (self.sums, self.block.accumulates);
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        let place = sums.at(row, vector * S::LEN).start;
                        let total = totals[row][vector];
                        simd.store(
                            if accumulates { simd.add(total, simd.load(place)) } else { total },
                            place,
                        );
                    }
                }
            },
        );
    }

    /// Asks for what is read or written once the tile is summed.
    #[inline(always)]
    fn prefetch(&self, rows: usize, columns: usize) {
        let for_each_line = |grid: Grid, ask: fn(*const f32)| {
            for row in 0..rows {
                for column in (0..columns).step_by(CACHE_LINE) {
                    ask(grid.at(row, column).start);
                }
            }
        };
        if self.block.accumulates {
            for_each_line(self.sums, prefetch);
        }
        for Touched { grid, is_written } in self.block.touched {
            let grid = grid.at(self.first_row, self.first_column);
            match is_written {
                true => for_each_line(grid, prefetch_to_write),
                false => for_each_line(grid, prefetch),
            }
        }
    }

    /// The product of the tile's rows of `left` with `right`.
    ///
    /// # Safety
    /// As for [`compute`](Self::compute).
    #[inline(always)]
    unsafe fn sum<S: Lanes, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        Lines { starts, count, run, step }: Lines,
        mut right: Panels,
        mut ahead: Ahead,
    ) -> [[S::Vector; VECTORS]; ROWS] {
        let mut totals = [[simd.splat(0.0); VECTORS]; ROWS];
        let unrolled = if step == 1 { run - run % UNROLL } else { 0 };
        let mut table = self.first_row;
        while table < starts.len() {
            // SAFETY: every access is to an element of these lines or panels.
            unsafe {
                let lines = starts.as_ptr().add(table).cast::<[*const f32; ROWS]>().read();
                let mut at = 0;
                while at < unrolled as isize {
                    // Fewer rows wait for memory, where the processor's own prefetching does better.
                    if ROWS > 2 {
                        ahead.fetch::<S>(VECTORS / 2, right.gap);
                    }
                    add_depth(simd, &mut totals, &lines, at, &mut right);
                    add_depth(simd, &mut totals, &lines, at + 1, &mut right);
                    add_depth(simd, &mut totals, &lines, at + 2, &mut right);
                    add_depth(simd, &mut totals, &lines, at + 3, &mut right);
                    at += UNROLL as isize;
                }
                for depth in unrolled..run {
                    add_depth(simd, &mut totals, &lines, depth as isize * step, &mut right);
                }
            }
            table += count;
        }
        totals
    }

    /// The same as [`sum`](Self::sum), for runs of 1 to 3, such as a picture's colours. The tests of
    /// `run` keep the compiler from loading all three depths at once, which would spill.
    ///
    /// # Safety
    /// As for [`compute`](Self::compute).
    #[inline(always)]
    unsafe fn sum_short_runs<S: Lanes, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
    ) -> [[S::Vector; VECTORS]; ROWS] {
        let (Lines { starts, count, run, step }, mut right) = (self.block.left, self.right);
        let mut totals = [[simd.splat(0.0); VECTORS]; ROWS];
        let mut table = self.first_row;
        while table < starts.len() {
            // SAFETY: every access is to an element of these lines or panels.
            unsafe {
                let lines = starts.as_ptr().add(table).cast::<[*const f32; ROWS]>().read();
                add_depth(simd, &mut totals, &lines, 0, &mut right);
                if run > 1 {
                    add_depth(simd, &mut totals, &lines, step, &mut right);
                }
                if run > 2 {
                    add_depth(simd, &mut totals, &lines, 2 * step, &mut right);
                }
            }
            table += count;
        }
        totals
    }
}

/// Adds the products at one depth, and moves `right` on to the next.
///
/// # Safety
/// The lines must be readable at `at`, and the panels at their start.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
unsafe fn add_depth<S: Lanes, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    totals: &mut [[S::Vector; VECTORS]; ROWS],
    lines: &[*const f32; ROWS],
    at: isize,
    right: &mut Panels,
) {
    let mut columns = [simd.splat(0.0); VECTORS];
    for vector in 0..VECTORS {
        // SAFETY: a panel is two vectors wide.
        columns[vector] =
            unsafe { simd.load(right.skip(vector / 2).start.add(vector % 2 * S::LEN)) };
    }
    for row in 0..ROWS {
        // SAFETY: the caller vouches for this element.
        let factor = simd.splat(unsafe { *lines[row].offset(at) });
        for vector in 0..VECTORS {
            totals[row][vector] = simd.mul_add(factor, columns[vector], totals[row][vector]);
        }
    }
    right.start = right.start.wrapping_offset(right.step);
}
