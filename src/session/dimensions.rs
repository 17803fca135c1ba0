//! Named dimensions that are set by themselves, with no tensor to have them.

use super::{Session, Value};
use crate::Error;

impl Session {
    /// Gives a named dimension its size, for all the steps that follow.
    ///
    /// State that was given no value starts as zeros of that size, and an input that the graph has
    /// only for its shape needs no value any more. Any other input must agree at the next step.
    pub fn set_dimension(&mut self, name: &str, size: usize) -> Result<(), Error> {
        self.take_back()?;
        let (interface, mut dimensions) = (self.program.interface(), self.dimensions.clone());
        interface.refuse_unknown(name, &[])?;
        dimensions.set(name, i64::try_from(size).unwrap_or(i64::MAX));
        interface.ranges.check(&dimensions)?;
        (self.dimensions, self.request) = (dimensions, None);
        self.forget_shapes();
        Ok(())
    }

    /// Whether the input at `position` can do without a value.
    pub(super) fn starts_as_zeros(&self, position: usize) -> bool {
        self.program.interface().states.contains(&position) || self.is_only_a_shape(position)
    }

    /// Drops the inputs that stand for dimensions that were set, so that they follow the sizes.
    pub(super) fn forget_shapes(&mut self) {
        for position in 0..self.values.len() {
            if self.is_only_a_shape(position) {
                self.values[position] = Value::Unset;
            }
        }
    }

    fn is_only_a_shape(&self, position: usize) -> bool {
        let interface = self.program.interface();
        let mut names = interface.inputs[position].shape.iter().flat_map(|size| size.names());
        interface.unread.contains(&position)
            && names.any(|name| self.dimensions.get(&name).is_some())
    }
}
