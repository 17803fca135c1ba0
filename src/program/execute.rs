//! One run of a program, from checked inputs to results.

use std::sync::Arc;

use pleach_kernel::DeviceError;
use pleach_plan::{Data, Device, DeviceData, Issue, Run, RunError};

use super::Program;
use crate::outline::Recording;
use crate::planner::Request;
use crate::{Cancellation, Error, Outputs, Tensor};

/// What a run does with its results.
#[derive(Default)]
pub(super) struct Delivery<'a> {
    /// Buffers that kernels are to write where they can, each with the position of its result.
    pub(super) destinations: &'a [(usize, DeviceData)],
    pub(super) recording: Option<Recording<'a>>,
    /// Whether inputs on the host may be the caller's own memory, which nothing may keep.
    pub(super) borrows: bool,
}

impl Program {
    pub(super) fn run_to_host(&self, request: Request, inputs: &[Data]) -> Result<Outputs, Error> {
        // It may have waited long for its turn.
        self.cancellation.iter().try_for_each(Cancellation::check)?;
        self.execute(request, inputs, Delivery::default(), |_, _, data| data.to_host())
    }

    /// Runs it, and gives what `deliver` makes of each result, of which it is told the position. It is
    /// also told a device for a result that is on none.
    pub(super) fn execute<T>(
        &self,
        mut request: Request,
        inputs: &[Data],
        mut delivery: Delivery<'_>,
        deliver: impl Fn(&Device, usize, Data) -> Result<T, RunError>,
    ) -> Result<Outputs<T>, Error> {
        if delivery.recording.is_none() {
            self.planner().check_caller()?;
        }
        if let Some(course) = self.course(self.cancellation.as_ref()) {
            if delivery.recording.is_some() && course.outline.depends_on_data() {
                let problem = "the program cannot be recorded: its control flow depends on data";
                Err(DeviceError::Unsupported(problem.into()))?;
            }
            let results = course.run(&mut request, inputs, delivery.recording.as_mut())?;
            let (device, names) = (self.planner().first_device()?, &self.interface().results);
            let tensors = results.into_iter().enumerate().map(|(i, own)| deliver(&device, i, own));
            return Ok(Outputs {
                names: Arc::clone(names),
                tensors: tensors.collect::<Result<_, _>>()?,
            });
        }
        let (planner, borrows) = (self.planner(), delivery.borrows);
        let (interface, keep) =
            (&planner.interface, |data| if borrows { own(data) } else { Ok(data) });
        loop {
            let bucket = planner.bucket(&request, inputs, self.cancellation.as_ref())?;
            let (plan, sizes) = (bucket.plan(), &request.sizes);
            let mut tensors = Vec::with_capacity(interface.result_types.len());
            let mut take = |data: &Data| {
                let position = tensors.len();
                let data = interface.shaped(position, data, sizes)?;
                let data = if plan.is_input(position) { keep(data)? } else { data };
                tensors.push(deliver(&bucket.devices()[0], position, data)?);
                Ok(())
            };
            let destinations = delivery.destinations.iter();
            let destinations: Vec<_> = destinations
                .filter_map(|(result, data)| Some((plan.port_of(*result)?, data.clone())))
                .collect();
            let watch =
                delivery.recording.is_none().then(|| planner.watch(&bucket, sizes)).flatten();
            let watcher = watch.as_ref().map(|watch| watch as _);
            let mut run = Run { destinations: &destinations, watcher, ..Run::new(sizes) };
            if bucket.reports_late && request.residence.outputs_stay {
                let diagnosis =
                    planner.indices().map(|own| own.diagnosis(inputs.iter(), sizes, keep));
                run.diagnosis = diagnosis.transpose()?;
            }
            let mut executor = &bucket.plain;
            if let Some((gpu, encoder)) = &mut delivery.recording {
                plan.check_recordable(gpu)?;
                (run.issue, executor) = (Issue::Recorded(*encoder), &bucket.recording);
            }
            let work = || executor.with_workspace(|own| own.run(&mut run, inputs, &mut take));
            let outcome = planner.serve(&bucket, 1, work);
            drop(watch);
            match outcome {
                Ok(()) => return Ok(Outputs { names: Arc::clone(&interface.results), tensors }),
                Err(RunError::Device(error)) if delivery.recording.is_some() => Err(error)?,
                Err(error) => planner.recover(&bucket, &mut request, inputs.iter(), error)?,
            }
        }
    }

    /// Records a run on `gpu` in its command `encoder`. Each result is in its one of `destinations`,
    /// unless no kernel writes it there.
    #[cfg(feature = "wgpu")]
    pub(crate) fn record(
        &self,
        gpu: &Device,
        encoder: &mut dyn std::any::Any,
        inputs: Vec<(impl AsRef<str>, crate::Input<'_>)>,
        destinations: &[(&str, &crate::DeviceTensor)],
    ) -> Result<Outputs<crate::DeviceTensor>, Error> {
        use crate::{DeviceTensor, Type};
        let interface = self.interface();
        let inputs = interface.arrange_owned(inputs)?;
        let (request, _permit) = (self.request(&inputs, true)?, self.admit()?);
        // A guard waits for its answer, which a recording cannot.
        let (request, mut placed) = (Request { avoids_guards: true, ..request }, Vec::new());
        for &(name, tensor) in destinations {
            let position = interface.result_position(name)?;
            let ty = &interface.result_types[position];
            let needed = Type::new(ty.dtype, &request.sizes.shape(&ty.shape)?[..]);
            let found = Type::new(tensor.dtype(), tensor.shape());
            if found != needed {
                let problem = format!("must be {needed}, not {found}");
                return Err(Error::Destination { name: name.into(), problem });
            }
            placed.push((position, tensor.data.clone()));
        }
        let recording = Some((gpu, encoder));
        let delivery = Delivery { destinations: &placed, recording, borrows: false };
        self.execute(request, &inputs, delivery, |_, _, own| {
            own.to_device(gpu).map(DeviceTensor::new)
        })
    }
}

/// `data`, or a copy if it is on the host.
fn own(data: Data) -> Result<Data, RunError> {
    if let Data::Host(tensor) = &data { copy_of(tensor).map(Data::Host) } else { Ok(data) }
}

pub(super) fn copy_of(tensor: &Tensor) -> Result<Tensor, RunError> {
    Ok(Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes())?)
}
