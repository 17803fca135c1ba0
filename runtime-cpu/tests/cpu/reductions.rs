//! Row, column and split reductions.

use pleach_graph::{DType, ReduceOp, Scalar, Tensor, shape};

use crate::harness::{Case, check};

const SHAPES: [(i64, i64); 11] = [
    (1, 1),
    (0, 9),
    (9, 0),
    (50, 3),
    (33, 8),
    (5, 37),
    (40, 64),
    (7, 300),
    (700, 41),
    (2, 20_011),
    (9001, 2),
];

#[test]
fn softmax_and_norms_along_each_axis() {
    for (rows, columns) in SHAPES {
        for shape in [shape![rows, columns], shape!["r", "c"]] {
            for axis in [0, 1] {
                let sizes = [("r", rows), ("c", columns)];
                Case::new(&sizes, |g| {
                    vec![(g.input("x", DType::F32, shape.clone()) * 3.0).softmax(axis)]
                })
                .check();
                Case::new(&sizes, |g| {
                    let [x, skip] =
                        ["x", "skip"].map(|name| g.input(name, DType::F32, shape.clone()));
                    vec![(x + skip).layer_norm(axis, 1e-5), x + skip, (x + skip).max(axis)]
                })
                .check();
            }
        }
    }
}

#[test]
fn groups_of_channels_are_normalised_where_they_lie() {
    for (images, pixels, groups, channels) in [(1, 1100, 8, 4), (2, 500, 7, 10), (3, 70, 9, 64)] {
        let case = Case::new(&[("pixels", pixels)], |g| {
            let x = g.input("x", DType::F32, shape![images, "pixels", groups, channels]);
            let y = x.layer_norm_over(&[1, 3], 1e-5) * g.input("gain", DType::F32, [groups, 1]);
            vec![y + g.input("bias", DType::F32, [groups, channels]), x.max_axes(&[1, 3])]
        });
        let mut names = String::new();
        case.for_each_schedule(|_, _, described| names += &described());
        assert!(names.contains("interleaved") || !names.contains("jit/"));
        case.check();
    }
}

#[test]
fn short_vectors_are_normalised() {
    for length in 2..=4 {
        check(|g| {
            let x = g.input("x", DType::F32, shape![333, length]);
            vec![x / (x * x).sum(1).sqrt(), x.max(1)]
        });
    }
}

#[test]
fn operands_that_lie_across_each_other() {
    for axis in [0, 1] {
        check(|g| {
            let across = g.input("a", DType::F32, shape![70, 135]).transpose(0, 1);
            vec![(across + g.input("b", DType::F32, shape![135, 70])).softmax(axis)]
        });
    }
}

#[test]
fn each_reduction_of_each_dtype() {
    for &dtype in DType::ALL {
        for &op in ReduceOp::ALL.iter().filter(|op| op.binary().accepts(dtype)) {
            for (shape, axis) in [(shape![19, 13], 0), (shape![5, 43], 1), (shape![3, 0], 1)] {
                check(|g| vec![g.input("x", dtype, shape).reduce(op, &[axis])]);
            }
        }
    }
}

#[test]
fn several_axes_at_once() {
    for axes in [&[0, 2][..], &[0, 1, 2], &[1], &[0, 1]] {
        for shape in [shape![5, 6, 37], shape![300, 3, 70]] {
            check(|g| {
                let x = g.input("x", DType::F32, shape.clone())
                    + g.input("b", DType::F32, shape![shape[1].clone(), 1]);
                vec![(x.exp() - x.reduce(ReduceOp::Max, axes)).reduce(ReduceOp::Sum, axes)]
            });
        }
    }
}

#[test]
fn a_row_that_is_joined_from_parts() {
    check(|g| {
        let parts = [("a", 43), ("b", 3), ("c", 70)]
            .map(|(name, n)| g.input(name, DType::F32, shape![4, n]));
        vec![g.concat(&parts, 1).softmax(1)]
    });
}

#[test]
fn a_broadcast_that_is_never_stored() {
    check(|g| {
        let gap = g.input("p", DType::F32, shape![53, 1, 3])
            - g.input("c", DType::F32, shape![1, 131, 3]);
        vec![((gap * gap).sum(2) * -4.0).exp().sum(1)]
    });
}

#[test]
fn a_short_axis_of_coordinates() {
    check(|g| {
        let gap =
            g.input("p", DType::F32, shape![83, 1, 3]) - g.input("c", DType::F32, shape![1, 31, 3]);
        vec![(gap * (gap * gap).sum(2).sqrt()).sum(1)]
    });
    check(|g| {
        let x = g.input("x", DType::F32, shape![2003, 3]);
        let [a, b, c] = [0, 1, 2].map(|at| x.slice(1, at, 1));
        vec![g.concat(&[b * c, a.exp(), a - c], 1)]
    });
}

#[test]
fn a_nan_anywhere_in_a_row_wins() {
    for op in [ReduceOp::Max, ReduceOp::Min] {
        for axis in [0, 1] {
            let mut case = Case::new(&[], |g| {
                vec![g.input("x", DType::F32, shape![77, 77]).reduce(op, &[axis])]
            });
            case.inputs[0] =
                Tensor::from_fn(&[77, 77], |at| if at % 78 == 0 { f32::NAN } else { at as f32 });
            case.check();
        }
    }
}

#[test]
fn long_sums_stay_accurate() {
    for (shape, sizes) in [(shape![1 << 21, 1], [1 << 21, 1]), (shape!["n", 2], [1 << 20, 2])] {
        let mut case =
            Case::new(&[("n", 1 << 20)], |g| vec![g.input("x", DType::F32, shape).mean(0)]);
        case.inputs[0] = Tensor::from_scalars(DType::F32, &sizes, |_| Scalar::Float(0.1));
        case.for_each_schedule(|results, _, described| {
            assert!(
                (results[0].get(0).to_f64() - 0.1).abs() < 1e-5,
                "{:?} {}",
                results[0],
                described()
            );
        });
    }
}

#[test]
fn products_and_attention() {
    for dtype in [DType::F32, DType::F64, DType::I32] {
        check(|g| {
            vec![
                g.input("a", dtype, shape![2, 9, 21])
                    .matmul(g.input("b", dtype, shape![21, 35]))
                    .relu(),
            ]
        });
    }
    check(|g| {
        let [q, k, v] = ["q", "k", "v"].map(|name| g.input(name, DType::F32, shape![2, 19, 16]));
        vec![q.attention(k, v, Some(g.input("mask", DType::F32, shape![19])))]
    });
}
