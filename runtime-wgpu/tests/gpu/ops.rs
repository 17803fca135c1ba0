//! Elementwise ops at the values where shader built-ins go wrong. A pipeline is slow to build, so each
//! kernel has many outputs.

use pleach_graph::{BinaryOp, DType, Graph, Op, Scalar, Tensor, UnaryOp, Value, shape};
use pleach_harness::awkward;

use crate::harness::FullCase;

/// Checks what `build` makes of all pairs of awkward values.
#[track_caller]
fn check_pairs(
    dtype: DType,
    build: impl for<'g> FnOnce(&'g Graph, [Value<'g>; 2]) -> Vec<Value<'g>>,
) {
    let mut values = awkward(dtype);
    // An odd count keeps a kernel to one lane, and so quick to build.
    values.extend(values.len().is_multiple_of(2).then_some(Scalar::Int(3)));
    let count = values.len().pow(2);
    let mut case = FullCase::new(&[], |g| {
        build(g, ["a", "b"].map(|name| g.input(name, dtype, shape![count])))
    });
    case.inputs = [1, values.len()]
        .map(|period| {
            Tensor::from_scalars(dtype, &[count], |at| values[at / period % values.len()])
        })
        .into();
    case.also.clear();
    case.check();
}

fn dtypes() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|&dtype| dtype != DType::F64 || crate::harness::has_f64())
}

#[test]
fn every_op_on_every_dtype() {
    for dtype in dtypes() {
        check_pairs(dtype, |g, pair| {
            let unary = UnaryOp::ALL.iter().filter(|op| op.accepts(dtype));
            unary.map(|&op| g.apply(Op::Unary(op), &pair[..1])).collect()
        });
        check_pairs(dtype, |g, pair| {
            let binary = BinaryOp::ALL.iter().filter(|op| op.accepts(dtype));
            binary.map(|&op| g.apply(Op::Binary(op), &pair)).collect()
        });
    }
}

#[test]
fn every_cast() {
    for from in dtypes() {
        check_pairs(from, |_, [x, _]| {
            let direct = dtypes().map(|to| x.cast(to));
            direct
                .chain([DType::F16, DType::BF16, DType::I8].map(|to| x.cast(to).cast(DType::F32)))
                .collect()
        });
    }
}

#[test]
fn a_widened_byte_is_as_large_as_it_has_become() {
    let values = [138, 207, 255, 129, 1000, 3, u32::MAX - 5];
    for wide in [DType::U32, DType::I64] {
        let mut case = FullCase::new(&[], |g| {
            let x = g.input("x", DType::U32, shape![values.len()]);
            let signed = x.cast(DType::I8).cast(wide);
            let widened = signed.cast(DType::U32);
            let ops = BinaryOp::ALL.iter().filter(|&&op| op.accepts(DType::U32));
            let pairs = [[widened, x], [x, widened]];
            let results = ops.flat_map(|&op| pairs.map(|pair| g.apply(Op::Binary(op), &pair)));
            let floats = dtypes().filter(|dtype| matches!(dtype, DType::F32 | DType::F64));
            let casts = floats.flat_map(|to| [widened, signed].map(|from| from.cast(to)));
            results.chain(casts).collect()
        });
        case.inputs[0] = Tensor::new(&[values.len()], values.into()).unwrap();
        case.also.clear();
        case.check();
    }
}

#[test]
fn constants_are_not_folded_as_if_they_were_real_numbers() {
    let floats = [0.0, f64::INFINITY, f64::NAN, 3e38].map(Scalar::Float);
    let integers = [0, -1, 40, i32::MIN.into()].map(Scalar::Int);
    for (dtype, constants) in [(DType::F32, floats), (DType::I32, integers)] {
        for constant in constants {
            check_pairs(dtype, |g, [x, _]| {
                let constant = g.scalar(dtype, constant);
                let ops =
                    BinaryOp::ALL.iter().filter(|&&op| op.accepts(dtype) && op != BinaryOp::Pow);
                let pairs = [[x, constant], [constant, x], [constant, constant]];
                let results = ops.flat_map(|&op| pairs.map(|pair| g.apply(Op::Binary(op), &pair)));
                results.map(|result| result.broadcast(x.shape())).collect()
            });
        }
    }
}

/// Once four lanes are written out, a compiler can tell that the first of each of these may be 0.
const FORESEEN_ZEROS: [for<'g> fn(Value<'g>, Value<'g>) -> Value<'g>; 9] = [
    |at, _| at.cast(DType::F32),
    |at, _| at.cast(DType::F16).cast(DType::F32),
    |at, _| at.cast(DType::BF16).cast(DType::F32),
    |at, _| at.cast(DType::F32).relu(),
    |at, _| (at.broadcast([2, 4]).cast(DType::F32)).sum(0).reshape([4]),
    |at, _| at.less(1).select(at.cast(DType::F32), 1.0),
    |at, y| at.less(1).select(0.0, y),
    |_, y| y.greater(0.0).cast(DType::F16).cast(DType::F32),
    |_, y| y.slice(0, 1, 3).pad(0, 1, 0, 0.0),
];

#[test]
fn a_zero_that_a_compiler_foresees_still_meets_a_nan() {
    let uses: [for<'g> fn(Value<'g>, Value<'g>) -> Value<'g>; 5] = [
        |zero, x| zero * x,
        |zero, x| zero / x,
        |zero, x| -zero * x,
        |zero, x| (zero * x).sum(0),
        |zero, x| zero.reshape([1, 4]).matmul(x.reshape([4, 1])),
    ];
    for foreseen in FORESEEN_ZEROS {
        for used in uses {
            let mut case = FullCase::new(&[], |g| {
                let [x, y] = ["x", "y"].map(|name| g.input(name, DType::F32, [4]));
                vec![used(foreseen(g.iota(4), y), x)]
            });
            case.inputs[0] = Tensor::new(&[4], vec![f32::NAN, 1.0, 2.0, 3.0]).unwrap();
            case.inputs[1] = Tensor::new(&[4], vec![-1.0_f32, 1.0, 2.0, 3.0]).unwrap();
            case.check();
        }
    }
}

#[test]
fn the_largest_divisors_give_their_quotients() {
    let mut case = FullCase::new(&[], |g| {
        vec![g.input("a", DType::F32, shape![3]) / g.input("b", DType::F32, shape![3])]
    });
    case.inputs = [[3e38_f32, -2e38, 1e30], [3e38, 1e38, 2e38]]
        .map(|x| Tensor::new(&[3], x.into()).unwrap())
        .into();
    case.check();
}
