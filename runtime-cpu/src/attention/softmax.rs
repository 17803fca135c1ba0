//! The online softmax: a row's weights, a block of keys at a time, relative to its greatest score
//! so far.

use std::f32::consts::LOG2_E;
use std::mem::transmute_copy;

use fearless_simd::{Level, dispatch, prelude::*};

/// Rows of scores are padded with `-inf` to a multiple of this, which is whole vectors everywhere.
pub(super) const ROW_UNIT: usize = 32;

/// The logarithm of the least normal number.
const UNDERFLOW: f32 = -87.336_54;

/// What a row has seen of its scores.
#[derive(Clone, Copy)]
pub(super) struct Seen {
    /// The greatest score that is not NaN.
    greatest: f32,
    /// The sum of the weights.
    total: f32,
}

impl Seen {
    pub const NOTHING: Self = Self { greatest: f32::NEG_INFINITY, total: 0.0 };

    /// Whether all `scores` would get a weight of 0, as those that a mask hides do.
    #[inline]
    pub fn outweighs(&self, scores: &[f32]) -> bool {
        let shift = self.greatest.max(f32::MIN);
        let vanish = |all: bool, score: &f32| all & (score - shift < UNDERFLOW);
        scores.chunks(ROW_UNIT).all(|scores| scores.iter().fold(true, vanish))
    }

    /// Turns `scores` into weights, and brings the `weighted` sums of earlier blocks to their scale.
    #[inline]
    pub fn absorb(&mut self, level: Level, safe: bool, scores: &mut [f32], weighted: &mut [f32]) {
        let mut factor = dispatch!(level, simd => self.weigh(simd, scores));
        if safe && self.total.is_nan() {
            scores.fill(0.0);
            factor = 0.0;
        }
        if factor != 1.0 {
            weighted.iter_mut().for_each(|sum| *sum *= factor);
        }
    }

    /// Divides by the sum of the weights. If every score was `-inf` that is 0, which gives NaN.
    #[inline]
    pub fn normalise(&self, safe: bool, weighted: &mut [f32]) {
        if !safe || self.total > 0.0 {
            let factor = self.total.recip();
            weighted.iter_mut().for_each(|sum| *sum *= factor);
        }
    }

    /// Turns `scores` into weights, and gives the factor by which earlier weights shrink.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S, scores: &mut [f32]) -> f32 {
        let lanes = S::f32s::LEN;
        // A NaN may hide other scores here, but it then turns the whole row to NaN below.
        let mut peaks = [S::f32s::splat(simd, self.greatest); 2];
        for pair in scores.chunks_exact(2 * lanes) {
            peaks[0] = S::f32s::from_slice(simd, &pair[..lanes]).max(peaks[0]);
            peaks[1] = S::f32s::from_slice(simd, &pair[lanes..]).max(peaks[1]);
        }
        let greatest = peaks[0].max(peaks[1]).reduce_max();
        // While every score is `-inf`, the weights are 0 rather than NaN.
        let shift = greatest.max(f32::MIN);
        let mut totals = [S::f32s::splat(simd, 0.0); 2];
        for pair in scores.chunks_exact_mut(2 * lanes) {
            let (first, second) = pair.split_at_mut(lanes);
            let weights = [
                decay(simd, S::f32s::from_slice(simd, first) - shift),
                decay(simd, S::f32s::from_slice(simd, second) - shift),
            ];
            weights[0].store_slice(first);
            weights[1].store_slice(second);
            totals = [totals[0] + weights[0], totals[1] + weights[1]];
        }
        let factor = decay(simd, S::f32s::splat(simd, self.greatest - shift))[0];
        *self =
            Self { greatest, total: self.total * factor + (totals[0] + totals[1]).reduce_sum() };
        factor
    }
}

/// `exp x` for an `x` that is NaN or at most 0, with subnormal results flushed. Knowing the sign
/// saves a third of the instructions of the IR's `exp`.
#[inline(always)]
fn decay<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    /// Adding this rounds to a whole number, and leaves it as a biased exponent in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    const LN_2_PARTS: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    /// `(exp r - 1) / r` for `|r| <= ln 2 / 2`, highest power first; good to 2 ulp of `exp r`.
    const SERIES: [f32; 5] = [0.008_290_229, 0.041_898_392, 0.166_676_4, 0.499_991_45, 0.999_999_7];

    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = n.mul_add(-LN_2_PARTS[1], n.mul_add(-LN_2_PARTS[0], x));
    let [a, b, c, d, e] = SERIES;
    let near_one = r.mul_add(a, b).mul_add(r, c).mul_add(r, d).mul_add(r, e).mul_add(r, 1.0);
    // SAFETY: the two vectors have one size, and any bits will do for either. The library's casts
    // are not inlined in every build, which would triple the time.
    let power: S::f32s = unsafe { transmute_copy(&(transmute_copy::<_, S::u32s>(&rounded) << 23)) };
    x.simd_lt(UNDERFLOW).select(S::f32s::splat(simd, 0.0), near_one * power)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decay_is_within_three_ulp() {
        fn one<S: Simd>(simd: S, x: f32) -> f32 {
            decay(simd, S::f32s::splat(simd, x))[0]
        }
        let decay = |x| dispatch!(Level::new(), simd => one(simd, x));
        for x in (0..87_000).map(|n| n as f32 * -1e-3) {
            let error = f64::from(decay(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 3.0 * f64::from(f32::EPSILON), "{error} at {x}");
        }
        assert_eq!([0.0, -90.0, -1e30, f32::NEG_INFINITY].map(decay), [1.0, 0.0, 0.0, 0.0]);
        assert!(decay(f32::NAN).is_nan());
    }
}
