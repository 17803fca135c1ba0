//! Pinning a program's plans, and serving from those that were pinned.

use std::sync::Arc;

use super::{Planner, is_current};
use crate::pinned::misfit;
use crate::plan::{Plan, Request};
use crate::select::replay;
use crate::table::Table;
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
        loop {
            cancellation.map_or(Ok(()), Cancellation::check)?;
            self.wait_for_tuning();
            let (plans, table) = (self.plans.load_full(), self.dispatcher.table.load_full());
            let none = || misfit("the program has no plans yet; run it or warm it up first");
            let optimized = &plans.first().ok_or_else(none)?.optimized;
            let Some(stale) = plans.iter().find(|plan| !is_current(plan, &table)) else {
                return Ok(PinnedPlans::of(optimized, &plans));
            };
            let _planning = self.wait_to_plan(cancellation)?.ok_or_else(|| {
                misfit("another thread is making a plan, and a rayon thread cannot wait for it")
            })?;
            let fresh = self.bring_up_to_date(&stale.request, cancellation)?;
            // Another plan may have come to serve the stale one's runs.
            let mut plans = Vec::clone(&self.plans.load());
            plans.retain(|plan| Arc::ptr_eq(plan, &fresh) || !Arc::ptr_eq(plan, stale));
            self.plans.store(Arc::new(plans));
        }
    }

    /// The plans that `pinned` describes.
    pub(super) fn load(&self, pinned: &PinnedPlans) -> Result<Vec<Arc<Plan>>, Error> {
        let devices = pinned.devices_in(&self.dispatcher, self.settings.placement)?;
        let (optimized, dimensions) = (self.optimized()?, &self.signature.dimensions);
        let plans = pinned.contents().plans.iter().map(|plan| {
            let has_names =
                plan.sizes.keys().map(String::as_str).eq(dimensions.iter().map(AsRef::as_ref));
            if !has_names || plan.sizes.values().any(|&size| size < 0) {
                let sizes = &plan.sizes;
                return Err(misfit(format!(
                    "one is for {sizes:?}, but the dimensions are {dimensions:?}"
                )));
            }
            let sizes = plan.sizes.iter().map(|(name, &size)| (name.as_str(), size)).collect();
            let request = Request { sizes, residence: plan.residence() };
            let grounds = self.grounds(&optimized, &request.sizes)?;
            let selection = replay(grounds, &self.settings, &optimized, plan, &devices)?;
            self.lay_out(grounds, &optimized, &request, selection, None)
        });
        plans.collect()
    }

    pub(super) fn find_pinned(&self, request: &Request, table: &Table) -> Result<Arc<Plan>, Error> {
        let from_elsewhere =
            || self.plans.load().iter().find(|plan| plan.suits(&request.sizes)).cloned();
        match self.find(request).or_else(from_elsewhere) {
            Some(plan) if plan.has_lost_device() => Err(misfit("their device was lost")),
            Some(plan) if plan.is_void(table) => {
                Err(misfit("one of their kernels was revoked or quarantined"))
            }
            Some(plan) => Ok(plan),
            None => {
                let sizes = request.sizes.iter().map(|(name, size)| format!("{name} = {size}"));
                Err(misfit(format!("none is for {}", sizes.collect::<Vec<_>>().join(", "))))
            }
        }
    }
}
