//! Queues of jobs, with threads that start when there is work and end when there is none.
//!
//! These jobs wait for locks and for other pools. A work-stealing pool's thread would take up
//! another job meanwhile, which may need the lock that the first one holds.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// How long a thread waits for another job.
const LINGER: Duration = Duration::from_secs(2);

pub(crate) struct JobQueue {
    name: &'static str,
    max_threads: usize,
    state: Mutex<State>,
    arrival: Condvar,
    completion: Condvar,
}

#[derive(Default)]
struct State {
    /// The process that the rest is about. A forked child has none of its parent's threads.
    process: u32,
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
    running: usize,
    threads: usize,
}

impl JobQueue {
    pub(crate) fn new(name: &'static str, max_threads: usize) -> Arc<Self> {
        let (state, arrival, completion) = Default::default();
        Arc::new(Self { name, max_threads, state, arrival, completion })
    }

    /// Has `job` run in its turn. It fails if there is no thread for it.
    pub(crate) fn push(self: &Arc<Self>, job: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let mut state = self.lock();
        let are_all_busy = state.running + state.waiting.len() >= state.threads;
        if are_all_busy && state.threads < self.max_threads {
            let queue = Arc::clone(self);
            match std::thread::Builder::new().name(self.name.into()).spawn(move || queue.work()) {
                Ok(_) => state.threads += 1,
                Err(error) if state.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        state.waiting.push_back(Box::new(job));
        self.arrival.notify_one();
        Ok(())
    }

    /// Waits until no job is waiting or running.
    pub(crate) fn wait(&self) {
        let is_busy = |state: &mut State| state.running + state.waiting.len() > 0;
        drop(self.completion.wait_while(self.lock(), is_busy));
    }

    fn work(&self) {
        let mut state = self.lock();
        loop {
            let waited =
                self.arrival.wait_timeout_while(state, LINGER, |own| own.waiting.is_empty());
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            let Some(job) = state.waiting.pop_front() else { break };
            state.running += 1;
            drop(state);
            if catch_unwind(AssertUnwindSafe(job)).is_err() {
                tracing::warn!("a job of {} panicked", self.name);
            }
            state = self.lock();
            state.running -= 1;
            self.completion.notify_all();
        }
        state.threads -= 1;
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let process = std::process::id();
        if state.process != process {
            // To drop a parent's job may be to drop a program, which waits on this very queue.
            std::mem::forget(std::mem::replace(&mut *state, State { process, ..State::default() }));
        }
        state
    }
}
