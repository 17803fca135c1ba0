//! The online softmax: a row's weights, a block of keys at a time, relative to its greatest score
//! so far.

use std::f32::consts::LOG2_E;

use fearless_simd::dispatch;

#[cfg(target_arch = "x86_64")]
use crate::tiles::contraction::lanes::Lanes;
use crate::tiles::contraction::lanes::SoftmaxLanes;
use crate::tiles::contraction::micro::Micro;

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
    pub fn absorb(&mut self, micro: Micro, safe: bool, scores: &mut [f32], weighted: &mut [f32]) {
        let mut factor = self.weigh(micro, scores);
        if safe && self.total.is_nan() {
            scores.fill(0.0);
            factor = 0.0;
        }
        if factor != 1.0 && !weighted.is_empty() {
            scale(micro, weighted, factor);
        }
    }

    /// Takes in what a row has seen of `other` keys, and adds their `more` sums to its `weighted` ones.
    pub fn merge(&mut self, other: Self, safe: bool, weighted: &mut [f32], more: &[f32]) {
        let greatest = self.greatest.max(other.greatest);
        let mut factors = [*self, other].map(|own| (own.greatest - greatest.max(f32::MIN)).exp());
        *self = Self { greatest, total: self.total * factors[0] + other.total * factors[1] };
        if safe && self.total.is_nan() {
            factors = [0.0; 2];
        }
        for (sum, more) in weighted.iter_mut().zip(more) {
            *sum = *sum * factors[0] + more * factors[1];
        }
    }

    /// Turns `scores` into their final weights, once it has seen all of the row's.
    #[inline]
    pub fn weigh_finally(&self, micro: Micro, safe: bool, scores: &mut [f32]) {
        { *self }.absorb(micro, safe, scores, &mut []);
        self.normalise(micro, safe, scores);
    }

    /// Whether its `weighted` sums are not all finite, though its weights are.
    #[inline]
    pub fn may_have_overflowed(&self, micro: Micro, weighted: &[f32]) -> bool {
        let are_finite = dispatch!(micro.level, _simd => {
            weighted.iter().fold(0, |all, sum| all | (sum * 0.0).to_bits()) << 1 == 0
        });
        !self.total.is_nan() && !are_finite
    }

    /// Whether every score was `-inf`.
    pub fn is_weightless(&self) -> bool {
        self.total == 0.0
    }

    /// Divides by the sum of the weights. If every score was `-inf` that is 0, which gives NaN.
    #[inline]
    pub fn normalise(&self, micro: Micro, safe: bool, weighted: &mut [f32]) {
        if !safe || self.total > 0.0 {
            scale(micro, weighted, self.total.recip());
        }
    }

    /// Turns `scores` into weights, and gives the factor by which earlier weights shrink.
    #[inline]
    fn weigh(&mut self, micro: Micro, scores: &mut [f32]) -> f32 {
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = micro.avx512() {
            return simd.enable(
                #[inline(always)]
                || self.weigh_with(simd, scores),
            );
        }
        dispatch!(micro.level, simd => self.weigh_with(simd, scores))
    }

    #[inline(always)]
    fn weigh_with<S: SoftmaxLanes>(&mut self, simd: S, scores: &mut [f32]) -> f32 {
        // A NaN may hide other scores here, but it then turns the whole row to NaN below.
        let mut peaks = [simd.splat(self.greatest); 2];
        for pair in scores.chunks_exact(2 * S::LEN) {
            // SAFETY: the chunk is two vectors.
            let pair = unsafe { [simd.load(pair.as_ptr()), simd.load(pair.as_ptr().add(S::LEN))] };
            peaks = [simd.max(pair[0], peaks[0]), simd.max(pair[1], peaks[1])];
        }
        let greatest = simd.greatest(simd.max(peaks[0], peaks[1]));
        // While every score is `-inf`, the weights are 0 rather than NaN.
        let shift = simd.splat(-greatest.max(f32::MIN));
        let mut totals = [simd.splat(0.0); 2];
        for pair in scores.chunks_exact_mut(2 * S::LEN) {
            let first = pair.as_mut_ptr();
            // SAFETY: the chunk is two vectors.
            unsafe {
                let weights = [
                    decay(simd, simd.add(simd.load(first), shift)),
                    decay(simd, simd.add(simd.load(first.add(S::LEN)), shift)),
                ];
                simd.store(weights[0], first);
                simd.store(weights[1], first.add(S::LEN));
                totals = [simd.add(totals[0], weights[0]), simd.add(totals[1], weights[1])];
            }
        }
        let factor = simd.first(decay(simd, simd.add(simd.splat(self.greatest), shift)));
        let total = self.total * factor + simd.total(simd.add(totals[0], totals[1]));
        *self = Self { greatest, total };
        factor
    }
}

#[inline]
fn scale(micro: Micro, sums: &mut [f32], factor: f32) {
    dispatch!(micro.level, _simd => {
        for sum in sums {
            *sum *= factor;
        }
    });
}

/// `exp x` for an `x` that is NaN or at most 0, with subnormal results flushed. Knowing the sign
/// saves a third of the instructions of the IR's `exp`.
#[inline(always)]
fn decay<S: SoftmaxLanes>(simd: S, x: S::Vector) -> S::Vector {
    /// Adding this rounds to a whole number, and leaves it as a biased exponent in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    const LN_2_PARTS: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    /// `(exp r - 1) / r` for `|r| <= ln 2 / 2`, highest power first; good to 2 ulp of `exp r`.
    const SERIES: [f32; 5] = [0.008_290_229, 0.041_898_392, 0.166_676_4, 0.499_991_45, 0.999_999_7];

    let rounded = simd.mul_add(x, simd.splat(LOG2_E), simd.splat(ROUNDER));
    let n = simd.add(rounded, simd.splat(-ROUNDER));
    let r = simd.mul_add(n, simd.splat(-LN_2_PARTS[0]), x);
    let r = simd.mul_add(n, simd.splat(-LN_2_PARTS[1]), r);
    let [a, b, c, d, e] = SERIES;
    let series = simd.mul_add(simd.splat(a), r, simd.splat(b));
    let series = simd.mul_add(series, r, simd.splat(c));
    let series = simd.mul_add(series, r, simd.splat(d));
    let series = simd.mul_add(series, r, simd.splat(e));
    let near_one = simd.mul_add(series, r, simd.splat(1.0));
    simd.zero_where_below(simd.mul(near_one, simd.low_bits_as_exponent(rounded)), x, UNDERFLOW)
}

#[cfg(test)]
mod tests {
    use fearless_simd::Level;

    use super::*;

    fn check_decay<S: SoftmaxLanes>(simd: S) {
        let decay = |x| simd.first(decay(simd, simd.splat(x)));
        for x in (0..87_000).map(|n| n as f32 * -1e-3) {
            let error = f64::from(decay(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 3.0 * f64::from(f32::EPSILON), "{error} at {x}");
        }
        assert_eq!([0.0, -90.0, -1e30, f32::NEG_INFINITY].map(decay), [1.0, 0.0, 0.0, 0.0]);
        assert!(decay(f32::NAN).is_nan());
    }

    #[test]
    fn decay_is_within_three_ulp() {
        dispatch!(Level::new(), simd => check_decay(simd));
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = crate::tiles::contraction::avx512::Avx512::detect() {
            check_decay(simd);
        }
    }
}
