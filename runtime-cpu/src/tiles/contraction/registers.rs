//! The register tile: a few rows times a few panels, summed without leaving the vector registers.

use pleach_platform::IS_BROWSER;

use super::lanes::Lanes;
use super::parts::Parts;
use super::vector::{Float, per_line, prefetch, prefetch_to_write, settled};
use crate::tiles::layout::{Grid, Lines, PanelBlock, Panels, Sums, Touched};

/// How many depths one turn of the inner loop takes.
const UNROLL: usize = 4;

/// A browser's compiler has fewer than 16 registers to give, and in an unrolled loop it loads so far
/// ahead that it spills the sums.
pub(super) const PLAIN_HEIGHT: usize = if IS_BROWSER { 4 } else { 6 };

/// The part of a block that one register tile computes.
struct Tile<'a, T> {
    left: &'a Lines<'a, T>,
    first_row: usize,
    first_column: usize,
    right: Panels<T>,
    /// From the tile's first element on, but for what is `touched`.
    sums: Sums<'a, T>,
    ahead: Ahead<T>,
}

/// Panels to ask for, a little at each turn, while a tile is computed.
#[derive(Clone, Copy)]
struct Ahead<T> {
    start: *const T,
    step: isize,
    /// If one line a turn is too few, the distance between the places from which more are taken.
    /// Memory serves several streams faster than one.
    spread: isize,
}

impl<T> Ahead<T> {
    /// What the first of `tiles` asks for, so that together they cover `panels` over `depth`.
    #[inline]
    fn new(panels: Panels<T>, depth: usize, tiles: usize) -> Self {
        let (streams, spread) = if tiles < UNROLL { (UNROLL, depth / UNROLL) } else { (1, 0) };
        let step = (panels.step.unsigned_abs() * UNROLL / streams).div_ceil(tiles) as isize;
        Self { start: panels.start, step, spread: spread as isize * panels.step }
    }

    /// What the tile after this one asks for.
    #[inline]
    fn after(self, depth: usize) -> Self {
        Self { start: self.start.wrapping_offset(self.step * (depth / UNROLL) as isize), ..self }
    }

    #[inline(always)]
    fn fetch<S: Lanes<T>>(&mut self, panels: usize, gap: isize) {
        for panel in 0..panels as isize {
            for line in 0..(2 * S::LEN).div_ceil(per_line::<T>()) {
                let start =
                    self.start.wrapping_offset(panel * gap).wrapping_add(line * per_line::<T>());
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
pub(super) const fn capacity<T: Float>(lanes: usize) -> usize {
    let has_32_registers = lanes == per_line::<T>() || cfg!(target_arch = "aarch64");
    if has_32_registers && T::HAS_TALL_TILES { 12 } else { PLAIN_HEIGHT }
}

/// Multiplies `left` by `right`, in tiles of at most `height` rows, or as many as fit for a panel that
/// is left by itself. It takes each group of panels down all the rows, so that it stays in the nearest
/// cache.
///
/// # Safety
/// As for [`TileKernel::multiply`](super::kernels::TileKernel::multiply).
#[inline(never)]
pub(super) unsafe fn multiply<S: Lanes<T>, T: Float>(
    simd: S,
    height: usize,
    left: &Lines<T>,
    &PanelBlock { panels: all, columns, next }: &PanelBlock<T>,
    sums: &Sums<T>,
) {
    let tallest = left.count.min(height);
    let (width, depth) = (2 * S::LEN, left.depth());
    let (panels, mut panel) = (columns.div_ceil(width), 0);
    while panel < panels {
        let room = (capacity::<T>(S::LEN) / tallest).min(panels - panel);
        let group = match room {
            4.. if tallest <= 2 => 4,
            2.. if tallest != 3 || capacity::<T>(S::LEN) > 6 => 2,
            _ => 1,
        };
        let is_half_empty = columns - panel * width <= width / 2;
        let vectors = if is_half_empty { 1 } else { 2 * group };
        let tiles = Parts::of_at_most(
            left.count,
            if group == 1 { capacity::<T>(S::LEN) } else { height },
            1,
        );
        let right = all.skip(panel);
        let next = if panel + group == panels { next } else { right.skip(group).start };
        // Each tile asks for its own share of what comes next.
        let mut ahead = Ahead::new(Panels { start: next, ..right }, depth, tiles.count);
        for rows in tiles.iter() {
            let (first_row, first_column) = (rows.start, panel * width);
            let sums = Sums { grid: sums.grid.at(first_row, first_column), ..*sums };
            let tile = Tile { left, first_row, first_column, right, sums, ahead };
            // SAFETY: the tile is a part of the block.
            unsafe { tile.compute_as(simd, rows.len(), vectors) };
            ahead = ahead.after(depth);
        }
        panel += group;
    }
}

/// Asks for each cache line in the first `rows` and `columns` of `grid`.
#[inline(always)]
fn for_each_line<T: Copy>(grid: Grid<T>, rows: usize, columns: usize, ask: impl Fn(*const T)) {
    for row in 0..rows {
        for column in (0..columns).step_by(per_line::<T>()) {
            ask(grid.at(row, column).start);
        }
    }
}

impl<T: Float> Tile<'_, T> {
    /// # Safety
    /// As for [`compute`](Self::compute).
    #[inline(always)]
    unsafe fn compute_as<S: Lanes<T>>(&self, simd: S, rows: usize, vectors: usize) {
        macro_rules! shapes {
            ($($vectors:literal: $($rows:literal)*),*) => {
                match (rows, vectors) {
                    $($(($rows, $vectors) if const { $rows * usize::div_ceil($vectors, 2) <= capacity::<T>(S::LEN) } => {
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
    /// The block must have that many rows and vectors, and the rest is as for [`multiply`].
    #[inline(never)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
    unsafe fn compute<S: Lanes<T>, const ROWS: usize, const VECTORS: usize>(&self, simd: S) {
        simd.enable(
            #[inline(always)]
            // SAFETY: every access is to an element of these lines, panels or sums.
            move || unsafe {
                self.prefetch(ROWS, VECTORS * S::LEN);
                let (left, width) = (*self.left, 2 * S::LEN as isize);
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
                let Sums { grid: sums, accumulates, .. } = self.sums;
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
        if self.sums.accumulates {
            for_each_line(self.sums.grid, rows, columns, prefetch);
        }
        for Touched { grid, is_written } in self.sums.touched {
            let grid = grid.at(self.first_row, self.first_column);
            match is_written {
                true => for_each_line(grid, rows, columns, prefetch_to_write),
                false => for_each_line(grid, rows, columns, prefetch),
            }
        }
    }

    /// The product of the tile's rows of `left` with `right`.
    ///
    /// # Safety
    /// As for [`compute`](Self::compute).
    #[inline(always)]
    unsafe fn sum<S: Lanes<T>, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        Lines { starts, count, run, step }: Lines<T>,
        mut right: Panels<T>,
        mut ahead: Ahead<T>,
    ) -> [[S::Vector; VECTORS]; ROWS] {
        let mut totals = [[simd.splat(T::default()); VECTORS]; ROWS];
        let unrolled = if step == 1 && !IS_BROWSER { run - run % UNROLL } else { 0 };
        let mut table = self.first_row;
        while table < starts.len() {
            // SAFETY: every access is to an element of these lines or panels.
            unsafe {
                let lines = starts.as_ptr().add(table).cast::<[*const T; ROWS]>().read();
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
    unsafe fn sum_short_runs<S: Lanes<T>, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
    ) -> [[S::Vector; VECTORS]; ROWS] {
        let (Lines { starts, count, run, step }, mut right) = (*self.left, self.right);
        let mut totals = [[simd.splat(T::default()); VECTORS]; ROWS];
        let mut table = self.first_row;
        while table < starts.len() {
            // SAFETY: every access is to an element of these lines or panels.
            unsafe {
                let lines = starts.as_ptr().add(table).cast::<[*const T; ROWS]>().read();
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
unsafe fn add_depth<S: Lanes<T>, T: Float, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    totals: &mut [[S::Vector; VECTORS]; ROWS],
    lines: &[*const T; ROWS],
    at: isize,
    right: &mut Panels<T>,
) {
    let mut columns = [simd.splat(T::default()); VECTORS];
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
            // A row behind, so that the next row's load has this one's time.
            let earlier = &mut totals[(row + ROWS - 1) % ROWS][vector];
            *earlier = settled(*earlier);
        }
    }
    right.start = right.start.wrapping_offset(right.step);
}
