//! Moving bytes between the host and the device.
//!
//! Large transfers go in *pieces* through staging buffers that are kept, because a fresh one costs
//! more than the copy. Two pieces are under way at a time: the host copies one, the device the other.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use pleach_kernel::DeviceError;
use wgpu::{BufferUsages, MapMode, SubmissionIndex};

use super::Gpu;
use super::pool::GpuBuffer;
use super::receipts::RECEIPT_BYTES;
use crate::device::drivers::Handle;

const PIECE_BYTES: usize = 4 << 20;

/// Smaller transfers share staging buffers of this size, and smaller uploads need none of ours.
const SMALL_BYTES: usize = 256 << 10;

/// Enough for a few threads to transfer at once.
const MAX_KEPT: usize = 12;

/// A piece of a download that has been submitted.
pub(crate) struct Piece {
    staging: Handle<wgpu::Buffer>,
    submit: SubmissionIndex,
    /// The [count](super::receipts) that should follow the bytes.
    receipt: Option<u32>,
}

/// Idle staging buffers, all unmapped.
#[derive(Default)]
pub(crate) struct Staging(Mutex<Vec<Handle<wgpu::Buffer>>>);

impl Staging {
    pub fn bytes(&self) -> u64 {
        self.0.lock().iter().map(|buffer| buffer.size()).sum()
    }

    pub fn trim(&self) {
        self.0.lock().clear();
    }

    fn keep(&self, buffer: Handle<wgpu::Buffer>) {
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
        let (words, tail) = bytes.split_at(bytes.len() / 4 * 4);
        if !tail.is_empty() {
            self.write(&buffer.raw, words.len() as u64, &[tail, &[0; 4][tail.len()..]].concat())?;
        }
        match words.len() {
            0 => {}
            1..=SMALL_BYTES => self.write(&buffer.raw, 0, words)?,
            _ => self.upload_in_pieces(words, &buffer.raw)?,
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
            self.mapped(&staging, MapMode::Write, size, submit, || {
                staging.get_mapped_range_mut(..size).map(|mut view| view.copy_from_slice(piece))
            })?;
            let offset = (number * PIECE_BYTES) as u64;
            let submit = self.submit_copies(|encoder, _| {
                encoder.copy_buffer_to_buffer(&staging, 0, buffer, offset, size);
            })?;
            under_way.push_back((staging, submit));
        }
        under_way.into_iter().for_each(|(staging, _)| self.staging.keep(staging));
        Ok(())
    }

    /// Fills `bytes` from `start` in `buffer`, once the work so far is done.
    pub fn download(
        &self,
        buffer: &wgpu::Buffer,
        start: u64,
        bytes: &mut [u8],
    ) -> Result<(), DeviceError> {
        let mut under_way = None;
        for (offset, bytes) in (start..).step_by(PIECE_BYTES).zip(bytes.chunks_mut(PIECE_BYTES)) {
            let earlier = under_way.replace((self.request(buffer, offset, bytes.len())?, bytes));
            earlier.map_or(Ok(()), |(piece, bytes)| self.receive(piece, bytes))?;
        }
        under_way.map_or(Ok(()), |(piece, bytes)| self.receive(piece, bytes))
    }

    /// Submits the download of one piece.
    pub fn request(
        &self,
        buffer: &wgpu::Buffer,
        offset: u64,
        bytes: usize,
    ) -> Result<Piece, DeviceError> {
        let staging = self.staging_buffer(bytes, MapMode::Read)?;
        let (size, mut receipt) = (bytes.next_multiple_of(4) as u64, None);
        let submit = self.submit_copies(|encoder, receipts| {
            encoder.copy_buffer_to_buffer(buffer, offset, &staging, 0, size);
            receipt = receipts.map(|receipts| receipts.copy_count(encoder, &staging, size));
        })?;
        Ok(Piece { staging, submit, receipt })
    }

    /// Waits for `piece`, which is as long as `bytes`.
    pub fn receive(&self, piece: Piece, bytes: &mut [u8]) -> Result<(), DeviceError> {
        let Piece { staging, submit, receipt } = piece;
        let words = bytes.len().next_multiple_of(4);
        let size = words as u64 + receipt.map_or(0, |_| RECEIPT_BYTES);
        self.mapped(&staging, MapMode::Read, size, Some(submit), || {
            let view = staging.get_mapped_range(..size)?;
            bytes.copy_from_slice(&view[..bytes.len()]);
            Ok(receipt.map_or(Ok(()), |expected| self.check_receipt(expected, &view[words..])))
        })??;
        self.staging.keep(staging);
        Ok(())
    }

    /// Sets every byte of `buffer`.
    pub fn fill(&self, buffer: &wgpu::Buffer, byte: u8) -> Result<(), DeviceError> {
        let size = buffer.size() / 4 * 4;
        if byte == 0 {
            let submit =
                self.submit_copies(|encoder, _| encoder.clear_buffer(buffer, 0, Some(size)));
            return submit.map(drop);
        }
        let step = size.min(SMALL_BYTES as u64).max(size / 64 / 4 * 4).max(4);
        let pattern = self.upload(&vec![byte; step as usize])?;
        let submit = self.submit_copies(|encoder, _| {
            for at in (0..size).step_by(step as usize) {
                encoder.copy_buffer_to_buffer(&pattern.raw, 0, buffer, at, step.min(size - at));
            }
        });
        submit.map(drop)
    }

    /// A new buffer with the first `bytes` of `buffer`, once the work so far is done.
    pub fn duplicate(
        &self,
        buffer: &wgpu::Buffer,
        bytes: u64,
    ) -> Result<Arc<GpuBuffer>, DeviceError> {
        let (copy, size) = (self.allocate(bytes)?, bytes.next_multiple_of(4));
        self.submit_copies(|encoder, _| {
            encoder.copy_buffer_to_buffer(buffer, 0, &copy.raw, 0, size)
        })?;
        Ok(copy)
    }

    fn staging_buffer(
        &self,
        bytes: usize,
        mode: MapMode,
    ) -> Result<Handle<wgpu::Buffer>, DeviceError> {
        let size =
            if bytes <= SMALL_BYTES { SMALL_BYTES } else { PIECE_BYTES } as u64 + RECEIPT_BYTES;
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

    /// Calls `visit` while the start of `staging` is mapped. It was last used by `submit`, if that is
    /// known.
    fn mapped<T>(
        &self,
        staging: &wgpu::Buffer,
        mode: MapMode,
        size: u64,
        submit: Option<SubmissionIndex>,
        visit: impl FnOnce() -> Result<T, wgpu::MapRangeError>,
    ) -> Result<T, DeviceError> {
        let (sender, receiver) = mpsc::channel();
        self.checked(|| staging.map_async(mode, ..size, move |result| drop(sender.send(result))))?;
        self.wait(submit)?;
        // Another thread's wait may be about to run the callback.
        receiver.recv().map_err(refused)?.map_err(refused)?;
        let visited = visit().map_err(refused)?;
        self.checked(|| staging.unmap())?;
        Ok(visited)
    }
}

fn refused(error: impl std::fmt::Display) -> DeviceError {
    DeviceError::Validation(format!("a transfer failed: {error}"))
}
