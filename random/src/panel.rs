//! What the results of a run should be.

use pleach_graph::reference::{Judge, Report, evaluate};
use pleach_graph::{Dag, Tensor};

use super::Run;

/// What is wrong.
pub type Failure = Box<dyn std::error::Error>;

/// What a check found: the verdicts, or what is wrong.
pub type Outcome = Result<Report, Failure>;

impl Run {
    /// The reference results of `dag` for this run.
    pub fn reference(&self, dag: &Dag) -> Vec<Tensor> {
        evaluate(dag, &self.inputs, &self.sizes).unwrap()
    }
}

/// Judges many results of one run. Those with the same bits as earlier ones are not judged again.
pub struct Panel {
    judge: Judge,
    passed: Vec<Vec<Tensor>>,
}

impl Panel {
    /// # Panics
    /// If `run` is not one of `dag`.
    pub fn new(dag: &Dag, run: &Run) -> Self {
        Self { judge: Judge::new(dag, &run.inputs, &run.sizes).unwrap(), passed: Vec::new() }
    }

    /// Holds the outputs, and then the next values of the state, to the judge.
    pub fn check(&mut self, results: Vec<Tensor>) -> Outcome {
        if self.passed.contains(&results) {
            return Ok(Report::default());
        }
        let report = self.judge.check(&results)?;
        self.passed.push(results);
        Ok(report)
    }
}
