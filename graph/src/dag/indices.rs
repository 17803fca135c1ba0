//! The ops that take indices, and the indices that are in range for each.

use crate::{Dag, Dim, NodeId, Op};

/// A gather, scatter or slice update.
pub struct IndexUse {
    /// The op's node.
    pub node: NodeId,
    /// Its indices, or its start.
    pub indices: NodeId,
    /// The size of the axis.
    pub room: Dim,
    /// For a slice update, the size of the slice.
    pub length: Option<Dim>,
}

impl IndexUse {
    /// The least index that is in range, and one more than the greatest.
    pub fn range(&self) -> [Dim; 2] {
        match &self.length {
            Some(length) => [Dim::ZERO, &self.room - length + 1],
            None => [Dim::ZERO - &self.room, self.room.clone()],
        }
    }
}

impl Dag {
    /// Its ops that take indices, in order.
    pub fn index_uses(&self) -> impl Iterator<Item = IndexUse> {
        self.nodes().filter_map(|(id, node)| {
            let size = |arg: usize, axis: usize| self[node.args[arg]].ty.shape[axis].clone();
            let (indices, room, length) = match node.op {
                Op::Gather { axis } => (node.args[1], size(0, axis), None),
                Op::Scatter { .. } => (node.args[1], size(0, 0), None),
                Op::UpdateSlice { axis } => (node.args[2], size(0, axis), Some(size(1, axis))),
                _ => return None,
            };
            Some(IndexUse { node: id, indices, room, length })
        })
    }
}
