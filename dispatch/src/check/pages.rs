//! Memory for made-up inputs, which goes back to the system with them.

use std::sync::Arc;

use pleach_graph::{Element, Storage, Tensor, TensorError};
use pleach_kernel::DeviceError;

const CACHE_LINE: usize = 64;

/// Zeros, to be filled in.
pub(super) struct Pages {
    mapping: pleach_platform::Pages,
    start: usize,
}

impl Pages {
    /// Room for `count` elements of the `nth` input.
    pub(super) fn new<T: Element>(count: usize, nth: usize) -> Result<Self, DeviceError> {
        // As in a run, inputs do not start alike within a page, where they would compete for cache sets.
        let (start, bytes) =
            ((nth * 7 % 63 + 1) * CACHE_LINE, count.saturating_mul(size_of::<T>()));
        let mapping = pleach_platform::Pages::zeroed(bytes.saturating_add(start));
        let mapping = mapping.ok_or(DeviceError::OutOfMemory { bytes: bytes as u64 })?;
        Ok(Self { mapping, start })
    }

    pub(super) fn elements<T: Element>(&mut self) -> &mut [T] {
        bytemuck::checked::cast_slice_mut(&mut self.mapping[self.start..])
    }

    pub(super) fn into_tensor<T: Element>(self, shape: &[usize]) -> Result<Tensor, TensorError> {
        Tensor::from_storage(T::DTYPE, shape, Arc::new(self))
    }
}

impl Storage for Pages {
    fn bytes(&self) -> &[u8] {
        &self.mapping[self.start..]
    }
}
