//! Buffers over the caller's memory, for the length of one call.

use std::ptr::NonNull;
use std::sync::Arc;

use pleach_graph::{DType, Tensor};
use pleach_kernel::{Buffer, DeviceError};

use crate::memory::{Block, Pool};

/// Blocks over memory that is about to be the caller's again.
struct Loans(Vec<Arc<Block>>);

impl Drop for Loans {
    fn drop(&mut self) {
        if !self.0.iter_mut().all(|block| Arc::get_mut(block).is_some()) {
            eprintln!("pleach: a buffer outlived the slice that it borrows");
            std::process::abort();
        }
    }
}

/// See [`Runtime::borrow`](pleach_kernel::Runtime::borrow).
pub(crate) fn borrow(
    pool: &Arc<Pool>,
    read: &[&[u8]],
    written: &mut [&mut [u8]],
    work: &mut dyn FnMut(&[Buffer]),
) -> Result<(), DeviceError> {
    let slices = read.iter().map(|&bytes| NonNull::from(bytes));
    let slices = slices.chain(written.iter_mut().map(|bytes| NonNull::from(&mut **bytes)));
    // SAFETY: the slices outlive this call, and `Loans` lets no block do so. Those that are shared
    // become host tensors, which nothing writes.
    let loans = Loans(slices.map(|bytes| Arc::new(unsafe { pool.block_over(bytes) })).collect());
    let buffers = loans.0.iter().enumerate().map(|(position, block)| match read.get(position) {
        Some(bytes) => {
            Tensor::from_storage(DType::U8, &[bytes.len()], block.clone()).map(Buffer::Host)
        }
        None => Ok(Buffer::Device(block.clone())),
    });
    let buffers: Result<Vec<_>, _> = buffers.collect();
    work(&buffers.map_err(|error| DeviceError::Validation(error.to_string()))?);
    Ok(())
}
