//! The tasks of a self-test, and how each is done.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use pleach::{Engine, Graph, ProgramOptions};
use pleach_random::{Case, Outcome, Panel, Recipe, Report, minimised};
use serde::{Deserialize, Serialize};

use crate::check;

/// One graph in so many may have control flow.
const CONTROL_PERIOD: u64 = 8;

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// A folder in ONNX's test-data layout.
    Case(PathBuf),
    /// The random graph with this number.
    Graph(u64),
}

#[derive(Serialize, Deserialize)]
pub enum Verdict {
    /// With the elements that were right, and those that the judge could not tell. Cases count none.
    Passed {
        matched: usize,
        ill_conditioned: usize,
    },
    /// It needs `f64`, which is optional on a GPU.
    Skipped,
    Failed(String),
}

impl Task {
    pub fn perform(&self, engine: &Engine) -> Verdict {
        let outcome = match self {
            Self::Case(folder) => match check::check(engine, folder) {
                Ok(()) => Ok(Verdict::Passed { matched: 0, ill_conditioned: 0 }),
                Err(fault) => Err(format!("{fault:#}")),
            },
            &Self::Graph(number) => hunt(engine, number),
        };
        outcome.unwrap_or_else(|fault| {
            if lacks_f64(&fault) { Verdict::Skipped } else { Verdict::Failed(fault) }
        })
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Case(folder) => {
                write!(f, "case {}", folder.file_name().unwrap_or_default().display())
            }
            Self::Graph(number) => write!(f, "graph {number}"),
        }
    }
}

fn lacks_f64(fault: &str) -> bool {
    fault.contains("opened without f64")
}

/// Runs a random graph as the cost model would, and by some other arm and schedule. One that fails is
/// cut down.
fn hunt(engine: &Engine, number: u64) -> Result<Verdict, String> {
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
        Ok(report) => {
            Ok(Verdict::Passed { matched: report.matched, ill_conditioned: report.ill_conditioned })
        }
        Err(fault) if lacks_f64(&fault) => Err(fault),
        Err(fault) => {
            let own_fault = |case: &Case| attempt(case).err().filter(|fault| !lacks_f64(fault));
            let case = minimised(case, |smaller| own_fault(smaller).is_some());
            Err(format!("{}\n{case}", own_fault(&case).unwrap_or(fault)))
        }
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
