//! Keeps timings in the background apart from an engine's runs, which would spoil them.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use pleach_platform::{Instant, can_wait, process_id, sleep};

/// For how long new runs are held while those under way end.
const DRAIN: Duration = Duration::from_millis(100);

/// How often a timing that cannot wait for ever tries that.
const ATTEMPTS: usize = 6;

const POLL: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(crate) struct Traffic {
    running: AtomicUsize,
    /// The process in which new runs are held, or 0. A forked child is not held by its parent.
    held_in: AtomicU32,
}

/// A run under way, until it is dropped.
pub(crate) struct Running<'a>(&'a Traffic);

/// A time without runs, until it is dropped.
pub(crate) struct Quiet<'a>(&'a Traffic);

impl Traffic {
    /// Counts a run, once any timing has ended.
    pub(crate) fn enter(&self) -> Running<'_> {
        loop {
            self.running.fetch_add(1, SeqCst);
            let (running, held_in) = (Running(self), self.held_in.load(SeqCst));
            if held_in == 0 || held_in != process_id() || !can_wait() {
                return running;
            }
            drop(running);
            sleep(POLL);
        }
    }

    /// Holds new runs, if those under way end soon.
    pub(crate) fn quieten(&self) -> Option<Quiet<'_>> {
        self.held_in.store(process_id(), SeqCst);
        let (quiet, start) = (Quiet(self), Instant::now());
        while self.running.load(SeqCst) > 0 {
            (start.elapsed() < DRAIN).then(|| sleep(POLL))?;
        }
        Some(quiet)
    }

    /// Calls `timing` in a time without runs if one comes soon, or else anyway. Gives whether it did.
    pub(crate) fn undisturbed(&self, timing: &mut dyn FnMut()) -> bool {
        let attempt = |_| self.quieten().ok_or_else(|| sleep(DRAIN / 2)).ok();
        let quiet = (0..ATTEMPTS).find_map(attempt);
        timing();
        quiet.is_some()
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
    }
}

impl Drop for Quiet<'_> {
    fn drop(&mut self) {
        self.0.held_in.store(0, SeqCst);
    }
}
