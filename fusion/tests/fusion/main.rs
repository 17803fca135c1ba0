//! Tests of the rewrite that need no device.

mod attention;
mod chains;
mod copies;
mod folding;
mod names;
mod patterns;
mod rounding;
mod siblings;
