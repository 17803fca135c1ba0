//! The parts from which tiled products and attention are built.
//!
//! A workgroup computes one *tile* of the result. Operands are read through the kernel's body, so
//! views, padding and prologues cost no memory, and results go through the epilogue on their way
//! out. A *quad* is four neighbouring elements.

mod fragments;
mod frame;
mod loader;
mod panel;
mod registers;
mod scale;
pub(super) mod span;
mod units;

use pleach_graph::Sizes;
use pleach_kernel::{Kernel, Role};

pub(crate) use self::fragments::{Format, HalfPanel, Side, multiply_add, product};
pub(crate) use self::frame::{BlockedSums, Frame, Tile};
pub(super) use self::loader::Loader;
pub(super) use self::panel::{Panel, spaced};
pub(super) use self::registers::{
    QUAD_BYTES, Share, SharedPanel, add_slices, declare_pool, multiply, new_sums, repeat,
};
pub(super) use self::scale::{Greatest, Scale, TINY_ERROR};
pub(super) use self::span::{Layout, Span, Spot, components, quad};
pub(super) use self::units::{Seat, Spill, open_once, subgroup_if, synchronize};

/// The most workgroups that share a sum. The map that follows adds their parts without a loop.
pub(super) const MAX_PARTS: u32 = 64;

/// The positions over `role`, to choose a tile by. A name without a size counts as a middling one.
pub(super) fn extent(kernel: &Kernel, role: Role, sizes: &Sizes) -> f64 {
    let extent = kernel.extent(role).evaluate_with(&mut |name| sizes.get(name).or(Some(128)));
    extent.unwrap_or(i64::MAX).max(1) as f64
}
