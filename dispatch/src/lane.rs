//! Lanes: queues of jobs, with threads that start when there is work and end when there is none.
//!
//! These jobs wait for locks and for other pools. A work-stealing pool's thread would take up
//! another job meanwhile, which may need the lock that the first one holds.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

/// How long a thread waits for another job.
const LINGER: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct Lane {
    name: &'static str,
    max_threads: usize,
    queue: Mutex<Queue>,
    arrival: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    threads: usize,
}

impl Lane {
    pub(crate) fn new(name: &'static str, max_threads: usize) -> Arc<Self> {
        Arc::new(Self { name, max_threads, queue: Mutex::default(), arrival: Condvar::new() })
    }

    /// Has `job`, which must not panic, run in its turn. It fails if there is no thread for it.
    pub(crate) fn push(self: &Arc<Self>, job: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let mut queue = self.queue.lock();
        if !self.arrival.notify_one() && queue.threads < self.max_threads {
            let lane = Arc::clone(self);
            match std::thread::Builder::new().name(self.name.into()).spawn(move || lane.work()) {
                Ok(_) => queue.threads += 1,
                Err(error) if queue.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        queue.jobs.push_back(Box::new(job));
        Ok(())
    }

    fn work(&self) {
        let mut queue = self.queue.lock();
        loop {
            while let Some(job) = queue.jobs.pop_front() {
                MutexGuard::unlocked(&mut queue, job);
            }
            if self.arrival.wait_for(&mut queue, LINGER).timed_out() && queue.jobs.is_empty() {
                queue.threads -= 1;
                return;
            }
        }
    }
}
