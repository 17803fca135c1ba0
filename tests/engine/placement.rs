//! Which device each node runs on.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use pleach::DeviceKind::{self, Cpu, Wgpu};
use pleach::{DType, DeviceError, Error, Graph, Placement, Program, ProgramOptions, TuningMode};
use pleach_dispatch::{Cache, DeviceSource};
use pleach_kernel::{Form, Kernel};

use crate::fake::{Fake, blocking, engine, negations, prepared};
use crate::{assert_right, wave};

const SIDE: usize = 256;

/// A product, and then a running sum, which cannot be fused with it.
fn product_then_scan(pins: [Option<DeviceKind>; 2]) -> Graph {
    let g = Graph::new();
    let product = g.input("x", DType::F32, [SIDE, SIDE]).matmul(g.constant(wave(&[SIDE, SIDE])));
    let sums = pins[0].map_or(product, |device| product.on(device)).scan(pleach::ReduceOp::Sum, -1);
    g.output("y", pins[1].map_or(sums, |device| sums.on(device)));
    g
}

/// The CPU takes 10 ms over the product and 1 ms over the scan; the GPU 1 ms and 5 ms.
fn pair(transfer_gbps: f64) -> (Fake, Fake) {
    fn is_product(kernel: &Kernel) -> bool {
        matches!(kernel.form, Form::Contraction { .. })
    }
    let cpu = Fake::new(Cpu, &["only"], |kernel, _| if is_product(kernel) { 10e6 } else { 1e6 });
    let mut gpu =
        Fake::new(Wgpu, &["only"], |kernel, _| if is_product(kernel) { 1e6 } else { 5e6 });
    (gpu.info.rates.upload_gbps, gpu.info.rates.download_gbps) = (transfer_gbps, transfer_gbps);
    (cpu, gpu)
}

fn engine_of((cpu, gpu): (Fake, Fake)) -> pleach::Engine {
    engine(vec![cpu.source(), gpu.source()], blocking(), Cache::default())
}

fn places(program: &Program) -> Vec<DeviceKind> {
    program
        .explain()
        .unwrap()
        .regions
        .iter()
        .map(|region| region.choice.as_ref().unwrap().device)
        .collect()
}

/// At this rate, moving one value takes 6 ms.
const SLOW_LINK: f64 = (SIDE * SIDE * 4) as f64 / 6e6;

#[test]
fn a_graph_is_split_where_that_pays() {
    let graph = product_then_scan([None; 2]);
    let program = prepared(&engine_of(pair(10.0)), &graph);
    assert_right(&program, &graph);
    assert_eq!(places(&program), [Wgpu, Cpu]);
}

#[test]
fn a_graph_is_kept_whole_where_transfers_eat_the_gain() {
    assert_eq!(
        places(&prepared(&engine_of(pair(SLOW_LINK)), &product_then_scan([None; 2]))),
        [Cpu, Cpu]
    );
}

#[test]
fn a_link_is_measured_once_and_not_guessed() {
    let folder = tempfile::tempdir().unwrap();
    let open = |tuning| {
        let (cpu, gpu) = pair(SLOW_LINK);
        let sources = vec![cpu.source(), gpu.source().measured_by(Arc::new(|_| None))];
        engine(sources, tuning, Cache::in_folder(folder.path().into(), 1 << 20))
    };
    // The second engine measures nothing, and has the rates from the first.
    for tuning in [blocking(), TuningMode::Off.into()] {
        assert_eq!(places(&prepared(&open(tuning), &product_then_scan([None; 2]))), [Wgpu, Cpu]);
    }
}

#[test]
fn placement_minds_where_inputs_are_and_outputs_are_wanted() {
    let engine = engine_of(pair(SLOW_LINK));
    let program = engine.compile(&product_then_scan([None; 2])).unwrap();
    let x = engine.device(Wgpu).unwrap().upload(&wave(&[SIDE, SIDE])).unwrap();
    let stayed = program.run_on_device([("x", &x)]).unwrap();
    assert_eq!((places(&program), stayed["y"].device().kind()), (vec![Wgpu, Wgpu], Wgpu));
    let fetched = program.run([("x", &x)]).unwrap();
    assert_eq!(places(&program), [Wgpu, Cpu]);
    assert_eq!(stayed["y"].to_host().unwrap(), fetched["y"]);
}

#[test]
fn a_node_or_a_program_can_be_pinned() {
    let engine = engine_of(pair(10.0));
    assert_eq!(
        places(&prepared(&engine, &product_then_scan([Some(Cpu), Some(Wgpu)]))),
        [Cpu, Wgpu]
    );
    let options = ProgramOptions::new().placement(Placement::Wgpu);
    let program = engine.compile_with(&product_then_scan([None; 2]), options.clone()).unwrap();
    program.prepare(&[]).unwrap();
    assert_eq!(places(&program), [Wgpu, Wgpu]);
    let contrary = engine.compile_with(&product_then_scan([Some(Cpu), None]), options).unwrap();
    assert!(contrary.prepare(&[]).unwrap_err().to_string().contains("pinned to cpu"));
}

#[test]
fn a_small_graph_never_opens_a_gpu() {
    let gpu = DeviceSource::lazy(Wgpu, || panic!("the GPU was opened"));
    let engine = engine(vec![pair(1.0).0.source(), gpu], blocking(), Cache::default());
    assert_eq!(places(&prepared(&engine, &negations(&[1000]))), [Cpu]);
}

#[test]
fn software_adapters_and_missing_ones_are_left_out() {
    let software = || {
        let mut gpu = pair(10.0).1;
        gpu.info.software = true;
        Ok(Arc::new(gpu) as _)
    };
    for gpu in [DeviceSource::lazy(Wgpu, software), DeviceSource::lazy(Wgpu, || Err("none".into()))]
    {
        let engine = engine(vec![pair(1.0).0.source(), gpu], blocking(), Cache::default());
        assert_eq!(places(&prepared(&engine, &product_then_scan([None; 2]))), [Cpu, Cpu]);
    }
}

#[test]
fn what_is_too_large_for_a_gpu_runs_on_the_cpu() {
    let (cpu, mut gpu) = pair(10.0);
    gpu.info.max_buffer_bytes = 1000;
    assert_eq!(
        places(&prepared(&engine_of((cpu, gpu)), &product_then_scan([None; 2]))),
        [Cpu, Cpu]
    );
}

#[test]
fn the_run_after_a_device_is_lost_goes_without_it() {
    let (devices, graph) = (pair(10.0), product_then_scan([None; 2]));
    let switches = Arc::clone(&devices.1.switches);
    let program = prepared(&engine_of(devices), &graph);
    switches.unplugged.store(true, SeqCst);
    let error = program.run([("x", wave(&[SIDE, SIDE]))]).unwrap_err();
    assert!(matches!(error, Error::Device(DeviceError::DeviceLost(_))), "{error}");
    assert_right(&program, &graph);
    assert_eq!(places(&program), [Cpu, Cpu]);
}

#[test]
fn a_tensor_of_another_engine_or_device_is_refused() {
    let (engine, graph) = (engine_of(pair(1.0)), negations(&[9]));
    let on_cpu =
        engine.compile_with(&graph, ProgramOptions::new().placement(Placement::Cpu)).unwrap();
    for device in [engine.device(Wgpu), engine_of(pair(1.0)).device(Cpu)] {
        let x = device.unwrap().upload(&wave(&[9])).unwrap();
        assert!(matches!(on_cpu.run([("x0", x)]), Err(Error::WrongDevice { .. })));
    }
}

#[cfg(feature = "wgpu")]
#[test]
fn a_real_split_gives_right_results() {
    let Ok(engine) = pleach::Engine::builder().add_gpu(Default::default()).build() else {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "CI needs a GPU adapter");
        // The test runner hides what `eprintln!` writes.
        _ = std::io::Write::write_all(&mut std::io::stderr(), b"GPU test skipped: no adapter\n");
        return;
    };
    let g = Graph::new();
    let x = g.input("x", DType::F32, [37, 50]);
    let first = (x * 2.0).exp().on(Wgpu);
    let second = (first + x).tanh().on(Cpu);
    g.output("second", second);
    g.output("y", (second * first).on(Wgpu));
    let program = engine.compile(&g).unwrap();
    assert_right(&program, &g);
    assert_eq!(places(&program), [Wgpu, Cpu, Wgpu]);
}
