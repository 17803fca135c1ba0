//! One numbered graph, run on an engine and held to the judge.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pleach::{Engine, Graph, ProgramOptions};

use crate::{Case, Outcome, Panel, Recipe, Report, minimised};

/// One graph in so many may have control flow.
const CONTROL_PERIOD: u64 = 8;

/// Whether this is why a device refused a graph. A GPU need not have `f64`.
pub fn lacks_f64(fault: &str) -> bool {
    fault.contains("opened without f64")
}

/// Runs the graph with this `number` as the cost model would, and by some other arm and schedule. One
/// that fails is cut down, and follows its fault.
pub fn try_graph(engine: &Engine, number: u64) -> Result<Report, String> {
    let nesting = if number % CONTROL_PERIOD == CONTROL_PERIOD - 1 { 2 } else { 0 };
    let case = Recipe::numbered(number).nested(nesting).case();
    let mut random = fastrand::Rng::with_seed(number);
    let [arm, schedule] = [(); 2].map(|()| usize::from(random.u8(..)));
    let choices = [ProgramOptions::new(), ProgramOptions::new().forced(arm, schedule)];
    let attempt =
        |case: &Case| match catch_unwind(AssertUnwindSafe(|| judge(engine, case, &choices))) {
            Ok(outcome) => outcome.map_err(|fault| fault.to_string()),
            Err(_) => Err("it panicked".to_owned()),
        };
    match attempt(&case) {
        Err(fault) if !lacks_f64(&fault) => {
            let own_fault = |case: &Case| attempt(case).err().filter(|fault| !lacks_f64(fault));
            let case = minimised(case, |smaller| own_fault(smaller).is_some());
            Err(format!("{}\n{case}", own_fault(&case).unwrap_or(fault)))
        }
        outcome => outcome,
    }
}

fn judge(engine: &Engine, case: &Case, choices: &[ProgramOptions]) -> Outcome {
    let graph = Graph::from(case.dag.clone());
    let programs = choices.iter().map(|options| engine.compile_with(&graph, options.clone()));
    let (programs, mut report) = (programs.collect::<Result<Vec<_>, _>>()?, Report::default());
    for run in &case.runs {
        let mut panel = Panel::new(&case.dag, run);
        for program in &programs {
            let outputs = program.run(case.dag.inputs().keys().zip(&run.inputs))?;
            let results = outputs.iter().chain(outputs.next_state());
            report += panel.check(results.map(|(_, tensor)| tensor.clone()).collect())?;
        }
    }
    Ok(report)
}
