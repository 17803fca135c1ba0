//! The tuner's rules that reach beyond one race.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pleach::DeviceKind::Cpu;
use pleach::explain::{Outcome, Stop};
use pleach::{
    Clock, DType, Error, Graph, Observer, ProgramOptions, Records, Tuning, TuningMode, shape,
};
use pleach_dispatch::{Cache, Dispatcher, Settings};
use pleach_kernel::Kernel;

use crate::fake::{Fake, blocking, engine, negations, prepared, winners};
use crate::{assert_right, wave};

/// The faulty candidates are the quickest.
fn by_name(_: &Kernel, name: &str) -> f64 {
    match name {
        "slow" => 9e6,
        "quick" => 5e6,
        _ => 1.0,
    }
}

/// The cost model's choice is slow, and a wrong candidate is the quickest.
fn field() -> Fake {
    Fake::new(Cpu, &["slow", "short", "quick"], by_name)
}

#[test]
fn faulty_candidates_are_dropped_and_harm_nothing() {
    let fake =
        Fake::new(Cpu, &["idle", "short", "panics", "refuses", "slow", "short", "quick"], by_name);
    let graph = negations(&[100_003]);
    let program = prepared(&fake.engine(blocking()), &graph);
    let explanation = program.explain().unwrap();
    let record = explanation.kernels().next().unwrap().record.clone().unwrap();
    let outcomes: Vec<&Outcome> =
        record.candidates.iter().map(|candidate| &candidate.outcome).collect();
    assert!(
        matches!(outcomes[..], [Outcome::Wrong(_), Outcome::Wrong(tail), Outcome::Failed(panic), Outcome::Unsupported(_), Outcome::Lost, Outcome::Wrong(_), Outcome::Won]
            if tail.contains("[100002]") && panic.contains("on purpose")),
        "{outcomes:?}"
    );
    assert_eq!(
        record.winner().unwrap().time.map(|time| (time.ns, time.clock)),
        Some((5e6, Clock::Timestamps))
    );
    assert_right(&program, &graph);
}

#[test]
fn a_strict_engine_fails_on_a_wrong_candidate() {
    let settings = Settings { strict: true, ..Settings::default() };
    let engine = pleach::Engine::from_parts(
        Dispatcher::new(vec![field().source()], Cache::default(), None),
        settings,
        Default::default(),
    );
    let program = engine.compile(&negations(&[99])).unwrap();
    assert!(matches!(program.prepare(&[]), Err(Error::FaultyKernel(_))));
}

#[test]
fn nothing_runs_when_every_candidate_is_wrong() {
    let engine = Fake::new(Cpu, &["idle", "short"], by_name).engine(blocking());
    let program = engine.compile(&negations(&[99])).unwrap();
    let message = program.run([("x0", wave(&[99]))]).unwrap_err().to_string();
    assert!(message.contains("cannot run") && message.contains("wrong"), "{message}");
}

#[test]
fn inputs_are_made_up_in_a_domain_that_gives_finite_results() {
    let g = Graph::new();
    g.output("y", (g.input("x", DType::F32, [999]) - 0.49).log());
    let program = prepared(&field().engine(blocking()), &g);
    assert_eq!(winners(&program), ["quick"]);
}

#[test]
fn no_candidate_wins_on_time_without_a_check() {
    let g = Graph::new();
    g.output("y", (g.input("x", DType::F32, [999]) - 100.0).sqrt());
    let program = prepared(&field().engine(blocking()), &g);
    assert_eq!(winners(&program), ["slow"]);
    let explanation = program.explain().unwrap();
    assert!(matches!(
        explanation.kernels().next().unwrap().record.as_ref().unwrap().stop,
        Stop::Uncheckable(_)
    ));
    assert!(explanation.regions[0].winner().is_none());
}

#[test]
fn equal_regions_are_tuned_once() {
    let engine = field().engine(blocking());
    assert_eq!(winners(&prepared(&engine, &negations(&[50, 50, 50]))), ["quick"; 3]);
    assert_eq!(engine.statistics().measured, 3);
}

#[test]
fn the_budget_goes_to_the_costliest_and_the_rest_is_settled() {
    let (folder, graph) = (tempfile::tempdir().unwrap(), negations(&[10, 100_000, 1000]));
    let with_budget = |budget: Option<Duration>| {
        let cache = Cache::in_folder(folder.path().into(), 1 << 20);
        let engine = engine(vec![field().source()], blocking().budget(budget), cache);
        let explanation = prepared(&engine, &graph).explain().unwrap();
        let mut regions: Vec<_> = explanation.regions.iter().collect();
        regions.sort_by_key(|region| region.outputs[0].len());
        let winners: Vec<_> =
            regions.iter().map(|region| region.kernels().next().unwrap().name.clone()).collect();
        (winners.join(" "), engine.statistics().measured)
    };
    let (nothing, a_moment) = (Some(Duration::ZERO), Some(Duration::from_nanos(1)));
    assert_eq!(with_budget(nothing), ("slow slow slow".into(), 0));
    assert_eq!(with_budget(a_moment), ("slow slow quick".into(), 3));
    assert_eq!(with_budget(a_moment), ("slow slow quick".into(), 0));
    assert_eq!(with_budget(None), ("quick quick quick".into(), 6));
}

#[test]
fn an_arm_whose_floor_is_behind_is_not_run_and_a_faster_one_wins() {
    let g = Graph::new();
    g.output("y", (g.input("x", DType::F32, [100_000]) + 1.0) * 3.0);
    let arm_with = |ns: fn(&Kernel, &str) -> f64| {
        let engine = Fake::new(Cpu, &["idle", "only"], ns).engine(blocking());
        let program = prepared(&engine, &g);
        assert_right(&program, &g);
        (
            program.explain().unwrap().regions[0].choice.as_ref().unwrap().arm,
            engine.statistics().measured,
        )
    };
    // Each kernel's floor is 8 µs.
    assert_eq!(arm_with(|_, _| 9e3), (1, 2));
    assert_eq!(
        arm_with(|kernel, _| if kernel.body.len() > 3 { 30e3 } else { 9e3 }),
        (0, 2 + 4 + 3)
    );
    assert_eq!(arm_with(|kernel, _| if kernel.body.len() > 3 { 19e3 } else { 9e3 }).0, 1);
}

#[test]
fn caches_are_flushed_only_for_weights_that_will_be_cold() {
    let flushes = |width: usize| {
        let (g, fake) = (Graph::new(), Fake::new(Cpu, &["idle", "quick"], by_name));
        g.output(
            "y",
            g.input("x", DType::F32, [1, width]).matmul(g.constant(wave(&[width, width]))),
        );
        let switches = Arc::clone(&fake.switches);
        assert_eq!(winners(&prepared(&fake.engine(blocking()), &g)), ["quick"]);
        switches.flushes.load(SeqCst)
    };
    assert_eq!((flushes(64), flushes(600)), (0, 3));
}

#[test]
fn with_tuning_off_the_cache_decides_and_then_the_cost_model() {
    let (engine, graph) = (field().engine(Tuning::new(TuningMode::Off)), negations(&[70]));
    assert_eq!(winners(&prepared(&engine, &graph)), ["slow"]);
    assert_eq!(engine.statistics().measured, 0);
    engine
        .compile_with(&graph, ProgramOptions::new().tuning(TuningMode::Blocking))
        .unwrap()
        .prepare(&[])
        .unwrap();
    assert_eq!(winners(&prepared(&engine, &graph)), ["quick"]);
}

#[test]
fn in_the_background_the_first_run_answers_before_tuning_ends() {
    let (fake, graph) = (field(), negations(&[70]));
    let switches = Arc::clone(&fake.switches);
    let program = fake.engine(Tuning::new(TuningMode::Background)).compile(&graph).unwrap();
    let stopwatch = switches.stopwatch.lock().unwrap();
    assert_right(&program, &graph);
    assert_eq!(winners(&program), ["slow"]);
    drop(stopwatch);
    program.wait_for_tuning();
    assert_eq!(winners(&program), ["quick"]);
    assert_right(&program, &graph);
}

#[test]
fn a_bucket_is_tuned_and_planned_once() {
    let (g, engine) = (Graph::new(), field().engine(blocking()));
    g.output("y", -g.input("x", DType::F32, shape!["n"]));
    let program = engine.compile(&g).unwrap();
    for (length, plans) in [(100, 1), (65, 1), (128, 1), (129, 2), (77, 2)] {
        let y = &program.run([("x", wave(&[length]))]).unwrap()["y"];
        assert_eq!(y.get(length - 1).to_f64(), -wave(&[length]).get(length - 1).to_f64());
        assert_eq!((engine.statistics().planned, engine.statistics().measured), (plans, 3 * plans));
    }
}

#[test]
fn progress_is_reported_only_while_there_is_something_to_tune() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let report = Arc::clone(&seen);
    let engine = field()
        .engine(blocking().progress(move |at| report.lock().unwrap().push((at.done, at.total))));
    (0..2).for_each(|_| drop(prepared(&engine, &negations(&[5, 50]))));
    assert_eq!(*seen.lock().unwrap(), [(0, 2), (1, 2), (2, 2)]);
}

#[test]
fn records_outlive_the_engine_in_the_detail_asked_for() {
    let kept = |records: Records| {
        let folder = tempfile::tempdir().unwrap();
        let explain = |tuning| {
            let engine = engine(
                vec![field().source()],
                tuning,
                Cache::in_folder(folder.path().into(), 1 << 20),
            );
            prepared(&engine, &negations(&[70])).explain().unwrap()
        };
        explain(blocking().records(records));
        let record =
            explain(Tuning::new(TuningMode::Off)).kernels().next().unwrap().record.clone().unwrap();
        assert!(record.duration > Duration::ZERO);
        let names: Vec<_> = record.candidates.iter().map(|candidate| &*candidate.name).collect();
        (names.join(" "), record.winner().unwrap().code.clone())
    };
    assert_eq!(kept(Records::Off), ("short quick".into(), None));
    assert_eq!(kept(Records::Basic), ("slow short quick".into(), None));
    assert_eq!(kept(Records::WithCode).1.as_deref(), Some("takes 5000000 ns"));
}

#[test]
fn an_observer_sees_each_launch_and_one_that_cannot_be_timed_still_runs() {
    let (fake, graph, seen) = (field(), negations(&[5, 50]), Arc::new(Mutex::new(Vec::new())));
    let (switches, report) = (Arc::clone(&fake.switches), Arc::clone(&seen));
    let observer = Observer::new(move |launch| {
        report.lock().unwrap().push((
            launch.region,
            launch.kernel.to_owned(),
            launch.time.map(|time| time.ns),
        ));
    });
    let options = ProgramOptions::new().observer(observer.timed());
    let program = fake.engine(blocking()).compile_with(&graph, options).unwrap();
    program.run([("x0", wave(&[5])), ("x1", wave(&[50]))]).unwrap();
    switches.refuses_timing.store(true, SeqCst);
    assert_right(&program, &graph);
    let launch = |region, time| (region, "quick".to_owned(), time);
    assert_eq!(
        *seen.lock().unwrap(),
        [launch(0, Some(5e6)), launch(1, Some(5e6)), launch(0, None), launch(1, None)]
    );
}
