//! Runs a kernel's candidates on test inputs.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pleach_graph::Tensor;
use pleach_graph::reference::evaluate;
use pleach_kernel::{Buffer, Clock, DeviceError, Timing};
use pleach_plan::{Data, DeviceData, RunError, contain};
use pleach_platform::{CLOCK_STEP, Instant, in_parallel};

use super::Course;
use crate::check::{GeneratedCheck, Rig, Uncheckable, Values, poison};
use crate::{Candidates, Context, Implementation, Outcome, PlanningError};

/// Shorter launches are timed in batches that take about this long, or many steps of a coarse clock.
const BATCH_NS: f64 = f64::max(300e3, 30.0 * CLOCK_STEP.as_nanos() as f64);
const MAX_BATCH: usize = (BATCH_NS / 300e3) as usize * 256;

/// An idle GPU runs several times slower, and raises its clock only after this much solid work.
const SPIN_UP: Duration = Duration::from_millis(300);

/// Launches shorter than this leave a GPU half idle, however many there are.
const SOLID_LAUNCH_NS: f64 = 20e3;

pub(crate) struct Trial<'a> {
    context: &'a Context<'a>,
    candidates: &'a Candidates,
    /// For each input, its value if it is a constant.
    constants: Vec<Option<Tensor>>,
    /// Whether each timed launch starts from flushed caches.
    cold: bool,
    inputs: Vec<Tensor>,
    /// `None` for users' kernels, which have a check of their own.
    check: Option<GeneratedCheck>,
    /// Where every candidate writes. One set at a time keeps a trial within the memory of a run.
    outputs: Vec<Buffer>,
    /// Each with the number of launches in a sample.
    entered: Vec<Option<(Rig<'a>, usize)>>,
    /// What a user's kernel's guard adds to each of its launches.
    guard_ns: f64,
    /// Whether some candidate found no memory, so that the outcome holds only for now.
    pub(crate) was_short_of_memory: bool,
}

impl<'a> Trial<'a> {
    /// A trial on the first inputs that give the reference enough to go on. `known` has the real
    /// value of each constant, and of any other input that is better not made up.
    pub(crate) fn new(
        context: &'a Context<'a>,
        candidates: &'a Candidates,
        known: &[Option<Tensor>],
        cold: bool,
    ) -> Result<Result<Self, Uncheckable>, PlanningError> {
        let (signature, sizes) = (&*candidates.signature, context.sizes);
        let constants = known.iter().zip(signature.constant());
        let constants: Vec<_> = constants.map(|(own, &is)| own.clone().filter(|_| is)).collect();
        let first = if candidates.entry().is_some() { Values::Signed } else { Values::Unit };
        let others = [first, Values::Positive, Values::Small].map(|own| (&constants[..], own));
        let has_more = known.iter().flatten().count() > constants.iter().flatten().count();
        let real = (has_more && candidates.is_generated()).then_some((known, first));
        let is_hurried = context.interrupt.holds_a_run();
        let deadline = is_hurried.then(Instant::now).or(context.interrupt.deadline);
        for (known, values) in real.into_iter().chain(others) {
            let inputs = context.input_maker(signature, known).make(sizes, values)?;
            let check = candidates.is_generated();
            let check = match check.then(|| {
                GeneratedCheck::new(signature, &inputs, sizes, candidates.device.info(), deadline)
            }) {
                Some(Err(Uncheckable::NotTelling | Uncheckable::Graph(_))) => continue,
                Some(Err(Uncheckable::TooCostly)) if is_hurried => Err(PlanningError::Interrupted)?,
                Some(Err(why)) => return Ok(Err(why)),
                check => check.and_then(Result::ok),
            };
            let guard_ns = time_guard(context, candidates, &inputs)?;
            return Ok(Ok(Self {
                guard_ns,
                context,
                candidates,
                constants: constants.clone(),
                // A coarse clock cannot time one launch.
                cold: cold && CLOCK_STEP.is_zero(),
                inputs,
                check,
                outputs: Vec::new(),
                entered: candidates.schedules.iter().map(|_| None).collect(),
                was_short_of_memory: false,
            }));
        }
        Ok(Err(Uncheckable::NotTelling))
    }

    /// The same, but its candidates are only timed.
    pub(crate) fn unchecked(self) -> Self {
        Self { check: None, ..self }
    }

    /// The inner error says how the candidate is wrong.
    fn try_enter(&mut self, candidate: usize) -> Result<Result<(), String>, PlanningError> {
        let (context, candidates) = (self.context, self.candidates);
        context.dispatcher().counters.measured.fetch_add(1, Relaxed);
        if matches!(candidates.implementation, Implementation::Host) {
            return Ok(Ok(()));
        }
        let kernel = candidates.compile(context, candidate)?;
        if let Some(entry) = candidates.entry()
            && let Err(wrong) = context.check_adopted(&entry.kernel, &kernel, &self.constants)?
        {
            return Ok(Err(wrong));
        }
        let mut rig = Rig::new(&kernel, &self.inputs, &context.compiler.weights, context.sizes)?;
        self.outputs.clear();
        self.outputs = rig.outputs(poison)?;
        if let Some(check) = &mut self.check {
            context.interrupt.check_pace()?;
            let results = rig.results(&self.outputs)?;
            context.interrupt.check_pace()?;
            if let Err(wrong) = check.judge(&results, context.threads()) {
                return Ok(Err(wrong));
            }
        }
        context.interrupt.check_pace()?;
        let warm_up = rig.time(&self.outputs, 1, false)?;
        let is_solid = warm_up.ns >= SOLID_LAUNCH_NS && !context.interrupt.is_in_background();
        if is_solid && context.dispatcher().claim_spin_up(&kernel.device) {
            self.spin_up(&mut rig, batch_for(warm_up.ns))?;
        }
        self.entered[candidate] = Some((rig, batch_for(warm_up.ns)));
        Ok(Ok(()))
    }

    fn spin_up(&self, rig: &mut Rig<'_>, mut launches: usize) -> Result<(), PlanningError> {
        let start = Instant::now();
        while start.elapsed() < SPIN_UP {
            self.context.interrupt.check_pace()?;
            let burst = rig.time(&self.outputs, launches, false)?;
            launches *= if burst.ns < 10e6 && launches < MAX_BATCH { 2 } else { 1 };
        }
        Ok(())
    }

    fn try_sample(&mut self, candidate: usize) -> Result<Timing, PlanningError> {
        let Some((rig, batch)) = &mut self.entered[candidate] else {
            let start = Instant::now();
            evaluate(self.candidates.signature.body(), &self.inputs, self.context.sizes)?;
            return Ok(Timing { ns: start.elapsed().as_nanos() as f64, clock: Clock::Wall });
        };
        if self.outputs.is_empty() {
            self.outputs = rig.outputs(poison)?;
        }
        let launches = if self.cold { 1 } else { *batch };
        let timing = || rig.time(&self.outputs, launches, self.cold);
        let Timing { ns, clock } = self.context.interrupt.undisturbed(timing)?;
        let ns = (ns / launches as f64).max(1.0);
        *batch = batch_for(ns);
        Ok(Timing { ns: ns + self.guard_ns, clock })
    }

    /// What becomes of a candidate in `work`. After an interrupt each fails at once, to end the race.
    fn attempt<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, PlanningError>,
    ) -> Result<T, Outcome> {
        let interrupt = self.context.interrupt;
        let outcome = contain(|| interrupt.check_pace().and_then(|()| work(self)));
        outcome.map_err(Outcome::Failed)?.map_err(|error| {
            self.was_short_of_memory |= error.is_passing();
            let cause = error.to_string();
            let PlanningError::Run(RunError::Device(error)) = error else {
                return Outcome::Failed(cause);
            };
            if let (Some(own), DeviceError::Launch { message, .. }) =
                (self.candidates.entry(), &error)
            {
                self.context.dispatcher().quarantine(own, message);
            }
            let is_limit =
                matches!(error, DeviceError::Unsupported(_) | DeviceError::OutOfMemory { .. });
            if is_limit { Outcome::Unsupported(cause) } else { Outcome::Failed(cause) }
        })
    }
}

/// The quickest of a few runs of the candidates' guard; 0 if they have none.
fn time_guard(
    context: &Context<'_>,
    candidates: &Candidates,
    inputs: &[Tensor],
) -> Result<f64, PlanningError> {
    let Candidates { signature, device, .. } = candidates;
    let Some(guard) = context.guard(signature, device)? else { return Ok(0.0) };
    let placed = inputs.iter().map(|input| DeviceData::upload(device, input).map(Data::Device));
    let (placed, mut least) = (placed.collect::<Result<Vec<_>, _>>()?, f64::INFINITY);
    for _ in 0..3 {
        let start = Instant::now();
        guard(&placed, context.sizes)?;
        least = least.min(start.elapsed().as_nanos() as f64);
    }
    Ok(least)
}

fn batch_for(launch_ns: f64) -> usize {
    ((BATCH_NS / launch_ns) as usize).clamp(1, MAX_BATCH)
}

impl Course for Trial<'_> {
    fn expect(&mut self, candidates: &[usize]) {
        let (context, all, start) = (self.context, self.candidates, Instant::now());
        in_parallel(context.threads(), candidates.iter(), |&candidate| {
            _ = context.interrupt.check().map(|()| all.compile(context, candidate));
        });
        if start.elapsed() > SPIN_UP {
            context.dispatcher().note_idle(&all.device);
        }
    }

    fn enter(&mut self, candidate: usize) -> Result<(), Outcome> {
        self.attempt(|trial| trial.try_enter(candidate))?.map_err(Outcome::Wrong)
    }

    fn sample(&mut self, candidate: usize) -> Result<Timing, Outcome> {
        self.attempt(|trial| trial.try_sample(candidate))
    }

    fn leave(&mut self, candidate: usize) {
        self.entered[candidate] = None;
    }
}
