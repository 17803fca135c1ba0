//! Wrong kernels are refused or contained, and results stay right.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use pleach::telemetry::Reason;
use pleach::{Feed, Gate, PatternError, shape};

use crate::*;

#[test]
fn a_kernel_that_does_nothing_is_refused() {
    let error = refusal(Kernel::cpu("idle", relu_add(), |_| {}));
    assert_says(&error, &["\"idle\"", "in0: f32[3, 7]", "[0, 0] of \"out0\" was not written"]);
}

#[test]
fn a_kernel_that_skips_its_tail_needs_a_gate() {
    let kernel = Kernel::cpu("by eights", relu_add(), |call| {
        relu_add_first(call, call.input::<f32>(0).len() / 8 * 8);
    });
    assert_says(&refusal(kernel.clone()), &["[2, 2] of \"out0\" was not written"]);

    let engine = engine();
    let kernel = kernel.gate(Gate::default().inner_multiple_of(8));
    engine.adopt(kernel.gate(Gate::dtype(DType::F32)).pinned()).unwrap();
    let program = engine.compile(&graph(shape![3, "n"])).unwrap();
    run(&program, &[3, 24]);
    assert_eq!(serving(&program), ["by eights"]);
    // These are in the same bucket, and the gate is asked again although the winner is known.
    [23, 32, 17].iter().for_each(|&n| run(&program, &[3, n]));
    let program = engine.compile(&graph([3, 23])).unwrap();
    run(&program, &[3, 23]);
    assert_says(&program.explain().unwrap().to_string(), &["needs multiple_of(0, -1, 8)"]);
}

#[test]
fn a_kernel_that_is_right_only_on_squares_is_refused() {
    let pattern = Pattern::new(|[x]| x.transpose(0, 1).abs()).unwrap();
    let error = refusal(Kernel::cpu("square", pattern, |call| {
        let (x, n) = (call.input::<f32>(0), call.size("columns"));
        for (i, y) in call.output::<f32>(0).iter_mut().enumerate() {
            *y = x[(i % n * n + i / n) % x.len()].abs();
        }
    }));
    assert_says(&error, &["in0: f32[3, 7]", "element [", "but should be"]);
}

#[test]
fn a_kernel_that_drops_nans_needs_a_domain() {
    let kernel = Kernel::cpu("max", relu_add(), |call| {
        let sums = call.input::<f32>(0).iter().zip(call.input::<f32>(1)).map(|(a, b)| a + b);
        call.output::<f32>(0).iter_mut().zip(sums).for_each(|(y, sum)| *y = sum.max(0.0));
    });
    assert_says(&refusal(kernel.clone()), &["with NaNs", "domain"]);
    engine().adopt(kernel.domain(0, -9.0..=9.0).domain(1, -9.0..=9.0)).unwrap();
}

#[test]
fn a_rough_kernel_needs_a_tolerance() {
    let kernel = Kernel::cpu("rough", Pattern::new(|[x]| x.exp()).unwrap(), |call| {
        let x = call.input::<f32>(0);
        call.output::<f32>(0).iter_mut().zip(x).for_each(|(y, x)| *y = x.exp() * 1.0001);
    });
    assert_says(
        &refusal(kernel.clone().domain(0, -9.0..=9.0)),
        &["but should be", "a tolerance of 128 would"],
    );
    engine().adopt(kernel.domain(0, -9.0..=9.0).tolerance(128.0)).unwrap();
}

#[test]
fn a_kernel_that_reads_its_output_is_refused() {
    let error = refusal(Kernel::cpu("adds up", Pattern::new(|[x]| x.sum(-1)).unwrap(), |call| {
        let rows = call.input::<f32>(0).chunks(call.size("columns"));
        call.output::<f32>(0)
            .iter_mut()
            .zip(rows)
            .for_each(|(y, row)| *y += row.iter().sum::<f32>());
    }));
    assert_says(&error, &["element [0, 0] of \"out0\""]);
}

#[test]
fn a_kernel_that_is_wrong_elsewhere_in_the_bucket_does_not_run() {
    let (feed, records) = Feed::channel(64);
    let engine = builder().telemetry(feed).build().unwrap();
    let short = Kernel::cpu("short", relu_add(), |call| relu_add_first(call, 30_000));
    engine.adopt(short.pinned()).unwrap();
    let program = engine.compile(&graph(shape!["n", 128])).unwrap();
    run(&program, &[130, 128]);
    assert_eq!(serving(&program), NONE);
    assert_says(&program.explain().unwrap().to_string(), &["f32[256, 128]", "was not written"]);
    engine.flush_telemetry().unwrap();
    assert!(records.try_iter().any(|it| it.details.unwrap().reason == Some(Reason::CheckFailed)));
}

#[test]
fn a_kernel_that_panics_on_its_hundredth_call_is_quarantined() {
    let (engine, calls) = (engine(), AtomicUsize::new(0));
    let flaky = move || assert!(calls.fetch_add(1, Relaxed) != 99, "the hundredth call");
    engine.adopt(relu_add_kernel("flaky", flaky).pinned()).unwrap();
    let program = engine.compile(&graph([4, 8])).unwrap();
    (0..200).for_each(|_| run(&program, &[4, 8]));
    assert_says(engine.kernels()[0].quarantine.as_ref().unwrap(), &["the hundredth call"]);
    assert_eq!(serving(&program), NONE);
}

#[test]
fn a_run_in_which_a_kernel_panics_finishes_on_another_arm() {
    let (feed, records) = Feed::channel(64);
    let engine = builder().telemetry(feed).build().unwrap();
    let is_broken = Arc::new(AtomicBool::new(false));
    let seen = Arc::clone(&is_broken);
    engine
        .adopt(relu_add_kernel("k", move || assert!(!seen.load(Relaxed), "no luck")).pinned())
        .unwrap();
    let program = engine.compile(&graph([4, 8])).unwrap();
    run(&program, &[4, 8]);
    assert_eq!(serving(&program), ["k"]);
    is_broken.store(true, Relaxed);
    run(&program, &[4, 8]);
    assert_eq!(serving(&program), NONE);
    engine.flush_telemetry().unwrap();
    let mut details = records.try_iter().filter_map(|record| record.details);
    let miss = details.find(|details| details.reason == Some(Reason::Quarantined)).unwrap();
    assert_says(&miss.explanation.unwrap(), &["no luck"]);
}

#[test]
fn an_audit_catches_what_only_live_values_show() {
    let kernel = Kernel::cpu("unlucky", relu_add(), |call| {
        let sums = call.input::<f32>(0).iter().zip(call.input::<f32>(1)).map(|(a, b)| a + b);
        let wrong = |sum: f32| if sum == 1313.0 { 0.0 } else { relu(sum) };
        call.output::<f32>(0).iter_mut().zip(sums).for_each(|(y, sum)| *y = wrong(sum));
    });
    let engine = engine();
    engine.adopt(kernel.audit(3).pinned()).unwrap();
    let program = engine.compile(&graph([2])).unwrap();
    (0..5).for_each(|_| run(&program, &[2]));
    assert_eq!(serving(&program), ["unlucky"]);
    let inputs = [("a", Tensor::from(vec![1300.0_f32, 1.0])), ("b", vec![13.0_f32, 1.0].into())];
    assert_eq!(floats(&program.run(inputs).unwrap()["y"]), [-1313.0, -2.0]);
    assert_says(engine.kernels()[0].quarantine.as_ref().unwrap(), &["audit", "1313"]);
}

#[test]
fn a_pattern_with_an_unused_hole_is_refused() {
    let error = Pattern::new(|[a, _]| a.relu()).unwrap_err();
    assert_eq!(error, PatternError::UnusedHole("in1".into()));
}

#[test]
fn an_interior_value_that_is_used_outside_is_still_computed() {
    for fusion in [Fusion::Adopted, Fusion::On] {
        let engine = builder().fusion(fusion).build().unwrap();
        engine.adopt(relu_add_kernel("k", || {}).pinned()).unwrap();
        let g = Graph::new();
        let sum = g.input("a", DType::F32, [2]) + g.input("b", DType::F32, [2]);
        g.output("y", sum.relu());
        g.output("twice", sum * 2.0);
        let program = engine.compile(&g).unwrap();
        let inputs = [("a", Tensor::from(vec![1.0_f32, 1.0])), ("b", vec![2.0_f32, -3.0].into())];
        let outputs = program.run(inputs).unwrap();
        assert_eq!([floats(&outputs["y"]), floats(&outputs["twice"])], [[3.0, 0.0], [6.0, -4.0]]);
        assert_eq!(serving(&program), ["k"]);
    }
}

#[test]
fn mistakes_in_a_declaration_are_named() {
    let right = || relu_add_kernel("k", || {});
    let gated = |gate: &str| right().gate(gate.parse().unwrap());
    for (kernel, cause) in [
        (right().domain(2, 0.0..=1.0), "input 2"),
        (right().domain(0, 0.0..=f64::NAN), "not finite"),
        (right().tolerance(0.5), "tolerance"),
        (right().tolerance(1e12), "cannot be checked"),
        (right().audit(0), "0 runs"),
        (right().tunable("rows", [1]), "is taken"),
        (right().tunable("T", []), "not 0"),
        (right().accept_strides().prepare(1, Tensor::clone), "strides"),
        (right().prepare(1, |_| panic!("cannot repack")), "cannot repack"),
        (gated("dtype(bool)"), "no form with the dtypes"),
        (gated("dtype(f64)"), "input 0 holds f64, not f32"),
        (gated("rank(0, 3)"), "no sizes"),
        (gated("multiple_of(0, 1, 0)"), "no sizes"),
        (gated("between(0, 1, 9, 3)"), "no sizes"),
        (Kernel::cpu("k", relu_add(), |call| _ = call.size("width")), "the sizes are"),
        (Kernel::cpu("k", relu_add(), |call| _ = [0, 0].map(|i| call.output::<f32>(i))), "twice"),
    ] {
        assert_says(&refusal(kernel), &[cause]);
    }
}
