//! The CPU runtime of Pleach.
//!
//! A kernel goes one way to the processor:
//!
//! ```text
//! schedule -> map_reduce -> loop_nest -> vector_ir -> isa, or the evaluator
//!          -> tiles
//! ```
//!
//! Products and attention have inner loops of their own, in `tiles`, and use loop nests for the rest.
//!
//! This crate is not a stable interface; use `pleach`.

#![allow(unsafe_code)]
#![cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    allow(unused, reason = "only those have a code generator")
)]

mod boxes;
mod buffer;
mod evaluator;
mod evict;
mod extremes;
mod float_mode;
mod isa;
mod launch;
mod link;
mod loop_nest;
mod machine;
mod map_reduce;
mod memory;
mod processor;
mod render;
mod runtime;
mod schedule;
mod sequence;
mod team;
mod tiles;
mod user;
mod vector_ir;
mod watch;

pub use runtime::{CpuOptions, CpuRuntime};
pub use user::{Closure, CpuCall};
