//! A serial kernel seen as a scatter, whose updates need not be made one after another.

use pleach_graph::{Dim, ReduceOp};

use crate::{Index, Kernel, Role, Term, Value};

/// Each serial position updates one row of the first output, whose columns are the parallel positions.
#[derive(Clone, Debug)]
pub struct Scatter {
    /// Which row, as an `I32`. It varies with the serial axes alone.
    pub target: Value,
    /// How many rows there are.
    pub targets: Dim,
    /// What is written.
    pub update: Value,
    /// How it is combined with what is there.
    pub combine: Option<ReduceOp>,
}

impl Kernel {
    /// The kernel as a scatter, if it is one of several updates.
    pub fn as_scatter(&self) -> Option<Scatter> {
        let [store] = &self.stores[..] else { return None };
        let (term @ Term::Value(target, targets), _) = store.index.terms().last()? else {
            return None;
        };
        let row = Index::from(term.clone()) * self.extent(Role::Parallel);
        let is_by_rows = store.index == row + self.flat_index_over(&[Role::Parallel]);
        (is_by_rows && !self.axes_of(Role::Serial).is_empty()).then(|| Scatter {
            target: *target,
            targets: targets.clone(),
            update: store.value,
            combine: store.combine,
        })
    }
}
