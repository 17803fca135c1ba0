//! Positions, axes and strides.

use pleach::{DType, Graph, Kernel, shape};

use crate::{Pair, fill, pair, ramp, row, sum, tensor};

fn argmax() -> String {
    let g = Graph::new();
    g.output("y", g.input("x", DType::F32, shape!["m", "n"]).argmax(1));
    g.to_string()
}

pub fn pairs() -> Vec<Pair> {
    vec![
        pair(
            "a gather clamps negative indices to 0",
            "input table: f32[m, n]  input ids: i64[k]  output y = gather(table, ids, axis=0)",
            |call, buggy| {
                let (ids, m, n) = (call.input::<i64>(1), call.size("m"), call.size("n"));
                let wrap = |id: i64| if id < 0 { id + m as i64 } else { id };
                let place = |id: i64| if buggy { id.max(0) } else { wrap(id) };
                fill(call, |i| row::<f32>(call, place(ids[i / n]) as usize)[i % n]);
            },
        )
        .live("table", ramp(&[10, 8]))
        .live("ids", tensor(&[4], |i| i as i64 - 1)),
        pair(
            "a scatter-add keeps only the last of repeated indices",
            "input x: f32[n]  input ids: i64[k]  input updates: f32[k]
             output y = scatter(x, ids, updates, op=sum)",
            |call, buggy| {
                let (x, y) = (call.input::<f32>(0), call.output::<f32>(0));
                y.copy_from_slice(x);
                for (&id, update) in call.input::<i64>(1).iter().zip(call.input::<f32>(2)) {
                    let at = if id < 0 { id + x.len() as i64 } else { id } as usize;
                    y[at] = if buggy { x[at] } else { y[at] } + update;
                }
            },
        ),
        pair(
            "a strided input is taken to have contiguous rows",
            "input x: f32[m, n]  output y = mul(x, abs(x))",
            |call, buggy| {
                let (x, strides, n) = (call.input::<f32>(0), call.strides(0), call.size("n"));
                let step = if buggy { 1 } else { strides[1] };
                fill(call, |i| {
                    let x = x[i / n * strides[0] + i % n * step];
                    x * x.abs()
                });
            },
        )
        .options(Kernel::accept_strides)
        .site(
            "input t: f32[6, 10]  x = slice(t, axis=1, start=0, length=5, step=2)
             output y = mul(x, abs(x))",
        )
        .live("t", ramp(&[6, 10])),
        pair(
            "a difference reads the previous row in place of padding",
            "input x: f32[m, n]
             %padded = pad(x, 0, axis=1, before=1, after=0)
             output y = sub(x, slice(%padded, axis=1, start=0, length=n))",
            |call, buggy| {
                let (x, n) = (call.input::<f32>(0), call.size("n"));
                let at_edge = |i| if buggy { i == 0 } else { i % n == 0 };
                fill(call, |i| if at_edge(i) { x[i] } else { x[i] - x[i - 1] });
            },
        ),
        pair("argmax takes the last of a tie", &argmax(), |call, buggy| {
            fill(call, |r| {
                let x = row::<f32>(call, r);
                let beats = |a: f32, b: f32| if buggy { a >= b } else { a > b };
                let best = (0..x.len()).fold(0, |at, i| if beats(x[i], x[at]) { i } else { at });
                x.iter().position(|x| x.is_nan()).unwrap_or(best) as i64
            });
        })
        .live("x", ramp(&[4, 32])),
        pair(
            "a reduction takes its axis to be the last",
            "input x: f32[outer, n, inner]  output y = sum(abs(x), axis=1)",
            |call, buggy| {
                let (x, n, inner) = (call.input::<f32>(0), call.size("n"), call.size("inner"));
                fill(call, |i| {
                    let at =
                        |j| if buggy { i * n + j } else { (i / inner * n + j) * inner + i % inner };
                    sum((0..n).map(|j| x[at(j)].abs()))
                });
            },
        ),
    ]
}
