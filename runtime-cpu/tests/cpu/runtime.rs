//! What the runtime promises beside right results.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;

use pleach_fusion::lower;
use pleach_graph::{DType, Sizes, Tensor, Value, shape};
use pleach_harness::copy;
use pleach_kernel::{DeviceError, Runtime, Schedule};
use pleach_runtime_cpu::{CpuOptions, CpuRuntime};

use crate::harness::{Case, runtime};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    /// Larger allocations fail.
    static MOST_BYTES: Cell<usize> = const { Cell::new(usize::MAX) };
}

struct Counting;

// SAFETY: it is the system's allocator, with a count and a limit beside it.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        if layout.size() > MOST_BYTES.get() {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn with_threads(threads: usize) -> CpuRuntime {
    CpuRuntime::new(CpuOptions { threads: Some(threads), ..CpuOptions::default() }).unwrap()
}

#[test]
fn a_run_allocates_nothing() {
    let (runtime, x) = (with_threads(1), Tensor::from_fn(&[100_000], |at| at as f32));
    let buffers = [runtime.upload(&x).unwrap(), runtime.allocate(400_000).unwrap()];
    let mut sequence = runtime.sequence(&[copy(&runtime, &x, 0, 1)]).unwrap();
    sequence.resize(&Sizes::default()).unwrap();
    let before = ALLOCATIONS.get();
    sequence.run(&buffers).unwrap();
    assert_eq!(ALLOCATIONS.get(), before);
    assert_eq!(runtime.download(&buffers[1], DType::F32, &[100_000]).unwrap(), x);
}

/// The packed weights get pages of their own, and the table of their depths does not.
#[test]
fn packing_without_memory_is_an_error() {
    let (runtime, weights) = (with_threads(1), Tensor::zeros(DType::F16, &[40_000, 32]));
    let case = Case::new(&[], |g| {
        vec![g.input("x", DType::F16, shape![1, 40_000]).matmul(g.constant(&weights))]
    });
    let kernel = lower(&case.dag).unwrap().kernel;
    let schedules = runtime.schedules(&kernel, &case.sizes).unwrap();
    let compiled = runtime.compile(&kernel, &schedules[0]).unwrap();
    MOST_BYTES.set(100_000);
    let refusal = compiled.pack(1, &weights).err();
    MOST_BYTES.set(usize::MAX);
    assert_eq!(refusal, Some(DeviceError::OutOfMemory { bytes: 320_000 }));
}

#[test]
fn buffers_that_do_not_fit_the_launch_are_refused() {
    let (runtime, x) = (runtime(true), Tensor::from_fn(&[10], |at| at as f32));
    let host = runtime.upload(&x).unwrap();
    let mut sequence = runtime.sequence(&[copy(&runtime, &x, 0, 1)]).unwrap();
    sequence.resize(&Sizes::default()).unwrap();
    for (buffers, why) in [
        (vec![host.clone()], "buffer 1 was not given"),
        (vec![host.clone(), host.clone()], "buffer 1 cannot be written"),
        (vec![host, runtime.allocate(36).unwrap()], "buffer 1 has 36 bytes, and needs 40"),
    ] {
        assert_eq!(sequence.run(&buffers), Err(DeviceError::Validation(why.into())));
    }
    assert!(runtime.sequence(&[copy(&runtime, &x, 0, 0)]).is_err());
    assert!(runtime.sequence(&[copy(&with_threads(1), &x, 0, 1)]).is_err());
}

#[test]
fn a_schedule_for_another_kernel_is_refused() {
    let kernel = |build: fn(Value<'_>) -> Value<'_>| {
        let case = Case::new(&[], |g| vec![build(g.input("x", DType::F32, shape![90, 90]))]);
        lower(&case.dag).unwrap().kernel
    };
    let runtime = runtime(true);
    let best = |kernel| runtime.schedules(&kernel, &Sizes::default()).unwrap().remove(0);
    let (sum, product) = (best(kernel(|x| x.sum(1))), best(kernel(|x| x.matmul(x))));
    for schedule in [Schedule::named("jit/map/a0/x4"), sum, product] {
        let refusal = runtime.compile(&kernel(|x| -x), &schedule);
        assert!(matches!(refusal, Err(DeviceError::Compile(_))), "{}", schedule.name);
    }
}

#[test]
fn a_split_sum_has_the_same_bits_on_any_threads_even_from_within_the_users_pool() {
    let case = Case::new(&[], |g| vec![g.input("x", DType::F32, shape![200_003]).sum(0)]);
    let lowered = lower(&case.dag).unwrap();
    let pool = Arc::new(rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap());
    let shared =
        CpuRuntime::new(CpuOptions { pool: Some(pool.clone()), ..CpuOptions::default() }).unwrap();
    let schedule = shared.schedules(&lowered.kernel, &case.sizes).unwrap().remove(0);
    assert!(schedule.name.contains("split"), "{schedule:?}");
    let alone = case.run(&with_threads(1), &lowered, &schedule);
    for results in pool.broadcast(|_| case.run(&shared, &lowered, &schedule)) {
        assert_eq!(results, alone);
    }
}

#[test]
fn no_threads_is_an_error() {
    let refusal = CpuRuntime::new(CpuOptions { threads: Some(0), ..CpuOptions::default() });
    assert!(matches!(refusal, Err(DeviceError::Unsupported(why)) if why.contains("not 0")));
}

/// The fork comes while helpers still poll, and again after they have gone back to their pool.
#[cfg(target_os = "linux")]
#[test]
#[allow(unsafe_code)]
fn a_forked_process_works_on_threads_of_its_own() {
    unsafe extern "C" {
        fn fork() -> i32;
        safe fn alarm(seconds: u32) -> u32;
        safe fn _exit(status: i32) -> !;
        safe fn waitpid(process: i32, status: &mut i32, options: i32) -> i32;
    }
    for pause in [0, 50].map(std::time::Duration::from_millis) {
        let (runtime, x) = (with_threads(3), Tensor::from_fn(&[1 << 20], |at| at as f32));
        let buffers = [runtime.upload(&x).unwrap(), runtime.allocate(4 << 20).unwrap()];
        let mut sequence = runtime.sequence(&[copy(&runtime, &x, 0, 1)]).unwrap();
        sequence.resize(&Sizes::default()).unwrap();
        sequence.time(&buffers, 20).unwrap();
        std::thread::sleep(pause);
        // SAFETY: the child uses only this runtime and the allocator, and leaves by `_exit`.
        let child = unsafe { fork() };
        if child == 0 {
            alarm(20);
            let ran = runtime.fill(&buffers[1], 0).and_then(|()| sequence.time(&buffers, 3));
            let is_right = runtime.download(&buffers[1], DType::F32, &[1 << 20]) == Ok(x);
            let threads = std::fs::read_dir("/proc/self/task").map_or(0, Iterator::count);
            drop((sequence, runtime));
            _exit((ran.is_err() || !is_right || threads != 3).into());
        }
        let mut status = -1;
        waitpid(child, &mut status, 0);
        assert_eq!(status, 0, "after {pause:?}");
    }
}

/// Windows has a function preserve registers that generated code, which follows System V, does not.
#[cfg(all(windows, target_arch = "x86_64"))]
#[test]
#[allow(unsafe_code)]
fn a_run_preserves_its_callers_vector_registers() {
    extern "win64" fn call(work: &mut &mut dyn FnMut()) {
        work();
    }
    // Each is wanted again after all the others, so there are not registers enough.
    let case = Case::new(&[], |g| {
        let x = g.input("x", DType::F32, shape![1000]);
        let terms = Vec::from_iter((1..40).map(|n| (x + n as f32).abs()));
        let sum = terms.iter().fold(x, |sum, &term| sum + term);
        vec![terms.iter().fold(sum, |most, &term| most.maximum(term - sum))]
    });
    let (runtime, lowered) = (with_threads(1), lower(&case.dag).unwrap());
    let schedule = runtime.schedules(&lowered.kernel, &case.sizes).unwrap().remove(0);
    assert!(schedule.name.starts_with("jit/"), "{schedule:?}");
    let mut work: &mut dyn FnMut() = &mut || drop(case.run(&runtime, &lowered, &schedule));
    let before: [f64; 10] = std::array::from_fn(|n| n as f64 + 0.5);
    let mut after = before;
    // SAFETY: it calls a function with its argument and its 32 bytes of stack, and declares all that
    // the function may change.
    unsafe {
        std::arch::asm!(
            "sub rsp, 32", "call {}", "add rsp, 32", sym call, in("rcx") &mut work,
            inout("xmm6") after[0], inout("xmm7") after[1], inout("xmm8") after[2],
            inout("xmm9") after[3], inout("xmm10") after[4], inout("xmm11") after[5],
            inout("xmm12") after[6], inout("xmm13") after[7], inout("xmm14") after[8],
            inout("xmm15") after[9], clobber_abi("win64"),
        );
    }
    assert_eq!(after, before);
}

#[test]
fn memory_that_a_tensor_shares_cannot_be_written() {
    let (runtime, x) = (runtime(true), Tensor::from_fn(&[10], |at| at as f32));
    let buffers = [runtime.upload(&x).unwrap(), runtime.allocate(40).unwrap()];
    let mut sequence = runtime.sequence(&[copy(&runtime, &x, 0, 1)]).unwrap();
    sequence.resize(&Sizes::default()).unwrap();
    runtime.fill(&buffers[1], 0).unwrap();
    let zeros = runtime.download(&buffers[1], DType::F32, &[10]).unwrap().reshape(&[2, 5]).unwrap();
    for refusal in [runtime.fill(&buffers[1], 1), sequence.run(&buffers)] {
        assert!(refusal.unwrap_err().to_string().ends_with("is shared with a tensor"));
    }
    assert_eq!(zeros, Tensor::zeros(DType::F32, &[2, 5]));
    drop(zeros);
    sequence.run(&buffers).unwrap();
    assert_eq!(runtime.download(&buffers[1], DType::F32, &[10]).unwrap(), x);
}
