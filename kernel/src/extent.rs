//! The size and role of each of a kernel's axes.

use pleach_graph::Dim;

/// What an axis is for. A role may have any number of axes, none too; they act as one, row-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Positions of a map-reduce or serial kernel that are independent.
    Parallel,
    /// Positions that a map-reduce's [`Inst::Reduce`](crate::Inst::Reduce)s combine.
    Reduced,
    /// Positions that a serial kernel visits in order.
    Serial,
    /// Independent products, each with a right-hand side of its own.
    Batch,
    /// The rows of a product; the queries of attention; the lines of a sort or a transform.
    Row,
    /// The columns of a product; the features of attention's values; the places that a sort fills.
    Column,
    /// What [`Inst::Product`](crate::Inst::Product) sums over; the elements of a line.
    Depth,
    /// The keys of attention.
    Key,
}

/// An axis's size and role. A named size may be 0 or 1 when the kernel runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    /// The number of positions.
    pub size: Dim,
    /// What they are for.
    pub role: Role,
}
