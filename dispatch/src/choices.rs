//! Choices: all that a plan takes from deciding.

use std::sync::Arc;

use pleach_fusion::flow::Region;
use pleach_graph::Sizes;
use pleach_kernel::{DeviceError, Schedule};
use pleach_plan::Device;
use pleach_platform::in_parallel;
use rustc_hash::FxHashMap;

use crate::record::within_buckets;
use crate::{Candidates, Context, Decision, PlanningError, Standing};

/// A device, an arm and schedules for each region, as a plain value.
pub struct Choices {
    /// The devices that were considered.
    pub devices: Vec<Device>,
    /// By region.
    pub regions: Vec<Choice>,
}

/// What runs for one region.
pub struct Choice {
    /// Where it runs.
    pub device: Device,
    /// The arm.
    pub arm: usize,
    /// One for each of the arm's kernel calls. Calls with one signature share theirs.
    pub kernels: Vec<Arc<KernelChoice>>,
}

/// What runs for one kernel call.
pub struct KernelChoice {
    /// The schedule, or the adopted kernel's variant.
    pub schedule: Schedule,
    /// Sizes at which the runtime offers it.
    pub offered_at: Sizes,
    /// How long it is expected to take, by which a GPU's work is cut into submits.
    pub expected_ns: f64,
}

/// Choices, and the grounds for them.
pub struct Selection {
    /// The choices.
    pub choices: Choices,
    /// By region: the decision on each device that was considered.
    pub decisions: Vec<Vec<Decision>>,
    /// Whether tuning might change the choices.
    pub is_open: bool,
    /// Whether that is so in a region where an adopted kernel is on offer.
    pub has_open_contests: bool,
}

impl Selection {
    /// Takes the decision at each of `places`, with the most preferred schedules that compile.
    pub(crate) fn settle(
        context: &Context<'_>,
        devices: Vec<Device>,
        decisions: Vec<Vec<Decision>>,
        places: impl Iterator<Item = usize>,
    ) -> Result<Self, PlanningError> {
        let taken: Vec<&Decision> = decisions.iter().zip(places).map(|(all, i)| &all[i]).collect();
        let kernels = taken.iter().flat_map(|decision| decision.kernels());
        let kernels: FxHashMap<_, _> = kernels.map(|own| (Arc::as_ptr(own).addr(), own)).collect();
        in_parallel(context.threads(), kernels.values(), |kernel| {
            _ = context.interrupt.check().map(|()| kernel.settle(context));
        });
        context.interrupt.check()?;
        let settled =
            kernels.iter().map(|(&address, kernel)| Ok((address, choose(context, kernel)?)));
        let settled: FxHashMap<_, _> = settled.collect::<Result<_, DeviceError>>()?;
        let regions = taken.into_iter().map(|decision| {
            let kernels = decision.kernels().iter();
            Choice {
                device: decision.device.clone(),
                arm: decision.winner.expect("a region is only placed where it can run"),
                kernels: kernels
                    .map(|own| Arc::clone(&settled[&Arc::as_ptr(own).addr()]))
                    .collect(),
            }
        });
        let choices = Choices { devices, regions: regions.collect() };
        Ok(Self { choices, decisions, is_open: false, has_open_contests: false })
    }

    /// The decision that `region` runs by.
    pub fn taken(&self, region: usize) -> &Decision {
        let device = &self.choices.regions[region].device;
        self.decisions[region].iter().find(|own| own.device == *device).expect("one was taken")
    }

    /// The kernels that run, in the order of their regions.
    pub fn kernels(&self) -> impl Iterator<Item = &Arc<Candidates>> {
        (0..self.decisions.len()).flat_map(|region| self.taken(region).kernels())
    }
}

fn choose(context: &Context<'_>, kernel: &Candidates) -> Result<Arc<KernelChoice>, DeviceError> {
    let tuned_at = kernel.record.as_ref().map(|own| within_buckets(&own.sizes, context.sizes));
    let earlier = kernel.first_offered_at.clone().filter(|_| kernel.time().is_none());
    let choice = Arc::new(KernelChoice {
        schedule: kernel.settle(context)?.clone(),
        offered_at: earlier.or(tuned_at).unwrap_or_else(|| context.sizes.clone()),
        expected_ns: kernel.expected_ns(),
    });
    let key = kernel.signature.exact_key(context.sizes);
    let taken = (choice.schedule.name.clone(), kernel.signature.own_sizes(&choice.offered_at));
    context.compiler.taken.set(&kernel.signature, &kernel.device, &key, taken);
    Ok(choice)
}

/// The error for a region that has no arm that can run, by any of `decisions`.
pub(crate) fn cannot_run(region: &Region, decisions: &[Decision]) -> PlanningError {
    let reasons = decisions.iter().map(|decision| match &decision.standings[0] {
        Standing::Refused { why, .. } => format!("on {}: {why}", decision.device.name()),
        _ => format!("on {}", decision.device.name()),
    });
    let (ops, reasons) = (region.signature.summary(), reasons.collect::<Vec<_>>().join("; nor "));
    DeviceError::Unsupported(format!("{ops} at {} cannot run {reasons}", region.origin)).into()
}
