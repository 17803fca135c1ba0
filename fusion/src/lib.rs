//! Graph simplification, pattern matching and region search for Pleach.
//!
//! [`rewrite()`] turns a graph of primitives into one whose Branch nodes offer fused alternatives,
//! and [`lower()`] turns the body of one Fused node into a kernel.
//!
//! This crate is not a stable interface; use `pleach`.

#![forbid(unsafe_code)]

mod composites;
mod cuts;
pub mod flow;
mod lower;
mod offer;
mod pattern;
mod rewrite;
mod search;
mod simplify;
mod spread;
mod subgraph;

pub use composites::describe;
pub use lower::{LowerError, Lowered, lower};
pub use offer::{Catalog, Offer, near_misses};
pub use pattern::{Binding, NearMiss, Pattern, PatternError, Placement, Template};
pub use rewrite::{Fusion, Rewritten, is_one_kernel, rewrite, rewrite_with};
pub use search::{Reason, Refusal};
pub use subgraph::Subgraph;
