//! Programs: compiled graphs, ready to run.

mod outputs;
mod planner;
mod signature;

use std::fmt;
use std::sync::Arc;

pub use outputs::Outputs;
pub(crate) use planner::Planner;
use pleach_graph::{DeviceKind, Tensor, Type};
pub(crate) use signature::state_positions;

use crate::plan::{Failure, Plan, Request, Run};
use crate::select::Residence;
use crate::tensor::Data;
use crate::{DeviceTensor, Error, Explanation, Input, Session};

/// A compiled graph. Clones share plans and weights, and any number of threads may run it at once.
///
/// The first run at each size bucket makes a plan, which may mean tuning. Later ones only launch.
#[derive(Clone)]
pub struct Program(Arc<Owner>);

/// Ends the tuning in the background when the last clone goes.
struct Owner(Arc<Planner>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.cancel_tuning();
        self.0.wait_for_tuning();
    }
}

impl Program {
    pub(crate) fn new(planner: Arc<Planner>) -> Self {
        Self(Arc::new(Owner(planner)))
    }

    pub(crate) fn planner(&self) -> &Arc<Planner> {
        &self.0.0
    }

    /// Runs it on `inputs`, each a name with a [`Tensor`] or a [`DeviceTensor`], and waits for the
    /// outputs. For a graph without inputs, pass `None::<(&str, Tensor)>`.
    pub fn run(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Result<Outputs<Tensor>, Error> {
        self.execute(&self.planner().signature.arrange(inputs)?, false, |_, data| data.to_host())
    }

    /// Like [`run`](Self::run), but leaves each output where it is made, and does not wait for a GPU.
    pub fn run_on_device(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Result<Outputs<DeviceTensor>, Error> {
        self.execute(&self.planner().signature.arrange(inputs)?, true, |plan, data| match data {
            Data::Host(tensor) => plan.home().upload(&tensor),
            Data::Device(tensor) => Ok(tensor),
        })
    }

    /// A session that starts with these values of any of the inputs. State that is given no value
    /// starts as zeros. To give none, pass `None::<(&str, Tensor)>`.
    pub fn session(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input>)>,
    ) -> Result<Session, Error> {
        Session::new(self.clone(), inputs)
    }

    /// Compiles and tunes for these values of the named dimensions, without running the graph or
    /// allocating its working memory.
    pub fn prepare(&self, sizes: &[(&str, usize)]) -> Result<(), Error> {
        let sizes = self.planner().signature.named_sizes(sizes)?;
        self.planner().plan(&Request { sizes, residence: Residence::default() }).map(drop)
    }

    /// Waits for the tuning that goes on in the background, so that later runs have its plans.
    pub fn wait_for_tuning(&self) {
        self.planner().wait_for_tuning();
    }

    /// Its regions and their arms, and what its newest plan chose. Nothing is run or measured.
    pub fn explain(&self) -> Result<Explanation, Error> {
        let optimized = self.planner().optimized()?;
        let plan = self.planner().newest().filter(|plan| Arc::ptr_eq(&plan.optimized, &optimized));
        let Planner { source, dispatcher, .. } = &**self.planner();
        let explanation =
            Explanation::new(&self.planner().dispatcher, &optimized, plan.as_deref())?;
        explanation.with_unmatched(source, &optimized, &dispatcher.table.load_full())
    }

    /// The names and types of its inputs, state among them.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = (&str, &Type)> {
        self.planner().signature.inputs.iter().map(|(name, ty)| (&**name, ty))
    }

    /// The names and types of its outputs.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = (&str, &Type)> {
        let signature = &self.planner().signature;
        signature.results.outputs.iter().map(AsRef::as_ref).zip(&signature.result_types)
    }

    /// The names of its named dimensions, sorted.
    pub fn dimensions(&self) -> impl ExactSizeIterator<Item = &str> {
        self.planner().signature.dimensions.iter().map(AsRef::as_ref)
    }

    fn execute<T>(
        &self,
        inputs: &[Data],
        outputs_stay: bool,
        deliver: fn(&Plan, Data) -> Result<T, Error>,
    ) -> Result<Outputs<T>, Error> {
        let planner = self.planner();
        let (signature, request) = (&planner.signature, self.request(inputs, outputs_stay)?);
        loop {
            let plan = planner.plan(&request)?;
            let mut tensors = Vec::with_capacity(signature.result_types.len());
            let mut take = |data: &Data| {
                tensors
                    .push(deliver(&plan, signature.shaped(tensors.len(), data, &request.sizes)?)?);
                Ok(())
            };
            let mut run = Run::new(&request.sizes);
            match plan.with_workspace(|workspace| workspace.run(&plan, &mut run, inputs, &mut take))
            {
                Ok(()) => return Ok(Outputs { names: Arc::clone(&signature.results), tensors }),
                Err(Failure::Error(error)) => return Err(error),
                Err(Failure::Kernel { entry, cause }) => {
                    planner.dispatcher.quarantine(&entry, &cause)
                }
            }
        }
    }

    fn request(&self, inputs: &[Data], outputs_stay: bool) -> Result<Request, Error> {
        let mut residence = Residence { outputs_stay, ..Residence::default() };
        for (position, input) in inputs.iter().enumerate() {
            self.check_device(position, input)?;
            if let Some(gpu) = input.device().filter(|device| device.kind() != DeviceKind::Cpu) {
                residence.on_gpus.push((position, gpu.position()));
            }
        }
        Ok(Request { sizes: self.planner().signature.sizes(inputs.iter().map(Some))?, residence })
    }

    /// Checks that the program can read `data`, which is for the input at `position`.
    pub(crate) fn check_device(&self, position: usize, data: &Data) -> Result<(), Error> {
        let Planner { dispatcher, settings, signature, .. } = &**self.planner();
        match data.device() {
            Some(device)
                if !dispatcher.owns(device) || !settings.placement.allows(device.kind()) =>
            {
                let name = signature.inputs.keys()[position].to_string();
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
