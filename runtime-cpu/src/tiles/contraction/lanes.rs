//! The vectors of the loops that are bound by arithmetic: register tiles, and attention's softmax.

use std::mem::transmute_copy;

use fearless_simd::prelude::*;

use super::vector::{self, Float};

/// Proof that the processor has some vectors of `T`, and what register tiles do with them.
pub(crate) trait Lanes<T>: Copy {
    type Vector: Copy;
    const LEN: usize;

    /// Calls `body`, which must be inlined, with these vectors' instructions enabled.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: T) -> Self::Vector;

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// # Safety
    /// A vector's worth must be readable at `from`.
    unsafe fn load(self, from: *const T) -> Self::Vector;

    /// # Safety
    /// A vector's worth must be writable at `to`.
    unsafe fn store(self, vector: Self::Vector, to: *mut T);
}

/// What a softmax does with vectors besides.
pub(crate) trait SoftmaxLanes: Lanes<f32> {
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// With a NaN, it may give either.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    fn first(self, vector: Self::Vector) -> f32;

    fn greatest(self, vector: Self::Vector) -> f32;

    fn total(self, vector: Self::Vector) -> f32;

    /// The floats whose biased exponents are the low bits of `vector`.
    fn low_bits_as_exponent(self, vector: Self::Vector) -> Self::Vector;

    /// `vector`, with 0 wherever `x` is below `limit`.
    fn zero_where_below(self, vector: Self::Vector, x: Self::Vector, limit: f32) -> Self::Vector;
}

impl<S: Simd, T: Float> Lanes<T> for S {
    type Vector = T::Native<S>;
    const LEN: usize = T::Native::<S>::LEN;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        self.vectorize(body)
    }

    #[inline(always)]
    fn splat(self, value: T) -> Self::Vector {
        T::Native::<S>::splat(self, value)
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        a + b
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        a.mul_add(b, c)
    }

    #[inline(always)]
    unsafe fn load(self, from: *const T) -> Self::Vector {
        // SAFETY: the caller's promise is passed on.
        unsafe { vector::load(self, from) }
    }

    #[inline(always)]
    unsafe fn store(self, vector: Self::Vector, to: *mut T) {
        // SAFETY: the caller's promise is passed on.
        unsafe { vector::store::<S, T>(vector, to) }
    }
}

impl<S: Simd> SoftmaxLanes for S {
    #[inline(always)]
    fn mul(self, a: S::f32s, b: S::f32s) -> S::f32s {
        a * b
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
        x.simd_lt(limit).select(S::f32s::splat(self, 0.0), vector)
    }
}
