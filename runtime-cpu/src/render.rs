//! Making a nest runnable, by either renderer.

use std::fmt;
use std::sync::Arc;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Kernel};

use crate::evaluator::Evaluator;
use crate::extremes::Extremes;
use crate::isa;
use crate::launch::{Call, Worker, evaluate};
use crate::loop_nest::{LOCALS, Local, LoopNest, Written, ZERO_BYTES};
use crate::machine::Machine;
use crate::vector_ir::{Runnable, Target};
use crate::watch::{Stored, Watch};

/// The most axes that a kernel has.
const MAX_AXES: usize = 64;

/// How a function is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Renderer {
    /// As machine code.
    Jit,
    /// By the evaluator, with vectors of this many lanes.
    Portable(usize),
}

impl fmt::Display for Renderer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Jit => f.write_str("jit"),
            Self::Portable(lanes) => write!(f, "portable{lanes}"),
        }
    }
}

/// A nest of a kernel, rendered.
pub(crate) struct Rendered {
    runnable: Box<dyn Runnable>,
    dimensions: Vec<Dim>,
    scratch: Dim,
    stored: Vec<Stored>,
}

impl Rendered {
    /// `kernel` must have had its math functions expanded.
    pub(crate) fn new(
        machine: &Machine,
        kernel: &Kernel,
        nest: &LoopNest,
        renderer: Renderer,
    ) -> Result<Self, DeviceError> {
        let write =
            |lanes| nest.write(kernel, Target { lanes, in_registers: renderer == Renderer::Jit });
        let (runnable, dimensions, scratch): (Box<dyn Runnable>, _, _) = match renderer {
            Renderer::Portable(lanes) => {
                let Written { function, dimensions, scratch } = write(lanes);
                (Box::new(Evaluator::new(function, machine.level)), dimensions, scratch)
            }
            Renderer::Jit => {
                let is_off =
                    || DeviceError::Unsupported("generating machine code is turned off".into());
                let generate =
                    isa::generator(machine.isa).filter(|_| machine.jit).ok_or_else(is_off)?;
                let mut written = write(machine.isa.lanes());
                if written.function.has_wide_lanes() {
                    written = write(machine.isa.lanes() / 2);
                }
                (
                    Box::new(generate(&written.function, machine)?),
                    written.dimensions,
                    written.scratch,
                )
            }
        };
        Ok(Self { runnable, dimensions, scratch, stored: Stored::all(kernel, nest) })
    }

    pub(crate) fn code(&self) -> String {
        self.runnable.code()
    }

    pub(crate) fn workspace(&self) -> usize {
        self.runnable.workspace()
    }

    /// The bytes of [`Local::Memory`] that it uses as scratch.
    pub(crate) fn scratch(&self, sizes: &Sizes) -> Result<usize, DeviceError> {
        Ok(sizes.size(&self.scratch)?)
    }

    /// What shows `extremes` the part of `output` that a run has stored, if anything can.
    pub(crate) fn watch(
        &self,
        output: usize,
        sizes: &Sizes,
        extremes: &Arc<Extremes>,
    ) -> Option<Watch> {
        self.stored.iter().find(|stored| stored.output == output)?.watch(sizes, extremes)
    }

    /// Its table of dimensions.
    pub(crate) fn dimensions(&self, sizes: &Sizes) -> Result<Vec<i64>, DeviceError> {
        self.dimensions.iter().map(|dim| evaluate(dim, sizes)).collect()
    }

    /// # Safety
    /// `call` must have the kernel's operands, large enough at the sizes that `dimensions` is for.
    /// `locals` must give ranges within the axes, none empty, and the memory that the nest uses.
    /// `worker` must have the [`workspace`](Self::workspace), and be this thread's.
    #[inline]
    pub(crate) unsafe fn run(
        &self,
        call: &Call<'_>,
        dimensions: &[i64],
        locals: &[i64],
        worker: &Worker,
    ) {
        let tables = [call.operands.as_ptr().cast(), dimensions.as_ptr(), locals.as_ptr()];
        // SAFETY: a nest accesses only what its kernel does within the ranges given.
        unsafe { self.runnable.run(&tables, worker.workspace) }
    }
}

/// Calls `body` with a table of locals that has room for the ranges of `ranged` axes.
#[inline]
pub(crate) fn with_locals(memory: *mut u8, ranged: usize, body: impl FnOnce(&mut [i64])) {
    const FEW_AXES: usize = 6;
    static ZEROS: [u64; ZERO_BYTES / 8] = [0; ZERO_BYTES / 8];
    let (mut few, mut many);
    let locals: &mut [i64] = if ranged <= FEW_AXES {
        few = [0; LOCALS + 2 * FEW_AXES];
        &mut few
    } else {
        many = [0; LOCALS + 2 * MAX_AXES];
        &mut many
    };
    locals[Local::Memory as usize] = memory.expose_provenance() as i64;
    locals[Local::Zeros as usize] = ZEROS.as_ptr().expose_provenance() as i64;
    body(locals);
}

/// How many vectors to work on side by side: enough to hide the latency of a long chain of
/// arithmetic, and few enough that their values stay in registers.
pub(crate) fn unrolling(machine: &Machine, kernel: &Kernel, renderer: Renderer) -> usize {
    const LONG_BODY: usize = 400;
    if renderer != Renderer::Jit || kernel.body.len() > LONG_BODY {
        return 1;
    }
    let (registers, live) = (machine.isa.registers() - 4, most_live(kernel));
    // A few values in memory cost less than a chain that runs alone.
    match registers / live {
        4.. => 4,
        _ if 4 * live <= 3 * registers => 2,
        _ => 1,
    }
}

/// The most values that are needed at once, leaving out those that never change.
fn most_live(kernel: &Kernel) -> usize {
    let (body, dependence) = (&kernel.body, kernel.dependence());
    let (mut is_live, mut live, mut most) = (vec![false; body.len()], 0_usize, 1);
    for (value, inst) in body.iter().rev() {
        live -= usize::from(is_live[value.index()]);
        for operand in inst.operands() {
            let varies = !dependence[operand.index()].is_empty();
            live += usize::from(varies && !std::mem::replace(&mut is_live[operand.index()], true));
        }
        most = most.max(live);
    }
    most
}
