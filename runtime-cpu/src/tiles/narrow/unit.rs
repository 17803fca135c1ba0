//! The instruction sets that multiply narrow operands.

use pleach_graph::bf16;

#[cfg(target_arch = "x86_64")]
use super::amx::Amx;
use super::factors::Encoding;
#[cfg(target_arch = "aarch64")]
use super::neon::{Dotprod, I8mm, WordPairs};
use super::slice::Slice;
use super::unpack::unpacked;
use super::words::Portable;
#[cfg(target_arch = "x86_64")]
use super::x64::{Avx2, Avx512, Avx512Bf16, Avx512Vnni, AvxVnni};
use super::{halves, registers};
use crate::machine::{Isa, Machine};

/// With more rows than this, nibbles are split once for all of them, where dot products are cheap.
const FEW_ROWS: usize = 12;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Unit {
    Portable,
    /// No faster than `f32`s. It lets any processor run all but the instructions of the others.
    PortableBf16,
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
    #[cfg(target_arch = "aarch64")]
    Neon,
    #[cfg(target_arch = "aarch64")]
    Dotprod(Dotprod),
    #[cfg(target_arch = "aarch64")]
    I8mm(I8mm),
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
            #[cfg(target_arch = "aarch64")]
            Unit::Neon | Unit::Dotprod(_) | Unit::I8mm(_) => {
                let $simd = $crate::tiles::narrow::neon::Neon::ALWAYS;
                $body
            }
            Unit::PortableBf16 => unreachable!("it multiplies floats"),
            Unit::Portable => {
                let $simd = $crate::tiles::narrow::words::Portable::<false>;
                $body
            }
        }
    }};
}
pub(super) use with_words;

impl Unit {
    /// Those with vectors of integers, the fastest first.
    pub fn for_integers(machine: &Machine) -> Vec<Self> {
        let own: Vec<Option<Self>> = match machine.isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => {
                vec![Avx512Vnni::detect().map(Self::Avx512Vnni), Avx512::detect().map(Self::Avx512)]
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => vec![AvxVnni::detect().map(Self::AvxVnni), Avx2::detect().map(Self::Avx2)],
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => vec![
                I8mm::detect().map(Self::I8mm),
                Dotprod::detect().map(Self::Dotprod),
                Some(Self::Neon),
            ],
            _ => Vec::new(),
        };
        let is_plain = matches!(machine.isa, Isa::Portable | Isa::Simd128) || !machine.jit;
        own.into_iter().flatten().chain(is_plain.then_some(Self::Portable)).collect()
    }

    /// Those with vectors of `bf16`s, the fastest first.
    pub fn for_bf16(machine: &Machine) -> Vec<Self> {
        let own = match machine.isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => Avx512Bf16::detect().map(Self::Avx512Bf16),
            _ => None,
        };
        own.into_iter().chain((!machine.jit).then_some(Self::PortableBf16)).collect()
    }

    /// The matrix unit that does the same work, on the same panels, if there is one for blocks of
    /// so many words.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only AMX is one"))]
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
            Self::Portable | Self::PortableBf16 => ("portable", 16, 2, 1),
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
            #[cfg(target_arch = "aarch64")]
            Self::Neon => ("neon", 16, 3, 2),
            #[cfg(target_arch = "aarch64")]
            Self::Dotprod(_) => ("dotprod", 16, 5, 8),
            #[cfg(target_arch = "aarch64")]
            Self::I8mm(_) => ("i8mm", 16, 6, 16),
        }
    }

    /// Rounds `floats` to `bf16`s at `to`, and may fill up the last cache line with zeros.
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
            _ => (0..).zip(floats).for_each(|(at, &float)| {
                // SAFETY: the caller vouches for it.
                unsafe { *to.add(at) = bf16::from_f32(float).to_bits() }
            }),
        }
    }

    /// See [`halves::split`].
    pub fn split(self, floats: &[f32], words: &mut [u32]) {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::AmxBf16(amx) => halves::split(amx.floats, floats, words),
            _ => halves::split(Portable::<true>, floats, words),
        }
    }

    /// # Safety
    /// All that `slice` names must be there, and its sums this thread's own, with room for the panel
    /// and for whole tiles. So must `spare` be, with room for the slice as bytes or as `bf16`s.
    pub(super) unsafe fn multiply(self, slice: Slice, spare: *mut u32) {
        let splits_once = self.is_matrix() || (slice.rows > FEW_ROWS && self.rate() >= 16);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match (self, slice.encoding) {
                #[cfg(target_arch = "x86_64")]
                (Self::AmxBf16(amx), Encoding::Halves) => {
                    halves::as_bf16(amx.floats, slice, spare)
                        .iter()
                        .for_each(|own| amx.multiply(own));
                }
                (Self::PortableBf16, Encoding::Halves) => {
                    for own in halves::as_bf16(Portable::<true>, slice, spare) {
                        self.multiply_words(&own);
                    }
                }
                (_, Encoding::Bf16) => self.multiply_words(&slice),
                _ => self.multiply_words(
                    &with_words!(self, simd => unpacked(simd, slice, !splits_once, spare)),
                ),
            }
        }
    }

    /// # Safety
    /// As for [`multiply`](Self::multiply), with a slice that its instructions take as it is.
    unsafe fn multiply_words(self, slice: &Slice) {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Amx(amx) | Self::AmxBf16(amx) => amx.multiply(slice),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512Bf16(simd) => registers::multiply(simd, slice),
                #[cfg(target_arch = "aarch64")]
                Self::Dotprod(simd) => registers::multiply_by::<_, WordPairs>(simd, slice),
                #[cfg(target_arch = "aarch64")]
                Self::I8mm(simd) => registers::multiply_by::<_, WordPairs>(simd, slice),
                Self::PortableBf16 => registers::multiply(Portable::<true>, slice),
                _ => with_words!(self, simd => registers::multiply(simd, slice)),
            }
        }
    }
}
