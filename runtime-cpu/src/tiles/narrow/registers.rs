//! The register tile: a few rows times a panel, by dot products of words.

use super::factors::Encoding;
use super::slice::{Ahead, Slice};
use super::unpack::field;
use super::words::Words;
use crate::tiles::contraction::parts::Parts;
use crate::tiles::contraction::vector::prefetch_near;
use crate::tiles::layout::Grid;

/// The most rows of a tile that also splits nibbles, which takes registers.
const NIBBLE_ROWS: usize = 4;

// What the right-hand words of a tile hold. The left-hand ones have the other sign.
const UNSIGNED: u8 = 0;
const SIGNED: u8 = 1;
const NIBBLES: u8 = 2;

/// # Safety
/// All that `slice` names must be there, and its sums this thread's own, with room for the panel.
pub(super) unsafe fn multiply<S: Words>(simd: S, slice: &Slice) {
    // SAFETY: the caller's promise is passed on.
    unsafe { multiply_by::<S, Dots>(simd, slice) }
}

/// # Safety
/// As for [`multiply`].
#[inline(never)]
pub(super) unsafe fn multiply_by<S: Words, L: Loop<S>>(simd: S, slice: &Slice) {
    let height = if slice.blocks.is_some() { L::BLOCK_ROWS } else { S::ROWS };
    let height = if slice.is_nibbles() { height.min(NIBBLE_ROWS) } else { height };
    let tiles = Parts::of_at_most(slice.rows, height, 1);
    let mut ahead = slice.next.share(tiles.count * slice.words / 2);
    let filled = slice.columns.div_ceil(S::LEN).next_power_of_two();
    let (right, vectors) = match slice.encoding {
        Encoding::Nibbles => (NIBBLES, S::VECTORS),
        // Only units that take both sides as signed have such bytes in blocks.
        Encoding::SignedBytes if slice.blocks.is_none() => (SIGNED, filled),
        _ => (UNSIGNED, filled.max(2)),
    };
    for rows in tiles.iter() {
        slice.touch(rows.clone());
        macro_rules! shapes {
            ($($right:ident $vectors:literal: $($rows:literal)*),*) => {
                match (rows.len(), vectors, right) {
                    $($(($rows, $vectors, $right) if const {
                        $rows <= S::ROWS && ($vectors == S::VECTORS || ($vectors < S::VECTORS && $right != NIBBLES))
                    } => {
                        // SAFETY: the tile is a part of the slice.
                        unsafe { tile::<S, L, $rows, $vectors, $right>(simd, slice, rows.start, ahead) }
                    })*)*
                    _ => unreachable!("every tile fits the registers"),
                }
            };
        }
        shapes!(
            UNSIGNED 2: 1 2 3 4 5 6, UNSIGNED 4: 1 2 3 4 5 6,
            SIGNED 1: 1 2 3 4 5 6, SIGNED 2: 1 2 3 4 5 6, SIGNED 4: 1 2 3 4 5 6,
            NIBBLES 2: 1 2 3 4, NIBBLES 4: 1 2 3 4
        );
        ahead.start = ahead.start.wrapping_add(ahead.bytes * slice.words / 2);
    }
}

/// # Safety
/// The slice must have that many rows from `first` on, and the rest is as for [`multiply`].
#[inline(never)]
#[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
unsafe fn tile<S: Words, L: Loop<S>, const ROWS: usize, const VECTORS: usize, const RIGHT: u8>(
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
            let Some(&blocks) = slice.blocks.filter(|_| RIGHT != SIGNED && ROWS <= L::BLOCK_ROWS)
            else {
                for row in 0..if slice.accumulates { ROWS } else { 0 } {
                    for vector in 0..VECTORS {
                        totals[row][vector] = simd.load(sums.at(row, vector * S::LEN).start);
                    }
                }
                let totals = L::add::<ROWS, VECTORS, RIGHT>(simd, &mut cursor, totals, slice.words);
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
                let totals =
                    L::add::<ROWS, VECTORS, RIGHT>(simd, &mut cursor, totals, blocks.words);
                blocks.add(simd, [block, 0], terms, totals, sums);
            }
        },
    );
}

/// A tile's place along its slice. It moves by two words at a time.
pub(super) struct Cursor {
    pub left: Grid<u8>,
    right: *const u32,
    pub ahead: Ahead,
}

impl Cursor {
    /// One `vector` across the panel, in the first of the two words or the second.
    ///
    /// # Safety
    /// The panel must have it.
    #[inline(always)]
    pub unsafe fn column<S: Words, const RIGHT: u8>(
        &self,
        simd: S,
        word: usize,
        vector: usize,
    ) -> S::Vector {
        let row = if RIGHT == NIBBLES { 0 } else { word };
        // SAFETY: the caller vouches for it.
        let words = unsafe { simd.load(self.right.add((row * S::VECTORS + vector) * S::LEN)) };
        if RIGHT == NIBBLES { field(simd, words, 4 * word as u32, 0x0F) } else { words }
    }

    #[inline(always)]
    pub fn advance<S: Words, const RIGHT: u8>(&mut self) {
        let rows = if RIGHT == NIBBLES { 1 } else { 2 };
        self.left = self.left.at(0, 2 * size_of::<u32>());
        self.right = self.right.wrapping_add(rows * S::VECTORS * S::LEN);
    }
}

/// The inner loop of a tile.
pub(super) trait Loop<S: Words> {
    /// The most rows of a tile that also scales blocks, which takes registers.
    const BLOCK_ROWS: usize = S::ROWS;

    /// `totals`, plus the products of the next `words`.
    ///
    /// # Safety
    /// Both factors must have them.
    unsafe fn add<const ROWS: usize, const VECTORS: usize, const RIGHT: u8>(
        simd: S,
        cursor: &mut Cursor,
        totals: [[S::Vector; VECTORS]; ROWS],
        words: usize,
    ) -> [[S::Vector; VECTORS]; ROWS];
}

/// The loop that takes one word of one row at a time.
struct Dots;

impl<S: Words> Loop<S> for Dots {
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
    unsafe fn add<const ROWS: usize, const VECTORS: usize, const RIGHT: u8>(
        simd: S,
        cursor: &mut Cursor,
        mut totals: [[S::Vector; VECTORS]; ROWS],
        words: usize,
    ) -> [[S::Vector; VECTORS]; ROWS] {
        for _ in 0..words / 2 {
            cursor.ahead.fetch();
            for half in 0..2 {
                let mut columns = [simd.splat(0); VECTORS];
                for vector in 0..VECTORS {
                    // SAFETY: the caller vouches for this word.
                    columns[vector] = unsafe { cursor.column::<S, RIGHT>(simd, half, vector) };
                }
                for row in 0..ROWS {
                    let words = cursor.left.at(row, 0).start.cast::<u32>();
                    // SAFETY: as above. A row that is read in place may start at any byte.
                    let word = simd.splat(unsafe { words.add(half).read_unaligned() });
                    for vector in 0..VECTORS {
                        let total = &mut totals[row][vector];
                        *total = match RIGHT {
                            NIBBLES => simd.dot_nibbles(*total, columns[vector], word),
                            SIGNED => simd.dot(*total, word, columns[vector]),
                            _ => simd.dot(*total, columns[vector], word),
                        };
                    }
                }
            }
            cursor.advance::<S, RIGHT>();
        }
        totals
    }
}
