//! Flags, to which kernels report bad indices, and the ones that a tensor depends on.

use std::sync::{Arc, OnceLock};

use pleach_graph::DType;
use pleach_kernel::{Buffer, DeviceError};
use smallvec::SmallVec;

use crate::{Device, Error};

/// How many unread flags a tensor may depend on before a run waits to read them. It bounds the
/// list when outputs are fed back as inputs.
const MAX_PENDING_FLAGS: usize = 64;

pub(crate) struct Flag {
    pub(crate) device: Device,
    pub(crate) buffer: Buffer,
    read: OnceLock<Result<(), Error>>,
}

impl Flag {
    /// A flag that is not set.
    pub(crate) fn clear(device: &Device) -> Result<Arc<Self>, DeviceError> {
        let buffer = device.zeros(size_of::<u32>())?;
        Ok(Arc::new(Self { device: device.clone(), buffer, read: OnceLock::new() }))
    }

    /// Waits for the work issued so far, and reports a bad index if it set the flag.
    pub(crate) fn read_anew(&self) -> Result<(), Error> {
        let flag = self.device.runtime().download(&self.buffer, DType::U32, &[])?;
        match flag.as_slice::<u32>()?[0] {
            0 => Ok(()),
            set => Err(Error::IndexOutOfRange { positions: set as usize - 1 }),
        }
    }
}

/// The flags of the runs that a tensor depends on.
#[derive(Clone, Default)]
pub(crate) struct Faults(SmallVec<[Arc<Flag>; 1]>);

impl Faults {
    pub(crate) fn watch(&mut self, flag: &Arc<Flag>) {
        if !self.0.iter().any(|own| Arc::ptr_eq(own, flag)) {
            self.0.push(Arc::clone(flag));
        }
    }

    pub(crate) fn inherit(&mut self, other: &Self) {
        let open = other.0.iter().filter(|flag| flag.read.get() != Some(&Ok(())));
        open.for_each(|flag| self.watch(flag));
    }

    /// Whether there are so many that they should be checked and forgotten.
    pub(crate) fn are_overdue(&self) -> bool {
        self.0.len() > MAX_PENDING_FLAGS
    }

    /// Waits for the flags, and reports the first that is set.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.0.iter().try_for_each(|flag| flag.read.get_or_init(|| flag.read_anew()).clone())
    }
}
