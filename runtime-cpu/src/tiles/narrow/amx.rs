//! Intel's matrix unit. It has eight registers of up to 16 rows of 64 bytes: here four hold sums,
//! for 32 rows by 32 columns, two the left-hand factor and two the right-hand one.
//!
//! Stable Rust has no intrinsics for it, and never touches its registers.

use std::arch::asm;
use std::sync::LazyLock;

use super::factors::Encoding;
use super::slice::{Ahead, Blocks, Slice};
use super::words::Words;
use super::x64::{Avx512Bf16, Avx512Vnni};
use crate::tiles::layout::Grid;

/// The rows of a register, and the words in each.
const SIDE: usize = 16;
/// The rows and the columns that are summed together.
pub(super) const SQUARE: usize = 2 * SIDE;
const PANEL: usize = Avx512Vnni::VECTORS * Avx512Vnni::LEN;
const WORD: usize = size_of::<u32>();

/// Proof that the processor has the unit, and that this process may use it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Amx {
    pub integers: Avx512Vnni,
    pub floats: Avx512Bf16,
}

/// The operand of `ldtilecfg`.
#[repr(C, align(64))]
struct Shapes {
    palette: [u8; 16],
    bytes: [u16; 16],
    rows: [u8; 16],
}

/// The sums of one block of a square.
#[repr(C, align(64))]
struct Square([u32; SQUARE * SQUARE]);

macro_rules! load {
    ($register:literal, $start:expr, $stride:expr) => {
        asm!(
            concat!("tileloadd tmm", $register, ", [{} + {}]"),
            in(reg) $start, in(reg) $stride, options(nostack, preserves_flags, readonly)
        )
    };
}

macro_rules! store {
    ($register:literal, $start:expr, $stride:expr) => {
        asm!(
            concat!("tilestored [{} + {}], tmm", $register),
            in(reg) $start, in(reg) $stride, options(nostack, preserves_flags)
        )
    };
}

macro_rules! dot {
    ($encoding:expr, $registers:literal) => {
        match $encoding {
            Encoding::Bf16 => dot!(@ "tdpbf16ps ", $registers),
            Encoding::SignedBytes => dot!(@ "tdpbusd ", $registers),
            _ => dot!(@ "tdpbsud ", $registers),
        }
    };
    (@ $instruction:literal, $registers:literal) => {
        asm!(concat!($instruction, $registers), options(nomem, nostack, preserves_flags))
    };
}

/// Loads or stores the four registers of sums.
macro_rules! each_quarter {
    ($move:ident, $grid:expr) => {{
        let (grid, stride): (Grid<u32>, _) = ($grid, $grid.stride * WORD);
        $move!(0, grid.start, stride);
        $move!(1, grid.at(0, SIDE).start, stride);
        $move!(2, grid.at(SIDE, 0).start, stride);
        $move!(3, grid.at(SIDE, SIDE).start, stride);
    }};
}

/// Linux gives a process the unit's registers only if it asks.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const REQUEST_PERMISSION: libc::c_long = 0x1023;
    const TILE_DATA: libc::c_long = 18;
    // SAFETY: this request touches no memory.
    unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

impl Amx {
    pub fn detect() -> Option<Self> {
        static IS_USABLE: LazyLock<bool> = LazyLock::new(|| {
            let features = raw_cpuid::CpuId::new().get_extended_feature_info();
            features.is_some_and(|has| has.has_amx_int8() && has.has_amx_bf16()) && is_permitted()
        });
        let (integers, floats) = (Avx512Vnni::detect()?, Avx512Bf16::detect()?);
        IS_USABLE.then_some(Self { integers, floats })
    }

    /// Whether it takes blocks of so many words.
    pub fn takes_blocks(words: usize) -> bool {
        words == SIDE / 2 || words.is_multiple_of(SIDE)
    }

    /// # Safety
    /// As for [`registers::multiply`](super::registers::multiply), with bytes and not nibbles. The
    /// rows, the sums and the terms must have room for whole squares, and the depth for whole registers.
    pub unsafe fn multiply(self, slice: &Slice) {
        let length = slice.blocks.map_or(slice.words, |blocks| blocks.words);
        let step = if slice.blocks.is_some() { length.min(SIDE) } else { SIDE };
        let mut shapes = Shapes { palette: [0; 16], bytes: [0; 16], rows: [0; 16] };
        shapes.palette[0] = 1;
        shapes.bytes[..8].fill((SIDE * WORD) as u16);
        shapes.bytes[4..6].fill((step * WORD) as u16);
        shapes.rows[..6].fill(SIDE as u8);
        shapes.rows[6..8].fill(step as u8);

        let squares = slice.rows.div_ceil(SQUARE) * slice.columns.div_ceil(SQUARE);
        let mut ahead = slice.next.share(squares * slice.words.div_ceil(step));
        // SAFETY: `self` proves the unit, and the caller vouches for the memory.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) &shapes, options(nostack, preserves_flags, readonly));
            for row in (0..slice.rows).step_by(SQUARE) {
                slice.touch(row..slice.rows.min(row + SQUARE));
                for column in (0..slice.columns).step_by(SQUARE) {
                    let mut pass = Pass { slice, row, column, step, word: 0, ahead: &mut ahead };
                    let sums = slice.sums.at(row, column);
                    if let Some(blocks) = slice.blocks {
                        pass.add_blocks(self.integers, *blocks);
                        continue;
                    }
                    if slice.accumulates {
                        each_quarter!(load, sums)
                    } else {
                        clear()
                    }
                    pass.add(length);
                    each_quarter!(store, sums);
                }
            }
            asm!("tilerelease", options(nomem, nostack, preserves_flags));
        }
    }
}

/// # Safety
/// The registers must have their shapes.
#[inline(always)]
unsafe fn clear() {
    // SAFETY: the caller vouches for it.
    unsafe {
        asm!(
            "tilezero tmm0",
            "tilezero tmm1",
            "tilezero tmm2",
            "tilezero tmm3",
            options(nomem, nostack, preserves_flags)
        );
    }
}

/// One square on its way along a slice.
struct Pass<'a> {
    slice: &'a Slice<'a>,
    row: usize,
    column: usize,
    /// The words that one multiplication takes.
    step: usize,
    word: usize,
    ahead: &'a mut Ahead,
}

impl Pass<'_> {
    /// Adds the products of the next `words` to the registers of sums.
    ///
    /// # Safety
    /// As for [`Amx::multiply`], within which it must be called.
    #[inline(always)]
    unsafe fn add(&mut self, words: usize) {
        let Slice { left, right, rows, encoding, .. } = *self.slice;
        let end = self.word + words;
        while self.word < end {
            let left = left.at(self.row, self.word * WORD);
            let right = right.wrapping_add(self.word * PANEL + self.column);
            // SAFETY: the caller vouches for it.
            unsafe {
                load!(4, left.start, left.stride);
                load!(6, right, PANEL * WORD);
                dot!(encoding, "tmm0, tmm4, tmm6");
                load!(7, right.wrapping_add(SIDE), PANEL * WORD);
                dot!(encoding, "tmm1, tmm4, tmm7");
                if self.row + SIDE < rows {
                    load!(5, left.at(SIDE, 0).start, left.stride);
                    dot!(encoding, "tmm2, tmm5, tmm6");
                    dot!(encoding, "tmm3, tmm5, tmm7");
                }
            }
            self.ahead.fetch();
            self.word += self.step;
        }
    }

    /// Adds each block to the slice's sums. One is scaled while the unit multiplies the next.
    ///
    /// # Safety
    /// As for [`add`](Self::add).
    unsafe fn add_blocks(&mut self, simd: Avx512Vnni, blocks: Blocks) {
        const TOGETHER: usize = 8;
        let (slice, count) = (self.slice, self.slice.words / blocks.words);
        let mut square = std::mem::MaybeUninit::<Square>::uninit();
        let products = Grid { start: square.as_mut_ptr().cast::<u32>(), stride: SQUARE };
        simd.enable(
            #[inline(always)]
            // SAFETY: the caller vouches for the slice, and `products` is written before it is read.
            || unsafe {
                clear();
                self.add(blocks.words);
                for nth in 0..count {
                    each_quarter!(store, products);
                    if nth + 1 < count {
                        clear();
                        self.add(blocks.words);
                    }
                    let block = slice.start / blocks.words + nth;
                    for first in (0..SQUARE.min(slice.rows - self.row)).step_by(TOGETHER) {
                        let terms = blocks.terms.at(block, self.row + first).start;
                        let mut totals = [[simd.splat(0); 2]; TOGETHER];
                        for (row, totals) in totals.iter_mut().enumerate() {
                            let start = simd.splat((*terms.add(row)).start as u32);
                            for (half, total) in totals.iter_mut().enumerate() {
                                let sums = simd.load(products.at(first + row, half * SIDE).start);
                                *total = simd.add(sums, start);
                            }
                        }
                        let sums = slice.sums.at(self.row + first, self.column);
                        blocks.add(simd, [block, self.column / SIDE], terms, totals, sums);
                    }
                }
            },
        );
    }
}
