//! How the inner loops see their operands in memory. Distances count elements.
//!
//! A *line* is one row of a left-hand factor or one column of a right-hand one: its elements along
//! the depth. A *run* is a stretch of depth over which every line is evenly spaced. A *panel* is as
//! many neighbouring lines as fill two vectors, with their elements side by side at each depth.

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
pub(crate) struct Rows {
    pub start: *const f32,
    /// From one depth to the next.
    pub step: isize,
    /// The number of lines.
    pub count: usize,
    pub depth: usize,
}

/// A block of a factor, as whole panels.
#[derive(Clone, Copy)]
pub(crate) struct Panels {
    pub start: *const f32,
    /// From one depth to the next.
    pub step: isize,
    /// From one panel to the next.
    pub gap: isize,
}

/// Rows of `f32`s that may be written.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub start: *mut f32,
    /// From one row to the next.
    pub stride: usize,
}

impl Lines<'_> {
    #[inline]
    pub fn depth(&self) -> usize {
        self.starts.len() / self.count * self.run
    }
}

impl Rows {
    #[inline]
    pub fn at(self, depth: usize, line: usize) -> *const f32 {
        self.start.wrapping_offset(depth as isize * self.step).wrapping_add(line)
    }
}

impl Grid {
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
    pub unsafe fn row<'a>(self, row: usize, length: usize) -> &'a mut [f32] {
        // SAFETY: the caller vouches for it.
        unsafe { std::slice::from_raw_parts_mut(self.at(row, 0).start, length) }
    }
}

impl Panels {
    /// The part from this panel on.
    #[inline]
    pub fn skip(self, panels: usize) -> Self {
        Self { start: self.start.wrapping_offset(panels as isize * self.gap), ..self }
    }
}
