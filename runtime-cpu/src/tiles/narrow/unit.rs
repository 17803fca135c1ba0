//! The instruction sets that multiply narrow operands.

#[cfg(target_arch = "x86_64")]
use super::amx::Amx;
use super::factors::Encoding;
use super::registers;
use super::slice::Slice;
#[cfg(target_arch = "x86_64")]
use super::x64::{Avx2, Avx512, Avx512Bf16, Avx512Vnni, AvxVnni};
use crate::machine::{Isa, Machine};

/// With more rows than this, nibbles are split once for all of them, where dot products are cheap.
const FEW_ROWS: usize = 12;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Unit {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512Vnni),
    #[cfg(target_arch = "x86_64")]
    Amx(Amx),
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512Bf16),
    #[cfg(target_arch = "x86_64")]
    AmxBf16(Amx),
}

/// Evaluates `$body` with `$simd` as the unit's [`Words`](super::words::Words) of integers.
macro_rules! with_words {
    ($unit:expr, $simd:ident => $body:expr) => {{
        use $crate::tiles::narrow::unit::Unit;
        match $unit {
            #[cfg(target_arch = "x86_64")]
            Unit::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Unit::AvxVnni($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Unit::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Unit::Avx512Vnni($simd)
            | Unit::Amx($crate::tiles::narrow::amx::Amx { integers: $simd, .. }) => $body,
            #[cfg(target_arch = "x86_64")]
            Unit::Avx512Bf16(_) | Unit::AmxBf16(_) => unreachable!("it multiplies floats"),
            Unit::Portable => {
                let $simd = $crate::tiles::narrow::words::Portable;
                $body
            }
        }
    }};
}
pub(super) use with_words;

impl Unit {
    /// Those with vectors of integers, the fastest first.
    pub fn for_integers(machine: &Machine) -> Vec<Self> {
        let own = match machine.isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => {
                [Avx512Vnni::detect().map(Self::Avx512Vnni), Avx512::detect().map(Self::Avx512)]
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => [AvxVnni::detect().map(Self::AvxVnni), Avx2::detect().map(Self::Avx2)],
            _ => [None; 2],
        };
        let is_plain = machine.isa == Isa::Portable || !machine.jit;
        own.into_iter().flatten().chain(is_plain.then_some(Self::Portable)).collect()
    }

    /// That with vectors of `bf16`s.
    pub fn for_bf16(machine: &Machine) -> Option<Self> {
        match machine.isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => Avx512Bf16::detect().map(Self::Avx512Bf16),
            _ => None,
        }
    }

    /// The matrix unit that does the same work, on the same panels, if there is one for blocks of
    /// so many words.
    pub fn in_matrices(self, block: Option<usize>) -> Option<Self> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(_) if block.is_none_or(Amx::takes_blocks) => {
                Amx::detect().map(Self::Amx)
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(_) => Amx::detect().map(Self::AmxBf16),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        self.facts().0
    }

    /// The columns of a panel.
    pub fn width(self) -> usize {
        self.facts().1
    }

    /// The rows that it takes at once.
    pub fn height(self) -> usize {
        self.facts().2
    }

    /// About how many dot products of two words it makes in a cycle.
    pub fn rate(self) -> usize {
        self.facts().3
    }

    pub fn is_matrix(self) -> bool {
        self.height() > FEW_ROWS
    }

    fn facts(self) -> (&'static str, usize, usize, usize) {
        match self {
            Self::Portable => ("portable", 16, 2, 1),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => ("avx2", 16, 4, 6),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(_) => ("avx-vnni", 16, 6, 16),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => ("avx512", 64, 4, 8),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(_) => ("avx512-vnni", 64, 6, 32),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(_) => ("avx512", 64, 6, 16),
            #[cfg(target_arch = "x86_64")]
            Self::Amx(_) | Self::AmxBf16(_) => ("amx", 64, super::amx::SQUARE, 160),
        }
    }

    /// Rounds `floats` to `bf16`s at `to`, and fills up the last cache line with zeros.
    ///
    /// # Safety
    /// `to` must be writable that far.
    pub unsafe fn round(self, floats: &[f32], to: *mut u16) {
        match self {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the caller's promise is passed on.
            Self::Avx512Bf16(simd) | Self::AmxBf16(Amx { floats: simd, .. }) => unsafe {
                simd.round(floats, to);
            },
            _ => unreachable!("it multiplies integers"),
        }
    }

    /// # Safety
    /// All that `slice` names must be there, and its sums this thread's own, with room for the panel
    /// and for whole tiles. So must `spare` be, with room for the slice as bytes.
    pub(super) unsafe fn multiply(self, mut slice: Slice, spare: *mut u32) {
        let splits_once = self.is_matrix() || (slice.rows > FEW_ROWS && self.rate() >= 16);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            if slice.encoding == Encoding::Sixes || (slice.is_nibbles() && splits_once) {
                slice = with_words!(self, simd => registers::unpacked(simd, slice, spare));
            }
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Amx(amx) => amx.multiply::<false>(&slice),
                #[cfg(target_arch = "x86_64")]
                Self::AmxBf16(amx) => amx.multiply::<true>(&slice),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512Bf16(simd) => registers::multiply(simd, &slice),
                _ => with_words!(self, simd => registers::multiply(simd, &slice)),
            }
        }
    }
}
