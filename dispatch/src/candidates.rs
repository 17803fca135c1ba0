//! The candidates for one signature on one device, and what is known of them.

use std::sync::Arc;

use pleach_fusion::flow::{
    Generated, KernelCall, Region, Signature, Wire, Wired, adopted_in, bytes_of,
};
use pleach_graph::{GraphError, Sizes, Tensor};
use pleach_kernel::{DeviceError, Schedule, Timing, Variation};
use pleach_plan::{Device, Launchable};
use pleach_platform::OnceLock;
use pleach_telemetry::Reason;

use crate::{Context, Entry, Implementation, TuningRecord};

/// How far above its floor a kernel that was not measured is taken to be.
const UNMEASURED_FACTOR: f64 = 2.0;

/// The ways to compute one signature on one device.
#[derive(Clone)]
pub struct Candidates {
    /// What they compute.
    pub signature: Arc<Signature>,
    /// Where.
    pub device: Device,
    /// What they are the schedules or variants of.
    pub implementation: Implementation,
    /// The least time that any could take.
    pub floor_ns: f64,
    /// Their tuning.
    pub record: Option<Arc<TuningRecord>>,
    /// In the order of the cost model.
    pub(crate) schedules: Vec<Schedule>,
    /// Sizes at which the first is offered, if those are not the plan's.
    pub(crate) first_offered_at: Option<Sizes>,
    /// The most preferred that compiles, once that has been tried.
    runnable: OnceLock<Result<usize, DeviceError>>,
}

impl Candidates {
    /// Those on offer, with nothing known of them; or why the device cannot run any.
    pub(crate) fn new(
        context: &Context<'_>,
        signature: &Arc<Signature>,
        device: &Device,
    ) -> Result<Self, DeviceError> {
        let (sizes, limit) = (context.sizes, device.info().max_buffer_bytes);
        let implementation = context.rewrite.implementation(signature);
        let schedules = match &implementation {
            Implementation::Idle => vec![Schedule::named("nothing")],
            Implementation::Host => vec![Schedule::named("reference")],
            Implementation::Adopted(own) => own.kernel.variants().map(Schedule::named).collect(),
            Implementation::Generated => {
                device.runtime().schedules(&signature.generated()?.kernel, sizes)?
            }
        };
        let too_large = signature.operand_types().find(|ty| bytes_of(ty, sizes) > limit as f64);
        if let Some(ty) = too_large.filter(|_| !matches!(implementation, Implementation::Host)) {
            let why = format!("{ty} takes more than the {limit} bytes that a buffer can hold");
            return Err(DeviceError::Unsupported(why));
        }
        let (floor_ns, runnable) = (device.floor_ns(signature.work(sizes)), OnceLock::new());
        let (signature, device) = (Arc::clone(signature), device.clone());
        Ok(Self {
            signature,
            device,
            implementation,
            floor_ns,
            record: None,
            schedules,
            first_offered_at: None,
            runnable,
        })
    }

    pub(crate) fn with_record(&self, record: Arc<TuningRecord>) -> Self {
        Self { record: Some(record), runnable: OnceLock::new(), ..self.clone() }
    }

    /// The position of the schedule called `name`. Offers differ within a bucket, so one that was
    /// only made at the sizes `then`, or that a search found there, is added.
    pub(crate) fn find_or_add(&mut self, name: &str, then: &Sizes) -> Option<usize> {
        if self.position(name).is_none() && self.is_generated() {
            let found =
                Schedule::find(name, &self.offered_at(then), |own| self.variations(own, then));
            self.schedules.extend(found);
        }
        self.position(name)
    }

    /// What the runtime offers at `sizes`, if it is generated.
    pub(crate) fn offered_at(&self, sizes: &Sizes) -> Vec<Schedule> {
        let generated = self.signature.generated().ok().filter(|_| self.is_generated());
        let offered = |own: &Generated| self.device.runtime().schedules(&own.kernel, sizes).ok();
        generated.and_then(offered).unwrap_or_default()
    }

    /// What a search may try in place of a schedule that is `offered` at `sizes`.
    pub(crate) fn variations(&self, offered: &Schedule, sizes: &Sizes) -> Vec<Variation> {
        let vary = |own: &Generated| self.device.runtime().variations(&own.kernel, sizes, offered);
        self.signature.generated().map(vary).unwrap_or_default()
    }

    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        self.schedules.iter().position(|schedule| schedule.name == name)
    }

    /// The winner's time.
    pub fn time(&self) -> Option<Timing> {
        self.record.as_ref()?.winner()?.time
    }

    pub(crate) fn expected_ns(&self) -> f64 {
        self.time().map_or(self.floor_ns * UNMEASURED_FACTOR, |time| time.ns)
    }

    pub(crate) fn is_generated(&self) -> bool {
        matches!(self.implementation, Implementation::Generated)
    }

    /// The adoption that they are the variants of.
    pub fn entry(&self) -> Option<&Arc<Entry>> {
        if let Implementation::Adopted(entry) = &self.implementation { Some(entry) } else { None }
    }

    /// The one that runs, or would.
    pub fn schedule(&self) -> &Schedule {
        let runnable = self.runnable.get().and_then(|found| found.clone().ok());
        &self.schedules[runnable.or_else(|| self.preferences().next()).unwrap_or(0)]
    }

    /// The name of the one that would run if none had been timed, unless it has failed.
    pub(crate) fn untuned_choice(&self) -> Option<&str> {
        self.preferences().any(|own| own == 0).then(|| &*self.schedules[0].name)
    }

    /// The adopted kernel's name, or else `candidate`.
    pub fn source<'a>(&'a self, candidate: &'a str) -> &'a str {
        self.entry().map_or(candidate, |entry| entry.kernel.name())
    }

    pub(crate) fn compile(
        &self,
        context: &Context<'_>,
        candidate: usize,
    ) -> Result<Launchable, DeviceError> {
        context.launchable(&self.signature, &self.device, &self.schedules[candidate])
    }

    /// The most preferred one that compiles.
    pub(crate) fn settle(&self, context: &Context<'_>) -> Result<&Schedule, DeviceError> {
        let runnable = self.runnable.get_or_init(|| {
            let mut failure = DeviceError::Compile("every candidate failed".into());
            for candidate in self.preferences() {
                failure = match self.compile(context, candidate) {
                    Ok(_) => return Ok(candidate),
                    Err(bug @ DeviceError::Compile(_)) if context.settings().strict => {
                        return Err(bug);
                    }
                    Err(error) => error,
                };
                tracing::warn!("{} is not used: {failure}", self.schedules[candidate].name);
            }
            Err(failure)
        });
        Ok(&self.schedules[runnable.clone()?])
    }

    /// The winner, and then those with nothing against them. No variant stands in for a user's winner.
    fn preferences(&self) -> impl Iterator<Item = usize> {
        let records = self.record.as_ref().map_or(&[][..], |record| &record.candidates);
        let winner = self.record.as_ref().and_then(|record| self.position(&record.winner()?.name));
        let others = (0..self.schedules.len()).filter(move |&candidate| {
            let mut own = records.iter().filter(|own| own.name == self.schedules[candidate].name);
            winner.is_none_or(|winner| winner != candidate && self.entry().is_none())
                && own.all(|record| record.outcome.problem().is_none())
        });
        winner.into_iter().chain(others)
    }
}

impl Context<'_> {
    /// Why `arm` may not run on `device` whatever its records say, and the miss that this counts as.
    pub(crate) fn refusal(
        &self,
        region: &Wired<Region>,
        arm: usize,
        device: &Device,
    ) -> Result<Option<(Option<Reason>, String)>, GraphError> {
        let refusal = self.rewrite.refusal(&region.work, arm, device.kind(), self.sizes)?;
        if refusal.is_some() || adopted_in(region.work.arm(arm)).next().is_none() {
            return Ok(refusal);
        }
        Ok(region.work.calls(arm)?.nodes.iter().find_map(|call| {
            let kernel = &self.rewrite.entry(call.work.backing())?.kernel;
            let is_avoided = self.avoids_guards && kernel.is_guarded(&call.work);
            let why = is_avoided
                .then(|| format!("the guard of {} did not admit these runs", kernel.name()));
            let why =
                why.or_else(|| kernel.refusal_of(&call.work, &known_operands(region, call, &[])));
            Some((Some(Reason::GateRefused), why?))
        }))
    }
}

/// For each input of `call`, its value if it is a constant or one of the program's `inputs`.
pub(crate) fn known_operands(
    region: &Wired<Region>,
    call: &KernelCall,
    inputs: &[Option<Tensor>],
) -> Vec<Option<Tensor>> {
    let outside = call.inputs.iter().map(|wire| match wire {
        Wire::Input(input) => &region.inputs[*input],
        _ => wire,
    });
    let known = outside.map(|wire| match wire {
        Wire::Constant(tensor) => Some(tensor.clone()),
        Wire::Input(input) => inputs.get(*input)?.clone(),
        Wire::Made(_) => None,
    });
    known.collect()
}
