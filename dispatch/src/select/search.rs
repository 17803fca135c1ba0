//! The wide search, for those who ask for it.
//!
//! Regions of one signature are a *contest*. For the costly ones, further cuts are weighed and many
//! more schedules explored. Each contest's best few then meet the cost model's choice in runs of the
//! whole plan, which [confirm](super::confirm) one of them.

use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use pleach_fusion::Fusion;
use pleach_fusion::flow::{Region, Wired};
use pleach_graph::Tensor;
use pleach_kernel::{Clock, Timing, Variation};
use pleach_plan::{Data, Device};
use pleach_platform::Instant;
use rustc_hash::FxHashSet;

use super::confirm::{Contender, Contest, confirm};
use super::{Effort, Selector};
use crate::context::identity;
use crate::record::within_buckets;
use crate::tune::{Trial, explore};
use crate::{CandidateRecord, Candidates, Decision, Outcome, PlanningError, Progress, Standing};
use crate::{Stop, TuningRecord};

/// A contest's schedules are explored from this share of the plan's time, and its cuts from that.
const EXPLORED_SHARE: f64 = 0.01;
const CUT_SHARE: f64 = 0.05;

/// The rounds of exploring: at least, for all of the plan's time, and at most.
const ROUNDS: [f64; 3] = [2.0, 40.0, 8.0];

/// A round has a schedule for each thread that compiles, within these bounds.
const WIDTH: [usize; 2] = [8, 16];

/// So many explored schedules are checked, and race the winner so far.
const FINALISTS: usize = 3;

/// What takes this many times as long as the best, timed alone, is given up.
const FAR_BEHIND: f64 = 1.4;

impl Selector<'_> {
    /// Improves on `taken`, which has the decision that each region runs by.
    pub(super) fn search(
        &mut self,
        taken: &mut [Decision],
        devices: &[Device],
        inputs: &[Data],
    ) -> Result<(), PlanningError> {
        let (context, regions) = (self.context, &self.context.rewrite.regions.flow.nodes);
        let total_ns: f64 = taken.iter().map(Decision::expected_ns).sum();
        let (groups, mut contests, mut stops) = (self.unconfirmed(taken), Vec::new(), Vec::new());
        let left = groups.iter().map(Vec::len).sum::<usize>();
        let mut progress = Progress { done: regions.len() - left, total: regions.len() };
        for group in groups {
            let (region, decision) = (&regions[group[0]], &mut taken[group[0]]);
            let share = group.len() as f64 * decision.expected_ns() / total_ns;
            if share >= EXPLORED_SHARE && self.spent_budget().is_none() {
                self.report(progress);
                self.widen(region, decision, share)?;
            }
            progress.done += group.len();
            stops.push(self.spent_budget().map_or(Stop::Searched, Stop::OverBudget));
            contests.push(Contest {
                contenders: self.contenders(&region.work, decision),
                regions: group,
            });
        }
        if contests.is_empty() {
            return Ok(());
        }
        let winners = confirm(context, taken, devices, &contests, inputs)?;
        for ((contest, stop), winner) in
            contests.iter().zip(stops).zip(winners.into_iter().flatten())
        {
            let first = contest.regions[0];
            self.crown(
                &regions[first].work,
                &taken[first].device,
                &contest.contenders[winner],
                stop,
            );
        }
        for (region, decision) in regions.iter().zip(taken) {
            *decision = self.decide(region, &decision.device.clone(), Effort::Recall)?;
        }
        self.report(progress);
        Ok(())
    }

    /// The tuned regions that no search has settled, by signature and device, the costliest first.
    fn unconfirmed(&mut self, taken: &[Decision]) -> Vec<Vec<usize>> {
        let mut groups = IndexMap::<_, Vec<usize>>::new();
        for (position, (region, own)) in self.context.rewrite.regions.iter().zip(taken).enumerate()
        {
            let is_tuned = own.leader().and_then(Standing::measured_ns).is_some_and(|ns| ns > 0.0);
            let verdict = self.verdict(region, &own.device);
            let is_open = verdict.is_none_or(|verdict| verdict.is_open_to(self.allowed));
            if is_tuned && is_open && !region.offers_adopted() {
                groups.entry(identity(&region.signature, &own.device)).or_default().push(position);
            }
        }
        let cost = |group: &[usize]| group.len() as f64 * taken[group[0]].expected_ns();
        groups.sort_by(|_, a, _, b| cost(b).total_cmp(&cost(a)));
        groups.into_values().collect()
    }

    fn spent_budget(&self) -> Option<Duration> {
        self.allowed.filter(|&allowed| self.spent.time >= allowed)
    }

    fn widen(
        &mut self,
        region: &Wired<Region>,
        decision: &mut Decision,
        share: f64,
    ) -> Result<(), PlanningError> {
        if share >= CUT_SHARE && self.context.settings().fusion == Fusion::On {
            for cut in
                region.work.cuts().filter(|&cut| decision.winner != Some(cut)).collect::<Vec<_>>()
            {
                let standing = self.weigh(region, cut, decision, Effort::Measure)?;
                decision.set(cut, standing);
            }
        }
        let Some(arm) = decision.winner else { return Ok(()) };
        let [least, for_all, most] = ROUNDS;
        let (rounds, mut kernels) = ((least + for_all * share).min(most) as usize, Vec::new());
        for call in &region.work.calls(arm)?.nodes {
            let kernel = self.recall(&call.work, &decision.device)?;
            kernels.push(self.explored(kernel, &self.known(region, call), rounds)?);
        }
        decision.set(arm, Standing::Ready(kernels));
        Ok(())
    }

    /// `kernel`, with the best of the variations of its schedules.
    fn explored(
        &mut self,
        kernel: Arc<Candidates>,
        known: &[Option<Tensor>],
        rounds: usize,
    ) -> Result<Arc<Candidates>, PlanningError> {
        let is_due = |own: &&TuningRecord| own.stop == Stop::Finished && own.winner().is_some();
        let Some(mut record) = kernel.record.as_deref().filter(is_due).cloned() else {
            return Ok(kernel);
        };
        let (space, starts) = self.space(&kernel, &record);
        let mut field = Candidates::clone(&kernel);
        field.schedules = space.iter().map(|own| own.schedule.clone()).collect();
        let ranked = self.rank(&field, known, &space, &starts, rounds)?;
        let finalists = ranked.into_iter().filter(|&own| own > 0).take(FINALISTS);
        field.schedules =
            [0].into_iter().chain(finalists).map(|i| space[i].schedule.clone()).collect();
        if field.schedules.len() > 1 {
            let (raced, lasts) = self.measure(&field, known)?;
            if !lasts || raced.winner().is_none() {
                return Ok(kernel);
            }
            record.candidates.retain(|own| field.position(&own.name).is_none());
            record.candidates.extend(raced.candidates);
        }
        record.stop = if self.spent_budget().is_none() { Stop::Searched } else { record.stop };
        let mut kernel = Candidates::clone(&kernel);
        field.schedules.retain(|own| kernel.position(&own.name).is_none());
        kernel.schedules.extend(field.schedules);
        Ok(self.keep(&kernel, record, true))
    }

    /// The winner, and then the variations of the schedules that are not far behind it. Also gives
    /// the positions of those schedules.
    fn space(&self, kernel: &Candidates, record: &TuningRecord) -> (Vec<Variation>, Vec<usize>) {
        let sizes = within_buckets(&record.sizes, self.context.sizes);
        let (winner, close) = (kernel.schedule(), close_behind(kernel));
        let mut offered = kernel.offered_at(&sizes);
        offered.retain(|own| own.name == winner.name || close.contains(&&*own.name));
        offered.sort_by_key(|own| own.name != winner.name);
        let (mut space, mut groups, mut names) =
            (Vec::new(), FxHashSet::default(), FxHashSet::default());
        for own in offered.iter().filter(|own| groups.insert(&own.group)) {
            let all = kernel.variations(own, &sizes).into_iter();
            space.extend(all.filter(|own| names.insert(own.schedule.name.clone())));
        }
        match space.iter().position(|own| own.schedule.name == winner.name) {
            Some(position) => space.swap(0, position),
            None => space.insert(0, Variation { schedule: winner.clone(), numbers: Vec::new() }),
        }
        let starts = (1..space.len()).filter(|&i| close.contains(&&*space[i].schedule.name));
        let starts = starts.collect();
        (space, starts)
    }

    /// The positions of the best in `space`, which are the schedules of `field`.
    fn rank(
        &mut self,
        field: &Candidates,
        known: &[Option<Tensor>],
        space: &[Variation],
        starts: &[usize],
        rounds: usize,
    ) -> Result<Vec<usize>, PlanningError> {
        let context = self.context;
        let _alone = context.dispatcher().measuring.lock(context.interrupt)?;
        let (start, left) =
            (Instant::now(), self.allowed.map(|own| own.saturating_sub(self.spent.time)));
        let trial =
            (space.len() > 1).then(|| Trial::new(context, field, known, self.is_cold(field)));
        let Some(Ok(Ok(trial))) = trial else { return Ok(Vec::new()) };
        let goes_on = |round| round < rounds && left.is_none_or(|left| start.elapsed() < left);
        let width = context.threads().clamp(WIDTH[0], WIDTH[1]);
        let ranked = explore(space, starts, width, goes_on, &mut trial.unchecked());
        self.spent.time += start.elapsed();
        context.interrupt.check().map(|()| ranked)
    }

    /// The cost model's choice, the winner, its runner-up, and the next best arm.
    fn contenders(&self, region: &Region, decision: &Decision) -> Vec<Contender> {
        let ready = |arm: usize| Some((arm, decision.standings[arm].measured_ns()?));
        let with = |arm: usize, pick: &dyn Fn(&Candidates) -> Option<&str>| {
            let kernels = decision.standings[arm].kernels().iter();
            let kernels =
                kernels.map(|own| pick(own).map_or(Arc::clone(own), |name| crowned(own, name)));
            Contender { arm, kernels: kernels.collect() }
        };
        let leader = decision.winner.expect("a region is only placed where it can run");
        let plain = self.context.arms_in_order(region).into_iter().find_map(ready);
        let others = (0..decision.standings.len()).filter(|&arm| arm != leader).filter_map(ready);
        let rival = others.min_by(|a, b| a.1.total_cmp(&b.1));
        let rival = rival.filter(|&(_, ns)| ns < FAR_BEHIND * decision.expected_ns());
        let all = [
            Some(with(plain.map_or(leader, |(arm, _)| arm), &Candidates::untuned_choice)),
            Some(with(leader, &|_| None)),
            Some(with(leader, &|own| close_behind(own).first().copied())),
            rival.map(|(arm, _)| with(arm, &|_| None)),
        ];
        let mut distinct = Vec::new();
        for contender in all.into_iter().flatten() {
            if !distinct.contains(&contender) {
                distinct.push(contender);
            }
        }
        distinct
    }

    /// Puts on record that `winner` runs for `region`.
    fn crown(&mut self, region: &Region, device: &Device, winner: &Contender, stop: Stop) {
        for kernel in &winner.kernels {
            if let Some(record) = &kernel.record {
                self.keep(kernel, TuningRecord::clone(record), true);
            }
        }
        let ns = winner.kernels.iter().map(|own| own.expected_ns()).sum();
        let arm = CandidateRecord::won(winner.arm.to_string(), Timing { ns, clock: Clock::Wall });
        let sizes = region.signature.own_sizes(self.context.sizes);
        let verdict = TuningRecord { candidates: vec![arm], ..TuningRecord::settled(&sizes, stop) };
        self.keep_verdict(region, device, verdict);
    }
}

/// The names of the schedules that lost but are not far behind, the fastest first.
fn close_behind(kernel: &Candidates) -> Vec<&str> {
    let all = kernel.record.iter().flat_map(|record| &record.candidates);
    let lost =
        all.filter(|own| own.outcome == Outcome::Lost && kernel.position(&own.name).is_some());
    let mut close = Vec::from_iter(lost.filter_map(|own| Some((&*own.name, own.time?.ns))));
    close.retain(|&(_, ns)| ns < FAR_BEHIND * kernel.expected_ns());
    close.sort_by(|a, b| a.1.total_cmp(&b.1));
    close.into_iter().map(|(name, _)| name).collect()
}

/// `kernel`, with the schedule called `name` as its winner.
fn crowned(kernel: &Arc<Candidates>, name: &str) -> Arc<Candidates> {
    let Some(mut record) = kernel.record.as_deref().cloned() else { return Arc::clone(kernel) };
    record.crown(name);
    Arc::new(kernel.with_record(Arc::new(record)))
}
