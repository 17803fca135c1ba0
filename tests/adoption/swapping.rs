//! Adopting, replacing and revoking kernels under compiled programs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use pleach::{DeviceKind, Kernel, Tuning, TuningMode};

use crate::*;

fn counted(name: &str) -> (Kernel, Arc<AtomicUsize>) {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&calls);
    (relu_add_kernel(name, move || _ = counter.fetch_add(1, Relaxed)).pinned(), calls)
}

/// How often a run of a planned program calls the kernel that `calls` counts.
fn calls_in_a_run(program: &Program, calls: &AtomicUsize) -> usize {
    run(program, &[4, 8]);
    let before = calls.load(Relaxed);
    run(program, &[4, 8]);
    calls.load(Relaxed) - before
}

#[test]
fn a_kernel_makes_one_branch_until_it_is_cleared() {
    let (engine, other) = (engine(), engine());
    let (kernel, first_calls) = counted("first");
    let first = engine.adopt(kernel).unwrap();
    let program = engine.compile(&graph([4, 8])).unwrap();
    let explanation = program.explain().unwrap();
    let [branch] = explanation.branches().collect::<Vec<_>>()[..] else { panic!("{explanation}") };
    assert_eq!(explanation.graph.matches("fused(").count(), 1);
    assert_eq!(branch.arms.len(), 2);
    assert_eq!(branch.arms[1].adopted, ["first"]);
    assert_eq!(branch.arms[1].gate.device(), Some(DeviceKind::Cpu));
    assert!(branch.winner().is_none());
    assert_eq!(calls_in_a_run(&program, &first_calls), 1);

    assert!(other.kernels().is_empty());
    assert_eq!(other.compile(&graph([4, 8])).unwrap().explain().unwrap().branches().count(), 0);

    engine.clear_kernels();
    assert_eq!(program.explain().unwrap().branches().count(), 0);
    assert_eq!(calls_in_a_run(&program, &first_calls), 0);

    let (kernel, second_calls) = counted("second");
    let second = engine.adopt(kernel).unwrap();
    assert_ne!(first, second);
    assert!(!engine.revoke(first) && !engine.pin(first, false));
    assert_eq!(calls_in_a_run(&program, &second_calls), 1);
    let [listed] = &engine.kernels()[..] else { panic!("not one kernel") };
    assert_eq!((listed.id, &*listed.name, listed.pinned), (second, "second", true));
}

#[test]
fn a_refused_replacement_leaves_the_old_kernel_serving() {
    let engine = engine();
    let program = engine.compile(&graph([4, 8])).unwrap();
    let old = engine.adopt(counted("old").0).unwrap();
    engine.replace(old, Kernel::cpu("idle", relu_add(), |_| {})).unwrap_err();
    run(&program, &[4, 8]);
    assert_eq!(serving(&program), ["old"]);
    engine.replace(old, counted("new").0).unwrap();
    run(&program, &[4, 8]);
    assert_eq!((serving(&program), engine.kernels().len()), (vec!["new".to_owned()], 1));
}

#[test]
fn a_slow_kernel_runs_only_while_it_is_pinned() {
    let engine = engine();
    let program = engine.compile(&graph([4, 8])).unwrap();
    let slow = relu_add_kernel("slow", || std::thread::sleep(Duration::from_millis(20)));
    let id = engine.adopt(slow).unwrap();
    for pinned in [false, true, false] {
        assert!(engine.pin(id, pinned));
        run(&program, &[4, 8]);
        assert_eq!(serving(&program).len(), usize::from(pinned));
    }
}

#[test]
fn an_untuned_engine_checks_a_pinned_kernel_before_it_runs() {
    let engine = builder().tuning(TuningMode::Off).build().unwrap();
    let short = Kernel::cpu("short", relu_add(), |call| relu_add_first(call, 100_000));
    engine.adopt(short.pinned()).unwrap();
    for (shape, expected) in [([4, 8], &["short"][..]), ([400, 800], &[])] {
        let program = engine.compile(&graph(shape)).unwrap();
        run(&program, &shape);
        assert_eq!(serving(&program), expected);
    }
}

#[test]
fn runs_stay_right_through_a_thousand_adoptions() {
    let engine = builder().tuning(Tuning::new(TuningMode::Blocking).samples(1, 1)).build().unwrap();
    let (program, cpu) = (engine.compile(&graph([4, 8])).unwrap(), engine.device(DeviceKind::Cpu));
    let settled_memory = || {
        // A plan keeps a workspace for each thread that it has seen at once; a new one has none.
        engine.revoke(
            engine.adopt(counted("settling").0).inspect(|_| run(&program, &[4, 8])).unwrap(),
        );
        run(&program, &[4, 8]);
        cpu.as_ref().unwrap().memory().in_use
    };
    let before = settled_memory();
    let (is_done, calls) = (AtomicBool::new(false), Arc::new(AtomicUsize::new(0)));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    run(&program, &[4, 8]);
                    std::thread::sleep(Duration::from_micros(500));
                }
            });
        }
        let swapping = scope.spawn(|| {
            for round in 0..1000 {
                let counter = Arc::clone(&calls);
                let kernel = relu_add_kernel("swapped", move || _ = counter.fetch_add(1, Relaxed));
                let small = "between(0, 0, 1, 4) and between(0, 1, 1, 8)".parse().unwrap();
                let id = engine.adopt(kernel.gate(small).pinned()).unwrap();
                if round % 2 == 0 {
                    program.prepare(&[]).unwrap();
                }
                assert!(engine.revoke(id));
            }
        });
        let outcome = swapping.join();
        is_done.store(true, Relaxed);
        outcome.unwrap();
    });
    assert_eq!(settled_memory(), before);
    assert_eq!(Arc::strong_count(&calls), 1, "a revoked kernel is still held");
}
