//! Waiting for another task to change something.

use std::future::poll_fn;
use std::sync::{Mutex, MutexGuard};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::task::block_until;
use crate::lock;

/// A condition variable.
#[derive(Default)]
pub struct Signal(Mutex<Vec<Waker>>);

impl Signal {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// Takes `mutex` once `waits` no longer holds of it, or `limit` has passed. The task must release
    /// it before it waits again.
    pub fn wait_while<'a, T>(
        &self,
        mutex: &'a Mutex<T>,
        limit: Option<Duration>,
        mut waits: impl FnMut(&mut T) -> bool,
    ) -> MutexGuard<'a, T> {
        self.wait_until(limit, || !waits(&mut lock(mutex)));
        lock(mutex)
    }

    pub(super) fn wait_until(&self, limit: Option<Duration>, mut is_done: impl FnMut() -> bool) {
        let done = poll_fn(|context| {
            if is_done() {
                return Poll::Ready(());
            }
            lock(&self.0).push(context.waker().clone());
            Poll::Pending
        });
        block_until(done, limit);
    }

    /// Has at least one of those that wait look again.
    pub fn notify_one(&self) {
        self.notify_all();
    }

    /// Has all those that wait look again.
    pub fn notify_all(&self) {
        lock(&self.0).drain(..).for_each(Waker::wake);
    }
}
