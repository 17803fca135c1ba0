//! A block of a product, computed one [register tile](super::registers) after another.

use fearless_simd::{Level, dispatch};

#[cfg(target_arch = "x86_64")]
use super::avx512::Avx512;
use super::footprint::Touched;
use super::lanes::Lanes;
use super::layout::{Grid, Lines, Panels};
use super::parts::Parts;
use super::registers::{Ahead, Tile, capacity};
use crate::machine::Machine;

/// The inner loops for one instruction set.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Micro {
    pub level: Level,
    /// The lines in a panel: two of the machine's vectors, which may be wider than the level's.
    pub width: usize,
    /// The most rows in a register tile.
    pub height: usize,
}

/// One block of a product.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a> {
    pub left: Lines<'a>,
    pub right: Panels,
    /// The lines of `right` whose sums are wanted.
    pub columns: usize,
    pub sums: Grid,
    /// Whether the product is added to `sums`, rather than written over them.
    pub accumulates: bool,
    /// The panel that will be wanted after these. It is only prefetched.
    pub next: *const f32,
    /// Matrices whose elements will be wanted with these sums. They too are only prefetched.
    pub touched: &'a [Touched],
}

impl Micro {
    /// The tiles that are worth trying, the best guess first.
    pub fn choices(&Machine { level, isa, .. }: &Machine) -> impl Iterator<Item = Self> + use<> {
        fn lanes_of<S: Lanes>(_: S) -> usize {
            S::LEN
        }
        let lanes = dispatch!(level, simd => lanes_of(simd)).max(isa.lanes());
        (6..=capacity(lanes)).step_by(6).map(move |height| Self { level, width: 2 * lanes, height })
    }

    /// Computes `block`.
    ///
    /// # Safety
    /// Its lines and panels must be readable over the lines' whole depth, and `sums` must be this
    /// thread's own, with a row for each line and a column for each line of the panels.
    pub unsafe fn multiply(self, block: &Block) {
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = self.avx512() {
            // SAFETY: the caller's promise is passed on.
            return unsafe { sweep(simd, self.height, block) };
        }
        // SAFETY: the caller's promise is passed on.
        dispatch!(self.level, simd => unsafe { sweep(simd, self.height, block) });
    }

    /// The vectors to use in place of the level's, if the panels are made for them.
    #[cfg(target_arch = "x86_64")]
    #[inline]
    pub fn avx512(self) -> Option<Avx512> {
        Avx512::detect().filter(|_| self.width == 2 * Avx512::LEN)
    }
}

/// Takes each group of panels down all the rows, so that it stays in the nearest cache.
///
/// # Safety
/// As for [`Micro::multiply`].
#[inline(never)]
unsafe fn sweep<S: Lanes>(simd: S, height: usize, block: &Block) {
    let tiles = Parts::of_at_most(block.left.count, height, 1);
    let tallest = block.left.count.min(height);
    let (width, depth) = (2 * S::LEN, block.left.depth());
    let (panels, mut panel) = (block.columns.div_ceil(width), 0);
    while panel < panels {
        let room = (capacity(S::LEN) / tallest).min(panels - panel);
        let group = match room {
            4.. if tallest <= 2 => 4,
            2.. if tallest != 3 || capacity(S::LEN) > 6 => 2,
            _ => 1,
        };
        let is_half_empty = block.columns - panel * width <= width / 2;
        let vectors = if is_half_empty { 1 } else { 2 * group };
        let right = block.right.skip(panel);
        let next = if panel + group == panels { block.next } else { right.skip(group).start };
        // Each tile asks for its own share of what comes next.
        let mut ahead = Ahead::new(Panels { start: next, ..right }, depth, tiles.count);
        for rows in tiles.iter() {
            let (first_row, first_column) = (rows.start, panel * width);
            let sums = block.sums.at(first_row, first_column);
            let tile = Tile { block, first_row, first_column, right, sums, ahead };
            // SAFETY: the tile is a part of the block.
            unsafe { tile.compute_as(simd, rows.len(), vectors) };
            ahead = ahead.after(depth);
        }
        panel += group;
    }
}
