//! The race: which candidates are timed, how often, and which wins.
//!
//! A machine's speed changes: other processes come and go, and a GPU raises its clock under load.
//! So only samples that were taken in turns are compared. In the *heats*, candidates enter one by one
//! in the cost model's order, and each is checked and then runs against the leader. Those that stay
//! close meet again in the *final*.

use pleach_kernel::{Clock, Schedule, Timing};
use rustc_hash::FxHashMap;

use crate::{CandidateRecord, Outcome, Stop, Tuning};

/// A candidate this many times slower than the leader is a clear loser.
const CLEAR_LOSS: f64 = 1.3;

/// Launches this long are steady, so a candidate whose samples add up to it needs no more of them.
const AMPLE_NS: f64 = 100e6;

/// A GPU that loses a timestamp gives the wall clock's time, which is longer by a round trip. Such a
/// sample is taken again, up to this often.
const MAX_RETAKES: usize = 8;

/// Where candidates run. A failure is an [`Outcome`] with a [problem](Outcome::problem).
pub(crate) trait Course {
    /// Says which candidates will enter next, so that they can be compiled side by side.
    fn expect(&mut self, _candidates: &[usize]) {}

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
    /// Those of its latest round.
    samples: Vec<f64>,
    taken: usize,
    least_ns: f64,
    clock: Clock,
    /// Its time over the leader's, as found when the two, or those before them, ran in turns.
    lag: f64,
    racing: bool,
}

impl Runner {
    const UNTRIED: Self = Self {
        outcome: Outcome::NotNeeded,
        samples: Vec::new(),
        taken: 0,
        least_ns: f64::INFINITY,
        clock: Clock::Wall,
        lag: 1.0,
        racing: false,
    };

    fn median(&self) -> f64 {
        let mut sorted = self.samples.clone();
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len().saturating_sub(1) / 2).copied().unwrap_or(f64::INFINITY)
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
    let runners = schedules.iter().map(|_| Runner::UNTRIED).collect();
    let mut race = Race { schedules, tuning, course, runners };
    let mut entrants: Vec<usize> = (0..schedules.len()).collect();
    let mut stop = Stop::Finished;
    while !entrants.is_empty() {
        if tuning.exhaustive {
            entrants.retain(|&entrant| race.enter(entrant));
            race.round(&entrants, tuning.max_samples);
            break;
        }
        stop = race.heats(&entrants, floor_ns);
        let finalists: Vec<_> = (0..schedules.len()).filter(|&i| race.runners[i].racing).collect();
        if finalists.len() > 1 {
            race.round(&finalists, tuning.max_samples);
        }
        entrants = race.owed_a_turn();
    }
    (race.finish(), stop)
}

impl Race<'_> {
    fn heats(&mut self, entrants: &[usize], floor_ns: Option<f64>) -> Stop {
        let (schedules, may_skip) = (self.schedules, floor_ns.is_some());
        let good_enough = floor_ns.zip(self.tuning.near_floor).map(|(floor, near)| floor * near);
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
            // A leader by default, after the others failed, has left the course and must come back.
            let leader = leader.filter(|&leader| self.runners[leader].racing || self.enter(leader));
            if !self.enter(entrant) {
                continue;
            }
            self.round(
                &Vec::from_iter(leader.into_iter().chain([entrant])),
                self.tuning.min_samples,
            );
            if self.leader() != Some(entrant) {
                *losses += usize::from(self.runners[entrant].outcome == Outcome::Lost);
            } else if good_enough.is_some_and(|ns| self.runners[entrant].median() <= ns) {
                return Stop::NearFloor;
            } else {
                *losses = 0;
            }
        }
        Stop::Finished
    }

    fn enter(&mut self, entrant: usize) -> bool {
        match self.course.enter(entrant) {
            Ok(()) => {
                (self.runners[entrant].outcome, self.runners[entrant].racing) =
                    (Outcome::Lost, true)
            }
            Err(failure) => self.fail(entrant, failure),
        }
        self.runners[entrant].racing
    }

    /// Times `field` in turns, up to `samples` times each. The leader, if any, must be among them.
    fn round(&mut self, field: &[usize], samples: usize) {
        let old_leader = self.leader();
        field.iter().for_each(|&runner| self.runners[runner].samples.clear());
        for turn in 1..=samples {
            for &runner in field {
                let is_ample = self.runners[runner].samples.iter().sum::<f64>() >= AMPLE_NS;
                if self.runners[runner].racing && (self.tuning.exhaustive || !is_ample) {
                    self.sample(runner);
                }
            }
            if turn >= self.tuning.min_samples && !self.tuning.exhaustive {
                let racing = self.drop_clear_losers(field, Runner::median);
                if racing <= 1 {
                    break;
                }
            }
        }
        let standing = |runner: &usize| self.runners[*runner].outcome == Outcome::Lost;
        let old_leader = old_leader.filter(standing);
        // With the leader gone, nothing ties the rounds together but the times themselves.
        let compared =
            (0..self.runners.len()).filter(|runner| old_leader.is_none() || field.contains(runner));
        let field: Vec<usize> = compared.filter(standing).collect();
        let best =
            field.iter().map(|&runner| self.runners[runner].median()).fold(f64::INFINITY, f64::min);
        if let Some(old_leader) = old_leader {
            let gain = self.runners[old_leader].median() / best;
            self.runners.iter_mut().for_each(|runner| runner.lag *= gain);
        }
        field
            .iter()
            .for_each(|&runner| self.runners[runner].lag = self.runners[runner].median() / best);
        self.drop_clear_losers(&Vec::from_iter(0..self.runners.len()), |runner| runner.lag);
    }

    /// The untried members of each group whose timed members have all failed; with no leader left,
    /// everyone untried.
    fn owed_a_turn(&self) -> Vec<usize> {
        let is_wiped_out = |group: &str| {
            let mut members = self.runners.iter().zip(self.schedules);
            members.all(|(runner, schedule)| {
                schedule.group != group || runner.outcome != Outcome::Lost
            })
        };
        let is_owed = |&i: &usize| match self.runners[i].outcome {
            Outcome::OutOfPatience => is_wiped_out(&self.schedules[i].group),
            Outcome::NotNeeded => self.leader().is_none(),
            _ => false,
        };
        (0..self.runners.len()).filter(is_owed).collect()
    }

    fn sample(&mut self, position: usize) {
        let mut sampled = self.course.sample(position);
        if self.runners.iter().any(|runner| runner.clock == Clock::Timestamps) {
            for _ in 0..MAX_RETAKES {
                let Ok(Timing { clock: Clock::Wall, .. }) = sampled else { break };
                sampled = self.course.sample(position);
            }
        }
        match sampled {
            Ok(Timing { ns, clock }) => {
                let runner = &mut self.runners[position];
                runner.samples.push(ns);
                (runner.taken, runner.least_ns, runner.clock) =
                    (runner.taken + 1, runner.least_ns.min(ns), clock);
            }
            Err(failure) => self.fail(position, failure),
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

    /// Retires those of `field` that are far behind by `measure`, and gives how many are left.
    fn drop_clear_losers(&mut self, field: &[usize], measure: fn(&Runner) -> f64) -> usize {
        let racing: Vec<usize> =
            field.iter().copied().filter(|&i| self.runners[i].racing).collect();
        let best = racing.iter().map(|&i| measure(&self.runners[i])).fold(f64::INFINITY, f64::min);
        let (close, far): (Vec<_>, Vec<_>) =
            racing.into_iter().partition(|&i| measure(&self.runners[i]) <= best * CLEAR_LOSS);
        far.into_iter().for_each(|runner| self.retire(runner));
        close.len()
    }

    fn leader(&self) -> Option<usize> {
        let timed = (0..self.runners.len())
            .filter(|&i| self.runners[i].outcome == Outcome::Lost && self.runners[i].taken > 0);
        timed.min_by(|&a, &b| self.runners[a].lag.total_cmp(&self.runners[b].lag))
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
                least_ns: is_timed.then_some(runner.least_ns),
                samples: runner.taken,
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
