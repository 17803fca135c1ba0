//! The chosen arms of all sites, joined into one list of tasks over numbered values.

use std::ops::Range;
use std::sync::Arc;

use pleach_graph::{GraphError, Tensor, Type};

use crate::flow::Wire;
use crate::program::state_positions;
use crate::select::{Choice, Means, Pick};
use crate::site::Optimized;

pub(super) enum Source {
    Input,
    Constant(Tensor),
    Made { task: usize, ty: Type },
}

pub(super) struct Task {
    pub(super) site: usize,
    pub(super) pick: Arc<Pick>,
    /// A value for each input of the pick's structure.
    pub(super) inputs: Vec<usize>,
    pub(super) outputs: Range<usize>,
}

pub(super) struct Tasks {
    pub(super) list: Vec<Task>,
    /// The inputs come first.
    pub(super) values: Vec<Source>,
    pub(super) results: Vec<usize>,
    /// The inputs that are state.
    pub(super) states: Vec<usize>,
}

impl Tasks {
    pub(super) fn new(optimized: &Optimized, choices: &[Choice]) -> Result<Self, GraphError> {
        let inputs: Vec<usize> = (0..optimized.dag.inputs().len()).collect();
        let values = inputs.iter().map(|_| Source::Input).collect();
        let states = state_positions(&optimized.dag);
        let mut tasks = Self { list: Vec::new(), values, results: Vec::new(), states };
        let mut made = Vec::with_capacity(optimized.sites.made());
        for (site, (step, choice)) in optimized.sites.steps.iter().zip(choices).enumerate() {
            let operands = tasks.values_on(&step.inputs, &inputs, &made);
            let pieces = step.work.pieces(choice.arm(), &optimized.structures)?;
            let mut made_here = Vec::with_capacity(pieces.made());
            for (piece, pick) in pieces.steps.iter().zip(choice.decision().picks()) {
                let inputs = tasks.values_on(&piece.inputs, &operands, &made_here);
                let (task, first) = (tasks.list.len(), tasks.values.len());
                tasks.values.extend(
                    piece.work.output_types().map(|ty| Source::Made { task, ty: ty.clone() }),
                );
                let outputs = first..tasks.values.len();
                made_here.extend(outputs.clone());
                tasks.list.push(Task { site, pick: Arc::clone(pick), inputs, outputs });
            }
            made.extend(tasks.values_on(&pieces.results, &operands, &made_here));
        }
        tasks.results = tasks.values_on(&optimized.sites.results, &inputs, &made);
        Ok(tasks)
    }

    fn values_on(&mut self, wires: &[Wire], inputs: &[usize], made: &[usize]) -> Vec<usize> {
        let values = wires.iter().map(|wire| match wire {
            Wire::Input(input) => inputs[*input],
            Wire::Made(position) => made[*position],
            Wire::Constant(tensor) => {
                self.values.push(Source::Constant(tensor.clone()));
                self.values.len() - 1
            }
        });
        values.collect()
    }

    /// The tasks of each stage.
    pub(super) fn stages(&self) -> Vec<Range<usize>> {
        let on_host = |task: &Task| matches!(task.pick.means, Means::Host);
        let together =
            |a: &Task, b: &Task| !on_host(a) && !on_host(b) && a.pick.device == b.pick.device;
        let mut start = 0;
        let stages = self.list.chunk_by(together).map(|stage| {
            start += stage.len();
            start - stage.len()..start
        });
        stages.collect()
    }
}
