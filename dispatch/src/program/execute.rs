//! One run of a program, from checked inputs to results.

use std::any::Any;
use std::sync::Arc;

use pleach_graph::{DeviceKind, Type};
use pleach_kernel::DeviceError;

use super::{Outputs, Program};
use crate::plan::{Failure, Issue, Plan, Request, Run};
use crate::tensor::Data;
use crate::{Device, DeviceTensor, Error, Input};

/// What a run does with its results.
#[derive(Default)]
pub(super) struct Delivery<'a> {
    /// Buffers that kernels are to write where they can, each with the position of its result.
    pub(super) destinations: &'a [(usize, DeviceTensor)],
    /// The GPU that must do all the work, and the command encoder that it is recorded in.
    pub(super) recording: Option<(&'a Device, &'a mut dyn Any)>,
}

impl Program {
    pub(super) fn run_to_host(&self, request: &Request, inputs: &[Data]) -> Result<Outputs, Error> {
        self.execute(request, inputs, Delivery::default(), |_, _, data| data.to_host())
    }

    /// Runs it, and gives what `deliver` makes of each result, of which it is told the position.
    pub(super) fn execute<T>(
        &self,
        request: &Request,
        inputs: &[Data],
        mut delivery: Delivery<'_>,
        deliver: impl Fn(&Plan, usize, Data) -> Result<T, Error>,
    ) -> Result<Outputs<T>, Error> {
        let (planner, sizes) = (self.planner(), &request.sizes);
        let signature = &planner.signature;
        loop {
            let plan = planner.plan(request, self.cancellation.as_ref())?;
            let mut tensors = Vec::with_capacity(signature.result_types.len());
            let mut take = |data: &Data| {
                let position = tensors.len();
                tensors.push(deliver(&plan, position, signature.shaped(position, data, sizes)?)?);
                Ok(())
            };
            let destinations = delivery.destinations.iter();
            let destinations: Vec<_> = destinations
                .filter_map(|(result, tensor)| {
                    Some((plan.layout.port_of(*result)?, tensor.clone()))
                })
                .collect();
            let mut run = Run { destinations: &destinations, ..Run::new(sizes) };
            let outcome = match &mut delivery.recording {
                Some((gpu, encoder)) => {
                    check_recordable(&plan, gpu)?;
                    run.issue = Issue::Recorded(*encoder);
                    plan.with_recording_workspace(|own| own.run(&plan, &mut run, inputs, &mut take))
                }
                None => plan.with_workspace(|own| own.run(&plan, &mut run, inputs, &mut take)),
            };
            match outcome {
                Ok(()) => return Ok(Outputs { names: Arc::clone(&signature.results), tensors }),
                Err(Failure::Error(error)) => return Err(error),
                Err(Failure::Kernel { entry, cause }) => {
                    planner.dispatcher.quarantine(&entry, &cause)
                }
            }
        }
    }

    /// Records a run on `gpu` in its command `encoder`. Each result is in its one of `destinations`,
    /// unless no kernel writes it there.
    #[doc(hidden)]
    pub fn record(
        &self,
        gpu: &Device,
        encoder: &mut dyn Any,
        inputs: Vec<(impl AsRef<str>, Input<'_>)>,
        destinations: &[(&str, &DeviceTensor)],
    ) -> Result<Outputs<DeviceTensor>, Error> {
        let signature = &self.planner().signature;
        let inputs = signature.arrange_owned(inputs)?;
        let (request, _flight) = (self.request(&inputs, true)?, self.board()?);
        let mut placed = Vec::new();
        for &(name, tensor) in destinations {
            let position = signature.result_position(name)?;
            let shape = signature.result_shape(position, &request.sizes);
            let needed = Type::new(signature.result_types[position].dtype, &shape[..]);
            let found = Type::new(tensor.dtype(), tensor.shape());
            if found != needed {
                let problem = format!("must be {needed}, not {found}");
                return Err(Error::Destination { name: name.into(), problem });
            }
            placed.push((position, tensor.clone()));
        }
        let delivery = Delivery { destinations: &placed, recording: Some((gpu, encoder)) };
        self.execute(&request, &inputs, delivery, |_, _, data| data.to_device(gpu))
    }
}

/// `data` on a device: the plan's own if it is on the host.
pub(super) fn on_device(plan: &Plan, data: Data) -> Result<DeviceTensor, Error> {
    match data {
        Data::Host(tensor) => plan.home().upload(&tensor),
        Data::Device(tensor) => Ok(tensor),
    }
}

fn check_recordable(plan: &Plan, gpu: &Device) -> Result<(), DeviceError> {
    let problem = match plan.layout.launches().find(|stage| stage.device != *gpu) {
        Some(stage) if stage.device.kind() == DeviceKind::Cpu => {
            "some of it runs on the CPU; compile it with Placement::Wgpu".into()
        }
        Some(stage) => format!("some of it runs on another GPU, {}", stage.device.name()),
        None if plan.layout.launches().count() < plan.layout.stages.len() => {
            "it has an opaque op that runs on the host; adopt a GPU kernel for it".into()
        }
        None => return Ok(()),
    };
    Err(DeviceError::Unsupported(format!("the program cannot be recorded: {problem}")))
}
