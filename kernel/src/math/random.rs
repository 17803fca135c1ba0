//! Random numbers. Every step on floats is rounded by itself, so all devices give the same bits.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2};

use pleach_graph::{DType, Distribution};

use super::expr::{Argument, Expr};
use crate::Inst;

/// `words` are the two halves of the key, the counter and the position.
pub fn draw<'a>(distribution: Distribution, words: [Expr<'a>; 4]) -> Expr<'a> {
    let bits = threefry(words);
    match distribution {
        Distribution::Bits => bits,
        Distribution::Normal => {
            let bits = bits.bits();
            let tail = rounded(midpoint(bits ^ (bits >> 31)) * 0.5_f64.powi(31));
            let width = rounded(5.0 - log(rounded(tail * rounded(2.0 - tail))));
            let ratio = polynomial(Distribution::QUANTILE, log(width * 0.125));
            rounded(rounded(1.0 - tail) * ratio).flipped_by(!bits)
        }
        Distribution::Gumbel => -log(-log(midpoint((bits >> 9).bits()) * 0.5_f64.powi(23))),
    }
}

fn threefry<'a>([high, low, counter, position]: [Expr<'a>; 4]) -> Expr<'a> {
    let key = [high, low, high ^ low ^ i64::from(Distribution::KEY_PARITY)];
    let (mut a, mut b) = (counter + high, position + low);
    for group in 1..=5 {
        for rotation in Distribution::ROTATIONS[(group - 1) % 2].map(i64::from) {
            a = a + b;
            b = ((b << rotation) | (b >> (32 - rotation))) ^ a;
        }
        a = a + key[group % 3];
        b = b + (key[(group + 1) % 3] + group as i64);
    }
    a ^ b
}

/// Half way from an integer to the next.
fn midpoint(integer: Expr<'_>) -> Expr<'_> {
    rounded(integer.float() + 0.5)
}

/// For a positive, normal `x`.
fn log(x: Expr<'_>) -> Expr<'_> {
    let exponent = (x.bits() - i64::from(FRAC_1_SQRT_2.to_bits())) >> 23;
    let excess = rounded((x.bits() - (exponent << 23)).reinterpreted() - 1.0);
    let within_octave = rounded(excess * polynomial(Distribution::LOG, excess));
    rounded(within_octave + rounded(exponent.float() * f64::from(LN_2)))
}

fn polynomial<'a>(coefficients: &[f32], x: Expr<'a>) -> Expr<'a> {
    let terms = coefficients.iter().rev().map(|&coefficient| f64::from(coefficient).like(x));
    terms.reduce(|sum, term| rounded(sum * x) + term).expect("a polynomial has a term")
}

/// `x`, which nothing may fuse or regroup with what follows.
fn rounded(x: Expr<'_>) -> Expr<'_> {
    x.push(Inst::Narrow(DType::F32, x.value))
}
