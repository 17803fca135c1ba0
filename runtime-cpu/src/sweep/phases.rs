//! A launch as *phases*: nests that run one after another, each shared out among the threads, with
//! temporary arrays between them. Most kernels have one.

use std::sync::Arc;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Axis, DeviceError, Operand, Pass, Role, Slot};
use smallvec::SmallVec;

use super::choice::cost_per_position;
use super::plan::Plan;
use crate::boxes::for_each_box;
use crate::launch::{Call, Launcher, Needs, Prepared, count};
use crate::machine::Machine;
use crate::memory::LINE;
use crate::nest::{Blocks, LOCALS};
use crate::render::{Rendered, with_locals};

/// A phase that is thought to take less than this runs on the calling thread alone, unless its plan
/// says otherwise.
pub(super) const INLINE_NS: f64 = 6000.0;
/// About how long a task is, unless that would make too many.
const TASK_NS: f64 = 3000.0;
/// Enough tasks that a thread which starts late or runs slowly does not hold up the rest.
const TASKS_PER_THREAD: usize = 16;

pub(super) struct Phases {
    /// The size of each, in bytes.
    temporaries: Vec<Dim>,
    phases: Vec<Arc<Phase>>,
}

struct Phase {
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
    threads: usize,
    /// See [`Plan::shared`].
    shared: Option<bool>,
}

impl Phases {
    /// No phases yet, for a launch with these `scratch` arrays.
    pub(super) fn new(scratch: &[Operand]) -> Self {
        Self { temporaries: scratch.iter().map(Operand::bytes).collect(), phases: Vec::new() }
    }

    /// Adds a phase that runs a pass by `plan`.
    pub(super) fn add(
        &mut self,
        machine: &Machine,
        Pass { mut kernel, inputs, outputs, .. }: Pass,
        plan: &Plan,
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
        self.phases.push(Arc::new(Phase {
            rendered: Rendered::new(machine, &kernel, &nest, plan.renderer)?,
            slots: (!is_direct).then_some(slots),
            grid: shared.iter().map(size).collect(),
            turn,
            positions,
            ns_per_position,
            threads: machine.threads,
            shared: plan.shared,
        }));
        Ok(())
    }
}

impl Launcher for Phases {
    fn code(&self) -> String {
        self.phases.iter().map(|phase| phase.rendered.code()).collect::<Vec<_>>().join("\n")
    }

    fn prepare(&self, sizes: &Sizes) -> Result<Box<dyn Prepared>, DeviceError> {
        let mut sized = SizedPhases::default();
        for bytes in &self.temporaries {
            sized.temporaries.push(sized.needs.shared);
            sized.needs.shared =
                sized.needs.shared.saturating_add(count(bytes, sizes)?.next_multiple_of(LINE));
        }
        for phase in &self.phases {
            let grid = phase
                .grid
                .iter()
                .map(|size| count(size, sizes))
                .collect::<Result<SmallVec<_>, _>>()?;
            let (parallel, inner) =
                (count(&phase.positions[0], sizes)?, count(&phase.positions[1], sizes)?);
            let cells: usize = grid.iter().product();
            if parallel == 0 || cells == 0 {
                continue;
            }
            let ns = phase.ns_per_position * parallel as f64 * inner as f64;
            let tasks = match phase.threads {
                threads if threads == 1 || !phase.shared.unwrap_or(ns >= INLINE_NS) => 1,
                threads => ((ns / TASK_NS) as usize).clamp(2, threads * TASKS_PER_THREAD),
            };
            let tasks = if tasks > phase.threads { tasks - tasks % phase.threads } else { tasks };
            let turn = Some(count(&phase.turn, sizes)?)
                .filter(|turn| cells / turn >= 2 * phase.threads)
                .unwrap_or(1);
            let tasks = tasks.min(cells / turn);
            let (per_worker, workspace) =
                (phase.rendered.scratch(sizes)?, phase.rendered.workspace());
            sized.needs = sized.needs.max(Needs { shared: 0, per_worker, workspace });
            let dimensions = phase.rendered.dimensions(sizes)?;
            sized.phases.push(SizedPhase {
                phase: phase.clone(),
                dimensions,
                grid,
                cells,
                turn,
                tasks,
            });
        }
        Ok(Box::new(sized))
    }
}

#[derive(Default)]
struct SizedPhases {
    needs: Needs,
    /// Where each starts in the shared scratch memory.
    temporaries: Vec<usize>,
    phases: SmallVec<[SizedPhase; 1]>,
}

struct SizedPhase {
    phase: Arc<Phase>,
    dimensions: Vec<i64>,
    grid: SmallVec<[usize; 4]>,
    cells: usize,
    turn: usize,
    tasks: usize,
}

impl Prepared for SizedPhases {
    fn needs(&self) -> Needs {
        self.needs
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<(), String> {
        for sized in &self.phases {
            let Some(slots) = &sized.phase.slots else {
                // SAFETY: the caller's promise.
                unsafe { sized.run(call) };
                continue;
            };
            let address = |slot: &Slot| match *slot {
                Slot::Input(position) => call.input(position).cast_mut(),
                Slot::Output(position) => call.output(position),
                Slot::Scratch(position) => call.shared().wrapping_add(self.temporaries[position]),
            };
            let operands: SmallVec<[_; 64]> = slots.iter().map(address).collect();
            // SAFETY: the temporaries are within the shared memory, at the sizes that phases expect.
            unsafe { sized.run(&Call { operands: &operands, ..*call }) };
        }
        Ok(())
    }
}

impl SizedPhase {
    /// # Safety
    /// `call` must have this phase's operands, and the memory that it needs.
    unsafe fn run(&self, call: &Call<'_>) {
        call.parallel(self.tasks, |task, worker| {
            let start = |task: usize| match task {
                0 => 0,
                _ if task == self.tasks => self.cells,
                _ => task * (self.cells / self.turn) / self.tasks * self.turn,
            };
            let cells = start(task)..start(task + 1);
            with_locals(worker.scratch(), self.grid.len(), |locals| {
                for_each_box(&self.grid, cells, locals, LOCALS, |locals| {
                    // SAFETY: the box is within the grid, and no other task writes what it does.
                    unsafe { self.phase.rendered.run(call, &self.dimensions, locals, worker) }
                });
            });
        });
    }
}
