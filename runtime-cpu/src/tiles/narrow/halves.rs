//! Products of `f16`s on instructions for `bf16`s.
//!
//! An `f16` is exactly the sum of two `bf16`s, which a word holds. A dot product of two such words
//! gives two of the four products of their parts, and one with the right-hand parts swapped gives
//! the others.

use pleach_graph::f16;

use super::factors::Encoding;
use super::slice::{Ahead, Slice, WORD_UNIT};
use super::words::{Words, each_word};

/// The parts of `half`, which is an `f16`. Both have its sign and neither is 0 unless it is, so an
/// infinity times them gives no NaN.
#[inline(always)]
fn parts(half: f32) -> u32 {
    let high = if half == 0.0 { 0 } else { (half.to_bits() - 1) & 0xFFFF_0000 };
    high | (half - f32::from_bits(high)).to_bits() >> 16
}

/// Writes the [`parts`] of each of `halves` to `words`.
pub(super) fn split<S: Words>(simd: S, halves: &[f32], words: &mut [u32]) {
    simd.enable(
        #[inline(always)]
        || {
            for (word, &half) in words.iter_mut().zip(halves) {
                *word = parts(half);
            }
        },
    );
}

/// Two slices of `bf16`s at `to`, whose products add up to that of `slice`.
///
/// # Safety
/// Its panel must be readable, and `to` this thread's own, with room for twice its words.
pub(super) unsafe fn as_bf16<'a, S: Words>(
    simd: S,
    slice: Slice<'a>,
    to: *mut u32,
) -> [Slice<'a>; 2] {
    let words = slice.words.next_multiple_of(WORD_UNIT) * S::VECTORS * S::LEN;
    let (from, swapped) = (slice.right.cast::<f16>(), to.wrapping_add(words));
    simd.enable(
        #[inline(always)]
        // SAFETY: a plane is padded to whole units of words, and the caller vouches for the rest.
        move || unsafe {
            for at in (0..words).step_by(S::LEN) {
                let own = each_word(simd, simd.load_halves(from.add(at)), |bits| {
                    parts(f32::from_bits(bits))
                });
                simd.store(own, to.add(at));
                simd.store(each_word(simd, own, |word| word.rotate_left(16)), swapped.add(at));
            }
        },
    );
    let (first, next) =
        (Slice { encoding: Encoding::Bf16, ..slice }, Ahead { bytes: 0, ..slice.next });
    [
        Slice { right: to, touched: &[], ..first },
        Slice { right: swapped, accumulates: true, next, ..first },
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_every_half_add_up_to_it_and_have_its_sign() {
        for half in (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()) {
            let [high, low] = [parts(half) & 0xFFFF_0000, parts(half) << 16].map(f32::from_bits);
            assert!(high + low == half || (half.is_nan() && low.is_nan()), "{half}");
            let sign = |number: f32| number.partial_cmp(&0.0);
            assert_eq!([sign(high), sign(low)], [sign(half); 2], "{half}");
        }
    }
}
