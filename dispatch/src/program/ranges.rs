//! The declared ranges of named dimensions, and the size buckets within them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use pleach_graph::{Dag, Dim, GraphError, Sizes};

use super::Program;
use crate::Error;
use crate::key::bucket;
use crate::plan::Request;
use crate::select::Residence;

/// The most combinations of buckets that are warmed up. Each is a plan to tune and to keep.
const MAX_BUCKETS: usize = 1024;

#[derive(Clone, Debug, Default)]
pub(crate) struct Ranges(BTreeMap<Arc<str>, RangeInclusive<usize>>);

fn fault(name: &str, problem: String) -> Error {
    Error::Dimension { name: name.into(), problem }
}

impl Ranges {
    pub(crate) fn declare(&mut self, name: &str, range: RangeInclusive<usize>) {
        self.0.insert(name.into(), range);
    }

    /// Checks that each range holds something, and is for one of `dimensions`.
    pub(super) fn verify(&self, dimensions: &[Arc<str>]) -> Result<(), Error> {
        self.0.iter().try_for_each(|(name, range)| match range {
            _ if !dimensions.contains(name) => {
                Err(fault(name, format!("is not one of the graph's: {dimensions:?}")))
            }
            _ if range.is_empty() => Err(fault(name, format!("has the empty range {range:?}"))),
            _ => Ok(()),
        })
    }

    pub(super) fn check(&self, sizes: &Sizes) -> Result<(), Error> {
        self.0.iter().try_for_each(|(name, range)| match sizes.get(name) {
            Some(size) if !range.contains(&(size as usize)) => {
                Err(fault(name, format!("is {size}, outside its declared range {range:?}")))
            }
            _ => Ok(()),
        })
    }

    /// `dag`, with a number in the place of each name that can have only one size.
    pub(super) fn apply(&self, dag: Dag) -> Result<Dag, GraphError> {
        let only = |name: &str| {
            let range = self.0.get(name).filter(|range| range.start() == range.end())?;
            i64::try_from(*range.start()).ok().map(Dim::from)
        };
        if self.0.keys().any(|name| only(name).is_some()) { dag.substitute(&only) } else { Ok(dag) }
    }

    /// How many plans a warm-up may make.
    pub(super) fn plans(&self) -> usize {
        // A gate may judge the two ends of a bucket differently.
        2 * self.buckets().min(MAX_BUCKETS)
    }

    fn buckets(&self) -> usize {
        self.0.values().fold(1, |count, range| ends(range).len().saturating_mul(count))
    }

    /// Sizes that stand for every bucket: its top, and then its other corners.
    fn samples(&self, dimensions: &[Arc<str>]) -> Result<Vec<Sizes>, Error> {
        if let Some(name) = dimensions.iter().find(|&name| !self.0.contains_key(name)) {
            return Err(fault(name, "has no declared range to warm up".into()));
        }
        let mut samples = vec![Sizes::default()];
        for (name, range) in &self.0 {
            if self.buckets() > MAX_BUCKETS {
                let problem = format!("and the others have more than {MAX_BUCKETS} size buckets");
                return Err(fault(name, problem + " together; narrow their ranges"));
            }
            let mut values = ends(range).concat();
            values.dedup();
            let extended = |sizes: &Sizes, value| {
                let mut sizes = sizes.clone();
                sizes.set(Arc::clone(name), value);
                sizes
            };
            let all = samples.iter().flat_map(|old| values.iter().map(|&new| extended(old, new)));
            samples = all.collect();
        }
        Ok(samples)
    }
}

/// The greatest and the least size of each bucket in `range`.
fn ends(range: &RangeInclusive<usize>) -> Vec<[i64; 2]> {
    let [start, end] = [range.start(), range.end()].map(|&size| (size as u64).min(1 << 62) as i64);
    let starts = std::iter::successors(Some(start), |&least| Some(bucket(least) + 1));
    starts.take_while(|&least| least <= end).map(|least| [bucket(least).min(end), least]).collect()
}

impl Program {
    /// [Prepares](Self::prepare) every size bucket within the
    /// [declared ranges](crate::ProgramOptions::range), so that no later run compiles or tunes.
    /// Combinations of sizes that the graph does not allow are left out.
    pub fn warm_up(&self) -> Result<(), Error> {
        let planner = self.planner();
        let signature = &planner.signature;
        let mut samples = signature.ranges.samples(&signature.dimensions)?;
        let first = planner.size_rules.verify_sizes(&samples[0]);
        samples.retain(|sizes| planner.size_rules.verify_sizes(sizes).is_ok());
        if samples.is_empty() {
            first?;
        }
        samples.into_iter().try_for_each(|sizes| self.prepare_sizes(sizes))
    }

    /// Compiles and tunes for these values of the named dimensions, without running the graph or
    /// allocating its working memory.
    pub fn prepare(&self, sizes: &[(&str, usize)]) -> Result<(), Error> {
        self.prepare_sizes(self.planner().signature.named_sizes(sizes)?)
    }

    fn prepare_sizes(&self, sizes: Sizes) -> Result<(), Error> {
        let planner = self.planner();
        let for_sessions = (!planner.signature.states.is_empty()).then(Residence::settled);
        [Residence::default()].into_iter().chain(for_sessions).try_for_each(|residence| {
            let request = Request { sizes: sizes.clone(), residence };
            planner.plan(&request, self.cancellation.as_ref()).map(drop)
        })
    }
}
