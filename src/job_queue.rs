//! Queues of jobs, with threads that start when there is work and end when there is none.
//!
//! These jobs wait for locks and for other pools. A work-stealing pool's thread would take up
//! another job meanwhile, which may need the lock that the first one holds.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pleach_platform::{Signal, can_wait, lock, process_id, spawn};

/// How long a thread waits for another job.
const LINGER: Duration = Duration::from_secs(2);

pub(crate) struct JobQueue {
    name: &'static str,
    max_threads: usize,
    state: Mutex<State>,
    arrival: Signal,
    completion: Signal,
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
            match spawn(self.name, move || queue.work()) {
                Ok(_) => state.threads += 1,
                Err(error) if state.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        state.waiting.push_back(Box::new(job));
        self.arrival.notify_one();
        Ok(())
    }

    /// Waits until no job is waiting or running, if the caller can.
    pub(crate) fn wait(&self) {
        let is_busy = |state: &mut State| state.running + state.waiting.len() > 0;
        if can_wait() && is_busy(&mut self.lock()) {
            drop(self.completion.wait_while(&self.state, None, is_busy));
        }
    }

    fn work(&self) {
        loop {
            let mut state =
                self.arrival.wait_while(&self.state, Some(LINGER), |own| own.waiting.is_empty());
            let Some(job) = state.waiting.pop_front() else {
                state.threads -= 1;
                return;
            };
            state.running += 1;
            drop(state);
            if catch_unwind(AssertUnwindSafe(job)).is_err() {
                tracing::warn!("a job of {} panicked", self.name);
            }
            self.lock().running -= 1;
            self.completion.notify_all();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        let process = process_id();
        if state.process != process {
            // To drop a parent's job may be to drop a program, which waits on this very queue.
            std::mem::forget(std::mem::replace(&mut *state, State { process, ..State::default() }));
        }
        state
    }
}
