//! The CPU runtime of Pleach.
//!
//! A kernel goes one way to the processor:
//!
//! ```text
//! schedule -> map_reduce -> loop_nest -> vector_ir -> isa, or the evaluator
//!          -> tiles
//! ```
//!
//! | module | job |
//! | --- | --- |
//! | `schedule` | the parameters of each schedule, and which generator builds it |
//! | `map_reduce` | ranks loop orders by a cost estimate, and runs a kernel's passes on the threads |
//! | `loop_nest` | writes a kernel's loops in the vector IR |
//! | `vector_ir` | loops over vectors, in unlimited registers |
//! | `isa`, `evaluator` | make machine code of those, or interpret them, so a schedule is written once |
//! | `tiles` | products, attention, sorts, transforms and scatters: inner loops in Rust, and loop nests for the rest |
//! | `team` | the threads |
//!
//! The tests hold every offered schedule to the reference interpreter, as machine code and on the
//! evaluator, between guard pages and over poisoned memory. A machine with AVX-512 tests AVX2 as
//! well, and the tests name the instruction sets that it lacks.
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
