//! A left-hand factor that is a load of bytes, such as the windows of a convolution.
//!
//! Its depth is cut into *pieces*: contiguous bytes that are all in bounds, or all out. Most rows
//! are *interior*, and have every piece.

use std::ops::Range;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Axis, DeviceError, Inst, Kernel, Role, Value};

use super::factors::Factors;
use crate::launch::{Call, Worker};
use crate::machine::Machine;
use crate::memory::table;
use crate::tiles::contraction::access::{Access, Affine, Roles};
use crate::tiles::layout::{Grid, Patch};
use crate::tiles::map::{BoundTileMap, TileMap};

pub(super) const ROWS: Roles = Roles { line: Role::Row, depth: Role::Depth };

/// One for each axis of a volume.
const MAX_BOUNDS: usize = 3;

pub(super) struct Windows {
    pub access: Access<Dim>,
    /// What stands for a byte that is out of bounds, if not 0.
    fill: Option<TileMap>,
}

/// [`Windows`] at given sizes.
pub(super) struct BoundWindows {
    pub access: Access<isize>,
    fill: Option<BoundTileMap>,
    /// The bytes in a piece.
    pub length: usize,
    pub pieces: Vec<Place>,
    /// For each bound, the least and the greatest that any piece adds to what it tests.
    reach: [(isize, isize); MAX_BOUNDS],
    limits: [isize; MAX_BOUNDS],
}

/// What a row or a piece adds to the load's index, and to what each bound tests.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    pub offset: isize,
    tested: [isize; MAX_BOUNDS],
}

/// Rows that are evenly spaced, such as those of one line of an image.
pub(super) struct Span {
    /// How many of the rows that were asked for come before it.
    pub start: usize,
    pub count: usize,
    pub first: Place,
    /// From one row to the next.
    pub step: Place,
    pub interior: Range<usize>,
}

impl Place {
    /// With so many `steps` added.
    #[inline(always)]
    pub fn moved(&self, step: &Self, steps: usize) -> Self {
        let sum = |own: isize, step: isize| own + step * steps as isize;
        let tested = std::array::from_fn(|nth| sum(self.tested[nth], step.tested[nth]));
        Self { offset: sum(self.offset, step.offset), tested }
    }
}

impl Span {
    /// The rows that are not interior, each with its place.
    #[inline(always)]
    pub fn edges(&self) -> impl Iterator<Item = (usize, Place)> {
        let rows = (0..self.interior.start).chain(self.interior.end..self.count);
        rows.map(|nth| (self.start + nth, self.first.moved(&self.step, nth)))
    }
}

impl Windows {
    /// The left-hand factor's access, if it is a load of bytes that only its pads guard. `project`
    /// gives the codes in the kernel that the access is to be for.
    pub fn access(
        factors: &Factors,
        project: impl FnOnce(Value) -> (Kernel, Value),
    ) -> Option<Access<Dim>> {
        let (left, body) = (factors.left.quantised.as_ref()?, &factors.kernel.body);
        let guard = body[left.codes].bounds();
        let is_guard =
            |&holds: &Value| matches!(&body[holds], Inst::Holds(bound) if guard.contains(bound));
        let is_padded = left.conditions.len() == guard.len()
            && left.conditions.iter().all(is_guard)
            && factors.kernel.dependence()[left.zero.index()].is_empty();
        let suits = guard.len() <= MAX_BOUNDS && (left.conditions.is_empty() || is_padded);
        let (kernel, codes) = project(left.codes);
        Access::of_load(&kernel, codes, ROWS).filter(|access| suits && access.dtype.is_byte())
    }

    pub fn new(
        machine: &Machine,
        factors: &Factors,
        access: Access<Dim>,
    ) -> Result<Self, DeviceError> {
        let padded = factors.left.quantised.as_ref().filter(|left| !left.conditions.is_empty());
        let fill = padded.map(|left| {
            let all = (0..factors.kernel.axes.len()).map(Axis).collect();
            let (kernel, zero) = factors.kernel.projection(left.zero, all);
            TileMap::new(machine, &kernel, [Role::Row, Role::Depth], None, Some(zero))
        });
        Ok(Self { access, fill: fill.transpose()? })
    }

    pub fn bind(&self, sizes: &Sizes, depth: usize) -> Result<BoundWindows, DeviceError> {
        let access = self.access.bind(sizes)?;
        let is_whole = access.step() == 1 && self.access.has_whole_runs();
        let length = if is_whole { access.run().max(1) } else { 1 };
        let mut pieces = table(Place::default(), depth / length)?;
        let (mut reach, mut limits) = ([(0, 0); MAX_BOUNDS], [1; MAX_BOUNDS]);
        for (piece, depth) in pieces.iter_mut().zip((0..).step_by(length)) {
            piece.offset = access.index.depth.at(depth);
            for (nth, (tested, limit)) in access.bounds.iter().enumerate() {
                let own = tested.depth.at(depth);
                (piece.tested[nth], limits[nth]) = (own, *limit);
                reach[nth] = (reach[nth].0.min(own), reach[nth].1.max(own));
            }
        }
        let fill = self.fill.as_ref().map(|fill| fill.bind(sizes)).transpose()?;
        Ok(BoundWindows { access, fill, length, pieces, reach, limits })
    }
}

impl BoundWindows {
    pub fn workspace(&self) -> usize {
        self.fill.as_ref().map_or(0, BoundTileMap::workspace)
    }

    /// # Safety
    /// `call` must be its launch's, and `worker` this thread's.
    pub unsafe fn fill(&self, call: &Call, worker: &Worker) -> u8 {
        let mut fill = 0_u32;
        if let Some(map) = &self.fill {
            let patch = Patch { batch: 0, rows: 0..1, columns: 0..1 };
            // SAFETY: the map has no axes, and so one value.
            unsafe { map.run(call, worker, patch, Grid { start: &raw mut fill, stride: 1 }) };
        }
        fill as u8
    }

    /// The length and the offsets of equal stretches of neighbouring pieces, for interior rows.
    pub fn stretches(&self) -> (usize, Vec<isize>) {
        let length = self.length as isize;
        let runs = self.pieces.chunk_by(|a, b| a.offset + length == b.offset);
        let shortest = runs.clone().map(<[_]>::len).min().unwrap_or(1);
        let together = if runs.clone().all(|run| run.len() % shortest == 0) { shortest } else { 1 };
        (
            together * self.length,
            self.pieces.iter().step_by(together).map(|piece| piece.offset).collect(),
        )
    }

    /// Calls `visit` for each span of these `rows` of a batch.
    #[inline(always)]
    pub fn for_each_span(&self, batch: usize, rows: Range<usize>, mut visit: impl FnMut(Span)) {
        let Access { index, bounds, .. } = &self.access;
        let place = |of: &dyn Fn(&Affine<isize>) -> isize| Place {
            offset: of(index),
            tested: std::array::from_fn(|nth| bounds.get(nth).map_or(0, |(own, _)| of(own))),
        };
        let (origin, step) = (place(&|own| own.origin(batch)), place(&|own| own.line.inner().1));
        let (size, mut row) = (index.line.inner().0 as usize, rows.start);
        while row < rows.end {
            let count = (size - row % size).min(rows.end - row);
            let first = origin.moved(&place(&|own| own.line.at(row)), 1);
            let mut span = Span { start: row - rows.start, count, first, step, interior: 0..count };
            // Each bound holds over one stretch, so the other rows lie at the ends.
            let is_edge = |nth: &usize| !self.is_interior(&first.moved(&step, *nth));
            span.interior.start = (0..count).take_while(is_edge).count();
            span.interior.end -= (span.interior.start..count).rev().take_while(is_edge).count();
            visit(span);
            row += count;
        }
    }

    #[inline(always)]
    fn is_interior(&self, row: &Place) -> bool {
        (0..MAX_BOUNDS).fold(true, |all, nth| {
            let (least, greatest) = self.reach[nth];
            all & (row.tested[nth] + least >= 0) & (row.tested[nth] + greatest < self.limits[nth])
        })
    }

    #[inline(always)]
    pub fn has(&self, row: &Place, piece: &Place) -> bool {
        (0..MAX_BOUNDS)
            .all(|nth| (0..self.limits[nth]).contains(&(row.tested[nth] + piece.tested[nth])))
    }
}
