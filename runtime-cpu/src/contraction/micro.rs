//! The register tile: a few rows times a few panels, summed without leaving the vector registers.

use std::ops::Range;

use fearless_simd::{Level, dispatch, prelude::*};

use super::layout::{Grid, Lines, Panels};
use super::parts::Parts;

/// How many depths one turn of the inner loop takes.
const UNROLL: usize = 4;

/// The `f32`s in a cache line.
pub(crate) const CACHE_LINE: usize = 16;

/// The inner loops for one instruction set.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Micro {
    pub level: Level,
    /// The lines in a panel.
    pub width: usize,
    /// The most rows in a register tile.
    pub height: usize,
}

/// One block of a product.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a> {
    pub left: Lines<'a>,
    pub right: Panels,
    pub panels: usize,
    pub sums: Grid,
    /// Whether the product is added to `sums`, rather than written over them.
    pub accumulates: bool,
    /// The panel that will be wanted after these. It is only prefetched.
    pub next: *const f32,
}

/// Panels to ask for, a little at each turn, while a tile is computed.
#[derive(Clone, Copy)]
struct Ahead {
    start: *const f32,
    step: isize,
    /// If one line a turn is too few, the distance between the places from which more are taken.
    /// Memory serves several streams faster than one.
    spread: isize,
}

impl Ahead {
    /// What the first of `tiles` asks for, so that together they cover `panels` over `depth`.
    #[inline]
    fn new(panels: Panels, depth: usize, tiles: usize) -> Self {
        let (streams, spread) = if tiles < UNROLL { (UNROLL, depth / UNROLL) } else { (1, 0) };
        let step = (panels.step.unsigned_abs() * UNROLL / streams).div_ceil(tiles) as isize;
        Self { start: panels.start, step, spread: spread as isize * panels.step }
    }

    #[inline(always)]
    fn fetch<S: Simd>(&mut self, panels: usize, gap: isize) {
        for panel in 0..panels as isize {
            for line in 0..(2 * S::f32s::LEN).div_ceil(CACHE_LINE) {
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
const fn capacity<S: Simd>() -> usize {
    if S::f32s::LEN == 16 || cfg!(target_arch = "aarch64") { 12 } else { 6 }
}

impl Micro {
    /// The tiles that are worth trying, the best guess first.
    pub fn choices(level: Level) -> impl Iterator<Item = Self> {
        fn shape<S: Simd>(_: S) -> (usize, usize) {
            (2 * S::f32s::LEN, capacity::<S>())
        }
        let (width, capacity) = dispatch!(level, simd => shape(simd));
        (6..=capacity).step_by(6).map(move |height| Self { level, width, height })
    }

    /// Computes `block`.
    ///
    /// # Safety
    /// Its lines and panels must be readable over the lines' whole depth, and `sums` must be this
    /// thread's own, with a row for each line and a column for each line of the panels.
    pub unsafe fn multiply(self, block: &Block) {
        // SAFETY: the caller's promise is passed on.
        dispatch!(self.level, simd => unsafe { sweep(simd, self.height, block) });
    }
}

/// Takes each group of panels down all the rows, so that it stays in the nearest cache.
///
/// # Safety
/// As for [`Micro::multiply`].
#[inline(never)]
unsafe fn sweep<S: Simd>(simd: S, height: usize, block: &Block) {
    let tiles = Parts::of_at_most(block.left.count, height, 1);
    let tallest = block.left.count.min(height);
    let (width, depth) = (2 * S::f32s::LEN, block.left.depth());
    let mut panel = 0;
    while panel < block.panels {
        let room = (capacity::<S>() / tallest).min(block.panels - panel);
        let group = match room {
            4.. if tallest <= 2 => 4,
            2.. if tallest != 3 || capacity::<S>() > 6 => 2,
            _ => 1,
        };
        let right = block.right.skip(panel);
        let is_last = panel + group == block.panels;
        let next = if is_last { block.next } else { right.skip(group).start };
        // Each tile asks for its own share of what comes next.
        let mut ahead = Ahead::new(Panels { start: next, ..right }, depth, tiles.count);
        for rows in tiles.iter() {
            let sums = block.sums.at(rows.start, panel * width);
            // SAFETY: the tile is a part of the block.
            unsafe { tile_of_shape(simd, block, rows, group, right, sums, ahead) };
            ahead.start = ahead.start.wrapping_offset(ahead.step * (depth / UNROLL) as isize);
        }
        panel += group;
    }
}

/// # Safety
/// As for [`tile`].
#[inline(always)]
unsafe fn tile_of_shape<S: Simd>(
    simd: S,
    block: &Block,
    rows: Range<usize>,
    panels: usize,
    right: Panels,
    sums: Grid,
    ahead: Ahead,
) {
    macro_rules! shapes {
        ($($rows:literal x $panels:literal),*) => {
            match (rows.len(), panels) {
                $(($rows, $panels) if const { $rows * $panels <= capacity::<S>() } => {
                    // SAFETY: the caller's promise is passed on.
                    unsafe { tile::<S, $rows, $panels>(simd, block, rows.start, right, sums, ahead) }
                })*
                _ => unreachable!("every tile fits the registers"),
            }
        };
    }
    shapes!(
        1 x 1, 2 x 1, 3 x 1, 4 x 1, 5 x 1, 6 x 1, 7 x 1, 8 x 1, 9 x 1, 10 x 1, 11 x 1, 12 x 1,
        1 x 2, 2 x 2, 3 x 2, 4 x 2, 5 x 2, 6 x 2, 1 x 4, 2 x 4
    );
}

/// The product of the block's lines from `first` on with `right`, in `sums`.
///
/// # Safety
/// The block must have that many lines, and the rest is as for [`Micro::multiply`].
#[inline(never)]
#[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
unsafe fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    block: &Block,
    first: usize,
    right: Panels,
    sums: Grid,
    ahead: Ahead,
) {
    simd.vectorize(
        #[inline(always)]
        // SAFETY: every access is to an element of these lines, panels or sums.
        move || unsafe {
            let Lines { starts, count, run, step } = block.left;
            let lanes = S::f32s::LEN;
            let mut totals = [[[S::f32s::splat(simd, 0.0); 2]; PANELS]; ROWS];
            let (mut right, mut ahead, mut table) = (right, ahead, first);
            while table < starts.len() {
                let lines = starts.as_ptr().add(table).cast::<[*const f32; ROWS]>().read();
                let (mut at, mut remaining) = (0, run);
                while step == 1 && remaining >= UNROLL {
                    // Fewer rows wait for memory, where the processor's own prefetching does better.
                    if ROWS > 2 {
                        ahead.fetch::<S>(PANELS, right.gap);
                    }
                    add_depth(simd, &mut totals, &lines, at, &mut right);
                    add_depth(simd, &mut totals, &lines, at + 1, &mut right);
                    add_depth(simd, &mut totals, &lines, at + 2, &mut right);
                    add_depth(simd, &mut totals, &lines, at + 3, &mut right);
                    (at, remaining) = (at + UNROLL as isize, remaining - UNROLL);
                }
                while remaining > 0 {
                    add_depth(simd, &mut totals, &lines, at, &mut right);
                    (at, remaining) = (at + step, remaining - 1);
                }
                table += count;
            }
            let accumulates = block.accumulates;
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    for half in 0..2 {
                        let place = sums.at(row, (2 * panel + half) * lanes).start;
                        let total = totals[row][panel][half];
                        store::<S>(
                            if accumulates { total + load(simd, place) } else { total },
                            place,
                        );
                    }
                }
            }
        },
    );
}

/// Adds the products at one depth, and moves `right` on to the next.
///
/// # Safety
/// The lines must be readable at `at`, and the panels at their start.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
unsafe fn add_depth<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    totals: &mut [[[S::f32s; 2]; PANELS]; ROWS],
    lines: &[*const f32; ROWS],
    at: isize,
    right: &mut Panels,
) {
    let mut columns = [[S::f32s::splat(simd, 0.0); 2]; PANELS];
    for panel in 0..PANELS {
        let start = right.skip(panel).start;
        // SAFETY: a panel is two vectors wide.
        columns[panel] = unsafe { [load(simd, start), load(simd, start.add(S::f32s::LEN))] };
    }
    for row in 0..ROWS {
        // SAFETY: the caller vouches for this element.
        let factor = S::f32s::splat(simd, unsafe { *lines[row].offset(at) });
        for panel in 0..PANELS {
            for half in 0..2 {
                totals[row][panel][half] =
                    factor.mul_add(columns[panel][half], totals[row][panel][half]);
            }
        }
    }
    right.start = right.start.wrapping_offset(right.step);
}

/// # Safety
/// A vector's worth must be readable at `from`.
#[inline(always)]
pub(crate) unsafe fn load<S: Simd>(simd: S, from: *const f32) -> S::f32s {
    // SAFETY: the array is a vector's worth of `f32`s, and is aligned like one of them.
    S::f32s::load_array(simd, unsafe { from.cast::<<S::f32s as SimdBase<S>>::Array>().read() })
}

/// # Safety
/// A vector's worth must be writable at `to`.
#[inline(always)]
pub(crate) unsafe fn store<S: Simd>(vector: S::f32s, to: *mut f32) {
    // SAFETY: the array is a vector's worth of `f32`s, and is aligned like one of them.
    unsafe { to.cast::<<S::f32s as SimdBase<S>>::Array>().write(vector.to_array()) }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and every x86-64 processor has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    let _ = address;
}
