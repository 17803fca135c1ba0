//! How a thread's floating-point unit rounds, and what it does with subnormal numbers.
//!
//! Many processors take a hundred times longer over a subnormal operand or result. So kernels run
//! in a mode that takes them for zeros, which graphs allow. Moves, operations on bits and the
//! conversions of `f16` are the same in every mode, so copies stay exact and `f16` keeps its range.

use std::marker::PhantomData;

/// A setting of the floating-point unit. Each rounds to nearest, and traps on nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FloatMode {
    /// That of IEEE 754, in which threads start.
    Standard,
    /// Subnormal operands and results are zeros.
    Flushing,
}

/// Gives this thread its earlier state back when it is dropped, also by a panic.
#[must_use]
pub(crate) struct Entered {
    earlier: register::Bits,
    on_this_thread: PhantomData<*const ()>,
}

impl FloatMode {
    /// Puts this thread in the mode. The compiler assumes the standard one, and may move arithmetic
    /// across the change, so what needs the mode must be behind a call that it cannot see through.
    #[inline]
    pub(crate) fn enter(self) -> Entered {
        let earlier = register::read();
        let flushing = if self == Self::Flushing { register::FLUSHING } else { 0 };
        register::write(earlier & register::KEPT | register::STANDARD | flushing);
        Entered { earlier, on_this_thread: PhantomData }
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        register::write(self.earlier);
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Bits = u32;
    /// The flags of past exceptions. Raising one anew is slow.
    pub const KEPT: Bits = 0x3F;
    pub const STANDARD: Bits = 0x1F80;
    /// "Flush to zero" and "denormals are zeros".
    pub const FLUSHING: Bits = 1 << 15 | 1 << 6;

    pub fn read() -> Bits {
        let mut bits = 0;
        // SAFETY: it writes only to `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits
    }

    pub fn write(bits: Bits) {
        // SAFETY: no reserved bit is set, and each change is undone before the caller's code runs.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Bits = u64;
    pub const KEPT: Bits = 0;
    pub const STANDARD: Bits = 0;
    /// "Flush to zero", which covers operands too. `f16` has a bit of its own, which stays clear.
    pub const FLUSHING: Bits = 1 << 24;

    pub fn read() -> Bits {
        let bits;
        // SAFETY: any program may read the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    pub fn write(bits: Bits) {
        // SAFETY: no reserved bit is set, and each change is undone before the caller's code runs.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

/// Other processors stay as they are.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Bits = u32;
    pub const KEPT: Bits = 0;
    pub const STANDARD: Bits = 0;
    pub const FLUSHING: Bits = 0;

    pub fn read() -> Bits {
        0
    }

    pub fn write(_: Bits) {}
}
