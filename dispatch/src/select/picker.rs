//! Makes picks: from records where there are some, and by tuning where that is allowed.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pleach_graph::{Sizes, Tensor};
use pleach_kernel::{Compiled, RuntimeError, Schedule};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::pick::{Means, Pick};
use crate::dispatcher::lock_unless_unsafe;
use crate::error::contain;
use crate::key::bucket;
use crate::site::Optimized;
use crate::structure::{Structure, Wiring};
use crate::tune::{Grounds, Trial, race};
use crate::{Device, Error, Outcome, Records, Settings, Stop, TuningRecord};

/// How often a leader is timed again before it gives way.
pub(super) const REMATCHES: usize = 3;

pub(super) struct Picker<'a> {
    pub(super) grounds: Grounds<'a>,
    pub(super) settings: &'a Settings,
    pub(super) optimized: &'a Optimized,
    cancelled: &'a (dyn Fn() -> bool + Sync),
    /// The bytes of constants that one run reads.
    weight_bytes: f64,
    picks: FxHashMap<(usize, usize), Result<Arc<Pick>, RuntimeError>>,
    floors: FxHashMap<(usize, usize), f64>,
    spent: Duration,
    has_measured: bool,
    /// For the picks that were tuned for this plan, how often they may still be timed again.
    rematches: FxHashMap<(usize, usize), usize>,
}

fn identity(structure: &Arc<Structure>, device: &Device) -> (usize, usize) {
    (Arc::as_ptr(structure).addr(), device.position())
}

impl<'a> Picker<'a> {
    pub(super) fn new(
        grounds: Grounds<'a>,
        settings: &'a Settings,
        optimized: &'a Optimized,
        cancelled: &'a (dyn Fn() -> bool + Sync),
    ) -> Self {
        let regions = optimized.sites.steps.iter().map(|site| &site.work.region);
        let weight_bytes = regions.map(|region| weights_read(region, grounds.sizes)).sum();
        let (picks, floors, spent, has_measured, rematches) = Default::default();
        Self {
            grounds,
            settings,
            optimized,
            cancelled,
            weight_bytes,
            picks,
            floors,
            spent,
            has_measured,
            rematches,
        }
    }

    pub(super) fn floor_ns(&mut self, structure: &Arc<Structure>, device: &Device) -> f64 {
        let floor = || device.floor_ns(structure.work(self.grounds.sizes));
        *self.floors.entry(identity(structure, device)).or_insert_with(floor)
    }

    /// The pick for `structure` with what is on record, or why the device cannot run it.
    pub(super) fn recall(
        &mut self,
        structure: &Arc<Structure>,
        device: &Device,
    ) -> Result<Arc<Pick>, RuntimeError> {
        if let Some(known) = self.picks.get(&identity(structure, device)) {
            return known.clone();
        }
        let pick = self.unrecorded(structure, device).map(|pick| Arc::new(self.with_record(pick)));
        self.picks.insert(identity(structure, device), pick.clone());
        pick
    }

    pub(super) fn unrecorded(
        &mut self,
        structure: &Arc<Structure>,
        device: &Device,
    ) -> Result<Pick, RuntimeError> {
        let sizes = self.grounds.sizes;
        let named = |name: String| Schedule { group: name.clone(), name, generic: false };
        let plain = |inputs| Wiring { inputs, starts_as: None, faults: false };
        let all = || plain((0..structure.input_types().len()).collect());
        let (means, wiring, mut schedules) = match self.optimized.entry(&structure.outline.backing)
        {
            _ if structure.is_idle() => {
                (Means::Idle, plain(Vec::new()), vec![named("nothing".into())])
            }
            Some(entry) => {
                let variants = entry.kernel.variants().into_iter().map(named).collect();
                (
                    Means::Adopted(Arc::clone(entry)),
                    plain(entry.kernel.operands(&structure.outline)),
                    variants,
                )
            }
            None if structure.runs_on_host() => {
                (Means::Host, all(), vec![named("reference".into())])
            }
            None => (
                Means::Generated,
                structure.generated()?.wiring.clone(),
                schedules(structure, device, sizes)?,
            ),
        };
        if let Some((_, forced)) = self.settings.forced {
            schedules = vec![schedules.swap_remove(forced % schedules.len())];
        }
        let copy = match wiring.starts_as.zip(structure.output_types().next()) {
            Some((_, ty)) => {
                let copy = self.optimized.structures.copy(ty);
                Some(self.recall(
                    &copy.map_err(|error| RuntimeError::Compile(error.to_string()))?,
                    device,
                )?)
            }
            None => None,
        };
        let floor_ns = self.floor_ns(structure, device);
        let streaming_ns = weights_read(structure, sizes) / device.rates().memory_gbps;
        let cold =
            self.weight_bytes > device.info().cache_bytes as f64 && 2.0 * streaming_ns > floor_ns;
        let (structure, device) = (Arc::clone(structure), device.clone());
        Ok(Pick {
            structure,
            device,
            means,
            wiring,
            schedules,
            copy,
            floor_ns,
            cold,
            record: None,
            built: OnceLock::new(),
        })
    }

    fn with_record(&self, mut pick: Pick) -> Pick {
        let (key, sizes) = (self.key(&pick), self.grounds.sizes);
        let record = match pick.means {
            _ if self.settings.forced.is_some() => None,
            Means::Idle => None,
            Means::Generated => self.grounds.dispatcher.cache.load(pick.device.info(), &key),
            _ => pick.structure.records.lock().get(&(pick.device.position(), key)).cloned(),
        };
        let Some(record) = record else { return pick };
        // Other sizes in the bucket may have had other schedules on offer.
        if let Some(winner) = record.winner().filter(|winner| pick.position(&winner.name).is_none())
        {
            let recorded = |name: &str, size| {
                record.sizes.get(name).copied().filter(|&then| bucket(then) == bucket(size))
            };
            let then = sizes
                .iter()
                .map(|(name, size)| (name.clone(), recorded(name, size).unwrap_or(size)));
            let offered =
                schedules(&pick.structure, &pick.device, &then.collect()).unwrap_or_default();
            match offered.into_iter().find(|schedule| schedule.name == winner.name) {
                Some(schedule) => pick.schedules.push(schedule),
                None => return pick,
            }
        }
        Pick { record: Some(record), ..pick }
    }

    fn key(&self, pick: &Pick) -> String {
        let mut key = pick.structure.exact_key(self.grounds.sizes);
        if let Some(entry) = pick.entry() {
            key +=
                &format!("/{:?}@{:x}", entry.kernel.name(), entry.kernel.revision().unwrap_or(0));
        }
        key + if pick.cold { "/cold" } else { "" }
    }

    /// Whether tuning `pick` would teach something.
    pub(super) fn is_open(&self, pick: &Pick) -> bool {
        let is_open = pick
            .record
            .as_ref()
            .is_none_or(|record| record.is_open_to(self.settings.tuning.budget));
        is_open
            && !matches!(pick.means, Means::Idle)
            && (self.settings.forced.is_none() || pick.entry().is_some())
    }

    /// Any budget but zero reaches the costliest piece.
    fn has_time(&self) -> bool {
        let spent = if self.has_measured { self.spent } else { Duration::ZERO };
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
        let allowed = tuning.budget.map(|budget| budget.saturating_sub(self.spent) / 2);
        let (dispatcher, cancelled) = (self.grounds.dispatcher, self.cancelled);
        let compiled = dispatcher.in_parallel(|| {
            let in_time =
                |_: &_| allowed.is_none_or(|allowed| start.elapsed() < allowed) && !cancelled();
            let jobs = jobs.into_iter().take_while(in_time).par_bridge();
            jobs.filter_map(|(pick, candidate)| pick.compile(dispatcher, candidate).ok()).collect()
        });
        self.spent += start.elapsed();
        compiled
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
        self.rematches.insert(identity(&pick.structure, &pick.device), REMATCHES);
        Ok(self.replace(&pick, record))
    }

    /// `pick` with its winner timed again, if it is generated and was just tuned. The better time stands.
    pub(super) fn retime(
        &mut self,
        pick: &Arc<Pick>,
        constants: &[Option<Tensor>],
    ) -> Result<Arc<Pick>, Error> {
        let left = self.rematches.entry(identity(&pick.structure, &pick.device)).or_default();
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
        let unmeasured = |why: String| (Vec::new(), Stop::Uncheckable(why));
        let (candidates, stop) = match Trial::new(self.grounds, pick, constants) {
            Ok(Some(mut trial)) => {
                let floor_ns = matches!(pick.means, Means::Generated).then_some(pick.floor_ns);
                race(&pick.schedules, floor_ns, &self.settings.tuning, &mut trial)
            }
            Ok(None) => unmeasured("made-up inputs give too few finite results to check".into()),
            Err(error) => unmeasured(error.to_string()),
        };
        if pick.device.is_lost() {
            return Err(RuntimeError::DeviceLost(pick.device.name().into()).into());
        }
        let duration = start.elapsed();
        (self.spent, self.has_measured) = (self.spent + duration, true);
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

pub(super) fn schedules(
    structure: &Structure,
    device: &Device,
    sizes: &Sizes,
) -> Result<Vec<Schedule>, RuntimeError> {
    device.runtime().schedules(&structure.generated()?.kernel, sizes)
}

/// The bytes of constants that `structure` reads. A gather reads but a part of its table.
fn weights_read(structure: &Structure, sizes: &Sizes) -> f64 {
    let held = structure.constant_bytes(sizes);
    if held > 0.0 { held.min(structure.work(sizes).bytes) } else { 0.0 }
}
