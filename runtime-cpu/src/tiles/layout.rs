//! How the inner loops see their operands in memory. Distances count elements.
//!
//! A *line* is one row of a left-hand factor or one column of a right-hand one: its elements along
//! the depth. A *run* is a stretch of depth over which every line is evenly spaced. A *panel* is as
//! many neighbouring lines as fill two vectors, with their elements side by side at each depth.

use std::ops::Range;

use pleach_graph::{bf16, f16};

/// A block of one batch's matrix. Positions are row-major over the axes of a role.
pub(crate) struct Patch {
    pub batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// A block of a factor, by the address of each run of each line.
#[derive(Clone, Copy)]
pub(crate) struct Lines<'a, T = f32> {
    /// The starts of all the lines' first runs, then those of their second runs, and so on.
    pub starts: &'a [*const T],
    /// The number of lines.
    pub count: usize,
    /// The length of every run.
    pub run: usize,
    /// From one element of a run to the next.
    pub step: isize,
}

/// A block of a factor whose lines lie side by side: a row for each depth.
#[derive(Clone, Copy)]
pub(crate) struct Rows<T = f32> {
    pub start: *const T,
    /// From one depth to the next.
    pub step: isize,
    /// The number of lines.
    pub count: usize,
    pub depth: usize,
}

/// A block of a factor, as whole panels.
#[derive(Clone, Copy)]
pub(crate) struct Panels<T = f32> {
    pub start: *const T,
    /// From one depth to the next.
    pub step: isize,
    /// From one panel to the next.
    pub gap: isize,
}

/// A block of a right-hand factor.
#[derive(Clone, Copy)]
pub(crate) enum Right<'a, T = f32> {
    Lines(Lines<'a, T>),
    F16(Lines<'a, f16>),
    Bf16(Lines<'a, bf16>),
    Rows(Rows<T>),
    Panels(PanelBlock<T>),
}

/// Panels, of which the last need not be full.
#[derive(Clone, Copy)]
pub(crate) struct PanelBlock<T> {
    pub panels: Panels<T>,
    /// The lines whose sums are wanted.
    pub columns: usize,
    /// The panel that will be wanted after these. It is only prefetched.
    pub next: *const T,
}

/// Where the product of two blocks goes.
#[derive(Clone, Copy)]
pub(crate) struct Sums<'a, T = f32> {
    pub grid: Grid<T>,
    /// Whether the product is added to what is there, rather than written over it.
    pub accumulates: bool,
    /// Matrices whose elements will be wanted with these sums. They are only prefetched.
    pub touched: &'a [Touched],
}

/// Where a part of a matrix of 32-bit elements lies. It is only for prefetching: if rows or columns
/// are not evenly spaced, later ones are not where the grid says.
pub(crate) struct Touched {
    pub grid: Grid,
    pub is_written: bool,
}

/// Rows that may be written.
#[derive(Clone, Copy)]
pub(crate) struct Grid<T = f32> {
    pub start: *mut T,
    /// From one row to the next.
    pub stride: usize,
}

impl<T> Lines<'_, T> {
    #[inline]
    pub fn depth(&self) -> usize {
        self.starts.len() / self.count * self.run
    }
}

impl Lines<'_> {
    /// Whether it holds no NaN, and nothing larger than `limit`.
    ///
    /// # Safety
    /// It must be readable.
    pub unsafe fn is_within(&self, limit: f32) -> bool {
        self.starts.iter().all(|start| {
            // SAFETY: these are the elements of a run.
            let sizes =
                (0..self.run as isize).map(|at| unsafe { *start.offset(at * self.step) }.abs());
            sizes.fold(true, |all, size| all & (size <= limit))
        })
    }
}

impl<T> Rows<T> {
    #[inline]
    pub fn at(self, depth: usize, line: usize) -> *const T {
        self.start.wrapping_offset(depth as isize * self.step).wrapping_add(line)
    }
}

impl<T> Grid<T> {
    /// The part from this row and column on.
    #[inline]
    pub fn at(self, row: usize, column: usize) -> Self {
        Self { start: self.start.wrapping_add(row * self.stride + column), ..self }
    }

    /// The start of a row.
    ///
    /// # Safety
    /// That much must be in the grid, and nothing else may use it while the slice lives.
    #[inline]
    pub unsafe fn row<'a>(self, row: usize, length: usize) -> &'a mut [T] {
        // SAFETY: the caller vouches for it.
        unsafe { std::slice::from_raw_parts_mut(self.at(row, 0).start, length) }
    }
}

impl<T> Panels<T> {
    /// The part from this panel on.
    #[inline]
    pub fn skip(self, panels: usize) -> Self {
        Self { start: self.start.wrapping_offset(panels as isize * self.gap), ..self }
    }
}
