//! Rows of floats times a panel of codes. The codes become floats on their way from memory: in
//! registers for a single row, and for more in a copy that the tiles of `f32`s multiply.

use super::PER_WORD;
use super::factors::Encoding;
use super::slice::{Blocks, Slice};
use super::words::Words;
use crate::tiles::contraction::kernels::TileKernel;
use crate::tiles::contraction::micro::Micro;
use crate::tiles::contraction::vector::settled;
use crate::tiles::layout::{Grid, Lines, PanelBlock, Panels, Right, Sums};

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
        *total = settled(simd.mul_add(factor, weights, *total));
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
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match (self.slice.encoding, self.slice.levels) {
                (Encoding::Crumbs, _) => self.pour_as::<S, K, 2, false>(simd, sink),
                (Encoding::Nibbles, None) => self.pour_as::<S, K, 4, false>(simd, sink),
                (Encoding::Nibbles, Some(_)) => self.pour_as::<S, K, 4, true>(simd, sink),
                (_, None) => self.pour_as::<S, K, 8, false>(simd, sink),
                (_, Some(_)) => self.pour_as::<S, K, 8, true>(simd, sink),
            }
        }
    }

    /// # Safety
    /// As for [`pour`](Self::pour).
    #[inline(never)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
    unsafe fn pour_as<S: Words, K: Sink<S>, const BITS: u32, const LEVELS: bool>(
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
                let mask = simd.splat((1 << BITS) - 1);
                let table = slice.levels.map_or(&[0; 256], |levels| &levels.words);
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
                                let row = if BITS == 8 { half * S::VECTORS } else { 0 };
                                let mut words = simd.load(right.add((row + vector) * S::LEN));
                                if BITS == 2 {
                                    words = simd.shift_right(words, 2 * (pair % 2) as u32);
                                }
                                let codes = simd.shift_right(words, 8 * byte + if BITS == 8 { 0 } else { 4 * half as u32 });
                                let steps = match (LEVELS, BITS) {
                                    (true, 8) => simd.look_up(table, codes),
                                    (true, _) => simd.look_up_nibbles(table, codes),
                                    _ => simd.add_floats(simd.to_floats(simd.and(codes, mask)), shifts[vector]),
                                };
                                let weights = simd.mul_add(steps, scales[vector], offsets[vector]);
                                sink.take(simd, 2 * PER_WORD * pair + $nth, vector, weights);
                            })*};
                        }
                        codes!(0 1 2 3 4 5 6 7);
                        let rows = if BITS == 2 { pair % 2 } else { BITS as usize / 4 };
                        right = right.add(rows * S::VECTORS * S::LEN);
                        pair += 1;
                    }
                }
                sink
            },
        )
    }
}
