//! What an engine's programs share.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use pleach_dispatch::{Dispatcher, Settings};
use pleach_kernel::MemoryUse;
use pleach_platform::Mutex;
use pleach_telemetry::recording::Recorder;

use crate::job_queue::JobQueue;
use crate::traffic::Traffic;

pub(crate) struct Shared {
    pub(crate) dispatcher: Arc<Dispatcher>,
    pub(crate) settings: Settings,
    pub(crate) recorder: Recorder,
    /// Where submitted runs that have a plan take their turns.
    pub(crate) running: Arc<JobQueue>,
    pub(crate) traffic: Arc<Traffic>,
    /// How many adoptions are trying their kernel in live programs. Runs leave that to them.
    pub(crate) adopting: AtomicUsize,
    pub(crate) memory_records: Mutex<VecDeque<MemoryRecord>>,
}

/// What one device's pool held at a moment that the user labelled.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct MemoryRecord {
    /// The label.
    pub label: String,
    /// The device's name.
    pub device: String,
    /// The bytes in buffers that were alive.
    pub in_use: u64,
    /// The bytes kept for reuse.
    pub pooled: u64,
}

/// Past this many memory records, the oldest are dropped.
const MAX_MEMORY_RECORDS: usize = 1024;

impl Shared {
    /// Records what each open device holds now, and gives that.
    pub(crate) fn record_memory(&self, label: &str) -> Vec<MemoryRecord> {
        let now = self.dispatcher.devices.opened().map(|device| {
            let MemoryUse { in_use, pooled, .. } = device.runtime().memory();
            MemoryRecord { label: label.into(), device: device.name().into(), in_use, pooled }
        });
        let (now, mut records): (Vec<_>, _) = (now.collect(), self.memory_records.lock());
        records.extend(now.iter().cloned());
        let excess = records.len().saturating_sub(MAX_MEMORY_RECORDS);
        records.drain(..excess);
        now
    }
}
