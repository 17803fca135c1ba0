//! Tests of the rewrite that need no device.

mod attention;
mod chains;
mod copies;
mod patterns;
mod rounding;
