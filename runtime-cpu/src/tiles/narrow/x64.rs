//! The [`Words`] of x86-64.
//!
//! Without VNNI, bytes are widened to pairs of `i16`s, since `vpmaddubsw` would saturate.

use std::arch::x86_64::*;
use std::mem::transmute;

use pleach_graph::f16;

use super::words::{Words, cast};
use crate::tiles::features::{enable, in_registers};

/// What all the vectors of one width share. The intrinsics come in the order of the methods.
macro_rules! width {
    (
        $vector:ty, $floats:ty, $splat:ident $and:ident $xor:ident $shift:ident $add:ident
        $convert:ident $add_floats:ident $mul:ident $mul_add:ident $halves:ident $signed:ident
        $unsigned:ident, $bytes:expr
    ) => {
        type Vector = $vector;
        const LEN: usize = size_of::<$vector>() / 4;

        #[inline(always)]
        fn shift_right(self, a: $vector, bits: u32) -> $vector {
            // SAFETY: `self` proves the features.
            unsafe { $shift(a, self.splat(bits)) }
        }

        #[inline(always)]
        fn total(self, a: $vector) -> i32 {
            // SAFETY: the two have one size, and any bits will do for either.
            let words = unsafe { transmute::<$vector, [i32; Self::LEN]>(a) };
            words.into_iter().fold(0, i32::wrapping_add)
        }

        in_registers! {
            fn splat(word: u32) { $splat(word as i32) }
            fn and(a, b) { $and(a, b) }
            fn xor(a, b) { $xor(a, b) }
            fn add(a, b) { $add(a, b) }
            fn to_floats(a) { cast::<$floats, _>($convert(a)) }
            fn add_floats(a, b) { cast::<$floats, _>($add_floats(cast(a), cast(b))) }
            fn mul_floats(a, b) { cast::<$floats, _>($mul(cast(a), cast(b))) }
            fn mul_add(a, b, c) { cast::<$floats, _>($mul_add(cast(a), cast(b), cast(c))) }
        }

        #[inline(always)]
        unsafe fn load_halves(self, from: *const f16) -> $vector {
            // SAFETY: `self` proves the features, and the caller vouches for the memory.
            unsafe { cast::<$floats, _>($halves(std::ptr::read_unaligned(from.cast()))) }
        }

        #[inline(always)]
        unsafe fn load_bytes(self, from: *const u8, are_signed: bool) -> $vector {
            // SAFETY: `self` proves the features, and the caller vouches for the memory.
            unsafe {
                let bytes = $bytes(from.cast());
                if are_signed { $signed(bytes) } else { $unsigned(bytes) }
            }
        }
    };
    (256) => {
        width!(
            __m256i, __m256, _mm256_set1_epi32 _mm256_and_si256 _mm256_xor_si256 _mm256_srlv_epi32
            _mm256_add_epi32 _mm256_cvtepi32_ps _mm256_add_ps _mm256_mul_ps _mm256_fmadd_ps
            _mm256_cvtph_ps _mm256_cvtepi8_epi32 _mm256_cvtepu8_epi32, _mm_loadl_epi64
        );
        const VECTORS: usize = 2;

        #[inline(always)]
        fn look_up(self, table: &[u32; 256], codes: __m256i) -> __m256i {
            // SAFETY: `self` proves the features, and every byte has an entry.
            unsafe { _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), self.and(codes, self.splat(0xFF))) }
        }

        #[inline(always)]
        fn look_up_nibbles(self, table: &[u32; 256], codes: __m256i) -> __m256i {
            // SAFETY: `self` proves the features, and the table has two vectors.
            unsafe {
                let low = _mm256_permutevar8x32_ps(cast(self.load(table.as_ptr())), codes);
                let high = _mm256_permutevar8x32_ps(cast(self.load(table.as_ptr().add(8))), codes);
                cast(_mm256_blendv_ps(low, high, cast(_mm256_slli_epi32::<28>(codes))))
            }
        }

        #[inline(always)]
        fn look_up_bytes(self, table: &[u8; 16], codes: __m256i) -> __m256i {
            // SAFETY: `self` proves the features.
            unsafe { _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*table)), codes) }
        }
    };
    (512) => {
        width!(
            __m512i, __m512, _mm512_set1_epi32 _mm512_and_si512 _mm512_xor_si512 _mm512_srlv_epi32
            _mm512_add_epi32 _mm512_cvtepi32_ps _mm512_add_ps _mm512_mul_ps _mm512_fmadd_ps
            _mm512_cvtph_ps _mm512_cvtepi8_epi32 _mm512_cvtepu8_epi32, _mm_loadu_si128
        );
        const VECTORS: usize = 4;

        #[inline(always)]
        fn look_up(self, table: &[u32; 256], codes: __m512i) -> __m512i {
            // SAFETY: `self` proves the features, and every byte has an entry.
            unsafe { _mm512_i32gather_epi32::<4>(self.and(codes, self.splat(0xFF)), table.as_ptr().cast()) }
        }

        #[inline(always)]
        fn look_up_nibbles(self, table: &[u32; 256], codes: __m512i) -> __m512i {
            // SAFETY: `self` proves the features, and the table has a vector.
            unsafe { _mm512_permutexvar_epi32(codes, self.load(table.as_ptr())) }
        }

        #[inline(always)]
        fn look_up_bytes(self, table: &[u8; 16], codes: __m512i) -> __m512i {
            // SAFETY: `self` proves the features.
            unsafe { _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), codes) }
        }
    };
}

/// Dot products from multiplications of `i16`s.
macro_rules! widening {
    ($madd:ident $maddubs:ident $left:ident $right:ident $signed_right:ident) => {
        const ROWS: usize = 4;

        #[inline(always)]
        fn dot_pairs(self, sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector {
            // SAFETY: `self` proves the features.
            self.add(sums, unsafe { $madd(a, b) })
        }

        #[inline(always)]
        fn dot(self, sums: Self::Vector, right: Self::Vector, left: Self::Vector) -> Self::Vector {
            // SAFETY: `self` proves the features.
            unsafe {
                let even = self.and(right, self.splat(0x00FF_00FF));
                let sums = self.dot_pairs(sums, even, $signed_right::<8>($left::<8>(left)));
                self.dot_pairs(sums, $right::<8>(right), $signed_right::<8>(left))
            }
        }

        #[inline(always)]
        fn dot_nibbles(self, sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector {
            // SAFETY: `self` proves the features.
            self.dot_pairs(sums, unsafe { $maddubs(a, b) }, self.splat(0x0001_0001))
        }
    };
}

/// Declares proof of some `features`.
macro_rules! words {
    ($name:ident, [$($feature:tt),*], $($items:tt)*) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some(Self(()))
            }
        }

        impl Words for $name {
            enable!($($feature),*);

            $($items)*
        }
    };
}

words! {
    Avx2, ["avx2", "fma", "f16c"],
    width!(256);
    widening!(
        _mm256_madd_epi16 _mm256_maddubs_epi16 _mm256_slli_epi16 _mm256_srli_epi16 _mm256_srai_epi16
    );
}

words! {
    AvxVnni, ["avx2", "fma", "f16c", "avxvnni"],
    width!(256);
    const ROWS: usize = 6;
    in_registers! {
        fn dot(sums, right, left) { _mm256_dpbusd_avx_epi32(sums, right, left) }
        fn dot_pairs(sums, a, b) { _mm256_dpwssd_avx_epi32(sums, a, b) }
    }
}

words! {
    Avx512, ["avx512f", "avx512bw"],
    width!(512);
    widening!(
        _mm512_madd_epi16 _mm512_maddubs_epi16 _mm512_slli_epi16 _mm512_srli_epi16 _mm512_srai_epi16
    );
}

words! {
    Avx512Vnni, ["avx512f", "avx512bw", "avx512vnni"],
    width!(512);
    const ROWS: usize = 6;
    in_registers! {
        fn dot(sums, right, left) { _mm512_dpbusd_epi32(sums, right, left) }
        fn dot_pairs(sums, a, b) { _mm512_dpwssd_epi32(sums, a, b) }
    }
}

words! {
    Avx512Bf16, ["avx512f", "avx512bw", "avx512bf16"],
    width!(512);
    const ROWS: usize = 6;
    in_registers! {
        fn dot(sums, right, left) { cast(_mm512_dpbf16_ps(cast(sums), cast(right), cast(left))) }
        fn dot_pairs(sums, a, b) { _mm512_add_epi32(sums, _mm512_madd_epi16(a, b)) }
    }
}

impl Avx512Bf16 {
    /// Rounds `floats` to `bf16`s at `to`, and fills up the last vector with zeros.
    ///
    /// # Safety
    /// `to` must be writable over whole vectors.
    pub unsafe fn round(self, floats: &[f32], to: *mut u16) {
        self.enable(
            #[inline(always)]
            || {
                for (nth, chunk) in floats.chunks(2 * Self::LEN).enumerate() {
                    let (from, exist) = (chunk.as_ptr(), u32::MAX >> (2 * Self::LEN - chunk.len()));
                    // SAFETY: `self` proves the features. Only the lanes that exist are read.
                    unsafe {
                        let low = _mm512_maskz_loadu_ps(exist as u16, from);
                        let high =
                            _mm512_maskz_loadu_ps((exist >> 16) as u16, from.wrapping_add(16));
                        self.store(
                            cast(_mm512_cvtne2ps_pbh(high, low)),
                            to.add(nth * 2 * Self::LEN),
                        );
                    }
                }
            },
        );
    }
}
