//! Depthwise convolutions of codes. Nothing is staged: each tap of each row is read where it lies,
//! a vector of channels at a time.

use std::slice;

use pleach_graph::{DType, Dim, Sizes};
use pleach_kernel::{DeviceError, Role};

use super::factors::Factors;
use super::unit::{Unit, with_words};
use super::windows::{BoundWindows, Windows};
use super::words::Words;
use crate::launch::{Call, Worker};
use crate::tiles::contraction::Extents;
use crate::tiles::contraction::access::Access;
use crate::tiles::contraction::scratch::{Room, Scratch};
use crate::tiles::layout::{Grid, Patch};

/// The rows that share each vector of weights.
const TOGETHER: usize = 8;

/// The left-hand factor at given sizes, with its share of a worker's scratch memory.
pub(super) struct Taps {
    windows: BoundWindows,
    table: Room,
    /// A tap that is out of bounds.
    padding: Room,
}

/// The access to the left-hand factor, in which each tap is a run of all the channels.
pub(super) fn access(factors: &Factors) -> Option<Access<Dim>> {
    let mut kernel = factors.kernel.clone();
    kernel.axes.last_mut()?.role = Role::Depth;
    Windows::access(factors, |codes| (kernel, codes))
        .filter(|access| access.index.depth.is_dense() && access.has_whole_runs())
}

impl Taps {
    /// `extents` are those of the largest band.
    pub fn new(
        windows: &Windows,
        sizes: &Sizes,
        extents: Extents,
        scratch: &mut Scratch,
    ) -> Result<Self, DeviceError> {
        let windows = windows.bind(sizes, extents.depth * extents.columns)?;
        let table = scratch.reserve::<*const u8>(extents.rows * extents.depth);
        Ok(Self { windows, table, padding: scratch.reserve::<u8>(extents.columns) })
    }

    pub fn workspace(&self) -> usize {
        self.windows.workspace()
    }

    /// The start of each tap of each of the `patch`'s rows, which lasts until the next call.
    ///
    /// # Safety
    /// `call` must be its launch's, `worker` this thread's, and the patch within its limits.
    pub unsafe fn locate<'w>(
        &self,
        call: &Call,
        worker: &'w Worker,
        patch: &Patch,
    ) -> &'w [*const u8] {
        let (windows, padding) = (&self.windows, self.padding.start::<u8>(worker.scratch));
        let (base, rows, taps) =
            (call.input(windows.access.input), patch.rows.len(), windows.pieces.len());
        // SAFETY: the rooms were reserved for this.
        let starts = unsafe {
            padding.write_bytes(windows.fill(call, worker), windows.length);
            slice::from_raw_parts_mut(self.table.start(worker.scratch), rows * taps)
        };
        windows.for_each_row(0, [patch.rows.start, rows], |row, place| {
            let (first, is_interior) =
                (base.wrapping_offset(place.offset), windows.is_interior(&place));
            for (start, tap) in starts[row * taps..].iter_mut().zip(&windows.pieces) {
                let exists = is_interior || windows.has(&place, tap);
                *start = if exists { first.wrapping_offset(tap.offset) } else { padding };
            }
        });
        starts
    }

    /// Writes the `sums` of a panel of `weights`, whose channels start at `first`.
    ///
    /// # Safety
    /// `starts` must be what it located, and the sums this thread's own, with room for the panel.
    pub unsafe fn multiply(
        &self,
        unit: Unit,
        starts: &[*const u8],
        first: usize,
        weights: *const u32,
        sums: Grid<u32>,
    ) {
        let channels = unit.width().min(self.windows.length - first);
        let taps = self.windows.pieces.len();
        let panel =
            Panel { starts, rows: starts.len() / taps, taps, first, channels, weights, sums };
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self.windows.access.dtype {
                DType::I8 => with_words!(unit, simd => panel.multiply::<_, true>(simd)),
                _ => with_words!(unit, simd => panel.multiply::<_, false>(simd)),
            }
        }
    }
}

struct Panel<'a> {
    starts: &'a [*const u8],
    rows: usize,
    taps: usize,
    first: usize,
    channels: usize,
    weights: *const u32,
    sums: Grid<u32>,
}

impl Panel<'_> {
    /// # Safety
    /// As for [`Taps::multiply`].
    unsafe fn multiply<S: Words, const SIGNED: bool>(&self, simd: S) {
        simd.enable(
            #[inline(always)]
            // SAFETY: these are rows and whole vectors of the panel, or single channels.
            || unsafe {
                let (whole, together) =
                    (self.channels / S::LEN * S::LEN, self.rows / TOGETHER * TOGETHER);
                // The last vector may overlap the one before.
                let last = self.channels.checked_sub(S::LEN).filter(|_| whole < self.channels);
                for channel in (0..whole).step_by(S::LEN).chain(last) {
                    for row in (0..together).step_by(TOGETHER) {
                        self.tile::<S, SIGNED, TOGETHER>(simd, row, channel);
                    }
                    for row in together..self.rows {
                        self.tile::<S, SIGNED, 1>(simd, row, channel);
                    }
                }
                for channel in 0..if whole == 0 { self.channels } else { 0 } {
                    for row in 0..self.rows {
                        let taps = self.starts[row * self.taps..][..self.taps].iter().enumerate();
                        let terms = taps.map(|(tap, start)| {
                            let byte = *start.add(self.first + channel);
                            let weight =
                                *self.weights.add(tap * S::VECTORS * S::LEN + channel) as i16;
                            i32::from(weight)
                                * if SIGNED { i32::from(byte as i8) } else { byte.into() }
                        });
                        *self.sums.at(row, channel).start = terms.fold(0, u32::wrapping_add_signed);
                    }
                }
            },
        );
    }

    /// # Safety
    /// The panel must have so many rows from `row` on, and a vector from `channel` on.
    #[inline(always)]
    unsafe fn tile<S: Words, const SIGNED: bool, const ROWS: usize>(
        &self,
        simd: S,
        row: usize,
        channel: usize,
    ) {
        let mut totals = [simd.splat(0); ROWS];
        let (starts, at) = (self.starts[row * self.taps..].as_ptr(), self.first + channel);
        // SAFETY: the caller vouches for it.
        unsafe {
            for tap in 0..self.taps {
                let factors = simd.load(self.weights.add(tap * S::VECTORS * S::LEN + channel));
                for (nth, total) in totals.iter_mut().enumerate() {
                    let bytes =
                        simd.load_bytes((*starts.add(nth * self.taps + tap)).add(at), SIGNED);
                    *total = simd.dot_pairs(*total, bytes, factors);
                }
            }
            for (nth, total) in totals.into_iter().enumerate() {
                simd.store(total, self.sums.at(row + nth, channel).start);
            }
        }
    }
}
