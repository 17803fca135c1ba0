//! Stepping.
//!
//! Steps are taken in *batches*, each of which has one plan and is one submit on a GPU. A
//! *transaction* is the steps that stand or fall together: one, or a batch whose bad index shows only
//! at its end. Until it is committed, the values before it are kept, and what it overwrites is in the
//! journal.

use pleach_plan::{Data, Executor, Issue, Journal, Plan, Run, RunError, Workspace};

use super::{Output, Session, Value};
use crate::interface::Inputs;
use crate::outline::Course;
use crate::planner::{Bucket, Planner, Request};
use crate::{Cancellation, Error};

/// The most that several steps together put in the journal.
const MAX_JOURNAL_BYTES: usize = 16 << 20;

/// What the steps of one batch share.
struct Batch<'a> {
    planner: &'a Planner,
    bucket: &'a Bucket,
    plan: &'a Plan,
    request: &'a Request,
    /// Whether launches may be held back until its end.
    defers: bool,
}

impl Session {
    pub(super) fn advance(
        &mut self,
        count: usize,
        cancellation: Option<&Cancellation>,
    ) -> Result<(), Error> {
        self.program.planner().check_caller()?;
        self.take_back()?;
        let unset = (0..self.values.len()).filter(|&i| matches!(self.values[i], Value::Unset));
        let (unset, steps): (Vec<usize>, _) = (unset.collect(), self.steps);
        self.run_batches(count, cancellation).inspect_err(|_| {
            // The zeros that state started as have the sizes of a step that was not taken.
            unset
                .iter()
                .filter(|_| self.steps == steps)
                .for_each(|&i| self.values[i] = Value::Unset);
        })
    }

    fn run_batches(
        &mut self,
        count: usize,
        cancellation: Option<&Cancellation>,
    ) -> Result<(), Error> {
        let mut request = self.request.take().map_or_else(|| self.complete(), Ok)?;
        let (program, end) = (self.program.clone(), self.steps.saturating_add(count as u64));
        let (planner, _permit, mut max_batch) = (program.planner(), program.admit()?, usize::MAX);
        while self.steps < end {
            cancellation.map_or(Ok(()), Cancellation::check)?;
            if let Some(course) = program.course(cancellation) {
                self.follow(course, &mut request)?;
                continue;
            }
            let bucket = planner.bucket(&request, &[], cancellation)?;
            let most = bucket.plan().runs_per_submit().min(max_batch);
            let most = (end - self.steps).min(most as u64) as usize;
            match planner.serve(&bucket, most, || self.run_batch(planner, &bucket, &request, most))
            {
                // Steps that a GPU has queued could no longer be stopped.
                Ok(()) if cancellation.is_some() => {
                    bucket.plan().devices().try_for_each(|device| device.runtime().wait())?;
                }
                Ok(()) => {}
                // The steps before the bad one are to stand.
                Err(RunError::BadIndex(_)) if bucket.reports_late && most > 1 => max_batch = 1,
                Err(error) if self.values.iter().any(|own| own.data().is_none()) => Err(error)?,
                Err(error) => {
                    let inputs = self.values.iter().filter_map(Value::data);
                    planner.recover(&bucket, &mut request, inputs, error)?;
                }
            }
        }
        self.request = Some(Request { avoids_guards: false, ..request });
        Ok(())
    }

    /// Takes one step of a program that has control flow, or none if another plan is to be tried.
    fn follow(&mut self, course: Course<'_>, request: &mut Request) -> Result<(), Error> {
        // An opaque op's function could keep its operands.
        let owns = |&input: &usize| self.values[input].data().is_some_and(Data::is_exclusive);
        let states = course.interface.states.iter().filter(|_| !course.interface.has_opaque_ops);
        let lent: Vec<usize> = states.copied().filter(owns).collect();
        let inputs: Inputs = self.values.iter().filter_map(Value::data).cloned().collect();
        let outcome = course.attempt(request, &inputs, (&lent, &mut self.journal), None);
        let outcome = outcome.and_then(|results| {
            results.iter().flatten().try_for_each(Data::check)?;
            Ok(results)
        });
        if !matches!(outcome, Ok(Some(_))) {
            self.undo(&lent);
        }
        self.journal = Journal::default();
        let Some(mut results) = outcome? else { return self.complete().map(drop) };
        let next = results.split_off(course.interface.results.outputs.len());
        for (&input, next) in course.interface.states.iter().zip(next) {
            self.values[input] = Value::Held(next);
        }
        self.outputs = results.into_iter().map(Output::Held).collect();
        self.steps += 1;
        Ok(())
    }

    /// Takes at least one step, and at most `most`.
    fn run_batch(
        &mut self,
        planner: &Planner,
        bucket: &Bucket,
        request: &Request,
        most: usize,
    ) -> Result<(), RunError> {
        self.check()?;
        self.move_to(bucket.plan())?;
        let renewing =
            bucket.in_place.as_ref().map(Executor::plan).filter(|plan| plan.renews_state());
        renewing.map_or(Ok(()), |plan| self.take_over(plan))?;
        let owns = |&input: &usize| self.values[input].data().is_some_and(Data::is_exclusive);
        let may_run = |own: &&Executor| own.plan().overwritten_inputs().iter().all(owns);
        let executor = bucket.in_place.as_ref().filter(may_run).unwrap_or(&bucket.plain);
        let plan = executor.plan();
        // A buffer that another holder dropped would go back to its pool while steps still need it.
        let defers = plan.devices().count() == 1
            && plan.host_calls() == 0
            && planner.interface.states.iter().all(owns);
        // After one step the state is the session's own, as a rule.
        let most = if defers && !(bucket.reports_late && plan.renews_state()) { most } else { 1 };
        let (transactions, steps) = match bucket.reports_late {
            true => {
                (1, (MAX_JOURNAL_BYTES / plan.saved_bytes(&request.sizes)?.max(1)).clamp(1, most))
            }
            false => (most, 1),
        };
        let batch = Batch { planner, bucket, plan, request, defers };
        let outcome = executor.with_workspace(|workspace| {
            (0..transactions).try_for_each(|_| self.transact(&batch, workspace, steps))?;
            self.flush(planner, workspace)
        });
        self.spares.keep_at_most(planner.interface.result_types.len());
        self.journal.trim();
        outcome
    }

    /// Reports a bad index that any value depends on.
    fn check(&self) -> Result<(), RunError> {
        let outputs = self.outputs.iter().filter_map(Output::data);
        self.values.iter().filter_map(Value::data).chain(outputs).try_for_each(Data::check)
    }

    /// Puts each value on the device that reads it.
    fn move_to(&mut self, plan: &Plan) -> Result<(), RunError> {
        for (input, value) in self.values.iter_mut().enumerate() {
            if let (Value::Held(data), Some(reader)) = (value, plan.reader_of(input))
                && data.device() != Some(reader)
            {
                *data = Data::Device(data.to_device(reader)?);
            }
        }
        Ok(())
    }

    /// Copies the state that `plan` writes and others still have. The other plan would do so too, but
    /// with a second workspace, and a second buffer for all the rest.
    fn take_over(&mut self, plan: &Plan) -> Result<(), RunError> {
        for &input in plan.overwritten_inputs() {
            let shared = self.values[input].data().filter(|data| !data.is_exclusive());
            if let Some(data) = shared.and_then(Data::on_device) {
                self.values[input] = Value::Held(Data::Device(data.clone().into_exclusive()?));
            }
        }
        Ok(())
    }

    /// Takes `count` steps, or none.
    fn transact(
        &mut self,
        batch: &Batch<'_>,
        workspace: &mut Workspace,
        count: usize,
    ) -> Result<(), RunError> {
        let (steps, overwritten) = (self.steps, batch.plan.overwritten_inputs());
        let states = batch.planner.interface.states.iter();
        let replaced = states.filter(|input| !overwritten.contains(input));
        self.earlier_states.extend(replaced.map(|&input| (input, self.values[input].clone())));
        std::mem::swap(&mut self.outputs, &mut self.earlier_outputs);

        let mut outcome = (0..count).try_for_each(|_| self.run_step(batch, workspace));
        if outcome.is_err() || batch.bucket.reports_late {
            self.flush(batch.planner, workspace).inspect_err(|_| self.commit())?;
            outcome = outcome.and_then(|()| self.check());
        }
        if outcome.is_err() {
            self.steps = steps;
            std::mem::swap(&mut self.outputs, &mut self.earlier_outputs);
            self.earlier_states.drain(..).for_each(|(input, value)| self.values[input] = value);
            self.undo(overwritten);
        }
        self.commit();
        outcome
    }

    /// Puts back what the journal has saved of the inputs that were `overwritten`.
    fn undo(&mut self, overwritten: &[usize]) {
        for &input in overwritten {
            if let Value::Held(written) = std::mem::replace(&mut self.values[input], Value::Lost)
                && let Ok(Some(restored)) = self.journal.undo(input, written)
            {
                self.values[input] = Value::Held(restored);
            }
        }
    }

    /// Gives up the way back.
    fn commit(&mut self) {
        let outputs = self.earlier_outputs.drain(..).filter_map(Output::into_data);
        let states = self.earlier_states.drain(..).filter_map(|(_, value)| value.into_data());
        outputs.chain(states).for_each(|data| self.spares.retire(data));
        self.journal.commit();
    }

    /// Issues the steps that were held back. If the device fails at that, their state is lost.
    fn flush(&mut self, planner: &Planner, workspace: &mut Workspace) -> Result<(), RunError> {
        workspace.flush().map_err(|error| {
            planner.interface.states.iter().for_each(|&input| self.values[input] = Value::Lost);
            self.outputs.clear();
            error.into()
        })
    }

    fn run_step(&mut self, batch: &Batch<'_>, workspace: &mut Workspace) -> Result<(), RunError> {
        let Self { values, outputs, results, spares, journal, .. } = self;
        outputs.drain(..).filter_map(Output::into_data).for_each(|data| spares.retire(data));
        let (Batch { planner, plan, .. }, sizes) = (batch, &batch.request.sizes);
        let (interface, watch) = (&planner.interface, planner.watch(batch.bucket, sizes));
        let mut run = Run {
            issue: if batch.defers { Issue::Deferred } else { Issue::Now },
            spares: Some(spares),
            journal: Some(journal),
            watcher: watch.as_ref().map(|watch| watch as _),
            ..Run::new(sizes)
        };
        let mut take = |data: &Data| {
            results.push(interface.shaped(results.len(), data, sizes)?);
            Ok(())
        };
        let outcome = workspace.run(&mut run, values.iter().filter_map(Value::data), &mut take);
        outcome.inspect_err(|_| results.clear())?;
        let (count, mut results) = (interface.results.outputs.len(), results.drain(..));
        outputs.extend(results.by_ref().take(count).enumerate().map(|(position, data)| {
            let port = plan.port_of(position);
            let mut states = interface.states.iter().zip(count..);
            match states.find(|&(_, next)| port.is_some() && plan.port_of(next) == port) {
                Some((&input, _)) => Output::State(input, data.shape().into()),
                None => Output::Held(data),
            }
        }));
        for (&input, next) in interface.states.iter().zip(results) {
            let old = std::mem::replace(&mut values[input], Value::Held(next));
            old.into_data().into_iter().for_each(|old| spares.retire(old));
        }
        self.steps += 1;
        Ok(())
    }
}
