//! Serving: sizes, concurrency, sessions, an application's frame and pinned plans.

mod borrowed;
mod concurrency;
#[cfg(feature = "wgpu")]
mod frame;
mod harness;
mod pinned;
mod sessions;
mod sizes;
mod swapping;
