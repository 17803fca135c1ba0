//! Codes of fewer than 8 bits, widened a slice at a time to what dot products take.

use super::factors::Encoding;
use super::slice::{Ahead, Slice};
use super::words::Words;

/// The bits of each byte that `mask` has, after a shift by so many `bits`.
#[inline(always)]
pub(super) fn field<S: Words>(simd: S, words: S::Vector, bits: u32, mask: u8) -> S::Vector {
    simd.and(simd.shift_right(words, bits), simd.splat(u32::from_ne_bytes([mask; 4])))
}

/// `slice` with its codes as bytes at `to`, or as nibbles if they fit and it `takes_nibbles`.
///
/// # Safety
/// Its panel must be readable, and `to` this thread's own, with room for it as bytes.
pub(super) unsafe fn unpacked<'a, S: Words>(
    simd: S,
    slice: Slice<'a>,
    takes_nibbles: bool,
    to: *mut u32,
) -> Slice<'a> {
    macro_rules! widened {
        ($encoding:ident, |$from:pat_param| $to:expr) => {
            // SAFETY: the caller's promise is passed on.
            unsafe {
                widened(
                    simd,
                    slice,
                    (to, Encoding::$encoding),
                    #[inline(always)]
                    |$from: [S::Vector; _]| $to,
                )
            }
        };
    }
    macro_rules! fields {
        ($words:ident, $mask:literal: $($bits:literal)*) => { [$(field(simd, $words, $bits, $mask)),*] };
    }
    match (slice.encoding, slice.levels) {
        (Encoding::Crumbs, _) if takes_nibbles => {
            widened!(Nibbles, |[own]| fields!(own, 0x33: 0 2))
        }
        (Encoding::Crumbs, _) => widened!(Bytes, |[own]| fields!(own, 0x03: 0 4 2 6)),
        (Encoding::Nibbles, Some(levels)) => widened!(Bytes, |[own]| {
            let [low, high] = fields!(own, 0x0F: 0 4);
            [simd.look_up_bytes(&levels.bytes, low), simd.look_up_bytes(&levels.bytes, high)]
        }),
        (Encoding::Nibbles, None) if !takes_nibbles => {
            widened!(Bytes, |[own]| fields!(own, 0x0F: 0 4))
        }
        (Encoding::Sixes, _) => widened!(Bytes, |[a, b, c]| {
            let spare = simd.xor(field(simd, a, 6, 0x03), field(simd, b, 4, 0x0C));
            let fourth = simd.xor(spare, field(simd, c, 2, 0x30));
            [field(simd, a, 0, 0x3F), field(simd, b, 0, 0x3F), field(simd, c, 0, 0x3F), fourth]
        }),
        _ => slice,
    }
}

/// `slice` in another `encoding` at `to`, with `TO` words for each `FROM` of its own. This takes about
/// as long as a row does, and so asks for a row's share of the memory ahead.
///
/// # Safety
/// As for [`unpacked`].
#[inline(always)]
unsafe fn widened<'a, S: Words, const FROM: usize, const TO: usize>(
    simd: S,
    slice: Slice<'a>,
    (to, encoding): (*mut u32, Encoding),
    widen: impl Fn([S::Vector; FROM]) -> [S::Vector; TO],
) -> Slice<'a> {
    let groups = (slice.words * encoding.word_bytes()).div_ceil(TO * size_of::<u32>());
    let mut ahead = slice.next.share((slice.rows + 1) * groups);
    simd.enable(
        #[inline(always)]
        // SAFETY: a plane is padded to whole groups, and the caller vouches for the rest.
        || unsafe {
            let width = S::VECTORS * S::LEN;
            for group in 0..groups {
                ahead.fetch();
                for at in (0..width).step_by(S::LEN) {
                    let mut words = [simd.splat(0); FROM];
                    for (nth, word) in words.iter_mut().enumerate() {
                        *word = simd.load(slice.right.add((FROM * group + nth) * width + at));
                    }
                    for (nth, &word) in widen(words).iter().enumerate() {
                        simd.store(word, to.add((TO * group + nth) * width + at));
                    }
                }
            }
        },
    );
    let next = Ahead { bytes: slice.next.bytes.saturating_sub(ahead.bytes * groups), ..ahead };
    Slice { right: to, encoding, levels: None, next, ..slice }
}
