//! Clocks, threads, locks and pages of memory: what an operating system has and a web page lacks.
//!
//! The other crates wait by blocking, and do so only through this one. Natively it gives them the
//! system's own threads. In a browser a thread is a *task*: a stack that the browser suspends while it
//! waits, so that the page goes on. Code that the page calls directly is in no task, and cannot wait.

#[cfg(target_family = "wasm")]
mod browser;
#[cfg(not(target_family = "wasm"))]
mod native;
mod parallel;
mod stopwatch;

#[cfg(target_family = "wasm")]
pub use browser::*;
#[cfg(not(target_family = "wasm"))]
pub use native::*;
pub use parallel::in_parallel;
pub use stopwatch::Stopwatch;
pub use web_time::{Instant, SystemTime};

/// Whether this is a build for browsers.
pub const IS_BROWSER: bool = cfg!(target_family = "wasm");

/// How many threads can run at once.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Takes the lock that a [`Signal`] is used with. A panic of an earlier holder is of no concern.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
