//! Widths, signs and conversions.

use crate::{Pair, fill, pair, row, tensor};

pub fn pairs() -> Vec<Pair> {
    vec![
        pair(
            "pairs of u8 by i8 products saturate in i16",
            "input x: u8[m, n]  input w: i8[n]
             output y = sum(mul(cast(x, to=i32), cast(w, to=i32)), axis=1)",
            |call, buggy| {
                let w = call.input::<i8>(1);
                let two = |(x, w): (&[u8], &[i8])| {
                    let both: i32 = x.iter().zip(w).map(|(&x, &w)| x as i32 * w as i32).sum();
                    if buggy { both.clamp(-32768, 32767) } else { both }
                };
                fill(call, |r| {
                    row(call, r).chunks(2).zip(w.chunks(2)).map(two).fold(0, i32::wrapping_add)
                });
            },
        ),
        pair(
            "a signed division is a shift",
            "input x: i32[n]  output y = div(x, 256)",
            |call, buggy| {
                let x = call.input::<i32>(0);
                fill(call, |i| if buggy { x[i] >> 8 } else { x[i] / 256 });
            },
        ),
        pair(
            "a comparison subtracts, and overflows",
            "input a: i64[n]  input b: i64[n]  output y = select(lt(a, b), a, b)",
            |call, buggy| {
                let (a, b) = (call.input::<i64>(0), call.input::<i64>(1));
                let less = |a: i64, b: i64| if buggy { a.wrapping_sub(b) < 0 } else { a < b };
                fill(call, |i| if less(a[i], b[i]) { a[i] } else { b[i] });
            },
        ),
        pair(
            "a shift count wraps at the width",
            "input x: u32[n]  input count: u32[n]  output y = xor(x, shl(x, count))",
            |call, buggy| {
                let (x, count) = (call.input::<u32>(0), call.input::<u32>(1));
                let shift = if buggy { u32::wrapping_shl } else { u32::unbounded_shl };
                fill(call, |i| x[i] ^ shift(x[i], count[i]));
            },
        ),
        pair(
            "a count is kept in 16 bits",
            "input mask: bool[m, n]  output y = sum(cast(mask, to=i32), axis=1)",
            |call, buggy| {
                fill(call, |r| {
                    let count = row::<bool>(call, r).iter().filter(|&&set| set).count();
                    if buggy { i32::from(count as u16) } else { count as i32 }
                });
            },
        )
        .live("mask", tensor(&[2, 512 * 512], |i| i % 3 != 0)),
        pair(
            "a pixel wraps where it should saturate",
            "input x: f32[n]  output y = cast(mul(x, 255), to=u8)",
            |call, buggy| {
                let x = call.input::<f32>(0);
                let pixel = |v: f32| if buggy { v as i32 as u8 } else { v as u8 };
                fill(call, |i| pixel(x[i] * 255.0));
            },
        ),
    ]
}
