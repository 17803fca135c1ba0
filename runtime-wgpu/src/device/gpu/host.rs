//! Host memory for large downloads, which comes back when its tensor is dropped.
//!
//! The first touch of a fresh page costs several times what copying into it does.

use std::sync::{Arc, Weak};

use pleach_graph::Storage;
use pleach_platform::{Mutex, Pages};

/// The most that is kept, in buffers and in bytes.
const MAX_IDLE: usize = 16;
const MAX_IDLE_BYTES: u64 = 512 << 20;

/// The longest unused first.
#[derive(Default)]
pub(super) struct HostPool(Mutex<Vec<Pages>>);

pub(super) struct HostBuffer {
    memory: Option<Pages>,
    pool: Weak<HostPool>,
}

impl HostPool {
    /// A buffer of `bytes`, with any contents.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Option<HostBuffer> {
        let mut idle = self.0.lock();
        let kept = idle.iter().rposition(|own| own.len() == bytes).map(|at| idle.remove(at));
        drop(idle);
        let memory = kept.or_else(|| Pages::zeroed(bytes))?;
        Some(HostBuffer { memory: Some(memory), pool: Arc::downgrade(self) })
    }

    pub fn bytes(&self) -> u64 {
        total(&self.0.lock())
    }

    pub fn trim(&self) {
        self.0.lock().clear();
    }
}

fn total(buffers: &[Pages]) -> u64 {
    buffers.iter().map(|own| own.len() as u64).sum()
}

impl HostBuffer {
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.memory.as_deref_mut().unwrap_or_default()
    }
}

impl Storage for HostBuffer {
    fn bytes(&self) -> &[u8] {
        self.memory.as_deref().unwrap_or_default()
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else { return };
        let mut idle = pool.0.lock();
        idle.extend(self.memory.take());
        while idle.len() > MAX_IDLE || total(&idle) > MAX_IDLE_BYTES {
            idle.remove(0);
        }
    }
}
