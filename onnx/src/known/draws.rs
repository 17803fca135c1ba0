//! What makes the random numbers of one node differ from another's, and from one run or trip to the next.

use std::cell::{Cell, RefCell};

use pleach_graph::{DType, Graph, Random, Value};

/// An odd number with no pattern in its bits, so that small counters give keys far apart.
const KEY_STEP: i64 = 0x5851_f42d_4c95_7f2d;

/// What a session's step adds to the random state, to stay clear of the sessions that start after it.
const SESSION_STEP: u32 = 0x9e37_79b9;

#[derive(Default)]
pub struct Draws<'g> {
    /// The graph's [random state](Random::STATE), if it has one.
    state: Cell<Option<Value<'g>>>,
    /// The trip of each loop that the import is in.
    trips: RefCell<Vec<Value<'g>>>,
    /// How many nodes have had no seed.
    unseeded: Cell<u64>,
    has_drawn: Cell<bool>,
}

impl<'g> Draws<'g> {
    /// Gives `graph` a random state. That cannot wait for the first node that draws, which may be in a body.
    pub fn declare_state(&self, graph: &'g Graph) {
        let state = graph.state(Random::STATE, DType::U32, [2]);
        graph.update(state, state + SESSION_STEP);
        self.state.set(Some(state));
    }

    pub fn lacks_state(&self) -> bool {
        self.has_drawn.get() && self.state.get().is_none()
    }

    /// Has the nodes that `translate` adds draw anew for each value of the integer `trip`.
    pub fn counting<T>(&self, trip: Option<Value<'g>>, translate: impl FnOnce() -> T) -> T {
        let depth = self.trips.borrow().len();
        self.trips.borrow_mut().extend(trip);
        let outcome = translate();
        self.trips.borrow_mut().truncate(depth);
        outcome
    }

    /// The numbers of a node. The innermost counter is theirs, and the others change their key.
    pub fn source(&self, graph: &'g Graph, seed: Option<u64>) -> Random<'g> {
        self.has_drawn.set(true);
        let counter = |state: Value<'g>| state.slice(0, usize::from(seed.is_none()), 1).squeeze(0);
        let run = self.state.get().map_or_else(|| graph.size(0), counter);
        let (mut offset, mut counter) = (graph.scalar(DType::U64, 0), run);
        for &trip in self.trips.borrow().iter() {
            (offset, counter) = ((offset + counter.cast(DType::U64)) * KEY_STEP, trip);
        }
        let seed = seed.unwrap_or_else(|| !self.unseeded.replace(self.unseeded.get() + 1));
        Random::new(graph.scalar(DType::U64, seed) + offset, counter)
    }
}
