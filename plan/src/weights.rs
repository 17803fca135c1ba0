//! A program's constants on its devices, each layout of each held once however many plans use it.

use std::sync::{Arc, Weak};

use pleach_graph::{DType, Tensor};
use pleach_kernel::{Buffer, Compiled, DeviceError};
use pleach_platform::Mutex;
use rustc_hash::FxHashMap;

use crate::Device;

/// A constant on a device, in the layout that some kernel reads.
pub struct Weight {
    /// What the kernel is given.
    pub buffer: Buffer,
    /// Whether `buffer` is a copy, so that the source is not read when the program runs.
    is_copy: bool,
    /// Kept so that no other tensor can come to have its address.
    source: Tensor,
}

impl Weight {
    /// Lets the pages of a mapped file leave memory, if they are not needed.
    pub(crate) fn release_source(&self) {
        if self.is_copy {
            self.source.release();
        }
    }
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct WeightKey {
    device: usize,
    address: usize,
    dtype: DType,
    elements: usize,
    packing: Option<String>,
}

impl WeightKey {
    pub(crate) fn new(
        device: &Device,
        kernel: &dyn Compiled,
        input: usize,
        tensor: &Tensor,
    ) -> Self {
        Self {
            device: device.position(),
            address: tensor.bytes().as_ptr().addr(),
            dtype: tensor.dtype(),
            elements: tensor.len(),
            packing: kernel.packing(input),
        }
    }
}

/// The weights that are alive.
#[derive(Default)]
pub struct Weights(Mutex<FxHashMap<WeightKey, Weak<Weight>>>);

impl Weights {
    /// `tensor` as `kernel` reads it for its `input`.
    pub fn get(
        &self,
        device: &Device,
        kernel: &dyn Compiled,
        input: usize,
        tensor: &Tensor,
    ) -> Result<Arc<Weight>, DeviceError> {
        let key = WeightKey::new(device, kernel, input, tensor);
        if let Some(alive) = self.0.lock().get(&key).and_then(Weak::upgrade) {
            return Ok(alive);
        }
        let buffer = match key.packing {
            Some(_) => kernel.pack(input, tensor),
            None => device.runtime().upload(tensor),
        }?;
        let is_copy = key.packing.is_some() || !matches!(buffer, Buffer::Host(_));
        let weight = Arc::new(Weight { buffer, is_copy, source: tensor.clone() });
        weight.release_source();
        self.0.lock().insert(key, Arc::downgrade(&weight));
        Ok(weight)
    }

    pub(crate) fn forget_unused(&self) {
        self.0.lock().retain(|_, weight| weight.strong_count() > 0);
    }
}
