//! Opens a GPU and runs shaders on it.
//!
//! Linked shaders are built into an [`executable`]. A [`sequence`] strings launches of executables
//! together, and hands their dispatches to the [`gpu`], which owns the queue and the memory. A driver
//! must first pass the [`probe`].

mod adapter;
#[cfg(target_family = "wasm")]
mod browser;
mod compiled;
mod compute_units;
mod describe;
mod drivers;
mod error;
pub(crate) mod executable;
pub(crate) mod gpu;
mod joints;
mod launches;
mod options;
mod probe;
mod runtime;
mod selector;
mod sequence;
mod sized;

pub use adapter::adapters;
pub use error::GpuError;
pub use options::GpuOptions;
pub use runtime::WgpuRuntime;
pub use selector::{AdapterInfo, AdapterKind, Api};
