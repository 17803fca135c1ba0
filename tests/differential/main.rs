//! Random graphs against the reference, at each level: rewrites, single kernels, whole programs.
//!
//! `docs/testing.md` says how to run them for longer, and how to read a failure.

mod devices;
mod gradients;
mod hunt;
mod kernels;
mod lines;
mod math;
mod programs;
mod rewrites;
