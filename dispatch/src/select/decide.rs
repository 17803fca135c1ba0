//! The decision for one region on one device: which arm, with which kernels.

use std::sync::Arc;

use pleach_fusion::flow::{Region, Wired, adopted_in};
use pleach_plan::Device;
use pleach_telemetry::Reason;

use super::measure::REMATCHES;
use super::{Effort, Selector};
use crate::{Candidates, Decision, Implementation, Outcome, PlanningError, Standing, Stop};

/// An arm with more kernels must be this many times faster than the leader's quickest sample. Timed
/// alone, each of them has its operands in a cache, and none pays for waiting on the one before.
/// And arms are timed at different moments, at which a busy machine may have slowed the leader.
const MARGIN: f64 = 1.1;

/// It must also gain this much for each further kernel. In a batch a kernel's code and operands stay
/// at hand, so it takes less than it does once in a long run.
const EXTRA_KERNEL_NS: f64 = 2e3;

impl Standing {
    /// What an arm with more kernels must take less than, if this one was measured.
    fn time_to_beat(&self) -> Option<f64> {
        let least = |kernel: &Arc<Candidates>| kernel.record.as_ref()?.winner()?.least_ns;
        self.measured_ns().map(|_| self.kernels().iter().filter_map(least).sum::<f64>() / MARGIN)
    }

    fn beats(&self, leader: &Self) -> bool {
        let is_adopted = self.kernels().iter().any(|kernel| kernel.entry().is_some());
        match (self.measured_ns(), leader.time_to_beat()) {
            _ if self.forced_kernels() != leader.forced_kernels() => {
                self.forced_kernels() > leader.forced_kernels()
            }
            _ if is_adopted => self.expected_ns() < leader.expected_ns(),
            (Some(own), Some(to_beat)) => {
                let extra = self.kernels().len().saturating_sub(leader.kernels().len());
                own + extra as f64 * EXTRA_KERNEL_NS < to_beat
            }
            _ => false,
        }
    }
}

impl Selector<'_> {
    pub(super) fn decide(
        &mut self,
        region: &Wired<Region>,
        device: &Device,
        effort: Effort,
    ) -> Result<Decision, PlanningError> {
        let mut decision = Decision::unweighed(device, region.work.arms().len());
        for arm in self.context.arms_in_order(&region.work) {
            let standing = self.weigh(region, arm, &mut decision, effort)?;
            let wins = |decision: &Decision| {
                matches!(standing, Standing::Ready(_))
                    && decision.leader().is_none_or(|leader| standing.beats(leader))
            };
            for _ in 0..REMATCHES {
                if wins(&decision) && effort == Effort::Measure {
                    self.give_leader_a_rematch(region, &mut decision)?;
                }
            }
            if wins(&decision) {
                decision.winner = Some(arm);
            }
            decision.set(arm, standing);
        }
        let confirmed = self.confirmed_arm(&region.work, device);
        if let Some(arm) = confirmed.filter(|&arm| decision.winner != Some(arm)) {
            let leader = decision.winner.take();
            let standing = self.weigh(region, arm, &mut decision, effort)?;
            decision.winner =
                if matches!(standing, Standing::Ready(_)) { Some(arm) } else { leader };
            decision.set(arm, standing);
        }
        Ok(decision)
    }

    /// The leader was timed earlier, when the machine may have been slower.
    fn give_leader_a_rematch(
        &mut self,
        region: &Wired<Region>,
        decision: &mut Decision,
    ) -> Result<(), PlanningError> {
        let Some(leader) = decision.winner else { return Ok(()) };
        let calls = region.work.calls(leader)?.nodes.iter().zip(decision.kernels());
        let kernels = calls.map(|(call, kernel)| self.retime(kernel, &self.known(region, call)));
        decision.standings[leader] = Standing::Ready(kernels.collect::<Result<_, _>>()?);
        Ok(())
    }

    pub(super) fn weigh(
        &mut self,
        region: &Wired<Region>,
        arm: usize,
        decision: &mut Decision,
        effort: Effort,
    ) -> Result<Standing, PlanningError> {
        let (context, device) = (self.context, &decision.device.clone());
        let is_adopted = adopted_in(region.work.arm(arm)).next().is_some();
        let time_to_beat = match decision.leader().filter(|_| !is_adopted) {
            Some(leader) => match leader.time_to_beat() {
                Some(_) if context.settings().tuning.exhaustive => f64::INFINITY,
                Some(ns) => ns,
                None => return Ok(Standing::Unweighed),
            },
            None => f64::INFINITY,
        };
        if let Some((miss, why)) = context.refusal(region, arm, device)? {
            return Ok(Standing::refused(miss, why));
        }
        let calls = &region.work.calls(arm)?.nodes;
        // An adopted kernel is always timed, and so is what it must beat.
        let is_contested = region.work.offers_adopted();
        let mut floor_ns: f64 = calls.iter().map(|call| self.floor_ns(&call.work, device)).sum();
        let mut kernels = Vec::with_capacity(calls.len());
        for call in calls {
            if floor_ns >= time_to_beat {
                return Ok(Standing::Behind { floor_ns });
            }
            let mut kernel = match self.recall(&call.work, device) {
                Ok(kernel) => kernel,
                Err(why) => return Ok(Standing::refused(Reason::MissingFeature, why.to_string())),
            };
            let competes = is_contested || !matches!(kernel.implementation, Implementation::Host);
            let is_due = kernel.entry().is_some_and(|own| own.is_pinned());
            if competes && (effort == Effort::Measure || is_due || self.stored(&kernel).is_some()) {
                let always = is_adopted || (is_contested && decision.winner.is_none());
                kernel = self.tune(kernel, &self.known(region, call), always)?;
            }
            let stop = kernel.record.as_ref().map(|record| &record.stop);
            let is_settled = matches!(stop, Some(Stop::OverBudget(_)));
            decision.is_open |= competes && (self.is_open(&kernel) || (is_contested && is_settled));
            if let Some(refusal) = refusal_by_record(&kernel) {
                return Ok(refusal);
            }
            floor_ns += kernel.time().map_or(0.0, |time| time.ns - kernel.floor_ns);
            kernels.push(kernel);
        }
        Ok(Standing::Ready(kernels))
    }
}

/// Why none of the candidates may run, if none may.
fn refusal_by_record(kernel: &Candidates) -> Option<Standing> {
    let record = kernel.record.as_ref();
    let is_host = matches!(kernel.implementation, Implementation::Host);
    if is_host || record.is_some_and(|record| record.winner().is_some()) {
        return None;
    }
    let Some(failed) = record.and_then(|record| record.candidates.first()) else {
        let name = kernel.entry()?.kernel.name();
        let why = record.map_or("not checked here yet".into(), |record| record.stop.to_string());
        return Some(Standing::refused(None, format!("{name} is {why}")));
    };
    let is_limit = matches!(failed.outcome, Outcome::Unsupported(_));
    let reason = if is_limit { Reason::MissingFeature } else { Reason::CheckFailed };
    Some(Standing::refused(reason, format!("{}: {}", kernel.source(&failed.name), failed.outcome)))
}
