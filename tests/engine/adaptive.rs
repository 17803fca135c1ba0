//! The default tuning, which no request waits long for.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pleach::DeviceKind::Cpu;
use pleach::{DType, Engine, Graph, Kernel, Pattern, Placement, Program, Tuning, shape};

use crate::fake::{Fake, winners};
use crate::wave;

/// A device so slow that the cost model expects 16 ms of a run of 1,000 elements.
fn slow() -> Fake {
    let mut fake =
        Fake::new(Cpu, &["slow", "quick"], |_, name| if name == "slow" { 9e7 } else { 5e7 });
    fake.info.rates.memory_gbps = 1e-3;
    fake
}

fn negation(engine: &Engine) -> Program {
    let g = Graph::new();
    g.output("y", -g.input("x", DType::F32, shape!["n"]));
    engine.compile(&g).unwrap()
}

fn run(program: &Program, n: usize) {
    program.run([("x", wave(&[n]))]).unwrap();
}

#[test]
fn tuning_waits_until_runs_have_repaid_it_and_goes_on_beside_them() {
    let engine = slow().engine(Tuning::default());
    let program = negation(&engine);
    (0..20).for_each(|_| run(&program, 1000));
    assert_eq!((winners(&program), engine.statistics().measured), (vec!["slow".into()], 0));
    let start = Instant::now();
    while winners(&program) != ["quick"] {
        assert!(start.elapsed() < Duration::from_secs(120), "it was never tuned");
        run(&program, 1000);
    }
}

#[test]
fn a_new_bucket_starts_from_its_neighbours_winners() {
    let engine = slow().engine(Tuning::default());
    let program = negation(&engine);
    program.prepare(&[("n", 1000)]).unwrap();
    let measured = engine.statistics().measured;
    for (n, expected) in [(1025, "quick"), (9000, "slow")] {
        run(&program, n);
        assert_eq!((&*winners(&program)[0], engine.statistics().measured), (expected, measured));
    }
}

#[test]
fn waiting_or_pinning_finishes_the_tuning() {
    let finishes: [fn(&Program); 2] =
        [Program::wait_for_tuning, |own| drop(own.pin_plans().unwrap())];
    for finish in finishes {
        let program = negation(&slow().engine(Tuning::default()));
        run(&program, 1000);
        finish(&program);
        assert_eq!(winners(&program), ["quick"]);
    }
}

#[test]
fn a_first_run_gives_up_on_tuning_that_takes_long() {
    let fake = Fake::new(Cpu, &["slow", "quick"], |_, _| 1e6);
    let switches = Arc::clone(&fake.switches);
    switches.timing_ms.store(300, SeqCst);
    run(&negation(&fake.engine(Tuning::default())), 10);
    assert!(switches.timings.load(SeqCst) <= 1);
}

#[test]
fn an_adoption_leaves_nothing_for_the_next_request_to_do() {
    let engine = Engine::builder().placement(Placement::Cpu).build().unwrap();
    let program = negation(&engine);
    run(&program, 1000);
    let kernel = Kernel::cpu("negate", Pattern::new(|[x]| -x).unwrap(), |call| {
        call.output::<f32>(0).iter_mut().zip(call.input::<f32>(0)).for_each(|(y, x)| *y = -x);
    });
    engine.adopt(kernel.pinned()).unwrap();
    let before = engine.statistics();
    assert_eq!(winners(&program), ["negate"]);
    run(&program, 1000);
    assert_eq!(engine.statistics(), before);
}
