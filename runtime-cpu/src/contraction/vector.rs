//! Moving vectors between memory and registers.

use fearless_simd::prelude::*;

/// The `f32`s in a cache line.
pub(crate) const CACHE_LINE: usize = 16;

/// # Safety
/// A vector's worth must be readable at `from`.
#[inline(always)]
pub(crate) unsafe fn load<S: Simd>(simd: S, from: *const f32) -> S::f32s {
    // SAFETY: the array is a vector's worth of `f32`s, and is aligned like one of them.
    S::f32s::load_array(simd, unsafe { from.cast::<<S::f32s as SimdBase<S>>::Array>().read() })
}

/// # Safety
/// A vector's worth must be writable at `to`.
#[inline(always)]
pub(crate) unsafe fn store<S: Simd>(vector: S::f32s, to: *mut f32) {
    // SAFETY: the array is a vector's worth of `f32`s, and is aligned like one of them.
    unsafe { to.cast::<<S::f32s as SimdBase<S>>::Array>().write(vector.to_array()) }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and every x86-64 processor has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    let _ = address;
}

/// The same for a line that will be written, which other cores must first give up.
#[inline(always)]
pub(crate) fn prefetch_to_write(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and processors without this one ignore it. Its intrinsic
    // would need a target feature that stable Rust cannot name.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    let _ = address;
}
