//! Sorts, Fourier transforms and scatters. A tile map computes their operands a *stretch* at a time,
//! and loops in Rust do the rest.

pub(crate) mod fourier;
pub(crate) mod scatter;
pub(crate) mod sort;
mod stretches;
