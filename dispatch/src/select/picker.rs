//! Makes picks, with what is on record about them.

use std::sync::{Arc, OnceLock};

use pleach_graph::Sizes;
use pleach_kernel::{DeviceError, Schedule};
use rustc_hash::FxHashMap;

use super::measure::Spent;
use super::pick::{Means, Pick};
use crate::key::bucket;
use crate::site::Optimized;
use crate::structure::{Structure, Wiring};
use crate::tune::Grounds;
use crate::{Device, Settings};

/// A structure, by its address, and a device, by its position.
pub(super) type Identity = (usize, usize);

pub(super) struct Picker<'a> {
    pub(super) grounds: Grounds<'a>,
    pub(super) settings: &'a Settings,
    pub(super) optimized: &'a Optimized,
    pub(super) cancelled: &'a (dyn Fn() -> bool + Sync),
    /// The bytes of constants that one run reads.
    weight_bytes: f64,
    pub(super) picks: FxHashMap<Identity, Result<Arc<Pick>, DeviceError>>,
    floors: FxHashMap<Identity, f64>,
    pub(super) spent: Spent,
}

pub(super) fn identity(structure: &Arc<Structure>, device: &Device) -> Identity {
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
        let (picks, floors, spent) = Default::default();
        Self { grounds, settings, optimized, cancelled, weight_bytes, picks, floors, spent }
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
    ) -> Result<Arc<Pick>, DeviceError> {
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
    ) -> Result<Pick, DeviceError> {
        let sizes = self.grounds.sizes;
        let named = |name: String| Schedule::named(name);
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
                    &copy.map_err(|error| DeviceError::Compile(error.to_string()))?,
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

    pub(super) fn key(&self, pick: &Pick) -> String {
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
}

pub(super) fn schedules(
    structure: &Structure,
    device: &Device,
    sizes: &Sizes,
) -> Result<Vec<Schedule>, DeviceError> {
    device.runtime().schedules(&structure.generated()?.kernel, sizes)
}

/// The bytes of constants that `structure` reads. A gather reads but a part of its table.
fn weights_read(structure: &Structure, sizes: &Sizes) -> f64 {
    let held = structure.constant_bytes(sizes);
    if held > 0.0 { held.min(structure.work(sizes).bytes) } else { 0.0 }
}
