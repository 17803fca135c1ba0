//! The side of telemetry that an engine uses. It is not part of the stable API.
//!
//! An engine starts one [`Recorder`]. For each plan it registers the plan's [`Entry`] values, the
//! dispatches and misses that one run of it amounts to, and gets a [`PlanCounter`]. A workspace
//! asks that for the [`Counter`] of its current sizes whenever they change, and bumps it once per
//! run. A background thread multiplies runs out into records.
//!
//! A forked process inherits the counters but not the thread. At its first use of either, it drops
//! the counts so far, which the parent will write, and goes on as an engine of its own.
//!
//! ```
//! use pleach_telemetry::recording::{Recorder, Entry};
//! use pleach_telemetry::{Feed, Hardware, Implementation};
//!
//! let (feed, records) = Feed::channel(16);
//! let recorder = Recorder::start(feed)?;
//! let kernel = Implementation::new("Cpu", "RuntimeFused", ["F32", "F32"], "jit/map", 7);
//! let entry = Entry::dispatch("key", kernel, Hardware::new("EPYC", "n/a"));
//! let plan = recorder.register(vec![entry], |_entry, sizes| vec![vec![sizes[0], 768]], Vec::new);
//!
//! plan.counter(&[32]).add(2);
//! recorder.flush()?;
//! assert_eq!(records.try_recv().unwrap().count, 2);
//! # Ok::<(), pleach_telemetry::Error>(())
//! ```

mod backlog;
mod counter;
mod entry;
mod flusher;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fmt, mem};

use counter::{Cell, Runs};
pub use entry::{Entry, LiveTime};
use flusher::{CountedPlan, Flusher, PlanRecords, Request};
use pleach_platform::mpsc::{self, Sender};
use pleach_platform::{JoinHandle, Mutex, can_wait, process_id, spawn, unique_id};

use crate::{Error, Feed, Mode};

/// One engine's telemetry. It flushes on an interval, on request and when dropped, so it must
/// outlive every run that it is to count. The default one records nothing.
#[derive(Debug, Default)]
pub struct Recorder(Option<Arc<Recording>>);

/// Hands out the counters of one plan. The default one counts nothing.
#[derive(Clone, Debug, Default)]
pub struct PlanCounter(Option<(Arc<Recording>, Arc<Mutex<Runs>>)>);

/// Counts runs of one plan with one set of sizes. The default one counts nothing.
#[derive(Clone, Debug, Default)]
pub struct Counter(Option<(Arc<Recording>, Arc<Cell>)>);

struct Recording {
    feed: Feed,
    plans: Arc<Mutex<Vec<CountedPlan>>>,
    /// The process that `thread` runs in.
    process: AtomicU32,
    thread: Mutex<Option<(Sender<Request>, JoinHandle<()>)>>,
}

impl Recording {
    fn start_thread(&self) -> Result<(Sender<Request>, JoinHandle<()>), Error> {
        let (engine, interval) = (format!("{:016x}", unique_id()), self.feed.interval);
        let flusher = Flusher::new(self.feed.open(&engine)?, engine, Arc::clone(&self.plans));
        let (requests, inbox) = mpsc::channel();
        let thread = spawn("pleach-telemetry", move || flusher.serve(&inbox, interval));
        Ok((requests, thread.map_err(Error::Thread)?))
    }

    /// Makes the recording this process's own, if it was its parent's.
    fn after_any_fork(&self) -> &Self {
        let is_inherited = || self.process.load(Ordering::Acquire) != process_id();
        if is_inherited()
            && let mut thread = self.thread.lock()
            && is_inherited()
        {
            mem::forget(thread.take());
            self.plans.lock().iter().for_each(|plan| drop(plan.runs.lock().take()));
            *thread = self.start_thread().inspect_err(|error| tracing::warn!("{error}")).ok();
            self.process.store(process_id(), Ordering::Release);
        }
        self
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.feed.fmt(formatter)
    }
}

impl PlanCounter {
    /// The counter for runs with these values of the plan's named dimensions. This takes a short
    /// lock, so keep the counter for as long as the sizes stay the same.
    pub fn counter(&self, sizes: &[u64]) -> Counter {
        Counter(
            self.0.as_ref().map(|(recording, runs)| (recording.clone(), runs.lock().cell(sizes))),
        )
    }
}

impl Counter {
    /// Counts `runs` more runs, with one atomic addition.
    #[inline]
    pub fn add(&self, runs: u64) {
        if let Some((recording, cell)) = &self.0 {
            recording.after_any_fork();
            cell.runs.fetch_add(runs, Ordering::Relaxed);
        }
    }
}

impl Recorder {
    /// Opens the feed's sink and starts the thread that flushes to it.
    pub fn start(feed: Feed) -> Result<Self, Error> {
        if feed.mode == Mode::Off {
            return Ok(Self::default());
        }
        let (plans, thread) = Default::default();
        let recording = Recording { feed, plans, process: process_id().into(), thread };
        *recording.thread.lock() = Some(recording.start_thread()?);
        Ok(Self(Some(recording.into())))
    }

    /// With [`Mode::Off`] there is no need to describe entries: use [`PlanCounter::default`].
    pub fn mode(&self) -> Mode {
        self.0.as_ref().map_or(Mode::Off, |recording| recording.feed.mode)
    }

    /// Registers a plan. Equal entries are merged, within a plan and across plans.
    ///
    /// `shapes(i, sizes)` gives the shapes of the inputs of `entries[i]` under the sizes passed to
    /// [`PlanCounter::counter`], and `times()` what each entry has lately taken in live runs. Both are
    /// called on the telemetry thread and kept until every counter of the plan is dropped, so they
    /// must not own one.
    pub fn register(
        &self,
        entries: Vec<Entry>,
        shapes: impl Fn(usize, &[u64]) -> Vec<Vec<u64>> + Send + Sync + 'static,
        times: impl Fn() -> Vec<Option<LiveTime>> + Send + Sync + 'static,
    ) -> PlanCounter {
        let Some(recording) = &self.0 else { return PlanCounter::default() };
        let runs = Arc::default();
        let entries = entries.into_iter().map(|entry| entry.into_template(self.mode())).collect();
        let records =
            Arc::new(PlanRecords { entries, shapes: Box::new(shapes), times: Box::new(times) });
        recording.plans.lock().push(CountedPlan { runs: Arc::clone(&runs), records });
        PlanCounter(Some((recording.clone(), runs)))
    }

    /// Hands the sink everything counted so far, and waits for it.
    pub fn flush(&self) -> Result<(), Error> {
        let Some(recording) = &self.0 else { return Ok(()) };
        let (reply, outcome) = mpsc::channel();
        let thread = recording.after_any_fork().thread.lock();
        thread
            .as_ref()
            .and_then(|(requests, _)| requests.send(reply).ok())
            .ok_or(Error::Stopped)?;
        drop(thread);
        if !can_wait() {
            return Err(Error::WouldBlock);
        }
        outcome.recv().map_err(|_| Error::Stopped)?.map_err(Error::Sink)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let running = self.0.as_ref().and_then(|it| it.after_any_fork().thread.lock().take());
        if let Some((requests, thread)) = running {
            drop(requests);
            if thread.join().is_err() {
                tracing::warn!("{}", Error::Stopped);
            }
        }
    }
}
