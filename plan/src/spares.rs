//! Spares: the buffers of a session's earlier values, which its next results take over.

use std::collections::VecDeque;
use std::sync::Arc;

use pleach_kernel::{Buffer, DeviceError};

use crate::{Data, Device};

/// Buffers that nothing reads any more, the one that has waited longest first.
#[derive(Default)]
pub struct Spares(VecDeque<(Device, usize, Buffer)>);

impl Spares {
    /// Keeps the buffer of `data`, unless someone else still has it.
    pub fn retire(&mut self, data: Data) {
        let (is_exclusive, bytes) = (data.is_exclusive(), data.bytes());
        if let (true, Data::Device(data)) = (is_exclusive, data) {
            self.0.push_back((data.device, bytes, data.buffer));
        }
    }

    /// A spare of that size, or else a new buffer.
    pub(crate) fn take(&mut self, device: &Device, bytes: usize) -> Result<Buffer, DeviceError> {
        // In a fixed order, each result takes turns among the same few buffers.
        let position = self.0.iter().position(|spare| (&spare.0, spare.1) == (device, bytes));
        match position.and_then(|position| self.0.remove(position)) {
            Some((.., buffer)) => Ok(buffer),
            None => device.runtime().allocate(bytes),
        }
    }

    /// Puts them in an order that does not depend on when each was retired.
    pub fn sort(&mut self) {
        self.0.make_contiguous().sort_unstable_by_key(|(.., buffer)| match buffer {
            Buffer::Device(memory) => Arc::as_ptr(memory).addr(),
            Buffer::Host(_) => 0,
        });
    }

    /// Gives all but the newest `count` back to their pools.
    pub fn keep_at_most(&mut self, count: usize) {
        self.0.drain(..self.0.len().saturating_sub(count));
    }
}
