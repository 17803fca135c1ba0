//! Running one block, once or for many trips in a row.

use std::sync::Arc;

use pleach_dispatch::Residence;
use pleach_plan::{
    Block, Control, Data, DeviceData, Executor, Issue, Journal, Plan, Relay, Run, RunError,
    Workspace,
};
use smallvec::SmallVec;

use super::{Halt, Walk};
use crate::Cancellation;
use crate::planner::{Bucket, Planner};

/// Trips of one block that have one plan, and are one submit on a GPU.
struct Batch<'a> {
    block: usize,
    bucket: &'a Bucket,
    /// The passes and releases that follow each.
    between: &'a [Control],
    /// The register whose truth each must leave for the next to begin.
    going: Option<usize>,
    defers: bool,
}

impl Walk<'_, '_> {
    /// The bucket for `block` at the sizes that there are now.
    pub(super) fn bucket(&mut self, block: usize) -> Result<Arc<Bucket>, Halt> {
        let (own, planner) = (&self.course.outline.blocks[block], &self.course.planners[block]);
        let request = &mut self.requests[block];
        for name in &planner.interface.dimensions {
            request.sizes.set(name.clone(), self.sizes.get(name).unwrap_or(0));
        }
        (request.avoids_gpus, request.avoids_guards) =
            (self.terms.avoids_gpus, self.terms.avoids_guards);
        if !own.is_repeated {
            let inputs = own.inputs.iter().filter_map(|&input| self.registers[input].as_ref());
            request.residence = Residence::of(inputs, true);
        }
        Ok(planner.bucket(request, &[], self.course.cancellation)?)
    }

    /// Runs `block` at least once and at most `most` times, with the steps `between` after each, and
    /// gives how often. It stops once `going` is false.
    pub(super) fn run_block(
        &mut self,
        block: usize,
        most: usize,
        between: &[Control],
        going: Option<usize>,
    ) -> Result<usize, Halt> {
        self.course.cancellation.map_or(Ok(()), Cancellation::check)?;
        let (planner, bucket) = (&self.course.planners[block], self.bucket(block)?);
        let most = most.min(bucket.plan().runs_per_submit());
        self.prepare_to_renew(block, &bucket)?;
        let batch = Batch { block, bucket: &bucket, between, going, defers: false };
        let outcome = planner.serve(&bucket, most, || self.run_batch(batch, most));
        self.held.clear();
        self.spares.keep_at_most(self.registers.len());
        let error = match outcome {
            // Trips that a GPU has queued could no longer be stopped.
            Ok(done) if self.depth > 0 && self.course.cancellation.is_some() => {
                bucket.plan().devices().try_for_each(|device| device.runtime().wait())?;
                return Ok(done);
            }
            Ok(done) => return Ok(done),
            Err(RunError::Device(error)) if self.recording.is_some() => return Err(error.into()),
            Err(error) => error,
        };
        let (registers, request) = (&self.registers, &mut self.requests[block]);
        let inputs = self.course.outline.blocks[block].inputs.iter();
        let Some(inputs) = inputs.map(|&own| registers[own].as_ref()).collect::<Option<Vec<_>>>()
        else {
            return Err(error.into());
        };
        planner.recover(&bucket, request, inputs.into_iter(), error)?;
        (self.terms.avoids_gpus, self.terms.avoids_guards) =
            (request.avoids_gpus, request.avoids_guards);
        Err(Halt::Retry)
    }

    fn run_batch(&mut self, mut batch: Batch<'_>, most: usize) -> Result<usize, RunError> {
        let (own, plan) = (&self.course.outline.blocks[batch.block], batch.bucket.plan());
        if let Some((gpu, _)) = &self.recording {
            plan.check_recordable(gpu)?;
        }
        for (input, &register) in own.inputs.iter().enumerate().filter(|_| own.is_repeated) {
            if let (Some(data), Some(reader)) =
                (&mut self.registers[register], plan.reader_of(input))
                && data.device() != Some(reader)
            {
                *data = Data::Device(data.to_device(reader)?);
            }
        }
        batch.defers = most > 1 && plan.devices().count() == 1 && plan.host_calls() == 0;
        if batch.defers {
            // A buffer that its other holder dropped would go back to its pool too early.
            let shared = self.registers.iter().flatten().filter(|data| !data.is_exclusive());
            self.held.extend(shared.cloned());
        }
        let executor = self.executor(&batch);
        executor.with_workspace(|workspace| {
            let mut trips = || {
                let relay = (most > 1).then(|| relay(own, executor.plan(), &batch)).flatten();
                let mut done = 0;
                loop {
                    self.run_trip(&batch, workspace)?;
                    done += 1;
                    let keeps_executor = std::ptr::eq(self.executor(&batch), executor);
                    if let Some(relay) = relay.as_ref().filter(|_| keeps_executor) {
                        done += self.run_relay(&batch, workspace, relay, most - done)?;
                    }
                    if done == most
                        || !keeps_executor
                        || batch.going.map(|going| self.holds(going)).transpose()? == Some(false)
                    {
                        return Ok(done);
                    }
                }
            };
            let done = trips();
            workspace.flush().map_err(RunError::from).and(done)
        })
    }

    /// The one that writes over its inputs, if nothing else has those.
    fn executor<'b>(&self, Batch { block, bucket, .. }: &Batch<'b>) -> &'b Executor {
        let inputs = &self.course.outline.blocks[*block].inputs;
        let owns = |&input: &usize| self.owns(inputs[input]);
        let may_run = |own: &&Executor| {
            (!own.plan().renews_state() || self.may_renew(*block))
                && own.plan().overwritten_inputs().iter().all(owns)
        };
        match self.recording {
            Some(_) => &bucket.recording,
            None => bucket.in_place.as_ref().filter(may_run).unwrap_or(&bucket.plain),
        }
    }

    /// Whether `block` may write a session's state whole, which could not be put back if a later one failed.
    fn may_renew(&self, block: usize) -> bool {
        !self.lent.is_empty() && Control::last_block(&self.course.outline.steps) == Some(block)
    }

    /// If `block` is about to do so, reports the bad indices of the others while that loses nothing, and
    /// copies the state that someone else still has.
    fn prepare_to_renew(&mut self, block: usize, bucket: &Bucket) -> Result<(), RunError> {
        let plan = bucket.in_place.as_ref().map(Executor::plan);
        let Some(plan) = plan.filter(|own| own.renews_state() && self.may_renew(block)) else {
            return Ok(());
        };
        self.registers.iter().flatten().try_for_each(Data::check)?;
        for &input in plan.overwritten_inputs() {
            let register = self.course.outline.blocks[block].inputs[input];
            if let Some(reader) = plan.reader_of(input).filter(|_| !self.owns(register)) {
                let copy = self.value(register).to_device(reader)?.into_exclusive()?;
                self.registers[register] = Some(Data::Device(copy));
            }
        }
        Ok(())
    }

    /// Whether nothing would see the value in `register` change.
    fn owns(&self, register: usize) -> bool {
        let value = self.value(register);
        let is_only_here = |own: &DeviceData| {
            self.registers.iter().flatten().filter(|other| other.is_in(own)).count() == 1
        };
        value.is_exclusive()
            || self.lent.contains(&register) && value.on_device().is_some_and(is_only_here)
    }

    /// Takes up to `most` trips that nothing has to see, and gives how many.
    fn run_relay(
        &mut self,
        batch: &Batch<'_>,
        workspace: &mut Workspace,
        relay: &Relay,
        most: usize,
    ) -> Result<usize, RunError> {
        let (registers, planner) =
            (&self.course.outline.blocks[batch.block].inputs, &self.course.planners[batch.block]);
        let most = most.min(planner.unwatched_runs(batch.bucket));
        if most == 0 || !relay.inputs().all(|input| self.value(registers[input]).is_exclusive()) {
            return Ok(0);
        }
        let mut inputs = std::mem::take(&mut self.passing);
        inputs.extend(registers.iter().filter_map(|&own| self.registers[own].take()));
        let sizes = &self.requests[batch.block].sizes;
        let mut run = Run { spares: Some(&mut self.spares), ..Run::new(sizes) };
        let taken = workspace.repeat(&mut run, &mut inputs, relay, most);
        registers
            .iter()
            .zip(inputs.drain(..))
            .for_each(|(&own, data)| self.registers[own] = Some(data));
        self.passing = inputs;
        taken.inspect(|&taken| batch.bucket.count_unwatched(taken))
    }

    fn run_trip(&mut self, batch: &Batch<'_>, workspace: &mut Workspace) -> Result<(), RunError> {
        let (block, planner): (_, &Planner) =
            (&self.course.outline.blocks[batch.block], &self.course.planners[batch.block]);
        let (sizes, registers) = (&self.requests[batch.block].sizes, &self.registers);
        let inputs = block.inputs.iter().filter_map(|&input| registers[input].as_ref());
        let is_watched = self.recording.is_none();
        let watch = is_watched.then(|| planner.watch(batch.bucket, sizes)).flatten();
        self.spares.sort();
        let mut journal = Journal::default();
        let mut run = Run {
            issue: match &mut self.recording {
                Some((_, encoder)) => Issue::Recorded(&mut **encoder),
                None if batch.defers => Issue::Deferred,
                None => Issue::Now,
            },
            spares: Some(&mut self.spares),
            journal: Some(&mut journal),
            watcher: watch.as_ref().map(|watch| watch as _),
            ..Run::new(sizes)
        };
        if batch.bucket.reports_late && !block.is_repeated {
            let keep = Ok::<_, RunError>;
            let diagnosis = planner.indices().map(|own| own.diagnosis(inputs.clone(), sizes, keep));
            run.diagnosis = diagnosis.transpose()?;
        }
        let mut results = std::mem::take(&mut self.passing);
        let outcome = workspace.run(&mut run, inputs, &mut |data| {
            results.push(data.clone());
            Ok(())
        });
        drop(watch);
        self.journal.absorb(journal, &block.inputs);
        outcome?;
        for (&register, result) in block.results.iter().zip(results.drain(..)) {
            self.store(register, Some(result));
        }
        self.passing = results;
        batch.between.iter().for_each(|step| self.move_values(step));
        Ok(())
    }
}

/// The relay of `block` in `plan`, if all that is carried goes from its results to its inputs.
fn relay(block: &Block, plan: &Plan, batch: &Batch<'_>) -> Option<Relay> {
    let find = |list: &[usize], register: usize| list.iter().position(|&own| own == register);
    let passed = batch.between.iter().flat_map(|step| match step {
        Control::Pass { registers, .. } => &registers[..],
        _ => &[],
    });
    let pairs = passed.filter(|(from, to)| from != to);
    let pairs = pairs.map(|&(from, to)| find(&block.results, from).zip(find(&block.inputs, to)));
    let going = batch.going.map_or(Some(None), |going| find(&block.inputs, going).map(Some))?;
    plan.relay(&pairs.collect::<Option<SmallVec<[_; 8]>>>()?, going)
}
