//! What an engine's programs share: devices, the binding table and the tuning cache.

use std::num::NonZero;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use pleach_plan::Device;
use pleach_platform::{Instant, Mutex, cores};

use crate::devices::Devices;
use crate::{Cache, DeviceSource, Entry, ForkSafeLock, Table};

/// For how long a GPU is taken to keep its clock up while it is being tuned for.
const STAYS_SPUN_UP: Duration = Duration::from_secs(3);

/// What an engine decides with.
pub struct Dispatcher {
    /// Its devices.
    pub devices: Devices,
    /// The binding table as it is now.
    pub table: ArcSwap<Table>,
    /// How many threads compile.
    pub threads: usize,
    pub(crate) cache: Cache,
    pub(crate) counters: Counters,
    pub(crate) next_kernel_id: AtomicU64,
    /// Held while a kernel is measured, so that measurements do not disturb one another.
    pub(crate) measuring: ForkSafeLock,
    /// By device.
    spun_up: Mutex<Vec<Option<Instant>>>,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) measured: AtomicU64,
    pub(crate) compiled: AtomicU64,
    pub(crate) planned: AtomicU64,
}

/// What an engine has done since it was built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Candidates that were measured.
    pub measured: u64,
    /// Kernels that were compiled.
    pub compiled: u64,
    /// Plans that were made.
    pub planned: u64,
}

impl Dispatcher {
    /// A dispatcher over `sources`, which compiles on at most `threads` threads.
    pub fn new(sources: Vec<DeviceSource>, cache: Cache, threads: Option<NonZero<usize>>) -> Self {
        Self {
            spun_up: Mutex::new(vec![None; sources.len()]),
            devices: Devices(sources),
            table: ArcSwap::default(),
            threads: threads.map_or_else(cores, NonZero::get),
            cache,
            counters: Counters::default(),
            next_kernel_id: AtomicU64::new(0),
            measuring: ForkSafeLock::default(),
        }
    }

    /// What it has done so far.
    pub fn statistics(&self) -> Statistics {
        let Counters { measured, compiled, planned } = &self.counters;
        Statistics {
            measured: measured.load(Relaxed),
            compiled: compiled.load(Relaxed),
            planned: planned.load(Relaxed),
        }
    }

    /// Swaps in the table as `edit` leaves it. `edit` may be called more than once.
    pub(crate) fn edit_table(&self, mut edit: impl FnMut(&mut Table)) {
        self.table.rcu(|table| {
            let mut table = Table::new(table.generation + 1, table.entries.clone());
            edit(&mut table);
            table
        });
    }

    /// Keeps `entry` from running again.
    pub fn quarantine(&self, entry: &Entry, cause: &str) {
        if entry.quarantine.set(cause.to_owned()).is_ok() {
            tracing::warn!("the kernel {:?} is quarantined: {cause}", entry.kernel.name());
            self.edit_table(|_| {});
        }
    }

    /// Notes that `device` has been idle, so that a GPU will have lowered its clock.
    pub(crate) fn note_idle(&self, device: &Device) {
        self.spun_up.lock()[device.position()] = None;
    }

    /// Whether `device` is a GPU that the caller should now keep busy, to raise its clock.
    pub(crate) fn claim_spin_up(&self, device: &Device) -> bool {
        let last = &mut self.spun_up.lock()[device.position()];
        let is_due = !device.is_cpu()
            && !device.info().software
            && last.is_none_or(|last| last.elapsed() > STAYS_SPUN_UP);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }
}
