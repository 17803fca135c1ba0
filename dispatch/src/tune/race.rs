//! The race: which candidates are timed, how often, and which wins.
//!
//! In the *heats*, candidates enter one by one in the cost model's order, and each is checked and
//! then timed a few times. In the *final*, those close to the leader are timed in turns, so that a
//! change in the machine's speed falls on all alike.

use pleach_kernel::{Clock, Schedule, Timing};
use rustc_hash::FxHashMap;

use super::{CandidateRecord, Outcome, Stop};
use crate::Tuning;

/// A candidate this many times slower than the leader is a clear loser.
const CLEAR_LOSS: f64 = 1.3;

/// Launches this long are steady, so a candidate whose samples add up to it needs no more of them.
const AMPLE_NS: f64 = 100e6;

/// Where candidates run. A failure is an [`Outcome`] with a [problem](Outcome::problem).
pub(crate) trait Course {
    /// Compiles, checks and warms up a candidate.
    fn enter(&mut self, candidate: usize) -> Result<(), Outcome>;

    /// The time of one launch of a candidate that has entered.
    fn sample(&mut self, candidate: usize) -> Result<Timing, Outcome>;

    /// Frees what a candidate holds.
    fn leave(&mut self, candidate: usize);
}

struct Runner {
    /// `Lost` from when it enters until it wins or fails.
    outcome: Outcome,
    samples: Vec<f64>,
    clock: Clock,
    racing: bool,
}

impl Runner {
    fn median(&self) -> f64 {
        let mut sorted = self.samples.clone();
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len().saturating_sub(1) / 2).copied().unwrap_or(f64::INFINITY)
    }

    fn is_untried(&self) -> bool {
        matches!(self.outcome, Outcome::NotNeeded | Outcome::OutOfPatience)
    }
}

struct Race<'a> {
    schedules: &'a [Schedule],
    tuning: &'a Tuning,
    course: &'a mut dyn Course,
    runners: Vec<Runner>,
}

/// Races `schedules`. Without `floor_ns` every one of them is timed.
pub(crate) fn race(
    schedules: &[Schedule],
    floor_ns: Option<f64>,
    tuning: &Tuning,
    course: &mut dyn Course,
) -> (Vec<CandidateRecord>, Stop) {
    let untried = |_| Runner {
        outcome: Outcome::NotNeeded,
        samples: Vec::new(),
        clock: Clock::Wall,
        racing: false,
    };
    let mut race =
        Race { schedules, tuning, course, runners: schedules.iter().map(untried).collect() };
    let floor_ns = floor_ns.filter(|_| !tuning.exhaustive);
    let mut entrants: Vec<usize> = (0..schedules.len()).collect();
    let mut stop = Stop::Finished;
    while !entrants.is_empty() {
        stop = race.heats(&entrants, floor_ns);
        race.last_round();
        entrants = race.owed_a_turn();
    }
    (race.finish(), stop)
}

impl Race<'_> {
    fn heats(&mut self, entrants: &[usize], floor_ns: Option<f64>) -> Stop {
        let (schedules, may_skip) = (self.schedules, floor_ns.is_some());
        let mut losses = FxHashMap::<&str, usize>::default();
        for &entrant in entrants {
            let (leader, losses) =
                (self.leader(), losses.entry(&schedules[entrant].group).or_default());
            if may_skip && leader.is_some() && schedules[entrant].generic {
                continue;
            }
            if may_skip && *losses >= self.tuning.patience {
                self.runners[entrant].outcome = Outcome::OutOfPatience;
                continue;
            }
            if !self.qualify(entrant) {
                continue;
            }
            *losses = if self.leader() == Some(entrant) { 0 } else { *losses + 1 };
            self.drop_clear_losers();
            let good_enough =
                floor_ns.zip(self.tuning.near_floor).map(|(floor, near)| floor * near);
            if good_enough.is_some_and(|ns| self.runners[entrant].median() <= ns) {
                return Stop::NearFloor;
            }
        }
        Stop::Finished
    }

    /// Enters `entrant` and takes its first samples. Gives whether it is still racing.
    fn qualify(&mut self, entrant: usize) -> bool {
        match self.course.enter(entrant) {
            Ok(()) => {
                self.runners[entrant].outcome = Outcome::Lost;
                self.runners[entrant].racing = true;
            }
            Err(failure) => self.fail(entrant, failure),
        }
        while self.wants_sample(entrant, self.tuning.min_samples) {
            self.sample(entrant);
        }
        self.runners[entrant].racing
    }

    fn last_round(&mut self) {
        loop {
            let racing = self.runners.iter().filter(|runner| runner.racing).count();
            let due =
                (0..self.runners.len()).filter(|&i| self.wants_sample(i, self.tuning.max_samples));
            let due: Vec<usize> = due.collect();
            if due.is_empty() || (racing == 1 && !self.tuning.exhaustive) {
                return;
            }
            due.into_iter().for_each(|runner| self.sample(runner));
            self.drop_clear_losers();
        }
    }

    /// The untried members of each group whose timed members have all failed; with no leader left,
    /// everyone untried.
    fn owed_a_turn(&self) -> Vec<usize> {
        let has_leader = self.leader().is_some();
        let is_wiped_out = |group: &str| {
            let members = self.runners.iter().zip(self.schedules);
            let mut timed = members
                .filter(|(runner, schedule)| schedule.group == group && !runner.samples.is_empty());
            timed.all(|(runner, _)| runner.outcome != Outcome::Lost)
        };
        let is_owed = |&i: &usize| match self.runners[i].outcome {
            Outcome::OutOfPatience if has_leader => is_wiped_out(&self.schedules[i].group),
            _ => !has_leader && self.runners[i].is_untried(),
        };
        (0..self.runners.len()).filter(is_owed).collect()
    }

    fn wants_sample(&self, runner: usize, samples: usize) -> bool {
        let runner = &self.runners[runner];
        let is_ample = !self.tuning.exhaustive && runner.samples.iter().sum::<f64>() >= AMPLE_NS;
        runner.racing && runner.samples.len() < samples && !is_ample
    }

    fn sample(&mut self, runner: usize) {
        match self.course.sample(runner) {
            Ok(time) => {
                self.runners[runner].samples.push(time.ns);
                self.runners[runner].clock = time.clock;
            }
            Err(failure) => self.fail(runner, failure),
        }
    }

    fn fail(&mut self, runner: usize, failure: Outcome) {
        self.runners[runner].outcome = failure;
        self.retire(runner);
    }

    fn retire(&mut self, runner: usize) {
        self.runners[runner].racing = false;
        self.course.leave(runner);
    }

    fn drop_clear_losers(&mut self) {
        let Some(leader) = self.leader().filter(|_| !self.tuning.exhaustive) else { return };
        let limit = self.runners[leader].median() * CLEAR_LOSS;
        for runner in 0..self.runners.len() {
            if self.runners[runner].racing && self.runners[runner].median() > limit {
                self.retire(runner);
            }
        }
    }

    fn leader(&self) -> Option<usize> {
        let standing =
            (0..self.runners.len()).filter(|&i| self.runners[i].outcome == Outcome::Lost);
        standing.min_by(|&a, &b| self.runners[a].median().total_cmp(&self.runners[b].median()))
    }

    fn finish(mut self) -> Vec<CandidateRecord> {
        if let Some(leader) = self.leader() {
            self.runners[leader].outcome = Outcome::Won;
        }
        let records = self.runners.into_iter().zip(self.schedules).map(|(runner, schedule)| {
            let is_timed = matches!(runner.outcome, Outcome::Won | Outcome::Lost);
            CandidateRecord {
                name: schedule.name.clone(),
                time: is_timed.then(|| Timing { ns: runner.median(), clock: runner.clock }),
                least_ns: runner.samples.iter().copied().reduce(f64::min).filter(|_| is_timed),
                samples: runner.samples.len(),
                outcome: runner.outcome,
                code: None,
            }
        });
        records.collect()
    }
}

#[cfg(test)]
#[path = "race_tests.rs"]
mod tests;
