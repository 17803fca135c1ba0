//! Spares: the buffers of a session's earlier values, which its next results take over.

use pleach_kernel::Buffer;

use crate::tensor::Data;
use crate::{Device, DeviceTensor};

/// The one that has waited longest is first.
#[derive(Default)]
pub(crate) struct Spares(Vec<DeviceTensor>);

impl Spares {
    /// Keeps the buffer of `data`, unless someone else still has it.
    pub(crate) fn retire(&mut self, data: Data) {
        if let Data::Device(tensor) = data
            && tensor.is_exclusive()
        {
            self.0.push(tensor);
        }
    }

    pub(super) fn take(&mut self, device: &Device, bytes: usize) -> Option<Buffer> {
        // In a fixed order, each result takes turns among the same few buffers.
        let fits = |spare: &DeviceTensor| spare.device() == device && spare.bytes() == bytes;
        Some(self.0.remove(self.0.iter().position(fits)?).buffer)
    }

    /// Gives all but the newest `count` back to their pools.
    pub(crate) fn keep_at_most(&mut self, count: usize) {
        self.0.drain(..self.0.len().saturating_sub(count));
    }
}
