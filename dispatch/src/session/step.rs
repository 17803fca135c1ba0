//! Stepping. Steps are taken in *batches*, each of which has one plan and is one submit on a GPU.

use super::{Session, Value};
use crate::plan::{Failure, Issue, Plan, Request, Run, Workspace};
use crate::tensor::Data;
use crate::{Cancellation, Error};

/// The most steps in a batch. Estimates for the shortest steps leave out most of their time.
const MAX_BATCH: usize = 256;

impl Session {
    pub(super) fn advance(
        &mut self,
        count: usize,
        cancellation: Option<&Cancellation>,
    ) -> Result<(), Error> {
        let request = self.request.take().map_or_else(|| self.complete(), Ok)?;
        let outcome = self.run_batches(&request, count as u64, cancellation);
        self.request = outcome.is_ok().then_some(request);
        outcome
    }

    fn run_batches(
        &mut self,
        request: &Request,
        count: u64,
        cancellation: Option<&Cancellation>,
    ) -> Result<(), Error> {
        let (program, end) = (self.program.clone(), self.steps.saturating_add(count));
        let (planner, _flight) = (program.planner(), program.board()?);
        while self.steps < end {
            cancellation.map_or(Ok(()), Cancellation::check)?;
            let plan = planner.plan(request, cancellation)?;
            self.move_to(&plan)?;
            let most = (end - self.steps).min(plan.runs_per_submit().clamp(1, MAX_BATCH) as u64);
            let outcome =
                plan.with_workspace(|workspace| self.run_batch(&plan, workspace, request, most));
            self.spares.keep_at_most(planner.signature.result_types.len());
            match outcome {
                Ok(()) => {}
                Err(Failure::Error(error)) => return Err(error),
                Err(Failure::Kernel { entry, cause }) => {
                    planner.dispatcher.quarantine(&entry, &cause);
                    self.complete()?;
                }
            }
            // Steps that a GPU has queued could no longer be stopped.
            if cancellation.is_some() {
                plan.layout.launches().try_for_each(|stage| stage.device.wait())?;
            }
        }
        Ok(())
    }

    /// Puts each value on the device that reads it.
    fn move_to(&mut self, plan: &Plan) -> Result<(), Error> {
        for (input, value) in self.values.iter_mut().enumerate() {
            if let (Value::Held(data), Some(reader)) = (value, plan.layout.reader_of(input))
                && data.device() != Some(reader)
            {
                *data = Data::Device(data.to_device(reader)?);
            }
        }
        Ok(())
    }

    fn run_batch(
        &mut self,
        plan: &Plan,
        workspace: &mut Workspace,
        request: &Request,
        most: u64,
    ) -> Result<(), Failure> {
        self.retire_results();
        // A buffer that another holder dropped would go back to its pool while steps still need it.
        let states = &self.program.planner().signature.states;
        let defers = plan.layout.stages.len() == 1 && states.iter().all(|&i| self.owns(i));
        // After one step the state is the session's own, as a rule.
        let count = if defers { most } else { 1 };
        let outcome = (0..count).try_for_each(|_| self.run_step(plan, workspace, request, defers));
        if let Err(error) = workspace.flush() {
            let states = &self.program.planner().signature.states;
            states.iter().for_each(|&input| self.values[input] = Value::Lost);
            self.results.clear();
            return Err(error.into());
        }
        outcome
    }

    fn run_step(
        &mut self,
        plan: &Plan,
        workspace: &mut Workspace,
        request: &Request,
        defers: bool,
    ) -> Result<(), Failure> {
        self.retire_results();
        let may_overwrite = plan.layout.overwritten_inputs().all(|input| self.owns(input));
        let Self { program, values, results, spares, .. } = self;
        let (signature, sizes) = (&program.planner().signature, &request.sizes);
        let issue = if defers { Issue::Deferred } else { Issue::Now };
        let mut run = Run { issue, may_overwrite, spares: Some(spares), ..Run::new(sizes) };
        let mut take = |data: &Data| {
            results.push(signature.shaped(results.len(), data, sizes)?);
            Ok(())
        };
        let inputs = values.iter().filter_map(Value::data);
        if let Err(failure) = workspace.run(plan, &mut run, inputs, &mut take) {
            if run.has_overwritten {
                plan.layout.overwritten_inputs().for_each(|input| values[input] = Value::Lost);
            }
            results.clear();
            return Err(failure);
        }
        let next = results.drain(signature.results.outputs.len()..);
        for (&input, next) in signature.states.iter().zip(next) {
            if let Value::Held(old) = std::mem::replace(&mut values[input], Value::Held(next)) {
                spares.retire(old);
            }
        }
        self.steps += 1;
        Ok(())
    }

    fn retire_results(&mut self) {
        self.results.drain(..).for_each(|result| self.spares.retire(result));
    }

    /// Whether no one else has the value of `input`.
    fn owns(&self, input: usize) -> bool {
        matches!(&self.values[input], Value::Held(Data::Device(tensor)) if tensor.is_exclusive())
    }
}
