//! The wgpu runtime of Pleach.
//!
//! A schedule turns a kernel into a *program* of WGSL passes. Linking ties each pass to bindings
//! within the device's limits, and building gives an *executable*. A *sequence* records the
//! launches of executables into compute passes.
//!
//! This crate is not a stable interface; use `pleach`.

#![allow(
    unsafe_code,
    reason = "wgpu's unchecked shaders, pipeline caches and experimental features"
)]

mod adapter;
mod attention;
mod backlog;
mod bindings;
mod caps;
mod chain;
mod contraction;
mod draft;
mod drivers;
mod error;
mod executable;
mod gpu;
mod link;
mod options;
mod pipelines;
mod pool;
mod program;
mod receipts;
mod recording;
mod runtime;
mod schedule;
mod selector;
mod sequence;
mod step;
mod stopwatch;
mod sweep;
mod transfer;
mod user;
mod wgsl;

pub use adapter::adapters;
pub use draft::Draft;
pub use error::GpuError;
pub use options::GpuOptions;
pub use runtime::WgpuRuntime;
pub use selector::{AdapterInfo, AdapterKind, Api};
pub use user::Wgsl;
pub use wgpu;
