//! Making a nest runnable, by either renderer.

use std::fmt;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Kernel};

use crate::evaluator::Evaluator;
use crate::launch::{Call, Worker, count, evaluate};
use crate::machine::{Isa, Machine};
use crate::nest::{LOCALS, Local, Nest, Written, ZERO_BYTES};
use crate::routine::{Tables, Target};

/// The most axes that a kernel has.
const MAX_AXES: usize = 64;

/// How a routine is run.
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

/// Whether there is a code generator for `isa`, and the system lets its code run.
pub(crate) fn can_generate_code(isa: Isa) -> bool {
    #[cfg(target_arch = "x86_64")]
    if isa != Isa::Portable {
        return crate::jit::is_permitted();
    }
    false
}

/// A routine that is ready to run.
pub(crate) trait Runnable: Send + Sync {
    /// The bytes of workspace in which it holds its registers.
    fn workspace(&self) -> usize;

    /// Its instructions, to read.
    fn code(&self) -> String;

    /// # Safety
    /// The tables must have the words that the routine reads, and lead it only to valid memory.
    /// `workspace` must be as large as asked for, initialised, and start on a cache line.
    unsafe fn run(&self, tables: &Tables, workspace: *mut u8);
}

/// A nest of a kernel, rendered.
pub(crate) struct Rendered {
    runnable: Box<dyn Runnable>,
    dimensions: Vec<Dim>,
    scratch: Dim,
}

impl Rendered {
    /// `kernel` must have had its math functions expanded.
    pub(crate) fn new(
        machine: &Machine,
        kernel: &Kernel,
        nest: &Nest,
        renderer: Renderer,
    ) -> Result<Self, DeviceError> {
        let write =
            |lanes| nest.write(kernel, Target { lanes, in_registers: renderer == Renderer::Jit });
        let (runnable, dimensions, scratch): (Box<dyn Runnable>, _, _) = match renderer {
            Renderer::Portable(lanes) => {
                let Written { routine, dimensions, scratch } = write(lanes);
                (Box::new(Evaluator::new(routine, machine.level)), dimensions, scratch)
            }
            #[cfg(target_arch = "x86_64")]
            Renderer::Jit if machine.jit => {
                let mut written = write(machine.isa.lanes());
                if written.routine.has_wide_lanes() {
                    written = write(machine.isa.lanes() / 2);
                }
                let code = crate::jit::MachineCode::new(&written.routine, machine)?;
                (Box::new(code), written.dimensions, written.scratch)
            }
            Renderer::Jit => {
                return Err(DeviceError::Unsupported(
                    "generating machine code is turned off".into(),
                ));
            }
        };
        Ok(Self { runnable, dimensions, scratch })
    }

    pub(crate) fn code(&self) -> String {
        self.runnable.code()
    }

    pub(crate) fn workspace(&self) -> usize {
        self.runnable.workspace()
    }

    /// The bytes of [`Local::Memory`] that it uses as scratch.
    pub(crate) fn scratch(&self, sizes: &Sizes) -> Result<usize, DeviceError> {
        count(&self.scratch, sizes)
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
