//! Conditionals, loops and sizes from data, held to plain Rust.

use std::num::Wrapping;
use std::ops::{Add, Sub};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use pleach::{
    Cancellation, DType, DeviceKind, Engine, Error, Gate, Graph, Kernel, NO_INPUTS, Observer,
    Outputs, Pattern, Program, ProgramOptions, Random, Tensor, shape,
};

use crate::harness::{assert_says, both, cpu};

fn compiled(engine: &Engine, build: impl Fn(&Graph)) -> Program {
    let g = Graph::new();
    build(&g);
    assert_eq!(g.to_string().parse::<Graph>().unwrap().to_string(), g.to_string());
    engine.compile(&g).unwrap()
}

fn ints(program: &Program, x: &[i32]) -> Result<Vec<i32>, Error> {
    Ok(program.run([("x", Tensor::from(x.to_vec()))])?["y"].as_slice::<i32>()?.to_vec())
}

/// The steps that the first of `x` takes to reach 1.
fn collatz(g: &Graph) {
    let x = g.input("x", DType::I32, [1]);
    let [_, steps] = g.while_loop(
        [x, g.constant(vec![0])],
        |[n, _]| n.greater(1),
        |[n, steps]| [g.if_else((n % 2).equal(0), || n / 2, || n * 3 + 1), steps + 1],
    );
    g.output("y", steps);
}

/// The running sums of `x`.
fn sums(g: &Graph) {
    let x = g.input("x", DType::I32, shape!["n"]);
    g.output("y", g.scan(g.scalar(DType::I32, 0), x, |sum, one| (sum + one, sum + one)).1);
}

fn positives(g: &Graph) {
    let x = g.input("x", DType::I32, shape!["n"]);
    g.output("y", x.compress(0, x.greater(0)) * 2);
}

#[test]
fn a_while_loop_takes_exactly_its_trips() {
    for engine in both() {
        let program = compiled(&engine, collatz);
        for (start, steps) in [(1, 0), (2, 1), (4, 2), (6, 8), (27, 111), (77031, 350)] {
            assert_eq!(ints(&program, &[start]), Ok(vec![steps]));
        }
    }
}

#[test]
fn an_index_counts_only_in_what_is_due_to_run() {
    for engine in both() {
        let search = compiled(&engine, |g| {
            let (x, zero) = (g.input("x", DType::I32, shape!["n"]), g.scalar(DType::I32, 0));
            g.output("y", g.while_loop(zero, |at| x.gather(0, at).less(0), |at| at + 1));
        });
        for length in [1, 2, 3, 9, 700] {
            let x = Vec::from_iter((1 - length..=0).map(|own: i32| own.signum()));
            assert_eq!(ints(&search, &x), Ok(vec![length - 1]));
            let endless = ints(&search, &vec![-1; length as usize]);
            assert!(matches!(endless, Err(Error::IndexOutOfRange { .. })), "{endless:?}");
        }
        let guarded = compiled(&engine, |g| {
            let x = g.input("x", DType::I32, [2]);
            let at = x.slice(0, 0, 1);
            g.output("y", g.if_else(at.less(2), || x.gather(0, at), || x));
        });
        assert_eq!([[1, 7], [5, 7]].map(|x| ints(&guarded, &x)), [Ok(vec![7]), Ok(vec![5, 7])]);
    }
}

#[test]
fn a_scan_stacks_a_row_for_each_trip() {
    for engine in both() {
        let program = compiled(&engine, sums);
        for length in [0, 1, 2, 600] {
            let expected = Vec::from_iter((0..length).map(|n| n * (n + 1) / 2));
            assert_eq!(ints(&program, &Vec::from_iter(0..length)), Ok(expected));
        }
    }
}

#[test]
fn trips_allocate_nothing() {
    let allocations = |program: &Program, x: &[i32]| {
        ints(program, x).unwrap();
        allocation_counter::measure(|| drop(ints(program, x))).count_total
    };
    let engine = cpu();
    let [sums, collatz] = [sums, collatz].map(|build| compiled(&engine, build));
    assert_eq!(allocations(&sums, &[1; 2000]), allocations(&sums, &[1; 1025]));
    assert_eq!(allocations(&collatz, &[77031]), allocations(&collatz, &[6]));
}

/// One of three ways for a pair to go on.
fn next_pair<T: Copy + Add<Output = T> + Sub<Output = T>>(way: usize, [a, b]: [T; 2]) -> [T; 2] {
    let sum = a + b;
    [[b, sum], [sum, sum], [a - b, sum + b]][way]
}

#[test]
fn carried_values_may_trade_places_or_be_one_value() {
    for engine in both() {
        for way in 0..3 {
            let program = compiled(&engine, |g| {
                let x = g.input("x", DType::I32, shape!["n"]);
                let first = [0, 1].map(|at| x.slice(0, at, 1));
                g.output(
                    "y",
                    g.concat(&g.repeat(x.dim(0), first, |_, own| next_pair(way, own)), 0),
                );
            });
            for trips in [2, 3, 4, 29, 300] {
                let last = (0..trips).fold([3; 2].map(Wrapping), |own, _| next_pair(way, own));
                assert_eq!(ints(&program, &vec![3; trips]), Ok(last.map(|own| own.0).into()));
            }
        }
    }
}

#[test]
fn a_late_trip_names_its_own_bad_index() {
    let program = compiled(&cpu(), |g| {
        let x = g.input("x", DType::I32, shape!["n"]);
        g.output("y", g.repeat(99, g.scalar(DType::I32, 0), |_, at| x.gather(0, at) + at));
    });
    for length in [40, 41] {
        let mut x = vec![1; length];
        x[length - 1] = 1000;
        assert_says(ints(&program, &x), &(length + 999).to_string());
    }
}

#[test]
fn a_gpu_computes_both_of_two_large_branches_in_a_loop() {
    for engine in both() {
        let program = compiled(&engine, |g| {
            let x = g.input("x", DType::I32, [40_000]);
            let last = g.repeat(7, x, |trip, x| g.if_else((trip % 3).equal(0), || x * 2, || x + 1));
            g.output("y", last);
        });
        assert_eq!(ints(&program, &[1; 40_000]), Ok(vec![20; 40_000]));
        let explanation = program.explain().unwrap();
        let mut choices = explanation.regions.iter().filter_map(|own| own.choice.as_ref());
        let is_on_cpu = choices.all(|own| own.device == DeviceKind::Cpu);
        assert_eq!(explanation.plan.unwrap().steps.contains("if r"), is_on_cpu);
    }
}

#[test]
fn a_session_stops_at_the_very_step_that_makes_its_condition_true() {
    for engine in both() {
        let g = Graph::new();
        let (count, goal) = (g.state("count", DType::I32, [2]), g.input("goal", DType::I32, [2]));
        g.update(count, count + 1);
        g.output("is_there", (count + 1).equal(goal) | (count + 1).greater(goal.max(0) - 1));
        let program = engine.compile(&g).unwrap();
        for goal in [1, 2, 3, 17, 500] {
            let mut session =
                program.session([("goal", Tensor::from(vec![goal / 2, goal]))]).unwrap();
            assert_eq!(session.run_until("is_there", goal as usize - 1), Ok(false));
            assert_eq!(session.steps(), goal as u64 - 1);
            session.reset();
            assert_eq!(session.run_until("is_there", 1000), Ok(true));
            assert_eq!(session.steps(), goal as u64);
            assert_eq!(session.state("count").unwrap().to_host(), Ok(vec![goal; 2].into()));
        }
    }
}

#[test]
fn a_program_fills_in_its_random_state() {
    let g = Graph::new();
    let state = g.state(Random::STATE, DType::U32, [2]);
    g.update(state, state + 100);
    g.output("y", state);
    let [program, other] = [(); 2].map(|()| cpu().compile(&g).unwrap());
    let seen =
        |outputs: Result<Outputs, Error>| outputs.unwrap()["y"].as_slice::<u32>().unwrap().to_vec();
    let start = seen(program.run(NO_INPUTS))[1];
    let after = |count: u32| vec![count, start.wrapping_add(count)];
    assert_eq!(seen(program.run(NO_INPUTS)), after(1));
    assert_eq!(seen(program.run([(Random::STATE, Tensor::from(vec![7_u32; 2]))])), [7, 7]);
    let mut session = program.session(NO_INPUTS).unwrap();
    assert_eq!([(); 2].map(|()| seen(session.run(NO_INPUTS))), [after(2), after(102)]);
    assert_ne!(seen(other.run(NO_INPUTS)), after(0));
}

#[test]
fn an_endless_loop_can_be_cancelled() {
    for engine in both() {
        let program = compiled(&engine, |g| {
            let x = g.input("x", DType::I32, [1]);
            g.output("y", g.while_loop(x, |x| x.greater(0), |x| x % 7 + 1));
        });
        assert_eq!(ints(&program, &[0]), Ok(vec![0]));
        let limited =
            program.with_cancellation(Cancellation::new().timeout(Duration::from_secs(1)));
        assert_eq!(ints(&limited, &[1]), Err(Error::DeadlinePassed));
    }
}

#[test]
fn a_body_takes_adopted_kernels_and_is_seen_in_each_trip() {
    let (engine, g, seen) = (cpu(), Graph::new(), Arc::new(AtomicUsize::new(0)));
    let pattern = Pattern::new(|[a, b]| a * b).unwrap();
    let kernel = Kernel::cpu("times", pattern, |call| {
        let operands = call.input::<i32>(0).iter().zip(call.input::<i32>(1));
        call.output(0).iter_mut().zip(operands).for_each(|(y, (a, b))| *y = a.wrapping_mul(*b));
    });
    engine.adopt(kernel.gate(Gate::dtype(DType::I32)).pinned()).unwrap();
    let x = g.input("x", DType::I32, [2]);
    g.output("y", g.repeat(5, x, |_, power| power * x));
    let count = Arc::clone(&seen);
    let observer =
        Observer::new(move |own| _ = count.fetch_add((own.kernel == "times").into(), Relaxed));
    let program = engine.compile_with(&g, ProgramOptions::new().observer(observer)).unwrap();
    assert_eq!(ints(&program, &[2, -3]), Ok(vec![64, 729]));
    assert_eq!(seen.load(Relaxed), 5);
}

#[test]
fn sizes_come_from_data() {
    for engine in both() {
        let program = compiled(&engine, positives);
        assert_eq!(ints(&program, &[3, 0, -1, 4]), Ok(vec![6, 8]));
        assert_eq!(ints(&program, &[0, -1]), Ok(vec![]));
        assert_eq!(ints(&program, &[]), Ok(vec![]));
        let repeated = compiled(&engine, |g| {
            let x = g.input("x", DType::I32, shape!["n"]);
            g.output("y", x.repeat_each(0, x));
        });
        assert_eq!(ints(&repeated, &[0, 2, 0, 1, 3, 0]), Ok(vec![2, 2, 1, 3, 3, 3]));
        assert_says(ints(&repeated, &[5, -2]), "is negative: -2");
        assert_says(ints(&repeated, &[i32::MAX, i32::MAX, 4]), "too large");
        let places = compiled(&engine, |g| {
            g.output("y", g.input("x", DType::I32, [6]).reshape([2, 3]).nonzero().cast(DType::I32));
        });
        assert_eq!(ints(&places, &[0, 5, 0, -1, 0, 2]), Ok(vec![0, 1, 1, 0, 1, 2]));
        let range = compiled(&engine, |g| {
            let x = g.input("x", DType::I32, [3]);
            let [start, end, step] = [0, 1, 2].map(|at| x.slice(0, at, 1));
            g.output("y", g.range(start, end, step));
        });
        assert_eq!(ints(&range, &[1, 8, 3]), Ok(vec![1, 4, 7]));
        assert_eq!(ints(&range, &[4, -2, -3]), Ok(vec![4, 1]));
        assert_eq!(ints(&range, &[4, 3, 2]), Ok(vec![]));
    }
}

#[test]
fn a_slice_must_fit_a_size_from_data() {
    let (program, mut y) = (compiled(&cpu(), positives), [0; 2]);
    let x = |x: [i32; 3]| [("x", Tensor::from(x.to_vec()))];
    program.run_into(x([1, 0, 2]), [("y", &mut y[..])]).unwrap();
    assert_eq!(y, [2, 4]);
    assert_says(program.run_into(x([1, 1, 2]), [("y", &mut y[..])]), "must hold 3 of i32");
}

#[test]
fn a_warm_up_reaches_bounded_sizes_and_its_plans_can_be_pinned() {
    let (engine, g) = (cpu(), Graph::new());
    positives(&g);
    let program = engine.compile_with(&g, ProgramOptions::new().range("n", 1..=8)).unwrap();
    program.warm_up().unwrap();
    let plans = program.pin_plans().unwrap().to_string().parse().unwrap();
    let pinned = engine.compile_with(&g, ProgramOptions::new().pinned_plans(plans)).unwrap();
    let before = engine.statistics();
    for (length, kept) in (1..=8).flat_map(|length| (0..=length).map(move |kept| (length, kept))) {
        let x = Vec::from_iter((0..length).map(|at| i32::from(at < kept)));
        assert_eq!([ints(&program, &x), ints(&pinned, &x)], [Ok(vec![2; kept]), Ok(vec![2; kept])]);
    }
    assert_eq!(engine.statistics(), before);
    assert!(program.explain().unwrap().plan.unwrap().steps.contains("sizes in r"));
}

#[test]
fn a_value_cannot_leave_its_body_and_a_carried_type_cannot_change() {
    let g = Graph::new();
    let (x, mut inner) = (g.input("x", DType::F32, [2]), None);
    let _ = g.repeat(2, x, |_, x| *inner.insert(x + 1));
    g.output("y", inner.unwrap() * 2);
    assert_says(g.check(), "is used outside it");

    let g = Graph::new();
    g.output("y", g.repeat(2, g.input("x", DType::F32, [2]), |_, x| x.sum(0)));
    assert_says(g.check(), "a carried value is f32[2], but it becomes f32[1]");

    let (g, doubled) = (Graph::new(), std::cell::OnceCell::new());
    let _ = g.while_loop(
        g.scalar(DType::F32, 1),
        |x| doubled.get_or_init(|| x * 2).less(40),
        |x| x + *doubled.get().unwrap(),
    );
    assert_says(g.check(), "is used outside it");
}

#[test]
fn a_session_writes_its_cache_in_place_and_a_failed_step_is_undone() {
    for engine in both() {
        let g = Graph::new();
        let (cache, at) = (g.state("cache", DType::I32, [64]), g.input("at", DType::I32, [2]));
        let [write, read] = [0, 1].map(|which| at.slice(0, which, 1));
        let next = cache.update_slice(0, write + 10, write.squeeze(0));
        g.update(cache, next);
        g.output("y", g.if_else(next.sum(0).greater(0), || next.gather(0, read), || read));
        let copies = Arc::new(AtomicUsize::new(0));
        let count = Arc::clone(&copies);
        let observer =
            Observer::new(move |own| _ = count.fetch_add((own.ops == "copy").into(), Relaxed));
        let program = engine.compile_with(&g, ProgramOptions::new().observer(observer)).unwrap();
        let mut session = program.session(NO_INPUTS).unwrap();
        let mut step = |at: [i32; 2]| -> Result<i32, Error> {
            Ok(session.run([("at", Tensor::from(at.to_vec()))])?["y"].as_slice::<i32>()?[0])
        };
        assert_eq!([step([1, 1]), step([2, 1])], [Ok(11), Ok(11)]);
        assert_eq!(copies.load(Relaxed), 0);
        assert_says(step([3, 64]), "out of range");
        assert_eq!([step([4, 3]), step([5, 2])], [Ok(0), Ok(12)]);
    }
}
