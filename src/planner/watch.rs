//! What sees the launches of a run: the user's observer, the feed's samples, and audits of adopted kernels.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pleach_dispatch::UserKernel;
use pleach_graph::Sizes;
use pleach_kernel::Timing;
use pleach_plan::{Data, RunError, Seen, Watcher};

use super::{Bucket, Planner};
use crate::feed::Sampling;
use crate::{Observation, Observer};

/// How many of a plan's first runs are audited. Real values break kernels that made-up ones did not.
const FIRST_AUDITS: u64 = 2;

pub(crate) struct Watch<'a> {
    bucket: &'a Bucket,
    /// With the number of the regions before the bucket's own.
    observer: Option<(&'a Observer, usize)>,
    sampling: Option<Sampling<'a>>,
    sizes: &'a Sizes,
    /// Its number among the bucket's runs, from 1.
    run: u64,
    /// Whether anything but the feed needs its launches.
    is_observed: bool,
}

impl Planner {
    /// Counts a run of `bucket`, and gives what must see its launches, if anything must.
    pub(crate) fn watch<'a>(&'a self, bucket: &'a Bucket, sizes: &'a Sizes) -> Option<Watch<'a>> {
        let observer = self.options.observer.as_ref().map(|own| (own, self.first_region()));
        let run = bucket.adopted.first().map_or(0, |_| bucket.runs.fetch_add(1, Relaxed) + 1);
        let sampling = bucket.samples.as_ref().and_then(|samples| samples.begin());
        let is_observed =
            observer.is_some() || bucket.adopted.iter().any(|own| audits(run, &own.kernel));
        let watch = Watch { bucket, observer, sampling, sizes, run, is_observed };
        (is_observed || watch.sampling.is_some()).then_some(watch)
    }

    /// How many of the next runs of `bucket` need no [watch](Self::watch).
    pub(crate) fn unwatched_runs(&self, bucket: &Bucket) -> usize {
        if self.options.observer.is_some() || !bucket.adopted.is_empty() {
            return 0;
        }
        bucket.samples.as_ref().map_or(usize::MAX, |samples| samples.untimed_runs())
    }
}

impl Bucket {
    /// Counts so many `runs` that had no watch.
    pub(crate) fn count_unwatched(&self, runs: usize) {
        self.samples.iter().for_each(|samples| samples.count_untimed(runs as u64));
    }
}

fn audits(run: u64, kernel: &UserKernel) -> bool {
    run <= FIRST_AUDITS || kernel.recipe.audit.is_some_and(|period| run.is_multiple_of(period))
}

impl Watcher for Watch<'_> {
    fn is_timed(&self) -> bool {
        self.sampling.is_some() || self.observer.is_some_and(|(observer, _)| observer.timed)
    }

    fn times_submits(&self) -> bool {
        !self.is_observed && self.sampling.as_ref().is_some_and(Sampling::wants_submits)
    }

    fn see_submit(&self, time: Timing) {
        self.sampling.iter().for_each(|sampling| sampling.see_submit(time));
    }

    fn see(&self, launch: &Seen<'_>) -> Result<(), RunError> {
        if let Some((observer, earlier)) = self.observer {
            let (region, ops, kernel, device) = launch.describe();
            let (device, time) = (device.name(), launch.time.filter(|_| observer.timed));
            (observer.see)(&Observation { region: earlier + region, ops, kernel, device, time });
        }
        if launch.is_journal() {
            return Ok(());
        }
        self.sampling.iter().for_each(|sampling| sampling.see(launch, self.sizes));
        let (Bucket { rewrite, auditors, .. }, signature) = (self.bucket, launch.signature());
        let kernel = rewrite.entry(signature.backing()).map(|entry| &entry.kernel);
        let Some(kernel) = kernel.filter(|kernel| audits(self.run, kernel)) else { return Ok(()) };
        let auditor = auditors.iter().find(|own| Arc::ptr_eq(&own.signature, signature));
        let [inputs, results] = launch
            .operands()?
            .map(|all| all.iter().map(Data::to_host).collect::<Result<Vec<_>, _>>());
        let audit = auditor.expect("each has one").audit(kernel, &inputs?, &results?, self.sizes);
        audit.map_err(|cause| RunError::Kernel {
            backing: signature.backing().clone().into(),
            launch: 0,
            cause,
        })
    }
}
