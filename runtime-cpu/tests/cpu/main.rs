//! Every schedule of the CPU runtime, held against the reference interpreter.

mod harness;
mod ops;
mod products;
mod reductions;
mod runtime;
mod serial;
mod subnormals;
mod views;
