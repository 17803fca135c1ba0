//! The nodes that record the optimizer's choices.
//!
//! A region is a graph of its own. Its inputs are the node's operands, in order, and its outputs
//! are the node's results.

use std::sync::Arc;

use crate::{Dag, Gate, Shape};

/// One decision: several ways to compute the same outputs from the same inputs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Branch {
    /// The alternatives. Arm 0 is the region's primitives; the others hold [`Fused`] nodes.
    pub arms: Vec<Arm>,
}

/// One way to compute a [`Branch`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Arm {
    /// What must hold for the arm to be used.
    pub gate: Gate,
    /// The computation, which holds no Branch.
    pub body: Dag,
}

/// Primitives that one kernel computes together.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fused {
    /// Where the kernel comes from.
    pub backing: Backing,
    /// The primitives, which define the result.
    pub body: Dag,
}

/// Where the kernel of a [`Fused`] node comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Backing {
    /// It is generated from the node's body.
    Generated,
    /// The user brought it. The node's body is the part of the graph that its pattern matched.
    Adopted {
        /// The kernel's entry in the binding table.
        id: KernelId,
        /// The name that the user gave it.
        name: Arc<str>,
        /// The sizes, and the places of the holes, which only the kernel's pattern can read.
        arguments: Shape,
    },
}

/// Identifies one adoption of a kernel. An engine never uses an id twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KernelId(#[doc(hidden)] pub u64);
