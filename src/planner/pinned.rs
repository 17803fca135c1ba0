//! Pinning a program's plans, and serving from those that were pinned.

use std::sync::Arc;

use pleach_dispatch::{Interrupt, PinnedFile, PlanningError, Table};

use super::{Bucket, Planner, Request, is_current};
use crate::{Cancellation, Error, PinnedPlans};

impl Planner {
    pub(super) fn is_pinned(&self) -> bool {
        self.options.pinned_plans.is_some()
    }

    /// The choices of all its plans, once those are up to date.
    pub(crate) fn pin(
        self: &Arc<Self>,
        cancellation: Option<&Cancellation>,
    ) -> Result<PinnedPlans, Error> {
        if let Some(pinned) = &self.options.pinned_plans {
            return Ok(pinned.clone());
        }
        self.finish_tuning(cancellation)?;
        let misfit = |why: &str| PlanningError::PinnedPlans(why.into());
        self.until(cancellation, |interrupt| {
            loop {
                interrupt.check()?;
                self.tuning.wait();
                let (buckets, table) =
                    (self.buckets.load_full(), self.shared.dispatcher.table.load_full());
                let none = || misfit("the program has no plans yet; run it or warm it up first");
                let rewrite = &buckets.first().ok_or_else(none)?.rewrite;
                let Some(stale) = buckets.iter().find(|bucket| !is_current(bucket, &table)) else {
                    let plans = buckets.iter().map(|own| {
                        (&own.request.sizes, &own.request.residence, &own.selection.choices)
                    });
                    return Ok(PinnedPlans(Arc::new(PinnedFile::of(rewrite, plans)?)));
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
        let buckets = file.plans.iter().map(|plan| {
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
