//! Runs a product at known sizes: each patch's sums, slice by slice, and then its epilogue. A tall
//! patch goes through each slice in *bands* of rows.

use std::ops::AddAssign;
use std::sync::Arc;

use pleach_graph::Sizes;

use super::BAND;
use super::access::{Affine, Window};
use super::footprint::Footprint;
use super::kernels::TileKernel;
use super::micro::Micro;
use super::partition::Partition;
use super::parts::Parts;
use super::reader::Reader;
use super::scratch::Room;
use crate::extremes::Extremes;
use crate::launch::{Call, Needs, Prepared, Worker};
use crate::tiles::layout::{Grid, Patch, Sums};
use crate::tiles::map::BoundTileMap;

pub(super) struct Product<K: TileKernel> {
    pub micro: Micro,
    pub partition: Partition,
    pub left: Reader<K::Operand>,
    pub right: Reader<K::Operand>,
    pub epilogue: BoundTileMap,
    pub footprint: Footprint<isize>,
    /// Where patches of whole panels are summed, with no need of the epilogue.
    pub output: Option<Affine<isize>>,
    pub sums: Room,
    pub scratch_bytes: usize,
}

impl<K: TileKernel> Prepared for Product<K> {
    fn needs(&self) -> Needs {
        let splits = self.partition.splits();
        let grids = if splits > 1 { self.partition.patches.saturating_mul(splits) } else { 0 };
        Needs {
            shared: grids.saturating_mul(self.sums.bytes),
            per_worker: self.scratch_bytes,
            workspace: self
                .left
                .workspace()
                .max(self.right.workspace())
                .max(self.epilogue.workspace()),
        }
    }

    fn watch(&mut self, output: usize, sizes: &Sizes, extremes: &Arc<Extremes>) -> bool {
        self.output = None;
        self.epilogue.watch(output, sizes, extremes)
    }

    unsafe fn run(&self, call: &Call) {
        let Self { partition, .. } = self;
        let splits = partition.splits();
        if splits == 1 {
            call.parallel(partition.tasks.count, |task, worker| {
                let sums = self.sums.grid(worker.scratch);
                for patch in partition.tasks.get(task).map(|patch| partition.patch(patch)) {
                    let is_whole = patch.columns.len().is_multiple_of(self.micro.width);
                    let output = self.output.as_ref().filter(|_| is_whole);
                    // SAFETY: the sums are in this worker's scratch or are the patch itself, and
                    // patches do not overlap.
                    unsafe {
                        if let Some(output) = output {
                            let corner = [patch.batch, patch.rows.start, patch.columns.start];
                            self.multiply(
                                call,
                                worker,
                                &patch,
                                0,
                                output.grid(call.output(0).cast(), corner),
                            );
                        } else {
                            self.multiply(call, worker, &patch, 0, sums);
                            self.epilogue.run(call, worker, patch, sums);
                        }
                    }
                }
            });
            return;
        }
        call.parallel(partition.tasks.count, |task, worker| {
            for piece in partition.tasks.get(task) {
                let (patch, sums) =
                    (partition.patch(piece / splits), self.partial_sums(call, piece));
                // SAFETY: each piece has sums of its own.
                unsafe { self.multiply(call, worker, &patch, piece % splits, sums) };
            }
        });
        call.parallel(partition.patches, |index, worker| {
            let (patch, sums) = (partition.patch(index), self.partial_sums(call, index * splits));
            for split in 1..splits {
                // SAFETY: these are two of this patch's pieces, all of which are written.
                unsafe { add(sums, self.partial_sums(call, index * splits + split), &patch) };
            }
            // SAFETY: the sums are whole, and patches do not overlap.
            unsafe { self.epilogue.run(call, worker, patch, sums) };
        });
    }
}

impl<K: TileKernel> Product<K> {
    fn partial_sums(&self, call: &Call, piece: usize) -> Grid<K::Sum> {
        self.sums.nth_grid(call.shared, piece)
    }

    /// # Safety
    /// `call` must be this launch's, and `sums` this thread's own, with room for the patch in whole panels.
    unsafe fn multiply(
        &self,
        call: &Call,
        worker: &Worker,
        patch: &Patch,
        split: usize,
        sums: Grid<K::Sum>,
    ) {
        let mut accumulates = false;
        let mut slices = self.partition.slices_of(split).peekable();
        while let Some(depths) = slices.next() {
            let is_last = slices.peek().is_none() && self.partition.splits() == 1;
            let window = |lines| Window { batch: patch.batch, lines, depths: depths.clone() };
            // SAFETY: the readers were made for this partition's patches and slices.
            unsafe {
                let right = self.right.right(call, worker, &window(patch.columns.clone()));
                for band in Parts::of_at_most(patch.rows.len(), BAND, self.micro.height).iter() {
                    let rows = patch.rows.start + band.start..patch.rows.start + band.end;
                    let corner = [patch.batch, rows.start, patch.columns.start];
                    let touched = is_last.then(|| self.footprint.from(call, corner));
                    let left = self.left.lines(call, worker, &window(rows));
                    let (grid, touched) = (sums.at(band.start, 0), &touched.unwrap_or_default());
                    K::multiply(self.micro, left, right, Sums { grid, accumulates, touched });
                }
            }
            accumulates = true;
            pleach_platform::pause();
        }
        if !accumulates {
            for row in 0..patch.rows.len() {
                // SAFETY: this is a row of the patch.
                unsafe { sums.row(row, patch.columns.len()) }.fill(K::Sum::default());
            }
        }
    }
}

/// # Safety
/// The two must hold the patch's sums, apart from each other, and be this thread's own.
unsafe fn add<T: Copy + AddAssign>(sums: Grid<T>, more: Grid<T>, patch: &Patch) {
    for row in 0..patch.rows.len() {
        // SAFETY: the caller vouches for these rows.
        let [sums, more] = [sums, more].map(|grid| unsafe { grid.row(row, patch.columns.len()) });
        sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += *more);
    }
}
