//! The passes of a [`MultiPass`](pleach_kernel::MultiPass), as loop nests that run one after another,
//! each shared out among the threads. Most kernels have one.

use std::sync::Arc;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Axis, DeviceError, Operand, Pass, Role, Slot};
use smallvec::SmallVec;

use super::choice::{INLINE_NS, cost_per_position};
use super::plan::LoopPlan;
use crate::boxes::{for_each_box, part_start};
use crate::extremes::Extremes;
use crate::launch::{Call, Launcher, Needs, Prepared};
use crate::loop_nest::{Blocks, LOCALS};
use crate::machine::Machine;
use crate::memory::whole_lines;
use crate::render::{Rendered, with_locals};
use crate::watch::Watch;

/// About how long a task is, unless that would make too many.
const TASK_NS: f64 = 3000.0;
/// The same in a browser, where the page can go on only between tasks.
const PAGE_TASK_NS: f64 = 500_000.0;
/// Enough tasks that a thread which starts late or runs slowly does not hold up the rest.
const TASKS_PER_THREAD: usize = 16;

pub(super) struct Passes {
    /// The size of each, in bytes.
    scratch: Vec<Dim>,
    passes: Vec<Arc<RenderedPass>>,
}

struct RenderedPass {
    rendered: Rendered,
    /// Where its inputs and outputs are, unless they are the launch's own.
    slots: Option<Vec<Slot>>,
    /// The sizes of the axes that threads share.
    grid: Vec<Dim>,
    /// The cells of the grid that a turn of its loops takes, which tasks should not part.
    turn: Dim,
    /// The number of positions over the parallel axes, and over the others.
    positions: [Dim; 2],
    ns_per_position: f64,
    /// See [`LoopPlan::shared`].
    shared: Option<bool>,
}

impl Passes {
    /// No passes yet, for a launch with these `scratch` arrays.
    pub(super) fn new(scratch: &[Operand]) -> Self {
        Self { scratch: scratch.iter().map(Operand::bytes).collect(), passes: Vec::new() }
    }

    /// Adds a pass, to be run by `plan`.
    pub(super) fn add(
        &mut self,
        machine: &Machine,
        Pass { mut kernel, inputs, outputs, .. }: Pass,
        plan: &LoopPlan,
        chunks: Option<Blocks>,
    ) -> Result<(), DeviceError> {
        let slots = [inputs, outputs].concat();
        let is_direct = !slots.iter().any(|slot| matches!(slot, Slot::Scratch(_)));
        let selector = chunks.iter().map(|chunks| chunks.selector).collect();
        let parallel = kernel.positions(kernel.axes_of(Role::Parallel).without(selector));
        let positions = [parallel, kernel.extent(Role::Reduced) * kernel.extent(Role::Serial)];
        let ns_per_position = cost_per_position(machine, &kernel, plan);
        let nest = plan.nest(&mut kernel, chunks);
        let size = |axis: &Axis| kernel.axes[axis.0].size.clone();
        let shared = &nest.outer[..nest.ranged];
        let turn = match shared.iter().position(|&axis| nest.unrolling(axis) > 1) {
            Some(row) => shared[row + 1..]
                .iter()
                .map(size)
                .fold(Dim::from(plan.rows as i64), |turn, size| turn * size),
            None => Dim::ONE,
        };
        self.passes.push(Arc::new(RenderedPass {
            rendered: Rendered::new(machine, &kernel, &nest, plan.renderer)?,
            slots: (!is_direct).then_some(slots),
            grid: shared.iter().map(size).collect(),
            turn,
            positions,
            ns_per_position,
            shared: plan.shared,
        }));
        Ok(())
    }
}

impl Launcher for Passes {
    fn code(&self) -> String {
        self.passes.iter().map(|pass| pass.rendered.code()).collect::<Vec<_>>().join("\n")
    }

    fn prepare(&self, machine: &Machine, sizes: &Sizes) -> Result<Box<dyn Prepared>, DeviceError> {
        let mut sized = SizedPasses::default();
        for bytes in &self.scratch {
            sized.scratch.push(sized.needs.shared);
            sized.needs.shared = sized.needs.shared.saturating_add(whole_lines(sizes.size(bytes)?));
        }
        for pass in &self.passes {
            let grid = sizes.shape(&pass.grid)?;
            let (parallel, inner) =
                (sizes.size(&pass.positions[0])?, sizes.size(&pass.positions[1])?);
            let cells: usize = grid.iter().product();
            if parallel == 0 || cells == 0 {
                continue;
            }
            let ns = pass.ns_per_position * parallel as f64 * inner as f64;
            let tasks = match machine.threads {
                _ if pleach_platform::IS_BROWSER => 1 + (ns / PAGE_TASK_NS) as usize,
                threads if threads == 1 || !pass.shared.unwrap_or(ns >= INLINE_NS) => 1,
                threads => ((ns / TASK_NS) as usize).clamp(2, threads * TASKS_PER_THREAD),
            };
            let tasks =
                if tasks > machine.threads { tasks - tasks % machine.threads } else { tasks };
            let turn = Some(sizes.size(&pass.turn)?)
                .filter(|turn| cells / turn >= 2 * machine.threads)
                .unwrap_or(1);
            let tasks = tasks.min(cells / turn);
            let (per_worker, workspace) =
                (pass.rendered.scratch(sizes)?, pass.rendered.workspace());
            sized.needs = sized.needs.max(Needs { shared: 0, per_worker, workspace });
            let dimensions = pass.rendered.dimensions(sizes)?;
            sized.passes.push(SizedPass {
                pass: pass.clone(),
                dimensions,
                grid,
                cells,
                turn,
                tasks,
                watch: None,
            });
        }
        Ok(Box::new(sized))
    }
}

#[derive(Default)]
struct SizedPasses {
    needs: Needs,
    /// Where each starts in the shared scratch memory.
    scratch: Vec<usize>,
    passes: SmallVec<[SizedPass; 1]>,
}

struct SizedPass {
    pass: Arc<RenderedPass>,
    dimensions: Vec<i64>,
    grid: SmallVec<[usize; 6]>,
    cells: usize,
    turn: usize,
    tasks: usize,
    watch: Option<Watch>,
}

impl Prepared for SizedPasses {
    fn needs(&self) -> Needs {
        self.needs
    }

    fn watch(&mut self, output: usize, sizes: &Sizes, extremes: &Arc<Extremes>) -> bool {
        let ([only], []) = (&mut self.passes[..], &self.scratch[..]) else { return false };
        only.watch = only.pass.rendered.watch(output, sizes, extremes);
        only.watch.is_some()
    }

    unsafe fn run(&self, call: &Call<'_>) {
        for sized in &self.passes {
            let Some(slots) = &sized.pass.slots else {
                // SAFETY: the caller's promise.
                unsafe { sized.run(call) };
                continue;
            };
            let address = |slot: &Slot| match *slot {
                Slot::Input(position) => call.input(position).cast_mut(),
                Slot::Output(position) => call.output(position),
                Slot::Scratch(position) => call.shared.wrapping_add(self.scratch[position]),
            };
            let operands: SmallVec<[_; 64]> = slots.iter().map(address).collect();
            // SAFETY: the scratch arrays are within the shared memory, at the sizes that passes expect.
            unsafe { sized.run(&Call { operands: &operands, ..*call }) };
        }
    }
}

impl SizedPass {
    /// # Safety
    /// `call` must have this pass's operands, and the memory that it needs.
    unsafe fn run(&self, call: &Call<'_>) {
        call.parallel(self.tasks, |task, worker| {
            let start = |task: usize| match task {
                0 => 0,
                _ if task == self.tasks => self.cells,
                _ => part_start(self.cells / self.turn, task, self.tasks) * self.turn,
            };
            let cells = start(task)..start(task + 1);
            with_locals(worker.scratch, self.grid.len(), |locals| {
                for_each_box(&self.grid, cells, locals, LOCALS, |locals| {
                    // SAFETY: the box is within the grid, and no other task writes what it does.
                    unsafe {
                        self.pass.rendered.run(call, &self.dimensions, locals, worker);
                        self.watch.iter().for_each(|watch| watch.see(call, locals));
                    }
                });
            });
        });
    }
}
