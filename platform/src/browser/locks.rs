//! Locks that a task may hold while it waits. The usual ones would take another task for the same thread.

#![allow(unsafe_code)]

use std::ops::Deref;
use std::sync;
use std::sync::atomic::{AtomicUsize, Ordering::Acquire, Ordering::Release};

use lock_api::{GuardNoSend, RawMutex, RawRwLock};

use super::Signal;
use super::task::LOCKS_HELD;

/// A lock for one holder.
pub type Mutex<T> = lock_api::Mutex<RawLock, T>;
/// The holding of a [`Mutex`].
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawLock, T>;
/// A lock for one writer or many readers.
pub type RwLock<T> = lock_api::RwLock<RawLock, T>;
/// A reader's holding of a [`RwLock`].
pub type RwLockReadGuard<'a, T> = lock_api::RwLockReadGuard<'a, RawLock, T>;
/// A writer's holding of a [`RwLock`].
pub type RwLockWriteGuard<'a, T> = lock_api::RwLockWriteGuard<'a, RawLock, T>;

/// A writer counts as this many readers, which leaves room for no other.
const WRITER: usize = usize::MAX;

/// Tells of the release of any lock. Tasks seldom wait for one.
static RELEASED: Signal = Signal::new();

/// How many readers hold a lock.
pub struct RawLock(AtomicUsize);

impl RawLock {
    fn try_take(&self, readers: usize) -> bool {
        let is_taken =
            self.0.fetch_update(Acquire, Acquire, |own| own.checked_add(readers)).is_ok();
        LOCKS_HELD.set(LOCKS_HELD.get() + usize::from(is_taken));
        is_taken
    }

    fn take(&self, readers: usize) {
        if !self.try_take(readers) {
            RELEASED.wait_until(None, || self.try_take(readers));
        }
    }

    fn release(&self, readers: usize) {
        self.0.fetch_sub(readers, Release);
        LOCKS_HELD.set(LOCKS_HELD.get().saturating_sub(1));
        RELEASED.notify_all();
    }
}

// SAFETY: the count overflows, and so refuses, if a writer would join any other holder.
unsafe impl RawRwLock for RawLock {
    const INIT: Self = Self(AtomicUsize::new(0));
    type GuardMarker = GuardNoSend;

    fn lock_shared(&self) {
        self.take(1);
    }

    fn try_lock_shared(&self) -> bool {
        self.try_take(1)
    }

    unsafe fn unlock_shared(&self) {
        self.release(1);
    }

    fn lock_exclusive(&self) {
        self.take(WRITER);
    }

    fn try_lock_exclusive(&self) -> bool {
        self.try_take(WRITER)
    }

    unsafe fn unlock_exclusive(&self) {
        self.release(WRITER);
    }
}

// SAFETY: every holder is a writer.
unsafe impl RawMutex for RawLock {
    const INIT: Self = Self(AtomicUsize::new(0));
    type GuardMarker = GuardNoSend;

    fn lock(&self) {
        self.take(WRITER);
    }

    fn try_lock(&self) -> bool {
        self.try_take(WRITER)
    }

    unsafe fn unlock(&self) {
        self.release(WRITER);
    }
}

/// A cell that is written once, by a task that may wait meanwhile.
#[derive(Debug)]
pub struct OnceLock<T> {
    cell: sync::OnceLock<T>,
    writing: Mutex<()>,
}

impl<T> OnceLock<T> {
    /// An empty one.
    pub const fn new() -> Self {
        Self { cell: sync::OnceLock::new(), writing: Mutex::new(()) }
    }

    /// Its value, which `make` gives unless another call was first.
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        self.cell.get().unwrap_or_else(|| {
            let _writing = self.writing.lock();
            self.cell.get_or_init(make)
        })
    }
}

impl<T> Deref for OnceLock<T> {
    type Target = sync::OnceLock<T>;

    fn deref(&self) -> &Self::Target {
        &self.cell
    }
}

impl<T> Default for OnceLock<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> From<T> for OnceLock<T> {
    fn from(value: T) -> Self {
        Self { cell: value.into(), writing: Mutex::new(()) }
    }
}

impl<T: Clone> Clone for OnceLock<T> {
    fn clone(&self) -> Self {
        self.get().cloned().map_or_else(Self::new, Self::from)
    }
}
