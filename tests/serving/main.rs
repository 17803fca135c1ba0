//! Serving: sizes, concurrency, sessions, an application's frame and pinned plans.

mod harness;
mod sessions;
