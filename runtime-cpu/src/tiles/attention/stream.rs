//! Runs attention at known sizes.

use std::cell::LazyCell;
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use pleach_graph::Sizes;

use super::BAND;
use super::mask::{HUGE_PRODUCT, ORDINARY};
use super::softmax::{ROW_UNIT, Seen};
use crate::extremes::Extremes;
use crate::launch::{Call, Needs, Prepared, Worker};
use crate::tiles::contraction::FEW_ROWS;
use crate::tiles::contraction::access::Window;
use crate::tiles::contraction::kernels::TileKernel;
use crate::tiles::contraction::micro::Micro;
use crate::tiles::contraction::parts::Parts;
use crate::tiles::contraction::reader::Reader;
use crate::tiles::contraction::scratch::Room;
use crate::tiles::layout::{Grid, Lines, Patch, Right, Sums};
use crate::tiles::map::BoundTileMap;

pub(super) struct Stream {
    pub micro: Micro,
    pub safe: bool,
    /// Whether it is worth looking for keys that the [mask](super::mask) hides.
    pub may_hide: bool,
    pub splits: Option<Splits>,
    pub depth: usize,
    pub columns: usize,
    /// The queries of one batch.
    pub cut: Parts,
    /// The keys.
    pub blocks: Parts,
    /// The parts of `cut`, over all the batches.
    pub tasks: Parts,
    pub queries: Reader,
    pub keys: Reader,
    pub values: Reader,
    pub score: Option<BoundTileMap>,
    pub epilogue: BoundTileMap,
    pub scores: Room,
    pub weighted: Room,
    pub seen: Room,
    pub scratch_bytes: usize,
}

/// Each batch's keys, shared among threads, and the rooms in which each split leaves its sums.
pub(super) struct Splits {
    pub blocks: Parts,
    pub weighted: Room,
    pub seen: Room,
    pub bytes: usize,
}

/// When the weights are divided by their sum.
#[derive(Clone, Copy, PartialEq)]
enum Division {
    /// After the values are summed, so that one pass over the keys does.
    Deferred,
    /// Before, as the graph has it, by the sum that an earlier pass found.
    First,
}

impl Prepared for Stream {
    fn needs(&self) -> Needs {
        let readers = [&self.queries, &self.keys, &self.values].map(Reader::workspace);
        let maps = self.score.iter().chain([&self.epilogue]).map(BoundTileMap::workspace);
        let workspace = maps.chain(readers).max().unwrap_or(0);
        let shared = self.splits.as_ref().map_or(0, |splits| splits.bytes);
        Needs { shared, per_worker: self.scratch_bytes, workspace }
    }

    fn watch(&mut self, output: usize, sizes: &Sizes, extremes: &Arc<Extremes>) -> bool {
        self.epilogue.watch(output, sizes, extremes)
    }

    unsafe fn run(&self, call: &Call) {
        if let Some(splits) = &self.splits {
            // SAFETY: the call is this launch's.
            return unsafe { self.attend_in_splits(call, splits) };
        }
        call.parallel(self.tasks.count, |task, worker| {
            for piece in self.tasks.get(task) {
                let (batch, rows) = (piece / self.cut.count, self.cut.get(piece % self.cut.count));
                let (seen, weighted) =
                    (self.seen.start(worker.scratch), self.weighted.grid(worker.scratch));
                // SAFETY: the rooms were reserved for the largest part, and no two pieces share a query.
                unsafe {
                    let mut queries = Queries::new(batch, rows, seen, weighted);
                    self.sum_values(
                        call,
                        worker,
                        &mut queries,
                        0..self.blocks.count,
                        Division::Deferred,
                    );
                    self.finish(call, worker, queries);
                }
            }
        });
    }
}

/// Some queries of one batch, and what they have gathered.
struct Queries<'a> {
    batch: usize,
    rows: Range<usize>,
    seen: &'a mut [Seen],
    weighted: Grid,
}

impl Queries<'_> {
    /// # Safety
    /// `seen` and `weighted` must be this thread's own, with room for the rows.
    unsafe fn new(batch: usize, rows: Range<usize>, seen: *mut Seen, weighted: Grid) -> Self {
        // SAFETY: the caller vouches for it.
        let seen = unsafe { slice::from_raw_parts_mut(seen, rows.len()) };
        seen.fill(Seen::NOTHING);
        Self { batch, rows, seen, weighted }
    }
}

impl Stream {
    /// # Safety
    /// `call` must be this launch's, whose batches are each one part of the cut.
    unsafe fn attend_in_splits(&self, call: &Call, splits: &Splits) {
        let (count, rows, columns) = (splits.blocks.count, self.cut.largest(), self.columns);
        let rooms = |piece: usize| {
            let seen = splits.seen.grid::<Seen>(call.shared).at(piece, 0).start;
            (seen, splits.weighted.grid::<f32>(call.shared).at(piece * rows, 0))
        };
        let batches = self.tasks.get(self.tasks.count - 1).end;
        call.parallel(batches * count, |piece, worker| {
            let ((seen, weighted), blocks) = (rooms(piece), splits.blocks.get(piece % count));
            // SAFETY: each piece has rooms of its own.
            unsafe {
                let mut queries = Queries::new(piece / count, 0..rows, seen, weighted);
                self.sum_values(call, worker, &mut queries, blocks, Division::Deferred);
            }
        });
        // This is too little work to share.
        call.parallel(1, |_, worker| {
            for batch in 0..batches {
                let (seen, weighted) = rooms(batch * count);
                // SAFETY: these are the rooms of this batch's pieces, all of which are written.
                unsafe {
                    let seen = slice::from_raw_parts_mut(seen, rows);
                    for (others, more) in (1..count).map(|split| rooms(batch * count + split)) {
                        for (row, seen) in seen.iter_mut().enumerate() {
                            let [sums, more] = [weighted, more].map(|grid| grid.row(row, columns));
                            seen.merge(*others.add(row), self.safe, sums, more);
                        }
                    }
                    self.finish(call, worker, Queries { batch, rows: 0..rows, seen, weighted });
                }
            }
        });
    }

    /// Divides the sums of `queries` that have seen every key, and stores their results.
    ///
    /// # Safety
    /// `call` must be this launch's, the queries a part of the cut, and no other thread may store them.
    unsafe fn finish(&self, call: &Call, worker: &Worker, mut queries: Queries) {
        let (columns, weighted) = (self.columns, queries.weighted);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            // Undivided, the weights add up to more than 1, so huge values can overflow.
            let (sums, mut seen) =
                (|row| weighted.row(row, columns), queries.seen.iter().enumerate());
            let divides_first =
                seen.any(|(row, seen)| seen.may_have_overflowed(self.micro, sums(row)));
            if divides_first {
                self.sum_values(call, worker, &mut queries, 0..self.blocks.count, Division::First);
            }
            for (row, seen) in queries.seen.iter().enumerate().filter(|_| self.blocks.count > 0) {
                // A row's blocks may all have been skipped, and its division with them.
                if !divides_first || seen.is_weightless() {
                    seen.normalise(self.micro, self.safe, sums(row));
                }
            }
            let Queries { batch, rows, .. } = queries;
            self.epilogue.run(call, worker, Patch { batch, rows, columns: 0..columns }, weighted);
        }
    }

    /// How many of the keys of `patch` come before those that the mask hides from all its rows,
    /// provided that their queries and keys are ordinary.
    ///
    /// # Safety
    /// As for [`finish`](Self::finish), for a band and a block.
    unsafe fn visible(&self, call: &Call, worker: &Worker, patch: &Patch, seen: &[Seen]) -> usize {
        let (scores, Range { start, end }) =
            (self.scores.grid::<f32>(worker.scratch), patch.columns.clone());
        let Some(score) = self.score.as_ref().filter(|_| self.may_hide) else { return end - start };
        let hides = |rows: Range<usize>, columns: Range<usize>| {
            let (length, own) =
                (columns.len(), &seen[rows.start - patch.rows.start..][..rows.len()]);
            // SAFETY: the scores have room for any part of the patch.
            unsafe {
                (0..rows.len()).for_each(|row| scores.row(row, length).fill(HUGE_PRODUCT));
                score.run(call, worker, Patch { batch: patch.batch, rows, columns }, scores);
                own.iter().enumerate().all(|(row, seen)| seen.outweighs(scores.row(row, length)))
            }
        };
        // The last row mostly sees the most, so it alone looks for the edge.
        let (last, mut edge) = (patch.rows.end - 1..patch.rows.end, end);
        while edge > start {
            let before = start + (edge - start - 1) / ROW_UNIT * ROW_UNIT;
            if !hides(last.clone(), before..edge) {
                break;
            }
            edge = before;
        }
        if edge < end && hides(patch.rows.clone(), edge..end) { edge - start } else { end - start }
    }

    /// Takes `queries` through some `blocks` of keys, and leaves their weighted sums.
    ///
    /// # Safety
    /// As for [`finish`](Self::finish).
    unsafe fn sum_values(
        &self,
        call: &Call,
        worker: &Worker,
        queries: &mut Queries,
        blocks: Range<usize>,
        division: Division,
    ) {
        let Self { micro, safe, depth, columns, .. } = *self;
        let Queries { batch, ref rows, ref mut seen, weighted } = *queries;
        let scores = self.scores.grid::<f32>(worker.scratch);
        let sums = |grid, accumulates| Sums { grid, accumulates, touched: &[] };
        let window = |lines, depths| Window { batch, lines, depths };
        // SAFETY: each room was reserved for the largest part, block and band, and is used for one
        // thing. The readers were made for the same limits, and are never given an empty window.
        unsafe {
            weighted.start.write_bytes(0, rows.len() * weighted.stride);
            for (nth, whole) in blocks.map(|block| self.blocks.get(block)).enumerate() {
                pleach_platform::pause();
                let keys = (depth > 0)
                    .then(|| self.keys.right(call, worker, &window(whole.clone(), 0..depth)));
                let values = self.values.right(call, worker, &window(0..columns, whole.clone()));
                let values_are_finite =
                    LazyCell::new(|| values.is_within(f32::MAX, micro, whole.len()));
                let keys_are_ordinary = LazyCell::new(|| {
                    keys.is_some_and(|keys| keys.is_within(ORDINARY, micro, depth))
                });
                for band in Parts::of_at_most(rows.len(), BAND, micro.height).iter() {
                    let own = rows.start + band.start..rows.start + band.end;
                    let mut patch = Patch { batch, rows: own.clone(), columns: whole.clone() };
                    match keys {
                        Some(mut keys) => {
                            let queries = self.queries.lines(call, worker, &window(own, 0..depth));
                            if let Right::Panels(panels) = &mut keys
                                && rows.len() > 2 * FEW_ROWS
                                && let visible =
                                    self.visible(call, worker, &patch, &seen[band.clone()])
                                && visible < whole.len()
                                && *values_are_finite
                                && *keys_are_ordinary
                                && queries.is_within(ORDINARY)
                            {
                                (panels.columns, patch.columns.end) =
                                    (visible, whole.start + visible);
                            }
                            if patch.columns.is_empty() {
                                continue;
                            }
                            f32::multiply(micro, queries, keys, sums(scores, false));
                        }
                        None => scores.start.write_bytes(0, band.len() * scores.stride),
                    }
                    let block = patch.columns.clone();
                    if let Some(score) = &self.score {
                        score.run(call, worker, patch, scores);
                    }
                    // Weights of 0 add nothing, unless they meet an infinity or a NaN.
                    let is_hidden =
                        |at: usize| seen[band.start + at].outweighs(scores.row(at, block.len()));
                    if (0..band.len()).rev().all(is_hidden) && *values_are_finite {
                        continue;
                    }
                    let mut starts = [scores.start.cast_const(); BAND];
                    for (at, row) in band.clone().enumerate() {
                        let weights = scores.row(at, block.len().next_multiple_of(ROW_UNIT));
                        weights[block.len()..].fill(f32::NEG_INFINITY);
                        let earlier = weighted.row(row, if nth == 0 { 0 } else { columns });
                        match division {
                            Division::Deferred => seen[row].absorb(micro, safe, weights, earlier),
                            Division::First => seen[row].weigh_finally(micro, safe, weights),
                        }
                        starts[at] = weights.as_ptr();
                    }
                    let (count, run) = (band.len(), block.len());
                    let weights = Lines { starts: &starts[..count], count, run, step: 1 };
                    f32::multiply(micro, weights, values, sums(weighted.at(band.start, 0), true));
                }
            }
        }
    }
}
