//! The region search: cuts a graph into regions that are one kernel each.
//!
//! It takes two steps. [`storage`] decides which nodes are *stored*: computed once, at their own
//! positions. Every other node is *inlined*: computed wherever it is read, through whatever views.
//! [`groups`] then joins stored nodes that can share a kernel, and a stored node that only its own
//! group reads never reaches memory after all.

mod codes;
mod groups;
mod storage;

use std::fmt;

use pleach_graph::{Dag, Dim, GraphError, NodeId, Origin};

use crate::subgraph::Subgraph;

/// The most nodes in one region. It bounds compile time, register pressure and the depth to which
/// lowering recurses.
const MAX_REGION_NODES: usize = 256;

/// The size that stands in for a named dimension where the search weighs costs.
const NOMINAL_SIZE: i64 = 64;

/// How far a search goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Policy {
    /// Whether to recompute cheap values instead of storing them, and to stream attention.
    pub(crate) bold: bool,
    /// The most buffers that one kernel may use.
    pub(crate) max_buffers: usize,
}

impl Policy {
    /// As few kernels as can be. Beyond this many buffers, prefetchers lose track of the streams.
    pub(crate) const BOLD: Self = Self { bold: true, max_buffers: 24 };
    /// Nothing is computed twice, not even a test for padding.
    pub(crate) const PLAIN: Self = Self { bold: false, ..Self::BOLD };
    /// Within WebGPU's eight storage bindings, one of which a fault flag may need.
    pub(crate) const NARROW: Self = Self { bold: false, max_buffers: 7 };
}

/// A value that goes through memory although a fusion was tried.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The op that makes the value.
    pub producer: &'static str,
    /// The op that reads it.
    pub consumer: &'static str,
    /// Where the consumer was written.
    pub origin: Origin,
    /// Why the two are in different kernels.
    pub reason: Reason,
}

/// Why two nodes are in different kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// One of them is a scan, a scatter, a sort, a Fourier transform or an opaque op.
    RunsAlone,
    /// The kernels run over different axes, or each has a product or reduction of its own.
    DifferentLoops,
    /// The value is read at other positions than it is computed at.
    Rearranged,
    /// Something between the two must run after one and before the other.
    Cycle,
    /// They are pinned to different devices.
    Pinned,
    /// The search for such a cycle reached its cap.
    CycleSearchCap,
    /// The kernel would have too many nodes.
    NodeCap,
    /// The kernel would use too many buffers.
    BufferCap,
    /// Adopted kernels fit here in more ways than one Branch may offer.
    ArmCap,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RunsAlone => "one of them runs in a kernel of its own",
            Self::DifferentLoops => "their loops differ",
            Self::Rearranged => "the value is read at other positions than it is computed at",
            Self::Cycle => "fusing them would make a cycle",
            Self::Pinned => "they are pinned to different devices",
            Self::CycleSearchCap => "the search for a cycle reached its cap",
            Self::NodeCap => "the kernel reached its cap on nodes",
            Self::BufferCap => "the kernel reached its cap on buffers",
            Self::ArmCap => "the Branch reached its cap on arms with adopted kernels",
        })
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { producer, consumer, origin, reason } = self;
        write!(f, "{consumer} at {origin} is not fused with {producer}: {reason}")
    }
}

/// A graph cut into kernels.
pub(crate) struct Partition {
    /// The regions, in an order in which they can run.
    pub(crate) regions: Vec<Subgraph>,
    /// The fusions that were refused.
    pub(crate) refusals: Vec<Refusal>,
}

/// Cuts `dag`, which has no dead code, into kernels.
pub(crate) fn partition(dag: &Dag, policy: Policy) -> Result<Partition, GraphError> {
    groups::partition(dag, &storage::stored_nodes(dag, policy), policy)
}

/// Whether `id` takes a buffer wherever it is read.
fn is_in_memory(dag: &Dag, id: NodeId) -> bool {
    dag[id].op.class() == pleach_graph::OpClass::Source && dag[id].as_scalar().is_none()
}

fn nominal(dim: &Dim) -> f64 {
    dim.evaluate_with(&mut |_| Some(NOMINAL_SIZE)).expect("every name has a value") as f64
}
