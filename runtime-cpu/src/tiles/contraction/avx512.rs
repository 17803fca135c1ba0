//! AVX-512 as [`Lanes`]. The vector library has it only from Ice Lake on, which would leave Skylake
//! and Cascade Lake at half their peak.

use std::arch::x86_64::*;

use super::lanes::{Lanes, SoftmaxLanes};
use crate::tiles::features::{enable, in_registers};

/// Proof that the processor has AVX-512F.
#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

impl Avx512 {
    #[inline]
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx512f").then_some(Self(()))
    }
}

impl Lanes<f32> for Avx512 {
    type Vector = __m512;
    const LEN: usize = 16;

    enable!("avx512f");

    in_registers! {
        fn splat(value: f32) { _mm512_set1_ps(value) }
        fn add(a, b) { _mm512_add_ps(a, b) }
        fn mul_add(a, b, c) { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> __m512 {
        // SAFETY: `self` proves the feature, and the caller vouches for the memory.
        unsafe { _mm512_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn store(self, vector: __m512, to: *mut f32) {
        // SAFETY: `self` proves the feature, and the caller vouches for the memory.
        unsafe { _mm512_storeu_ps(to, vector) }
    }
}

impl SoftmaxLanes for Avx512 {
    in_registers! {
        fn mul(a, b) { _mm512_mul_ps(a, b) }
        fn max(a, b) { _mm512_max_ps(a, b) }
        fn first(vector) -> f32 { _mm512_cvtss_f32(vector) }
        fn greatest(vector) -> f32 { _mm512_reduce_max_ps(vector) }
        fn total(vector) -> f32 { _mm512_reduce_add_ps(vector) }
        fn low_bits_as_exponent(vector: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(vector)))
        }
        fn zero_where_below(vector: __m512, x: __m512, limit: f32) -> __m512 {
            _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(x, _mm512_set1_ps(limit)), vector)
        }
    }
}
