//! Subnormal numbers are zeros within generated kernels, so they cost no time, and nowhere else.

#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]

use std::hint::black_box;
use std::sync::Arc;

use pleach_graph::{DType, Graph, ReduceOp, Scalar, Sizes, Tensor, Value, shape};
use pleach_harness::copy;
use pleach_kernel::{DeviceError, Launch, Runtime, UserRegion};
use pleach_runtime_cpu::{CpuCall, CpuOptions, CpuRuntime};

use crate::harness::Case;

/// Whether this thread computes with subnormal numbers.
fn keeps_subnormals() -> bool {
    (black_box(1e-40_f32) * black_box(0.5)).to_bits() != 0
}

/// A case whose first input is `first` throughout.
fn filled(first: f64, build: impl for<'g> FnOnce(&'g Graph) -> Value<'g>) -> Case {
    let mut case = Case::new(&[], |g| vec![build(g)]);
    let input = &mut case.inputs[0];
    *input = Tensor::from_scalars(input.dtype(), input.shape(), |_| Scalar::Float(first));
    case
}

fn assert_all(case: &Case, expected: f64) {
    case.for_each_schedule(|results, _, described| {
        let wrong = (0..results[0].len()).find(|&at| results[0].get(at).to_f64() != expected);
        assert_eq!(wrong, None, "{}", described());
    });
}

/// With subnormals kept, each of these results would be a normal number.
#[test]
fn every_kind_of_kernel_flushes_on_every_thread() {
    for (dtype, tiny) in [(DType::F32, 1e-40), (DType::BF16, 1e-39), (DType::F64, 1e-310)] {
        assert_all(&filled(tiny, |g| g.input("x", dtype, shape![1 << 17]) * 1e30), 0.0);
        assert_all(&filled(tiny, |g| g.input("x", dtype, shape![1 << 17]).sum(0)), 0.0);
        assert_all(
            &filled(tiny, |g| g.input("x", dtype, shape![64, 999]).scan(ReduceOp::Sum, 1)),
            0.0,
        );
        let product = filled(tiny, |g| {
            let [x, w] = ["x", "w"].map(|name| g.input(name, dtype, shape![128, 128]));
            x.matmul(w) * 1e30
        });
        assert_all(&product, 0.0);
    }
    let attention = filled(1e-40, |g| {
        let [v, q, k] = ["v", "q", "k"].map(|name| g.input(name, DType::F32, shape![4, 64, 64]));
        q.matmul(k).softmax(-1).matmul(v) * 1e30
    });
    assert_all(&attention, 0.0);
}

#[test]
fn copies_keep_their_bits_and_f16_keeps_its_range() {
    for (dtype, tiny) in [(DType::F32, -140), (DType::BF16, -130), (DType::F64, -1040)] {
        let tiny = 0.5_f64.powi(-tiny / 2).powi(2);
        assert_all(&filled(tiny, |g| g.input("x", dtype, shape![37, 41]).flip(0)), tiny);
    }
    let least = 0.5_f64.powi(24);
    assert_all(&filled(least, |g| g.input("x", DType::F16, shape![99]) * 3.0), 3.0 * least);
    assert_all(&filled(least, |g| g.input("x", DType::F32, shape![99]).cast(DType::F16)), least);
    let product = filled(least, |g| {
        let ones = g.constant(Tensor::from_scalars(DType::F16, &[2, 64], |_| Scalar::Int(1)));
        ones.matmul(g.input("x", DType::F16, shape![40, 64]).transpose(0, 1))
    });
    assert_all(&product, 64.0 * least);
}

/// No step of a math function may be subnormal where its argument and its result are not.
#[test]
fn math_is_right_next_to_the_subnormals() {
    for (dtype, least) in [(DType::F32, f32::MIN_POSITIVE.into()), (DType::F64, f64::MIN_POSITIVE)]
    {
        let near = Tensor::from_scalars(dtype, &[400], |at| {
            let size = least * 1.07_f64.powi(at as i32 / 2);
            Scalar::Float(if at % 2 == 0 { size } else { -size })
        });
        let mut case = Case::new(&[], |g| {
            let x = g.input("x", dtype, shape![400]);
            let functions =
                [x.expm1(), x.log(), x.log1p(), x.tanh(), x.erf(), x.sin(), x.atan(), x.sqrt()];
            [&functions[..], &[x.abs().log().exp(), x.pow(1.0001), x % x.flip(0), 1.0 / x]].concat()
        });
        case.inputs[0] = near;
        case.check();
    }
}

#[test]
fn callers_pools_and_closures_keep_their_state() {
    let pool = Arc::new(rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap());
    let options = CpuOptions { threads: Some(3), pool: Some(pool.clone()), ..Default::default() };
    let (runtime, x) = (CpuRuntime::new(options).unwrap(), Tensor::zeros(DType::F32, &[1 << 20]));
    let region = UserRegion { sizes: vec![], tunables: vec![], inputs: vec![], outputs: vec![] };
    let adopted = |closure: fn(&CpuCall<'_>)| Launch {
        compiled: runtime.compile_user(Arc::new(closure), &region),
        inputs: vec![],
        outputs: vec![],
    };
    let inspects = adopted(|call| call.parallel(0..999, |_| assert!(keeps_subnormals())));
    let (copies, panics) = (copy(&runtime, &x, 0, 1), adopted(|_| panic!("on purpose")));
    let buffers = [runtime.upload(&x).unwrap(), runtime.allocate(4 << 20).unwrap()];
    let run = |launches: &[&Launch]| {
        let launches = Vec::from_iter(launches.iter().copied().cloned());
        let mut sequence = runtime.sequence(&launches).unwrap();
        sequence.resize(&Sizes::default()).unwrap();
        let outcome = sequence.time(&buffers, 20).map(drop);
        assert!(keeps_subnormals());
        assert_eq!(pool.broadcast(|_| keeps_subnormals()), [true; 2]);
        outcome
    };
    assert_eq!(run(&[&copies, &inspects, &copies]), Ok(()));
    assert!(matches!(run(&[&copies, &panics]), Err(DeviceError::Launch { launch: 1, .. })));
}
