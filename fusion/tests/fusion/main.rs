//! Tests of the rewrite that need no device.

mod attention;
mod copies;
mod patterns;
