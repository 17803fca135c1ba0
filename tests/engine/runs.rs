//! What a run takes and gives, and the memory that it works in.

use pleach::{
    DType, Engine, Error, Fusion, Graph, Opaque, Placement, Program, ProgramOptions, Tensor,
    TuningMode, shape,
};
use rayon::prelude::*;

use crate::{assert_right, wave};

fn engine() -> Engine {
    let builder = Engine::builder().placement(Placement::Cpu).tuning(TuningMode::Off);
    builder.memory_checks(false, true).build().unwrap()
}

fn unfused(graph: &Graph) -> Program {
    engine().compile_with(graph, ProgramOptions::new().fusion(Fusion::Off)).unwrap()
}

#[test]
fn a_bad_input_is_named() {
    let g = Graph::new();
    g.output(
        "y",
        g.input("a", DType::F32, shape!["n", 2]) + g.input("b", DType::F32, shape!["n", 1]),
    );
    let program = engine().compile(&g).unwrap();
    let (a, b) = (wave(&[3, 2]), wave(&[3, 1]));
    let refusal =
        |inputs: &[(&str, &Tensor)]| program.run(inputs.iter().copied()).unwrap_err().to_string();
    assert_eq!(refusal(&[("a", &a)]), "the input \"b\" (f32[n, 1]) is missing");
    assert_eq!(refusal(&[("c", &a)]), "there is no input \"c\"; the inputs are [\"a\", \"b\"]");
    assert_eq!(refusal(&[("a", &a), ("a", &a)]), "the input \"a\" is given twice");
    assert_eq!(
        refusal(&[("a", &a), ("b", &wave(&[4, 1]))]),
        "the input \"b\" must be f32[n, 1] with n = 3, not f32[4, 1]"
    );
    assert!(refusal(&[("a", &Tensor::from(vec![1_i32])), ("b", &b)]).ends_with("not i32[1]"));
    assert_eq!(program.prepare(&[]).unwrap_err().to_string(), "the dimension \"n\" needs a value");
    assert!(matches!(program.prepare(&[("n", 1 << 31)]), Err(Error::TooLarge(_))));
}

#[test]
fn a_view_whose_positions_would_wrap_is_refused() {
    let g = Graph::new();
    let n = g.input("x", DType::F32, shape!["n"]).dim(0);
    let flat = g.iota(&n).broadcast([&n, &n]).reshape([&n * &n]);
    g.output("y", flat.slice(0, &n * &n - 4, 4));
    let program = engine().compile(&g).unwrap();
    // The two are in one bucket, so only the first is checked against the reference.
    assert_eq!(program.run([("x", wave(&[40_000]))]).unwrap()["y"].get(3).to_f64(), 39_999.0);
    assert!(matches!(program.run([("x", wave(&[60_000]))]), Err(Error::TooLarge(_))));
}

#[test]
fn a_concatenation_whose_positions_would_wrap_is_refused() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape!["n"]);
    let square = x.dim(0) * x.dim(0);
    let whole = g.concat(&[g.constant(3.0_f32).broadcast([&square]), x], 0);
    g.output("y", whole.slice(0, &square - 2, 4));
    let program = engine().compile(&g).unwrap();
    assert_eq!(program.run([("x", wave(&[40_000]))]).unwrap()["y"].get(1).to_f64(), 3.0);
    let refusal = program.run([("x", wave(&[65_536]))]).unwrap_err().to_string();
    assert!(refusal.contains("too large"), "{refusal}");
}

#[test]
fn outputs_may_be_inputs_constants_reshapes_or_each_other() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, [2, 3]);
    let y = x.exp();
    for (name, value) in [
        ("x", x),
        ("flat x", x.reshape([6])),
        ("c", g.constant(wave(&[4]))),
        ("y", y),
        ("again", y),
        ("flat y", y.reshape([3, 2])),
    ] {
        g.output(name, value);
    }
    assert_right(&engine().compile(&g).unwrap(), &g);
}

#[test]
fn a_later_run_leaves_earlier_outputs_alone() {
    let g = Graph::new();
    g.output("y", g.input("x", DType::F32, [1]) * 2.0 + 1.0);
    let program = unfused(&g);
    let outputs = [1.0_f32, 2.0, 3.0].map(|x| program.run([("x", Tensor::from(vec![x]))]).unwrap());
    assert_eq!(outputs.map(|outputs| outputs["y"].get(0).to_f64()), [3.0, 5.0, 7.0]);
}

#[test]
fn buffers_are_reused_once_they_are_dead_and_no_sooner() {
    let g = Graph::new();
    let early = g.input("x", DType::F32, [1000]).sin();
    g.output("y", (0..20).fold(early, |x, _| x * 0.5 + 0.25) + early);
    let program = unfused(&g);
    assert_right(&program, &g);
    let plan = program.explain().unwrap().plan.unwrap();
    assert_eq!((plan.launches, plan.peak_bytes), (42, 4 * 4000));
}

#[test]
fn a_slice_is_written_in_place_only_over_what_nothing_reads_later() {
    let launches = |keep_base: bool| {
        let g = Graph::new();
        let base = g.input("x", DType::F32, [40]).sin();
        let updated = base.update_slice(
            0,
            g.input("patch", DType::F32, [5]),
            g.constant(Tensor::scalar(7_i64)),
        );
        g.output("y", if keep_base { updated + base } else { -updated });
        let program = engine().compile(&g).unwrap();
        assert_right(&program, &g);
        program.explain().unwrap().plan.unwrap().launches
    };
    assert_eq!((launches(false), launches(true)), (3, 4));
}

#[test]
fn a_bad_index_fails_that_run_alone() {
    let g = Graph::new();
    g.output("y", g.constant(vec![1.0_f32, 2.0, 3.0]).gather(0, g.input("i", DType::I64, [1])));
    let program = engine().compile(&g).unwrap();
    let run = |index: i64| {
        program.run([("i", Tensor::from(vec![index]))]).map(|outputs| outputs["y"].get(0).to_f64())
    };
    assert!(matches!(run(3), Err(Error::IndexOutOfRange { positions: 3, .. })));
    assert_eq!(run(-1), Ok(3.0));
}

#[test]
fn an_opaque_op_runs_its_reference_between_kernels() {
    let same_type = |types: &[pleach::Type]| Ok(types[0].clone());
    let graph_with = |op: &Opaque| {
        let g = Graph::new();
        let inner = g.opaque(op, &[-g.input("x", DType::F32, [9])]);
        g.output("inner", inner);
        g.output("y", (inner * 2.0).sin() + 1.0);
        g
    };
    let graph = graph_with(&Opaque::new("same", same_type, |operands| Ok(operands[0].clone())));
    assert_right(&unfused(&graph), &graph);
    let panicky = graph_with(&Opaque::new("panicky", same_type, |_| panic!("on purpose")));
    let message = unfused(&panicky).run([("x", wave(&[9]))]).unwrap_err().to_string();
    assert!(message.contains("panicky") && message.contains("on purpose"), "{message}");
}

#[test]
fn first_runs_from_the_engines_own_thread_pool_do_not_deadlock() {
    let pool = std::sync::Arc::new(rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap());
    let engine =
        Engine::builder().placement(Placement::Cpu).thread_pool(pool.clone()).build().unwrap();
    let g = Graph::new();
    g.output("y", g.input("x", DType::F32, shape!["n"]).exp() * 0.0 + 1.0);
    let program = engine.compile(&g).unwrap();
    let ones = |length: usize| {
        program.run([("x", wave(&[length]))]).unwrap()["y"] == Tensor::from(vec![1.0_f32; length])
    };
    assert!(pool.install(|| (1..17).into_par_iter().all(|i| ones(i * 3000))));
}

#[test]
fn memory_is_recorded_under_a_label() {
    let (engine, g) = (engine(), Graph::new());
    g.output("y", -g.input("x", DType::F32, [1 << 18]));
    let program = engine.compile(&g).unwrap();
    program.prepare(&[]).unwrap();
    engine.record_memory("prepared");
    let _outputs = program.run([("x", wave(&[1 << 18]))]).unwrap();
    engine.record_memory("run");
    let held = program
        .explain()
        .unwrap()
        .memory
        .into_iter()
        .map(|record| (record.label, record.in_use >> 20));
    assert_eq!(held.collect::<Vec<_>>(), [("prepared".into(), 0), ("run".into(), 1)]);
}
