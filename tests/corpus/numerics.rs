//! Formulas that hold on paper, or for ordinary values.

use pleach::f16;

use crate::{Pair, fill, max, pair, row, rows, sum, tensor};

pub fn pairs() -> Vec<Pair> {
    vec![
        pair(
            "softmax does not subtract the maximum",
            "input x: f32[m, n]  output y = softmax(x, axis=1)",
            |call, buggy| {
                for (x, y) in rows(call) {
                    let top = if buggy { 0.0 } else { x.iter().copied().fold(x[0], max) };
                    y.iter_mut().zip(x).for_each(|(y, x)| *y = (x - top).exp());
                    let total = sum(y.iter().copied());
                    y.iter_mut().for_each(|y| *y /= total);
                }
            },
        )
        .live("x", tensor(&[4, 16], |i| 80.0 + i as f32)),
        pair(
            "variance as the mean square less the squared mean",
            "input x: f32[m, n]  output y = layer_norm(x, axis=1, epsilon=1e-5)",
            |call, buggy| {
                for (x, y) in rows(call) {
                    let n = x.len() as f32;
                    let mean = sum(x.iter().copied()) / n;
                    let variance = if buggy {
                        sum(x.iter().map(|x| x * x)) / n - mean * mean
                    } else {
                        sum(x.iter().map(|x| (x - mean).powi(2))) / n
                    };
                    let deviation = (variance + 1e-5).sqrt();
                    y.iter_mut().zip(x).for_each(|(y, x)| *y = (x - mean) / deviation);
                }
            },
        )
        .live("x", tensor(&[4, 64], |i| 5000.0 + (i % 5) as f32)),
        pair(
            "a captured epsilon is hard-coded",
            "input x: f32[m, n]  input epsilon: f32[]
             output y = div(x, sqrt(add(mean(mul(x, x), axis=1), epsilon)))",
            |call, buggy| {
                let epsilon = if buggy { 1e-5 } else { call.scalar::<f32>(1) };
                for (x, y) in rows(call) {
                    let root = (sum(x.iter().map(|x| x * x)) / x.len() as f32 + epsilon).sqrt();
                    y.iter_mut().zip(x).for_each(|(y, x)| *y = x / root);
                }
            },
        ),
        pair(
            "softplus takes ln(1 + t) for log1p",
            "input x: f32[n]  output y = log1p(exp(x))",
            |call, buggy| {
                let x = call.input::<f32>(0);
                fill(call, |i| if buggy { (1.0 + x[i].exp()).ln() } else { x[i].exp().ln_1p() });
            },
        )
        .live("x", tensor(&[64], |i| -12.0 - i as f32 / 8.0)),
        pair(
            "sigmoid as e / (1 + e), which overflows",
            "input x: f32[n]  input up: f32[n]  output y = mul(sigmoid(x), up)",
            |call, buggy| {
                let (x, up) = (call.input::<f32>(0), call.input::<f32>(1));
                let sigmoid = |x: f32| {
                    if buggy { x.exp() / (1.0 + x.exp()) } else { 1.0 / (1.0 + (-x).exp()) }
                };
                fill(call, |i| sigmoid(x[i]) * up[i]);
            },
        ),
        pair(
            "an f16 sum is kept in f16",
            "input x: f16[m, n]  output y = sum(x, axis=1)",
            |call, buggy| {
                let keep = |total: f32| if buggy { f16::from_f32(total).to_f32() } else { total };
                fill(call, |r| {
                    let x = row::<f16>(call, r).iter();
                    f16::from_f32(x.fold(0.0, |total, x| keep(total + x.to_f32())))
                });
            },
        )
        .live("x", tensor(&[2, 4096], |_| f16::from_f32(1.0))),
    ]
}
