//! Device buffers, and the bounded pool that they return to.
//!
//! A buffer can be reused as soon as it is dropped, because the queue runs work in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pleach_kernel::{Buffer, DeviceError, MemoryUse};
use pleach_platform::Mutex;
use wgpu::{Backend, BufferUsages, MapMode};

use super::Gpu;
use super::recording::Recording;
use crate::device::drivers::{DeviceOwner, Handle};

/// Bindings cannot be empty, and drivers round up to about this anyway.
const MIN_BYTES: u64 = 256;

/// The usage of a buffer that is copied to and from.
pub(crate) const COPIED: BufferUsages = BufferUsages::COPY_SRC.union(BufferUsages::COPY_DST);

/// Keeps the search for a fitting buffer short.
const MAX_POOLED_BUFFERS: usize = 1024;

pub(crate) struct Pool {
    limit: u64,
    state: Mutex<State>,
    /// Buffers may outlive all else, and each has the pool.
    _device: DeviceOwner,
}

#[derive(Default)]
struct State {
    /// The longest unused first.
    free: VecDeque<Handle<wgpu::Buffer>>,
    pooled: u64,
    in_use: u64,
}

/// What a [`Buffer::Device`] of this runtime holds.
pub(crate) struct GpuBuffer {
    pub raw: Handle<wgpu::Buffer>,
    pub recording: Recording,
    /// That of `raw`, which is slow to ask for.
    size: u64,
    pool: Arc<Pool>,
    /// Whether the application may use it after it is dropped here.
    shared: AtomicBool,
}

impl Pool {
    pub fn new(limit: u64, device: DeviceOwner) -> Arc<Self> {
        Arc::new(Self { limit, state: Mutex::default(), _device: device })
    }

    /// `raw` as one of the runtime's buffers.
    fn adopt(self: &Arc<Self>, raw: Handle<wgpu::Buffer>) -> Arc<GpuBuffer> {
        let size = raw.size();
        self.state.lock().in_use += size;
        let (recording, shared) = Default::default();
        Arc::new(GpuBuffer { raw, recording, size, pool: self.clone(), shared })
    }

    fn take(&self, bytes: u64, usage: BufferUsages) -> Option<Handle<wgpu::Buffer>> {
        let mut state = self.state.lock();
        let position =
            state.free.iter().rposition(|raw| (raw.size(), raw.usage()) == (bytes, usage))?;
        state.pooled -= bytes;
        state.free.remove(position)
    }
}

impl State {
    fn shrink_to(&mut self, limit: u64) {
        while (self.pooled > limit || self.free.len() > MAX_POOLED_BUFFERS)
            && let Some(oldest) = self.free.pop_front()
        {
            self.pooled -= oldest.size();
        }
    }
}

impl GpuBuffer {
    /// Keeps it out of the pool from now on.
    pub fn share(&self) {
        self.shared.store(true, Ordering::Relaxed);
    }

    pub fn is_shared(&self) -> bool {
        self.shared.load(Ordering::Relaxed)
    }
}

impl Drop for GpuBuffer {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        state.in_use -= self.size;
        if !*self.shared.get_mut() {
            state.pooled += self.size;
            state.free.push_back(self.raw.clone());
            state.shrink_to(self.pool.limit);
        }
    }
}

impl Gpu {
    /// A buffer of at least `bytes`, with any contents.
    pub fn allocate(&self, bytes: u64) -> Result<Arc<GpuBuffer>, DeviceError> {
        self.allocate_for(bytes, MapMode::Read)
    }

    /// The same, which the host can map in that `mode` if it shares the device's memory.
    pub(super) fn allocate_for(
        &self,
        bytes: u64,
        mode: MapMode,
    ) -> Result<Arc<GpuBuffer>, DeviceError> {
        self.caps.check_buffer(bytes)?;
        let size = size_class(bytes).min(self.caps.buffer_bytes);
        let usage = BufferUsages::STORAGE
            | COPIED
            | match mode {
                _ if !self.shares_memory => BufferUsages::empty(),
                MapMode::Read => BufferUsages::MAP_READ,
                MapMode::Write => BufferUsages::MAP_WRITE,
            };
        let raw =
            self.pool.take(size, usage).map_or_else(|| self.create_buffer(size, usage), Ok)?;
        Ok(self.pool.adopt(raw))
    }

    /// The application's `buffer` as one of the runtime's, which the pool will not reuse.
    pub fn adopt(&self, buffer: wgpu::Buffer) -> Arc<GpuBuffer> {
        let adopted = self.pool.adopt(Handle::new(buffer, self.backend));
        adopted.share();
        adopted
    }

    pub fn memory(&self) -> MemoryUse {
        let state = self.pool.state.lock();
        MemoryUse::new(state.in_use, state.pooled + self.staging.bytes() + self.host.bytes())
    }

    /// A buffer outside the pool.
    pub fn create_buffer(
        &self,
        size: u64,
        usage: BufferUsages,
    ) -> Result<Handle<wgpu::Buffer>, DeviceError> {
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        // OpenGL does not say when it has no memory. A buffer that is mapped says so itself.
        let needs_proof = self.backend == Backend::Gl && usage.contains(COPIED);
        let create = || match self.create(|device| device.create_buffer(&descriptor)) {
            Ok(buffer) if !needs_proof || self.is_backed(&buffer)? => Ok(buffer),
            Ok(_) | Err(DeviceError::OutOfMemory { .. }) => {
                Err(DeviceError::OutOfMemory { bytes: size })
            }
            Err(error) => Err(error),
        };
        create().or_else(|_| {
            self.trim()?;
            self.wait(None)?;
            create()
        })
    }

    /// Frees the unused buffers, also those in cached bind groups.
    pub fn trim(&self) -> Result<(), DeviceError> {
        self.staging.trim();
        self.host.trim();
        self.after_backlog(|| {
            let mut state = self.pool.state.lock();
            let destroyed = self.checked(|| state.free.iter().for_each(|raw| raw.destroy()));
            state.shrink_to(0);
            destroyed
        })?
    }

    /// `buffer`, if it is this device's and has at least `bytes`.
    pub fn own<'a>(&self, buffer: &'a Buffer, bytes: u64) -> Result<&'a GpuBuffer, DeviceError> {
        let own = match buffer {
            Buffer::Device(memory) => memory.downcast_ref::<GpuBuffer>(),
            Buffer::Host(_) => None,
        };
        match own.filter(|own| Arc::ptr_eq(&own.pool, &self.pool)) {
            None => {
                Err(DeviceError::Validation("a tensor is on another device or engine".to_owned()))
            }
            Some(own) if own.size / 4 * 4 < bytes => Err(DeviceError::Validation(format!(
                "a tensor of {bytes} bytes needs a buffer of {}, but has one of only {}",
                bytes.next_multiple_of(4),
                own.size
            ))),
            Some(own) => Ok(own),
        }
    }
}

/// One of eight sizes between each two powers of two, so that near sizes share buffers.
pub(super) fn size_class(bytes: u64) -> u64 {
    let bytes = bytes.max(MIN_BYTES);
    bytes.next_multiple_of((1 << (bytes.ilog2() - 3)).max(MIN_BYTES))
}
