//! What a sequence needs of anything that it launches: a generated kernel or the user's own.

use std::sync::Arc;

use pleach_graph::{DType, Dim, Sizes, Tensor};
use pleach_kernel::{Buffer, Compiled, DeviceError, Operand};
use smallvec::SmallVec;

use crate::extremes::Extremes;
use crate::float_mode::FloatMode;
use crate::machine::Machine;
use crate::team::Team;

/// A kernel that has been built, for any values of its named dimensions.
pub(crate) trait Launcher: Send + Sync {
    /// See [`Compiled::code`].
    fn code(&self) -> String;

    /// Whether it is the user's own code, which runs in the caller's floating-point state.
    fn is_adopted(&self) -> bool {
        false
    }

    /// The layout of its own in which it reads `input`, if it has one.
    fn packing(&self, _input: usize) -> Option<&dyn Packing> {
        None
    }

    /// Works out everything that depends only on `sizes`.
    fn prepare(&self, machine: &Machine, sizes: &Sizes) -> Result<Box<dyn Prepared>, DeviceError>;

    /// The input whose extremes it begins by finding, if they may be given to it instead.
    fn measures(&self) -> Option<usize> {
        None
    }

    /// Like [`prepare`](Self::prepare), for runs before which those have been found.
    fn prepare_given(
        &self,
        machine: &Machine,
        sizes: &Sizes,
        _: Arc<Extremes>,
    ) -> Result<Box<dyn Prepared>, DeviceError> {
        self.prepare(machine, sizes)
    }
}

/// A layout for a constant input. See [`Compiled::packing`].
pub(crate) trait Packing {
    fn name(&self) -> String;

    /// The least size of a packed buffer.
    fn bytes(&self) -> usize;

    fn pack(&self, machine: &Machine, tensor: &Tensor) -> Result<Buffer, DeviceError>;
}

/// A kernel at given sizes.
pub(crate) trait Prepared: Send {
    /// The memory that a run needs beside its operands.
    fn needs(&self) -> Needs;

    /// Has each run show all that it stores in `output` to `extremes`, and says whether it will.
    fn watch(&mut self, _output: usize, _: &Sizes, _: &Arc<Extremes>) -> bool {
        false
    }

    /// Runs the kernel, without allocating. It fails by a panic.
    ///
    /// # Safety
    /// `call` must have the kernel's operands, each large enough, and the memory that it
    /// [`needs`](Self::needs). Nothing else may use the outputs meanwhile.
    unsafe fn run(&self, call: &Call<'_>);
}

/// Bytes of memory with any contents, each part starting on a cache line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Needs {
    /// For [`Call::shared`].
    pub(crate) shared: usize,
    /// For [`Worker::scratch`].
    pub(crate) per_worker: usize,
    /// For the functions that a worker runs: the most that any of them asks for.
    pub(crate) workspace: usize,
}

impl Needs {
    /// Enough for either.
    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            shared: self.shared.max(other.shared),
            per_worker: self.per_worker.max(other.per_worker),
            workspace: self.workspace.max(other.workspace),
        }
    }
}

/// The memory and threads of one launch.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    /// The inputs, then the outputs.
    pub(crate) operands: &'a [*mut u8],
    pub(crate) inputs: usize,
    /// Scratch memory for all threads.
    pub(crate) shared: *mut u8,
    pub(crate) workers: &'a [Worker],
    pub(crate) team: &'a Team,
}

// SAFETY: a call only hands out raw pointers, whose users answer for what threads do with them.
unsafe impl Sync for Call<'_> {}

/// The memory that one thread has to itself.
pub(crate) struct Worker {
    pub(crate) scratch: *mut u8,
    pub(crate) workspace: *mut u8,
}

impl Call<'_> {
    pub(crate) fn input(&self, position: usize) -> *const u8 {
        self.operands[position]
    }

    pub(crate) fn output(&self, position: usize) -> *mut u8 {
        self.operands[self.inputs + position]
    }

    /// Calls `body` with `more` inputs after its own.
    pub(crate) fn with_more_inputs(&self, more: &[*mut u8], body: impl FnOnce(&Call<'_>)) {
        // A kernel has no more buffers than this, so it is not allocated.
        let mut operands = SmallVec::<[_; 32]>::from_slice(self.operands);
        operands.insert_from_slice(self.inputs, more);
        body(&Call { operands: &operands, inputs: self.inputs + more.len(), ..*self });
    }

    /// Calls `body` for each task below `tasks`, and waits for them all. Each thread starts with a
    /// run of neighbouring tasks. A single task runs on the calling thread.
    pub(crate) fn parallel(&self, tasks: usize, body: impl Fn(usize, &Worker) + Sync) {
        if tasks == 1 {
            return body(0, &self.workers[0]);
        }
        let mode = Some(FloatMode::Flushing);
        self.team.parallel(tasks, mode, &|task, thread| body(task, self.worker(thread)));
    }

    fn worker(&self, thread: usize) -> &Worker {
        &self.workers[thread]
    }
}

/// A [`Launcher`], with what a sequence must know to launch it safely.
#[derive(Clone)]
pub(crate) struct CpuKernel {
    pub(crate) machine: Arc<Machine>,
    pub(crate) launcher: Arc<dyn Launcher>,
    pub(crate) inputs: Vec<Operand>,
    pub(crate) outputs: Vec<Operand>,
    /// The inputs that are also outputs.
    pub(crate) overwritten: Vec<usize>,
}

impl Compiled for CpuKernel {
    fn code(&self) -> String {
        self.launcher.code()
    }

    fn packing(&self, input: usize) -> Option<String> {
        self.launcher.packing(input).map(Packing::name)
    }

    /// A loop nest makes all the loads of a position before its stores, and takes no position twice.
    fn in_place(&self, pairs: &[[usize; 2]]) -> Option<Arc<dyn Compiled>> {
        let overwritten = pairs.iter().map(|&[input, _]| input).collect();
        (!self.launcher.is_adopted()).then(|| Arc::new(Self { overwritten, ..self.clone() }) as _)
    }

    fn pack(&self, input: usize, tensor: &Tensor) -> Result<Buffer, DeviceError> {
        let unpacked = || DeviceError::Unsupported(format!("input {input} has no packed layout"));
        self.launcher.packing(input).ok_or_else(unpacked)?.pack(&self.machine, tensor)
    }
}

/// The value of `dim`, which may be negative.
pub(crate) fn evaluate(dim: &Dim, sizes: &Sizes) -> Result<i64, DeviceError> {
    let unknown = || DeviceError::Validation(format!("the dimension {dim} has no value"));
    dim.evaluate(sizes).ok_or_else(unknown)
}

/// Checks that `tensor`, which is about to be packed, is all that its kernel reads.
pub(crate) fn check_weights(
    tensor: &Tensor,
    dtype: DType,
    elements: usize,
) -> Result<(), DeviceError> {
    if tensor.dtype() != dtype || tensor.len() < elements {
        let problem = format!("{} is not {elements} weights of {dtype}", tensor.ty());
        return Err(DeviceError::Validation(problem));
    }
    Ok(())
}

/// The error for a schedule that was offered for another kernel.
pub(crate) fn misfit() -> DeviceError {
    DeviceError::Compile("the schedule is not one for this kernel".into())
}
