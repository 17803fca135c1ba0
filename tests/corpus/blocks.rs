//! Tails, blocks, threads and leftover memory.

use std::cell::RefCell;

use crate::{Pair, fill, pair, ramp, row, sum, tensor};

pub fn pairs() -> Vec<Pair> {
    vec![
        pair(
            "a dot product of eight lanes drops its tail",
            "input x: f32[m, n]  input w: f32[n]  output y = sum(mul(x, w), axis=1)",
            |call, buggy| {
                let w = call.input::<f32>(1);
                let end = if buggy { w.len() / 8 * 8 } else { w.len() };
                fill(call, |r| {
                    let (x, mut lanes) = (row::<f32>(call, r), [0.0; 8]);
                    (0..end).for_each(|i| lanes[i % 8] += x[i] * w[i]);
                    sum(lanes.into_iter())
                });
            },
        ),
        pair(
            "each thread's chunk restarts the bias",
            "input x: f32[m, n]  input bias: f32[n]  output y = add(x, bias)",
            |call, buggy| {
                const CHUNK: usize = 1 << 16;
                let (x, bias) = (call.input::<f32>(0), call.input::<f32>(1));
                let chunks = call.output::<f32>(0).chunks_mut(CHUNK).zip(x.chunks(CHUNK));
                call.parallel(chunks.enumerate(), |(c, (y, x))| {
                    let start = if buggy { 0 } else { c * CHUNK };
                    for (i, (y, x)) in y.iter_mut().zip(x).enumerate() {
                        *y = x + bias[(start + i) % bias.len()];
                    }
                });
            },
        )
        .live("x", ramp(&[128, 768]))
        .live("bias", ramp(&[768])),
        pair(
            "a scan carries only the previous block's total",
            "input x: i32[n]  output y = scan(x, op=sum, axis=0)",
            |call, buggy| {
                let (x, y) = (call.input::<i32>(0), call.output::<i32>(0));
                let mut carry = 0i32;
                for (x, y) in x.chunks(4096).zip(y.chunks_mut(4096)) {
                    let mut total = 0i32;
                    for (x, y) in x.iter().zip(y) {
                        total = total.wrapping_add(*x);
                        *y = carry.wrapping_add(total);
                    }
                    carry = if buggy { total } else { carry.wrapping_add(total) };
                }
            },
        )
        .live("x", tensor(&[10_000], |i| (i % 7) as i32)),
        pair(
            "each block of a deep matmul overwrites the last",
            "input a: f64[m, k]  input b: f64[k, n]  output y = matmul(a, b)",
            |call, buggy| {
                let (a, b) = (call.input::<f64>(0), call.input::<f64>(1));
                let (k, n, y) = (call.size("k"), call.size("n"), call.output::<f64>(0));
                y.fill(0.0);
                for start in (0..k).step_by(512) {
                    for (i, y) in y.iter_mut().enumerate() {
                        let block = start..k.min(start + 512);
                        let part: f64 = block.map(|p| a[i / n * k + p] * b[p * n + i % n]).sum();
                        *y = if buggy { part } else { *y + part };
                    }
                }
            },
        )
        .live("a", tensor(&[4, 768], |i| (i % 7) as f64))
        .live("b", tensor(&[768, 4], |i| (i % 5) as f64)),
        pair(
            "column sums are added to an output that was not cleared",
            "input x: f32[m, n]  output y = sum(x, axis=0)",
            |call, buggy| {
                let y = call.output::<f32>(0);
                if !buggy {
                    y.fill(0.0);
                }
                for r in 0..call.size("m") {
                    y.iter_mut().zip(row::<f32>(call, r)).for_each(|(y, x)| *y += x);
                }
            },
        ),
        pair(
            "a cached table is rebuilt only when its size changes",
            "input x: f32[m, n]  input scale: f32[n]  output y = mul(x, exp(scale))",
            |call, buggy| {
                thread_local!(static TABLE: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });
                let (x, scale) = (call.input::<f32>(0), call.input::<f32>(1));
                TABLE.with_borrow_mut(|table| {
                    if !buggy || table.len() != scale.len() {
                        *table = scale.iter().map(|scale| scale.exp()).collect();
                    }
                    fill(call, |i| x[i] * table[i % table.len()]);
                });
            },
        ),
    ]
}
