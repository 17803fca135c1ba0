//! Whole programs through the engine: selection, the memory plan and the executor, with each arm
//! forced in turn, and with the tuner in charge.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use pleach::{
    DType, Engine, EngineBuilder, Error, Gate, Graph, Kernel, Pattern, Placement, Program,
    ProgramOptions, Scalar, Session, Tensor, Tuning, TuningMode,
};
use pleach_graph::reference::{Judge, JudgeError, Report, evaluate};
use pleach_graph::{Dag, Op};
use pleach_random::{Case, Failure, Outcome, Panel, Run};

use crate::hunt::{hunt, hunt_among, hunt_control};
use crate::rewrites::ARMS;

/// An engine to which a generated kernel that fails its check is an error.
pub fn strict(placement: Placement) -> EngineBuilder {
    Engine::builder().placement(placement).strict(true)
}

pub fn each_arm() -> Vec<ProgramOptions> {
    (0..ARMS).map(|arm| ProgramOptions::new().forced(arm, arm)).collect()
}

#[test]
fn every_arm_is_right_on_the_cpu() {
    let engine = strict(Placement::Cpu).memory_checks(false, true).build().unwrap();
    hunt(300, |case| check_programs(&engine, case, each_arm()));
}

/// A few of the cuts and schedules that only a search tries, which differ from graph to graph.
fn some_searched(case: &Case) -> Vec<ProgramOptions> {
    let mut random = fastrand::Rng::with_seed(case.dag.to_string().bytes().map(u64::from).sum());
    let options = |_| ProgramOptions::new().forced_widely(random.usize(..), random.usize(..));
    (0..3).map(options).collect()
}

#[test]
fn what_a_search_may_try_is_right_on_the_cpu() {
    let engine = strict(Placement::Cpu).memory_checks(true, true).build().unwrap();
    hunt(150, |case| check_programs(&engine, case, some_searched(case)));
}

#[test]
fn the_tuner_finds_no_fault_on_the_cpu() {
    let engine = strict(Placement::Cpu).memory_checks(true, true).build().unwrap();
    let tuning = Tuning::new(TuningMode::Blocking).samples(1, 1).exhaustive(true);
    hunt(40, |case| {
        check_programs(&engine, case, vec![ProgramOptions::new().tuning(tuning.clone())])
    });
}

#[cfg(feature = "wgpu")]
#[test]
fn every_arm_is_right_on_a_gpu() {
    hunt_on_a_gpu(|_| each_arm());
}

#[cfg(feature = "wgpu")]
#[test]
fn what_a_search_may_try_is_right_on_a_gpu() {
    hunt_on_a_gpu(some_searched);
}

#[cfg(feature = "wgpu")]
fn hunt_on_a_gpu(options: fn(&Case) -> Vec<ProgramOptions>) {
    let Some(_) = crate::devices::gpu(false) else { return };
    let engine = strict(Placement::Wgpu).build().unwrap();
    hunt(20, |case| check_on_gpu(&engine, case, options(case)));
}

#[cfg(feature = "wgpu")]
fn check_on_gpu(engine: &Engine, case: &Case, choices: Vec<ProgramOptions>) -> Outcome {
    match check_programs(engine, case, choices) {
        Err(why) if why.to_string().contains("opened without f64") => Ok(Report::default()),
        outcome => outcome,
    }
}

#[test]
fn control_flow_is_right_on_the_cpu() {
    let engine = strict(Placement::Cpu).memory_checks(false, true).build().unwrap();
    hunt_control(200, |case| {
        if case.dag.to_string().parse::<Dag>()? != case.dag {
            return Err("it does not parse back".into());
        }
        let mut report = check_programs(&engine, case, each_arm())?;
        report += Panel::new(&case.dag, &case.runs[0]).check(case.runs[0].reference(&case.dag))?;
        report += check_session(&engine, case)?;
        Ok(report)
    });
}

#[cfg(feature = "wgpu")]
#[test]
fn control_flow_is_right_on_a_gpu() {
    let Some(_) = crate::devices::gpu(false) else { return };
    let engine = strict(Placement::Wgpu).build().unwrap();
    let one_arm = |case: &Case| vec![ProgramOptions::new().forced(case.dag.len(), 0)];
    hunt_control(20, |case| check_on_gpu(&engine, case, one_arm(case)));
}

#[test]
fn sessions_carry_state_from_step_to_step() {
    let engine = strict(Placement::Cpu).memory_checks(false, true).build().unwrap();
    hunt_among(200, |case| !case.dag.updates().is_empty(), |case| check_session(&engine, case));
}

#[test]
fn an_index_out_of_range_fails_the_run_and_touches_nothing() {
    let engine = strict(Placement::Cpu).memory_checks(true, true).build().unwrap();
    let has_indices = |case: &Case| index_input(&case.dag).is_some();
    hunt_among(300, has_indices, |case| check_bad_index(&engine, case));
}

#[test]
fn adopted_kernels_are_right_wherever_they_match() {
    type Function = fn(f32, f32) -> f32;
    let engine = strict(Placement::Cpu).memory_checks(false, true).build().unwrap();
    let calls = Arc::new(AtomicUsize::new(0));
    let kernels: [(_, Function); 3] = [
        (Pattern::new(|[a, b]| (a - b).exp()), |a, b| (a - b).exp()),
        (Pattern::new(|[a, b]| a - b), |a, b| a - b),
        (Pattern::new(|[a, b]| a.less(b).select(a, b)), |a, b| if a < b { a } else { b }),
    ];
    for (nth, (pattern, function)) in kernels.into_iter().enumerate() {
        let calls = calls.clone();
        let kernel = Kernel::cpu(&format!("kernel{nth}"), pattern.unwrap(), move |call| {
            calls.fetch_add(1, Ordering::Relaxed);
            let operands = call.input::<f32>(0).iter().zip(call.input::<f32>(1));
            for (y, (&a, &b)) in call.output::<f32>(0).iter_mut().zip(operands) {
                *y = function(a, b);
            }
        });
        engine.adopt(kernel.gate(Gate::dtype(DType::F32))).unwrap();
    }
    calls.store(0, Ordering::Relaxed);
    let subtracts = |case: &Case| case.dag.nodes().any(|(_, node)| node.op.name() == "sub");
    // A first run's brief tuning would cut the check of a large kernel short.
    let untuned = ProgramOptions::new().tuning(Tuning::new(TuningMode::Off));
    let more_arms = || (0..2 * ARMS).map(|arm| untuned.clone().forced(arm, 0)).collect();
    hunt_among(60, subtracts, |case| check_programs(&engine, case, more_arms()));
    assert!(calls.load(Ordering::Relaxed) > 0);
}

/// Values of two named sizes take turns in the same buffers, and then the lesser one grows.
#[test]
fn a_shared_buffer_fits_whichever_value_is_larger() {
    let graph = Graph::new();
    let [a, b] = ["n", "m"].map(|name| graph.input(name, DType::F32, [name]));
    graph.output("y", [a, b, a, b].into_iter().fold(a.sum(0), |y, x| (x + y).tanh().abs().max(0)));
    let run = |n: usize, m: usize| Run {
        sizes: [("n", n as i64), ("m", m as i64)].into_iter().collect(),
        inputs: [n, m].map(|size| Tensor::from_fn(&[size], |i| i as f32 / 1e4)).into(),
    };
    let case = Case { dag: graph.finish().unwrap(), runs: vec![run(100, 90), run(70, 125)] };
    let engine = strict(Placement::Cpu).memory_checks(true, true).build().unwrap();
    assert!(check_programs(&engine, &case, each_arm()).unwrap().matched >= 2);
}

/// Past 2048, adding 1 to an `f16` changes nothing.
#[test]
fn a_scatter_into_state_sums_16_bit_floats_in_f32() {
    let text = "input counts: f16[5000] input at: i32[6000]
        update counts = scatter(counts, at, broadcast(f16[] {1}, shape=[6000]), op=sum)
        output y = counts";
    let counts = Tensor::from_scalars(DType::F16, &[5000], |_| Scalar::Int(0));
    let run =
        Run { sizes: Default::default(), inputs: vec![counts, Tensor::from_fn(&[6000], |_| 7)] };
    let engine = strict(Placement::Cpu).memory_checks(true, true).build().unwrap();
    let case = Case { dag: text.parse().unwrap(), runs: vec![run] };
    assert_eq!(check_session(&engine, &case).unwrap().ill_conditioned, 0);
}

/// Judges each of a few steps from the state that the session had before it.
fn check_session(engine: &Engine, case: &Case) -> Outcome {
    const STEPS: usize = 3;
    let (dag, mut run, mut report) = (&case.dag, case.runs[0].clone(), Report::default());
    let options = ProgramOptions::new().forced(dag.len(), 0);
    let program = engine.compile_with(&Graph::from(dag.clone()), options)?;
    let mut session = program.session(dag.inputs().keys().zip(&run.inputs))?;
    let position = |id| dag.inputs().values().position(|&input| input == id).unwrap();
    let states: Vec<_> = dag.updates().iter().map(|update| position(update.state)).collect();
    let read = |session: &Session| -> Result<Vec<Tensor>, Failure> {
        let outputs = dag.outputs().keys().map(|name| session.output(name));
        let states = states.iter().map(|&state| session.state(&dag.inputs().keys()[state]));
        outputs.chain(states).map(|tensor| Ok(copy(&tensor?.to_host()?))).collect()
    };
    let mut results = Vec::new();
    for step in 0..STEPS {
        session.step(1)?;
        results = read(&session)?;
        let judged = Panel::new(dag, &run).check(results.clone());
        report += judged.map_err(|why| format!("step {step}: {why}"))?;
        for (&state, next) in states.iter().zip(&results[dag.outputs().len()..]) {
            run.inputs[state] = next.clone();
        }
    }
    session.reset();
    session.step(STEPS)?;
    if read(&session)? != results {
        return Err("steps taken at once give other bits than steps taken singly".into());
    }
    Ok(report)
}

/// Holding on to a session's own buffer would stop it from writing there.
fn copy(tensor: &Tensor) -> Tensor {
    Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes()).unwrap()
}

/// The position of an input that an op takes as its indices.
fn index_input(dag: &Dag) -> Option<usize> {
    dag.nodes().find_map(|(_, node)| {
        let indices = match node.op {
            Op::Gather { .. } | Op::Scatter { .. } => node.args[1],
            Op::UpdateSlice { .. } => node.args[2],
            _ => return None,
        };
        dag.inputs().values().position(|&input| input == indices)
    })
}

/// A bad index may go unnoticed only if no result depends on it.
fn check_bad_index(engine: &Engine, case: &Case) -> Outcome {
    let Some(input) = index_input(&case.dag) else { return Ok(Report::default()) };
    let (mut report, good) = (Report::default(), &case.runs[0].inputs[input]);
    let (least, greatest) = good.dtype().integer_range().unwrap();
    for (arm, bad) in
        [greatest, least, greatest.min(1 << 32), greatest.min(200_000)].into_iter().enumerate()
    {
        let mut run = case.runs[0].clone();
        let element = |i| if i + 1 == good.len() { Scalar::Int(bad) } else { good.get(i) };
        run.inputs[input] = Tensor::from_scalars(good.dtype(), good.shape(), element);
        let options = ProgramOptions::new().forced(arm, arm);
        let program = engine.compile_with(&Graph::from(case.dag.clone()), options)?;
        match results(&program, case, &run) {
            Ok(results) => match Judge::new(&case.dag, &run.inputs, &run.sizes)?.check(&results) {
                Err(JudgeError::Graph(why)) => return Err(format!("it missed: {why}").into()),
                judged => report += judged?,
            },
            Err(Error::IndexOutOfRange { .. }) if is_refused(&case.dag, &run) => {}
            Err(other) => return Err(format!("with the index {bad}: {other}").into()),
        }
        report +=
            Panel::new(&case.dag, &case.runs[0]).check(results(&program, case, &case.runs[0])?)?;
    }
    Ok(report)
}

fn is_refused(dag: &Dag, run: &Run) -> bool {
    evaluate(dag, &run.inputs, &run.sizes).is_err()
}

pub fn check_programs(engine: &Engine, case: &Case, choices: Vec<ProgramOptions>) -> Outcome {
    let graph = Graph::from(case.dag.clone());
    let mut panels: Vec<_> = case.runs.iter().map(|run| Panel::new(&case.dag, run)).collect();
    let mut report = Report::default();
    for (nth, options) in choices.into_iter().enumerate() {
        let mut check = || -> Outcome {
            let program = engine.compile_with(&graph, options.clone())?;
            let first = results(&program, case, &case.runs[0])?;
            let mut report = Report::default();
            for (run, panel) in case.runs.iter().zip(&mut panels).rev() {
                report += panel.check(results(&program, case, run)?)?;
            }
            report += panels[0].check(first)?;
            Ok(report)
        };
        report += check().map_err(|why| format!("choice {nth}: {why}"))?;
    }
    Ok(report)
}

pub fn results(program: &Program, case: &Case, run: &Run) -> Result<Vec<Tensor>, Error> {
    let outputs = program.run(case.dag.inputs().keys().zip(&run.inputs))?;
    Ok(outputs.iter().chain(outputs.next_state()).map(|(_, tensor)| tensor.clone()).collect())
}
