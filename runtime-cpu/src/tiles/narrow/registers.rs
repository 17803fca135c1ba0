//! The register tile: a few rows times a panel, by dot products of words.

use super::factors::Encoding;
use super::slice::{Ahead, Slice};
use super::words::Words;
use crate::tiles::contraction::parts::Parts;
use crate::tiles::contraction::vector::prefetch_near;
use crate::tiles::layout::Grid;

/// The most rows of a tile that also splits nibbles, which takes registers.
const NIBBLE_ROWS: usize = 4;

const LOW_NIBBLES: u32 = 0x0F0F_0F0F;

/// # Safety
/// All that `slice` names must be there, and its sums this thread's own, with room for the panel.
#[inline(never)]
pub(super) unsafe fn multiply<S: Words>(simd: S, slice: &Slice) {
    let height = if slice.is_nibbles() { S::ROWS.min(NIBBLE_ROWS) } else { S::ROWS };
    let tiles = Parts::of_at_most(slice.rows, height, 1);
    let mut ahead = slice.next.share(tiles.count * slice.words / 2);
    let is_half_empty = S::VECTORS == 4 && slice.columns <= 2 * S::LEN;
    let vectors = if is_half_empty && !slice.is_nibbles() { 2 } else { S::VECTORS };
    for rows in tiles.iter() {
        slice.touch(rows.clone());
        macro_rules! shapes {
            ($($nibbles:literal $vectors:literal: $($rows:literal)*),*) => {
                match (rows.len(), vectors, slice.is_nibbles()) {
                    $($(($rows, $vectors, $nibbles) if const {
                        $rows <= S::ROWS && ($vectors == S::VECTORS || ($vectors == 2 && !$nibbles))
                    } => {
                        // SAFETY: the tile is a part of the slice.
                        unsafe { tile::<S, $rows, $vectors, $nibbles>(simd, slice, rows.start, ahead) }
                    })*)*
                    _ => unreachable!("every tile fits the registers"),
                }
            };
        }
        shapes!(false 2: 1 2 3 4 5 6, false 4: 1 2 3 4 5 6, true 2: 1 2 3 4, true 4: 1 2 3 4);
        ahead.start = ahead.start.wrapping_add(ahead.bytes * slice.words / 2);
    }
}

/// # Safety
/// The slice must have that many rows from `first` on, and the rest is as for [`multiply`].
#[inline(never)]
#[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
unsafe fn tile<S: Words, const ROWS: usize, const VECTORS: usize, const NIBBLES: bool>(
    simd: S,
    slice: &Slice,
    first: usize,
    ahead: Ahead,
) {
    simd.enable(
        #[inline(always)]
        // SAFETY: every access is to an element of these rows, panels or sums.
        move || unsafe {
            let mut cursor = Cursor { left: slice.left.at(first, 0), right: slice.right, ahead };
            let (sums, mut totals) = (slice.sums.at(first, 0), [[simd.splat(0); VECTORS]; ROWS]);
            let Some(&blocks) = slice.blocks else {
                for row in 0..if slice.accumulates { ROWS } else { 0 } {
                    for vector in 0..VECTORS {
                        totals[row][vector] = simd.load(sums.at(row, vector * S::LEN).start);
                    }
                }
                let totals = cursor.add::<S, ROWS, VECTORS, NIBBLES>(simd, totals, slice.words);
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        simd.store(totals[row][vector], sums.at(row, vector * S::LEN).start);
                    }
                }
                return;
            };
            let start = slice.start / blocks.words;
            for block in start..start + slice.words / blocks.words {
                let terms = blocks.terms.at(block, first).start;
                // The next tile's rows and terms are too scattered for the processor to foresee.
                prefetch_near(terms.wrapping_add(2 * ROWS));
                for row in 0..ROWS {
                    prefetch_near(cursor.left.at(ROWS + row, 0).start);
                    totals[row] = [simd.splat((*terms.add(row)).start as u32); VECTORS];
                }
                let totals = cursor.add::<S, ROWS, VECTORS, NIBBLES>(simd, totals, blocks.words);
                blocks.add(simd, [block, 0], terms, totals, sums);
            }
        },
    );
}

/// A tile's place along its slice.
struct Cursor {
    left: Grid<u8>,
    right: *const u32,
    ahead: Ahead,
}

impl Cursor {
    /// `totals`, plus the products of the next `words`.
    ///
    /// # Safety
    /// Both factors must have them.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
    unsafe fn add<S: Words, const ROWS: usize, const VECTORS: usize, const NIBBLES: bool>(
        &mut self,
        simd: S,
        mut totals: [[S::Vector; VECTORS]; ROWS],
        words: usize,
    ) -> [[S::Vector; VECTORS]; ROWS] {
        for _ in 0..words / 2 {
            self.ahead.fetch();
            for half in 0..2 {
                let mut columns = [simd.splat(0); VECTORS];
                for vector in 0..VECTORS {
                    // SAFETY: the caller vouches for this word.
                    let words = unsafe { simd.load(self.right.add(vector * S::LEN)) };
                    columns[vector] = if NIBBLES { nibbles(simd, words, half) } else { words };
                }
                for row in 0..ROWS {
                    // SAFETY: as above.
                    let word = simd.splat(unsafe { *self.left.at(row, 0).start.cast() });
                    for vector in 0..VECTORS {
                        let total = &mut totals[row][vector];
                        *total = match NIBBLES {
                            true => simd.dot_nibbles(*total, columns[vector], word),
                            false => simd.dot(*total, columns[vector], word),
                        };
                    }
                }
                self.left = self.left.at(0, size_of::<u32>());
                if !NIBBLES || half == 1 {
                    self.right = self.right.wrapping_add(S::VECTORS * S::LEN);
                }
            }
        }
        totals
    }
}

#[inline(always)]
fn nibbles<S: Words>(simd: S, words: S::Vector, half: u32) -> S::Vector {
    simd.and(simd.shift_right(words, 4 * half), simd.splat(LOW_NIBBLES))
}

/// The four words of bytes in three of [`Encoding::Sixes`].
#[inline(always)]
fn sixes<S: Words>(simd: S, [a, b, c]: [S::Vector; 3]) -> [S::Vector; 4] {
    let low = simd.splat(0x3F3F_3F3F);
    let first = simd.and(simd.shift_right(a, 6), simd.splat(0x0303_0303));
    let second = simd.and(simd.shift_right(b, 4), simd.splat(0x0C0C_0C0C));
    let third = simd.and(simd.shift_right(c, 2), simd.splat(0x3030_3030));
    [simd.and(a, low), simd.and(b, low), simd.and(c, low), simd.xor(simd.xor(first, second), third)]
}

/// `slice`, with its nibbles or its sixes split into bytes at `to`. This takes about as long as
/// a row does, and so asks for a row's share of the memory ahead.
///
/// # Safety
/// Its panel must be readable, and `to` this thread's own, with room for it as bytes.
pub(super) unsafe fn unpacked<'a, S: Words>(simd: S, slice: Slice<'a>, to: *mut u32) -> Slice<'a> {
    let (width, words) = (S::VECTORS * S::LEN, if slice.is_nibbles() { 2 } else { 4 });
    let groups = slice.words / words;
    let mut ahead = slice.next.share((slice.rows + 1) * groups);
    simd.enable(
        #[inline(always)]
        // SAFETY: the caller vouches for both.
        || unsafe {
            for group in 0..groups {
                ahead.fetch();
                for at in (0..width).step_by(S::LEN) {
                    let to = to.add(words * group * width + at);
                    if slice.is_nibbles() {
                        let pair = simd.load(slice.right.add(group * width + at));
                        simd.store(nibbles(simd, pair, 0), to);
                        simd.store(nibbles(simd, pair, 1), to.add(width));
                        continue;
                    }
                    let from = slice.right.add(3 * group * width + at);
                    let three = [
                        simd.load(from),
                        simd.load(from.add(width)),
                        simd.load(from.add(2 * width)),
                    ];
                    for (nth, bytes) in sixes(simd, three).into_iter().enumerate() {
                        simd.store(bytes, to.add(nth * width));
                    }
                }
            }
        },
    );
    let next = Ahead { bytes: slice.next.bytes.saturating_sub(ahead.bytes * groups), ..ahead };
    Slice { right: to, encoding: Encoding::Bytes, next, ..slice }
}
