//! Tests of the rewrite that need no device.

mod patterns;
mod windows;
