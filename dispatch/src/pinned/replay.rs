//! The choices that a pinned plan stands for.
//!
//! This release's plans are repeated exactly, or refused. In another's, regions may have been cut
//! otherwise and schedules may be gone. Its choices are then found by their kernels' keys, and the
//! cost model fills in the rest.

use std::sync::Arc;

use pleach_fusion::flow::{Region, Signature};
use pleach_plan::Device;
use rustc_hash::FxHashMap;

use super::format::{PinnedFile, PinnedKernel, PinnedPlan, PinnedRegion};
use super::misfit;
use crate::dictate::{Dictation, take_last};
use crate::record::within_buckets;
use crate::{
    Candidates, Context, Decision, PlanningError, Selection, Standing, Stop, TuningRecord,
};

/// What a kernel computes, and the adopted kernel that computes it.
type Name<'a> = (String, Option<&'a str>);

impl PinnedKernel {
    fn name(&self) -> Name<'_> {
        (self.key.clone(), self.adopted.as_deref())
    }

    /// Puts its schedule first among `candidates`, and gives whether it is there.
    fn prefer(&self, context: &Context<'_>, candidates: &mut Candidates) -> bool {
        let then = within_buckets(&self.tuned_at, context.sizes);
        let Some(position) = candidates.find_or_add(&self.schedule, &then) else { return false };
        candidates.schedules[..=position].rotate_right(1);
        let record = TuningRecord::settled(&candidates.signature.own_sizes(&then), Stop::Pinned);
        candidates.record = Some(Arc::new(record));
        true
    }
}

impl PinnedFile {
    /// The choices of `plan`, which is one of its own, among [its devices](Self::devices_in).
    pub fn replay(
        &self,
        context: &Context<'_>,
        plan: &PinnedPlan,
        devices: &[Device],
    ) -> Result<Selection, PlanningError> {
        let (is_foreign, mut devices) = (self.is_of_another_release(devices), devices.to_vec());
        devices.retain(|device| plan.devices.contains(&device.position()));
        if devices.is_empty() {
            return Err(misfit("a plan has no device"));
        }
        let follow = if is_foreign { PinnedPlan::keep_what_exists } else { PinnedPlan::repeat };
        let decisions = follow(plan, context, &devices)?;
        take_last(context, devices, decisions)
    }
}

impl PinnedPlan {
    fn repeat(
        &self,
        context: &Context<'_>,
        devices: &[Device],
    ) -> Result<Vec<Vec<Decision>>, PlanningError> {
        let (regions, mut dictation) =
            (&context.rewrite.regions.flow.nodes, Dictation::new(context));
        if regions.len() != self.regions.len() {
            let (then, now) = (self.regions.len(), regions.len());
            return Err(misfit(format!("their graph had {then} regions, but this one has {now}")));
        }
        let decisions =
            regions.iter().zip(&self.regions).enumerate().map(|(number, (region, then))| {
                let at = |why| misfit(format!("region {number}, at {}: {why}", region.work.origin));
                then.verify(context, &region.work).map_err(at)?;
                let device = devices.iter().find(|device| device.position() == then.device);
                let device =
                    device.ok_or_else(|| at(format!("there is no device {}", then.device)))?;
                let wish = |call: usize, own: &mut Candidates| {
                    let PinnedKernel { ops, schedule, .. } = &then.kernels[call];
                    let is_there = then.kernels[call].prefer(context, own);
                    own.schedules.truncate(1);
                    if is_there {
                        Ok(())
                    } else {
                        Err(format!("{ops} has no schedule {schedule:?}"))
                    }
                };
                let decisions = dictation.first_runnable(region, [device], &[then.arm], &wish)?;
                match &decisions[0].standings[then.arm] {
                    Standing::Refused { why, .. } => Err(at(why.clone())),
                    _ => Ok(decisions),
                }
            });
        decisions.collect()
    }

    fn keep_what_exists(
        &self,
        context: &Context<'_>,
        devices: &[Device],
    ) -> Result<Vec<Vec<Decision>>, PlanningError> {
        let kernels = self.regions.iter().flat_map(|region| {
            region.kernels.iter().map(|kernel| ((region.device, kernel.name()), kernel))
        });
        let kernels: FxHashMap<_, _> = kernels.collect();
        let wish = |_, own: &mut Candidates| {
            let then = kernels.get(&(own.device.position(), name_of(context, &own.signature)));
            then.into_iter().for_each(|then| _ = then.prefer(context, own));
            Ok(())
        };
        let by_kernels: FxHashMap<_, _> =
            self.regions.iter().map(|own| (own.names(), own)).collect();
        let (mut dictation, mut decisions, mut place) = (Dictation::new(context), Vec::new(), None);
        for (number, region) in context.rewrite.regions.flow.nodes.iter().enumerate() {
            let mut arms = context.arms_in_order(&region.work);
            let kept = arms.iter().find_map(|&arm| {
                let calls = region.work.calls(arm).ok()?.nodes.iter();
                let names: Vec<_> = calls.map(|call| name_of(context, &call.work)).collect();
                let then = self.regions.get(number).filter(|same| same.names() == names);
                Some((arm, then.or_else(|| by_kernels.get(&names).copied())?.device))
            });
            // A region that is new stays where the one before it ran.
            place = kept.map(|(_, device)| device).or(place);
            let mut order: Vec<&Device> = devices.iter().collect();
            order.sort_by_key(|device| Some(device.position()) != place);
            arms.sort_by_key(|&arm| Some(arm) != kept.map(|(arm, _)| arm));
            decisions.push(dictation.first_runnable(region, order, &arms, &wish)?);
        }
        Ok(decisions)
    }
}

impl PinnedRegion {
    fn names(&self) -> Vec<Name<'_>> {
        self.kernels.iter().map(PinnedKernel::name).collect()
    }

    /// Checks that its arm of `region` has the kernels that it had.
    fn verify(&self, context: &Context<'_>, region: &Region) -> Result<(), String> {
        let arm = self.arm;
        region.has_arm(arm).then_some(()).ok_or_else(|| format!("there is no arm {arm}"))?;
        let calls = &region.calls(arm).map_err(|error| error.to_string())?.nodes;
        if calls.len() != self.kernels.len() {
            let (then, now) = (self.kernels.len(), calls.len());
            return Err(format!("arm {arm} had {then} kernels, but now has {now}"));
        }
        calls.iter().zip(&self.kernels).try_for_each(|(call, then)| {
            let (name, ops) = (name_of(context, &call.work), call.work.summary());
            let changed = || {
                format!("a kernel computed {} ({}), but now {ops} ({})", then.ops, then.key, name.0)
            };
            if name == then.name() { Ok(()) } else { Err(changed()) }
        })
    }
}

fn name_of<'a>(context: &Context<'a>, signature: &Signature) -> Name<'a> {
    let entry = context.rewrite.entry(signature.backing());
    (signature.exact_key(context.sizes), entry.map(|entry| entry.kernel.name()))
}
