//! How a large shape relates to a small one that has some of its axes at size 1.

use pleach_graph::{Dag, Dim, NodeId, Op, Shape};
use smallvec::SmallVec;

/// Reductions over this many elements or fewer are unrolled, as if written elementwise.
const SHORT_REDUCTION: i64 = 4;

/// The large shape as alternating runs of kept and collapsed axes. A reduction and the broadcast
/// that undoes it have the same spread, however the two are reshaped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spread(SmallVec<[Run; 3]>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Run {
    size: Dim,
    collapsed: bool,
}

impl Spread {
    /// `small` must broadcast to `large`.
    pub(crate) fn between(large: &Shape, small: &Shape) -> Self {
        let missing = std::iter::repeat_n(&Dim::ONE, large.len() - small.len());
        let mut runs = SmallVec::<[Run; 3]>::new();
        for (size, kept) in large.iter().zip(missing.chain(small.iter())) {
            let collapsed = size != kept;
            match runs.last_mut() {
                _ if *size == Dim::ONE => {}
                Some(run) if run.collapsed == collapsed => run.size = &run.size * size,
                _ => runs.push(Run { size: size.clone(), collapsed }),
            }
        }
        Self(runs)
    }

    /// That of the reduce node `id`.
    pub(crate) fn of_reduction(dag: &Dag, id: NodeId) -> Self {
        Self::between(&dag[dag[id].args[0]].ty.shape, &dag[id].ty.shape)
    }

    /// The elements of the small shape.
    pub(crate) fn kept(&self) -> Dim {
        self.0.iter().filter(|run| !run.collapsed).map(|run| &run.size).product()
    }

    /// The elements of the large shape for each of the small one.
    pub(crate) fn collapsed(&self) -> Dim {
        self.0.iter().filter(|run| run.collapsed).map(|run| &run.size).product()
    }
}

/// Whether `id` is a reduction that is short enough to unroll.
pub(crate) fn is_short_reduction(dag: &Dag, id: NodeId) -> bool {
    matches!(dag[id].op, Op::Reduce { .. })
        && Spread::of_reduction(dag, id).collapsed().known().is_some_and(|n| n <= SHORT_REDUCTION)
}
