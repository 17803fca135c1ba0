//! Tunes candidates within a plan's budget.

use std::sync::Arc;
use std::time::Duration;

use pleach_graph::Tensor;
use pleach_platform::{Instant, in_parallel};
use rustc_hash::FxHashMap;

use super::Selector;
use crate::context::{Identity, identity};
use crate::tune::{Trial, race};
use crate::{CandidateRecord, Candidates, Outcome, PlanningError, Records, Stop, TuningRecord};

/// How often a leader is timed again before it gives way.
pub(super) const REMATCHES: usize = 3;

/// What the tuning of one plan has used up.
#[derive(Default)]
pub(super) struct Spent {
    pub(super) time: Duration,
    has_measured: bool,
    /// For the kernels that were tuned for this plan, how often they may still be timed again.
    rematches_left: FxHashMap<Identity, usize>,
}

impl Selector<'_> {
    /// Compiles ahead, in parallel, the candidates that tuning `kernels` is likely to reach.
    pub(super) fn compile_ahead(&mut self, kernels: &[Arc<Candidates>]) {
        let (start, context, mut jobs) = (Instant::now(), self.context, Vec::new());
        for kernel in kernels.iter().filter(|own| own.is_generated() && self.is_open(own)) {
            let mut seen = FxHashMap::<&str, usize>::default();
            for (candidate, schedule) in kernel.schedules.iter().enumerate() {
                let earlier = seen.entry(&schedule.group).or_default();
                let is_likely = candidate == 0 || !schedule.generic;
                if is_likely && *earlier <= context.settings().tuning.patience {
                    jobs.push((kernel, candidate));
                }
                *earlier += 1;
            }
        }
        // Under a pace only a few of them will be reached.
        jobs.retain(|_| context.interrupt.pace.is_none());
        let allowed = self.allowed.map(|allowed| allowed.saturating_sub(self.spent.time) / 2);
        in_parallel(context.threads(), jobs.into_iter(), |(kernel, candidate)| {
            let has_time = allowed.is_none_or(|allowed| start.elapsed() < allowed);
            if has_time && context.interrupt.check().is_ok() {
                _ = kernel.compile(context, candidate);
            }
        });
        self.spent.time += start.elapsed();
    }

    /// `kernel`, tuned if it is open. Unless `always`, it is settled once the budget is spent.
    pub(super) fn tune(
        &mut self,
        kernel: Arc<Candidates>,
        known: &[Option<Tensor>],
        always: bool,
    ) -> Result<Arc<Candidates>, PlanningError> {
        let was_settled = kernel.record.as_ref().is_some_and(|record| record.is_open_to(None));
        if !(self.is_open(&kernel) || always && was_settled) {
            return Ok(kernel);
        }
        self.context.interrupt.check()?;
        if self.context.interrupt.pace.is_some_and(|pace| !pace.takes_up(kernel.expected_ns())) {
            return self.leave_open(kernel);
        }
        // Any budget but zero reaches the costliest kernel.
        let spent = if self.spent.has_measured { self.spent.time } else { Duration::ZERO };
        let budget = self.context.settings().tuning.budget;
        let (record, lasts) = match budget.filter(|&budget| !always && spent >= budget) {
            Some(budget) => (self.unmeasured(&kernel, Stop::OverBudget(budget)), true),
            None => match self.stored_and_checked(&kernel, known) {
                Some(record) => (record, true),
                None => match self.measure(&kernel, known) {
                    Err(PlanningError::Interrupted) => return self.leave_open(kernel),
                    measured => measured?,
                },
            },
        };
        let rematches = if lasts { REMATCHES } else { 0 };
        self.spent.rematches_left.insert(identity(&kernel.signature, &kernel.device), rematches);
        Ok(self.keep(&kernel, record, lasts))
    }

    /// `kernel` as it is, if only the pace has stopped its tuning.
    ///
    /// If the deadline has, only an attempt with far more time takes it up again. Otherwise requests
    /// that all have short deadlines would never get their plan.
    fn leave_open(&mut self, kernel: Arc<Candidates>) -> Result<Arc<Candidates>, PlanningError> {
        let has_passed = self.context.interrupt.deadline.is_some_and(|end| Instant::now() >= end);
        if let Some(allowed) = self.allowed.filter(|_| has_passed && kernel.is_generated()) {
            let record = self.unmeasured(&kernel, Stop::OverBudget(2 * allowed));
            self.context.dispatcher().cache.note(kernel.device.info(), &self.key(&kernel), record);
        }
        self.has_left_some = true;
        self.context.interrupt.check().map(|()| kernel)
    }

    /// `kernel` with its winner timed again, if it is generated and was just tuned. The better time
    /// stands.
    pub(super) fn retime(
        &mut self,
        kernel: &Arc<Candidates>,
        known: &[Option<Tensor>],
    ) -> Result<Arc<Candidates>, PlanningError> {
        let identity = identity(&kernel.signature, &kernel.device);
        let left = self.spent.rematches_left.entry(identity).or_default();
        let is_due = *left > 0 && kernel.is_generated();
        *left = left.saturating_sub(1);
        let Some((record, time)) = kernel.record.as_deref().zip(kernel.time()).filter(|_| is_due)
        else {
            return Ok(Arc::clone(kernel));
        };
        let mut alone = Candidates::clone(kernel);
        alone.schedules = vec![kernel.schedule().clone()];
        let (again, mut record) = match self.measure(&alone, known) {
            Err(PlanningError::Interrupted) => {
                return self.context.interrupt.check().map(|()| Arc::clone(kernel));
            }
            measured => (measured?.0, record.clone()),
        };
        let old = record.candidates.iter_mut().find(|candidate| candidate.outcome == Outcome::Won);
        if let Some((old, new)) = old.zip(again.winner()) {
            old.time = new.time.filter(|new| new.ns < time.ns).or(old.time);
            old.least_ns = old.least_ns.into_iter().chain(new.least_ns).reduce(f64::min);
            old.samples += new.samples;
        }
        Ok(self.keep(kernel, record, true))
    }

    /// The cache's record for a user's kernel, if its winner passes the check in this process too.
    fn stored_and_checked(
        &self,
        kernel: &Candidates,
        constants: &[Option<Tensor>],
    ) -> Option<TuningRecord> {
        let (context, record) = (self.context, self.stored(kernel)?);
        let variant = kernel.compile(context, kernel.position(&record.winner()?.name)?).ok()?;
        context.check_adopted(&kernel.entry()?.kernel, &variant, constants).ok()?.ok()?;
        Some(TuningRecord::clone(&record))
    }

    fn unmeasured(&self, kernel: &Candidates, stop: Stop) -> TuningRecord {
        TuningRecord::settled(&kernel.signature.own_sizes(self.context.sizes), stop)
    }

    /// Races the candidates. Also gives whether the outcome lasts: a lack of memory may pass.
    pub(super) fn measure(
        &mut self,
        kernel: &Candidates,
        known: &[Option<Tensor>],
    ) -> Result<(TuningRecord, bool), PlanningError> {
        let (context, device) = (self.context, &kernel.device);
        let _alone = context.dispatcher().measuring.lock(context.interrupt)?;
        let start = Instant::now();
        let untried = |why: &dyn ToString| (Vec::new(), Stop::Uncheckable(why.to_string()));
        let ((mut candidates, mut stop), lasts) =
            match Trial::new(context, kernel, known, self.is_cold(kernel)) {
                Ok(Ok(mut trial)) => {
                    let floor_ns = kernel.is_generated().then_some(kernel.floor_ns);
                    let raced =
                        race(&kernel.schedules, floor_ns, &context.settings().tuning, &mut trial);
                    (raced, !trial.was_short_of_memory)
                }
                // A deadline leaves the reference less time.
                Ok(Err(why)) => (untried(&why), context.interrupt.deadline.is_none()),
                Err(PlanningError::Interrupted) => return Err(PlanningError::Interrupted),
                Err(error) => (untried(&error), !error.is_passing()),
            };
        // The plan's packed weights must not come on top of what its trials took.
        known.iter().flatten().for_each(Tensor::release);
        if device.is_cpu() || !lasts {
            device.runtime().trim();
        }
        device.loss().map_or(Ok(()), Err)?;
        context.interrupt.check_pace()?;
        self.report_faults(kernel, &candidates)?;
        let is_telling =
            |own: &CandidateRecord| own.outcome == Outcome::Won || own.outcome.is_fault();
        if !lasts && !candidates.iter().any(is_telling) {
            // The run itself may well fit.
            (candidates, stop) = untried(&"there was no memory for a trial");
        }
        let duration = start.elapsed();
        (self.spent.time, self.spent.has_measured) = (self.spent.time + duration, true);
        let record = TuningRecord { candidates, duration, ..self.unmeasured(kernel, stop) };
        Ok((self.as_kept(kernel, record), lasts))
    }

    fn as_kept(&self, kernel: &Candidates, mut record: TuningRecord) -> TuningRecord {
        match self.context.settings().tuning.records {
            Records::Off => record.candidates.retain(|candidate| {
                candidate.outcome == Outcome::Won || candidate.outcome.problem().is_some()
            }),
            Records::Basic => {}
            Records::WithCode => {
                let tried = record.candidates.iter_mut().enumerate().filter(|(_, candidate)| {
                    matches!(candidate.outcome, Outcome::Won | Outcome::Lost | Outcome::Wrong(_))
                });
                for (position, candidate) in tried {
                    let compiled = kernel.compile(self.context, position).ok();
                    candidate.code = compiled.and_then(|own| Some(own.compiled?.code()));
                }
            }
        }
        record
    }

    /// A generated candidate that is wrong or fails is a bug of ours.
    fn report_faults(
        &self,
        kernel: &Candidates,
        records: &[CandidateRecord],
    ) -> Result<(), PlanningError> {
        for candidate in records.iter().filter(|candidate| candidate.outcome.is_fault()) {
            let (name, device, outcome) =
                (kernel.source(&candidate.name), kernel.device.name(), &candidate.outcome);
            if !kernel.is_generated() {
                tracing::warn!("the kernel {name:?} is not used on {device}: {outcome}");
                continue;
            }
            let fault = format!("{name} on {device}: {outcome}, in\n{}", kernel.signature.body());
            if self.context.settings().strict {
                return Err(PlanningError::FaultyKernel(fault));
            }
            tracing::error!(
                "a generated kernel is faulty and will not run; please report it: {fault}"
            );
        }
        Ok(())
    }
}
