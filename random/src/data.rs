//! The elements of random tensors.

use fastrand::Rng;
use pleach_graph::{DType, Dim, Scalar, Sizes, Tensor};

const SPECIAL_FLOATS: [f64; 10] =
    [f64::NAN, f64::INFINITY, 0.0, 1.0, 0.5, 2.5, 90.0, 1e-30, 3e9, 1e30];

/// What a tensor holds.
#[derive(Clone)]
pub enum Fill {
    /// Ordinary numbers of either sign.
    Signed,
    /// Numbers well away from 0.
    Positive,
    /// Few distinct values, so that there are ties.
    Whole,
    /// Multiples of half this number, so that its quotients are whole or ties.
    Halves(f64),
    /// This number alone.
    Only(f64),
    /// Positive numbers of which a few add up to more than an `f32` holds.
    Huge,
    /// Ordinary numbers, with extremes among them.
    Special,
    /// Mostly 0, and `-inf` elsewhere, at times in long stretches.
    Mask,
    /// Indices into an axis of this size, from either end.
    Indices(Dim),
    /// Integers from 0 to this.
    UpTo(Dim),
}

impl Fill {
    pub fn tensor(&self, dtype: DType, shape: &[usize], sizes: &Sizes, seed: u64) -> Tensor {
        let mut random = Rng::with_seed(seed);
        let (least, greatest) = dtype.integer_range().unwrap_or_default();
        let (rarity, stretch) = (1 << random.u32(1..8), 1 << random.u32(..8));
        let limit = |dim: &Dim| dim.evaluate(sizes).unwrap();
        Tensor::from_scalars(dtype, shape, |position| match self {
            _ if dtype == DType::Bool => Scalar::Int(random.i64(0..=1)),
            Self::Indices(size) => {
                Scalar::Int(random.i64((-limit(size)).max(least)..=(limit(size) - 1).min(greatest)))
            }
            Self::UpTo(most) => Scalar::Int(random.i64(0..=limit(most).min(greatest))),
            Self::Whole => Scalar::Int(random.i64(-3..=3)),
            Self::Halves(unit) => Scalar::Float(unit * f64::from(random.i32(-40..=40)) / 2.0),
            Self::Only(number) => Scalar::Float(*number),
            Self::Huge => Scalar::Float(1e38 * (1.0 + random.f64())),
            Self::Mask => {
                let is_hidden = Rng::with_seed(seed ^ (position / stretch) as u64).u8(..3) == 0;
                Scalar::Float(if is_hidden { f64::NEG_INFINITY } else { 0.0 })
            }
            Self::Special if random.u32(..rarity) == 0 => special(dtype, &mut random),
            Self::Positive if dtype.is_float() => Scalar::Float(0.25 + 2.0 * random.f64()),
            Self::Positive => Scalar::Int(random.i64(1..10)),
            _ if dtype.is_float() => Scalar::Float(4.0 * random.f64() - 2.0),
            _ => Scalar::Int(random.i64(-100..=100)),
        })
    }
}

fn special(dtype: DType, random: &mut Rng) -> Scalar {
    let Some((least, greatest)) = dtype.integer_range() else {
        let size = SPECIAL_FLOATS[random.usize(..SPECIAL_FLOATS.len())];
        return Scalar::Float(if random.bool() { size } else { -size });
    };
    let edges = [least, greatest, 0, -1, 8 * dtype.size() as i64, random.i64(..)];
    Scalar::Int(edges[random.usize(..edges.len())])
}
