//! The names of constants, and the exchange of constants for inputs.

use std::sync::Arc;

use indexmap::IndexMap;

use crate::{Dag, NodeId, Op, Tensor};

impl Dag {
    /// The constants that have names, in the order in which they were given them.
    pub fn constants(&self) -> &IndexMap<Arc<str>, NodeId> {
        &self.constants
    }

    /// Gives the constants that `moved` finds here the names that they have in `other`, if those
    /// are free.
    pub fn copy_names(&mut self, other: &Self, moved: impl Fn(NodeId) -> Option<NodeId>) {
        for (name, &id) in &other.constants {
            _ = moved(id).map(|id| self.name_constant(id, name));
        }
    }

    pub(crate) fn constant_name(&self, id: NodeId) -> Option<&str> {
        self.constants.iter().find(|(_, own)| **own == id).map(|(name, _)| &**name)
    }

    /// The input or constant called `name`.
    pub(crate) fn source(&self, name: &str) -> Option<NodeId> {
        self.inputs.get(name).or(self.constants.get(name)).copied()
    }

    /// Names the constant `id`, which has no name yet.
    pub(crate) fn name_constant(&mut self, id: NodeId, name: &str) -> Result<(), String> {
        match self[id].op {
            _ if self.source(name).is_some() => return Err(format!("{name:?} is taken")),
            Op::Constant(_) => self.constants.insert(name.into(), id),
            ref op => return Err(format!("the result of {} is no constant", op.name())),
        };
        Ok(())
    }

    pub(crate) fn unname_constant(&mut self, id: NodeId) {
        self.constants.retain(|_, own| *own != id);
    }

    /// Makes the constant called `name` an input, and gives what it held.
    pub(crate) fn constant_to_input(&mut self, name: &str) -> Option<Tensor> {
        let (name, id) = self.constants.shift_remove_entry(name)?;
        let place = self.inputs.partition_point(|_, &other| other < id);
        self.inputs.shift_insert(place, name.clone(), id);
        let node = &mut self.nodes[id.index()];
        match std::mem::replace(&mut node.op, Op::Input { name, ty: node.ty.clone() }) {
            Op::Constant(tensor) => Some(tensor),
            _ => unreachable!("only constants are named"),
        }
    }

    /// Makes the input or constant called `name` a constant that holds `tensor`.
    pub(crate) fn set_constant(&mut self, name: &str, tensor: Tensor) -> Result<(), String> {
        let id = self.source(name).ok_or(format!("there is no input or constant {name:?}"))?;
        if self[id].ty != tensor.ty() {
            return Err(format!("{name:?} is {}, not {}", self[id].ty, tensor.ty()));
        }
        self.nodes[id.index()].op = Op::Constant(tensor);
        self.updates.retain(|update| update.state != id);
        self.inputs.shift_remove(name);
        self.constants.insert(name.into(), id);
        Ok(())
    }
}
