//! What an engine's programs share: devices, the binding table, the cache and the feed.

use std::collections::VecDeque;
use std::num::NonZero;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use arc_swap::ArcSwap;
use parking_lot::{Mutex, MutexGuard};
use pleach_graph::{DeviceKind, Graph};
use pleach_kernel::DeviceError;
use pleach_telemetry::recording::Recorder;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::lane::Lane;
use crate::program::Planner;
use crate::table::{Entry, Table};
use crate::{Cache, Device, DeviceSource, Error, Placement, Program, ProgramOptions, Settings};

/// The inside of an engine.
pub struct Dispatcher {
    pub(crate) settings: Settings,
    pub(crate) table: ArcSwap<Table>,
    pub(crate) cache: Cache,
    pub(crate) recorder: Recorder,
    pub(crate) counters: Counters,
    /// Held while a kernel is measured, so that measurements do not disturb one another.
    pub(crate) measuring: Mutex<()>,
    pub(crate) memory_records: Mutex<VecDeque<MemoryRecord>>,
    /// Where submitted runs that have a plan take their turns.
    pub(crate) running: Arc<Lane>,
    sources: Vec<DeviceSource>,
    programs: Mutex<Vec<Weak<Planner>>>,
    threads: Option<NonZero<usize>>,
    workers: OnceLock<ThreadPool>,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) measured: AtomicU64,
    pub(crate) compiled: AtomicU64,
    pub(crate) planned: AtomicU64,
    /// The next kernel id.
    pub(crate) adopted: AtomicU64,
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

impl Dispatcher {
    /// A dispatcher over `sources`, which compiles on at most `threads` threads.
    pub fn new(
        sources: Vec<DeviceSource>,
        settings: Settings,
        cache: Cache,
        recorder: Recorder,
        threads: Option<NonZero<usize>>,
    ) -> Arc<Self> {
        let cores = threads.or_else(|| std::thread::available_parallelism().ok());
        Arc::new(Self {
            settings,
            table: ArcSwap::default(),
            cache,
            recorder,
            counters: Counters::default(),
            measuring: Mutex::default(),
            memory_records: Mutex::default(),
            running: Lane::new("pleach-run", cores.map_or(1, NonZero::get)),
            sources,
            programs: Mutex::default(),
            threads,
            workers: OnceLock::new(),
        })
    }

    /// Verifies and rewrites `graph`. Kernels are made and measured when sizes are known.
    pub fn compile(
        self: &Arc<Self>,
        graph: &Graph,
        options: ProgramOptions,
    ) -> Result<Program, Error> {
        let planner = Arc::new(Planner::new(Arc::clone(self), graph.finish()?, options)?);
        let mut programs = self.programs.lock();
        programs.retain(|program| program.strong_count() > 0);
        programs.push(Arc::downgrade(&planner));
        Ok(Program::new(planner))
    }

    /// The first device of this kind.
    pub fn device(&self, kind: DeviceKind) -> Result<Device, Error> {
        let position = self.sources.iter().position(|source| source.kind == kind);
        let position =
            position.ok_or_else(|| Error::NoDevice(format!("the engine has no {kind} device")))?;
        self.sources[position].open(position).cloned()
    }

    /// Every device that can be opened.
    pub fn devices(&self) -> Vec<Device> {
        let sources = self.sources.iter().enumerate();
        sources.filter_map(|(position, source)| source.open(position).ok().cloned()).collect()
    }

    /// What it has done so far.
    pub fn statistics(&self) -> Statistics {
        let Counters { measured, compiled, planned, .. } = &self.counters;
        Statistics {
            measured: measured.load(Relaxed),
            compiled: compiled.load(Relaxed),
            planned: planned.load(Relaxed),
        }
    }

    /// Records what each open device holds now, and gives that.
    pub fn record_memory(&self, label: &str) -> Vec<MemoryRecord> {
        let now = self.sources.iter().filter_map(DeviceSource::if_open).map(|device| {
            let pleach_kernel::MemoryUse { in_use, pooled, .. } = device.memory();
            MemoryRecord { label: label.into(), device: device.name().into(), in_use, pooled }
        });
        let (now, mut records): (Vec<_>, _) = (now.collect(), self.memory_records.lock());
        records.extend(now.iter().cloned());
        let excess = records.len().saturating_sub(MAX_MEMORY_RECORDS);
        records.drain(..excess);
        now
    }

    /// Hands the feed everything counted so far.
    pub fn flush_telemetry(&self) -> Result<(), pleach_telemetry::Error> {
        self.recorder.flush()
    }

    /// The devices that `placement` allows and that are not lost; never none.
    pub(crate) fn usable_devices(&self, placement: Placement) -> Result<Vec<Device>, Error> {
        let (mut devices, mut failure) = (Vec::new(), None);
        let sources = self.sources.iter().enumerate();
        for (position, source) in sources.filter(|(_, source)| placement.allows(source.kind)) {
            match source.open(position) {
                Ok(device) if device.is_lost() => {
                    failure = Some(Error::NoDevice(format!("{} was lost", device.name())));
                }
                Ok(device)
                    if device.info().software && placement == Placement::Auto && !source.chosen => {
                }
                Ok(device) => devices.push(device.clone()),
                Err(error) => failure = Some(error),
            }
        }
        if devices.is_empty() {
            return Err(failure.unwrap_or(Error::NoDevice("the engine has no GPU".into())));
        }
        Ok(devices)
    }

    pub(crate) fn owns(&self, device: &Device) -> bool {
        self.sources.get(device.position()).and_then(DeviceSource::if_open) == Some(device)
    }

    /// Swaps in the table as `edit` leaves it. `edit` may be called more than once.
    pub(crate) fn edit_table(&self, mut edit: impl FnMut(&mut Table)) {
        self.table.rcu(|table| {
            let mut table = Table::new(table.generation + 1, table.entries.clone());
            edit(&mut table);
            table
        });
    }

    /// Replaces every plan that uses a kernel that the table no longer serves.
    pub(crate) fn replace_void_plans(&self) {
        let programs: Vec<_> = self.programs.lock().iter().filter_map(Weak::upgrade).collect();
        programs.iter().for_each(|program| program.replace_void_plans());
    }

    /// Keeps `entry` from running again.
    pub(crate) fn quarantine(&self, entry: &Entry, cause: &str) {
        if entry.quarantine.set(cause.to_owned()).is_ok() {
            tracing::warn!("the kernel {:?} is quarantined: {cause}", entry.kernel.name());
            self.edit_table(|_| {});
        }
    }

    /// Runs `work` with rayon's parallel iterators on the threads that compile.
    pub(crate) fn in_parallel<T: Send>(
        &self,
        work: impl FnOnce() -> T + Send,
    ) -> Result<T, DeviceError> {
        if let Some(workers) = self.workers.get() {
            return Ok(workers.install(work));
        }
        let builder = ThreadPoolBuilder::new().thread_name(|i| format!("pleach-compile-{i}"));
        let started = builder.num_threads(self.threads.map_or(0, NonZero::get)).build();
        let started = started
            .map_err(|error| DeviceError::Unsupported(format!("threads did not start: {error}")))?;
        Ok(self.workers.get_or_init(|| started).install(work))
    }
}

/// Locks `mutex`, unless that means waiting on a rayon thread. While such a thread waits for a
/// kernel it takes up other jobs, so the holder may be this very thread, or be waiting for it.
pub(crate) fn lock_unless_unsafe<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    if rayon::current_thread_index().is_some() { mutex.try_lock() } else { Some(mutex.lock()) }
}
