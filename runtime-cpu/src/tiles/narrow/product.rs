//! Runs a narrow product at known sizes.

use std::sync::Arc;

use pleach_graph::Sizes;

use super::PER_WORD;
use super::cut::Cut;
use super::depthwise::Taps;
use super::dequantise::Weights;
use super::factors::{Encoding, Method};
use super::levels::Levels;
use super::planes::BoundPlane;
use super::slice::{Ahead, Blocks, Floats, Slice};
use super::staging::{Rooms, Staged, Stager};
use super::unit::{Unit, with_words};
use crate::extremes::Extremes;
use crate::launch::{Call, Needs, Prepared, Worker};
use crate::tiles::contraction::Extents;
use crate::tiles::contraction::access::Access;
use crate::tiles::contraction::footprint::Footprint;
use crate::tiles::contraction::micro::Micro;
use crate::tiles::contraction::parts::Parts;
use crate::tiles::contraction::scratch::Room;
use crate::tiles::layout::{Grid, Patch};
use crate::tiles::map::BoundTileMap;

/// How far ahead of a few rows their weights are asked for.
const STREAM_AHEAD: usize = 4096;
/// Planes of fewer bytes are packed on one thread.
const SMALL_PLANE: usize = 16 << 10;

/// The left-hand factor.
#[allow(clippy::large_enum_variant, reason = "a launch has just one")]
pub(super) enum Left {
    Staged(Stager, Rooms),
    /// A matrix of bytes that needs no staging.
    InPlace(Access<isize>),
    Taps(Taps),
}

/// A plane, and where it is.
pub(super) struct Placed {
    pub plane: BoundPlane,
    pub place: Place,
}

#[derive(Clone, Copy)]
pub(super) enum Place {
    /// In an input, from this byte.
    Input(usize, usize),
    /// In the memory that threads share, where each run packs it.
    Shared(Room),
}

pub(super) struct Product {
    pub method: Method,
    pub unit: Unit,
    pub micro: Micro,
    pub extents: Extents,
    pub cut: Cut,
    /// The depth, in words.
    pub slices: Parts,
    pub left: Left,
    pub codes: Placed,
    pub levels: Option<Arc<Levels>>,
    /// The scales, shifts and offsets.
    pub floats: [Option<Placed>; 3],
    /// The words in a block, and the shift that all codes share.
    pub block: (usize, i32),
    pub epilogue: BoundTileMap,
    pub footprint: Footprint<isize>,
    pub sums: Room,
    /// For a slice as bytes, or as floats.
    pub spare: Room,
    pub needs: Needs,
}

/// The words of a `depth`, in slices of at most `most` that are whole `block`s.
pub(super) fn slices(method: Method, depth: usize, most: usize, block: usize) -> Parts {
    let per_word = match method {
        Method::F16 => 1,
        Method::Bf16 => 2,
        _ => PER_WORD,
    };
    Parts::of_at_most(depth.div_ceil(per_word).next_multiple_of(2), most, block)
}

impl Placed {
    #[inline]
    fn start(&self, call: &Call) -> *mut u8 {
        match self.place {
            Place::Input(input, offset) => call.input(input).wrapping_add(offset).cast_mut(),
            Place::Shared(room) => room.start(call.shared),
        }
    }

    #[inline]
    fn panel(&self, call: &Call, batch: usize, column: usize) -> *const u8 {
        self.start(call).wrapping_add(self.plane.panel_at(batch, column))
    }
}

impl Prepared for Product {
    fn needs(&self) -> Needs {
        self.needs
    }

    fn watch(&mut self, output: usize, sizes: &Sizes, extremes: &Arc<Extremes>) -> bool {
        self.epilogue.watch(output, sizes, extremes)
    }

    unsafe fn run(&self, call: &Call) {
        let Cut { bands, columns, tasks, shared, .. } = self.cut;
        if tasks.count == 0 {
            return;
        }
        // SAFETY: the call is this launch's, and no two tasks share a panel, a row or a patch.
        unsafe {
            let planes = self.floats.iter().flatten().chain([&self.codes]);
            for placed in planes.filter(|placed| matches!(placed.place, Place::Shared(_))) {
                let parts =
                    Parts::new(placed.plane.panels(), placed.plane.bytes() / SMALL_PLANE, 1);
                call.parallel(parts.count, |task, worker| {
                    for nth in parts.get(task) {
                        placed.plane.pack(call, worker, nth, placed.start(call));
                    }
                });
            }
            if let (Some(parts), Left::Staged(stager, rooms)) = (shared, &self.left) {
                call.parallel(self.extents.batches * parts.count, |task, worker| {
                    let (batch, rows) = (task / parts.count, parts.get(task % parts.count));
                    let to = rooms.at(call.shared, batch * self.extents.rows + rows.start);
                    stager.stage(call, worker, batch, rows, to);
                });
            }
            call.parallel(tasks.count, |task, worker| {
                for piece in tasks.get(task) {
                    let (band, parts) = self.cut.piece(piece);
                    let (batch, rows) = (band / bands.count, bands.get(band % bands.count));
                    let patches = parts.map(|part| Patch {
                        batch,
                        rows: rows.clone(),
                        columns: columns.get(part),
                    });
                    self.compute(call, worker, patches.inspect(|_| pleach_platform::pause()));
                }
            });
        }
    }
}

impl Product {
    /// # Safety
    /// The `patches` must be of one band, and be this thread's alone. All else must be ready.
    unsafe fn compute(&self, call: &Call, worker: &Worker, patches: impl Iterator<Item = Patch>) {
        let sums = self.sums.grid::<u32>(worker.scratch);
        let (mut staged, mut starts) = (None, None);
        for patch in patches {
            let panels = patch.columns.clone().step_by(self.unit.width());
            let panels = panels.map(|column| (column, sums.at(0, column - patch.columns.start)));
            // SAFETY: the rooms were reserved for the largest patch.
            unsafe {
                match &self.left {
                    Left::Staged(stager, rooms) => {
                        let left = *staged
                            .get_or_insert_with(|| self.rows(call, worker, stager, *rooms, &patch));
                        panels.for_each(|(column, sums)| {
                            self.multiply(call, worker, left, (&patch, column), sums)
                        });
                    }
                    Left::InPlace(access) => {
                        let base = call.input(access.input).cast_mut();
                        let rows = access.index.grid(base, [patch.batch, patch.rows.start, 0]);
                        panels.for_each(|(column, sums)| {
                            self.multiply(call, worker, rows.into(), (&patch, column), sums)
                        });
                    }
                    Left::Taps(taps) => {
                        let starts =
                            *starts.get_or_insert_with(|| taps.locate(call, worker, &patch));
                        for (column, sums) in panels {
                            taps.multiply(
                                self.unit,
                                starts,
                                column,
                                self.codes.panel(call, 0, column).cast(),
                                sums,
                            );
                        }
                    }
                }
                let row_sums = staged.map_or(std::ptr::null_mut(), |staged| staged.sums);
                self.finish(call, worker, patch, row_sums, sums);
            }
        }
    }

    /// The rows of `patch`, which are staged now unless they all were.
    ///
    /// # Safety
    /// As for [`compute`](Self::compute).
    unsafe fn rows(
        &self,
        call: &Call,
        worker: &Worker,
        stager: &Stager,
        rooms: Rooms,
        patch: &Patch,
    ) -> Staged {
        if self.cut.shared.is_some() {
            return rooms.at(call.shared, patch.batch * self.extents.rows + patch.rows.start);
        }
        let staged = rooms.at(worker.scratch, 0);
        // SAFETY: the rooms were reserved for the tallest band.
        unsafe { stager.stage(call, worker, patch.batch, patch.rows.clone(), staged) };
        staged
    }

    /// Writes the `sums` of the panel of `patch` that starts at a `column`.
    ///
    /// # Safety
    /// As for [`compute`](Self::compute).
    unsafe fn multiply(
        &self,
        call: &Call,
        worker: &Worker,
        left: Staged,
        (patch, column): (&Patch, usize),
        sums: Grid<u32>,
    ) {
        let (rows, width) = (patch.rows.len(), self.unit.width());
        let [scales, shifts, offsets] = self.floats.each_ref().map(|placed| {
            let placed = placed.as_ref()?;
            let are_halves = placed.plane.encoding == Encoding::F16;
            Some(Floats { start: placed.panel(call, patch.batch, column), are_halves })
        });
        let blocks = scales.map(|scales| Blocks {
            words: self.block.0,
            terms: left.terms,
            scales,
            shifts,
            offsets,
        });
        if blocks.is_some() || self.slices.count == 0 {
            // SAFETY: these are the panel's sums.
            (0..rows).for_each(|row| unsafe { sums.row(row, width) }.fill(0));
        }
        let encoding = self.codes.plane.encoding;
        let word_bytes = width * encoding.word_bytes();
        let is_unpacked =
            matches!(encoding, Encoding::Sixes | Encoding::Crumbs) || self.levels.is_some();
        let streams = rows <= self.unit.height()
            && !self.unit.is_matrix()
            && (!is_unpacked || self.method == Method::Dequantised);
        let staged_word = if self.method == Method::Dequantised { 16 } else { size_of::<u32>() };
        let panel = self.codes.panel(call, patch.batch, column);
        let touched = self.footprint.from(call, [patch.batch, patch.rows.start, column]);
        for (nth, words) in self.slices.iter().enumerate() {
            let (right, bytes) =
                (panel.wrapping_add(words.start * word_bytes), words.len() * word_bytes);
            let distance = if streams { STREAM_AHEAD } else { bytes };
            let slice = Slice {
                left: left.values.at(0, words.start * staged_word),
                rows,
                right: right.cast(),
                encoding,
                levels: self.levels.as_deref(),
                start: words.start,
                words: words.len(),
                columns: width.min(patch.columns.end - column),
                sums,
                accumulates: nth > 0,
                blocks: blocks.as_ref(),
                next: Ahead { start: right.wrapping_add(distance), bytes },
                touched: if nth + 1 == self.slices.count { &touched } else { &[] },
            };
            // SAFETY: the slice is within the staged rows and the planes, and the spare room holds any.
            unsafe {
                match &blocks {
                    Some(blocks) if self.method == Method::Dequantised => {
                        let weights = Weights { slice: &slice, blocks, shift: self.block.1 };
                        let copy = self.spare.start(worker.scratch);
                        with_words!(self.unit, simd => weights.multiply(simd, self.micro, copy));
                    }
                    _ => self.unit.multiply(slice, self.spare.start(worker.scratch)),
                }
            }
        }
    }

    /// Takes the `sums` of `patch` through the epilogue. `row_sums` start at its first row.
    ///
    /// # Safety
    /// As for [`compute`](Self::compute).
    unsafe fn finish(
        &self,
        call: &Call,
        worker: &Worker,
        patch: Patch,
        row_sums: *mut i32,
        sums: Grid<u32>,
    ) {
        let column_sums =
            self.codes.start(call).wrapping_add(self.codes.plane.sums_at(patch.batch));
        let more = [row_sums.wrapping_sub(patch.rows.start).cast(), column_sums];
        // SAFETY: those are the epilogue's two more inputs.
        call.with_more_inputs(&more, |call| unsafe {
            self.epilogue.run(call, worker, patch, sums)
        });
    }
}
