//! The processor, and the threads and memory with which kernels use it.

use std::sync::Arc;

use fearless_simd::Level;

use crate::memory::Pool;
use crate::team::Team;

/// The widest vector instructions that kernels are specialised for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code, reason = "each architecture has only its own")]
pub(crate) enum Isa {
    Portable,
    Avx2,
    Avx512,
    Neon,
    /// WebAssembly's.
    Simd128,
}

impl Isa {
    pub(crate) fn of(level: Level) -> Self {
        match level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => Self::Avx512,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => Self::Avx2,
            #[cfg(target_arch = "aarch64")]
            Level::Neon(_) => Self::Neon,
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            Level::WasmSimd128(_) => Self::Simd128,
            _ => Self::Portable,
        }
    }

    /// The processor's widest, and the vector library's level for it. That has AVX-512 only from
    /// Ice Lake on, so on earlier processors it is the narrower of the two.
    pub(crate) fn detect(allows_avx512: bool) -> (Self, Level) {
        match (Level::new(), allows_avx512) {
            #[cfg(target_arch = "x86_64")]
            (level @ Level::Avx2(_), true) if has_early_avx512() => (Self::Avx512, level),
            #[cfg(target_arch = "x86_64")]
            (level, false) if let Some(avx2) = level.as_avx2() => (Self::Avx2, Level::Avx2(avx2)),
            (level, _) => (Self::of(level), level),
        }
    }

    /// Whether it has a multiply-add that rounds once.
    pub(crate) fn has_fma(self) -> bool {
        !matches!(self, Self::Portable | Self::Simd128)
    }

    /// The number of vector registers.
    pub(crate) fn registers(self) -> usize {
        match self {
            Self::Portable | Self::Avx2 | Self::Simd128 => 16,
            Self::Avx512 | Self::Neon => 32,
        }
    }

    /// The `f32`s in a register.
    pub(crate) fn lanes(self) -> usize {
        match self {
            Self::Portable | Self::Neon | Self::Simd128 => 4,
            Self::Avx2 => 8,
            Self::Avx512 => 16,
        }
    }
}

/// Whether the processor has Skylake's AVX-512, which is all that generated code and tiles use.
#[cfg(target_arch = "x86_64")]
fn has_early_avx512() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

/// What schedules are chosen for and run on.
pub(crate) struct Machine {
    pub(crate) level: Level,
    pub(crate) isa: Isa,
    /// Whether machine code may be generated.
    pub(crate) jit: bool,
    /// Whether products of `f32`s may round their operands to `bf16`.
    pub(crate) reduced_precision: bool,
    pub(crate) threads: usize,
    /// The size of the last cache.
    pub(crate) cache_bytes: usize,
    pub(crate) pool: Arc<Pool>,
    pub(crate) team: Team,
}
