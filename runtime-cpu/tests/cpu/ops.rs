//! Each elementwise op on each dtype, at the values where implementations differ.

use pleach_graph::{BinaryOp, DType, Op, Scalar, Tensor, UnaryOp, shape};
use pleach_harness::awkward;

use crate::harness::{Case, check};

/// Checks `op` of all pairs of awkward values.
fn check_op(op: &Op, operands: usize, dtype: DType) {
    let values = awkward(dtype);
    let count = values.len().pow(operands as u32);
    let mut case = Case::new(&[], |g| {
        let inputs = ["a", "b"][..operands].iter().map(|name| g.input(name, dtype, shape![count]));
        vec![g.apply(op.clone(), &inputs.collect::<Vec<_>>())]
    });
    for (input, period) in case.inputs.iter_mut().zip([1, values.len()]) {
        *input = Tensor::from_scalars(dtype, &[count], |at| values[at / period % values.len()]);
    }
    case.check();
}

#[test]
fn unary_ops() {
    for &dtype in DType::ALL {
        for &op in UnaryOp::ALL.iter().filter(|op| op.accepts(dtype)) {
            check_op(&Op::Unary(op), 1, dtype);
        }
    }
}

#[test]
fn binary_ops() {
    for &dtype in DType::ALL {
        for &op in BinaryOp::ALL.iter().filter(|op| op.accepts(dtype)) {
            check_op(&Op::Binary(op), 2, dtype);
        }
    }
}

#[test]
fn casts() {
    for &from in DType::ALL {
        DType::ALL.iter().for_each(|&to| check_op(&Op::Cast(to), 1, from));
    }
}

#[test]
fn casts_and_divisions_around_each_power_of_two() {
    // An `f32`'s ties lie 24 bits below the top, and an `f64`'s 53.
    let near = |power: u32| {
        let top = 1_i64 << power;
        let tie = [top >> 24, top >> 53].map(|half| [0, half, 3 * half]).concat();
        tie.into_iter()
            .flat_map(move |tie| [-1, 0, 1].map(|step| top.wrapping_add(tie).wrapping_add(step)))
    };
    let numbers: Vec<i64> = (0..64).flat_map(near).flat_map(|n| [n, n.wrapping_neg()]).collect();
    let dtypes = [DType::I32, DType::U32, DType::I64, DType::F32, DType::F64];
    for from in dtypes {
        let mut case = Case::new(&[], |g| {
            let [a, b] = ["a", "b"].map(|name| g.input(name, from, shape![numbers.len()]));
            let ops = [BinaryOp::Mul, BinaryOp::Div, BinaryOp::Rem];
            let exact = ops.into_iter().filter(|_| !from.is_float());
            let results = exact.map(|op| g.apply(Op::Binary(op), &[a, b]));
            let casts = dtypes.into_iter().filter(|&to| to != from).map(|to| a.cast(to));
            results.chain(casts).collect()
        });
        for (input, step) in case.inputs.iter_mut().zip([1, 37]) {
            let number = |at| Scalar::Int(numbers[at * step % numbers.len()]);
            *input = Tensor::from_scalars(from, &[numbers.len()], number);
        }
        case.check();
        // The tolerance for floats would hide a cast that rounds twice.
        case.for_each_schedule(|results, _, described| {
            for cast in results.iter().filter(|result| result.dtype() != from) {
                for at in 0..numbers.len() {
                    let wanted = case.inputs[0].get(at).cast(cast.dtype());
                    assert_eq!(cast.get(at), wanted, "{}", described());
                }
            }
        });
    }
}

#[test]
fn ops_with_a_constant() {
    for dtype in [DType::F32, DType::I32, DType::U32, DType::I64] {
        let values = awkward(dtype);
        for &op in BinaryOp::ALL.iter().filter(|&&op| op.accepts(dtype) && op != BinaryOp::Pow) {
            let mut case = Case::new(&[], |g| {
                let x = g.input("x", dtype, shape![values.len()]);
                let constants = values.iter().map(|&value| g.scalar(dtype, value));
                constants
                    .flat_map(|c| [[x, c], [c, x]])
                    .map(|pair| g.apply(Op::Binary(op), &pair))
                    .collect()
            });
            case.inputs[0] = Tensor::from_scalars(dtype, &[values.len()], |at| values[at]);
            case.check();
        }
    }
}

#[test]
fn a_quotient_by_what_stays_the_same_along_a_row() {
    let mut values = awkward(DType::F32);
    values.extend([3e38, -1.5e38, 2e-38].map(Scalar::Float));
    let mut case = Case::new(&[], |g| {
        vec![
            g.input("x", DType::F32, shape![values.len()])
                / g.input("by", DType::F32, shape![values.len(), 1]),
        ]
    });
    for input in &mut case.inputs {
        *input = Tensor::from_scalars(DType::F32, input.shape(), |at| values[at]);
    }
    case.check();
}

#[test]
fn selects_and_tails_of_every_dtype() {
    for &dtype in DType::ALL {
        for length in [0, 1, 7, 8, 17, 45, 300] {
            for dim in [shape![length], shape!["n"]] {
                Case::new(&[("n", length)], |g| {
                    let [a, b] = ["a", "b"].map(|name| g.input(name, dtype, dim.clone()));
                    vec![g.input("c", DType::Bool, dim.clone()).select(a, b)]
                })
                .check();
            }
        }
    }
}

#[test]
fn more_live_values_than_registers() {
    check(|g| {
        let inputs: Vec<_> =
            (0..40).map(|n| g.input(&format!("x{n}"), DType::F32, shape![3, 70]) * 0.5).collect();
        let forward = inputs.iter().copied().reduce(|sum, x| sum.maximum(x) + x).unwrap();
        vec![inputs.iter().rev().fold(forward, |sum, &x| x.less(sum).select(sum * x + x, x - sum))]
    });
}
