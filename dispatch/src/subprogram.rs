//! Graphs that the engine runs for its own ends: guards, replacements, and the twins of adopted kernels.

use std::sync::Arc;

use pleach_graph::{Dag, Sizes, Tensor};
use pleach_plan::{
    Budget, Data, Device, Executor, Overwriting, Plan, Run, RunError, Tasks, lay_out,
};

use crate::{Compiler, Context, Dispatcher, Interrupt, PlanningError, Settings, Table};

/// A graph on one device, by generated kernels and the cost model alone.
pub struct Subprogram(Arc<Plan>);

impl Subprogram {
    /// One that suits `sizes`, and is right at any others.
    pub fn new(
        dispatcher: &Arc<Dispatcher>,
        dag: &Dag,
        device: &Device,
        sizes: &Sizes,
    ) -> Result<Self, PlanningError> {
        let compiler = Compiler::new(dispatcher, Settings::default());
        let rewrite = compiler.rewrite(dag, &Table::default())?;
        let context = Context::new(&compiler, &rewrite, sizes, Interrupt::NEVER)?;
        let mut arms = Vec::new();
        for region in rewrite.regions.iter() {
            let arm = context.arms_in_order(region)[0];
            let calls = region.calls(arm)?.nodes.iter();
            let kernels = calls.map(|call| context.untuned(&call.work, device));
            arms.push((arm, kernels.collect::<Result<_, _>>()?));
        }
        let tasks = Tasks::new(&rewrite.regions, arms.into_iter())?;
        Ok(Self(
            lay_out(&tasks, &compiler.weights, &Arc::default(), sizes, Overwriting::Never)?.into(),
        ))
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.0
    }

    /// What runs it, and keeps its working memory from one run to the next.
    pub fn runner(&self) -> Runner {
        Runner(Executor::new(Arc::clone(&self.0), Default::default(), &Budget::new(None)))
    }
}

/// Runs a [`Subprogram`].
pub struct Runner(Executor);

impl Runner {
    /// The results on `inputs`, each in some shape that has its elements.
    pub fn run(&self, mut run: Run<'_>, inputs: &[Data]) -> Result<Vec<Tensor>, RunError> {
        let mut results = Vec::new();
        let mut take = |data: &Data| data.to_host().map(|tensor| results.push(tensor));
        self.0.with_workspace(|workspace| workspace.run(&mut run, inputs, &mut take))?;
        Ok(results)
    }
}
