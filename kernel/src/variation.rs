//! The wide space of schedules that a search goes through.

use crate::Schedule;

/// A schedule, and its place among the others of its group.
#[derive(Clone, Debug)]
pub struct Variation {
    /// The schedule.
    pub schedule: Schedule,
    /// Its parameters, each at least 1. Schedules whose numbers differ little tend to run alike.
    pub numbers: Vec<u32>,
}

impl Schedule {
    /// The one called `name` among those that are `offered`, or else among their variations.
    pub fn find(
        name: &str,
        offered: &[Self],
        vary: impl Fn(&Self) -> Vec<Variation>,
    ) -> Option<Self> {
        let varied = offered.iter().flat_map(vary).map(|own| own.schedule);
        offered.iter().cloned().chain(varied).find(|own| own.name == name)
    }
}

impl Variation {
    /// How many doublings and halvings lead to `other`, if that is of the same group.
    pub fn distance(&self, other: &Self) -> Option<f64> {
        let steps = |(&own, &other): (&u32, &u32)| (f64::from(own) / f64::from(other)).log2().abs();
        let is_kin = self.schedule.group == other.schedule.group;
        is_kin.then(|| self.numbers.iter().zip(&other.numbers).map(steps).sum())
    }
}

/// Every way to take one value from each of `choices`.
pub fn combinations<const N: usize>(choices: [&[u32]; N]) -> impl Iterator<Item = [u32; N]> {
    (0..choices.iter().map(|values| values.len()).product()).map(move |mut rest: usize| {
        choices.map(|values| {
            let value = values[rest % values.len()];
            rest /= values.len();
            value
        })
    })
}
