//! Shares out a worker's scratch memory, before any run.

use super::vector::per_line;
use crate::memory::whole_lines;
use crate::tiles::layout::Grid;

/// The bytes that have been given out so far.
#[derive(Default)]
pub(crate) struct Scratch {
    pub bytes: usize,
}

/// A part of the scratch memory, on a cache line.
#[derive(Clone, Copy, Default)]
pub(crate) struct Room {
    offset: usize,
    stride: usize,
    pub bytes: usize,
}

impl Scratch {
    pub fn reserve<T>(&mut self, count: usize) -> Room {
        let bytes = whole_lines(count.saturating_mul(size_of::<T>()));
        let room = Room { offset: self.bytes, stride: count, bytes };
        self.bytes = self.bytes.saturating_add(bytes);
        room
    }

    /// Rows that are an odd number of cache lines apart, and so spread over all of a cache's sets.
    pub fn reserve_grid<T>(&mut self, rows: usize, columns: usize) -> Room {
        let stride = (columns.div_ceil(per_line::<T>()) | 1) * per_line::<T>();
        Room { stride, ..self.reserve::<T>(rows.saturating_mul(stride)) }
    }
}

impl Room {
    #[inline]
    pub fn start<T>(self, scratch: *mut u8) -> *mut T {
        scratch.wrapping_add(self.offset).cast()
    }

    #[inline]
    pub fn grid<T>(self, scratch: *mut u8) -> Grid<T> {
        Grid { start: self.start(scratch), stride: self.stride }
    }

    /// The `nth` of the grids like this one that fill `memory`.
    pub fn nth_grid<T>(self, memory: *mut u8, nth: usize) -> Grid<T> {
        Self { offset: nth * self.bytes, ..self }.grid(memory)
    }
}
