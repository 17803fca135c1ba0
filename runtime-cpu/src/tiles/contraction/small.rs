//! Batches of small matrices, for which cutting patches and copying panels would take longer than the
//! sums. Both factors are read where they lie. A row's last vector overlaps the one before it, so
//! nothing is masked or padded.

#![allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]

use std::array;

use fearless_simd::{Level, dispatch, f32x8, prelude::*};
use pleach_graph::{DType, Dim, Sizes};
use pleach_kernel::{DeviceError, Kernel, Role};

use super::access::{Access, Affine};
use super::footprint::bare_output;
use super::partition::{Extents, tasks_for};
use super::parts::Parts;
use super::recipe::Sides;
use super::scratch::{Room, Scratch};
use crate::launch::{Call, Launcher, Needs, Prepared, Worker, misfit};
use crate::machine::Machine;
use crate::tiles::layout::{Grid, Patch};
use crate::tiles::map::{BoundTileMap, TileMap};

/// Wider vectors would leave more of a short row to the overlap.
const LANES: usize = 8;
/// The most vectors in a row of a register tile, and the most rows by the number of vectors.
const MAX_VECTORS: usize = 3;
const HEIGHTS: [usize; MAX_VECTORS] = [6, 6, 3];
/// Up to this many rows, columns and depths, both factors stay in the nearest cache.
const MAX_SIDE: usize = 64;
/// Beyond this many multiplications in a product, wider vectors may do better.
const LIKELY_WORK: usize = 1 << 15;

struct Small {
    left: Access<Dim>,
    right: Access<Dim>,
    output: Option<Affine<Dim>>,
    epilogue: TileMap,
    /// Batches, rows, columns and depth.
    extents: [Dim; 4],
}

struct SizedSmall {
    left: Access<isize>,
    right: Access<isize>,
    /// With one, the epilogue is not needed.
    output: Option<Affine<isize>>,
    epilogue: BoundTileMap,
    rows: usize,
    columns: usize,
    tiles: Vec<Registers>,
    tasks: Parts,
    sums: Room,
}

/// Whether `kernel` is such a batch, and if so whether this schedule is likely to be its best.
pub(crate) fn may_win(kernel: &Kernel, extents: Extents) -> Option<bool> {
    let sides = [extents.rows, extents.columns, extents.depth];
    (extents.batches > 1 && sides.iter().all(|&n| n <= MAX_SIDE) && factors(kernel).is_some())
        .then(|| sides.iter().product::<usize>() <= LIKELY_WORK)
}

pub(crate) fn compile(
    machine: &Machine,
    kernel: &Kernel,
) -> Result<Box<dyn Launcher>, DeviceError> {
    let (sides, [left, right]) = factors(kernel).ok_or_else(misfit)?;
    Ok(Box::new(Small {
        left,
        right,
        output: bare_output(kernel, sides.rows, sides.columns),
        epilogue: sides.epilogue(machine, kernel, usize::MAX)?,
        extents: Extents::of(kernel, [Role::Row, Role::Column]),
    }))
}

/// The factors, if both are plain `f32` matrices and the right-hand one's rows always fill a vector.
fn factors(kernel: &Kernel) -> Option<(Sides, [Access<Dim>; 2])> {
    let sides = Sides::of(kernel, false)?;
    let left = Access::of(kernel, sides.left, sides.rows).filter(Access::is_matrix)?;
    let right = Access::of(kernel, sides.right, sides.columns).filter(Access::is_in_rows)?;
    (left.dtype == DType::F32 && kernel.extent(Role::Column).known()? >= LANES as i64)
        .then_some((sides, [left, right]))
}

impl Launcher for Small {
    fn code(&self) -> String {
        self.epilogue.code()
    }

    fn prepare(&self, machine: &Machine, sizes: &Sizes) -> Result<Box<dyn Prepared>, DeviceError> {
        let Extents { batches, rows, columns, depth } = Extents::at(&self.extents, sizes)?;
        let (left, right) = (self.left.bind(sizes)?, self.right.bind(sizes)?);
        let mut tiles = Vec::new();
        for vectors in Parts::of_at_most(columns.div_ceil(LANES), MAX_VECTORS, 1).iter() {
            let start = |nth: usize| ((vectors.start + nth) * LANES).min(columns - LANES);
            let heights = Parts::of_at_most(rows, HEIGHTS[vectors.len() - 1], 1);
            tiles.extend(heights.iter().map(|rows| Registers {
                sum: Registers::sum_for(rows.len(), vectors.len()),
                level: machine.level,
                first_row: rows.start,
                columns: array::from_fn(start),
                depth,
                apart: left.index.line.inner().1,
                steps: [left.step(), right.step()],
            }));
        }
        let cost = rows * (depth + 1) * columns.div_ceil(2 * LANES);
        Ok(Box::new(SizedSmall {
            left,
            right,
            output: self.output.as_ref().map(|output| output.bind(sizes)).transpose()?,
            epilogue: self.epilogue.bind(sizes)?,
            rows,
            columns,
            tiles,
            tasks: tasks_for(batches, cost as f64, machine.threads),
            sums: Scratch::default().reserve_grid::<f32>(rows, columns),
        }))
    }
}

impl Prepared for SizedSmall {
    fn needs(&self) -> Needs {
        Needs { per_worker: self.sums.bytes, workspace: self.epilogue.workspace(), shared: 0 }
    }

    unsafe fn run(&self, call: &Call) {
        call.parallel(self.tasks.count, |task, worker| {
            for batch in self.tasks.get(task) {
                // SAFETY: the call is this launch's, and each batch belongs to one task.
                unsafe { self.compute(call, worker, batch) };
            }
        });
    }
}

impl SizedSmall {
    /// # Safety
    /// `call` must be this launch's, `worker` this thread's, and no other thread may store `batch`.
    #[inline]
    unsafe fn compute(&self, call: &Call, worker: &Worker, batch: usize) {
        let start = |factor: &Access<isize>| {
            call.input(factor.input).cast::<f32>().wrapping_offset(factor.index.origin(batch))
        };
        let sums = match &self.output {
            Some(output) => output.grid(call.output(0).cast(), [batch, 0, 0]),
            None => self.sums.grid(worker.scratch),
        };
        let matrices = Matrices { left: start(&self.left), right: start(&self.right), sums };
        for tile in &self.tiles {
            // SAFETY: the tile was made for these matrices, on this processor.
            unsafe { (tile.sum)(tile, &matrices) };
        }
        if self.output.is_none() {
            let whole = Patch { batch, rows: 0..self.rows, columns: 0..self.columns };
            // SAFETY: the sums are whole, and the caller's promise is passed on.
            unsafe { self.epilogue.run(call, worker, whole, sums) };
        }
    }
}

/// Where one product's matrices start.
struct Matrices {
    left: *const f32,
    right: *const f32,
    sums: Grid,
}

/// A part of each product that is summed without leaving the vector registers.
struct Registers {
    sum: Sum,
    level: Level,
    first_row: usize,
    /// Where its vectors start.
    columns: [usize; MAX_VECTORS],
    depth: usize,
    /// From one left-hand row to the next.
    apart: isize,
    /// From one depth to the next, on the left and on the right.
    steps: [isize; 2],
}

type Sum = unsafe fn(&Registers, &Matrices);

impl Registers {
    /// [`sum`](Self::sum) for a tile of this shape.
    fn sum_for(rows: usize, vectors: usize) -> Sum {
        macro_rules! shapes {
            ($($vectors:literal: $($rows:literal)*),*) => {
                match (rows, vectors) {
                    $($(($rows, $vectors) => Self::sum::<$rows, $vectors>,)*)*
                    _ => unreachable!("every tile fits the registers"),
                }
            };
        }
        shapes!(1: 1 2 3 4 5 6, 2: 1 2 3 4 5 6, 3: 1 2 3)
    }

    /// # Safety
    /// The matrices must have that many rows and vectors here, and the sums be this thread's own.
    unsafe fn sum<const ROWS: usize, const VECTORS: usize>(&self, matrices: &Matrices) {
        // SAFETY: every access is to elements of these matrices, and arrays are aligned like them.
        dispatch!(self.level, simd => unsafe {
            let Self { first_row, columns, depth, apart, steps, .. } = *self;
            let Matrices { left, mut right, sums } = *matrices;
            let mut left = left.wrapping_offset(first_row as isize * apart);
            let zero = f32x8::splat(simd, 0.0);
            let mut totals = [[zero; VECTORS]; ROWS];
            for _ in 0..depth {
                let mut values = [zero; VECTORS];
                for vector in 0..VECTORS {
                    let from = right.add(columns[vector]).cast::<[f32; LANES]>();
                    values[vector] = f32x8::load_array(simd, from.read());
                }
                for row in 0..ROWS {
                    let factor = f32x8::splat(simd, *left.offset(row as isize * apart));
                    for vector in 0..VECTORS {
                        totals[row][vector] = factor.mul_add(values[vector], totals[row][vector]);
                    }
                }
                (left, right) = (left.wrapping_offset(steps[0]), right.wrapping_offset(steps[1]));
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let to = sums.at(first_row + row, columns[vector]).start;
                    to.cast::<[f32; LANES]>().write(totals[row][vector].to_array());
                }
            }
        });
    }
}
