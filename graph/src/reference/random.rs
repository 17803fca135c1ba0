//! The random number that a key, a counter and a position stand for.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2};

use crate::{Distribution, Scalar};

/// `words` are the two halves of the key, the counter and the position.
pub(super) fn draw(distribution: Distribution, words: [Scalar; 4]) -> Scalar {
    let bits = threefry(words.map(|word| word.to_i64() as u32));
    match distribution {
        Distribution::Bits => bits.into(),
        Distribution::Normal if bits < 1 << 31 => (-deviation(bits)).into(),
        Distribution::Normal => deviation(!bits).into(),
        Distribution::Gumbel => (-log(-log(((bits >> 9) as f32 + 0.5) / (1 << 23) as f32))).into(),
    }
}

fn threefry([high, low, counter, position]: [u32; 4]) -> u32 {
    let key = [high, low, high ^ low ^ Distribution::KEY_PARITY];
    let (mut a, mut b) = (counter.wrapping_add(high), position.wrapping_add(low));
    for group in 1..=5 {
        for rotation in Distribution::ROTATIONS[(group - 1) % 2] {
            a = a.wrapping_add(b);
            b = b.rotate_left(rotation) ^ a;
        }
        a = a.wrapping_add(key[group % 3]);
        b = b.wrapping_add(key[(group + 1) % 3]).wrapping_add(group as u32);
    }
    a ^ b
}

/// How far from 0 a normal number is, with a chance of about `rank / 2^31` to be further.
fn deviation(rank: u32) -> f32 {
    let tail = (rank as f32 + 0.5) / (1_u32 << 31) as f32;
    let spread = log((5.0 - log(tail * (2.0 - tail))) / 8.0);
    (1.0 - tail) * polynomial(Distribution::QUANTILE, spread)
}

/// For a positive, normal `x`.
fn log(x: f32) -> f32 {
    let exponent = (x.to_bits() as i32 - FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let excess = f32::from_bits((x.to_bits() as i32 - (exponent << 23)) as u32) - 1.0;
    excess * polynomial(Distribution::LOG, excess) + exponent as f32 * LN_2
}

fn polynomial(coefficients: &[f32], x: f32) -> f32 {
    coefficients.iter().rev().fold(0.0, |sum, coefficient| sum * x + coefficient)
}
