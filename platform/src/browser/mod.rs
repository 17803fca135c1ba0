//! In a page or a worker, where there is one thread and it must not block.
//!
//! Tasks rest on WebAssembly's JavaScript Promise Integration. They take turns, and one gives way only
//! where it waits or calls [`pause`].

mod locks;
pub mod mpsc;
mod pages;
mod signal;
mod task;

use std::time::Duration;

pub use locks::{Mutex, MutexGuard, OnceLock, RwLock, RwLockReadGuard, RwLockWriteGuard};
pub use pages::Pages;
pub use signal::Signal;
pub(crate) use task::time_paused;
pub use task::{JoinHandle, block_on, can_wait, pause, sleep, spawn};

/// The step of [`Instant`](crate::Instant) and of a GPU's timestamps, which browsers coarsen on purpose.
pub const CLOCK_STEP: Duration = Duration::from_micros(100);

/// A page never forks.
pub fn process_id() -> u32 {
    1
}

/// A number that no other call gives, in any page.
pub fn unique_id() -> u64 {
    let half = || (js_sys::Math::random() * f64::from(u32::MAX)) as u64;
    half() << 32 | half()
}
