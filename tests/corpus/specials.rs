//! NaN, infinities, identities and ties.

use crate::{Pair, fill, max, pair, row, rows, sum, tensor};

pub fn pairs() -> Vec<Pair> {
    vec![
        pair(
            "a clamp by min and max loses NaN",
            "input x: f32[n]  input bias: f32[n]  output y = min(max(add(x, bias), 0), 6)",
            |call, buggy| {
                let (x, bias) = (call.input::<f32>(0), call.input::<f32>(1));
                let clamp = |v: f32| if buggy { 6f32.min(v.max(0.0)) } else { v.clamp(0.0, 6.0) };
                fill(call, |i| clamp(x[i] + bias[i]));
            },
        ),
        pair(
            "a maximum starts from f32::MIN, not minus infinity",
            "input x: f32[m, n]  output y = reduce(x, op=max, axes=[1])",
            |call, buggy| {
                let start = if buggy { f32::MIN } else { f32::NEG_INFINITY };
                fill(call, |r| row(call, r).iter().copied().fold(start, max));
            },
        ),
        pair(
            "a matmul skips zeros, even beside an infinity",
            "input a: f32[m, k]  input b: f32[k, n]  output y = matmul(a, b)",
            |call, buggy| {
                let (a, b) = (call.input::<f32>(0), call.input::<f32>(1));
                let (k, n) = (call.size("k"), call.size("n"));
                fill(call, |i| {
                    let terms = (0..k).map(|p| (a[i / n * k + p], b[p * n + i % n]));
                    sum(terms.filter(|&(a, _)| !buggy || a != 0.0).map(|(a, b)| a * b))
                });
            },
        )
        .live("a", tensor(&[4, 4], |i| (i % 2) as f32))
        .live("b", tensor(&[4, 4], |i| if i == 0 { f32::INFINITY } else { 1.0 })),
        pair(
            "a select multiplies by its mask",
            "input keep: bool[n]  input x: f32[n]  output y = select(keep, x, 0)",
            |call, buggy| {
                let (keep, x) = (call.input::<bool>(0), call.input::<f32>(1));
                fill(call, |i| match keep[i] {
                    keep if buggy => f32::from(keep) * x[i],
                    true => x[i],
                    false => 0.0,
                });
            },
        ),
        pair(
            "an online softmax gives NaN if a row starts masked",
            "input x: f32[m, n]  output y = softmax(x, axis=1)",
            |call, buggy| {
                for (x, y) in rows(call) {
                    let (mut top, mut total) = (f32::NEG_INFINITY, 0.0);
                    for &x in x.iter().filter(|&&x| buggy || x != f32::NEG_INFINITY) {
                        let next = max(top, x);
                        total = total * f64::from(top - next).exp() + f64::from(x - next).exp();
                        top = next;
                    }
                    y.iter_mut().zip(x).for_each(|(y, x)| *y = (x - top).exp() / total as f32);
                }
            },
        )
        .live("x", tensor(&[4, 16], |i| if i % 16 < 3 { f32::NEG_INFINITY } else { 1.0 })),
        pair(
            "quantisation rounds ties away from zero",
            "input x: f32[n]  input scale: f32[]  output y = cast(round(div(x, scale)), to=i8)",
            |call, buggy| {
                let (x, scale) = (call.input::<f32>(0), call.scalar::<f32>(1));
                let round = if buggy { f32::round } else { f32::round_ties_even };
                fill(call, |i| round(x[i] / scale) as i8);
            },
        )
        .live("x", tensor(&[64], |i| i as f32))
        .live("scale", tensor(&[], |_| 2f32)),
    ]
}
