//! Flags, to which kernels report bad indices, and the ones that a value depends on.

use std::sync::Arc;

use pleach_graph::DType;
use pleach_kernel::{Buffer, DeviceError};
use pleach_platform::OnceLock;
use smallvec::SmallVec;

use crate::{BadIndex, Device, RunError};

/// How many unread flags a value may depend on before a run waits to read them. It bounds the list
/// when outputs are fed back as inputs. Each MiB that a diagnosis keeps counts as one more.
const MAX_PENDING_FLAGS: usize = 64;

/// A way to find out which index was bad, when a run has long returned by the time that it shows.
#[derive(Clone)]
pub struct Diagnosis {
    /// Looks for it.
    pub find: Arc<dyn Fn() -> Option<BadIndex> + Send + Sync>,
    /// The bytes of the run's inputs that it keeps for that.
    pub bytes: usize,
}

pub(crate) struct Flag {
    device: Device,
    pub(crate) buffer: Buffer,
    diagnosis: Option<Diagnosis>,
    read: OnceLock<Result<(), RunError>>,
}

impl Flag {
    /// A flag that is not set.
    pub(crate) fn clear(
        device: &Device,
        diagnosis: Option<Diagnosis>,
    ) -> Result<Arc<Self>, DeviceError> {
        let buffer = device.filled(size_of::<u32>(), 0)?;
        Ok(Arc::new(Self { device: device.clone(), buffer, diagnosis, read: OnceLock::new() }))
    }

    /// Waits for the work issued so far, and reports a bad index if it set the flag.
    pub(crate) fn read_anew(&self) -> Result<(), RunError> {
        let flag = self.device.reach()?.download(&self.buffer, DType::U32, &[])?;
        let Some(positions) = (flag.as_slice::<u32>()?[0] as usize).checked_sub(1) else {
            return Ok(());
        };
        let found = self.diagnosis.as_ref().and_then(|diagnosis| (diagnosis.find)());
        Err(RunError::BadIndex(found.unwrap_or_else(|| {
            let description =
                format!("an index is out of range: there are {positions} positions to choose from");
            BadIndex { positions, index: None, description }
        })))
    }
}

/// The flags of the runs that a value depends on.
#[derive(Clone, Default)]
pub(crate) struct Faults(SmallVec<[Arc<Flag>; 1]>);

impl Faults {
    pub(crate) fn watch(&mut self, flag: &Arc<Flag>) {
        if !self.0.iter().any(|own| Arc::ptr_eq(own, flag)) {
            self.0.push(Arc::clone(flag));
        }
    }

    pub(crate) fn inherit(&mut self, other: &Self) {
        let open = other.0.iter().filter(|flag| !matches!(flag.read.get(), Some(Ok(()))));
        open.for_each(|flag| self.watch(flag));
    }

    /// Whether there are so many that they should be checked and forgotten.
    pub(crate) fn are_overdue(&self) -> bool {
        let kept = self.0.iter().flat_map(|flag| &flag.diagnosis).map(|own| own.bytes >> 20);
        self.0.len() + kept.sum::<usize>() > MAX_PENDING_FLAGS
    }

    /// Waits for the flags, and reports the first that is set.
    pub(crate) fn check(&self) -> Result<(), RunError> {
        self.0.iter().try_for_each(|flag| {
            match flag.read.get().cloned().unwrap_or_else(|| flag.read_anew()) {
                // It may be readable later, as when its encoder has been submitted.
                Err(RunError::Device(error)) => Err(error.into()),
                outcome => flag.read.get_or_init(|| outcome).clone(),
            }
        })
    }
}
