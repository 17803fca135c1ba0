//! The CPU runtime of Pleach.
//!
//! A kernel reaches the processor in three steps. A schedule picks a loop *nest* for it; the nest
//! is written out as a *routine*, a program of loops over vectors; and a renderer makes that
//! runnable, as machine code (`jit`) or as calls of portable vector functions (`evaluator`).
//! Contractions and attention have inner loops of their own, and use routines for the rest.
//!
//! This crate is not a stable interface; use `pleach`.

#![allow(unsafe_code)]
#![cfg_attr(
    not(target_arch = "x86_64"),
    allow(unused, reason = "some of the routines' analyses serve only the x86 code generator")
)]

mod attention;
mod boxes;
mod buffer;
mod contraction;
mod evaluator;
mod evict;
mod float_mode;
#[cfg(target_arch = "x86_64")]
mod jit;
mod launch;
mod machine;
mod memory;
mod nest;
mod render;
mod routine;
mod runtime;
mod schedule;
mod sequence;
mod sweep;
mod team;
mod tile;
mod user;

pub use runtime::{CpuOptions, CpuRuntime};
pub use user::{Closure, CpuCall};
