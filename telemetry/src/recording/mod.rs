//! The side of telemetry that an engine uses. It is not part of the stable API.
//!
//! An engine starts one [`Recorder`]. For each plan it registers the plan's [`Site`]s, the
//! dispatches and misses that one run of it amounts to, and gets a [`PlanCounter`]. A workspace
//! asks that for the [`Counter`] of its current sizes whenever they change, and bumps it once per
//! run. A background thread multiplies runs out into records.
//!
//! ```
//! use pleach_telemetry::recording::{Recorder, Site};
//! use pleach_telemetry::{Feed, Hardware, Implementation};
//!
//! let (feed, records) = Feed::channel(16);
//! let recorder = Recorder::start(feed)?;
//! let kernel = Implementation::new("Cpu", "RuntimeFused", ["F32", "F32"], "jit/map", 7);
//! let site = Site::dispatch("key", kernel, Hardware::new("EPYC", "n/a")).multiplicity(2);
//! let plan = recorder.register(vec![site], |_site, sizes| vec![vec![sizes[0], 768]]);
//!
//! plan.counter(&[32]).add(1);
//! recorder.flush()?;
//! assert_eq!(records.try_recv().unwrap().count, 2);
//! # Ok::<(), pleach_telemetry::Error>(())
//! ```

mod backlog;
mod counter;
mod flusher;
mod site;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::SystemTime;

pub use counter::{Counter, PlanCounter};
use flusher::{Flusher, Plan, Request};
pub use site::Site;

use crate::{Error, Feed, Mode};

/// One engine's telemetry. It flushes on an interval, on request and when dropped, so it must
/// outlive every run that it is to count. The default one records nothing.
#[derive(Debug, Default)]
pub struct Recorder {
    running: Option<Running>,
}

#[derive(Debug)]
struct Running {
    mode: Mode,
    requests: Sender<Request>,
    thread: JoinHandle<()>,
}

impl Recorder {
    /// Opens the feed's sink and starts the thread that flushes to it.
    pub fn start(feed: Feed) -> Result<Self, Error> {
        let (mode, interval) = (feed.mode, feed.interval);
        if mode == Mode::Off {
            return Ok(Self::default());
        }
        // `RandomState` is seeded by the operating system, so ids differ across a fleet.
        let engine = format!("{:016x}", RandomState::new().hash_one(SystemTime::now()));
        let flusher = Flusher::new(feed.open(&engine)?, engine);
        let (requests, inbox) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("pleach-telemetry".into())
            .spawn(move || flusher.serve(&inbox, interval))
            .map_err(Error::Thread)?;
        Ok(Self { running: Some(Running { mode, requests, thread }) })
    }

    /// With [`Mode::Off`] there is no need to describe sites: use [`PlanCounter::default`].
    pub fn mode(&self) -> Mode {
        self.running.as_ref().map_or(Mode::Off, |running| running.mode)
    }

    /// Registers a plan. Equal sites are merged, within a plan and across plans.
    ///
    /// `shapes(i, sizes)` gives the shapes of the inputs of `sites[i]` under the sizes passed to
    /// [`PlanCounter::counter`]. It is called on the telemetry thread and kept until every counter
    /// of the plan is dropped, so it must not own one.
    pub fn register(
        &self,
        sites: Vec<Site>,
        shapes: impl Fn(usize, &[u64]) -> Vec<Vec<u64>> + Send + 'static,
    ) -> PlanCounter {
        let Some(running) = &self.running else { return PlanCounter::default() };
        let runs = Arc::default();
        let sites = sites.into_iter().map(|site| site.finish(running.mode)).collect();
        let plan = Plan { sites, shapes: Box::new(shapes), runs: Arc::clone(&runs) };
        // A thread that has stopped is reported by `flush`; it must not fail a compilation.
        running.requests.send(Request::Register(plan)).ok();
        PlanCounter::new(runs)
    }

    /// Hands the sink everything counted so far, and waits for it.
    pub fn flush(&self) -> Result<(), Error> {
        let Some(running) = &self.running else { return Ok(()) };
        let (reply, outcome) = mpsc::channel();
        running.requests.send(Request::Flush(reply)).map_err(|_| Error::Stopped)?;
        outcome.recv().map_err(|_| Error::Stopped)?.map_err(Error::Sink)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if let Some(Running { requests, thread, .. }) = self.running.take() {
            drop(requests);
            if thread.join().is_err() {
                tracing::warn!("{}", Error::Stopped);
            }
        }
    }
}
