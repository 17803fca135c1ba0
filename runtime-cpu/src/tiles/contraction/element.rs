//! The kinds of float that dot products read, and widen to `f32` in registers.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::mem::transmute_copy;

use fearless_simd::prelude::*;
use pleach_graph::{bf16, f16};

use super::vector;

/// A float as it is stored.
pub(crate) trait Element: Copy {
    fn widen(self) -> f32;

    /// # Safety
    /// As many elements as a vector has lanes must be readable at `from`.
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::f32s;
}

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::f32s {
        // SAFETY: the caller's promise is passed on.
        unsafe { vector::load(simd, from) }
    }
}

impl Element for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::f32s {
        // SAFETY: one vector's elements are read. On x86 only the tokens of AVX2 (with F16C) and
        // AVX-512 have these widths, and their vectors are the registers.
        unsafe {
            match S::f32s::LEN {
                #[cfg(target_arch = "aarch64")]
                4 => transmute_copy(&vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from.cast())))),
                #[cfg(target_arch = "x86_64")]
                8 => transmute_copy(&_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))),
                #[cfg(target_arch = "x86_64")]
                16 => transmute_copy(&_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))),
                _ => S::f32s::from_fn(simd, |lane| from.add(lane).read().widen()),
            }
        }
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::f32s {
        // SAFETY: as for `f16`.
        unsafe {
            match S::f32s::LEN {
                #[cfg(target_arch = "aarch64")]
                4 => transmute_copy(&vshll_n_u16::<16>(vld1_u16(from.cast()))),
                #[cfg(target_arch = "x86_64")]
                8 => {
                    let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
                    transmute_copy(&_mm256_slli_epi32::<16>(words))
                }
                #[cfg(target_arch = "x86_64")]
                16 => {
                    let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
                    transmute_copy(&_mm512_slli_epi32::<16>(words))
                }
                _ => S::f32s::from_fn(simd, |lane| from.add(lane).read().widen()),
            }
        }
    }
}
