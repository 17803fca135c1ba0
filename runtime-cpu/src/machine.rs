//! The processor, and the threads and memory with which kernels use it.

use std::sync::Arc;

use fearless_simd::Level;

use crate::memory::Pool;
use crate::team::Team;

/// The widest vector instructions that kernels are specialised for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Isa {
    Portable,
    Avx2,
    Avx512,
}

impl Isa {
    pub(crate) fn of(level: Level) -> Self {
        match level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => Self::Avx512,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => Self::Avx2,
            _ => Self::Portable,
        }
    }

    /// The `f32`s in a register.
    pub(crate) fn lanes(self) -> usize {
        match self {
            Self::Portable => 4,
            Self::Avx2 => 8,
            Self::Avx512 => 16,
        }
    }
}

/// The processor's widest instructions, leaving out AVX-512 unless it is allowed.
pub(crate) fn widest_level(allows_avx512: bool) -> Level {
    match (Level::new(), allows_avx512) {
        #[cfg(target_arch = "x86_64")]
        (level, false) => level.as_avx2().map_or(level, Level::Avx2),
        (level, _) => level,
    }
}

/// What schedules are chosen for and run on.
pub(crate) struct Machine {
    pub(crate) level: Level,
    pub(crate) isa: Isa,
    /// Whether machine code may be generated.
    pub(crate) jit: bool,
    pub(crate) threads: usize,
    /// The size of the last cache.
    pub(crate) cache_bytes: usize,
    pub(crate) pool: Arc<Pool>,
    pub(crate) team: Team,
}

/// The processor's name, and the size of its last cache if it tells.
#[cfg(target_arch = "x86_64")]
pub(crate) fn identify() -> (String, Option<usize>) {
    let cpuid = raw_cpuid::CpuId::new();
    let name = cpuid.get_processor_brand_string().map(|name| name.as_str().trim().to_owned());
    let cache = cpuid.get_cache_parameters().and_then(|caches| {
        caches.map(|cache| cache.associativity() * cache.coherency_line_size() * cache.sets()).max()
    });
    (name.unwrap_or_else(|| std::env::consts::ARCH.into()), cache)
}

/// The processor's name, and the size of its last cache if it tells.
#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn identify() -> (String, Option<usize>) {
    (std::env::consts::ARCH.into(), None)
}
