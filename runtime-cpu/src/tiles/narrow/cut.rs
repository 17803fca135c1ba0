//! How a narrow product is cut into tasks.
//!
//! The larger factor is shared out, so that it comes from memory once. If that is the left-hand
//! one, a task stages its own rows. Otherwise all rows are staged first, for every task to read.

use std::ops::Range;

use super::factors::Method;
use super::unit::Unit;
use crate::tiles::contraction::Extents;
use crate::tiles::contraction::parts::Parts;

/// The cycles that a task should take at least, and below which a product stays on one thread.
const TASK_CYCLES: usize = 4000;
const SHARED_CYCLES: usize = 16_000;
/// With this many tasks for each, threads finish at about the same time.
const TASKS_PER_THREAD: usize = 4;
/// What a core is taken to keep close at hand.
const NEAR_BYTES: usize = 512 << 10;
/// The bytes that a core reads from afar in a cycle.
const BYTES_PER_CYCLE: usize = 4;
/// The rows that are worth a pass over weights that are near, and the most that share any.
const SHORT_BAND: usize = 48;
const TALL_BAND: usize = 256;
/// The sums that stay in the nearest cache until their epilogue.
const NEAR_SUMS: usize = 6 << 10;

#[derive(Clone, Copy, Debug)]
pub(super) struct Cut {
    /// The rows of each batch.
    pub bands: Parts,
    /// The columns that go through the epilogue together.
    pub columns: Parts,
    /// The pieces of each task. A piece is a band, or with `shared` rows one part of its columns.
    pub tasks: Parts,
    /// How the rows of each batch are staged ahead, if they are.
    pub shared: Option<Parts>,
    /// So many bands in a row take each part of the columns in turn, while its weights are near.
    together: usize,
}

impl Cut {
    /// `weights` are the bytes of one batch's right-hand factor.
    pub fn new(
        extents: Extents,
        method: Method,
        unit: Unit,
        weights: usize,
        threads: usize,
    ) -> Self {
        let Extents { batches, rows, columns, depth } = extents;
        let (height, width, row_bytes) =
            (unit.height(), unit.width(), depth * method.staged_size());
        let words = if method == Method::Depthwise { 2 * depth } else { row_bytes.div_ceil(4) };
        let each = rows.saturating_mul(columns).saturating_mul(1 + words / unit.rate());
        let cycles = batches.saturating_mul(each.saturating_add(weights / BYTES_PER_CYCLE));
        let threads = if cycles < SHARED_CYCLES { 1 } else { threads };
        let wanted = if threads == 1 { 1 } else { TASKS_PER_THREAD * threads };

        let tiles = batches * rows.div_ceil(height);
        let by_rows = method == Method::Depthwise
            || columns <= width
            || (rows * row_bytes >= weights && tiles >= wanted)
            || batches >= wanted;
        let panels = if by_rows { 1 } else { columns.div_ceil(width) };
        let tallest = match by_rows {
            true => (SHORT_BAND * (1 + weights / NEAR_BYTES))
                .max(NEAR_SUMS / columns.max(row_bytes / 4).max(1)),
            false => NEAR_BYTES / row_bytes.max(1),
        };
        let tallest = tallest.clamp(SHORT_BAND, TALL_BAND).next_multiple_of(height);
        let enough = wanted.div_ceil((batches * panels).max(1));
        let enough = if by_rows { enough } else { enough.min(rows / (SHORT_BAND / 2)) };
        let bands = Parts::new(rows, rows.div_ceil(tallest).max(enough), height);

        let near = (2 * NEAR_BYTES / (bands.largest() * row_bytes).max(1)).min(bands.count);
        let together =
            (1..=near).rev().find(|&count| bands.count.is_multiple_of(count) && threads > 2);

        let widest = NEAR_SUMS / bands.largest().max(1);
        let fair = if by_rows { columns } else { columns * batches * bands.count / (2 * wanted) };
        let parts = Parts::of_at_most(columns, widest.min(fair), width);
        let pieces = batches * bands.count * if by_rows { parts.count.min(1) } else { parts.count };
        let staging = if threads == 1 {
            1
        } else {
            wanted.min(rows * row_bytes / TASK_CYCLES / BYTES_PER_CYCLE)
        };
        Self {
            bands,
            columns: parts,
            tasks: Parts::new(pieces, if threads == 1 { 1 } else { cycles / TASK_CYCLES }, 1),
            shared: (!by_rows).then(|| Parts::new(rows, staging, 1)),
            together: together.unwrap_or(1),
        }
    }

    /// The band of a piece, counted over all batches, and its parts of the columns.
    pub fn piece(&self, piece: usize) -> (usize, Range<usize>) {
        let (together, parts) = (self.together, self.columns.count);
        if self.shared.is_none() {
            return (piece, 0..parts);
        }
        let part = piece / together % parts;
        (piece / (together * parts) * together + piece % together, part..part + 1)
    }
}
