//! Programs: compiled graphs, ready to run.

mod borrow;
mod execute;
mod permit;
mod prepare;
mod submit;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pleach_dispatch::Residence;
use pleach_graph::{Tensor, Type};
use pleach_plan::Data;

use self::permit::{Permit, Permits};
pub use self::submit::PendingOutputs;
use crate::explain::Explanation;
use crate::job_queue::JobQueue;
use crate::planner::{Planner, Request};
use crate::{Cancellation, DeviceTensor, Error, Input, Outputs, PinnedPlans};

/// A compiled graph. Clones share plans and weights, and any number of threads may run it at once.
///
/// The first run at each size bucket makes a plan. Later ones only launch.
#[derive(Clone)]
pub struct Program {
    owner: Arc<Owner>,
    pub(crate) cancellation: Option<Cancellation>,
}

/// Ends the tuning in the background when the last clone goes.
struct Owner {
    planner: Arc<Planner>,
    permits: Permits,
    /// Where submitted runs wait for a plan.
    waiting: Arc<JobQueue>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.planner.is_abandoned.store(true, Relaxed);
        self.planner.tuning.wait();
    }
}

impl Program {
    pub(crate) fn new(planner: Arc<Planner>) -> Self {
        let (permits, waiting) =
            (Permits::new(planner.options.max_runs), JobQueue::new("pleach-plan", 1));
        Self { owner: Arc::new(Owner { planner, permits, waiting }), cancellation: None }
    }

    pub(crate) fn planner(&self) -> &Arc<Planner> {
        &self.owner.planner
    }

    /// Runs it on `inputs`, each a name with a [`Tensor`] or another [`Input`], and waits for the
    /// outputs. For a graph without inputs, pass [`NO_INPUTS`](crate::NO_INPUTS).
    pub fn run<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> Result<Outputs<Tensor>, Error> {
        self.run_given(self.planner().interface.arrange(inputs)?, false, |_, data| data.to_host())
    }

    /// Like [`run`](Self::run), but leaves each output where it is made, and does not wait for a GPU.
    pub fn run_on_device<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> Result<Outputs<DeviceTensor>, Error> {
        self.run_given(self.planner().interface.arrange(inputs)?, true, |bucket, data| {
            data.to_device(data.device().unwrap_or(&bucket.devices()[0])).map(DeviceTensor::new)
        })
    }

    /// The same program, except that whatever is done through this handle stops once
    /// `cancellation` says so: compiling, tuning, runs that have not begun, and sessions' steps.
    pub fn with_cancellation(&self, cancellation: Cancellation) -> Self {
        Self { cancellation: Some(cancellation), ..self.clone() }
    }

    /// The choices of all its plans, for [`ProgramOptions::pinned_plans`](crate::ProgramOptions).
    /// It waits for any tuning that is due.
    pub fn pin_plans(&self) -> Result<PinnedPlans, Error> {
        self.planner().pin(self.cancellation.as_ref())
    }

    /// Finishes the tuning that goes on in the background, so that later runs have its plans.
    pub fn wait_for_tuning(&self) {
        if let Err(error) = self.planner().finish_tuning(self.cancellation.as_ref()) {
            tracing::warn!("tuning was not finished: {error}");
        }
    }

    /// Its regions and their arms, and what its newest plan chose. Nothing is run or measured.
    pub fn explain(&self) -> Result<Explanation, Error> {
        Explanation::new(self.planner())
    }

    /// The names and types of its inputs, state among them.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = (&str, &Type)> {
        self.planner().interface.inputs.iter().map(|(name, ty)| (&**name, ty))
    }

    /// The names and types of its outputs.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = (&str, &Type)> {
        let interface = &self.planner().interface;
        interface.results.outputs.iter().map(AsRef::as_ref).zip(&interface.result_types)
    }

    /// The names of its named dimensions, sorted.
    pub fn dimensions(&self) -> impl ExactSizeIterator<Item = &str> {
        self.planner().interface.dimensions.iter().map(AsRef::as_ref)
    }

    /// A place among the runs in flight, unless they are at their limit or cancelled.
    pub(crate) fn admit(&self) -> Result<Permit, Error> {
        self.cancellation.as_ref().map_or(Ok(()), Cancellation::check)?;
        self.owner.permits.take()
    }

    fn request(&self, inputs: &[Data], outputs_stay: bool) -> Result<Request, Error> {
        let mut residence = Residence { outputs_stay, ..Residence::default() };
        for (position, input) in inputs.iter().enumerate() {
            self.check_device(position, input)?;
            if let Some(gpu) = input.device().filter(|device| !device.is_cpu()) {
                residence.on_gpus.push((position, gpu.position()));
            }
        }
        Ok(Request::new(self.planner().interface.sizes(inputs.iter().map(Some))?, residence))
    }

    /// Checks that the program can read `data`, which is for the input at `position`.
    pub(crate) fn check_device(&self, position: usize, data: &Data) -> Result<(), Error> {
        let Planner { shared, compiler, interface, .. } = &**self.planner();
        match data.device() {
            Some(device)
                if !shared.dispatcher.devices.opened().any(|own| own == device)
                    || !compiler.settings.placement.allows(device.kind()) =>
            {
                let name = interface.inputs.keys()[position].to_string();
                Err(Error::WrongDevice { name, device: device.name().into() })
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (inputs, outputs) = (Vec::from_iter(self.inputs()), Vec::from_iter(self.outputs()));
        f.debug_struct("Program").field("inputs", &inputs).field("outputs", &outputs).finish()
    }
}
