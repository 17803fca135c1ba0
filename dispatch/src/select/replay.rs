//! A selection that repeats a pinned plan's choices. Nothing is measured, and no record is read.

use std::sync::{Arc, OnceLock};

use pleach_graph::Sizes;
use rustc_hash::FxHashMap;

use super::decide::constants;
use super::picker::{Picker, schedules};
use super::{Choice, Decision, Means, Pick, Selection, Standing};
use crate::error::contain;
use crate::flow::Step;
use crate::key::bucket;
use crate::pinned::{PinnedKernel, PinnedPlan, PinnedRegion, misfit};
use crate::site::{Optimized, Piece, Site};
use crate::tune::Grounds;
use crate::{CandidateRecord, Device, Error, Outcome, Settings, Stop, TuningRecord};

struct Replay<'a> {
    picker: Picker<'a>,
    picks: FxHashMap<(usize, &'a PinnedKernel), Arc<Pick>>,
}

/// The selection that `pinned` describes, if it fits `optimized`. It names some of `devices`.
pub(crate) fn replay(
    grounds: Grounds<'_>,
    settings: &Settings,
    optimized: &Optimized,
    pinned: &PinnedPlan,
    devices: &[Device],
) -> Result<Selection, Error> {
    let sites = &optimized.sites.steps;
    if sites.len() != pinned.regions.len() {
        let (then, now) = (pinned.regions.len(), sites.len());
        return Err(misfit(format!("their graph had {then} regions, but this one has {now}")));
    }
    let mut devices = devices.to_vec();
    devices.retain(|device| pinned.devices.contains(&device.position()));
    if devices.is_empty() {
        return Err(misfit("a plan has no device"));
    }
    let picker = Picker::new(grounds, settings, optimized, &|| false);
    let mut replay = Replay { picker, picks: FxHashMap::default() };
    let choices = sites.iter().zip(&pinned.regions).enumerate().map(|(number, (site, region))| {
        replay
            .choice(site, region, &devices)
            .map_err(|why| misfit(format!("region {number}, at {}: {why}", site.work.origin)))
    });
    Ok(Selection { choices: choices.collect::<Result<_, _>>()?, devices, is_open: false })
}

impl<'a> Replay<'a> {
    fn choice(
        &mut self,
        site: &Step<Site>,
        pinned: &'a PinnedRegion,
        devices: &[Device],
    ) -> Result<Choice, String> {
        let (optimized, sizes, arm) =
            (self.picker.optimized, self.picker.grounds.sizes, pinned.arm);
        let device = devices.iter().find(|device| device.position() == pinned.device);
        let device = device.ok_or_else(|| format!("there is no device {}", pinned.device))?;
        let mut standings = vec![Standing::Unweighed; site.work.arms().len()];
        let standing = standings.get_mut(arm).ok_or_else(|| format!("there is no arm {arm}"))?;
        let refusal = optimized.refusal(&site.work, arm, device.kind(), sizes);
        if let Some(Standing::Refused { why, .. }) = refusal.map_err(|error| error.to_string())? {
            return Err(why);
        }
        let pieces = site.work.pieces(arm, &optimized.structures);
        let pieces = &pieces.map_err(|error| error.to_string())?.steps;
        if pieces.len() != pinned.kernels.len() {
            let (then, now) = (pinned.kernels.len(), pieces.len());
            return Err(format!("arm {arm} had {then} kernels, but now has {now}"));
        }
        let picks = pieces.iter().zip(&pinned.kernels);
        let picks = picks.map(|(piece, kernel)| self.pick(site, piece, kernel, device));
        *standing = Standing::Ready(picks.collect::<Result<_, _>>()?);
        let decision =
            Decision { device: device.clone(), standings, winner: Some(arm), is_open: false };
        Ok(Choice { decisions: vec![decision], chosen: 0 })
    }

    fn pick(
        &mut self,
        site: &Step<Site>,
        piece: &Piece,
        pinned: &'a PinnedKernel,
        device: &Device,
    ) -> Result<Arc<Pick>, String> {
        let (Grounds { dispatcher, sizes, .. }, structure) = (self.picker.grounds, &piece.work);
        let entry = self.picker.optimized.entry(&structure.outline.backing);
        let (key, ops) = (structure.exact_key(sizes), &structure.fingerprint().summary);
        if key != pinned.key || entry.map(|entry| entry.kernel.name()) != pinned.adopted.as_deref()
        {
            let PinnedKernel { ops: old_ops, key: old_key, .. } = pinned;
            return Err(format!("a kernel computed {old_ops} ({old_key}), but now {ops} ({key})"));
        }
        if let Some(known) = self.picks.get(&(device.position(), pinned)) {
            return Ok(Arc::clone(known));
        }
        let mut pick = self.picker.unrecorded(structure, device).map_err(|e| e.to_string())?;
        let then = tuned_at(pinned, sizes);
        if matches!(pick.means, Means::Generated) && then != *sizes {
            pick.schedules.extend(schedules(structure, device, &then).unwrap_or_default());
        }
        let name = &pinned.schedule;
        let position =
            pick.position(name).ok_or_else(|| format!("{ops} has no schedule {name:?}"))?;
        pick.schedules = vec![pick.schedules.swap_remove(position)];
        let winner = CandidateRecord {
            name: name.clone(),
            outcome: Outcome::Won,
            time: None,
            least_ns: None,
            samples: 0,
            code: None,
        };
        let record = TuningRecord::settled(&structure.own_sizes(&then), Stop::Pinned);
        let record = Some(Arc::new(TuningRecord { candidates: vec![winner], ..record }));
        let pick = Arc::new(Pick { record, built: OnceLock::new(), ..pick });
        if let Some(entry) = entry {
            let compiled = &pick.build(dispatcher).map_err(|error| error.to_string())?.compiled;
            let (kernel, constants) = (&entry.kernel, constants(site, piece));
            contain(|| kernel.check(device, &structure.outline, &constants, compiled, sizes))
                .flatten()
                .map_err(|cause| format!("{} fails its check: {cause}", kernel.name()))?;
        }
        self.picks.insert((device.position(), pinned), Arc::clone(&pick));
        Ok(pick)
    }
}

/// The sizes, in the buckets of `sizes`, at which the schedule of `pinned` was offered.
fn tuned_at(pinned: &PinnedKernel, sizes: &Sizes) -> Sizes {
    let then = sizes.iter().map(|(name, size)| {
        let then = pinned.tuned_at.get(&**name).filter(|&&then| bucket(then) == bucket(size));
        (Arc::clone(name), then.map_or(size, |&then| then.max(0)))
    });
    then.collect()
}
