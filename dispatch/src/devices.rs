//! An engine's devices, each opened when it is first needed.

use std::sync::Arc;

use pleach_graph::DeviceKind;
use pleach_kernel::{DeviceError, DeviceInfo, Rates, Runtime};
use pleach_plan::{Data, Device};
use pleach_platform::OnceLock;
use smallvec::SmallVec;

use crate::{Placement, PlanningError};

type Opener = dyn Fn() -> Result<Arc<dyn Runtime>, String> + Send + Sync;

type Matrix = dyn Fn(&DeviceInfo) -> Option<Rates> + Send + Sync;

/// A device that an engine may open.
pub struct DeviceSource {
    kind: DeviceKind,
    /// Whether the user asked for this very device, so that it counts even if it is software.
    chosen: bool,
    open: Box<Opener>,
    matrix: Option<Arc<Matrix>>,
    opened: OnceLock<Result<Device, String>>,
}

impl DeviceSource {
    /// A device that the user chose, and that is open.
    pub fn opened(runtime: Arc<dyn Runtime>) -> Self {
        let kind = runtime.info().kind;
        Self { chosen: true, ..Self::lazy(kind, move || Ok(Arc::clone(&runtime))) }
    }

    /// A device that `open` opens when it is first needed.
    pub fn lazy(
        kind: DeviceKind,
        open: impl Fn() -> Result<Arc<dyn Runtime>, String> + Send + Sync + 'static,
    ) -> Self {
        Self { kind, chosen: false, open: Box::new(open), matrix: None, opened: OnceLock::new() }
    }

    /// Takes the device's rates from `matrix`, if that knows it. A GPU that it does not know is
    /// measured when that is needed.
    pub fn measured_by(self, matrix: Arc<Matrix>) -> Self {
        Self { matrix: Some(matrix), ..self }
    }
}

/// An engine's devices, by position.
pub struct Devices(pub(crate) Vec<DeviceSource>);

impl Devices {
    /// The first of this kind.
    pub fn first_of(&self, kind: DeviceKind) -> Result<Device, PlanningError> {
        let none = || PlanningError::NoDevice(format!("the engine has no {kind} device"));
        self.open(self.0.iter().position(|source| source.kind == kind).ok_or_else(none)?)
    }

    /// Every one that can be opened.
    pub fn all(&self) -> impl Iterator<Item = Device> {
        (0..self.0.len()).filter_map(|position| self.open(position).ok())
    }

    /// Those that are open.
    pub fn opened(&self) -> impl Iterator<Item = &Device> {
        self.0.iter().filter_map(|source| source.opened.get()?.as_ref().ok())
    }

    /// Those that `placement` allows and that are not lost; never none.
    pub fn usable(&self, placement: Placement) -> Result<Vec<Device>, PlanningError> {
        let mut devices = Vec::new();
        let mut failure = PlanningError::NoDevice("the engine has no GPU".into());
        let sources = self.0.iter().enumerate();
        for (position, source) in sources.filter(|(_, source)| placement.allows(source.kind)) {
            let takes_software = source.chosen || placement != Placement::Auto;
            match self.open(position).map(|device| (device.loss(), device)) {
                Ok((Some(loss), _)) => failure = PlanningError::NoDevice(loss.to_string()),
                Ok((None, device)) if device.info().software && !takes_software => {}
                Ok((None, device)) => devices.push(device),
                Err(error) => failure = error,
            }
        }
        if devices.is_empty() { Err(failure) } else { Ok(devices) }
    }

    /// Whether `device` is a GPU whose rates are to be measured, and have not been.
    pub(crate) fn lacks_rates(&self, device: &Device) -> bool {
        self.0[device.position()].matrix.is_some()
            && !(device.is_cpu() || device.info().software || device.is_measured())
    }

    fn open(&self, position: usize) -> Result<Device, PlanningError> {
        let source = &self.0[position];
        if source.kind != DeviceKind::Cpu && source.opened.get().is_none() && !source.chosen {
            DeviceError::unless_caller_can_wait()?;
        }
        let opened = source.opened.get_or_init(|| {
            let runtime = (source.open)()?;
            let measured = source.matrix.as_ref().and_then(|matrix| matrix(runtime.info()));
            Ok(Device::new(runtime, position, measured))
        });
        opened.clone().map_err(PlanningError::NoDevice)
    }
}

/// Where a run's inputs are, and where its outputs are wanted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Residence {
    /// The inputs that are on a GPU, and the position of each one's device.
    pub on_gpus: SmallVec<[(usize, usize); 4]>,
    /// Whether the outputs may stay wherever they are made.
    pub outputs_stay: bool,
    /// Whether the inputs move once, to stay where they are read for many runs.
    pub inputs_stay: bool,
}

impl Residence {
    /// That of a run on `inputs`.
    pub fn of<'a>(inputs: impl Iterator<Item = &'a Data>, outputs_stay: bool) -> Self {
        let on_gpu = |(position, input): (usize, &Data)| {
            input.device().filter(|own| !own.is_cpu()).map(|gpu| (position, gpu.position()))
        };
        Self {
            on_gpus: inputs.enumerate().filter_map(on_gpu).collect(),
            outputs_stay,
            inputs_stay: false,
        }
    }

    /// That of a session's steps.
    pub fn settled() -> Self {
        Self { outputs_stay: true, inputs_stay: true, ..Self::default() }
    }
}
