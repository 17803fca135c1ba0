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
use pleach_graph::{Dag, Sizes, Tensor, Type};
use pleach_plan::{Block, Data, Outline};

use self::permit::{Permit, Permits};
pub use self::submit::PendingOutputs;
use crate::explain::Explanation;
use crate::interface::Interface;
use crate::job_queue::JobQueue;
use crate::outline::Course;
use crate::planner::{Planner, Request, Source, pin};
use crate::ranges::Ranges;
use crate::shared::Shared;
use crate::{
    Cancellation, DeviceTensor, Error, Input, Outputs, PinnedPlans, Placement, ProgramOptions,
};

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
    interface: Arc<Interface>,
    /// There if the graph has control flow.
    outline: Option<Outline>,
    /// One for each block of the outline, or else for the whole graph.
    planners: Vec<Arc<Planner>>,
    permits: Permits,
    /// Where submitted runs wait for a plan.
    waiting: Arc<JobQueue>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.planners.iter().for_each(|planner| planner.is_abandoned.store(true, Relaxed));
        self.planners[0].tuning.wait();
    }
}

impl Program {
    pub(crate) fn new(
        shared: &Arc<Shared>,
        source: Dag,
        options: &ProgramOptions,
    ) -> Result<Self, Error> {
        if source.dimension_names().is_empty() {
            source.verify_sizes(&Sizes::default())?;
        }
        let interface = Arc::new(Interface::of(&source, options.ranges.clone()));
        options.ranges.verify(&[&interface.dimensions[..], &interface.given].concat())?;
        let (outline, sources) = if source.has_control_flow() {
            let is_for_gpus = options.applied_to(&shared.settings).placement == Placement::Wgpu;
            let outline = Outline::of(&options.ranges.apply(source)?, is_for_gpus)?;
            let of = |Block { dag, writes_state, .. }: &Block| {
                let interface = Interface::of(dag, Ranges::default()).into();
                Source { dag: dag.clone(), interface, keeps_journal: *writes_state }
            };
            let sources = outline.blocks.iter().map(of).collect();
            (Some(outline), sources)
        } else {
            (
                None,
                vec![Source {
                    dag: source,
                    interface: Arc::clone(&interface),
                    keeps_journal: true,
                }],
            )
        };
        let planners = Planner::each(shared, sources, options)?;
        let (permits, waiting) = (Permits::new(options.max_runs), JobQueue::new("pleach-plan", 1));
        let owner = Owner { interface, outline, planners, permits, waiting };
        Ok(Self { owner: Arc::new(owner), cancellation: None })
    }

    pub(crate) fn interface(&self) -> &Interface {
        &self.owner.interface
    }

    /// That of the whole graph, or of its first block. All have the same settings.
    pub(crate) fn planner(&self) -> &Arc<Planner> {
        &self.owner.planners[0]
    }

    pub(crate) fn planners(&self) -> &[Arc<Planner>] {
        &self.owner.planners
    }

    /// What its runs follow, if it has control flow.
    pub(crate) fn course<'a>(
        &'a self,
        cancellation: Option<&'a Cancellation>,
    ) -> Option<Course<'a>> {
        let Owner { outline, planners, interface, .. } = &*self.owner;
        Some(Course { outline: outline.as_ref()?, planners, interface, cancellation })
    }

    /// Runs it on `inputs`, each a name with a [`Tensor`] or another [`Input`], and waits for the
    /// outputs. For a graph without inputs, pass [`NO_INPUTS`](crate::NO_INPUTS).
    pub fn run<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> Result<Outputs<Tensor>, Error> {
        self.run_given(self.interface().arrange(inputs)?, false, |_, data| data.to_host())
    }

    /// Like [`run`](Self::run), but leaves each output where it is made, and does not wait for a GPU.
    pub fn run_on_device<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> Result<Outputs<DeviceTensor>, Error> {
        self.run_given(self.interface().arrange(inputs)?, true, |otherwise, data| {
            data.to_device(data.device().unwrap_or(otherwise)).map(DeviceTensor::new)
        })
    }

    /// The same program, except that whatever is done through this handle stops once
    /// `cancellation` says so: compiling, tuning, runs that have not begun, loops, and sessions' steps.
    pub fn with_cancellation(&self, cancellation: Cancellation) -> Self {
        Self { cancellation: Some(cancellation), ..self.clone() }
    }

    /// The choices of all its plans, for [`ProgramOptions::pinned_plans`](crate::ProgramOptions).
    /// It waits for any tuning that is due.
    pub fn pin_plans(&self) -> Result<PinnedPlans, Error> {
        pin(self.planners(), self.cancellation.as_ref())
    }

    /// Finishes the tuning that goes on in the background, so that later runs have its plans.
    pub fn wait_for_tuning(&self) {
        let finish = |planner: &Arc<Planner>| planner.finish_tuning(self.cancellation.as_ref());
        if let Err(error) = self.planners().iter().try_for_each(finish) {
            tracing::warn!("tuning was not finished: {error}");
        }
    }

    /// Its regions and their arms, and what its newest plan chose. Nothing is run or measured.
    pub fn explain(&self) -> Result<Explanation, Error> {
        Explanation::new(self.planners(), self.owner.outline.as_ref(), false)
    }

    /// The same, once the rates behind its floors have been measured.
    #[doc(hidden)]
    pub fn explain_with_measured_floors(&self) -> Result<Explanation, Error> {
        Explanation::new(self.planners(), self.owner.outline.as_ref(), true)
    }

    /// The names and types of its inputs, state among them.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = (&str, &Type)> {
        self.interface().inputs.iter().map(|(name, ty)| (&**name, ty))
    }

    /// The names and types of those of its inputs that have an update.
    pub fn states(&self) -> impl ExactSizeIterator<Item = (&str, &Type)> {
        let Interface { states, inputs, .. } = self.interface();
        let named = |&input: &usize| inputs.get_index(input).expect("a state is an input");
        states.iter().map(named).map(|(name, ty)| (&**name, ty))
    }

    /// The names and types of its outputs.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = (&str, &Type)> {
        let interface = self.interface();
        interface.results.outputs.iter().map(AsRef::as_ref).zip(&interface.result_types)
    }

    /// The names of its named dimensions, sorted.
    pub fn dimensions(&self) -> impl ExactSizeIterator<Item = &str> {
        self.interface().dimensions.iter().map(AsRef::as_ref)
    }

    /// A place among the runs in flight, unless they are at their limit or cancelled.
    pub(crate) fn admit(&self) -> Result<Permit, Error> {
        self.cancellation.as_ref().map_or(Ok(()), Cancellation::check)?;
        self.owner.permits.take()
    }

    fn request(&self, inputs: &[Data], outputs_stay: bool) -> Result<Request, Error> {
        (0..inputs.len())
            .try_for_each(|position| self.check_device(position, &inputs[position]))?;
        let residence = Residence::of(inputs.iter(), outputs_stay);
        Ok(Request::new(self.interface().sizes(inputs.iter().map(Some))?, residence))
    }

    /// Checks that the program can read `data`, which is for the input at `position`.
    pub(crate) fn check_device(&self, position: usize, data: &Data) -> Result<(), Error> {
        let Planner { shared, compiler, .. } = &**self.planner();
        match data.device() {
            Some(device)
                if !shared.dispatcher.devices.opened().any(|own| own == device)
                    || !compiler.settings.placement.allows(device.kind()) =>
            {
                let name = self.interface().inputs.keys()[position].to_string();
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
