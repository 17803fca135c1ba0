//! Pinning a program's plans, and serving from those that were pinned.

use std::sync::Arc;

use pleach_dispatch::{Interrupt, PinnedFile, Pinning, PlanningError, Table};

use super::{Bucket, Planner, Request, is_current};
use crate::{Cancellation, Error, PinnedPlans};

fn misfit(why: &str) -> PlanningError {
    PlanningError::PinnedPlans(why.into())
}

/// The choices of all the plans of a program's `planners`.
pub(crate) fn pin(
    planners: &[Arc<Planner>],
    cancellation: Option<&Cancellation>,
) -> Result<PinnedPlans, Error> {
    if let Some(pinned) = &planners[0].options.pinned_plans {
        return Ok(pinned.clone());
    }
    let blocks = planners.iter().map(|planner| planner.settled(cancellation));
    let blocks = blocks.collect::<Result<Vec<_>, _>>()?;
    let plans = blocks.iter().enumerate().flat_map(|(block, buckets)| {
        buckets.iter().map(move |own| Pinning {
            block,
            rewrite: &own.rewrite,
            sizes: &own.request.sizes,
            residence: &own.request.residence,
            choices: &own.selection.choices,
        })
    });
    match &plans.collect::<Vec<_>>()[..] {
        [] => Err(misfit("the program has no plans yet; run it or warm it up first").into()),
        plans => Ok(PinnedPlans(Arc::new(PinnedFile::of(plans)?))),
    }
}

impl Planner {
    pub(super) fn is_pinned(&self) -> bool {
        self.options.pinned_plans.is_some()
    }

    /// Its buckets, once all are up to date.
    fn settled(
        self: &Arc<Self>,
        cancellation: Option<&Cancellation>,
    ) -> Result<Arc<Vec<Arc<Bucket>>>, Error> {
        self.finish_tuning(cancellation)?;
        self.until(cancellation, |interrupt| {
            loop {
                interrupt.check()?;
                self.tuning.wait();
                let (buckets, table) =
                    (self.buckets.load_full(), self.shared.dispatcher.table.load_full());
                let Some(stale) = buckets.iter().find(|bucket| !is_current(bucket, &table)) else {
                    return Ok(buckets);
                };
                let _planning = self.planning.lock(interrupt)?.ok_or_else(|| {
                    misfit("another thread is making a plan, and a rayon thread cannot wait for it")
                })?;
                let fresh = self.bring_up_to_date(&stale.request, &[], true, interrupt)?;
                // Another bucket may have come to serve the stale one's runs.
                let mut buckets = Vec::clone(&self.buckets.load());
                buckets.retain(|bucket| Arc::ptr_eq(bucket, &fresh) || !Arc::ptr_eq(bucket, stale));
                self.buckets.store(Arc::new(buckets));
            }
        })
    }

    /// The buckets that `file` describes.
    pub(super) fn replay(&self, file: &PinnedFile) -> Result<Vec<Arc<Bucket>>, PlanningError> {
        let (devices, rewrite) = (file.devices_in(&self.compiler)?, self.rewrite()?);
        let buckets = file.plans.iter().filter(|plan| plan.block == self.block).map(|plan| {
            let request = Request::new(plan.sizes(&self.interface.dimensions)?, plan.residence());
            self.make_by(&rewrite, &request, Interrupt::NEVER, |own| {
                file.replay(own, plan, &devices)
            })
        });
        buckets.collect()
    }

    /// Checks that there is a plan for `request`, or that one can be made.
    pub(super) fn check_offered(&self, request: &Request) -> Result<(), Error> {
        let table = self.shared.dispatcher.table.load();
        if self.is_pinned() { self.find_pinned(request, &table).map(drop) } else { Ok(()) }
    }

    pub(super) fn find_pinned(
        &self,
        request: &Request,
        table: &Table,
    ) -> Result<Arc<Bucket>, Error> {
        let from_elsewhere = || self.buckets.load().iter().find(|own| own.suits(request)).cloned();
        Err(Error::PinnedPlans(match self.find(request).or_else(from_elsewhere) {
            Some(bucket) if bucket.has_lost_device() => "their device was lost".into(),
            Some(bucket) if bucket.is_void(table) => {
                "one of their kernels was revoked or quarantined".into()
            }
            Some(bucket) => return Ok(bucket),
            None => format!("none is for {}", request.sizes),
        }))
    }
}
