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
const TOGETHER: usize = 4;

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

    /// For each tap, its start in each of the `patch`'s rows. That lasts until the next call.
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
        windows.for_each_span(0, patch.rows.clone(), |span| {
            for (starts, tap) in starts.chunks_exact_mut(rows).zip(&windows.pieces) {
                let mut next = base.wrapping_offset(span.first.offset + tap.offset);
                for start in &mut starts[span.start..][..span.count] {
                    (*start, next) = (next, next.wrapping_offset(span.step.offset));
                }
            }
            for (row, place) in span.edges() {
                let taps = starts.chunks_exact_mut(rows).zip(&windows.pieces);
                let missing = taps.filter(|(_, tap)| !windows.has(&place, tap));
                missing.for_each(|(starts, _)| starts[row] = padding);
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
                let (whole, mut channel) = (self.channels / S::LEN * S::LEN, 0);
                while channel < self.channels && whole > 0 {
                    channel += match (self.channels - channel) / S::LEN {
                        4.. => self.tiles::<S, SIGNED, 4>(simd, channel),
                        2.. => self.tiles::<S, SIGNED, 2>(simd, channel),
                        // The last vector may overlap the one before.
                        _ => self.tiles::<S, SIGNED, 1>(simd, channel.min(self.channels - S::LEN)),
                    };
                }
                for channel in 0..if whole == 0 { self.channels } else { 0 } {
                    for row in 0..self.rows {
                        let taps = self.starts[row..].iter().step_by(self.rows).enumerate();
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

    /// Writes so many vectors of each row's sums, from `channel` on, and gives how many sums that is.
    ///
    /// # Safety
    /// The panel must have those vectors.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]
    unsafe fn tiles<S: Words, const SIGNED: bool, const VECTORS: usize>(
        &self,
        simd: S,
        channel: usize,
    ) -> usize {
        let Self { starts, rows, taps, first, weights, sums, .. } = *self;
        for row in (0..rows).step_by(TOGETHER) {
            // The last row stands in for those past the end.
            let own: [_; TOGETHER] = std::array::from_fn(|nth| (row + nth).min(rows - 1));
            let mut totals = [[simd.splat(0); VECTORS]; TOGETHER];
            // SAFETY: the caller vouches for it.
            unsafe {
                for tap in 0..taps {
                    let mut factors = [simd.splat(0); VECTORS];
                    for vector in 0..VECTORS {
                        let at = (tap * S::VECTORS + vector) * S::LEN + channel;
                        factors[vector] = simd.load(weights.add(at));
                    }
                    for nth in 0..TOGETHER {
                        let start =
                            starts.get_unchecked(tap * rows + own[nth]).add(first + channel);
                        for vector in 0..VECTORS {
                            let bytes = simd.load_bytes(start.add(vector * S::LEN), SIGNED);
                            let total = &mut totals[nth][vector];
                            *total = simd.dot_pairs(*total, bytes, factors[vector]);
                        }
                    }
                }
                for nth in 0..TOGETHER {
                    for vector in 0..VECTORS {
                        let place = sums.at(own[nth], channel + vector * S::LEN).start;
                        simd.store(totals[nth][vector], place);
                    }
                }
            }
        }
        VECTORS * S::LEN
    }
}
