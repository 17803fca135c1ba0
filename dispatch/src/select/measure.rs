//! Tunes picks within a plan's budget, and keeps what is found.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pleach_graph::{DeviceKind, Sizes, Tensor};
use pleach_kernel::{Compiled, DeviceError};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::pick::{Means, Pick};
use super::picker::{Identity, Picker, identity};
use crate::dispatcher::lock_unless_unsafe;
use crate::error::contain;
use crate::tune::{Grounds, Trial, race};
use crate::{Error, Outcome, Records, Stop, TuningRecord};

/// How often a leader is timed again before it gives way.
pub(super) const REMATCHES: usize = 3;

/// What the tuning of one plan has used up.
#[derive(Default)]
pub(super) struct Spent {
    time: Duration,
    has_measured: bool,
    /// For the picks that were tuned for this plan, how often they may still be timed again.
    rematches_left: FxHashMap<Identity, usize>,
}

impl Picker<'_> {
    /// Any budget but zero reaches the costliest piece.
    fn has_time(&self) -> bool {
        let spent = if self.spent.has_measured { self.spent.time } else { Duration::ZERO };
        self.settings.tuning.budget.is_none_or(|budget| spent < budget)
    }

    /// Compiles ahead, in parallel, the candidates that tuning `picks` is likely to reach.
    pub(super) fn compile_ahead(&mut self, picks: &[Arc<Pick>]) -> Vec<Arc<dyn Compiled>> {
        let (start, tuning) = (Instant::now(), &self.settings.tuning);
        let mut jobs = Vec::new();
        for pick in
            picks.iter().filter(|pick| matches!(pick.means, Means::Generated) && self.is_open(pick))
        {
            let mut seen = FxHashMap::<&str, usize>::default();
            for (candidate, schedule) in pick.schedules.iter().enumerate() {
                let earlier = seen.entry(&schedule.group).or_default();
                if *earlier <= tuning.patience && (candidate == 0 || !schedule.generic) {
                    jobs.push((pick, candidate));
                }
                *earlier += 1;
            }
        }
        let allowed = tuning.budget.map(|budget| budget.saturating_sub(self.spent.time) / 2);
        let (dispatcher, cancelled) = (self.grounds.dispatcher, self.cancelled);
        let compiled = dispatcher.in_parallel(|| {
            let in_time =
                |_: &_| allowed.is_none_or(|allowed| start.elapsed() < allowed) && !cancelled();
            let jobs = jobs.into_iter().take_while(in_time).par_bridge();
            jobs.filter_map(|(pick, candidate)| pick.compile(dispatcher, candidate).ok()).collect()
        });
        self.spent.time += start.elapsed();
        compiled.unwrap_or_default()
    }

    /// `pick`, tuned if it is open. Unless `always`, it is settled once the budget is spent.
    /// `constants` has an entry for each of its inputs.
    pub(super) fn tune(
        &mut self,
        pick: &Pick,
        constants: &[Option<Tensor>],
        always: bool,
    ) -> Result<Arc<Pick>, Error> {
        let pick = self.recall(&pick.structure, &pick.device)?;
        let was_settled = pick.record.as_ref().is_some_and(|record| record.is_open_to(None));
        if !(self.is_open(&pick) || always && was_settled) || (self.cancelled)() {
            return Ok(pick);
        }
        let own_sizes = pick.structure.own_sizes(self.grounds.sizes);
        let record = match self.settings.tuning.budget.filter(|_| !always && !self.has_time()) {
            Some(budget) => TuningRecord::settled(&own_sizes, Stop::OverBudget(budget)),
            None => match self.stored_and_checked(&pick, constants) {
                Some(record) => record,
                None => self.measure(&pick, constants, &own_sizes)?,
            },
        };
        self.spent.rematches_left.insert(identity(&pick.structure, &pick.device), REMATCHES);
        Ok(self.replace(&pick, record))
    }

    /// `pick` with its winner timed again, if it is generated and was just tuned. The better time stands.
    pub(super) fn retime(
        &mut self,
        pick: &Arc<Pick>,
        constants: &[Option<Tensor>],
    ) -> Result<Arc<Pick>, Error> {
        let left =
            self.spent.rematches_left.entry(identity(&pick.structure, &pick.device)).or_default();
        let is_due = *left > 0 && matches!(pick.means, Means::Generated);
        *left = left.saturating_sub(1);
        let Some((record, time)) = pick.record.as_deref().zip(pick.time()).filter(|_| is_due)
        else {
            return Ok(Arc::clone(pick));
        };
        let alone = Pick { schedules: vec![pick.schedule().clone()], ..Pick::clone(pick) };
        let again =
            self.measure(&alone, constants, &pick.structure.own_sizes(self.grounds.sizes))?;
        let mut record = record.clone();
        let old = record.candidates.iter_mut().find(|candidate| candidate.outcome == Outcome::Won);
        if let Some((old, new)) = old.zip(again.winner()) {
            old.time = new.time.filter(|new| new.ns < time.ns).or(old.time);
            old.least_ns = old.least_ns.into_iter().chain(new.least_ns).reduce(f64::min);
            old.samples += new.samples;
        }
        Ok(self.replace(pick, record))
    }

    fn replace(&mut self, pick: &Pick, record: TuningRecord) -> Arc<Pick> {
        let tuned = Arc::new(Pick {
            record: Some(self.keep(pick, record)),
            built: OnceLock::new(),
            ..pick.clone()
        });
        self.picks.insert(identity(&pick.structure, &pick.device), Ok(Arc::clone(&tuned)));
        tuned
    }

    /// The cache's record for a user's kernel, if its winner passes the check in this process too.
    pub(super) fn stored_and_checked(
        &self,
        pick: &Pick,
        constants: &[Option<Tensor>],
    ) -> Option<TuningRecord> {
        let Grounds { dispatcher, sizes, .. } = self.grounds;
        let record = self.stored(pick)?;
        let compiled = pick.compile(dispatcher, pick.position(&record.winner()?.name)?).ok()?;
        let (kernel, site) = (&pick.entry()?.kernel, &pick.structure.outline);
        contain(|| kernel.check(&pick.device, site, constants, &compiled, sizes)).ok()?.ok()?;
        Some(TuningRecord::clone(&record))
    }

    /// The cache's record for a user's kernel.
    pub(super) fn stored(&self, pick: &Pick) -> Option<Arc<TuningRecord>> {
        pick.entry()?.kernel.revision()?;
        self.grounds.dispatcher.cache.load(pick.device.info(), &self.key(pick))
    }

    fn measure(
        &mut self,
        pick: &Pick,
        constants: &[Option<Tensor>],
        own_sizes: &Sizes,
    ) -> Result<TuningRecord, Error> {
        let _alone = lock_unless_unsafe(&self.grounds.dispatcher.measuring);
        let start = Instant::now();
        let (candidates, stop) = match Trial::new(self.grounds, pick, constants) {
            Ok(mut trial) => {
                let floor_ns = matches!(pick.means, Means::Generated).then_some(pick.floor_ns);
                race(&pick.schedules, floor_ns, &self.settings.tuning, &mut trial)
            }
            Err(why) => (Vec::new(), Stop::Uncheckable(why.to_string())),
        };
        // The plan's packed weights must not come on top of what its trials took.
        constants.iter().flatten().for_each(Tensor::release);
        if pick.device.kind() == DeviceKind::Cpu {
            pick.device.trim();
        }
        if pick.device.is_lost() {
            return Err(DeviceError::DeviceLost(pick.device.name().into()).into());
        }
        let duration = start.elapsed();
        self.spent.time += duration;
        self.spent.has_measured = true;
        let record =
            TuningRecord { candidates, duration, ..TuningRecord::settled(own_sizes, stop) };
        self.report_faults(pick, &record)?;
        Ok(self.as_kept(pick, record))
    }

    fn as_kept(&self, pick: &Pick, mut record: TuningRecord) -> TuningRecord {
        match self.settings.tuning.records {
            Records::Off => record.candidates.retain(|candidate| {
                candidate.outcome == Outcome::Won || candidate.outcome.problem().is_some()
            }),
            Records::Basic => {}
            Records::WithCode => {
                let tried = record.candidates.iter_mut().enumerate().filter(|(_, candidate)| {
                    matches!(candidate.outcome, Outcome::Won | Outcome::Lost | Outcome::Wrong(_))
                });
                for (position, candidate) in tried.filter(|_| !matches!(pick.means, Means::Host)) {
                    let compiled = pick.compile(self.grounds.dispatcher, position);
                    candidate.code = compiled.ok().map(|compiled| compiled.code());
                }
            }
        }
        record
    }

    /// A generated candidate that is wrong or fails is a bug of ours.
    fn report_faults(&self, pick: &Pick, record: &TuningRecord) -> Result<(), Error> {
        let faulty = record.candidates.iter().filter(|candidate| {
            matches!(candidate.outcome, Outcome::Wrong(_) | Outcome::Failed(_))
        });
        for candidate in faulty {
            let (name, device, outcome) =
                (pick.source(&candidate.name), pick.device.name(), &candidate.outcome);
            if !matches!(pick.means, Means::Generated) {
                tracing::warn!("the kernel {name:?} is not used on {device}: {outcome}");
                continue;
            }
            let fault = format!("{name} on {device}: {outcome}, in\n{}", pick.structure.body());
            if self.settings.strict {
                return Err(Error::FaultyKernel(fault));
            }
            tracing::error!(
                "a generated kernel is faulty and will not run; please report it: {fault}"
            );
        }
        Ok(())
    }

    fn keep(&self, pick: &Pick, record: TuningRecord) -> Arc<TuningRecord> {
        let (cache, key, device) = (&self.grounds.dispatcher.cache, self.key(pick), &pick.device);
        // That every candidate failed may be the moment's doing, as when memory ran out.
        let lasts = record.winner().is_some() || record.candidates.is_empty();
        let has_revision = pick.entry().is_some_and(|entry| entry.kernel.revision().is_some());
        let record = if lasts && (matches!(pick.means, Means::Generated) || has_revision) {
            cache.store(device.info(), &key, record)
        } else {
            Arc::new(record)
        };
        if !matches!(pick.means, Means::Generated) {
            pick.structure.records.lock().insert((device.position(), key), Arc::clone(&record));
        }
        record
    }
}
