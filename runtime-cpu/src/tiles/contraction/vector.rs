//! Moving vectors between memory and registers.

use fearless_simd::{SimdFloatElement, prelude::*};

use crate::memory::LINE;

/// A float that vectors multiply and add.
pub(crate) trait Float: SimdFloatElement + Send + Sync + 'static {
    /// Whether its register tiles use all of 32 registers. Each shape adds to the time of a build.
    const HAS_TALL_TILES: bool;
}

impl Float for f32 {
    const HAS_TALL_TILES: bool = true;
}

impl Float for f64 {
    const HAS_TALL_TILES: bool = false;
}

/// The elements in a cache line.
pub(crate) const fn per_line<T>() -> usize {
    LINE / size_of::<T>()
}

/// # Safety
/// A vector's worth must be readable at `from`.
#[inline(always)]
pub(crate) unsafe fn load<S: Simd, T: Float>(simd: S, from: *const T) -> T::Native<S> {
    // SAFETY: the array is a vector's worth of elements, and is aligned like one of them.
    let array = unsafe { from.cast::<<T::Native<S> as SimdBase<S>>::Array>().read() };
    T::Native::<S>::load_array(simd, array)
}

/// # Safety
/// A vector's worth must be writable at `to`.
#[inline(always)]
pub(crate) unsafe fn store<S: Simd, T: Float>(vector: T::Native<S>, to: *mut T) {
    // SAFETY: the array is a vector's worth of elements, and is aligned like one of them.
    unsafe { to.cast::<<T::Native<S> as SimdBase<S>>::Array>().write(vector.to_array()) }
}

/// `vector`, computed before any later load. For Arm, the compiler would otherwise load so far
/// ahead that a tile's sums are spilled.
#[inline(always)]
pub(crate) fn settled<V: Copy>(vector: V) -> V {
    #[cfg(target_arch = "aarch64")]
    if size_of::<V>() == size_of::<std::arch::aarch64::uint32x4_t>() {
        // SAFETY: the same bits go in and come out, with no instruction between.
        return unsafe {
            let mut bits: std::arch::aarch64::uint32x4_t = std::mem::transmute_copy(&vector);
            std::arch::asm!("// {:v}", inout(vreg) bits, options(nostack, preserves_flags));
            std::mem::transmute_copy(&bits)
        };
    }
    vector
}

/// Stable Rust has no intrinsic for it.
macro_rules! prefetch_on_arm {
    ($hint:literal, $address:expr) => {
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch cannot fault.
        unsafe {
            std::arch::asm!(
                concat!("prfm ", $hint, ", [{}]"),
                in(reg) $address.addr(),
                options(nostack, preserves_flags, nomem)
            );
        }
    };
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and every x86-64 processor has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    prefetch_on_arm!("pldl2keep", address);
    let _ = address;
}

/// The same for a line that is close, and will be wanted very soon.
#[inline(always)]
pub(crate) fn prefetch_near<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    prefetch_on_arm!("pldl1keep", address);
    let _ = address;
}

/// The same for a line that will be written, which other cores must first give up.
#[inline(always)]
pub(crate) fn prefetch_to_write<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and processors without this one ignore it. Its intrinsic
    // would need a target feature that stable Rust cannot name.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    prefetch_on_arm!("pstl1keep", address);
    let _ = address;
}
