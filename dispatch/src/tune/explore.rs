//! A search through more schedules than can be timed.
//!
//! It goes in rounds. The time of each untried schedule is predicted from those near it that were
//! timed. Half of a round are the most promising, and the rest are spread among the others, more
//! narrowly from round to round. All are timed in turns with the first schedule, the *anchor*, and
//! known by their *lag*: their time over the anchor's.

use pleach_kernel::Variation;

use super::Course;

/// The samples of each schedule. One with this much lag gets just one.
const TURNS: usize = 3;
const HOPELESS: f64 = 1.5;

/// What a schedule that fails counts as, and the most that a slow one does.
const WORST: f64 = 3.0;

/// Each step from the nearest timed schedule is expected to cost this share of the time.
const STEP: f64 = 0.02;

/// The search ends after so many rounds in a row that gained less than this factor.
const PATIENCE: usize = 2;
const GAIN: f64 = 1.01;

/// The positions of the schedules that were timed and are not hopeless, the fastest first.
/// `starts` are timed first. `goes_on` is asked before each round of `width`.
pub(crate) fn explore(
    space: &[Variation],
    starts: &[usize],
    width: usize,
    mut goes_on: impl FnMut(usize) -> bool,
    course: &mut dyn Course,
) -> Vec<usize> {
    if course.enter(0).is_err() {
        return Vec::new();
    }
    let (mut lags, mut idle_rounds) = (vec![(0, 1.0)], 0);
    lags.extend(time(starts, course));
    for round in (0..).take_while(|&round| goes_on(round)) {
        let least = |lags: &[(usize, f64)]| lags.iter().map(|own| own.1).fold(WORST, f64::min);
        let (before, field) = (least(&lags), next_round(space, &lags, width, round));
        lags.extend(time(&field, course));
        idle_rounds = if least(&lags) * GAIN < before { 0 } else { idle_rounds + 1 };
        if idle_rounds == PATIENCE || field.is_empty() {
            break;
        }
    }
    lags.sort_by(|a, b| a.1.total_cmp(&b.1));
    lags.into_iter().filter(|&(_, lag)| lag < HOPELESS).map(|(position, _)| position).collect()
}

fn next_round(
    space: &[Variation],
    lags: &[(usize, f64)],
    width: usize,
    round: usize,
) -> Vec<usize> {
    let untried = (0..space.len()).filter(|&own| lags.iter().all(|&(tried, _)| tried != own));
    let mut ranked = Vec::from_iter(untried.map(|own| (own, predict(space, lags, own))));
    ranked.sort_by(|a, b| a.1.total_cmp(&b.1));
    let (first, rest) = ranked.split_at(ranked.len().min(width / 2));
    let stride = ((rest.len() >> (2 * round + 1).min(32)) / (width / 2)).max(1);
    let spread = rest.iter().skip(stride - 1).step_by(stride).take(width / 2);
    first.iter().chain(spread).map(|&(position, _)| position).collect()
}

/// The logarithm of the lag that `position` is expected to have.
fn predict(space: &[Variation], lags: &[(usize, f64)], position: usize) -> f64 {
    let (mut sum, mut weights, mut nearest) = (0.0, 0.0, f64::INFINITY);
    for &(tried, lag) in lags {
        let Some(distance) = space[position].distance(&space[tried]) else { continue };
        let weight = distance.max(0.5).powi(-4);
        (sum, weights, nearest) =
            (sum + weight * lag.ln(), weights + weight, nearest.min(distance));
    }
    if weights > 0.0 { sum / weights + STEP * nearest } else { WORST.ln() }
}

/// The lag of each of `field`.
fn time(field: &[usize], course: &mut dyn Course) -> Vec<(usize, f64)> {
    course.expect(field);
    let mut racing: Vec<bool> = field.iter().map(|&own| course.enter(own).is_ok()).collect();
    let (mut anchor, mut times) = (f64::INFINITY, vec![f64::INFINITY; field.len()]);
    for _ in 0..TURNS {
        let mut sample = |own| course.sample(own).map_or(f64::INFINITY, |time| time.ns);
        anchor = anchor.min(sample(0));
        for ((&own, ns), is_racing) in field.iter().zip(&mut times).zip(&mut racing) {
            if *is_racing {
                *ns = ns.min(sample(own));
                *is_racing = *ns < HOPELESS * anchor;
            }
        }
    }
    field.iter().for_each(|&own| course.leave(own));
    let lag = |ns: f64| if anchor.is_finite() { (ns / anchor).min(WORST) } else { WORST };
    field.iter().copied().zip(times.into_iter().map(lag)).collect()
}

#[cfg(test)]
mod tests {
    use pleach_kernel::{Clock, Schedule, Timing, combinations};

    use super::*;
    use crate::Outcome;

    /// Times rise with the distance from one place, and a slice of the space does not compile.
    struct Bowl<'a> {
        space: &'a [Variation],
        bottom: usize,
        entered: usize,
    }

    impl Course for Bowl<'_> {
        fn enter(&mut self, candidate: usize) -> Result<(), Outcome> {
            self.entered += 1;
            let fails = self.space[candidate].numbers[3] == 32;
            if fails { Err(Outcome::Failed("too large".into())) } else { Ok(()) }
        }

        fn sample(&mut self, candidate: usize) -> Result<Timing, Outcome> {
            let distance = self.space[candidate].distance(&self.space[self.bottom]).unwrap();
            Ok(Timing { ns: 100.0 * 1.1_f64.powf(distance), clock: Clock::Wall })
        }

        fn leave(&mut self, _: usize) {}
    }

    #[test]
    fn it_finds_the_bottom_without_timing_most_of_the_space() {
        let variation = |numbers: [u32; 4]| Variation {
            schedule: Schedule::new(format!("{numbers:?}"), "group", ()),
            numbers: numbers.into(),
        };
        let space = Vec::from_iter(combinations([&[1, 2, 4, 8, 16, 32]; 4]).map(variation));
        for wanted in [[8, 2, 16, 4], [1, 32, 4, 1], [2, 2, 2, 16]] {
            let bottom = space.iter().position(|own| own.numbers == wanted).unwrap();
            let mut bowl = Bowl { space: &space, bottom, entered: 0 };
            assert_eq!(explore(&space, &[], 16, |round| round < 12, &mut bowl)[0], bottom);
            assert!(bowl.entered < space.len() / 8, "{} were tried", bowl.entered);
        }
    }
}
