//! Tests of the rewrite that need no device.

mod copies;
mod patterns;
