//! The CPU's buffers. Tensors may share one, or kernels write it, but never both at once.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};

use pleach_graph::{DType, Storage, Tensor};
use pleach_kernel::{Buffer, DeviceError};

use crate::memory::{Block, Pool};

/// What a [`Buffer::Device`] holds.
pub(crate) struct BlockBuffer {
    /// Its clones are the storage of tensors.
    block: Arc<Block>,
    writers: AtomicUsize,
}

/// A permit to write some buffers, which no tensor shares while this lives.
pub(crate) struct Writing<'a, I: Iterator<Item = &'a BlockBuffer>>(I);

impl From<Block> for Buffer {
    fn from(block: Block) -> Self {
        Self::Device(Arc::new(BlockBuffer { block: block.into(), writers: 0.into() }))
    }
}

impl BlockBuffer {
    #[inline]
    pub(crate) fn of(buffer: &Buffer) -> Option<&Self> {
        if let Buffer::Device(memory) = buffer { memory.downcast_ref() } else { None }
    }

    pub(crate) fn block(&self) -> &Block {
        &self.block
    }

    #[inline]
    fn is_shared(&self) -> bool {
        let is_shared = Arc::strong_count(&self.block) > 1;
        // Reads through the tensors that were dropped come before any write.
        fence(Acquire);
        is_shared
    }

    /// Its memory as a tensor's storage, once those who are writing it are done.
    fn share(&self) -> Arc<Block> {
        let block = self.block.clone();
        fence(SeqCst);
        while self.writers.load(Acquire) > 0 {
            std::thread::yield_now();
        }
        block
    }
}

impl<'a, I: Iterator<Item = &'a BlockBuffer> + Clone> Writing<'a, I> {
    pub(crate) fn new(mut buffers: I) -> Result<Self, DeviceError> {
        // A writer and a sharer each sign in and then look for the other, so one of them sees it.
        buffers.clone().for_each(|buffer| _ = buffer.writers.fetch_add(1, Relaxed));
        let permit = Self(buffers.clone());
        fence(SeqCst);
        let refusal =
            || DeviceError::Validation("a buffer to write is shared with a tensor".into());
        if buffers.any(BlockBuffer::is_shared) { Err(refusal()) } else { Ok(permit) }
    }
}

impl<'a, I: Iterator<Item = &'a BlockBuffer>> Drop for Writing<'a, I> {
    fn drop(&mut self) {
        self.0.by_ref().for_each(|buffer| _ = buffer.writers.fetch_sub(1, Release));
    }
}

/// The elements of a host tensor, for sharing under another type.
struct Retyped(Tensor);

impl Storage for Retyped {
    fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// The error for a buffer that is not the CPU's own.
pub(crate) fn foreign() -> DeviceError {
    DeviceError::Validation("the CPU did not allocate this buffer".into())
}

/// The bytes of `buffer`, which stay as they are for as long as the result lives.
pub(crate) fn share(buffer: &Buffer) -> Result<Arc<dyn Storage>, DeviceError> {
    Ok(match buffer {
        Buffer::Host(tensor) => Arc::new(Retyped(tensor.clone())),
        Buffer::Device(_) => BlockBuffer::of(buffer).ok_or_else(foreign)?.share(),
    })
}

/// See [`Runtime::download`](pleach_kernel::Runtime::download).
pub(crate) fn download(
    buffer: &Buffer,
    dtype: DType,
    shape: &[usize],
) -> Result<Tensor, DeviceError> {
    match buffer {
        Buffer::Host(own) if (own.dtype(), own.shape()) == (dtype, shape) => Ok(own.clone()),
        _ => Tensor::from_storage(dtype, shape, share(buffer)?)
            .map_err(|error| DeviceError::Validation(error.to_string())),
    }
}

/// Whether `buffer` has no clones, and no tensor shares it.
pub(crate) fn is_exclusive(buffer: &Buffer) -> bool {
    buffer.is_sole_handle() && BlockBuffer::of(buffer).is_some_and(|own| !own.is_shared())
}

/// Buffers over memory that is about to be the caller's again.
struct Borrowed(Vec<Buffer>);

impl Drop for Borrowed {
    fn drop(&mut self) {
        if !self.0.iter().all(is_exclusive) {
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
    // SAFETY: the slices outlive this call, and `Borrowed` lets no block do so. Those that are shared
    // become host tensors, which nothing writes.
    let borrowed = Borrowed(slices.map(|bytes| unsafe { pool.block_over(bytes) }.into()).collect());
    let buffers = borrowed.0.iter().enumerate().map(|(position, own)| match read.get(position) {
        Some(bytes) => download(own, DType::U8, &[bytes.len()]).map(Buffer::Host),
        None => Ok(own.clone()),
    });
    work(&buffers.collect::<Result<Vec<_>, _>>()?);
    Ok(())
}
