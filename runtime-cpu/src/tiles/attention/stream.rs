//! Runs attention at known sizes.

use std::ops::Range;
use std::slice;

use super::BAND;
use super::softmax::{ROW_UNIT, Seen};
use crate::launch::{Call, Needs, Prepared, Worker};
use crate::tiles::contraction::access::Window;
use crate::tiles::contraction::kernels::TileKernel;
use crate::tiles::contraction::micro::Micro;
use crate::tiles::contraction::parts::Parts;
use crate::tiles::contraction::reader::Reader;
use crate::tiles::contraction::scratch::Room;
use crate::tiles::layout::{Lines, Patch, Sums};
use crate::tiles::map::BoundTileMap;

pub(super) struct Stream {
    pub micro: Micro,
    pub safe: bool,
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
        Needs { shared: 0, per_worker: self.scratch_bytes, workspace }
    }

    unsafe fn run(&self, call: &Call) {
        call.parallel(self.tasks.count, |task, worker| {
            for piece in self.tasks.get(task) {
                let (batch, rows) = (piece / self.cut.count, self.cut.get(piece % self.cut.count));
                // SAFETY: the call is this launch's, and no two pieces share a query.
                unsafe { self.attend(call, worker, batch, rows) };
            }
        });
    }
}

impl Stream {
    /// # Safety
    /// `call` must be this launch's, `rows` a part of the cut, and no other thread may store them.
    unsafe fn attend(&self, call: &Call, worker: &Worker, batch: usize, rows: Range<usize>) {
        let (columns, weighted) = (self.columns, self.weighted.grid::<f32>(worker.scratch));
        // SAFETY: the rooms were reserved for the largest part, and the caller's promise is passed on.
        unsafe {
            let seen = slice::from_raw_parts_mut(self.seen.start(worker.scratch), rows.len());
            seen.fill(Seen::NOTHING);
            self.sum_values(call, worker, (batch, &rows), seen, Division::Deferred);
            // Undivided, the weights add up to more than 1, so huge values can overflow.
            let sums = |row| weighted.row(row, columns);
            if seen.iter().enumerate().any(|(row, seen)| seen.may_have_overflowed(sums(row))) {
                self.sum_values(call, worker, (batch, &rows), seen, Division::First);
            } else if self.blocks.count > 0 {
                seen.iter()
                    .enumerate()
                    .for_each(|(row, seen)| seen.normalise(self.safe, sums(row)));
            }
            self.epilogue.run(call, worker, Patch { batch, rows, columns: 0..columns }, weighted);
        }
    }

    /// Takes `rows` through every block of keys, and leaves their weighted sums.
    ///
    /// # Safety
    /// As for [`attend`](Self::attend).
    unsafe fn sum_values(
        &self,
        call: &Call,
        worker: &Worker,
        (batch, rows): (usize, &Range<usize>),
        seen: &mut [Seen],
        division: Division,
    ) {
        let Self { micro, safe, depth, columns, .. } = *self;
        let (scores, weighted) =
            (self.scores.grid::<f32>(worker.scratch), self.weighted.grid::<f32>(worker.scratch));
        let sums = |grid, accumulates| Sums { grid, accumulates, touched: &[] };
        let window = |lines, depths| Window { batch, lines, depths };
        // SAFETY: each room was reserved for the largest part, block and band, and is used for one
        // thing. The readers were made for the same limits, and are never given an empty window.
        unsafe {
            weighted.start.write_bytes(0, rows.len() * weighted.stride);
            for block in self.blocks.iter() {
                let keys = (depth > 0)
                    .then(|| self.keys.right(call, worker, &window(block.clone(), 0..depth)));
                let values = self.values.right(call, worker, &window(0..columns, block.clone()));
                let mut values_are_finite = None;
                for band in Parts::of_at_most(rows.len(), BAND, micro.height).iter() {
                    let own = rows.start + band.start..rows.start + band.end;
                    match keys {
                        Some(keys) => {
                            let queries =
                                self.queries.lines(call, worker, &window(own.clone(), 0..depth));
                            f32::multiply(micro, queries, keys, sums(scores, false));
                        }
                        None => scores.start.write_bytes(0, band.len() * scores.stride),
                    }
                    if let Some(score) = &self.score {
                        score.run(
                            call,
                            worker,
                            Patch { batch, rows: own, columns: block.clone() },
                            scores,
                        );
                    }
                    // Weights of 0 add nothing, unless they meet an infinity or a NaN.
                    let is_hidden =
                        |at: usize| seen[band.start + at].outweighs(scores.row(at, block.len()));
                    if (0..band.len()).rev().all(is_hidden)
                        && *values_are_finite
                            .get_or_insert_with(|| values.is_finite(micro, block.len()))
                    {
                        continue;
                    }
                    let mut starts = [scores.start.cast_const(); BAND];
                    for (at, row) in band.clone().enumerate() {
                        let weights = scores.row(at, block.len().next_multiple_of(ROW_UNIT));
                        weights[block.len()..].fill(f32::NEG_INFINITY);
                        let earlier = weighted.row(row, if block.start == 0 { 0 } else { columns });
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
