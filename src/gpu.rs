//! Choosing and opening GPUs, and sharing one with the application.

use std::any::Any;
use std::sync::Arc;

use pleach_plan::DeviceData;
use pleach_runtime_wgpu::WgpuRuntime;
pub use pleach_runtime_wgpu::{
    AdapterInfo, AdapterKind, Api, GpuError, GpuOptions, adapters, wgpu,
};
use wgpu::BufferUsages;

use crate::{
    DType, Device, DeviceError, DeviceKind, DeviceTensor, Engine, Error, Input, Outputs, Program,
    Type,
};

/// One of an engine's GPUs, as wgpu knows it: the way to share buffers and frames with it.
#[derive(Clone)]
pub struct Gpu {
    device: Device,
    runtime: Arc<WgpuRuntime>,
}

impl Engine {
    /// Its first GPU, which is opened if it is not yet. For another, use `Gpu::try_from`.
    pub fn gpu(&self) -> Result<Gpu, Error> {
        self.device(DeviceKind::Wgpu)?.try_into()
    }
}

impl TryFrom<Device> for Gpu {
    type Error = Error;

    fn try_from(device: Device) -> Result<Self, Error> {
        let runtime: Arc<dyn Any + Send + Sync> = device.0.runtime().clone();
        match runtime.downcast() {
            Ok(runtime) => Ok(Self { device, runtime }),
            Err(_) => Err(Error::NoDevice(format!("{} is not a GPU", device.name()))),
        }
    }
}

impl Gpu {
    /// The wgpu device that the engine opened, or was given.
    pub fn device(&self) -> &wgpu::Device {
        self.runtime.device()
    }

    /// The queue that the engine submits to.
    pub fn queue(&self) -> &wgpu::Queue {
        self.runtime.queue()
    }

    /// The start of `buffer` as a tensor in row-major order, with no copy. The buffer must be this
    /// device's and have the usage `STORAGE`, and `COPY_SRC` if it is to be read back.
    pub fn wrap(
        &self,
        buffer: &wgpu::Buffer,
        dtype: DType,
        shape: &[usize],
    ) -> Result<DeviceTensor, Error> {
        if padded_bytes(dtype, shape) > buffer.size() {
            let (ty, size) = (Type::new(dtype, shape), buffer.size());
            return Err(invalid(format!("{ty} does not fit a buffer of {size} bytes")));
        }
        let wrapped = self.runtime.wrap(buffer.clone())?;
        Ok(DeviceTensor::new(DeviceData::new(self.device.0.clone(), wrapped, dtype, shape)))
    }

    /// The buffer that `tensor` is at the start of, with no copy and no wait. The engine never
    /// reuses it.
    pub fn buffer(&self, tensor: &DeviceTensor) -> Result<wgpu::Buffer, Error> {
        Ok(self.runtime.raw_buffer(&tensor.data.buffer)?)
    }

    /// Records a run of `program` in `encoder`, and neither submits nor waits. The program must run
    /// on this GPU alone; [prepare](Program::prepare) it first, or this call compiles and tunes.
    ///
    /// The outputs named in `destinations` go to those tensors, and the others to new buffers. The
    /// name of a state stands for its next value. To read one of them before `encoder` is submitted
    /// is an error.
    pub fn record<'a>(
        &self,
        program: &Program,
        encoder: &mut wgpu::CommandEncoder,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
        destinations: &[(&str, &DeviceTensor)],
    ) -> Result<Outputs<DeviceTensor>, Error> {
        let inputs: Vec<(_, Input)> =
            inputs.into_iter().map(|(name, input)| (name, input.into())).collect();
        let read = inputs.iter().filter_map(|(_, input)| input.on_device());
        let read = read.filter(|data| data.device == self.device.0);
        let read = read.map(|data| self.runtime.raw_buffer(&data.buffer));
        let mut taken: Vec<_> = read.collect::<Result<_, _>>()?;
        let first = taken.len();
        for (name, tensor) in destinations {
            let buffer = self.buffer(tensor)?;
            if taken.contains(&buffer) {
                return Err(invalid(format!("the buffer for {name:?} is also another operand's")));
            }
            taken.push(buffer);
        }
        let outputs = program.record(&self.device.0, encoder, inputs, destinations)?;
        for ((name, tensor), to) in destinations.iter().zip(&taken[first..]) {
            let mut results = outputs.iter().chain(outputs.next_state());
            let (_, result) = results.find(|(own, _)| own == name).expect("the run knew the name");
            // No kernel writes a result that is an input, a constant or another result too.
            let from = self.buffer(result)?;
            if from == *to {
                continue;
            }
            if !from.usage().contains(BufferUsages::COPY_SRC)
                || !to.usage().contains(BufferUsages::COPY_DST)
            {
                return Err(invalid(format!(
                    "{name:?} is a copy, which needs COPY_SRC and COPY_DST"
                )));
            }
            let bytes = padded_bytes(tensor.dtype(), tensor.shape());
            encoder.copy_buffer_to_buffer(&from, 0, to, 0, bytes);
            self.runtime.await_submit(encoder, &tensor.data.buffer)?;
        }
        Ok(outputs)
    }
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Gpu").field(&self.device.name()).finish()
    }
}

/// Shaders and copies work in whole words.
fn padded_bytes(dtype: DType, shape: &[usize]) -> u64 {
    let bytes = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
    (bytes as u64).div_ceil(4).saturating_mul(4)
}

fn invalid(problem: String) -> Error {
    DeviceError::Validation(problem).into()
}
