//! Scatters that add. Each thread takes a share of the updates and has totals of its own, which are
//! then added up in order. So the number of threads fixes the bits.

use std::marker::PhantomData;
use std::num::Wrapping;
use std::ops::{AddAssign, Range};

use pleach_graph::{Dim, ReduceOp, Sizes};
use pleach_kernel::{DeviceError, Kernel, Role, Ty};

use super::stretches::{STRETCH, Stretch, TASK_VALUES, patches, pieces, share};
use crate::launch::{Call, Launcher, Needs, Prepared, Worker, misfit};
use crate::machine::Machine;
use crate::memory::LINE;
use crate::tiles::map::{BoundTileMap, TileMap};

/// From this many columns, a loop nest fills its vectors with one row.
const WIDE_ROW: usize = 16;

trait Term: AddAssign + Copy + Default + Send + Sync + 'static {}

impl<T: AddAssign + Copy + Default + Send + Sync + 'static> Term for T {}

struct Sums<T> {
    /// The targets and the updates.
    maps: [TileMap; 2],
    has_rows: bool,
    shape: [Dim; 3],
    term: PhantomData<T>,
}

struct SizedSums<T> {
    maps: [BoundTileMap; 2],
    /// Whether an update is a row of the tiles, and not one of their elements.
    has_rows: bool,
    counts: Counts,
    copies: usize,
    term: PhantomData<T>,
}

#[derive(Clone, Copy)]
struct Counts {
    updates: usize,
    targets: usize,
    width: usize,
}

/// Whether `kernel` is such a scatter, and if so whether this schedule is likely to be its best.
pub(crate) fn may_win(machine: &Machine, kernel: &Kernel, sizes: &Sizes) -> Option<bool> {
    let counts = Counts::at(&shape(kernel)?, sizes).ok()?;
    Some(counts.width < WIDE_ROW || counts.copies(machine) * WIDE_ROW > counts.width)
}

pub(crate) fn compile(
    machine: &Machine,
    kernel: &Kernel,
) -> Result<Box<dyn Launcher>, DeviceError> {
    let (scatter, shape) = kernel.as_scatter().zip(shape(kernel)).ok_or_else(misfit)?;
    let (has_rows, in_line) =
        (!kernel.axes_of(Role::Parallel).is_empty(), [Role::Row, Role::Serial]);
    let roles = if has_rows { [Role::Serial, Role::Parallel] } else { in_line };
    let maps = [
        TileMap::new(machine, kernel, in_line, None, Some(scatter.target))?,
        TileMap::new(machine, kernel, roles, None, Some(scatter.update))?,
    ];
    Ok(match kernel.body.ty(scatter.update) {
        Ty::F32 => Box::new(Sums::<f32> { maps, has_rows, shape, term: PhantomData }),
        Ty::F64 => Box::new(Sums::<f64> { maps, has_rows, shape, term: PhantomData }),
        Ty::I64 => Box::new(Sums::<Wrapping<i64>> { maps, has_rows, shape, term: PhantomData }),
        _ => Box::new(Sums::<Wrapping<i32>> { maps, has_rows, shape, term: PhantomData }),
    })
}

/// The [`Counts`] of a scatter that adds, if its elements are stored as they are computed.
fn shape(kernel: &Kernel) -> Option<[Dim; 3]> {
    let scatter = kernel.as_scatter()?;
    (scatter.combine == Some(ReduceOp::Sum) && kernel.outputs[0].dtype.size() >= 4)
        .then(|| [kernel.extent(Role::Serial), scatter.targets, kernel.extent(Role::Parallel)])
}

impl Counts {
    fn at(shape: &[Dim; 3], sizes: &Sizes) -> Result<Self, DeviceError> {
        let [updates, targets, width] = shape.each_ref().map(|dim| sizes.size(dim));
        Ok(Self { updates: updates?, targets: targets?, width: width? })
    }

    /// How many sets of totals pay for being cleared and added up.
    fn copies(self, machine: &Machine) -> usize {
        let worth_a_task = self.updates * self.width / TASK_VALUES;
        (self.updates / self.targets.max(1)).min(worth_a_task).clamp(1, machine.threads)
    }

    fn elements(self) -> usize {
        self.targets * self.width
    }
}

impl<T: Term> Launcher for Sums<T> {
    fn code(&self) -> String {
        self.maps.each_ref().map(TileMap::code).join("\n")
    }

    fn prepare(&self, machine: &Machine, sizes: &Sizes) -> Result<Box<dyn Prepared>, DeviceError> {
        let (counts, has_rows) = (Counts::at(&self.shape, sizes)?, self.has_rows);
        let (maps, copies) =
            ([self.maps[0].bind(sizes)?, self.maps[1].bind(sizes)?], counts.copies(machine));
        Ok(Box::new(SizedSums::<T> { maps, has_rows, counts, copies, term: PhantomData }))
    }
}

impl<T: Term> Prepared for SizedSums<T> {
    fn needs(&self) -> Needs {
        let workspace = self.maps[0].workspace().max(self.maps[1].workspace());
        Needs { shared: (self.copies - 1) * self.copy_bytes(), per_worker: 0, workspace }
    }

    unsafe fn run(&self, call: &Call<'_>) {
        let (copies, elements) = (self.copies, self.counts.elements());
        let totals = |copy: usize, range: Range<usize>| {
            let start = match copy {
                0 => call.output(0),
                _ => call.shared.wrapping_add((copy - 1) * self.copy_bytes()),
            };
            // SAFETY: each copy has the output's elements, and the tasks below take different ones.
            unsafe {
                std::slice::from_raw_parts_mut(start.cast::<T>().add(range.start), range.len())
            }
        };
        call.parallel(copies, |copy, worker| {
            let own = totals(copy, 0..elements);
            if copy > 0 {
                own.fill(T::default());
            }
            // SAFETY: the caller's promise.
            unsafe { self.add(call, worker, share(self.counts.updates, copy, copies), own) };
        });
        let tasks = (elements * (copies - 1) / (4 * TASK_VALUES)).clamp(1, copies);
        call.parallel(tasks, |task, _| {
            let own = share(elements, task, tasks);
            (1..copies).for_each(|copy| add_to(totals(0, own.clone()), totals(copy, own.clone())));
        });
    }
}

impl<T: Term> SizedSums<T> {
    fn copy_bytes(&self) -> usize {
        (self.counts.elements() * size_of::<T>()).next_multiple_of(LINE)
    }

    /// # Safety
    /// That of [`Prepared::run`], with `worker` this thread's.
    unsafe fn add(
        &self,
        call: &Call<'_>,
        worker: &Worker,
        updates: Range<usize>,
        totals: &mut [T],
    ) {
        let (mut targets, mut terms, width) =
            (Stretch::<u32>::new(), Stretch::<T>::new(), self.counts.width);
        for updates in pieces(updates, STRETCH) {
            // SAFETY: the caller's promise.
            let targets = unsafe { targets.fill(&self.maps[0], call, worker, [&(0..1), &updates]) };
            if totals.is_empty() {
                continue;
            } else if !self.has_rows {
                // SAFETY: the caller's promise.
                let terms = unsafe { terms.fill(&self.maps[1], call, worker, [&(0..1), &updates]) };
                targets
                    .iter()
                    .zip(terms)
                    .for_each(|(&target, &term)| totals[target as usize] += term);
                continue;
            }
            for [rows, columns] in patches(updates.clone(), 0..width) {
                // SAFETY: the caller's promise.
                let terms = unsafe { terms.fill(&self.maps[1], call, worker, [&rows, &columns]) };
                for (&target, row) in
                    targets[rows.start - updates.start..].iter().zip(terms.chunks(columns.len()))
                {
                    add_to(&mut totals[target as usize * width + columns.start..], row);
                }
            }
        }
    }
}

fn add_to<T: Term>(totals: &mut [T], terms: &[T]) {
    totals.iter_mut().zip(terms).for_each(|(total, &term)| *total += term);
}
