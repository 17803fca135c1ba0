//! The wgpu runtime of Pleach, in two halves.
//!
//! `codegen` turns a kernel and a schedule into WGSL. It knows a device only by its capabilities.
//! `device` opens a GPU, builds that WGSL into pipelines, and runs them.
//!
//! This crate is not a stable interface; use `pleach`.

#![allow(
    unsafe_code,
    reason = "wgpu's unchecked shaders, pipeline caches, experimental features and raw handles"
)]

mod codegen;
mod device;
#[cfg(test)]
mod tests;

pub use codegen::{ScaffoldRequest, ScaffoldShader, Wgsl};
pub use device::{AdapterInfo, AdapterKind, Api, GpuError, GpuOptions, WgpuRuntime, adapters};
pub use wgpu;
