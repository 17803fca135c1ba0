//! The values of a kernel's body, a stretch at a time.

use std::mem::MaybeUninit;
use std::ops::Range;

use crate::boxes::part_start;
use crate::launch::{Call, Worker};
use crate::tiles::layout::{Grid, Patch};
use crate::tiles::map::BoundTileMap;

/// The most values in a stretch. A few such stay in the first cache.
pub(super) const STRETCH: usize = 1024;

/// About the fewest values that are worth a task.
pub(super) const TASK_VALUES: usize = 4096;

/// Room for a stretch.
pub(super) struct Stretch<T>([MaybeUninit<T>; STRETCH]);

impl<T: Copy> Stretch<T> {
    pub(super) fn new() -> Self {
        Self([MaybeUninit::uninit(); STRETCH])
    }

    /// What `map` yields over one of the [`patches`], row after row.
    ///
    /// # Safety
    /// That of [`BoundTileMap::run`].
    pub(super) unsafe fn fill(
        &mut self,
        map: &BoundTileMap,
        call: &Call,
        worker: &Worker,
        [rows, columns]: [&Range<usize>; 2],
    ) -> &[T] {
        let room = &mut self.0[..rows.len() * columns.len()];
        let tile = Grid { start: room.as_mut_ptr().cast::<T>(), stride: columns.len() };
        let patch = Patch { batch: 0, rows: rows.clone(), columns: columns.clone() };
        // SAFETY: the caller's promise. The map writes every value of the patch.
        unsafe {
            map.run(call, worker, patch, tile);
            std::slice::from_raw_parts(tile.start, room.len())
        }
    }
}

/// A block in row-major order, as the rows and columns of patches that each fit a stretch.
pub(super) fn patches(
    rows: Range<usize>,
    columns: Range<usize>,
) -> impl Iterator<Item = [Range<usize>; 2]> {
    let height = (STRETCH / columns.len().max(1)).max(1);
    let across = move |rows: Range<usize>| {
        pieces(columns.clone(), STRETCH).map(move |columns| [rows.clone(), columns])
    };
    pieces(rows, height).flat_map(across)
}

pub(super) fn pieces(whole: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(length).map(move |start| start..whole.end.min(start + length))
}

/// The `nth` of `count` nearly equal parts of `0..length`.
pub(super) fn share(length: usize, nth: usize, count: usize) -> Range<usize> {
    part_start(length, nth, count)..part_start(length, nth + 1, count)
}

/// How many tasks should share `lines` of this `length`.
pub(super) fn tasks_for(lines: usize, length: usize, threads: usize) -> usize {
    (lines * length / TASK_VALUES).min(lines).clamp(1, 8 * threads)
}
