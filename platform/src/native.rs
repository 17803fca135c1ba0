//! On an operating system.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::{self, Condvar, PoisonError};
pub use std::sync::{OnceLock, mpsc};
pub use std::thread::{JoinHandle, sleep};
use std::time::{Duration, SystemTime};

use memmap2::MmapMut;
pub use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
pub use pollster::block_on;

/// The step of [`Instant`](crate::Instant), where it is coarse enough to matter.
pub const CLOCK_STEP: Duration = Duration::ZERO;

/// Starts `work` on a thread of its own.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.into()).spawn(work)
}

/// Whether the caller may block. Only a page cannot.
#[inline]
pub fn can_wait() -> bool {
    true
}

/// A point in long work at which a page may have its turn.
#[inline]
pub fn pause() {}

#[inline]
pub(crate) fn time_paused() -> Duration {
    Duration::ZERO
}

/// A number that differs in a forked child, and is not 0.
#[inline]
pub fn process_id() -> u32 {
    std::process::id()
}

/// A number that no other call gives, on any machine.
pub fn unique_id() -> u64 {
    // `RandomState` is seeded by the operating system, but a forked child inherits the seed.
    RandomState::new().hash_one((SystemTime::now(), process_id()))
}

/// A condition variable. Unlike `parking_lot`'s, it keeps no list of threads that a fork would outdate.
#[derive(Default)]
pub struct Signal(Condvar);

impl Signal {
    /// Takes `mutex` once `waits` no longer holds of it, or `limit` has passed.
    pub fn wait_while<'a, T>(
        &self,
        mutex: &'a sync::Mutex<T>,
        limit: Option<Duration>,
        waits: impl FnMut(&mut T) -> bool,
    ) -> sync::MutexGuard<'a, T> {
        let waited =
            self.0.wait_timeout_while(crate::lock(mutex), limit.unwrap_or(Duration::MAX), waits);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Has at least one of those that wait look again.
    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    /// Has all those that wait look again.
    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// Memory that starts on a cache line, and goes back to the system when dropped. The heap would keep it.
pub struct Pages(MmapMut);

impl Pages {
    /// `bytes` of zeros, if there is room.
    pub fn zeroed(bytes: usize) -> Option<Self> {
        let mapping = MmapMut::map_anon(bytes).ok()?;
        // Only advice, which makes the first touches far fewer.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        Some(Self(mapping))
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
