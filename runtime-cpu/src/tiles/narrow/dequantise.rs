//! Rows of floats times a panel of codes. The codes become floats on their way from memory: in
//! registers for a single row, and for more in a copy that the tiles of `f32`s multiply.

use super::slice::{Blocks, Slice};
use super::words::Words;
use crate::tiles::contraction::kernels::TileKernel;
use crate::tiles::contraction::micro::Micro;
use crate::tiles::layout::{Grid, Lines, PanelBlock, Panels, Right, Sums};

/// The codes in a word of bytes.
const PER_WORD: usize = 4;

/// The most rows that are given to the tiles of `f32`s at once.
const BAND: usize = 96;

/// A slice of weights, and what makes floats of its codes.
#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    pub slice: &'a Slice<'a>,
    pub blocks: &'a Blocks,
    /// What is added to every code.
    pub shift: i32,
}

/// What takes the weights.
trait Sink<S: Words> {
    /// # Safety
    /// It must be made for the slice that has this depth and this vector across its panel.
    unsafe fn take(&mut self, simd: S, depth: usize, vector: usize, weights: S::Vector);
}

/// The sums of one row, those of even and of odd depths apart.
struct Row<S: Words> {
    left: *const f32,
    totals: [[S::Vector; 4]; 2],
}

/// A copy, with a row for each depth in each panel of `f32`s.
struct Copied {
    /// Where each vector across the slice goes.
    starts: [*mut f32; 4],
    step: usize,
}

impl<S: Words> Sink<S> for Row<S> {
    #[inline(always)]
    unsafe fn take(&mut self, simd: S, depth: usize, vector: usize, weights: S::Vector) {
        // SAFETY: the row has the slice's depths.
        let factor = simd.splat_float(unsafe { *self.left.add(depth) });
        let total = &mut self.totals[depth % 2][vector];
        *total = simd.mul_add(factor, weights, *total);
    }
}

impl<S: Words> Sink<S> for Copied {
    #[inline(always)]
    unsafe fn take(&mut self, simd: S, depth: usize, vector: usize, weights: S::Vector) {
        // SAFETY: the copy has room for the slice.
        unsafe { simd.store(weights, self.starts[vector].add(depth * self.step)) }
    }
}

impl Weights<'_> {
    /// Adds their product with the slice's rows to its sums.
    ///
    /// # Safety
    /// As for [`registers::multiply`](super::registers::multiply). `copy` must be this thread's own,
    /// with room for the slice as floats, in whole panels of `micro`. So must the sums be.
    pub unsafe fn multiply<S: Words>(self, simd: S, micro: Micro, copy: *mut f32) {
        let Slice { left, rows, columns, words, sums, .. } = *self.slice;
        let left = |row: usize| left.at(row, 0).start.cast::<f32>().cast_const();
        let (depth, step) = (words * PER_WORD, micro.width);
        // SAFETY: the caller vouches for the slice and the copy.
        unsafe {
            if rows == 1 {
                let row = Row::<S> { left: left(0), totals: [[simd.splat(0); 4]; 2] };
                let [even, odd] = self.pour(simd, row).totals;
                return simd.enable(
                    #[inline(always)]
                    || {
                        for vector in 0..S::VECTORS {
                            let place = sums.at(0, vector * S::LEN).start;
                            let total = simd.add_floats(even[vector], odd[vector]);
                            simd.store(simd.add_floats(total, simd.load(place)), place);
                        }
                    },
                );
            }
            let start =
                |column: usize| copy.wrapping_add(column / step * step * depth + column % step);
            self.pour(simd, Copied { starts: [0, 1, 2, 3].map(|at| start(at * S::LEN)), step });
            let panels = Panels {
                start: copy.cast_const(),
                step: step as isize,
                gap: (step * depth) as isize,
            };
            let right =
                Right::Panels(PanelBlock { panels, columns, next: self.slice.next.start.cast() });
            for first in (0..rows).step_by(BAND) {
                let (starts, count): ([_; BAND], _) =
                    (std::array::from_fn(|row| left(first + row)), BAND.min(rows - first));
                let lines = Lines { starts: &starts[..count], count, run: depth, step: 1 };
                let grid = Grid { start: sums.at(first, 0).start.cast(), stride: sums.stride };
                f32::multiply(micro, lines, right, Sums { grid, accumulates: true, touched: &[] });
            }
        }
    }

    /// # Safety
    /// The slice must be readable, and `sink` made for it.
    unsafe fn pour<S: Words, K: Sink<S>>(self, simd: S, sink: K) -> K {
        let is_shifted = self.blocks.shifts.is_some() || self.shift != 0;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match (self.slice.is_nibbles(), is_shifted) {
                (false, false) => self.pour_as::<S, K, false, false>(simd, sink),
                (false, true) => self.pour_as::<S, K, false, true>(simd, sink),
                (true, false) => self.pour_as::<S, K, true, false>(simd, sink),
                (true, true) => self.pour_as::<S, K, true, true>(simd, sink),
            }
        }
    }

    /// # Safety
    /// As for [`pour`](Self::pour).
    #[inline(never)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
    unsafe fn pour_as<S: Words, K: Sink<S>, const NIBBLES: bool, const SHIFTED: bool>(
        self,
        simd: S,
        sink: K,
    ) -> K {
        simd.enable(
            #[inline(always)]
            // SAFETY: every access is to the slice, or to its blocks of the planes.
            move || unsafe {
                let (Self { slice, blocks, shift }, mut sink) = (self, sink);
                let (mut right, mut pair) = (slice.right, 0);
                let mut ahead = slice.next.share(slice.words / 2);
                let mask = simd.splat(if NIBBLES { 0xF } else { 0xFF });
                while pair < slice.words / 2 {
                    let block = (slice.start + 2 * pair) / blocks.words;
                    let scales = blocks.scales.load::<S, 4>(simd, block, 0);
                    let [mut shifts, mut offsets] = [[simd.splat_float(shift as f32); 4], [simd.splat(0); 4]];
                    if let Some(own) = blocks.shifts {
                        shifts = own.load(simd, block, 0);
                    }
                    if let Some(own) = blocks.offsets {
                        offsets = own.load(simd, block, 0);
                    }
                    let end = slice.words.min((block + 1) * blocks.words - slice.start) / 2;
                    while pair < end {
                        ahead.fetch();
                        macro_rules! codes {
                            ($($nth:literal)*) => {$(for vector in 0..S::VECTORS {
                                let (half, byte) = ($nth / PER_WORD, ($nth % PER_WORD) as u32);
                                let row = if NIBBLES { 0 } else { half * S::VECTORS };
                                let words = simd.load(right.add((row + vector) * S::LEN));
                                let bits = 8 * byte + if NIBBLES { 4 * half as u32 } else { 0 };
                                let mut steps = simd.to_floats(simd.and(simd.shift_right(words, bits), mask));
                                if SHIFTED {
                                    steps = simd.add_floats(steps, shifts[vector]);
                                }
                                let weights = simd.mul_add(steps, scales[vector], offsets[vector]);
                                sink.take(simd, 2 * PER_WORD * pair + $nth, vector, weights);
                            })*};
                        }
                        codes!(0 1 2 3 4 5 6 7);
                        right = right.add(if NIBBLES { 1 } else { 2 } * S::VECTORS * S::LEN);
                        pair += 1;
                    }
                }
                sink
            },
        )
    }
}
