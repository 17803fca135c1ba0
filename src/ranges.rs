//! The declared ranges of named dimensions, and the size buckets within them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use pleach_fusion::flow::bucket;
use pleach_graph::{Dag, Dim, GraphError, Sizes};

use crate::Error;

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
    pub(crate) fn verify(&self, dimensions: &[Arc<str>]) -> Result<(), Error> {
        self.0.iter().try_for_each(|(name, range)| match range {
            _ if !dimensions.contains(name) => {
                Err(fault(name, format!("is not one of the graph's: {dimensions:?}")))
            }
            _ if range.is_empty() => Err(fault(name, format!("has the empty range {range:?}"))),
            _ => Ok(()),
        })
    }

    /// Those of `dimensions` alone.
    pub(crate) fn of(&self, dimensions: &[Arc<str>]) -> Self {
        let own = self.0.iter().filter(|(name, _)| dimensions.contains(name));
        Self(own.map(|(name, range)| (name.clone(), range.clone())).collect())
    }

    /// Checks that each of `dimensions` has one.
    pub(crate) fn require(&self, dimensions: &[Arc<str>]) -> Result<(), Error> {
        match dimensions.iter().find(|&name| !self.0.contains_key(name)) {
            Some(name) => Err(fault(name, "has no declared range to warm up".into())),
            None => Ok(()),
        }
    }

    /// Gives a dimension that comes from data the range up to its `bound`, unless it has one.
    pub(crate) fn bound(&mut self, name: &Arc<str>, bound: &Dim) {
        let most = bound.evaluate_with(&mut |name| i64::try_from(*self.0.get(name)?.end()).ok());
        if let Some(most) = most.and_then(|most| usize::try_from(most).ok()) {
            self.0.entry(name.clone()).or_insert(0..=most);
        }
    }

    pub(crate) fn check(&self, sizes: &Sizes) -> Result<(), Error> {
        self.0.iter().try_for_each(|(name, range)| match sizes.get(name) {
            Some(size) if !range.contains(&(size as usize)) => {
                Err(fault(name, format!("is {size}, outside its declared range {range:?}")))
            }
            _ => Ok(()),
        })
    }

    /// `dag`, with a number in the place of each name that can have only one size.
    pub(crate) fn apply(&self, dag: Dag) -> Result<Dag, GraphError> {
        let given: Vec<_> = dag.with_nested().into_iter().flat_map(Dag::given_names).collect();
        let only = |name: &str| {
            given.iter().all(|own| ***own != *name).then_some(())?;
            let range = self.0.get(name).filter(|range| range.start() == range.end())?;
            i64::try_from(*range.start()).ok().map(Dim::from)
        };
        if self.0.keys().any(|name| only(name).is_some()) { dag.substitute(&only) } else { Ok(dag) }
    }

    /// How many plans a warm-up may make.
    pub(crate) fn plans(&self) -> usize {
        // A gate may judge the two ends of a bucket differently.
        2 * self.buckets().min(MAX_BUCKETS)
    }

    fn buckets(&self) -> usize {
        self.0.values().fold(1, |count, range| ends(range).len().saturating_mul(count))
    }

    /// Sizes that stand for every bucket: its top, and then its other corners.
    pub(crate) fn samples(&self) -> Result<Vec<Sizes>, Error> {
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
