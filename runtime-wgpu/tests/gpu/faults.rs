//! Start-up, memory, transfers, and what goes wrong with them.

use pleach_graph::{DType, Sizes, Tensor, shape};
use pleach_kernel::{DeviceError, Runtime, Sequence};
use pleach_runtime_wgpu::{Api, GpuError, GpuOptions, WgpuRuntime, adapters};

use crate::harness::{OWN_DEVICES, launch, open};

fn negation(runtime: &dyn Runtime) -> Box<dyn Sequence> {
    let negate = launch(runtime, &[0], 1, |g| -g.input("x", DType::F32, shape![1000]));
    let mut sequence = runtime.sequence(&[negate]).unwrap();
    sequence.resize(&Sizes::default()).unwrap();
    sequence
}

#[test]
fn listed_adapters_open_and_others_do_not() {
    let Some(best) = open(GpuOptions::default()) else { return };
    let mut listed = adapters();
    listed.retain(|adapter| adapter.api.to_string().eq_ignore_ascii_case(&best.info().backend));
    let by_selector = |selector: &str| WgpuRuntime::open(&GpuOptions::default().adapter(selector));
    assert_eq!(by_selector(&listed[0].selector()).unwrap().info(), best.info());
    let message = by_selector("discrete:99").err().unwrap().to_string();
    assert!(message.contains("discrete:99") && message.contains(&listed[0].name), "{message}");
    let absent = if cfg!(windows) { Api::Metal } else { Api::Dx12 };
    assert_eq!(
        WgpuRuntime::open(&GpuOptions::default().api(absent)).err(),
        Some(GpuError::ApiUnavailable(absent))
    );
}

#[test]
fn threads_open_and_drop_devices_at_once() {
    let round_trip = |number: i32, options: GpuOptions| {
        let runtime = match WgpuRuntime::open(&options) {
            // NVIDIA's OpenGL is listed, but has no compute shaders.
            Err(GpuError::DeviceRefused { .. }) if options.chooses_adapter() => return,
            opened => opened.unwrap(),
        };
        let buffer = runtime.upload(&Tensor::scalar(number)).unwrap();
        assert_eq!(runtime.download(&buffer, DType::I32, &[]).unwrap(), Tensor::scalar(number));
    };
    let Some(_) = open(GpuOptions::default()) else { return };
    let on_each_api = adapters().into_iter().map(|adapter| GpuOptions::default().api(adapter.api));
    let choices = on_each_api.chain([GpuOptions::default()]);
    std::thread::scope(|scope| {
        for (number, options) in (0..16).zip(choices.cycle()) {
            scope.spawn(move || round_trip(number, options));
        }
    });
}

#[test]
fn transfers_and_fills_of_any_size() {
    let Some(runtime) = open(GpuOptions::default()) else { return };
    for length in [0, 1, 7, 300_001, 13_000_003] {
        let tensor = Tensor::from_fn(&[length], |at| (at % 251) as u8);
        let buffer = runtime.upload(&tensor).unwrap();
        assert!(runtime.download(&buffer, DType::U8, &[length]).unwrap() == tensor);
        runtime.fill(&buffer, 9).unwrap();
        assert!(
            runtime
                .download(&buffer, DType::U8, &[length])
                .unwrap()
                .bytes()
                .iter()
                .all(|&byte| byte == 9)
        );
    }
}

#[test]
fn the_pool_is_bounded_and_can_be_trimmed() {
    let Some(runtime) = open(GpuOptions::default().pool_bytes(2 << 20)) else { return };
    let held =
        |runtime: &WgpuRuntime| (runtime.memory().in_use >> 20, runtime.memory().pooled >> 20);
    let buffers = [1 << 20; 5].map(|bytes| runtime.allocate(bytes).unwrap());
    assert_eq!(held(&runtime), (5, 0));
    drop(buffers);
    let _reused = runtime.allocate(1 << 20).unwrap();
    assert_eq!(held(&runtime), (1, 1));
    runtime.trim();
    assert_eq!(held(&runtime), (1, 0));
}

#[test]
fn foreign_short_and_doubled_buffers_are_errors() {
    let [Some(runtime), Some(other)] = [(); 2].map(|()| open(GpuOptions::default())) else {
        return;
    };
    let (mut sequence, input) = (negation(&runtime), runtime.allocate(4000).unwrap());
    for output in [other.allocate(4000).unwrap(), runtime.allocate(400).unwrap(), input.clone()] {
        let result = sequence.run(&[input.clone(), output]);
        assert!(matches!(result, Err(DeviceError::Validation(_))), "{result:?}");
    }
    let timing = sequence.time(&[input, runtime.allocate(4000).unwrap()], 3).unwrap();
    assert!(timing.ns > 0.0);
}

#[test]
fn runs_that_share_a_submit_keep_their_order() {
    let Some(runtime) = open(GpuOptions::default()) else { return };
    let increment = launch(&runtime, &[0], 1, |g| g.input("x", DType::I32, shape!["n"]) + 1);
    let mut sequence = runtime.sequence(&[increment]).unwrap();
    let zeros = || runtime.upload(&Tensor::from_fn(&[2], |_| 0_i32)).unwrap();
    let mut buffers = [zeros(), zeros()];
    for (length, runs) in [(2, 22), (1, 46)] {
        sequence.resize(&[("n", length)].into_iter().collect()).unwrap();
        for _ in 0..runs {
            sequence.run(&buffers).unwrap();
            buffers.reverse();
        }
    }
    let [result, spare] = buffers;
    drop(spare);
    let reused = zeros();
    let read = |buffer| runtime.download(buffer, DType::I32, &[2]).unwrap();
    assert_eq!(read(&result).as_slice::<i32>().unwrap(), [68, 22]);
    assert_eq!(read(&reused).as_slice::<i32>().unwrap(), [0, 0]);
}

#[test]
fn a_lost_device_is_an_error() {
    let Some(owner) = open(GpuOptions::default()) else { return };
    let Some((device, queue)) = OWN_DEVICES.as_ref().map(|own| own.doomed.clone()) else { return };
    for runtime in [owner, WgpuRuntime::from_device(device, queue, &GpuOptions::default()).unwrap()]
    {
        let (mut sequence, buffers) =
            (negation(&runtime), [4000; 2].map(|bytes| runtime.allocate(bytes).unwrap()));
        runtime.device().destroy();
        let read = runtime.download(&buffers[0], DType::F32, &[1]).map(drop);
        for result in
            [read, sequence.run(&buffers), runtime.wait(), runtime.allocate(1 << 20).map(drop)]
        {
            assert!(matches!(result, Err(DeviceError::DeviceLost(_))), "{result:?}");
        }
    }
}

#[test]
fn a_damaged_pipeline_cache_is_replaced_by_an_ordinary_file() {
    let folder = tempfile::tempdir().unwrap();
    let files = || std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    for _ in 0..2 {
        files().for_each(|path| std::fs::write(path, b"not a cache, but long enough").unwrap());
        let Some(runtime) = open(GpuOptions::default().pipeline_cache(folder.path())) else {
            return;
        };
        let has_cache = runtime.device().features().contains(wgpu::Features::PIPELINE_CACHE);
        negation(&runtime);
        drop(runtime);
        let is_fresh = |path: &_| !std::fs::read(path).unwrap().starts_with(b"not a cache");
        // The probe's record is the only one with an extension.
        let caches = files().filter(|path| path.extension().is_none());
        assert_eq!(caches.filter(is_fresh).count(), usize::from(has_cache));
    }
    let ordinary = folder.path().join("ordinary");
    std::fs::write(&ordinary, b"").unwrap();
    let permissions = |path| std::fs::metadata(path).unwrap().permissions();
    files().for_each(|path| assert_eq!(permissions(path), permissions(ordinary.clone())));
}
