//! Devices, and tensors on them.

use std::fmt;

use pleach_kernel::{DeviceInfo, MemoryUse};
use pleach_plan::DeviceData;

use crate::{DType, DeviceKind, Error, Tensor};

/// The CPU or a GPU, as one engine has opened it. Clones are the same device.
#[derive(Clone, PartialEq, Eq)]
pub struct Device(pub(crate) pleach_plan::Device);

impl Device {
    /// Which runtime drives it.
    pub fn kind(&self) -> DeviceKind {
        self.0.kind()
    }

    /// The processor's or adapter's name.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// A copy of `tensor` on this device. The CPU shares the elements instead.
    pub fn upload(&self, tensor: &Tensor) -> Result<DeviceTensor, Error> {
        Ok(DeviceTensor::new(DeviceData::upload(&self.0, tensor)?))
    }

    /// Waits for all the work issued so far.
    pub fn wait(&self) -> Result<(), Error> {
        Ok(self.0.reach()?.wait()?)
    }

    /// What its pool holds.
    pub fn memory(&self) -> MemoryUse {
        self.0.runtime().memory()
    }

    /// Gives back the pooled memory that is not in use.
    pub fn trim(&self) {
        self.0.reach().into_iter().for_each(|runtime| runtime.trim());
    }

    #[doc(hidden)]
    pub fn info(&self) -> &DeviceInfo {
        self.0.info()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An array in a device's memory, which may still be being computed. Clones share the elements.
#[derive(Clone)]
pub struct DeviceTensor {
    device: Device,
    pub(crate) data: DeviceData,
}

impl DeviceTensor {
    pub(crate) fn new(data: DeviceData) -> Self {
        Self { device: Device(data.device.clone()), data }
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.data.dtype
    }

    /// The sizes of its axes.
    pub fn shape(&self) -> &[usize] {
        &self.data.shape
    }

    /// Waits until it is computed, and reports a bad index in any run that it depends on.
    pub fn wait(&self) -> Result<(), Error> {
        self.device.wait()?;
        Ok(self.data.check()?)
    }

    /// Its elements in host memory, once it is computed.
    pub fn to_host(&self) -> Result<Tensor, Error> {
        Ok(self.data.to_host()?)
    }

    /// The tensor on `device`, by way of host memory if that is another one.
    pub fn to_device(&self, device: &Device) -> Result<Self, Error> {
        Ok(Self::new(self.data.to_device(&device.0)?))
    }
}

impl fmt::Debug for DeviceTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.data.fmt(f)
    }
}
