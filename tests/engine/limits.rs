//! Tuning and running when memory or time is short.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pleach::DeviceKind::{Cpu, Wgpu};
use pleach::{Cancellation, DType, Error, Graph, Tensor, shape};
use pleach_dispatch::Cache;

use crate::fake::{Fake, blocking, engine, negations, prepared, winners};
use crate::{assert_right, wave};

fn field() -> Fake {
    Fake::new(Cpu, &["slow", "quick"], |_, name| if name == "slow" { 9e6 } else { 5e6 })
}

#[test]
fn a_moment_without_memory_fails_nothing_and_is_not_remembered() {
    let (folder, graph) = (tempfile::tempdir().unwrap(), negations(&[70]));
    let fake = field();
    let switches = Arc::clone(&fake.switches);
    let engine =
        engine(vec![fake.source()], blocking(), Cache::in_folder(folder.path().into(), 1 << 20));
    switches.is_full.store(true, SeqCst);
    let untuned = prepared(&engine, &graph);
    switches.is_full.store(false, SeqCst);
    assert_right(&untuned, &graph);
    assert_eq!(
        [untuned, prepared(&engine, &graph)].map(|own| winners(&own)),
        [["slow"], ["quick"]]
    );
}

#[test]
fn a_trial_works_in_the_memory_of_a_run() {
    const LENGTH: usize = 9 << 20;
    let engine = Fake::new(Cpu, &["slow", "short", "quick"], |_, name| name.len() as f64 * 1e8)
        .engine(blocking());
    let (program, x) = (engine.compile(&negations(&[LENGTH])).unwrap(), wave(&[LENGTH]));
    let allocated = allocation_counter::measure(|| drop(program.run([("x0", x)]).unwrap()));
    let pooled = engine.device(Cpu).unwrap().memory().pooled;
    assert!(allocated.bytes_max + pooled < 2 * 4 * LENGTH as u64, "{allocated:?}, {pooled}");
    // Its last element is still seen to be unwritten.
    let explanation = program.explain().unwrap();
    let record = explanation.kernels().next().unwrap().record.as_ref().unwrap();
    assert!(record.candidates[1].outcome.problem().unwrap().contains(&(LENGTH - 1).to_string()));
}

#[test]
fn a_deadline_ends_a_race_and_short_ones_still_lead_to_a_plan() {
    let fake = field();
    let switches = Arc::clone(&fake.switches);
    switches.timing_ms.store(1200, SeqCst);
    let program = fake.engine(blocking()).compile(&negations(&[70])).unwrap();
    let attempt = || {
        let soon = Cancellation::new().timeout(Duration::from_secs(1));
        program.with_cancellation(soon).prepare(&[])
    };
    assert_eq!([attempt(), attempt()], [Err(Error::DeadlinePassed), Ok(())]);
    assert_eq!(switches.timings.load(SeqCst), 1);
}

#[test]
fn the_cpu_takes_the_sizes_of_a_bucket_that_a_gpu_has_no_room_for() {
    let g = Graph::new();
    let total = g.state("total", DType::F32, shape!["n", 1]);
    let wide = total * g.constant(wave(&[1024]));
    g.output("y", wide);
    g.update(total, total + 1.0);
    let cpu = Fake::new(Cpu, &["only"], |_, _| 1e9);
    let mut gpu = Fake::new(Wgpu, &["only"], |_, _| 1e6);
    gpu.info.max_buffer_bytes = 6000 * 1024 * 4;
    let engine = engine(vec![cpu.source(), gpu.source()], blocking(), Cache::default());
    let program = engine.compile(&g).unwrap();
    for (n, device) in [(5000, Wgpu), (7000, Cpu), (5001, Wgpu)] {
        let inputs = [("total", Tensor::zeros(DType::F32, &[n, 1]))];
        assert_eq!(program.run_on_device(inputs.clone()).unwrap()["y"].device().kind(), device);
        let mut session = program.session(inputs).unwrap();
        session.step(3).unwrap();
        assert_eq!(session.output("y").unwrap().device().kind(), device);
        assert_eq!(session.state("total").unwrap().to_host().unwrap().get(n - 1).to_f64(), 3.0);
    }
}

#[test]
fn the_size_of_an_expression_does_not_wrap() {
    let graph = "input x: u8[n] output y = size(of=n * n)".parse().unwrap();
    let builder = pleach::Engine::builder().placement(pleach::Placement::Cpu);
    let program = builder.tuning(pleach::TuningMode::Off).build().unwrap().compile(&graph).unwrap();
    let run = |n: usize| program.run([("x", Tensor::from(vec![0_u8; n]))]);
    assert_eq!(run(40_000).unwrap()["y"], Tensor::scalar(1_600_000_000_i64));
    assert!(run(60_000).unwrap_err().to_string().contains("n * n is 3600000000"));
}
