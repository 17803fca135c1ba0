//! Moving bytes between the host and the device.
//!
//! Large transfers go in *pieces* through staging buffers that are kept, because a fresh one costs
//! more than the copy. Two pieces are under way at a time: the host copies one, the device the other.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use pleach_kernel::DeviceError;
use wgpu::{BufferUsages, MapMode, SubmissionIndex};

use crate::gpu::Gpu;
use crate::pool::GpuBuffer;

const PIECE_BYTES: usize = 4 << 20;

/// Smaller transfers share staging buffers of this size, and smaller uploads need none of ours.
const SMALL_BYTES: usize = 256 << 10;

/// Enough for a few threads to transfer at once.
const MAX_KEPT: usize = 12;

/// Idle staging buffers, all unmapped.
#[derive(Default)]
pub(crate) struct Staging(Mutex<Vec<wgpu::Buffer>>);

impl Staging {
    pub fn bytes(&self) -> u64 {
        self.0.lock().iter().map(wgpu::Buffer::size).sum()
    }

    pub fn trim(&self) {
        self.0.lock().clear();
    }

    fn keep(&self, buffer: wgpu::Buffer) {
        let mut idle = self.0.lock();
        if idle.len() == MAX_KEPT {
            idle.remove(0);
        }
        idle.push(buffer);
    }
}

impl Gpu {
    /// A buffer that holds `bytes`.
    pub fn upload(&self, bytes: &[u8]) -> Result<Arc<GpuBuffer>, DeviceError> {
        let buffer = self.allocate(bytes.len() as u64)?;
        // A write goes ahead of the next submit, and a run in the backlog may use the same memory.
        self.after_backlog(|| ())?;
        let (words, tail) = bytes.split_at(bytes.len() / 4 * 4);
        let is_small = bytes.len() <= SMALL_BYTES;
        let mut last = [0; 4];
        last[..tail.len()].copy_from_slice(tail);
        self.checked(|| {
            if is_small && !words.is_empty() {
                self.queue.write_buffer(&buffer.raw, 0, words);
            }
            if !tail.is_empty() {
                self.queue.write_buffer(&buffer.raw, words.len() as u64, &last);
            }
        })?;
        if !is_small {
            self.upload_in_pieces(words, &buffer.raw)?;
        }
        Ok(buffer)
    }

    fn upload_in_pieces(&self, words: &[u8], buffer: &wgpu::Buffer) -> Result<(), DeviceError> {
        let mut under_way = VecDeque::new();
        for (number, piece) in words.chunks(PIECE_BYTES).enumerate() {
            let (staging, submit) = match under_way.pop_front_if(|_| number >= 2) {
                Some((staging, submit)) => (staging, Some(submit)),
                None => (self.staging_buffer(PIECE_BYTES, MapMode::Write)?, None),
            };
            let size = piece.len() as u64;
            self.map(&staging, MapMode::Write, size, submit)?;
            staging.get_mapped_range_mut(..size).map_err(refused)?.copy_from_slice(piece);
            staging.unmap();
            let offset = (number * PIECE_BYTES) as u64;
            let submit = self.submit(|encoder| {
                encoder.copy_buffer_to_buffer(&staging, 0, buffer, offset, size);
            })?;
            under_way.push_back((staging, submit));
        }
        under_way.into_iter().for_each(|(staging, _)| self.staging.keep(staging));
        Ok(())
    }

    /// Fills `bytes` from the start of `buffer`, once the work so far is done.
    pub fn download(&self, buffer: &wgpu::Buffer, bytes: &mut [u8]) -> Result<(), DeviceError> {
        let finish = |(staging, submit, piece): (wgpu::Buffer, SubmissionIndex, &mut [u8])| {
            let size = piece.len().next_multiple_of(4) as u64;
            self.map(&staging, MapMode::Read, size, Some(submit))?;
            piece.copy_from_slice(
                &staging.get_mapped_range(..size).map_err(refused)?[..piece.len()],
            );
            staging.unmap();
            self.staging.keep(staging);
            Ok(())
        };
        let mut under_way = None;
        for (number, piece) in bytes.chunks_mut(PIECE_BYTES).enumerate() {
            let staging = self.staging_buffer(piece.len(), MapMode::Read)?;
            let (offset, size) =
                ((number * PIECE_BYTES) as u64, piece.len().next_multiple_of(4) as u64);
            let submit = self.submit(|encoder| {
                encoder.copy_buffer_to_buffer(buffer, offset, &staging, 0, size)
            })?;
            under_way.replace((staging, submit, piece)).map_or(Ok(()), finish)?;
        }
        under_way.map_or(Ok(()), finish)
    }

    /// Sets every byte of `buffer`.
    pub fn fill(&self, buffer: &wgpu::Buffer, byte: u8) -> Result<(), DeviceError> {
        let size = buffer.size() / 4 * 4;
        if byte == 0 {
            return self.submit(|encoder| encoder.clear_buffer(buffer, 0, Some(size))).map(drop);
        }
        let step = size.min(SMALL_BYTES as u64).max(size / 64 / 4 * 4).max(4);
        let pattern = self.upload(&vec![byte; step as usize])?;
        let copies = |encoder: &mut wgpu::CommandEncoder| {
            for offset in (0..size).step_by(step as usize) {
                encoder.copy_buffer_to_buffer(
                    &pattern.raw,
                    0,
                    buffer,
                    offset,
                    step.min(size - offset),
                );
            }
        };
        self.submit(copies).map(drop)
    }

    fn staging_buffer(&self, bytes: usize, mode: MapMode) -> Result<wgpu::Buffer, DeviceError> {
        let size = if bytes <= SMALL_BYTES { SMALL_BYTES } else { PIECE_BYTES } as u64;
        let usage = match mode {
            MapMode::Read => BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            MapMode::Write => BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
        };
        let mut idle = self.staging.0.lock();
        match idle.iter().position(|kept| kept.size() == size && kept.usage() == usage) {
            Some(position) => Ok(idle.remove(position)),
            None => {
                drop(idle);
                self.create_buffer(size, usage)
            }
        }
    }

    /// Maps the start of `staging`, which was last used by `submit` if that is known.
    fn map(
        &self,
        staging: &wgpu::Buffer,
        mode: MapMode,
        size: u64,
        submit: Option<SubmissionIndex>,
    ) -> Result<(), DeviceError> {
        let (sender, receiver) = mpsc::channel();
        self.checked(|| staging.map_async(mode, ..size, move |result| drop(sender.send(result))))?;
        self.wait(submit)?;
        // Another thread's wait may be about to run the callback.
        receiver.recv().map_err(refused)?.map_err(refused)
    }
}

fn refused(error: impl std::fmt::Display) -> DeviceError {
    DeviceError::Validation(format!("a transfer failed: {error}"))
}
