//! Work that is past one of a device's limits. A device with tiny limits keeps the tensors small.

use std::sync::{Arc, LazyLock};

use pleach_fusion::lower;
use pleach_graph::{DType, Dim, shape};
use pleach_harness::{Case, Subject};
use pleach_kernel::{DeviceError, Launch, Operand, Port, Runtime, UserRegion};
use pleach_runtime_wgpu::{GpuOptions, WgpuRuntime, Wgsl};

use crate::harness::{LimitedCase, OWN_DEVICES};

static CRAMPED: LazyLock<Option<Arc<WgpuRuntime>>> = LazyLock::new(|| {
    let (device, queue) = OWN_DEVICES.as_ref()?.cramped.clone();
    Some(Arc::new(WgpuRuntime::from_device(device, queue, &GpuOptions::default()).unwrap()))
});

struct Cramped;

impl Subject for Cramped {
    fn runtimes() -> Vec<Arc<dyn Runtime>> {
        CRAMPED.iter().map(|runtime| runtime.clone() as _).collect()
    }
}

fn refusals<S: Subject>(case: &Case<S>) -> impl Iterator<Item = String> {
    let kernel = lower(&case.dag).unwrap().kernel;
    S::runtimes().into_iter().map(move |runtime| match runtime.schedules(&kernel, &case.sizes) {
        Err(DeviceError::Unsupported(cause)) => cause,
        other => panic!("not refused: {other:?}"),
    })
}

#[test]
fn tensors_larger_than_a_binding_and_grids_longer_than_a_dimension() {
    for rows in [Dim::from(100), Dim::named("n")] {
        let case = Case::<Cramped>::new(&[("n", 100)], |g| {
            let x = g.input("x", DType::F32, shape![rows, 100]);
            vec![x + x.flip(0), x.cast(DType::F16)]
        });
        case.check();
    }
    Case::<Cramped>::new(&[], |g| vec![g.input("x", DType::F32, shape![30, 301]).softmax(1)])
        .check();
}

#[test]
fn tensors_too_large_for_all_the_bindings_are_refused_with_their_sizes() {
    for (length, bytes) in [(20_000, "160000 bytes"), (2 << 20, "8388608 bytes")] {
        let case = Case::<Cramped>::new(&[], |g| vec![-g.input("x", DType::F32, shape![length])]);
        refusals(&case).for_each(|cause| assert!(cause.contains(bytes), "{cause}"));
    }
}

#[test]
fn more_operands_than_bindings() {
    for length in [Dim::from(8), Dim::named("n")] {
        let mut case = LimitedCase::new(&[("n", 5)], |g| {
            let dtypes =
                [DType::F32, DType::F16, DType::I8, DType::I64].into_iter().cycle().take(10);
            let inputs: Vec<_> = dtypes
                .enumerate()
                .map(|(n, dtype)| g.input(&format!("x{n}"), dtype, shape![length.clone()]))
                .collect();
            let sum = inputs.iter().map(|x| x.cast(DType::F32)).reduce(|a, b| a + b).unwrap();
            inputs.iter().map(|&x| x + sum.less(0.0).cast(x.dtype())).collect()
        });
        case.also.clear();
        case.check();
    }
}

#[test]
fn f64_is_refused_where_the_device_lacks_it() {
    let case = LimitedCase::new(&[], |g| vec![g.input("x", DType::F64, shape![3]).sqrt()]);
    refusals(&case).for_each(|cause| assert!(cause.contains("f64"), "{cause}"));
}

#[test]
fn a_users_kernel_is_refused_a_tensor_that_its_binding_would_cut_off() {
    let shader = Wgsl::new(
        "@group(0) @binding(0) var<storage, read_write> y: array<f32>;
         @compute @workgroup_size(1) fn main() { y[arrayLength(&y) - 1u] = 1f; }",
    );
    let y = Port {
        name: "y".into(),
        buffer: Operand { dtype: DType::F32, elements: Dim::named("n"), constant: false },
        shape: shape!["n"],
        offset: Dim::ZERO,
        strides: vec![Dim::ONE],
        preparation: None,
    };
    let region = UserRegion { sizes: vec![], tunables: vec![], inputs: vec![], outputs: vec![y] };
    let Some(runtime) = &*CRAMPED else { return };
    let compiled = runtime.compile_user(&shader.pass("main", ["1"]), &region).unwrap();
    let launch = Launch { compiled, inputs: vec![], outputs: vec![0] };
    let mut sequence = runtime.sequence(&[launch]).unwrap();
    let mut resize = |length| sequence.resize(&[("n", length)].into_iter().collect());
    assert_eq!(resize(4096), Ok(()));
    assert!(resize(4097).unwrap_err().to_string().contains("16388 bytes"));
    let after_refusal = sequence.run(&[runtime.allocate(1 << 15).unwrap()]);
    assert!(matches!(after_refusal, Err(DeviceError::Validation(_))), "{after_refusal:?}");
}
