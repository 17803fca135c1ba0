//! Sorts, transforms, scatters and random numbers at the sizes where their schedules change, which
//! random graphs seldom reach. Every schedule runs on every runtime.

use std::sync::{Arc, LazyLock};

use pleach_graph::reference::evaluate;
use pleach_graph::{DType, Dim, Distribution, Op, Random, ReduceOp, Scalar, Tensor, shape};
use pleach_harness::{Subject, awkward};
use pleach_kernel::Runtime;

use crate::devices;

type Case = pleach_harness::Case<Everywhere>;

struct Everywhere;

impl Subject for Everywhere {
    fn runtimes() -> Vec<Arc<dyn Runtime>> {
        static RUNTIMES: LazyLock<Vec<Arc<dyn Runtime>>> = LazyLock::new(|| {
            let cpu = std::iter::once(Arc::new(devices::guarded_cpu(true)) as _);
            #[cfg(feature = "wgpu")]
            let cpu = cpu.chain(devices::gpu(true).map(|gpu| Arc::new(gpu) as _));
            cpu.collect()
        });
        RUNTIMES.clone()
    }
}

/// Holds every schedule to the reference's very bits.
#[track_caller]
fn check_bits(case: &Case) {
    let expected = evaluate(&case.dag, &case.inputs, &case.sizes).unwrap();
    case.for_each_schedule(|results, _, described| assert!(results == expected, "{}", described()));
}

#[test]
fn sorts_are_stable_at_any_length() {
    let sizes = [
        (1, 1, 1),
        (300, 5, 5),
        (7, 600, 3),
        (3, 2049, 2049),
        (1, 40_001, 40_001),
        (1, 40_001, 70),
        (2, 20_000, 9000),
    ];
    for (lines, length, wanted) in sizes {
        for (dtype, is_named) in [(DType::F32, false), (DType::I64, false), (DType::F16, true)] {
            let [n, k] = [("n", length), ("k", wanted)]
                .map(|(name, size)| if is_named { Dim::named(name) } else { size.into() });
            let mut case = Case::new(&[("n", length), ("k", wanted)], |g| {
                let _ = g.input("sized", DType::U8, [&k]);
                vec![g.input("x", dtype, shape![lines, n]).least_positions(1, k)]
            });
            case.also.truncate(usize::from(length < 1000));
            check_bits(&case);
        }
    }
}

#[test]
fn every_dtype_is_sorted_with_its_extremes() {
    for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::F64) {
        let (mut case, values) =
            (Case::new(&[], |g| vec![g.input("x", dtype, [2, 90]).argsort(1)]), awkward(dtype));
        case.inputs[0] = Tensor::from_scalars(dtype, &[2, 90], |at| values[at * 7 % values.len()]);
        case.also.clear();
        check_bits(&case);
    }
}

#[test]
fn transforms_of_any_length() {
    let lengths = [1, 2, 7, 13, 64, 400, 1155, 1031].map(|length| (Dim::from(length), length));
    let named = [1, 3, 100, 300].map(|length| (Dim::named("n"), length));
    for (dim, length) in lengths.into_iter().chain(named) {
        Case::new(&[("n", length)], |g| vec![g.input("x", DType::F32, shape![3, dim, 2]).fft(1)])
            .check();
    }
}

#[test]
fn scatters_of_many_updates() {
    use ReduceOp::*;
    let kinds = [
        (DType::F32, Some(Sum)),
        (DType::I64, Some(Sum)),
        (DType::I8, Some(Sum)),
        (DType::F16, Some(Max)),
        (DType::I32, Some(Product)),
        (DType::U8, None),
    ];
    for (dtype, combine) in kinds {
        for (targets, updates, width) in [(5, 20_000, 1), (900, 3001, 3), (4000, 100, 40)] {
            let mut case = Case::new(&[("n", updates as i64)], |g| {
                let (indices, rows) =
                    (g.input("i", DType::I32, ["n"]), g.input("u", dtype, shape!["n", width]));
                vec![g.input("x", dtype, [targets, width]).scatter(indices, rows, combine)]
            });
            case.inputs[0] =
                Tensor::from_fn(&[updates], |at| (at * at % 7919 % targets) as i32 - 2);
            case.check();
        }
    }
}

/// Each target has terms of its own size, so that no scale suits them all. Some have special values.
#[test]
fn a_scatter_adds_terms_of_any_size() {
    let mut case = Case::new(&[], |g| {
        let (indices, terms) = (g.input("i", DType::I32, [6400]), g.input("u", DType::F32, [6400]));
        vec![g.input("x", DType::F32, [64]).scatter(indices, terms, Some(ReduceOp::Sum))]
    });
    let term = |at: usize| match at {
        1 | 2 | 65 => f32::INFINITY,
        66 | 3 => f32::NEG_INFINITY,
        4 => f32::NAN,
        _ => (at as f32).sin() * 2_f32.powi(at as i32 % 64 * 7 / 2 - 100),
    };
    case.inputs = vec![
        Tensor::from_fn(&[6400], |at| at as i32 % 64),
        Tensor::from_fn(&[6400], term),
        Tensor::zeros(DType::F32, &[64]),
    ];
    case.check();
    let mut by_schedule = Vec::new();
    for _ in 0..2 {
        case.for_each_schedule(|results, _, _| by_schedule.push(results.to_vec()));
    }
    let (first, second) = by_schedule.split_at(by_schedule.len() / 2);
    assert!(first == second, "a schedule gave other bits the second time");
}

#[test]
fn random_numbers_have_the_same_bits_everywhere() {
    let mut case = Case::new(&[], |g| {
        let random = Random::new(
            g.input("key", DType::I64, shape![]),
            g.input("counter", DType::U32, shape![]),
        );
        let words = [0, 1, 2].map(|word| g.scalar(DType::U32, word));
        let positions = g.iota(100_000).cast(DType::U32);
        vec![
            random.normal(DType::F32, [100_000]),
            random.uniform(DType::F32, [100_000]),
            random.uniform(DType::F16, [100_000]),
            g.apply(Op::Random(Distribution::Gumbel), &[&words[..], &[positions]].concat()),
        ]
    });
    case.inputs[0] = Tensor::from_scalars(DType::I64, &[], |_| Scalar::Int(-5 << 40));
    check_bits(&case);
}
