//! Whole programs through the engine: selection, the memory plan and the executor, with each arm
//! forced in turn, and with the tuner in charge.

use pleach::{
    Engine, EngineBuilder, Error, Graph, Placement, Program, ProgramOptions, Tuning, TuningMode,
};
use pleach_graph::reference::Report;

use crate::hunt::{Outcome, Panel, hunt};
use crate::random::{Case, Run};
use crate::rewrites::ARMS;

/// An engine to which a generated kernel that fails its check is an error.
fn strict(placement: Placement) -> EngineBuilder {
    Engine::builder().placement(placement).strict(true)
}

fn each_arm() -> Vec<ProgramOptions> {
    (0..ARMS).map(|arm| ProgramOptions::new().forced(arm, arm)).collect()
}

#[test]
fn every_arm_is_right_on_the_cpu() {
    let engine = strict(Placement::Cpu).memory_checks(false, true).build().unwrap();
    hunt(400, |case| check_programs(&engine, case, each_arm()));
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
    let Some(_) = crate::devices::gpu(false) else { return };
    let engine = strict(Placement::Wgpu).build().unwrap();
    hunt(20, |case| match check_programs(&engine, case, each_arm()) {
        Err(why) if why.to_string().contains("opened without f64") => Ok(Report::default()),
        outcome => outcome,
    });
}

fn check_programs(engine: &Engine, case: &Case, choices: Vec<ProgramOptions>) -> Outcome {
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

fn results(program: &Program, case: &Case, run: &Run) -> Result<Vec<pleach::Tensor>, Error> {
    let outputs = program.run(case.dag.inputs().keys().zip(&run.inputs))?;
    Ok(outputs.iter().chain(outputs.next_state()).map(|(_, tensor)| tensor.clone()).collect())
}
