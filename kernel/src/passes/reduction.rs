//! Split reductions. The reduced positions are shared out in *chunks*, which run side by side.
//!
//! For each stage of reductions, a chunked pass leaves a *partial* result for each chunk. Those are
//! then combined into *totals*, which later passes load. No float is added atomically, so every run
//! gives the same bits.

use pleach_graph::{Dim, ReduceOp};

use super::{Array, MultiPass, Pass};
use crate::{Axis, Extent, Index, Inst, Kernel, Role, Store, Value};

/// When a split reduction makes its kernel's stores. A *full* store is one that varies with a
/// reduced axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// Each full store is made by the first chunked pass that can, so inputs are read least often.
    /// Totals have passes of their own, which suits a device whose launches cost nothing.
    Early,
    /// The last stage's totals make the other stores, and a map after it the full ones. Each stage
    /// is then two launches.
    Late,
}

struct Reduction {
    value: Value,
    op: ReduceOp,
    stage: usize,
    partials: Array,
    totals: Array,
}

struct Split {
    /// Without dead code.
    kernel: Kernel,
    chunks: Dim,
    /// By stage.
    reductions: Vec<Reduction>,
    stages: usize,
    /// The row-major position over the parallel axes, and how many there are.
    row: Index,
    rows: Dim,
    /// A reduced axis whose positions each have partial results of their own.
    beside: Option<Axis>,
}

/// What the reductions of a pass write.
#[derive(Clone, Copy, PartialEq)]
enum Results {
    Partials,
    Totals,
    /// They find the totals, but only the pass's own stores need them.
    Nothing,
}

impl Kernel {
    /// This map-reduce in so many `chunks`. The axis that selects one has [`Role::Batch`].
    pub fn split_reduction(&self, chunks: &Dim, stores: Stores) -> MultiPass {
        self.split_beside(chunks, stores, None)
    }

    /// The same, with the axis `beside` the chunks parallel in chunked passes. It needs early stores.
    pub(super) fn split_beside(
        &self,
        chunks: &Dim,
        stores: Stores,
        beside: Option<Axis>,
    ) -> MultiPass {
        let (kernel, mut split) = (self.pruned(), MultiPass::default());
        let width = kernel.positions(beside.into_iter().collect());
        let (stages, parallel) = (kernel.stages(), kernel.axes_of(Role::Parallel));
        let (row, rows) = (kernel.flat_index(parallel), kernel.positions(parallel));
        let mut found =
            Vec::from_iter(kernel.body.iter().filter_map(|(value, inst)| match *inst {
                Inst::Reduce(op, _) => Some((stages[value.index()] - 1, value, op)),
                _ => None,
            }));
        found.sort_by_key(|&(stage, ..)| stage);
        let reductions = Vec::from_iter(found.into_iter().map(|(stage, value, op)| {
            let [partials, totals] = [&rows * chunks * &width, rows.clone()]
                .map(|elements| split.add_array(kernel.body.ty(value), elements));
            Reduction { value, op, stage, partials, totals }
        }));
        let stages = reductions.last().map_or(0, |last| last.stage + 1);
        let builder =
            Split { kernel, chunks: chunks.clone(), reductions, stages, row, rows, beside };
        split.passes = if stores == Stores::Early { builder.early() } else { builder.late() };
        split.passes.retain(|pass| !pass.kernel.stores.is_empty());
        split
    }
}

impl Split {
    fn early(&self) -> Vec<Pass> {
        let (ready, mut passes) = (self.kernel.stages(), Vec::new());
        for stage in 0..=self.stages {
            let is_due = |store: &Store| self.is_full(store) && ready[store.value.index()] == stage;
            passes.push(self.chunked(stage, is_due));
            let ended = self.reductions.iter().filter(|reduction| reduction.stage == stage);
            passes.extend(ended.map(|reduction| self.total(reduction)));
        }
        passes.push(self.by_rows(self.stages, Results::Nothing, |store| !self.is_full(store)));
        passes
    }

    fn late(&self) -> Vec<Pass> {
        let has_full = self.kernel.stores.iter().any(|store| self.is_full(store));
        let mut passes = Vec::new();
        for stage in 0..self.stages {
            let is_last = stage + 1 == self.stages;
            let results = if is_last && !has_full { Results::Nothing } else { Results::Totals };
            passes.push(self.chunked(stage, |_| false));
            passes.push(self.by_rows(stage, results, |store| is_last && !self.is_full(store)));
        }
        let is_left = |store: &Store| self.is_full(store) || self.stages == 0;
        let mut map = self.pass(self.stages, Results::Nothing, is_left);
        map.kernel.axes.iter_mut().for_each(|axis| axis.role = Role::Parallel);
        passes.push(map);
        passes
    }

    fn is_full(&self, store: &Store) -> bool {
        store.index.axes(&self.kernel.dependence()).meets(self.kernel.axes_of(Role::Reduced))
    }

    /// The pass that leaves the partial results of `stage`.
    fn chunked(&self, stage: usize, makes: impl Fn(&Store) -> bool) -> Pass {
        let mut pass = self.pass(stage, Results::Partials, makes);
        pass.kernel.axes.push(Extent { size: self.chunks.clone(), role: Role::Batch });
        if let Some(beside) = self.beside {
            pass.kernel.axes[beside.0].role = Role::Parallel;
        }
        Pass { chunked: true, ..pass }
    }

    /// A pass that reduces over the chunks of `stage`, and not over the kernel's own axes.
    fn by_rows(&self, stage: usize, results: Results, makes: impl Fn(&Store) -> bool) -> Pass {
        let mut pass = self.pass(stage, results, makes);
        for axis in self.kernel.axes_of(Role::Reduced).iter() {
            pass.kernel.axes[axis.0].size = Dim::ONE;
        }
        let size = if stage < self.stages { self.chunks.clone() } else { Dim::ONE };
        pass.kernel.axes.push(Extent { size, role: Role::Reduced });
        pass
    }

    /// The pass that only combines the partial results of `reduction`.
    fn total(&self, Reduction { op, partials, totals, .. }: &Reduction) -> Pass {
        let mut pass = Pass::from(Kernel::empty(vec![
            Extent { size: self.chunks.clone(), role: Role::Reduced },
            Extent { size: self.rows.clone(), role: Role::Parallel },
        ]));
        let (chunk, row) = (Index::from(Axis(0)), Index::from(Axis(1)));
        let mut index = chunk * &self.rows + row.clone();
        if let Some(beside) = self.beside {
            let extent = &self.kernel.axes[beside.0];
            pass.kernel.axes.push(extent.clone());
            index = index * &extent.size + Axis(2).into();
        }
        let partial = pass.read(partials, index);
        let partial = pass.kernel.body.push(partial);
        let total = pass.kernel.body.push(Inst::Reduce(*op, partial));
        pass.write(totals, row, total);
        pass
    }

    /// The kernel at `stage`, with the stores that it `makes`. It loads the totals of earlier stages.
    fn pass(&self, stage: usize, results: Results, makes: impl Fn(&Store) -> bool) -> Pass {
        let partial = Index::from(Axis(self.kernel.axes.len())) * &self.rows + self.row.clone();
        let beside = self.beside.into_iter().collect();
        let partial = partial * self.kernel.positions(beside) + self.kernel.flat_index(beside);
        let mut pass = Pass::from(self.kernel.clone());
        let mut loads = vec![None; self.kernel.body.len()];
        for own in self.reductions.iter().filter(|own| own.stage <= stage) {
            let load = if own.stage < stage {
                Some(pass.read(&own.totals, self.row.clone()))
            } else {
                (results != Results::Partials).then(|| pass.read(&own.partials, partial.clone()))
            };
            loads[own.value.index()] = Some((own, load));
        }
        // With no dead code, the rewrite meets every value in order.
        let (mut loads, mut found) = (loads.into_iter(), Vec::new());
        pass.kernel = pass.kernel.rewrite(|body, inst| {
            let Some((own, load)) = loads.next().flatten() else { return body.push(inst) };
            let value = match load.map(|load| body.push(load)) {
                Some(total) if own.stage < stage => return total,
                Some(partial) => body.push(Inst::Reduce(own.op, partial)),
                None => body.push(inst),
            };
            found.push((own, value));
            value
        });
        let mut is_made = self.kernel.stores.iter().map(makes);
        pass.kernel.stores.retain(|_| is_made.next() == Some(true));
        for (own, value) in found {
            match results {
                Results::Partials => pass.write(&own.partials, partial.clone(), value),
                Results::Totals => pass.write(&own.totals, self.row.clone(), value),
                Results::Nothing => {}
            }
        }
        pass.kernel = pass.kernel.pruned();
        pass
    }
}
