//! Products and attention, whose inner loops are register tiles written in Rust. What a kernel does
//! before and after a product is generated code, which a [`map`] runs over each tile. Sorts,
//! transforms and scatters use such maps too.

pub(crate) mod attention;
pub(crate) mod contraction;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod features;
mod layout;
mod map;
pub(crate) mod narrow;
pub(crate) mod serial;
