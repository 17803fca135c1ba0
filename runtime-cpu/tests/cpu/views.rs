//! Maps through views, concats and gathers.

use pleach_graph::{DType, ReduceOp, Scalar, Sliding, Tensor, shape};

use crate::harness::{Case, check};

const SIZES_OF_ELEMENT: [DType; 5] = [DType::F32, DType::F16, DType::BF16, DType::I8, DType::F64];

#[test]
fn broadcasts_at_sizes_around_each_block() {
    for (rows, columns) in [(1, 1), (0, 5), (5, 0), (1000, 3), (3, 1000), (70, 33), (2, 40_001)] {
        for [r, c] in [[rows.into(), columns.into()], ["r", "c"].map(pleach_graph::Dim::named)] {
            Case::new(&[("r", rows), ("c", columns)], |g| {
                let x = g.input("x", DType::F32, shape![r.clone(), c.clone()]);
                let (bias, gain) =
                    (g.input("b", DType::F32, shape![c]), g.input("g", DType::F32, shape![r, 1]));
                vec![(x + bias).gelu_tanh(), x * gain + 1.0]
            })
            .check();
        }
    }
}

#[test]
fn transposes_flips_and_strides() {
    for dtype in SIZES_OF_ELEMENT {
        for (r, c) in [(3, 50), (50, 2), (131, 77), (64, 128)] {
            check(|g| vec![g.input("x", dtype, shape![2, r, c]).transpose(1, 2)]);
            check(|g| vec![g.input("x", dtype, shape![r, c]).flip(1)]);
            check(|g| vec![g.input("x", dtype, shape![r, 2 * c]).strided_slice(1, 1, c, 2)]);
        }
        Case::new(&[("r", 70), ("c", 19)], |g| {
            vec![g.input("x", dtype, shape!["r", "c"]).transpose(0, 1)]
        })
        .check();
    }
}

#[test]
fn transposes_in_registers_with_other_work() {
    for dtype in [DType::F32, DType::I32] {
        check(|g| vec![g.input("x", dtype, shape![37, 4]).transpose(0, 1)]);
        check(|g| vec![g.input("x", dtype, shape![45, 70]).flip(0).transpose(0, 1)]);
        check(|g| vec![g.input("x", dtype, shape![45, 70]).transpose(0, 1).cast(DType::F64)]);
    }
}

#[test]
fn tuples_are_woven_from_planes_and_from_their_members() {
    for dtype in [DType::F32, DType::I32, DType::F16] {
        for length in 2..=5 {
            check(|g| vec![g.input("x", dtype, shape![3, length, 77]).transpose(1, 2)]);
            check(|g| {
                let x = g.input("x", dtype, shape![150, length]);
                let mut members = Vec::from_iter((1..length).map(|at| x.slice(1, at, 1)));
                members.push(g.input("last", dtype, shape![1, 1]).broadcast(shape![150, 1]));
                vec![g.concat(&members, 1)]
            });
        }
    }
    // An `f64` halves the lanes.
    check(|g| vec![g.input("x", DType::F64, shape![4, 77]).transpose(0, 1).cast(DType::F32)]);
}

#[test]
fn padded_windows_over_channels_that_lie_last() {
    for dtype in [DType::F32, DType::F16] {
        for channels in [19, 300] {
            check(|g| {
                let padded =
                    g.input("x", dtype, shape![6, 7, channels]).pad(0, 2, 2, 0.0).pad(1, 2, 2, 0.0);
                let taps = padded.windows(0, 5, 1, 1).windows(2, 5, 1, 1);
                vec![taps.reduce(ReduceOp::Max, &[1, 3])]
            });
        }
    }
}

#[test]
fn a_reshape_that_needs_division() {
    check(|g| {
        vec![
            g.input("x", DType::F32, shape![35, 6])
                .transpose(0, 1)
                .reshape(shape![21, 10])
                .transpose(0, 1),
        ]
    });
    Case::new(&[("n", 37)], |g| {
        let turned = g.input("x", DType::F32, shape!["n", 6]).transpose(0, 1);
        vec![turned.reshape(shape!["n", 6]) + g.input("b", DType::F32, shape![6])]
    })
    .check();
}

#[test]
fn pads_and_concats_along_each_axis() {
    for dtype in SIZES_OF_ELEMENT {
        for axis in [0, 1] {
            for columns in [shape![9, 21], shape![9, "n"], shape!["n", 100]] {
                Case::new(&[("n", 13)], |g| {
                    let [a, b] = ["a", "b"].map(|name| g.input(name, dtype, columns.clone()));
                    let fill = g.scalar(dtype, Scalar::Int(5));
                    let spread = g.input("s", dtype, shape![]).broadcast(columns.clone());
                    vec![
                        g.concat(&[a, -b, spread, a.flip(1)], axis)
                            .pad(1, 3, 2, fill)
                            .pad(0, 1, 0, fill),
                    ]
                })
                .check();
            }
        }
    }
    check(|g| vec![g.concat(&["a", "b"].map(|name| g.input(name, DType::F32, shape![20_011])), 0)]);
}

#[test]
fn pooling_windows() {
    for (window, stride) in [(2, 2), (3, 2), (3, 1), (5, 1)] {
        for (op, channels) in [(ReduceOp::Max, 20), (ReduceOp::Sum, 1)] {
            check(|g| {
                let sliding = Sliding::new().stride([stride; 2]).padding([1; 2]);
                let image = g.input("x", DType::F32, shape![2, channels, 11, 23]);
                let (fill, window) = (op.identity(DType::F32), [window; 2]);
                let pooled = image.pool_with(&window, &sliding, fill, |x, axes| x.reduce(op, axes));
                // A pool ends by moving the channels back to the front, which is a kernel of its own.
                pooled.definition().1
            });
        }
    }
}

#[test]
fn gathers_of_rows_and_of_elements() {
    for dtype in SIZES_OF_ELEMENT {
        for index in [DType::I64, DType::I32, DType::U8] {
            for axis in [0, 1] {
                check(|g| {
                    vec![
                        g.input("x", dtype, shape![21, 19])
                            .gather(axis, g.input("i", index, shape![27])),
                    ]
                });
            }
        }
    }
}

#[test]
fn an_index_out_of_range_is_reported_and_not_followed() {
    for (limit, bad) in [(5, 5), (5, -6), (5, 1 << 32), (5, i64::MIN), (0, 0)] {
        for (axis, shape) in [(0, shape!["n", 3000]), (1, shape![3, "n"])] {
            let mut case = Case::new(&[("n", limit)], |g| {
                vec![
                    g.input("x", DType::F32, shape)
                        .gather(axis, g.input("i", DType::I64, shape![11])),
                ]
            });
            case.inputs[1] = Tensor::from_fn(&[11], |at| if at == 9 { bad } else { 0 });
            case.for_each_schedule(|_, fault, described| {
                assert_eq!(i64::from(fault), limit + 1, "{}", described())
            });
        }
    }
}
