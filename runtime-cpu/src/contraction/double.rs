//! Products of `f64`s. They are lowered as sweeps, and one with no prologue or epilogue is
//! recognised here. Both factors are copied into panels, a patch and a slice at a time.

#![allow(clippy::needless_range_loop, reason = "plain indices unroll into registers")]

use fearless_simd::{Level, dispatch, prelude::*};
use pleach_graph::{BinaryOp, DType, Dim, ReduceOp, Sizes};
use pleach_kernel::{DeviceError, Form, Inst, Kernel, Role};

use super::access::{Access, Affine, Roles, Window};
use super::plan::{Extents, Limits, Patch, Plan};
use crate::launch::{Call, Launcher, Needs, Prepared, count, misfit};
use crate::machine::Machine;

/// The rows of a register tile.
const HEIGHT: usize = 6;
/// The most rows and columns in a patch, and depths in a slice.
const ROWS: usize = 96;
const COLUMNS: usize = 128;
const DEPTH: usize = 192;

/// A worker's scratch memory. The sums lie tile by tile.
#[repr(C)]
struct Buffers {
    left: [f64; ROWS * DEPTH],
    right: [f64; DEPTH * COLUMNS],
    sums: [f64; ROWS * COLUMNS],
}

struct Operands<T> {
    left: Access<T>,
    right: Access<T>,
    /// Its depth is the result's columns.
    result: Affine<T>,
}

struct Double {
    operands: Operands<Dim>,
    /// Batches, rows, columns and depth.
    extents: [Dim; 4],
    level: Level,
    threads: usize,
}

struct Planned {
    operands: Operands<isize>,
    plan: Plan,
    level: Level,
}

/// Whether `kernel` is such a product and fills a register tile.
pub(crate) fn suits(kernel: &Kernel, sizes: &Sizes) -> bool {
    let fills = |size: Dim| size.evaluate(sizes).is_some_and(|size| size >= HEIGHT as i64);
    recognise(kernel).is_some_and(|(_, [_, rows, columns, _])| fills(rows) && fills(columns))
}

pub(crate) fn compile(
    machine: &Machine,
    kernel: &Kernel,
) -> Result<Box<dyn Launcher>, DeviceError> {
    let (operands, extents) = recognise(kernel).ok_or_else(misfit)?;
    Ok(Box::new(Double { operands, extents, level: machine.level, threads: machine.threads }))
}

fn recognise(kernel: &Kernel) -> Option<(Operands<Dim>, [Dim; 4])> {
    let (Form::MapReduce, [store]) = (kernel.form, &kernel.stores[..]) else { return None };
    let Inst::Reduce(ReduceOp::Sum, term) = kernel.body[store.value] else { return None };
    let Inst::Binary(BinaryOp::Mul, left, right) = kernel.body[term] else { return None };
    let dependence = kernel.dependence();
    if store.index.axes(&dependence).meets(kernel.axes_of(Role::Reduced)) {
        return None;
    }
    let mut product = kernel.clone();
    for axis in kernel.axes_of(Role::Parallel).iter() {
        product.axes[axis.0].role =
            match [left, right].map(|factor| dependence[factor.index()].contains(axis)) {
                [true, true] => Role::Batch,
                [false, true] => Role::Column,
                [_, false] => Role::Row,
            };
    }
    let factor = |value, line| {
        let access = Access::of_any(&product, value, Roles { line, depth: Role::Reduced })?;
        (access.dtype == DType::F64 && access.bounds.is_empty()).then_some(access)
    };
    let operands = Operands {
        left: factor(left, Role::Row)?,
        right: factor(right, Role::Column)?,
        result: Affine::of(&product, &store.index, Roles { line: Role::Row, depth: Role::Column })?,
    };
    Some((
        operands,
        [Role::Batch, Role::Row, Role::Column, Role::Reduced].map(|role| product.extent(role)),
    ))
}

impl Launcher for Double {
    fn code(&self) -> String {
        String::new()
    }

    fn prepare(&self, sizes: &Sizes) -> Result<Box<dyn Prepared>, DeviceError> {
        let Operands { left, right, result } = &self.operands;
        let operands = Operands {
            left: left.bind(sizes)?,
            right: right.bind(sizes)?,
            result: result.bind(sizes)?,
        };
        let [batches, rows, columns, depth] = self.extents.each_ref().map(|dim| count(dim, sizes));
        let extents = Extents { batches: batches?, rows: rows?, columns: columns?, depth: depth? };
        let column_unit = dispatch!(self.level, simd => width(simd));
        let limits = Limits {
            rows: ROWS,
            columns: COLUMNS,
            depth: DEPTH,
            split: usize::MAX,
            row_unit: HEIGHT,
            column_unit,
            copies: [false; 2],
            reads_rows: false,
        };
        let plan = Plan::new(extents, None, limits, self.threads).unsplit();
        Ok(Box::new(Planned { operands, plan, level: self.level }))
    }
}

impl Prepared for Planned {
    fn needs(&self) -> Needs {
        Needs { per_worker: size_of::<Buffers>(), ..Needs::default() }
    }

    unsafe fn run(&self, call: &Call) -> Result<(), String> {
        call.parallel(self.plan.tasks.count, |task, worker| {
            for patch in self.plan.tasks.get(task).map(|patch| self.plan.patch(patch)) {
                // SAFETY: the scratch is this worker's, the call this launch's, and patches do not
                // overlap.
                dispatch!(self.level, simd => unsafe {
                    self.compute(simd, call, &patch, &mut *worker.scratch().cast())
                });
            }
        });
        Ok(())
    }
}

/// The columns of a register tile.
#[inline(always)]
fn width<S: Simd>(_: S) -> usize {
    2 * S::f64s::LEN
}

impl Planned {
    /// # Safety
    /// `call` must be this launch's, and no other thread may store `patch`.
    #[inline(always)]
    unsafe fn compute<S: Simd>(&self, simd: S, call: &Call, patch: &Patch, buffers: &mut Buffers) {
        let (Operands { left, right, result }, width) = (&self.operands, width(simd));
        let (rows, columns) = (patch.rows.len(), patch.columns.len());
        let (down, across) = (rows.div_ceil(HEIGHT), columns.div_ceil(width));
        let sums = &mut buffers.sums[..down * across * HEIGHT * width];
        sums.fill(0.0);
        for depths in self.plan.slices_of(0) {
            let window = |lines| Window { batch: patch.batch, lines, depths: depths.clone() };
            // SAFETY: the windows are within the factors.
            let (left, right) = unsafe {
                (
                    pack(left, call, &window(patch.rows.clone()), HEIGHT, &mut buffers.left),
                    pack(right, call, &window(patch.columns.clone()), width, &mut buffers.right),
                )
            };
            for column in 0..across {
                let right = &right[column * width * depths.len()..][..width * depths.len()];
                for row in 0..down {
                    let left = &left[row * HEIGHT * depths.len()..][..HEIGHT * depths.len()];
                    add_tile(
                        simd,
                        left,
                        right,
                        &mut sums[(column * down + row) * HEIGHT * width..],
                    );
                }
            }
        }
        let (mut row_offsets, mut column_offsets) = ([0; ROWS], [0; COLUMNS]);
        result.line.list(patch.rows.start, &mut row_offsets[..rows]);
        result.depth.list(patch.columns.start, &mut column_offsets[..columns]);
        let output = call.output(0).cast::<f64>().wrapping_offset(result.origin(patch.batch));
        for (row, start) in row_offsets[..rows].iter().enumerate() {
            for (column, offset) in column_offsets[..columns].iter().enumerate() {
                let sum = sums[(column / width * down * HEIGHT + row) * width + column % width];
                // SAFETY: it is an element of this patch of the result.
                unsafe { *output.wrapping_offset(start + offset) = sum };
            }
        }
    }
}

/// Copies `window` into panels of `width` lines, and gives those. The last repeats a line to be full.
///
/// # Safety
/// `call` must be this launch's, and the window within the factor and the limits.
#[inline(always)]
unsafe fn pack<'a>(
    access: &Access<isize>,
    call: &Call,
    window: &Window,
    width: usize,
    to: &'a mut [f64],
) -> &'a [f64] {
    let (count, depth) = (window.lines.len(), window.depths.len());
    let (mut lines, mut depths) = ([0; COLUMNS], [0; DEPTH]);
    access.index.line.list(window.lines.start, &mut lines[..count]);
    access.index.depth.list(window.depths.start, &mut depths[..depth]);
    let (first, padded) = (lines[0], count.next_multiple_of(width));
    lines[count..padded].fill(first);
    let from =
        call.input(access.input).cast::<f64>().wrapping_offset(access.index.origin(window.batch));
    let panels = &mut to[..padded * depth];
    for panel in 0..padded / width {
        let lines = &lines[panel * width..][..width];
        for at in 0..depth {
            let across = &mut panels[(panel * depth + at) * width..][..width];
            for line in 0..width {
                // SAFETY: it is an element of the window.
                across[line] = unsafe { *from.wrapping_offset(lines[line] + depths[at]) };
            }
        }
    }
    panels
}

#[inline(always)]
fn add_tile<S: Simd>(simd: S, left: &[f64], right: &[f64], sums: &mut [f64]) {
    let lanes = S::f64s::LEN;
    let mut totals = [[S::f64s::splat(simd, 0.0); 2]; HEIGHT];
    let (mut lefts, mut rights) = (left, right);
    while let (Some((left, more_lefts)), Some((right, more_rights))) =
        (lefts.split_first_chunk::<HEIGHT>(), rights.split_at_checked(2 * lanes))
    {
        (lefts, rights) = (more_lefts, more_rights);
        let low = S::f64s::from_slice(simd, &right[..lanes]);
        let high = S::f64s::from_slice(simd, &right[lanes..]);
        for row in 0..HEIGHT {
            let factor = S::f64s::splat(simd, left[row]);
            totals[row] =
                [factor.mul_add(low, totals[row][0]), factor.mul_add(high, totals[row][1])];
        }
    }
    for row in 0..HEIGHT {
        for half in 0..2 {
            let sums = &mut sums[(2 * row + half) * lanes..][..lanes];
            (S::f64s::from_slice(simd, sums) + totals[row][half]).store_slice(sums);
        }
    }
}
