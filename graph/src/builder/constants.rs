//! Named constants: weights that can be found, swapped and trained.

use super::{Graph, Value};
use crate::Tensor;

impl Graph {
    /// A constant with a name, which no input or other constant has.
    #[track_caller]
    pub fn named_constant(&self, name: &str, tensor: impl Into<Tensor>) -> Value<'_> {
        let constant = self.constant(tensor);
        let named = self.dag.borrow_mut().name_constant(constant.id, name);
        named.map_or_else(|problem| self.fail("constant", problem), |()| constant)
    }

    /// The named constants. An imported model's are its initializers.
    pub fn constants(&self) -> Vec<(String, Value<'_>)> {
        self.dag.borrow().constants().iter().map(|port| self.named(port)).collect()
    }

    /// The constant called `name`.
    pub fn find_constant(&self, name: &str) -> Option<Value<'_>> {
        self.dag.borrow().constants().get(name).map(|&id| self.value(id))
    }

    /// Turns the constant called `name` into an input of that name, and gives what it held. Its
    /// [`Value`] stays the same, and an [`update`](Self::update) makes it state.
    pub fn constant_to_input(&self, name: &str) -> Option<Tensor> {
        self.dag.borrow_mut().constant_to_input(name)
    }

    /// Makes the constant, input or state called `name` a constant that holds `tensor`, which must
    /// have its type. A state's update is dropped.
    #[track_caller]
    pub fn set_constant(&self, name: &str, tensor: impl Into<Tensor>) {
        let set = self.dag.borrow_mut().set_constant(name, tensor.into());
        if let Err(problem) = set {
            _ = self.fail("set_constant", problem);
        }
    }
}

impl Value<'_> {
    /// Gives a constant a name, in place of any that it had.
    #[track_caller]
    pub fn named(self, name: &str) -> Self {
        self.graph.dag.borrow_mut().unname_constant(self.id);
        let named = self.graph.dag.borrow_mut().name_constant(self.id, name);
        named.map_or_else(|problem| self.graph.fail("constant", problem), |()| self)
    }
}
