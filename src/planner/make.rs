//! From a request to a bucket: choices, then plans, then their place in the feed.

use std::sync::Arc;

use pleach_dispatch::{Brief, Context, Effort, Interrupt, PlanningError, Rewrite, Selection};
use pleach_dispatch::{assemble, force, select};
use pleach_plan::Data;

use super::{Bucket, Planner, Request};
use crate::{DeviceError, Placement, TuningMode, feed};

impl Planner {
    pub(super) fn make(
        &self,
        rewrite: &Arc<Rewrite>,
        request: &Request,
        effort: Effort,
        inputs: &[Data],
        interrupt: Interrupt<'_>,
    ) -> Result<Arc<Bucket>, PlanningError> {
        // Tuning allocates too, so a run that cannot fit is refused before it.
        let is_wary = effort != Effort::Recall && self.options.max_memory.is_some();
        let untuned = is_wary.then(|| self.make(rewrite, request, Effort::Recall, &[], interrupt));
        if let Some(bucket) =
            untuned.as_ref().map(Result::as_ref).transpose().map_err(Clone::clone)?
        {
            self.budget.admit(bucket.plan().peak_bytes(&request.sizes)?)?;
        }
        let (buckets, residence) = (self.buckets.load_full(), &request.residence);
        let neighbour = buckets.iter().rfind(|own| own.borders_on(&request.sizes));
        let is_off = self.compiler.settings.tuning.mode == TuningMode::Off;
        let neighbour = neighbour.filter(|_| !is_off).map(|own| &own.selection);
        // What is forced is not tuned, and its checks must be finished.
        let pace = interrupt.pace.filter(|_| self.options.forced.is_none());
        let interrupt = Interrupt { pace, ..interrupt };
        let within = |placement| {
            self.make_by(rewrite, request, interrupt, |context| match self.options.forced {
                Some(forced) => force(context, forced),
                None => select(context, Brief { placement, residence, effort, inputs, neighbour }),
            })
        };
        match within(if request.avoids_gpus {
            Placement::Cpu
        } else {
            self.compiler.settings.placement
        }) {
            Err(PlanningError::Run(error)) if self.cpu_may_do(rewrite, request, &error) => {
                within(Placement::Cpu).map_err(|_| error.into())
            }
            made => made,
        }
    }

    /// Refuses a caller that cannot wait, if the program may use a GPU.
    pub(crate) fn check_caller(&self) -> Result<(), DeviceError> {
        match self.compiler.settings.placement {
            Placement::Cpu => Ok(()),
            _ => DeviceError::unless_caller_can_wait(),
        }
    }

    /// The bucket with the choices that `choose` makes.
    pub(super) fn make_by(
        &self,
        rewrite: &Arc<Rewrite>,
        request: &Request,
        interrupt: Interrupt<'_>,
        choose: impl FnOnce(&Context<'_>) -> Result<Selection, PlanningError>,
    ) -> Result<Arc<Bucket>, PlanningError> {
        self.check_caller()?;
        self.size_rules.verify(&request.sizes)?;
        let mut context = Context::new(&self.compiler, rewrite, &request.sizes, interrupt)?;
        (context.avoids_guards, context.keeps_journal) =
            (request.avoids_guards, self.keeps_journal);
        let selection = choose(&context)?;
        let plans = assemble(&context, &selection.choices, &self.size_rules)?;
        let (fusion, label) = (self.compiler.settings.fusion, self.options.label.as_deref());
        let (shared, regions) = (&*self.shared, &rewrite.regions);
        let feed =
            feed::register(shared, regions, &selection, &request.sizes, fusion, label, &self.share);
        Ok(Arc::new(Bucket::new(request, rewrite, selection, plans, feed, &self.budget)?))
    }
}
