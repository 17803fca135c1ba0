//! A workspace: the buffers and sequences with which one run at a time carries out a plan.

use std::sync::Arc;

use pleach_graph::reference::evaluate;
use pleach_graph::{DeviceKind, GraphError, Sizes, Tensor};
use pleach_kernel::{Buffer, Clock, RuntimeError, Sequence, Timing};
use pleach_telemetry::recording::Counter;

use super::Plan;
use super::layout::{Binding, Launcher, Launches, Supply, Work};
use crate::error::contain;
use crate::table::Entry;
use crate::tensor::{Data, Faults, check_flag};
use crate::{DeviceTensor, Error, Observation, Observer};

/// Why a run stopped.
pub(crate) enum Failure {
    Error(Error),
    /// An adopted kernel failed; another arm may do better.
    Kernel {
        entry: Arc<Entry>,
        cause: String,
    },
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Error(error.into())
    }
}

pub(crate) struct Workspace {
    /// What everything below is sized for.
    sizes: Option<Sizes>,
    /// Each with its bytes.
    slots: Vec<Option<(Buffer, usize)>>,
    /// For the stages that launch.
    stages: Vec<Bound>,
    ports: Vec<Option<Data>>,
    counter: Counter,
    /// Stands in the positions that have no buffer between runs.
    nothing: Buffer,
}

struct Bound {
    buffers: Vec<Buffer>,
    /// One in all, or one for each launch if they are observed.
    sequences: Vec<Box<dyn Sequence>>,
}

impl Workspace {
    pub(crate) fn new(plan: &Plan) -> Result<Self, Error> {
        let nothing = Buffer::Host(Tensor::from(Vec::<u8>::new()));
        let stages = plan.layout.launches().map(|stage| {
            let together = if plan.observer.is_some() { 1 } else { usize::MAX };
            let sequences = stage
                .launches
                .chunks(together)
                .map(|launches| stage.device.runtime().sequence(launches));
            let sequences =
                sequences.collect::<Result<_, _>>().map_err(|error| stage.device.noting(error))?;
            Ok(Bound { buffers: vec![nothing.clone(); stage.bindings.len()], sequences })
        });
        Ok(Self {
            sizes: None,
            slots: vec![None; plan.layout.slots.len()],
            stages: stages.collect::<Result<_, Error>>()?,
            ports: vec![None; plan.layout.ports],
            counter: Counter::default(),
            nothing,
        })
    }

    /// Makes it ready for `sizes`. Slots only ever grow.
    pub(crate) fn resize(&mut self, plan: &Plan, sizes: &Sizes) -> Result<(), Error> {
        if self.sizes.as_ref() == Some(sizes) {
            return Ok(());
        }
        plan.check_sizes(sizes)?;
        self.sizes = None;
        for (slot, held) in plan.layout.slots.iter().zip(&mut self.slots) {
            let bytes = slot.bytes(sizes);
            if held.as_ref().is_none_or(|(_, capacity)| *capacity < bytes) {
                let buffer = slot.device.runtime().allocate(bytes);
                *held = Some((buffer.map_err(|error| slot.device.noting(error))?, bytes));
            }
        }
        for (stage, bound) in plan.layout.launches().zip(&mut self.stages) {
            for (binding, buffer) in stage.bindings.iter().zip(&mut bound.buffers) {
                match binding {
                    Binding::Constant(constant) => buffer.clone_from(constant),
                    Binding::Slot(slot) => {
                        buffer.clone_from(&self.slots[*slot].as_ref().expect("allocated above").0)
                    }
                    _ => {}
                }
            }
            let resized =
                bound.sequences.iter_mut().try_for_each(|sequence| sequence.resize(sizes));
            resized.map_err(|error| stage.device.noting(error))?;
        }
        self.counter =
            plan.counter.counter(&sizes.iter().map(|(_, size)| size as u64).collect::<Vec<_>>());
        self.sizes = Some(sizes.clone());
        Ok(())
    }

    /// Runs the plan, and gives `take` each result. Its shape is that of the value in memory, which
    /// may since have been reshaped.
    pub(crate) fn run(
        &mut self,
        plan: &Plan,
        sizes: &Sizes,
        inputs: &[Data],
        take: &mut dyn FnMut(&Data) -> Result<(), Error>,
    ) -> Result<(), Failure> {
        self.resize(plan, sizes)?;
        self.ports.iter_mut().zip(inputs).for_each(|(port, input)| *port = Some(input.clone()));
        let outcome = self.run_stages(plan, sizes).and_then(|()| {
            self.counter.add(1);
            Ok(plan.layout.results.iter().try_for_each(|result| match result {
                Supply::Port(port) => take(port_at(&self.ports, *port)),
                Supply::Constant(tensor) => take(&Data::Host(tensor.clone())),
            })?)
        });
        self.ports.fill(None);
        outcome
    }

    fn run_stages(&mut self, plan: &Plan, sizes: &Sizes) -> Result<(), Failure> {
        let mut bound = self.stages.iter_mut();
        for stage in &plan.layout.stages {
            match &stage.work {
                Work::Launches(launches) => {
                    let bound = bound.next().expect("one for each stage that launches");
                    let outcome =
                        bound.run(launches, &mut self.ports, sizes, plan.observer.as_ref());
                    launches
                        .changing
                        .iter()
                        .for_each(|&i| bound.buffers[i].clone_from(&self.nothing));
                    outcome?;
                }
                Work::Host { launcher, inputs, outputs } => {
                    let start = std::time::Instant::now();
                    let results = run_on_host(launcher, inputs, &self.ports, sizes)?;
                    for (port, result) in outputs.iter().zip(results) {
                        port.iter()
                            .for_each(|&port| self.ports[port] = Some(Data::Host(result.clone())));
                    }
                    if let Some(observer) = &plan.observer {
                        let time =
                            Timing { ns: start.elapsed().as_nanos() as f64, clock: Clock::Wall };
                        launcher.show(observer, observer.timed.then_some(time));
                    }
                }
            }
            stage.releases.iter().for_each(|&port| self.ports[port] = None);
        }
        Ok(())
    }
}

fn port_at(ports: &[Option<Data>], port: usize) -> &Data {
    ports[port].as_ref().expect("a port is filled before it is read")
}

impl Bound {
    fn run(
        &mut self,
        stage: &Launches,
        ports: &mut [Option<Data>],
        sizes: &Sizes,
        observer: Option<&Observer>,
    ) -> Result<(), Failure> {
        let (device, runtime) = (&stage.device, stage.device.runtime());
        let (mut faults, mut flag) = (Faults::default(), None);
        for &position in &stage.changing {
            let buffer = match &stage.bindings[position] {
                Binding::Import { port } => {
                    let tensor = port_at(ports, *port).to_device(device)?;
                    faults.inherit(&tensor.faults)?;
                    Ok(tensor.buffer)
                }
                Binding::Export { bytes, .. } => {
                    runtime.allocate(bytes.evaluate(sizes).unwrap_or(0) as usize)
                }
                _ => {
                    flag = Some(position);
                    runtime
                        .allocate(size_of::<u32>())
                        .and_then(|flag| runtime.fill(&flag, 0).map(|()| flag))
                }
            };
            self.buffers[position] = buffer.map_err(|error| device.noting(error))?;
        }
        let audits = stage.due_audits();
        if !audits.is_empty() {
            stage.run_audited(&audits, &self.buffers, sizes)?;
        }
        for (first, sequence) in self.sequences.iter_mut().enumerate().filter(|_| audits.is_empty())
        {
            let issued = match observer {
                None => sequence.run(&self.buffers),
                Some(observer) => {
                    stage.launchers[first].observe(&mut **sequence, &self.buffers, observer)
                }
            };
            issued.map_err(|error| stage.blame(first, error))?;
        }
        match flag.map(|flag| &self.buffers[flag]) {
            Some(flag) if device.kind() == DeviceKind::Cpu => check_flag(device, flag)?,
            Some(flag) => faults.watch(device, flag.clone()),
            None => {}
        }
        for &position in &stage.changing {
            if let Binding::Export { port, ty, .. } = &stage.bindings[position] {
                let (buffer, shape) =
                    (self.buffers[position].clone(), ty.shape.evaluate(sizes).unwrap_or_default());
                let mut tensor = DeviceTensor::new(device.clone(), buffer, ty.dtype, &shape);
                tensor.faults.clone_from(&faults);
                ports[*port] = Some(Data::Device(tensor));
            }
        }
        Ok(())
    }
}

impl Launches {
    /// What `error` means, which came from the sequence that starts at the launch `first`.
    pub(super) fn blame(&self, first: usize, error: RuntimeError) -> Failure {
        if let RuntimeError::Launch { launch, message } = &error
            && let Some(entry) =
                self.launchers.get(first + launch).and_then(|launcher| launcher.pick.entry())
        {
            return Failure::Kernel { entry: Arc::clone(entry), cause: message.clone() };
        }
        self.device.noting(error).into()
    }
}

impl Launcher {
    fn observe(
        &self,
        sequence: &mut dyn Sequence,
        buffers: &[Buffer],
        observer: &Observer,
    ) -> Result<(), RuntimeError> {
        let time = match observer.timed.then(|| sequence.time(buffers, 1)) {
            None | Some(Err(RuntimeError::Unsupported(_))) => {
                sequence.run(buffers).map(|()| None)?
            }
            Some(time) => Some(time?),
        };
        self.show(observer, time);
        Ok(())
    }

    fn show(&self, observer: &Observer, time: Option<Timing>) {
        let Self { site, pick } = self;
        let (ops, kernel) =
            (&pick.structure.fingerprint().summary, pick.source(&pick.schedule().name));
        (observer.see.0)(&Observation {
            region: *site,
            ops,
            kernel,
            device: pick.device.name(),
            time,
        });
    }
}

fn run_on_host(
    launcher: &Launcher,
    inputs: &[Supply],
    ports: &[Option<Data>],
    sizes: &Sizes,
) -> Result<Vec<Tensor>, Error> {
    let structure = &launcher.pick.structure;
    let operands = inputs.iter().zip(structure.input_types()).map(|(supply, ty)| {
        let tensor = match supply {
            Supply::Port(port) => port_at(ports, *port).to_host()?,
            Supply::Constant(tensor) => tensor.clone(),
        };
        Ok(tensor.reshape(&ty.shape.evaluate(sizes).unwrap_or_default())?)
    });
    let operands = operands.collect::<Result<Vec<_>, Error>>()?;
    let results =
        contain(|| evaluate(structure.body(), &operands, sizes)).unwrap_or_else(|panic| {
            Err(GraphError::op(&structure.fingerprint().summary, &Default::default(), panic))
        });
    Ok(results?)
}
