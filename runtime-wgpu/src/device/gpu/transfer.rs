//! Moving bytes between the host and the device.
//!
//! Large transfers go in *pieces*, which several threads share out, since one cannot copy as fast as
//! the link does. They pass through staging buffers that are kept, because a fresh one costs more than
//! the copy. Where the device shares the host's memory, its own buffers are mapped instead.

use std::sync::Arc;

use pleach_graph::Storage;
use pleach_kernel::DeviceError;
use pleach_platform::{IS_BROWSER, Mutex, cores, in_parallel, mpsc};
use wgpu::{BufferUsages, MapMode, PollType};

use super::pool::{GpuBuffer, size_class};
use super::receipts::RECEIPT_BYTES;
use super::{Gpu, Submit};
use crate::device::drivers::Handle;

const PIECE_BYTES: usize = 4 << 20;

/// Smaller transfers share staging buffers of this size, and smaller uploads need none of ours.
const SMALL_BYTES: usize = 256 << 10;

/// So many pieces of an upload have staging buffers of their own. The host can therefore copy them
/// while the device is still busy with earlier work.
const PIECES_AHEAD: usize = 16;

/// The threads of one transfer. While one waits for the device, another copies.
const THREADS: [usize; 2] = [2, 8];

const MAX_KEPT: usize = PIECES_AHEAD + 2 * THREADS[1];

/// A piece of a download that has been submitted.
pub(crate) struct Piece {
    staging: Handle<wgpu::Buffer>,
    submit: Submit,
    /// The [count](super::receipts) that should follow the bytes.
    receipt: Option<u32>,
}

/// An unmapped staging buffer, and the last submit that used it.
type Kept = (Handle<wgpu::Buffer>, Submit);

/// Idle staging buffers, the longest unused first.
#[derive(Default)]
pub(crate) struct Staging(Mutex<Vec<Kept>>);

impl Staging {
    pub fn bytes(&self) -> u64 {
        self.0.lock().iter().map(|(buffer, _)| buffer.size()).sum()
    }

    pub fn trim(&self) {
        self.0.lock().clear();
    }

    fn take(&self, bytes: usize, mode: MapMode) -> Option<Kept> {
        let mut idle = self.0.lock();
        let suits = |(kept, _): &Kept| (kept.size(), kept.usage()) == staging_for(bytes, mode);
        idle.iter().position(suits).map(|position| idle.remove(position))
    }

    fn keep(&self, buffer: Handle<wgpu::Buffer>, submit: Submit) {
        let mut idle = self.0.lock();
        if idle.len() == MAX_KEPT {
            idle.remove(0);
        }
        idle.push((buffer, submit));
    }
}

/// The size and usage of the staging buffer for a piece of `bytes`.
fn staging_for(bytes: usize, mode: MapMode) -> (u64, BufferUsages) {
    let size = if bytes <= SMALL_BYTES { SMALL_BYTES } else { PIECE_BYTES } as u64 + RECEIPT_BYTES;
    match mode {
        MapMode::Read => (size, BufferUsages::MAP_READ | BufferUsages::COPY_DST),
        MapMode::Write => (size, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC),
    }
}

/// Calls `work` for each of `pieces` with its offset, on this thread and a few more.
fn share_out<T>(
    pieces: impl ExactSizeIterator<Item = T> + Send,
    work: impl Fn(u64, T) -> Result<(), DeviceError> + Sync,
) -> Result<(), DeviceError> {
    let threads = match pieces.len() {
        count @ ..=2 => count,
        _ => cores().clamp(THREADS[0], THREADS[1]),
    };
    let work = |(number, piece): (usize, T)| work((number * PIECE_BYTES) as u64, piece);
    in_parallel(threads, pieces.enumerate(), work).into_iter().collect()
}

impl Gpu {
    /// A buffer that holds `bytes`.
    pub fn upload(&self, bytes: &[u8]) -> Result<Arc<GpuBuffer>, DeviceError> {
        let (words, tail) = bytes.split_at(bytes.len() / 4 * 4);
        // Mapping a buffer would wait for a busy device, and staging need not.
        let is_direct = words.len() > SMALL_BYTES && self.shares_memory && self.is_idle()?;
        let mode = if is_direct { MapMode::Write } else { MapMode::Read };
        let buffer = self.allocate_for(bytes.len() as u64, mode)?;
        match words.len() {
            0 => {}
            1..=SMALL_BYTES => self.write(&buffer.raw, 0, words)?,
            // A browser has staging of its own, and mapping ours would copy each byte twice more.
            _ if IS_BROWSER => share_out(words.chunks(PIECE_BYTES), |offset, piece| {
                self.write(&buffer.raw, offset, piece)
            })?,
            _ if is_direct => self.upload_directly(words, &buffer.raw)?,
            _ => self.upload_in_pieces(words, &buffer.raw)?,
        }
        if !tail.is_empty() {
            self.write(&buffer.raw, words.len() as u64, &[tail, &[0; 4][tail.len()..]].concat())?;
        }
        Ok(buffer)
    }

    fn is_idle(&self) -> Result<bool, DeviceError> {
        self.after_backlog(|| ())?;
        Ok(self.poll(PollType::Poll)?.is_ok_and(|status| status.is_queue_empty()))
    }

    fn upload_directly(&self, words: &[u8], buffer: &wgpu::Buffer) -> Result<(), DeviceError> {
        // Another thread may have given the buffer back since, with work on it still to be submitted.
        self.submit_copies(|_, _| ())?;
        self.mapped(buffer, MapMode::Write, words.len() as u64, None, || {
            share_out(words.chunks(PIECE_BYTES), |offset, piece| put(buffer, offset, piece))
        })
    }

    fn upload_in_pieces(&self, words: &[u8], buffer: &wgpu::Buffer) -> Result<(), DeviceError> {
        let take = || self.staging.take(PIECE_BYTES, MapMode::Write);
        let pieces = words.chunks(PIECE_BYTES).enumerate();
        let pieces = pieces.map(|(number, piece)| (piece, (number < PIECES_AHEAD).then(take)));
        share_out(Vec::from_iter(pieces).into_iter(), |offset, (piece, ahead)| {
            let (staging, submit) =
                self.or_fresh(ahead.unwrap_or_else(take), PIECE_BYTES, MapMode::Write)?;
            let size = piece.len() as u64;
            self.mapped(&staging, MapMode::Write, size, submit, || put(&staging, 0, piece))?;
            let submit = self.submit_copies(|encoder, _| {
                encoder.copy_buffer_to_buffer(&staging, 0, buffer, offset, size);
            })?;
            self.staging.keep(staging, submit);
            Ok(())
        })
    }

    /// Host memory that starts with the first `bytes` of `buffer`, once the work so far is done.
    pub fn fetch(&self, buffer: &GpuBuffer, bytes: usize) -> Result<Arc<dyn Storage>, DeviceError> {
        let no_memory = || DeviceError::OutOfMemory { bytes: bytes as u64 };
        if bytes <= SMALL_BYTES {
            let mut aligned = vec![0_i64; bytes.div_ceil(8)];
            self.download(&buffer.raw, 0, &mut bytemuck::cast_slice_mut(&mut aligned)[..bytes])?;
            return Ok(Arc::new(aligned));
        }
        let mut host = self.host.take(size_class(bytes as u64) as usize).ok_or_else(no_memory)?;
        match buffer.raw.usage().contains(BufferUsages::MAP_READ) && !buffer.is_shared() {
            true => self.download_directly(&buffer.raw, &mut host.bytes_mut()[..bytes])?,
            false => self.download(&buffer.raw, 0, &mut host.bytes_mut()[..bytes])?,
        }
        Ok(Arc::new(host))
    }

    fn download_directly(
        &self,
        buffer: &wgpu::Buffer,
        bytes: &mut [u8],
    ) -> Result<(), DeviceError> {
        self.submit_copies(|_, _| ())?;
        self.finish()?;
        let _no_submits = self.submitting.write();
        self.mapped(buffer, MapMode::Read, bytes.len().next_multiple_of(4) as u64, None, || {
            share_out(bytes.chunks_mut(PIECE_BYTES), |offset, bytes| {
                let end = offset + bytes.len().next_multiple_of(4) as u64;
                let view = buffer.get_mapped_range(offset..end).map_err(refused)?;
                bytes.copy_from_slice(&view[..bytes.len()]);
                Ok(())
            })
        })
    }

    /// Fills `bytes` from `start` in `buffer`, once the work so far is done.
    pub fn download(
        &self,
        buffer: &wgpu::Buffer,
        start: u64,
        bytes: &mut [u8],
    ) -> Result<(), DeviceError> {
        share_out(bytes.chunks_mut(PIECE_BYTES), |offset, bytes| {
            self.receive(self.request(buffer, start + offset, bytes.len())?, bytes)
        })
    }

    /// Submits the download of one piece.
    pub fn request(
        &self,
        buffer: &wgpu::Buffer,
        offset: u64,
        bytes: usize,
    ) -> Result<Piece, DeviceError> {
        let (staging, _) =
            self.or_fresh(self.staging.take(bytes, MapMode::Read), bytes, MapMode::Read)?;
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
        self.mapped(&staging, MapMode::Read, size, submit.clone(), || {
            let view = staging.get_mapped_range(..size).map_err(refused)?;
            bytes.copy_from_slice(&view[..bytes.len()]);
            receipt.map_or(Ok(()), |expected| self.check_receipt(expected, &view[words..]))
        })?;
        self.staging.keep(staging, submit);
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

    /// `kept`, or else a new staging buffer, which needs to wait for no later submit than the oldest.
    fn or_fresh(
        &self,
        kept: Option<Kept>,
        bytes: usize,
        mode: MapMode,
    ) -> Result<Kept, DeviceError> {
        let (size, usage) = staging_for(bytes, mode);
        let fresh = || {
            Ok((
                self.create_buffer(size, usage)?,
                self.recent_submits.lock().front().cloned().flatten(),
            ))
        };
        kept.map_or_else(fresh, Ok)
    }

    /// Calls `visit` while the start of `buffer` is mapped. It was last used by `submit`, if that is
    /// known.
    fn mapped(
        &self,
        buffer: &wgpu::Buffer,
        mode: MapMode,
        size: u64,
        submit: Submit,
        visit: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let (sender, receiver) = mpsc::channel();
        self.checked(|| buffer.map_async(mode, ..size, move |result| _ = sender.send(result)))?;
        // Only a native device must be polled. Another thread's poll may be about to run the callback.
        if !IS_BROWSER {
            self.wait(submit)?;
        }
        self.called_back(&receiver)?.map_err(refused)?;
        let visited = visit();
        self.checked(|| buffer.unmap()).and(visited)
    }
}

/// Copies `piece` to `offset` in a buffer that is mapped.
fn put(buffer: &wgpu::Buffer, offset: u64, piece: &[u8]) -> Result<(), DeviceError> {
    let view = buffer.get_mapped_range_mut(offset..offset + piece.len() as u64);
    view.map(|mut view| view.copy_from_slice(piece)).map_err(refused)
}

fn refused(error: impl std::fmt::Display) -> DeviceError {
    DeviceError::Validation(format!("a transfer failed: {error}"))
}
