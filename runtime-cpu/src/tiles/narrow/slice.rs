//! What the inner loops are given: some rows, and a slice of one panel's depth.

use std::ops::Range;

use pleach_graph::f16;

use super::factors::Encoding;
use super::levels::Levels;
use super::words::Words;
use crate::memory::LINE;
use crate::tiles::contraction::vector::{prefetch, prefetch_to_write};
use crate::tiles::layout::{Grid, Touched};

/// The words of a matrix unit's register. The depth of a panel is padded to them.
pub(super) const WORD_UNIT: usize = 16;
/// How far ahead of its use a plane of floats is asked for, in bytes.
const FLOATS_AHEAD: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Slice<'a> {
    /// The staged rows, from the start of the slice.
    pub left: Grid<u8>,
    pub rows: usize,
    /// The panel, from the start of the slice.
    pub right: *const u32,
    pub encoding: Encoding,
    /// What its codes stand for, if not for themselves.
    pub levels: Option<&'a Levels>,
    /// Where the slice starts, and its length, in words. Both are even.
    pub start: usize,
    pub words: usize,
    /// The panel's columns whose sums are wanted.
    pub columns: usize,
    pub sums: Grid<u32>,
    /// Whether the product is added to the sums, as it always is with blocks.
    pub accumulates: bool,
    pub blocks: Option<&'a Blocks>,
    /// The memory that will be wanted after the slice. It is only prefetched.
    pub next: Ahead,
    /// Matrices whose elements will be wanted with these sums. They are only prefetched.
    pub touched: &'a [Touched],
}

/// What turns the integer sums of each block into floats.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    /// The length of each.
    pub words: usize,
    /// For each block, a term for each row.
    pub terms: Grid<Term>,
    /// For each block, one of each of these for each column. A weight is `(code + shift) * scale + offset`.
    pub scales: Floats,
    pub shifts: Option<Floats>,
    pub offsets: Option<Floats>,
}

/// One block of one staged row.
#[derive(Clone, Copy)]
pub(super) struct Term {
    /// What its sums start from: the sum of its codes times the shift that all weights share.
    pub start: i32,
    pub scale: f32,
    /// The sum of its codes.
    pub sum: f32,
}

#[derive(Clone, Copy)]
pub(super) struct Floats {
    pub start: *const u8,
    pub are_halves: bool,
}

/// Memory to ask for.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    pub start: *const u8,
    pub bytes: usize,
}

impl Ahead {
    /// The first of so many equal shares.
    #[inline]
    pub fn share(self, count: usize) -> Self {
        Self { bytes: self.bytes.div_ceil(count.max(1)), ..self }
    }

    /// Asks for it, and becomes as much again after it.
    #[inline(always)]
    pub fn fetch(&mut self) {
        prefetch(self.start);
        let mut at = LINE;
        while at < self.bytes {
            prefetch(self.start.wrapping_add(at));
            at += LINE;
        }
        self.start = self.start.wrapping_add(self.bytes);
    }
}

impl Slice<'_> {
    /// Whether each word holds two: one in the low bits of its bytes, the next in the high.
    #[inline]
    pub fn is_nibbles(&self) -> bool {
        self.encoding == Encoding::Nibbles
    }

    /// Asks for what the epilogue will read and write in these `rows`.
    #[inline]
    pub fn touch(&self, rows: Range<usize>) {
        for Touched { grid, is_written } in self.touched {
            for row in rows.clone() {
                for column in (0..self.columns).step_by(LINE / size_of::<f32>()) {
                    let address = grid.at(row, column).start;
                    if *is_written { prefetch_to_write(address) } else { prefetch(address) }
                }
            }
        }
    }
}

impl Floats {
    /// Those of one block, in so many of the vectors across the panel, from the `first`.
    ///
    /// # Safety
    /// The plane must have that block.
    #[inline(always)]
    pub unsafe fn load<S: Words, const VECTORS: usize>(
        self,
        simd: S,
        block: usize,
        first: usize,
    ) -> [S::Vector; VECTORS] {
        let (at, mut vectors) = ((block * S::VECTORS + first) * S::LEN, [simd.splat(0); VECTORS]);
        // SAFETY: the caller vouches for it.
        unsafe {
            if self.are_halves {
                for (nth, vector) in vectors.iter_mut().enumerate().take(S::VECTORS) {
                    let from = self.start.cast::<f16>().add(at + nth * S::LEN);
                    prefetch(from.wrapping_byte_add(FLOATS_AHEAD));
                    *vector = simd.load_halves(from);
                }
            } else {
                for (nth, vector) in vectors.iter_mut().enumerate().take(S::VECTORS) {
                    let from = self.start.cast::<f32>().add(at + nth * S::LEN);
                    prefetch(from.wrapping_byte_add(FLOATS_AHEAD));
                    *vector = simd.load(from);
                }
            }
        }
        vectors
    }
}

impl Blocks {
    /// Scales the integer `totals` of one block and adds them to `sums`. They are of the rows that
    /// `terms` start with, and of the vectors across the panel from the `first`.
    ///
    /// # Safety
    /// The planes must have that block, and the terms and the sums those rows.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
    pub unsafe fn add<S: Words, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        [block, first]: [usize; 2],
        terms: *const Term,
        mut totals: [[S::Vector; VECTORS]; ROWS],
        sums: Grid<u32>,
    ) {
        macro_rules! each {
            (|$total:ident, $term:ident, $vector:ident| $new:expr) => {
                for row in 0..ROWS {
                    let $term = &*terms.add(row);
                    for $vector in 0..VECTORS {
                        let $total = totals[row][$vector];
                        totals[row][$vector] = $new;
                    }
                }
            };
        }
        // SAFETY: the caller vouches for all of these.
        unsafe {
            each!(|total, _term, vector| simd.to_floats(total));
            if let Some(shifts) = self.shifts {
                let shifts = shifts.load::<S, VECTORS>(simd, block, first);
                each!(|total, term, vector| simd.mul_add(
                    shifts[vector],
                    simd.splat_float(term.sum),
                    total
                ));
            }
            let scales = self.scales.load::<S, VECTORS>(simd, block, first);
            each!(|total, _term, vector| simd.mul_floats(total, scales[vector]));
            if let Some(offsets) = self.offsets {
                let offsets = offsets.load::<S, VECTORS>(simd, block, first);
                each!(|total, term, vector| simd.mul_add(
                    offsets[vector],
                    simd.splat_float(term.sum),
                    total
                ));
            }
            for row in 0..ROWS {
                let (scale, sums) =
                    (simd.splat_float((*terms.add(row)).scale), sums.at(row, 0).start);
                for vector in 0..VECTORS {
                    let place = sums.add(vector * S::LEN);
                    simd.store(simd.mul_add(totals[row][vector], scale, simd.load(place)), place);
                }
            }
        }
    }
}
