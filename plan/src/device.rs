//! A device that is open.

use std::fmt;
use std::sync::Arc;

use pleach_graph::DeviceKind;
use pleach_kernel::{Buffer, DeviceError, DeviceInfo, Rates, Runtime, Work};
use pleach_platform::{OnceLock, process_id};

/// The CPU or a GPU, as one engine has opened it. Clones are the same device.
#[derive(Clone)]
pub struct Device(Arc<Opened>);

struct Opened {
    runtime: Arc<dyn Runtime>,
    position: usize,
    measured: OnceLock<Rates>,
    /// A driver's threads stay behind in a fork, so a GPU serves only the process that opened it.
    process: u32,
}

impl Device {
    /// The device at `position` among an engine's, with its rates if they were `measured`.
    pub fn new(runtime: Arc<dyn Runtime>, position: usize, measured: Option<Rates>) -> Self {
        let measured = measured.map_or_else(OnceLock::new, OnceLock::from);
        Self(Arc::new(Opened { runtime, position, measured, process: process_id() }))
    }

    /// What drives it.
    pub fn runtime(&self) -> &Arc<dyn Runtime> {
        &self.0.runtime
    }

    /// What it is.
    pub fn info(&self) -> &DeviceInfo {
        self.0.runtime.info()
    }

    /// Which runtime drives it.
    pub fn kind(&self) -> DeviceKind {
        self.info().kind
    }

    /// Whether its work is done by the time that it is issued.
    pub fn is_cpu(&self) -> bool {
        self.kind() == DeviceKind::Cpu
    }

    /// The processor's or adapter's name.
    pub fn name(&self) -> &str {
        &self.info().name
    }

    /// Its place among the engine's devices.
    pub fn position(&self) -> usize {
        self.0.position
    }

    /// Its ceilings, as measured or else as guessed.
    pub fn rates(&self) -> Rates {
        self.0.measured.get().copied().unwrap_or(self.info().rates)
    }

    /// Whether those were measured.
    pub fn is_measured(&self) -> bool {
        self.0.measured.get().is_some()
    }

    /// Takes `rates` in place of guesses.
    pub fn learn(&self, rates: Rates) {
        self.0.measured.get_or_init(|| rates);
    }

    /// The least time for `work`, in nanoseconds.
    pub fn floor_ns(&self, work: Work) -> f64 {
        let (mut rates, guessed) = (self.rates(), self.info().rates);
        // What was measured is the speed of main memory, and a typical launch, not the quickest.
        if work.bytes <= self.info().cache_bytes as f64 {
            rates.memory_gbps = rates.memory_gbps.max(guessed.memory_gbps);
        }
        rates.launch_ns = rates.launch_ns.min(guessed.launch_ns);
        rates.floor_ns(work)
    }

    /// Its runtime, unless this process cannot reach it.
    pub fn reach(&self) -> Result<&dyn Runtime, DeviceError> {
        if self.is_cpu() || self.0.process == process_id() {
            return Ok(&*self.0.runtime);
        }
        Err(DeviceError::DeviceLost(format!("{} was opened before a fork", self.name())))
    }

    /// Why it can no longer be used, if it cannot.
    pub fn loss(&self) -> Option<DeviceError> {
        let lost = |runtime: &dyn Runtime| {
            runtime.is_lost().then(|| DeviceError::DeviceLost(self.name().into()))
        };
        self.reach().map_or_else(Some, lost)
    }

    /// A new buffer in which every one of `bytes` is `byte`.
    pub fn filled(&self, bytes: usize, byte: u8) -> Result<Buffer, DeviceError> {
        let buffer = self.reach()?.allocate(bytes)?;
        self.runtime().fill(&buffer, byte).map(|()| buffer)
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // To close a parent's GPU would be to wait for threads that are not there.
        if self.process != process_id() && self.runtime.info().kind != DeviceKind::Cpu {
            std::mem::forget(Arc::clone(&self.runtime));
        }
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
