//! The vectors of the loops that are bound by arithmetic: register tiles, and attention's softmax.

use std::mem::transmute_copy;

use fearless_simd::prelude::*;

use super::vector;

/// Proof that the processor has some vectors of `f32`, and what those loops do with them.
pub(crate) trait Lanes: Copy {
    type Vector: Copy;
    const LEN: usize;

    /// Calls `body`, which must be inlined, with these vectors' instructions enabled.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// With a NaN, it may give either.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    fn first(self, vector: Self::Vector) -> f32;

    fn greatest(self, vector: Self::Vector) -> f32;

    fn total(self, vector: Self::Vector) -> f32;

    /// The floats whose biased exponents are the low bits of `vector`.
    fn low_bits_as_exponent(self, vector: Self::Vector) -> Self::Vector;

    /// `vector`, with 0 wherever `x` is below `limit`.
    fn zero_where_below(self, vector: Self::Vector, x: Self::Vector, limit: f32) -> Self::Vector;

    /// # Safety
    /// A vector's worth must be readable at `from`.
    unsafe fn load(self, from: *const f32) -> Self::Vector;

    /// # Safety
    /// A vector's worth must be writable at `to`.
    unsafe fn store(self, vector: Self::Vector, to: *mut f32);
}

impl<S: Simd> Lanes for S {
    type Vector = S::f32s;
    const LEN: usize = S::f32s::LEN;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        self.vectorize(body)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> S::f32s {
        S::f32s::splat(self, value)
    }

    #[inline(always)]
    fn add(self, a: S::f32s, b: S::f32s) -> S::f32s {
        a + b
    }

    #[inline(always)]
    fn mul(self, a: S::f32s, b: S::f32s) -> S::f32s {
        a * b
    }

    #[inline(always)]
    fn mul_add(self, a: S::f32s, b: S::f32s, c: S::f32s) -> S::f32s {
        a.mul_add(b, c)
    }

    #[inline(always)]
    fn max(self, a: S::f32s, b: S::f32s) -> S::f32s {
        a.max(b)
    }

    #[inline(always)]
    fn first(self, vector: S::f32s) -> f32 {
        vector[0]
    }

    #[inline(always)]
    fn greatest(self, vector: S::f32s) -> f32 {
        vector.reduce_max()
    }

    #[inline(always)]
    fn total(self, vector: S::f32s) -> f32 {
        vector.reduce_sum()
    }

    #[inline(always)]
    fn low_bits_as_exponent(self, vector: S::f32s) -> S::f32s {
        // SAFETY: the two vectors have one size, and any bits will do for either. The library's casts
        // are not inlined in every build, which would triple a softmax's time.
        unsafe { transmute_copy(&(transmute_copy::<_, S::u32s>(&vector) << 23)) }
    }

    #[inline(always)]
    fn zero_where_below(self, vector: S::f32s, x: S::f32s, limit: f32) -> S::f32s {
        x.simd_lt(limit).select(self.splat(0.0), vector)
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> S::f32s {
        // SAFETY: the caller's promise is passed on.
        unsafe { vector::load(self, from) }
    }

    #[inline(always)]
    unsafe fn store(self, vector: S::f32s, to: *mut f32) {
        // SAFETY: the caller's promise is passed on.
        unsafe { vector::store::<S>(vector, to) }
    }
}
