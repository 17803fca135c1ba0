//! The values that runs take and give, on a device or on the host.

use std::fmt;
use std::sync::Arc;

use pleach_graph::{DType, Tensor, Type};
use pleach_kernel::{Buffer, DeviceError, Reading};
use smallvec::SmallVec;

use crate::faults::Faults;
use crate::{Device, RunError};

/// The sizes of a value's axes.
pub type Extents = SmallVec<[usize; 6]>;

/// An array in a device's memory, which may still be being computed. Clones share the elements.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct DeviceData {
    pub device: Device,
    pub buffer: Buffer,
    pub dtype: DType,
    pub shape: Extents,
    pub(crate) faults: Faults,
}

impl DeviceData {
    /// The start of `buffer`.
    pub fn new(device: Device, buffer: Buffer, dtype: DType, shape: &[usize]) -> Self {
        Self { device, buffer, dtype, shape: shape.into(), faults: Faults::default() }
    }

    /// A copy of `tensor` on `device`. The CPU shares the elements instead.
    pub fn upload(device: &Device, tensor: &Tensor) -> Result<Self, DeviceError> {
        let buffer = device.reach()?.upload(tensor)?;
        Ok(Self::new(device.clone(), buffer, tensor.dtype(), tensor.shape()))
    }

    /// It in a buffer that nothing else has: its own if that will do, and else a copy.
    pub fn into_exclusive(self) -> Result<Self, DeviceError> {
        let runtime = self.device.reach()?;
        if runtime.is_exclusive(&self.buffer) {
            return Ok(self);
        }
        let bytes = self.shape.iter().product::<usize>() * self.dtype.size();
        let buffer = runtime.duplicate(&self.buffer, bytes)?;
        if let Buffer::Host(source) = &self.buffer {
            source.release();
        }
        Ok(Self { buffer, ..self })
    }

    /// Reports a bad index in any run that it depends on, waiting for those that could have one.
    pub fn check(&self) -> Result<(), RunError> {
        self.faults.check()
    }

    /// Its elements in host memory, once it is computed.
    pub fn to_host(&self) -> Result<Tensor, RunError> {
        let tensor = self.download()?;
        self.check().map(|()| tensor)
    }

    /// Its elements, whatever became of the runs that made them.
    pub(crate) fn download(&self) -> Result<Tensor, DeviceError> {
        self.device.reach()?.download(&self.buffer, self.dtype, &self.shape)
    }

    /// It on `device`, by way of host memory if that is another one.
    pub fn to_device(&self, device: &Device) -> Result<Self, RunError> {
        if self.device == *device {
            return Ok(self.clone());
        }
        Ok(Self::upload(device, &self.to_host()?)?)
    }
}

impl fmt::Debug for DeviceData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", Type::new(self.dtype, &self.shape[..]), self.device.name())
    }
}

/// An array on either side.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Data {
    Host(Tensor),
    Device(DeviceData),
}

impl Data {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Host(tensor) => tensor.dtype(),
            Self::Device(data) => data.dtype,
        }
    }

    /// The sizes of its axes.
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Host(tensor) => tensor.shape(),
            Self::Device(data) => &data.shape,
        }
    }

    /// The size of its elements together.
    pub fn bytes(&self) -> usize {
        self.shape().iter().fold(self.dtype().size(), |bytes, &size| bytes.saturating_mul(size))
    }

    /// It, if it is on a device.
    pub fn on_device(&self) -> Option<&DeviceData> {
        if let Self::Device(data) = self { Some(data) } else { None }
    }

    /// The device that it is on.
    pub fn device(&self) -> Option<&Device> {
        self.on_device().map(|data| &data.device)
    }

    /// Reports a bad index in any run that it depends on, waiting for those that could have one.
    pub fn check(&self) -> Result<(), RunError> {
        self.on_device().map_or(Ok(()), DeviceData::check)
    }

    /// Its elements in host memory, once it is computed.
    pub fn to_host(&self) -> Result<Tensor, RunError> {
        match self {
            Self::Host(tensor) => Ok(tensor.clone()),
            Self::Device(data) => data.to_host(),
        }
    }

    /// It on `device`.
    pub fn to_device(&self, device: &Device) -> Result<DeviceData, RunError> {
        match self {
            Self::Host(tensor) => Ok(DeviceData::upload(device, tensor)?),
            Self::Device(data) => data.to_device(device),
        }
    }

    /// Asks for its first word, which on the host must be an `i32`, whatever became of the runs that made it.
    pub fn read_later(&self) -> Result<Reading, RunError> {
        match self {
            Self::Host(tensor) => {
                let number = tensor.as_slice::<i32>()?[0];
                Ok(Box::new(move || Ok(number)))
            }
            Self::Device(data) => Ok(data.device.reach()?.read_later(&data.buffer)?),
        }
    }

    /// Its elements alone, without the flags of the runs that made them.
    pub fn unchecked(&self) -> Self {
        match self {
            Self::Host(_) => self.clone(),
            Self::Device(data) => {
                Self::Device(DeviceData { faults: Faults::default(), ..data.clone() })
            }
        }
    }

    /// Whether a device may write it without anyone else seeing it change.
    pub fn is_exclusive(&self) -> bool {
        self.on_device().is_some_and(|data| data.device.runtime().is_exclusive(&data.buffer))
    }

    /// Whether it is in the buffer of `other`.
    pub fn is_in(&self, other: &DeviceData) -> bool {
        match (self.on_device().map(|data| &data.buffer), &other.buffer) {
            (Some(Buffer::Device(own)), Buffer::Device(other)) => Arc::ptr_eq(own, other),
            _ => false,
        }
    }

    /// The same elements in `shape`, which has as many.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self, RunError> {
        Ok(match self {
            Self::Host(tensor) => Self::Host(tensor.reshape(shape)?),
            Self::Device(data) => Self::Device(DeviceData { shape: shape.into(), ..data.clone() }),
        })
    }
}
