//! Named dimensions, their ranges, and the bounds on plans and memory.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use pleach::{
    Cancellation, DType, DeviceKind, Dim, Error, Graph, ProgramOptions, Tensor, Tuning, TuningMode,
    shape,
};

use crate::harness::{assert_says, both, cpu, encoder, judge_encoder, noise, untuned, words};

fn lengths(range: std::ops::RangeInclusive<usize>) -> ProgramOptions {
    ProgramOptions::new().range("length", range)
}

#[test]
fn every_length_to_130_matches_the_reference() {
    let engines: Vec<_> = both().collect();
    let programs: Vec<_> = engines.iter().map(|own| own.compile(&encoder()).unwrap()).collect();
    // Out of order, so that workspaces shrink as well as grow.
    for length in (0..130).map(|turn| turn * 47 % 130 + 1) {
        let outputs = programs.iter().map(|own| own.run([("words", words(length))]).unwrap());
        judge_encoder(length, &outputs.collect::<Vec<_>>());
    }
    assert!(engines.iter().all(|engine| engine.statistics().planned == 9));
}

#[test]
fn a_named_length_splits_into_pairs_unless_it_is_odd() {
    let g = Graph::new();
    let pairs = g.input("x", DType::F32, shape!["n"]).reshape(shape![Dim::named("n") / 2, 2]);
    g.output("sums", pairs.sum_axes(&[1]));
    for engine in both() {
        let program = engine.compile(&g).unwrap();
        let run = |n| program.run([("x", Tensor::from_fn(&[n], |i| i as f32))]);
        assert_eq!(run(6).unwrap()["sums"].as_slice::<f32>().unwrap(), [1.0, 5.0, 9.0]);
        assert_says(run(7), "[n] has 7 elements");
    }
}

#[test]
fn after_a_warm_up_nothing_is_compiled_or_tuned_and_memory_is_bounded() {
    const THREADS: u64 = 8;
    let engine = untuned().tuning(Tuning::default().samples(1, 1).patience(1)).build().unwrap();
    let program = engine.compile_with(&encoder(), lengths(1..=40)).unwrap();
    program.warm_up().unwrap();
    let (warm, device) = (engine.statistics(), engine.device(DeviceKind::Cpu).unwrap());
    assert!(warm.measured > 0);
    let alone: Vec<Tensor> = (1..=40)
        .map(|length| program.run([("words", words(length))]).unwrap()["y"].clone())
        .collect();
    let for_one_thread = device.memory().in_use;
    std::thread::scope(|scope| {
        for seed in 0..THREADS {
            let (program, alone) = (&program, &alone);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                for length in std::iter::repeat_with(|| random.usize(1..=40)).take(1250) {
                    assert_eq!(
                        program.run([("words", words(length))]).unwrap()["y"],
                        alone[length - 1]
                    );
                }
            });
        }
    });
    assert_eq!(engine.statistics(), warm);
    assert!(device.memory().in_use <= THREADS * for_one_thread);
}

#[test]
fn a_warm_up_leaves_out_the_sizes_that_the_graph_refuses() {
    let g = Graph::new();
    let (a, b) = (g.input("a", DType::F32, shape!["n"]), g.input("b", DType::F32, shape!["m"]));
    g.output("y", a.slice(0, 0, Dim::named("m")) + b);
    let (engine, ranges) = (cpu(), ProgramOptions::new().range("n", 1..=6).range("m", 0..=8));
    let program = engine.compile_with(&g, ranges).unwrap();
    program.warm_up().unwrap();
    let warm = engine.statistics();
    for (n, m) in (1..=6).flat_map(|n| (0..=n).map(move |m| (n, m))) {
        program.run([("a", noise(&[n], 1)), ("b", noise(&[m], 2))]).unwrap();
    }
    assert_eq!(engine.statistics(), warm);
    let past_the_end = program.run([("a", noise(&[5], 1)), ("b", noise(&[6], 2))]);
    assert_says(past_the_end, "out of range for an axis of size 5");
}

#[test]
fn a_range_of_one_size_is_compiled_in() {
    let program = cpu().compile_with(&encoder(), lengths(7..=7)).unwrap();
    program.warm_up().unwrap();
    judge_encoder(7, &[program.run([("words", words(7))]).unwrap()]);
    assert!(!program.explain().unwrap().graph.contains("length]"));
    assert_says(program.run([("words", words(8))]), "outside its declared range 7..=7");
}

#[test]
fn bad_ranges_and_sizes_outside_them_are_named() {
    let compile = |options| cpu().compile_with(&encoder(), options);
    let program = compile(lengths(2..=9)).unwrap();
    assert_says(program.run([("words", words(10))]), "is 10, outside its declared range 2..=9");
    assert_says(program.prepare(&[("length", 1)]), "is 1, outside");
    assert_says(program.session([("words", words(1))]), "is 1, outside");
    assert_says(compile(ProgramOptions::new()).unwrap().warm_up(), "has no declared range");
    assert_says(compile(ProgramOptions::new().range("n", 1..=2)), r#"graph's: ["length"]"#);
    assert_says(compile(lengths(std::ops::RangeInclusive::new(5, 4))), "empty range");

    let g = Graph::new();
    g.output("y", -g.input("x", DType::F32, shape!["n", "m"]));
    let everything = ProgramOptions::new().range("n", 0..=usize::MAX).range("m", 0..=usize::MAX);
    assert_says(cpu().compile_with(&g, everything).unwrap().warm_up(), "narrow their ranges");
}

#[test]
fn the_plan_unused_for_longest_is_dropped() {
    let (engine, g, names) = (cpu(), Graph::new(), ["a", "b", "c"]);
    names.iter().for_each(|&name| g.output(name, -g.input(name, DType::F32, [name])));
    let program = engine.compile(&g).unwrap();
    let is_new = |number: usize| {
        let before = engine.statistics().planned;
        program
            .prepare(&[0, 1, 2].map(|at| (names[at], 1 << (number / 17_usize.pow(at as u32) % 17))))
            .unwrap();
        engine.statistics().planned > before
    };
    assert!(is_new(0) && is_new(1));
    assert!((2..4100).all(|number| is_new(number) && !is_new(0)));
    assert!(is_new(1));
}

#[test]
fn the_memory_limit_drops_idle_workspaces_and_refuses_what_cannot_fit() {
    const LIMIT: u64 = 1 << 20;
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape!["n"]);
    g.output("y", x.scan(pleach::ReduceOp::Sum, 0).flip(0).scan(pleach::ReduceOp::Max, 0).sum(0));
    let engine = cpu();
    let program = engine.compile_with(&g, ProgramOptions::new().max_memory(LIMIT)).unwrap();
    let run = |n: usize| program.run([("x", noise(&[n], 1))]);
    let bytes_at = |n| run(n).map(|_| program.explain().unwrap().plan.unwrap().peak_bytes).unwrap();
    let fits = (LIMIT * 9 / 10 * 1024 / bytes_at(1024)) as usize;
    for n in [fits / 4, fits / 2, fits, fits / 2, fits] {
        run(n).unwrap();
        let in_use = engine.device(DeviceKind::Cpu).unwrap().memory().in_use;
        assert!(in_use <= LIMIT * 5 / 4, "{in_use} bytes at {n}");
    }
    assert!(matches!(run(2 * fits), Err(Error::MemoryLimit { in_use: 0, limit: LIMIT, .. })));
    run(fits).unwrap();
}

#[test]
fn cancelled_tuning_leaves_no_plan_and_can_be_taken_up_again() {
    let (cancellation, is_first) = (Cancellation::new(), AtomicBool::new(true));
    let signal = cancellation.clone();
    let tuning = Tuning::new(TuningMode::Blocking).samples(1, 1).progress(move |progress| {
        if progress.done > 0 && is_first.swap(false, SeqCst) {
            signal.cancel();
        }
    });
    let engine = untuned().tuning(tuning).build().unwrap();
    let program = engine.compile_with(&encoder(), lengths(5..=8)).unwrap();
    assert_eq!(program.with_cancellation(cancellation).warm_up(), Err(Error::Cancelled));
    let cancelled = engine.statistics();
    assert_eq!(cancelled.planned, 0);

    let late = program.with_cancellation(Cancellation::new().deadline(std::time::Instant::now()));
    assert_eq!(late.prepare(&[("length", 8)]), Err(Error::DeadlinePassed));
    judge_encoder(8, &[program.run([("words", words(8))]).unwrap()]);
    assert!(engine.statistics().measured > cancelled.measured);
}

/// Two regions, each with a name of its own, and 81 combinations of their buckets.
#[test]
fn kernels_follow_their_own_buckets_and_plans_are_kept() {
    let (engine, g) = (cpu(), Graph::new());
    for name in ["a", "b"] {
        g.output(name, g.input(name, DType::F32, shape![name, 24]).softmax(0));
    }
    let program = engine.compile(&g).unwrap();
    let run = |rows: [usize; 2]| {
        let [a, b] = rows.map(|rows| Tensor::zeros(DType::F32, &[rows, 24]));
        drop(program.run([("a", a), ("b", b)]).unwrap());
    };
    (0..9).for_each(|power| run([1 << power; 2]));
    let all =
        || (0..81).for_each(|pair| run([pair / 9, pair % 9].map(|power| (1 << power) / 2 + 1)));
    let alike = engine.statistics();
    all();
    let mixed = engine.statistics();
    all();
    assert_eq!((mixed.compiled, engine.statistics()), (alike.compiled, mixed));
}
