//! The [`Words`] of 64-bit Arm. All their dot products are of signed bytes by signed bytes.
//!
//! Stable Rust has no intrinsics for the optional instructions, so those are written as assembly.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use pleach_graph::f16;

use super::registers::{Cursor, Loop};
use super::words::{Words, cast};
use crate::tiles::contraction::vector::settled;
use crate::tiles::features::{enable, in_registers};

/// `sums` after an instruction that adds products of the bytes of `a` and a `part` of `b` to it.
macro_rules! add_products {
    ($mnemonic:literal, $part:literal, $sums:expr, $a:expr, $b:expr) => {{
        let mut sums: Vector = $sums;
        asm!(
            concat!($mnemonic, " {:v}.4s, {:v}.16b, {:v}.", $part),
            inout(vreg) sums,
            in(vreg) $a,
            in(vreg) $b,
            options(pure, nomem, nostack, preserves_flags)
        );
        sums
    }};
}

/// Declares proof of some `features`.
macro_rules! words {
    ($name:ident, [$($feature:tt),*], $($items:tt)*) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name(());

        impl Words for $name {
            type Vector = Vector;
            const LEN: usize = 4;
            const VECTORS: usize = 4;
            $($items)*

            enable!($($feature),*);

            in_registers! {
                fn splat(word: u32) { vdupq_n_s32(word as i32) }
                fn and(a, b) { vandq_s32(a, b) }
                fn xor(a, b) { veorq_s32(a, b) }
                fn shift_right(a, bits: u32) { cast(vshlq_u32(cast(a), vdupq_n_s32(-(bits as i32)))) }
                fn add(a, b) { vaddq_s32(a, b) }
                fn to_floats(a) { cast(vcvtq_f32_s32(a)) }
                fn add_floats(a, b) { cast(vaddq_f32(cast(a), cast(b))) }
                fn mul_floats(a, b) { cast(vmulq_f32(cast(a), cast(b))) }
                fn mul_add(a, b, c) { cast(vfmaq_f32(cast(c), cast(a), cast(b))) }
                fn look_up_bytes(table: &[u8; 16], codes) { cast(vqtbl1q_u8(cast(*table), cast(codes))) }
            }

            #[inline(always)]
            fn dot_pairs(self, sums: Vector, a: Vector, b: Vector) -> Vector {
                let ([a, b], [c, d]) = (halves(a), halves(b));
                // SAFETY: `self` proves the features.
                self.add(sums, unsafe { vmlal_s16(vmull_s16(a, c), b, d) })
            }

            #[inline(always)]
            fn total(self, a: Vector) -> i32 {
                // SAFETY: `self` proves the features.
                unsafe { vaddvq_s32(a) }
            }

            #[inline(always)]
            unsafe fn load_halves(self, from: *const f16) -> Vector {
                // SAFETY: `self` proves the features, and the caller vouches for the memory.
                unsafe { cast(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from.cast())))) }
            }

            #[inline(always)]
            unsafe fn load_bytes(self, from: *const u8, are_signed: bool) -> Vector {
                // SAFETY: `self` proves the features, and the caller vouches for the memory.
                unsafe {
                    let bytes = vdup_n_u32(from.cast::<u32>().read_unaligned());
                    let shorts = if are_signed { vmovl_s8(cast(bytes)) } else { cast(vmovl_u8(cast(bytes))) };
                    vmovl_s16(vget_low_s16(shorts))
                }
            }
        }
    };
}

type Vector = int32x4_t;

words! {
    Neon, ["neon"],
    const ROWS: usize = 3;
    in_registers! {
        // A product of two bytes fits an `i16`, but a sum of two may not.
        fn dot(sums: Vector, a: Vector, b: Vector) {
            let ([a, b], [c, d]) = (halves(a).map(cast), halves(b).map(cast));
            vpadalq_s16(vpadalq_s16(sums, vmull_s8(a, c)), vmull_s8(b, d))
        }
        fn dot_nibbles(sums: Vector, a: Vector, b: Vector) {
            let ([a, b], [c, d]) = (halves(a).map(cast), halves(b).map(cast));
            settled(vpadalq_s16(sums, vmlal_s8(vmull_s8(a, c), b, d)))
        }
    }
}

words! {
    Dotprod, ["dotprod"],
    const ROWS: usize = 5;
    in_registers! {
        fn dot(sums, a, b) { add_products!("sdot", "16b", sums, a, b) }
    }
}

words! {
    I8mm, ["dotprod", "i8mm"],
    const ROWS: usize = 6;
    in_registers! {
        fn dot(sums, a, b) { add_products!("sdot", "16b", sums, a, b) }
    }
}

impl Neon {
    pub const ALWAYS: Self = Self(());
}

impl Dotprod {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

impl I8mm {
    pub fn detect() -> Option<Self> {
        Dotprod::detect().filter(|_| is_aarch64_feature_detected!("i8mm")).map(|_| Self(()))
    }
}

/// The low half of each word, and the high.
#[inline(always)]
fn halves(words: Vector) -> [int16x4_t; 2] {
    // SAFETY: every such processor has these.
    unsafe { [vmovn_s32(words), vshrn_n_s32::<16>(words)] }
}

/// The loop of the optional instructions. It holds two words of each row in a register. With i8mm,
/// it takes two rows by two columns at once, whose four sums are a *square* and fill a vector.
pub(super) struct WordPairs;

/// Proof of dot products, and perhaps of i8mm.
pub(super) trait HasDotprod: Words<Vector = Vector> {
    const HAS_I8MM: bool;
}

impl HasDotprod for Dotprod {
    const HAS_I8MM: bool = false;
}

impl HasDotprod for I8mm {
    const HAS_I8MM: bool = true;
}

/// Makes two rows' vectors of sums the squares of their first two columns and of their last, or back.
#[inline(always)]
fn transpose<const VECTORS: usize>([upper, lower]: &mut [[Vector; VECTORS]; 2]) {
    for (upper, lower) in upper.iter_mut().zip(lower) {
        let (a, b) = (cast(*upper), cast(*lower));
        // SAFETY: every such processor has these.
        (*upper, *lower) = unsafe { (cast(vzip1q_u64(a, b)), cast(vzip2q_u64(a, b))) };
    }
}

impl<S: HasDotprod> Loop<S> for WordPairs {
    const BLOCK_ROWS: usize = if S::HAS_I8MM { 4 } else { S::ROWS };

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
    unsafe fn add<const ROWS: usize, const VECTORS: usize, const RIGHT: u8>(
        simd: S,
        cursor: &mut Cursor,
        mut totals: [[Vector; VECTORS]; ROWS],
        words: usize,
    ) -> [[Vector; VECTORS]; ROWS] {
        let paired = if S::HAS_I8MM { ROWS - ROWS % 2 } else { 0 };
        totals[..paired].as_chunks_mut().0.iter_mut().for_each(transpose);
        for _ in 0..words / 2 {
            cursor.ahead.fetch();
            // SAFETY: `simd` proves the features, and the caller vouches for these two words.
            unsafe {
                let mut left = [vdup_n_s32(0); ROWS];
                for row in 0..ROWS {
                    left[row] = cursor.left.at(row, 0).start.cast::<int32x2_t>().read_unaligned();
                }
                for vector in 0..VECTORS {
                    let a = cursor.column::<S, RIGHT>(simd, 0, vector);
                    let b = cursor.column::<S, RIGHT>(simd, 1, vector);
                    let columns = [vzip1q_s32(a, b), vzip2q_s32(a, b)];
                    for row in 0..ROWS {
                        let total = totals[row][vector];
                        totals[row][vector] = settled(if row < paired {
                            let rows = vcombine_s32(left[row & !1], left[row | 1]);
                            add_products!("smmla", "16b", total, rows, columns[row % 2])
                        } else {
                            let total = add_products!("sdot", "4b[0]", total, a, left[row]);
                            add_products!("sdot", "4b[1]", total, b, left[row])
                        });
                    }
                }
            }
            cursor.advance::<S, RIGHT>();
        }
        totals[..paired].as_chunks_mut().0.iter_mut().for_each(transpose);
        totals
    }
}
