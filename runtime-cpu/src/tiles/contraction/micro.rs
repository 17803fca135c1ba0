//! The shape of a [register tile](super::registers), and the vectors that fill it.

use fearless_simd::{Level, dispatch};

#[cfg(target_arch = "x86_64")]
use super::avx512::Avx512;
use super::lanes::Lanes;
use super::registers::{PLAIN_HEIGHT, capacity};
use super::vector::Float;
use crate::machine::Machine;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Micro {
    pub level: Level,
    /// The lines in a panel: two of the machine's vectors, which may be wider than the level's.
    pub width: usize,
    /// The most rows in a register tile.
    pub height: usize,
}

impl Micro {
    /// The tiles of `f32`s that are worth trying, the best guess first.
    pub fn choices(machine: &Machine) -> impl Iterator<Item = Self> + use<> {
        let Self { level, width, height } = Self::plain::<f32>(machine.level);
        let lanes = (width / 2).max(machine.isa.lanes());
        let heights = (height..=capacity::<f32>(lanes)).step_by(height);
        heights.map(move |height| Self { level, width: 2 * lanes, height })
    }

    /// The tile that fits 16 of the level's registers.
    pub fn plain<T: Float>(level: Level) -> Self {
        fn lanes_of<T, S: Lanes<T>>(_: S) -> usize {
            S::LEN
        }
        Self {
            level,
            width: 2 * dispatch!(level, simd => lanes_of::<T, _>(simd)),
            height: PLAIN_HEIGHT,
        }
    }

    /// The vectors of `f32`s to use in place of the level's, if the panels are made for them.
    #[cfg(target_arch = "x86_64")]
    #[inline]
    pub fn avx512(self) -> Option<Avx512> {
        Avx512::detect().filter(|_| self.width == 2 * Avx512::LEN)
    }
}
