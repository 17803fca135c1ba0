//! Serving: sizes, concurrency, sessions, an application's frame and pinned plans.

mod borrowed;
mod concurrency;
mod control;
#[cfg(target_os = "linux")]
mod forks;
#[cfg(feature = "wgpu")]
mod frame;
mod generating;
mod harness;
mod indices;
#[path = "../../examples/generate/llama.rs"]
mod llama;
mod pinned;
mod renewals;
mod services;
mod sessions;
mod sizes;
mod swapping;
