//! Sessions and pinned plans, while kernels are adopted and revoked.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use pleach::{
    DType, Gate, Graph, Kernel, Pattern, ProgramOptions, Tensor, Tuning, TuningMode, shape,
};

use crate::harness::{assert_says, cpu, noise, untuned};

#[derive(Default)]
struct Probe {
    calls: AtomicUsize,
    fails: AtomicBool,
}

/// A kernel for `max(a, b) * b`, whose bits are those of any other.
fn kernel() -> (Kernel, Arc<Probe>) {
    let probe = Arc::new(Probe::default());
    let own = Arc::clone(&probe);
    let kernel =
        Kernel::cpu("scaled_max", Pattern::new(|[a, b]| a.maximum(b) * b).unwrap(), move |call| {
            assert!(!own.fails.load(SeqCst), "as planned");
            own.calls.fetch_add(1, SeqCst);
            let (a, b) = (call.input::<f32>(0), call.input::<f32>(1));
            for (y, (&a, &b)) in call.output::<f32>(0).iter_mut().zip(a.iter().zip(b)) {
                *y = if a.is_nan() { a } else { a.max(b) * b };
            }
        });
    (kernel.gate(Gate::dtype(DType::F32)).pinned(), probe)
}

/// `u` changes at each step. With a log, its first element is also appended to that.
fn chase(has_log: bool) -> Graph {
    let g = Graph::new();
    let (u, v) = (g.state("u", DType::F32, shape![100]), g.input("v", DType::F32, shape![100]));
    g.update(u, (u.maximum(v) * v).flip(0).abs().sqrt());
    if has_log {
        let (log, at) =
            (g.state("log", DType::F32, shape![10]), g.state("at", DType::I32, shape![]));
        g.update(log, log.update_slice(0, u.slice(0, 0, 1), at));
        g.update(at, at + 1);
    }
    g
}

fn start() -> [(&'static str, Tensor); 2] {
    [("u", noise(&[100], 1)), ("v", noise(&[100], 2))]
}

/// The state after ten plain runs.
fn after_ten_runs() -> Vec<(String, Tensor)> {
    let program = cpu().compile(&chase(true)).unwrap();
    let [u, v] = start().map(|(name, value)| (name.to_owned(), value));
    let mut state =
        vec![u, ("log".into(), vec![0.0_f32; 10].into()), ("at".into(), Tensor::scalar(0))];
    for _ in 0..10 {
        let outputs = program.run(state.into_iter().chain([v.clone()])).unwrap();
        state = outputs.next_state().map(|(name, next)| (name.to_owned(), next.clone())).collect();
    }
    state
}

#[test]
fn steps_go_on_across_tuning_an_adoption_and_a_revocation() {
    let tuning = Tuning::new(TuningMode::Blocking).samples(1, 1);
    let (engine, (kernel, probe)) = (untuned().tuning(tuning).build().unwrap(), kernel());
    let mut session = engine.compile(&chase(true)).unwrap().session(start()).unwrap();
    session.step(3).unwrap();
    let adopted = engine.adopt(kernel).unwrap();
    session.step(1).unwrap();
    probe.calls.store(0, SeqCst);
    session.step(3).unwrap();
    engine.revoke(adopted);
    session.step(3).unwrap();
    assert_eq!(probe.calls.load(SeqCst), 3);
    for (name, expected) in after_ten_runs() {
        assert_eq!(session.state(&name).unwrap().to_host().unwrap(), expected, "{name}");
    }
}

#[test]
fn steps_go_on_by_another_arm_when_a_kernel_fails() {
    for has_log in [false, true] {
        let (engine, (kernel, probe)) = (cpu(), kernel());
        engine.adopt(kernel).unwrap();
        let mut session = engine.compile(&chase(has_log)).unwrap().session(start()).unwrap();
        session.step(4).unwrap();
        probe.fails.store(true, SeqCst);
        session.step(6).unwrap();
        for (name, expected) in after_ten_runs().iter().take(if has_log { 3 } else { 1 }) {
            assert_eq!(session.state(name).unwrap().to_host().unwrap(), *expected, "{name}");
        }
    }
}

#[test]
fn pinned_plans_need_their_kernels_and_take_no_others() {
    let pin = |engine: pleach::Engine| {
        let program = engine.compile(&chase(false)).unwrap();
        program.prepare(&[]).unwrap();
        ProgramOptions::new().pinned_plans(program.pin_plans().unwrap())
    };
    let first = cpu();
    first.adopt(kernel().0).unwrap();
    let (with, without) = (pin(first), pin(cpu()));

    let (engine, (kernel, probe)) = (cpu(), kernel());
    assert_says(engine.compile_with(&chase(false), with.clone()), r#""scaled_max" is not adopted"#);
    let adopted = engine.adopt(kernel).unwrap();
    let [with, without] =
        [with, without].map(|plans| engine.compile_with(&chase(false), plans).unwrap());
    for (program, calls) in [(&with, 1), (&without, 0)] {
        probe.calls.store(0, SeqCst);
        program.run(start()).unwrap();
        assert_eq!(probe.calls.load(SeqCst), calls);
    }
    engine.revoke(adopted);
    assert_says(with.run(start()), "was revoked");
    without.run(start()).unwrap();
}
