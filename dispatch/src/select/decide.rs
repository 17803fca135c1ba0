//! The decision at one site on one device: which arm, with which kernels.
//!
//! Generated arms are weighed in order of how few kernels they have, and then the adopted ones.

use std::sync::Arc;

use pleach_fusion::Fusion;
use pleach_graph::{Sizes, Tensor};
use pleach_telemetry::Reason;

use super::measure::REMATCHES;
use super::pick::{Means, Pick};
use super::picker::Picker;
use crate::flow::{Step, Wire};
use crate::site::{Piece, Site, adopted_in, piece_count};
use crate::{Device, Error, Outcome, Stop};

/// An arm with more kernels must be this many times faster than the leader's quickest sample. Timed
/// alone, each of them has its operands in a cache, and none pays for waiting on the one before.
/// And arms are timed at different moments, at which a busy machine may have slowed the leader.
const MARGIN: f64 = 1.1;

/// It must also gain this much for each further kernel. In a batch a kernel's code and operands stay
/// at hand, so it takes less than it does once in a long run.
const EXTRA_KERNEL_NS: f64 = 2e3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effort {
    /// Use what is on record.
    Recall,
    /// Also tune what is not.
    Measure,
}

/// How one arm stands.
#[derive(Clone)]
pub(crate) enum Standing {
    /// It can run, with a pick for each of its pieces.
    Ready(Vec<Arc<Pick>>),
    /// It cannot take less than this, which is too long.
    Behind { floor_ns: f64 },
    /// It cannot run here, for a reason that may count as a miss.
    Refused { miss: Option<Reason>, why: String },
    /// It was not looked at.
    Unweighed,
}

#[derive(Clone)]
pub(crate) struct Decision {
    pub(crate) device: Device,
    pub(crate) standings: Vec<Standing>,
    pub(crate) winner: Option<usize>,
    /// Whether tuning might change it.
    pub(crate) is_open: bool,
}

impl Standing {
    pub(crate) fn picks(&self) -> &[Arc<Pick>] {
        if let Self::Ready(picks) = self { picks } else { &[] }
    }

    /// The sum of its pieces' times, if all were measured.
    pub(crate) fn measured_ns(&self) -> Option<f64> {
        let Self::Ready(picks) = self else { return None };
        let busy = picks.iter().filter(|pick| !matches!(pick.means, Means::Idle));
        busy.map(|pick| Some(pick.time()?.ns)).sum()
    }

    /// What an arm with more kernels must take less than, if this one was measured.
    fn time_to_beat(&self) -> Option<f64> {
        let least = |pick: &Arc<Pick>| pick.record.as_ref()?.winner()?.least_ns;
        self.measured_ns().map(|_| self.picks().iter().filter_map(least).sum::<f64>() / MARGIN)
    }

    fn expected_ns(&self) -> f64 {
        self.picks().iter().map(|pick| pick.expected_ns()).sum()
    }

    fn pins(&self) -> usize {
        self.picks()
            .iter()
            .filter(|pick| pick.entry().is_some_and(|entry| entry.is_pinned()))
            .count()
    }

    fn beats(&self, leader: &Self) -> bool {
        let is_adopted = self.picks().iter().any(|pick| pick.entry().is_some());
        match (self.measured_ns(), leader.time_to_beat()) {
            _ if self.pins() != leader.pins() => self.pins() > leader.pins(),
            _ if is_adopted => self.expected_ns() < leader.expected_ns(),
            (Some(own), Some(to_beat)) => {
                let extra = self.picks().len().saturating_sub(leader.picks().len());
                own + extra as f64 * EXTRA_KERNEL_NS < to_beat
            }
            _ => false,
        }
    }

    fn refused(miss: impl Into<Option<Reason>>, why: impl Into<String>) -> Self {
        Self::Refused { miss: miss.into(), why: why.into() }
    }
}

impl Decision {
    pub(crate) fn picks(&self) -> &[Arc<Pick>] {
        self.leader().map_or(&[], Standing::picks)
    }

    pub(crate) fn expected_ns(&self) -> f64 {
        self.leader().map_or(f64::INFINITY, Standing::expected_ns)
    }

    pub(crate) fn pins(&self) -> usize {
        self.leader().map_or(0, Standing::pins)
    }

    pub(crate) fn leader(&self) -> Option<&Standing> {
        Some(&self.standings[self.winner?])
    }
}

impl Picker<'_> {
    pub(super) fn decide(
        &mut self,
        site: &Step<Site>,
        device: &Device,
        effort: Effort,
    ) -> Result<Decision, Error> {
        let arms = site.work.arms();
        let standings = vec![Standing::Unweighed; arms.len()];
        let mut decision =
            Decision { device: device.clone(), standings, winner: None, is_open: false };
        let mut order: Vec<usize> = (0..arms.len()).collect();
        order.sort_by_cached_key(|&arm| {
            (adopted_in(&arms[arm]).next().is_some(), piece_count(&arms[arm]))
        });
        match self.settings.forced {
            _ if self.settings.fusion == Fusion::Off => order = vec![0],
            Some((forced, _)) => order.insert(0, forced % arms.len()),
            None => {}
        }
        for arm in order {
            let standing = self.weigh(site, arm, &mut decision, effort)?;
            let wins = |decision: &Decision| {
                matches!(standing, Standing::Ready(_))
                    && decision.leader().is_none_or(|leader| standing.beats(leader))
            };
            for _ in 0..REMATCHES {
                if wins(&decision) && effort == Effort::Measure {
                    self.give_leader_a_rematch(site, &mut decision)?;
                }
            }
            if wins(&decision) {
                decision.winner = Some(arm);
            }
            decision.standings[arm] = standing;
            if self.settings.forced.is_some() && decision.winner.is_some() {
                break;
            }
        }
        Ok(decision)
    }

    /// The leader was timed earlier, when the machine may have been slower.
    fn give_leader_a_rematch(
        &mut self,
        site: &Step<Site>,
        decision: &mut Decision,
    ) -> Result<(), Error> {
        let Some(leader) = decision.winner else { return Ok(()) };
        let pieces = &site.work.pieces(leader, &self.optimized.structures)?.steps;
        let picks = pieces
            .iter()
            .zip(decision.picks())
            .map(|(piece, pick)| self.retime(pick, &constants(site, piece)));
        decision.standings[leader] = Standing::Ready(picks.collect::<Result<_, _>>()?);
        Ok(())
    }

    fn weigh(
        &mut self,
        site: &Step<Site>,
        arm: usize,
        decision: &mut Decision,
        effort: Effort,
    ) -> Result<Standing, Error> {
        let (optimized, device) = (self.optimized, &decision.device.clone());
        let is_adopted = adopted_in(&site.work.arms()[arm]).next().is_some();
        let time_to_beat = match decision.leader().filter(|_| !is_adopted) {
            Some(leader) => match leader.time_to_beat() {
                Some(_) if self.settings.tuning.exhaustive => f64::INFINITY,
                Some(ns) => ns,
                None => return Ok(Standing::Unweighed),
            },
            None => f64::INFINITY,
        };
        if let Some(refusal) =
            optimized.refusal(&site.work, arm, device.kind(), self.grounds.sizes)?
        {
            return Ok(refusal);
        }
        let pieces = &site.work.pieces(arm, &optimized.structures)?.steps;
        // An adopted kernel is always timed, and so is what it must beat.
        let is_contested = site.work.arms().iter().any(|arm| adopted_in(arm).next().is_some());
        let mut floor_ns: f64 = pieces.iter().map(|piece| self.floor_ns(&piece.work, device)).sum();
        let mut picks = Vec::with_capacity(pieces.len());
        for piece in pieces {
            if floor_ns >= time_to_beat {
                return Ok(Standing::Behind { floor_ns });
            }
            let mut pick = match self.recall(&piece.work, device) {
                Ok(pick) => pick,
                Err(error) => {
                    return Ok(Standing::refused(Reason::MissingFeature, error.to_string()));
                }
            };
            let competes = is_contested || !matches!(pick.means, Means::Host);
            let is_due = pick.entry().is_some_and(|entry| {
                entry.is_pinned() || self.settings.forced.is_some() || self.stored(&pick).is_some()
            });
            if competes && (effort == Effort::Measure || is_due) {
                let always = is_adopted || (is_contested && decision.winner.is_none());
                pick = self.tune(&pick, &constants(site, piece), always)?;
            }
            let is_settled = pick
                .record
                .as_ref()
                .is_some_and(|record| matches!(record.stop, Stop::OverBudget(_)));
            decision.is_open |= competes && (self.is_open(&pick) || (is_contested && is_settled));
            if let Some(refusal) = refusal(&pick, self.grounds.sizes) {
                return Ok(refusal);
            }
            floor_ns += pick.time().map_or(0.0, |time| time.ns - pick.floor_ns);
            picks.push(pick);
        }
        Ok(Standing::Ready(picks))
    }
}

/// For each input of `piece`, its value if it is a constant.
pub(super) fn constants(site: &Step<Site>, piece: &Piece) -> Vec<Option<Tensor>> {
    let outside = piece.inputs.iter().map(|wire| match wire {
        Wire::Input(input) => &site.inputs[*input],
        _ => wire,
    });
    outside
        .map(|wire| if let Wire::Constant(tensor) = wire { Some(tensor.clone()) } else { None })
        .collect()
}

/// Why no candidate of `pick` may run, if none may.
fn refusal(pick: &Pick, sizes: &Sizes) -> Option<Standing> {
    let limit = pick.device.info().max_buffer_bytes as f64;
    let mut types = pick.structure.input_types().chain(pick.structure.output_types());
    if let Some(ty) = types
        .find(|ty| super::bytes_of(ty, sizes) > limit)
        .filter(|_| !matches!(pick.means, Means::Host))
    {
        let why = format!("{ty} takes more than the {limit} bytes that a buffer can hold");
        return Some(Standing::refused(Reason::MissingFeature, why));
    }
    let record = pick.record.as_ref();
    if record.is_some_and(|record| record.winner().is_some()) || matches!(pick.means, Means::Host) {
        return None;
    }
    let failed = record.and_then(|record| record.candidates.first());
    match (failed, pick.entry()) {
        (Some(failed), _) => {
            let is_limit = matches!(failed.outcome, Outcome::Unsupported(_));
            let reason = if is_limit { Reason::MissingFeature } else { Reason::CheckFailed };
            Some(Standing::refused(
                reason,
                format!("{}: {}", pick.source(&failed.name), failed.outcome),
            ))
        }
        (None, Some(entry)) => Some(Standing::refused(
            None,
            format!("{} is not checked here yet", entry.kernel.name()),
        )),
        (None, None) => None,
    }
}
