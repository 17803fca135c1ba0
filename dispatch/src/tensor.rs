//! Tensors on a device, and those that may be on either side.

use std::fmt;
use std::sync::Arc;

use pleach_graph::{DType, Tensor, Type};
use pleach_kernel::Buffer;
use smallvec::SmallVec;

use crate::faults::Faults;
use crate::{Device, Error};

pub(crate) type Extents = SmallVec<[usize; 6]>;

/// An array in a device's memory, which may still be being computed. Clones share the elements.
#[derive(Clone)]
pub struct DeviceTensor {
    device: Device,
    pub(crate) buffer: Buffer,
    dtype: DType,
    shape: Extents,
    pub(crate) faults: Faults,
}

impl DeviceTensor {
    #[doc(hidden)]
    pub fn new(device: Device, buffer: Buffer, dtype: DType, shape: &[usize]) -> Self {
        Self { device, buffer, dtype, shape: shape.into(), faults: Faults::default() }
    }

    #[doc(hidden)]
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The sizes of its axes.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Waits until it is computed, and reports a bad index in any run that it depends on.
    pub fn wait(&self) -> Result<(), Error> {
        self.device.wait()?;
        self.faults.check()
    }

    /// Its elements in host memory, once it is computed.
    pub fn to_host(&self) -> Result<Tensor, Error> {
        let tensor = self.device.runtime().download(&self.buffer, self.dtype, &self.shape)?;
        self.faults.check()?;
        Ok(tensor)
    }

    /// Whether it may be written without anyone else seeing it change.
    pub(crate) fn is_exclusive(&self) -> bool {
        self.device.runtime().is_exclusive(&self.buffer)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.size(), |bytes, &size| bytes.saturating_mul(size))
    }

    /// The tensor on `device`, by way of host memory if that is another one.
    pub fn to_device(&self, device: &Device) -> Result<Self, Error> {
        if self.device == *device { Ok(self.clone()) } else { device.upload(&self.to_host()?) }
    }
}

impl fmt::Debug for DeviceTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", Type::new(self.dtype, self.shape()), self.device.name())
    }
}

/// A tensor on either side.
#[derive(Clone, Debug)]
pub(crate) enum Data {
    Host(Tensor),
    Device(DeviceTensor),
}

impl Data {
    pub(crate) fn dtype(&self) -> DType {
        match self {
            Self::Host(tensor) => tensor.dtype(),
            Self::Device(tensor) => tensor.dtype,
        }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        match self {
            Self::Host(tensor) => tensor.shape(),
            Self::Device(tensor) => &tensor.shape,
        }
    }

    pub(crate) fn device(&self) -> Option<&Device> {
        match self {
            Self::Host(_) => None,
            Self::Device(tensor) => Some(&tensor.device),
        }
    }

    pub(crate) fn to_host(&self) -> Result<Tensor, Error> {
        match self {
            Self::Host(tensor) => Ok(tensor.clone()),
            Self::Device(tensor) => tensor.to_host(),
        }
    }

    pub(crate) fn to_device(&self, device: &Device) -> Result<DeviceTensor, Error> {
        match self {
            Self::Host(tensor) => device.upload(tensor),
            Self::Device(tensor) => tensor.to_device(device),
        }
    }

    /// Whether it is in the buffer of `tensor`.
    pub(crate) fn is_in(&self, tensor: &DeviceTensor) -> bool {
        match (self, &tensor.buffer) {
            (
                Self::Device(DeviceTensor { buffer: Buffer::Device(own), .. }),
                Buffer::Device(other),
            ) => Arc::ptr_eq(own, other),
            _ => false,
        }
    }

    /// The same elements in `shape`, which has as many.
    pub(crate) fn reshape(&self, shape: &[usize]) -> Result<Self, Error> {
        Ok(match self {
            Self::Host(tensor) => Self::Host(tensor.reshape(shape)?),
            Self::Device(tensor) => {
                Self::Device(DeviceTensor { shape: shape.into(), ..tensor.clone() })
            }
        })
    }
}
