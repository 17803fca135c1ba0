//! What makes the random numbers of one node differ from another's, and from one trip to the next.

use std::cell::{Cell, RefCell};

use pleach_graph::{DType, Graph, Random, Value};

/// An odd number with no pattern in its bits, so that small counters give keys far apart.
const KEY_STEP: i64 = 0x5851_f42d_4c95_7f2d;

#[derive(Default)]
pub struct Draws<'g> {
    /// That of the runs, if there is one, and then the trip of each loop that the import is in.
    counters: RefCell<Vec<Value<'g>>>,
    /// How many nodes have had no seed.
    unseeded: Cell<u64>,
}

impl<'g> Draws<'g> {
    /// Has the nodes that `translate` adds draw anew for each value of the integer `counter`.
    pub fn counting<T>(&self, counter: Option<Value<'g>>, translate: impl FnOnce() -> T) -> T {
        let depth = self.counters.borrow().len();
        self.counters.borrow_mut().extend(counter);
        let outcome = translate();
        self.counters.borrow_mut().truncate(depth);
        outcome
    }

    /// The numbers of a node. The innermost counter is theirs, and the others change their key.
    pub fn source(&self, graph: &'g Graph, seed: Option<u64>) -> Random<'g> {
        let seed = seed.unwrap_or_else(|| !self.unseeded.replace(self.unseeded.get() + 1));
        let mut counters = self.counters.borrow().clone();
        let counter = counters.pop().unwrap_or_else(|| graph.size(0));
        let step =
            |key: Value<'g>, outer: Value<'g>| (key * KEY_STEP + outer.cast(DType::U64)) * KEY_STEP;
        Random::new(counters.into_iter().fold(graph.scalar(DType::U64, seed), step), counter)
    }
}
