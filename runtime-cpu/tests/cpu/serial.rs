//! Scans, scatters and slice updates.

use pleach_graph::{DType, ReduceOp, Tensor, shape};

use crate::harness::{Case, check};

#[test]
fn scans_along_each_axis() {
    for dtype in [DType::F32, DType::F64, DType::I32, DType::I64, DType::U8] {
        for &op in ReduceOp::ALL {
            for (shape, axis) in [(shape![3, 45], 1), (shape![11, 37], 0), (shape!["n"], 0)] {
                Case::new(&[("n", 21)], |g| vec![g.input("x", dtype, shape).scan(op, axis)])
                    .check();
            }
        }
    }
    for op in [ReduceOp::Max, ReduceOp::Min] {
        check(|g| vec![g.input("x", DType::Bool, shape![9, 21]).scan(op, 1)]);
    }
    check(|g| vec![g.input("x", DType::F32, shape![2, 3001]).scan(ReduceOp::Sum, 1)]);
    check(|g| vec![g.input("x", DType::F32, shape![1025, 35]).scan(ReduceOp::Sum, 0)]);
}

#[test]
fn a_scan_of_equal_elements_still_varies() {
    check(|g| {
        vec![g.input("x", DType::F32, shape![1]).broadcast(shape![96]).scan(ReduceOp::Sum, 0)]
    });
}

#[test]
fn scatters_apply_their_updates_in_order() {
    for dtype in [DType::F32, DType::I64, DType::I8] {
        for combine in [None, Some(ReduceOp::Sum), Some(ReduceOp::Max)] {
            for (base, updates) in [(shape![6], shape![50]), (shape![6, 43], shape![50, 43])] {
                check(|g| {
                    let (indices, updates) =
                        (g.input("i", DType::I64, shape![50]), g.input("u", dtype, updates));
                    vec![g.input("x", dtype, base).scatter(indices, updates, combine)]
                });
            }
        }
    }
}

#[test]
fn slice_updates() {
    for (axis, update) in [(0, shape!["n", 40]), (1, shape![30, "n"])] {
        let mut case = Case::new(&[("n", 11)], |g| {
            let (start, update) =
                (g.input("at", DType::I64, shape![]), g.input("u", DType::F32, update));
            vec![g.input("x", DType::F32, shape![30, 40]).update_slice(axis, update * 2.0, start)]
        });
        case.inputs[0] = Tensor::scalar(19_i64);
        case.check();
        case.inputs[0] = Tensor::scalar(30_i64);
        case.for_each_schedule(|_, fault, described| assert_ne!(fault, 0, "{}", described()));
    }
}
