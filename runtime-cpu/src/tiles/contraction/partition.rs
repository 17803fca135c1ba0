//! How a product is cut into tasks.
//!
//! A *patch* is a block of one batch's result, small enough for its sums to stay in the second-level
//! cache. Its depth is taken in *slices*, of which a panel stays close at hand; adding up
//! slices also keeps long sums accurate. With too few patches for the threads, the slices are shared
//! out too, in *splits*.

use std::ops::Range;

use pleach_graph::{Dim, GraphError, Sizes};
use pleach_kernel::{Kernel, Role};

use super::parts::Parts;
use super::vector::per_line;
use crate::tiles::layout::Patch;

// The unit of cost is a multiply-add over a panel's width, which takes about a cycle.

/// What a panel costs more if it is left by itself, where tiles take two.
const ODD_PANEL_COST: f64 = 0.3;
/// Fetching an element of the left-hand factor from a far cache.
const LEFT_COST: f64 = 0.15;
/// Fetching an element of the right-hand factor.
const RIGHT_COST: f64 = 0.3;
/// Copying an element of either, which nothing overlaps with.
const COPY_COST: f64 = 1.0;
/// Waiting for the start of a right-hand row, before the processor has learnt to fetch the rest.
const ROW_COST: f64 = 100.0;
/// Setting up and finishing a patch.
const PATCH_COST: f64 = 300.0;
/// Handing work to other threads, and moving its results between their caches.
const HANDOVER_COST: f64 = 6000.0;
/// The least that a task should cost, so that claiming it does not show.
const TASK_COST: f64 = 4000.0;
/// The part of a patch by which one thread may finish after the others.
const STRAGGLING: f64 = 0.5;

/// The sizes of a product.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extents {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

/// The most rows and columns in a patch, and depths in a slice and in a split, and the units that
/// rows and columns come in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub split: usize,
    pub row_unit: usize,
    pub column_unit: usize,
    /// Whether tiles take two such units at a time.
    pub takes_pairs: bool,
    /// Whether each patch copies its part of the left-hand factor, and of the right-hand one.
    pub copies: [bool; 2],
    /// Whether the right-hand factor is read a part of a row at a time.
    pub reads_rows: bool,
}

/// The depth, cut so that each slice is whole runs or a part of one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slices {
    parts: Parts,
    /// `parts` covers this much, and is repeated over the depth.
    period: usize,
    pub count: usize,
}

/// A product, cut up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Partition {
    pub rows: Parts,
    pub columns: Parts,
    pub slices: Slices,
    /// The slices of each split. There is one split even if there are no slices.
    splits: Parts,
    pub patches: usize,
    pub tasks: Parts,
    /// Whether neighbouring patches share their rows, rather than their columns.
    by_rows: bool,
}

impl Extents {
    /// Those of `kernel`, in order, with the axes of these roles as its rows and columns.
    pub fn of(kernel: &Kernel, [rows, columns]: [Role; 2]) -> [Dim; 4] {
        [Role::Batch, rows, columns, Role::Depth].map(|role| kernel.extent(role))
    }

    pub fn at(dims: &[Dim; 4], sizes: &Sizes) -> Result<Self, GraphError> {
        let [batches, rows, columns, depth] = dims.each_ref().map(|dim| sizes.size(dim));
        Ok(Self { batches: batches?, rows: rows?, columns: columns?, depth: depth? })
    }

    /// Those of the transposed product, if it `is_swapped`.
    pub fn swapped_if(self, is_swapped: bool) -> Self {
        if is_swapped { Self { rows: self.columns, columns: self.rows, ..self } } else { self }
    }
}

/// Shares out `pieces` that each have this cost.
pub(super) fn tasks_for(pieces: usize, each: f64, threads: usize) -> Parts {
    let spared = pieces as f64 * each * (1.0 - 1.0 / threads as f64);
    let together = if spared > HANDOVER_COST { (TASK_COST / each).ceil() as usize } else { pieces };
    Parts::of_at_most(pieces, together, 1)
}

impl Slices {
    fn new(depth: usize, run: Option<usize>, most: usize) -> Self {
        let least = most.min(per_line::<f32>());
        let (period, unit) = match run {
            Some(run) if run > most => (run, least),
            Some(run) => (depth, run.max(1)),
            None => (depth, least),
        };
        let parts = Parts::of_at_most(period, most, unit);
        Self { parts, period, count: depth / period.max(1) * parts.count }
    }

    #[inline]
    pub fn get(&self, slice: usize) -> Range<usize> {
        let base = slice / self.parts.count * self.period;
        let part = self.parts.get(slice % self.parts.count);
        base + part.start..base + part.end
    }

    pub fn largest(&self) -> usize {
        self.parts.largest()
    }
}

impl Partition {
    /// The cheapest cut by a rough model. `run` is that of the left-hand factor, if it has several.
    pub fn new(extents: Extents, run: Option<usize>, limits: Limits, threads: usize) -> Self {
        let Extents { batches, rows, columns, depth } = extents;
        let slices = Slices::new(depth, run, limits.depth);
        let [left, right] = limits.copies.map(|copies| if copies { COPY_COST } else { 0.0 });
        let restart = if limits.reads_rows { ROW_COST } else { 0.0 };
        let cost = |rows: &Parts, columns: &Parts| {
            let panels = columns.largest().div_ceil(limits.column_unit);
            let odd = if limits.takes_pairs && panels % 2 == 1 { ODD_PANEL_COST } else { 0.0 };
            let [rows, columns, panels] =
                [rows.largest(), columns.largest(), panels].map(|n| n as f64);
            let per_depth =
                rows * (panels + odd) + rows * (LEFT_COST + left) + columns * (RIGHT_COST + right);
            (per_depth + restart) * depth as f64 + PATCH_COST
        };
        let cuts = |length, most, unit| {
            let fewest = Parts::of_at_most(length, most, unit).count;
            let finest = (fewest + 4 * threads).min(usize::div_ceil(length, unit)).max(fewest);
            (fewest..=finest).map(move |count| Parts::new(length, count, unit))
        };
        let fewest_splits = depth.div_ceil(limits.split).clamp(1, slices.count.max(1));
        let mut best: Option<(f64, Self)> = None;
        for row_parts in cuts(rows, limits.rows, limits.row_unit) {
            for column_parts in cuts(columns, limits.columns, limits.column_unit) {
                let patches = batches * row_parts.count * column_parts.count;
                let each = cost(&row_parts, &column_parts);
                let alone = (patches as f64 * each, fewest_splits, 1);
                let shared = |splits: usize| {
                    let (pieces, each) = (patches * splits, each / splits as f64);
                    let turns = pieces.div_ceil(threads) as f64 + STRAGGLING;
                    let gathering =
                        (row_parts.largest() * column_parts.largest()) as f64 * RIGHT_COST;
                    let gathering =
                        if splits > 1 { HANDOVER_COST + splits as f64 * gathering } else { 0.0 };
                    let tasks = pieces.div_ceil((TASK_COST / each).ceil() as usize);
                    (turns * each + HANDOVER_COST + gathering, splits, tasks)
                };
                let among = |pieces: usize| {
                    shared((pieces / patches.max(1)).clamp(fewest_splits, slices.count.max(1)))
                };
                // More splits even out the threads' work, and unlike more patches waste no reading.
                let finest =
                    if limits.copies[1] || limits.reads_rows { 4 * threads } else { threads };
                for (time, splits, tasks) in [alone, among(1), among(threads), among(finest)] {
                    if best.is_none_or(|(least, _)| time < least) {
                        let partition = Self {
                            rows: row_parts,
                            columns: column_parts,
                            slices,
                            splits: Parts::new(slices.count, splits, 1),
                            patches,
                            tasks: Parts::new(patches * splits, tasks, 1),
                            by_rows: rows >= columns,
                        };
                        best = Some((time, partition));
                    }
                }
            }
        }
        best.expect("every length has a cut").1
    }

    pub fn splits(&self) -> usize {
        self.splits.count.max(1)
    }

    /// The depths of each slice in a split.
    #[inline]
    pub fn slices_of(&self, split: usize) -> impl Iterator<Item = Range<usize>> {
        self.splits.get(split).map(|slice| self.slices.get(slice))
    }

    #[inline]
    pub fn patch(&self, patch: usize) -> Patch {
        let (down, across) = (self.rows.count, self.columns.count);
        let (batch, at) = (patch / (down * across), patch % (down * across));
        let (row, column) =
            if self.by_rows { (at / across, at % across) } else { (at % down, at / down) };
        Patch { batch, rows: self.rows.get(row), columns: self.columns.get(column) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits {
        rows: 144,
        columns: 256,
        depth: 256,
        split: usize::MAX,
        row_unit: 6,
        column_unit: 16,
        takes_pairs: false,
        copies: [false; 2],
        reads_rows: false,
    };

    fn partition([rows, columns, depth]: [usize; 3], threads: usize) -> Partition {
        Partition::new(Extents { batches: 1, rows, columns, depth }, None, LIMITS, threads)
    }

    #[test]
    fn small_products_stay_on_one_thread() {
        assert_eq!(partition([1, 256, 64], 16).tasks.count, 1);
    }

    #[test]
    fn panels_stay_in_pairs_where_tiles_take_two() {
        let limits = Limits { column_unit: 32, takes_pairs: true, depth: 1024, ..LIMITS };
        let extents = Extents { batches: 1, rows: 128, columns: 768, depth: 768 };
        let columns = Partition::new(extents, None, limits, 2).columns;
        assert!(columns.iter().all(|part| part.len() % 64 == 0), "{columns:?}");
    }

    #[test]
    fn every_thread_gets_work() {
        for sizes in [[128, 384, 384], [49, 512, 4608], [1, 576, 1536], [8, 8, 1 << 20]] {
            assert!(partition(sizes, 16).tasks.count >= 12, "{sizes:?}");
        }
    }

    #[test]
    fn copied_factors_with_a_long_depth_are_shared_out_by_depth() {
        let limits = Limits { rows: 576, copies: [true; 2], reads_rows: true, ..LIMITS };
        let partition = Partition::new(
            Extents { batches: 1, rows: 150, columns: 17, depth: 3072 },
            None,
            limits,
            3,
        );
        assert_eq!((partition.patches, partition.splits()), (1, 12));
    }

    #[test]
    fn no_split_is_deeper_than_its_limit_even_on_one_thread() {
        let extents = Extents { batches: 1, rows: 1, columns: 40, depth: 5000 };
        assert_eq!(Partition::new(extents, None, Limits { split: 1024, ..LIMITS }, 1).splits(), 5);
    }

    #[test]
    fn slices_respect_runs() {
        let slices = |run| {
            let slices = Slices::new(3 * run, Some(run), 256);
            (0..slices.count).map(|slice| slices.get(slice)).collect::<Vec<_>>()
        };
        assert_eq!(slices(100), [0..200, 200..300]);
        assert_eq!(slices(320)[1..3], [160..320, 320..480]);
    }
}
