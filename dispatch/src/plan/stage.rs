//! One stage of launches in a workspace: its buffers, and how a run of it is issued.

use std::sync::Arc;

use pleach_graph::{DeviceKind, Sizes, Tensor};
use pleach_kernel::{Buffer, DeviceError, Sequence, Timing};

use super::layout::{Binding, Launcher, Launches};
use super::{Failure, Issue, Run};
use crate::faults::{Faults, Flag};
use crate::tensor::Data;
use crate::{DeviceTensor, Error, Observation, Observer};

pub(super) struct Bound {
    buffers: Vec<Buffer>,
    /// Each with its first launch.
    sequences: Vec<(usize, Box<dyn Sequence>)>,
    /// Made when first needed, and with whether it is set for the current sizes.
    copies: Option<(Box<dyn Sequence>, bool)>,
    /// The CPU's is kept while it is clear. A GPU's is shared by the runs of one submit.
    flag: Option<Arc<Flag>>,
    /// Stands in the positions that have no buffer between runs.
    nothing: Buffer,
}

pub(super) fn port_at(ports: &[Option<Data>], port: usize) -> &Data {
    ports[port].as_ref().expect("a port is filled before it is read")
}

impl Bound {
    pub(super) fn new(stage: &Launches, is_observed: bool) -> Result<Self, DeviceError> {
        let nothing = Buffer::Host(Tensor::from(Vec::<u8>::new()));
        let sequences = stage.batches(is_observed).into_iter().map(|batch| {
            Ok((batch.start, stage.device.runtime().sequence(&stage.launches[batch])?))
        });
        let sequences = sequences.collect::<Result<_, DeviceError>>()?;
        let buffers = vec![nothing.clone(); stage.bindings.len()];
        Ok(Self { buffers, sequences, copies: None, flag: None, nothing })
    }

    pub(super) fn resize<'a>(
        &mut self,
        stage: &Launches,
        slot: impl Fn(usize) -> &'a Buffer,
        sizes: &Sizes,
    ) -> Result<(), DeviceError> {
        for (binding, buffer) in stage.bindings.iter().zip(&mut self.buffers) {
            match binding {
                Binding::Constant(constant) => buffer.clone_from(constant),
                Binding::Slot(position) => buffer.clone_from(slot(*position)),
                _ => {}
            }
        }
        self.copies.iter_mut().for_each(|(_, is_sized)| *is_sized = false);
        self.sequences.iter_mut().try_for_each(|(_, sequence)| sequence.resize(sizes))
    }

    pub(super) fn flush(&mut self) -> Result<(), DeviceError> {
        self.flag.take_if(|flag| flag.device.kind() != DeviceKind::Cpu);
        self.sequences.iter_mut().try_for_each(|(_, sequence)| sequence.flush())
    }

    pub(super) fn run(
        &mut self,
        stage: &Launches,
        ports: &mut [Option<Data>],
        run: &mut Run<'_>,
        observer: Option<&Observer>,
    ) -> Result<(), Failure> {
        let outcome = self.run_bound(stage, ports, run, observer);
        stage.changing.iter().for_each(|&i| self.buffers[i].clone_from(&self.nothing));
        let is_gpu = stage.device.kind() != DeviceKind::Cpu;
        if outcome.is_err() || is_gpu && !matches!(run.issue, Issue::Deferred) {
            self.flag = None;
        }
        outcome
    }

    fn run_bound(
        &mut self,
        stage: &Launches,
        ports: &mut [Option<Data>],
        run: &mut Run<'_>,
        observer: Option<&Observer>,
    ) -> Result<(), Failure> {
        let device = &stage.device;
        let is_here = |port: usize| port_at(ports, port).device() == Some(device);
        let overwrites = run.may_overwrite && stage.overwritten_inputs().all(is_here);
        let must_copy = !overwrites && !stage.copies.is_empty();
        let (mut faults, has_moved) = self.import(stage, ports)?;
        let audits = stage.due_audits();
        let is_plain = !(must_copy || has_moved || faults.are_overdue())
            && audits.is_empty()
            && observer.is_none()
            && self.sequences.len() == 1;
        if !is_plain && matches!(run.issue, Issue::Deferred) {
            self.flush()?;
        }
        if faults.are_overdue() && !matches!(run.issue, Issue::Recorded(_)) {
            std::mem::take(&mut faults).check()?;
        }
        self.bind_results(stage, run, overwrites)?;
        if must_copy {
            self.copy_state(stage, run)?;
        }
        run.has_overwritten |= overwrites && !stage.copies.is_empty();
        if audits.is_empty() || matches!(run.issue, Issue::Recorded(_)) {
            for (first, sequence) in &mut self.sequences {
                let issued = match (&mut run.issue, observer) {
                    (Issue::Recorded(encoder), _) => sequence.record(&self.buffers, *encoder),
                    (Issue::Deferred, _) if is_plain => sequence.enqueue(&self.buffers),
                    (_, None) => sequence.run(&self.buffers),
                    (_, Some(observer)) => {
                        stage.launchers[*first].observe(&mut **sequence, &self.buffers, observer)
                    }
                };
                issued.map_err(|error| stage.blame(*first, error))?;
            }
        } else {
            stage.run_audited(&audits, &self.buffers, run.sizes)?;
        }
        match &self.flag {
            Some(flag) if device.kind() == DeviceKind::Cpu => flag.read_anew()?,
            Some(flag) => faults.watch(flag),
            None => {}
        }
        self.export(stage, ports, run.sizes, &faults);
        Ok(())
    }

    /// Binds what the stage reads. Gives its faults, and whether any of it came from elsewhere.
    fn import(
        &mut self,
        stage: &Launches,
        ports: &[Option<Data>],
    ) -> Result<(Faults, bool), Error> {
        let (mut faults, mut has_moved) = (Faults::default(), false);
        for &position in &stage.changing {
            if let Binding::Import { port } = stage.bindings[position] {
                let data = port_at(ports, port);
                has_moved |= data.device() != Some(&stage.device);
                let tensor = data.to_device(&stage.device)?;
                faults.inherit(&tensor.faults);
                self.buffers[position] = tensor.buffer;
            }
        }
        Ok((faults, has_moved))
    }

    fn bind_results(
        &mut self,
        stage: &Launches,
        run: &mut Run<'_>,
        in_place: bool,
    ) -> Result<(), DeviceError> {
        for &position in &stage.changing {
            self.buffers[position] = match &stage.bindings[position] {
                Binding::Export { overwrites: Some(old), .. } if in_place => {
                    self.buffers[*old].clone()
                }
                Binding::Export { port, bytes, .. } => {
                    let bytes = bytes.evaluate(run.sizes).unwrap_or(0) as usize;
                    run.buffer_for(*port, &stage.device, bytes)?
                }
                Binding::Flag => {
                    let flag = self.flag.take().map_or_else(|| Flag::clear(&stage.device), Ok)?;
                    self.flag.insert(flag).buffer.clone()
                }
                _ => continue,
            };
        }
        Ok(())
    }

    fn copy_state(&mut self, stage: &Launches, run: &mut Run<'_>) -> Result<(), DeviceError> {
        let (copies, is_sized) = match &mut self.copies {
            Some(made) => made,
            none => none.insert((stage.device.runtime().sequence(&stage.copies)?, false)),
        };
        if !*is_sized {
            copies.resize(run.sizes)?;
            *is_sized = true;
        }
        match &mut run.issue {
            Issue::Recorded(encoder) => copies.record(&self.buffers, *encoder),
            _ => copies.run(&self.buffers),
        }
    }

    fn export(&self, stage: &Launches, ports: &mut [Option<Data>], sizes: &Sizes, faults: &Faults) {
        for &position in &stage.changing {
            if let Binding::Export { port, ty, .. } = &stage.bindings[position] {
                let (buffer, shape) =
                    (self.buffers[position].clone(), ty.shape.evaluate(sizes).unwrap_or_default());
                let mut tensor = DeviceTensor::new(stage.device.clone(), buffer, ty.dtype, &shape);
                tensor.faults.clone_from(faults);
                ports[*port] = Some(Data::Device(tensor));
            }
        }
    }
}

impl Launches {
    /// What `error` means, which came from the sequence that starts at the launch `first`.
    pub(super) fn blame(&self, first: usize, error: DeviceError) -> Failure {
        if let DeviceError::Launch { launch, message } = &error
            && let Some(entry) =
                self.launchers.get(first + launch).and_then(|launcher| launcher.pick.entry())
        {
            return Failure::Kernel { entry: Arc::clone(entry), cause: message.clone() };
        }
        error.into()
    }
}

impl Launcher {
    fn observe(
        &self,
        sequence: &mut dyn Sequence,
        buffers: &[Buffer],
        observer: &Observer,
    ) -> Result<(), DeviceError> {
        let time = match observer.timed.then(|| sequence.time(buffers, 1)) {
            None | Some(Err(DeviceError::Unsupported(_))) => {
                sequence.run(buffers).map(|()| None)?
            }
            Some(time) => Some(time?),
        };
        self.show(observer, time);
        Ok(())
    }

    pub(super) fn show(&self, observer: &Observer, time: Option<Timing>) {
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
