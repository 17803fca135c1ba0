//! An engine's devices, each opened when it is first needed.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pleach_graph::{DeviceKind, Tensor};
use pleach_kernel::{Buffer, DeviceError, DeviceInfo, MemoryUse, Rates, Runtime, Work};

use crate::{DeviceTensor, Error};

/// For how long a GPU is taken to keep its clock up while it is being tuned for.
const STAYS_SPUN_UP: Duration = Duration::from_secs(3);

/// The CPU or a GPU, as one engine has opened it. Clones are the same device.
#[derive(Clone)]
pub struct Device(Arc<Opened>);

struct Opened {
    runtime: Arc<dyn Runtime>,
    position: usize,
    /// From the capability matrix, if there is one.
    measured: Option<Rates>,
    spun_up: Mutex<Option<Instant>>,
}

impl Device {
    /// Which runtime drives it.
    pub fn kind(&self) -> DeviceKind {
        self.info().kind
    }

    /// The processor's or adapter's name.
    pub fn name(&self) -> &str {
        &self.info().name
    }

    /// A copy of `tensor` on this device. The CPU shares the elements instead.
    pub fn upload(&self, tensor: &Tensor) -> Result<DeviceTensor, Error> {
        let buffer = self.runtime().upload(tensor)?;
        Ok(DeviceTensor::new(self.clone(), buffer, tensor.dtype(), tensor.shape()))
    }

    /// Waits for all the work issued so far.
    pub fn wait(&self) -> Result<(), Error> {
        Ok(self.runtime().wait()?)
    }

    /// What its pool holds.
    pub fn memory(&self) -> MemoryUse {
        self.runtime().memory()
    }

    /// Gives back the pooled memory that is not in use.
    pub fn trim(&self) {
        self.runtime().trim();
    }

    #[doc(hidden)]
    pub fn runtime(&self) -> &Arc<dyn Runtime> {
        &self.0.runtime
    }

    #[doc(hidden)]
    pub fn info(&self) -> &DeviceInfo {
        self.0.runtime.info()
    }

    /// Its place among the engine's devices.
    pub(crate) fn position(&self) -> usize {
        self.0.position
    }

    pub(crate) fn rates(&self) -> Rates {
        self.0.measured.unwrap_or(self.info().rates)
    }

    /// The least time for `work`, in nanoseconds.
    pub(crate) fn floor_ns(&self, work: Work) -> f64 {
        let (mut rates, guessed) = (self.rates(), self.info().rates);
        // What was measured is the speed of main memory, and a typical launch, not the quickest.
        if work.bytes <= self.info().cache_bytes as f64 {
            rates.memory_gbps = rates.memory_gbps.max(guessed.memory_gbps);
        }
        rates.launch_ns = rates.launch_ns.min(guessed.launch_ns);
        rates.floor_ns(work)
    }

    /// Whether it is a GPU that the caller should now keep busy for a while, to raise its clock.
    pub(crate) fn claim_spin_up(&self) -> bool {
        let mut last = self.0.spun_up.lock();
        let is_due = self.kind() != DeviceKind::Cpu
            && !self.info().software
            && last.is_none_or(|last| last.elapsed() > STAYS_SPUN_UP);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.runtime().is_lost()
    }

    pub(crate) fn zeros(&self, bytes: usize) -> Result<Buffer, DeviceError> {
        let filled = |buffer| self.runtime().fill(&buffer, 0).map(|()| buffer);
        self.runtime().allocate(bytes).and_then(filled)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.kind()).field(&self.name()).finish()
    }
}

type Opener = dyn Fn() -> Result<Arc<dyn Runtime>, String> + Send + Sync;

type Matrix = dyn Fn(&DeviceInfo) -> Option<Rates> + Send + Sync;

/// A device that an engine may open.
pub struct DeviceSource {
    pub(crate) kind: DeviceKind,
    /// Whether the user asked for this very device, so that it counts even if it is software.
    pub(crate) chosen: bool,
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

    /// Takes the device's rates from `matrix`, if that knows it.
    pub fn measured_by(self, matrix: Arc<Matrix>) -> Self {
        Self { matrix: Some(matrix), ..self }
    }

    pub(crate) fn open(&self, position: usize) -> Result<&Device, Error> {
        let opened = self.opened.get_or_init(|| {
            let runtime = (self.open)()?;
            let measured = self.matrix.as_ref().and_then(|matrix| matrix(runtime.info()));
            Ok(Device(Arc::new(Opened { runtime, position, measured, spun_up: Mutex::default() })))
        });
        opened.as_ref().map_err(|why| Error::NoDevice(why.clone()))
    }

    pub(crate) fn if_open(&self) -> Option<&Device> {
        self.opened.get()?.as_ref().ok()
    }
}
