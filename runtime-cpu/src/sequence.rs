//! Launches in order, over memory that is checked and set aside beforehand.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use pleach_graph::Sizes;
use pleach_kernel::{Buffer, Clock, DeviceError, Launch, Sequence, Timing, panic_message};
use pleach_platform::{Stopwatch, pause};

use crate::buffer::{BlockBuffer, Writing};
use crate::extremes::Extremes;
use crate::float_mode::FloatMode;
use crate::launch::{Call, CpuKernel, Needs, Prepared, Worker};
use crate::machine::Machine;
use crate::memory::Block;

pub(crate) struct CpuSequence {
    machine: Arc<Machine>,
    stages: Vec<Stage>,
    /// Each buffer that some launch uses.
    uses: Vec<Use>,
    /// For the operands of each launch in turn, a position in `uses`.
    operands: Vec<usize>,
    /// The addresses of those operands.
    pointers: Vec<*mut u8>,
    /// There once the sizes have been set.
    scratch: Option<Scratch>,
}

// SAFETY: the pointers are into `scratch`, which moves with them, or are set anew by each run.
unsafe impl Send for CpuSequence {}

struct Stage {
    kernel: Arc<CpuKernel>,
    operands: Range<usize>,
    prepared: Option<Box<dyn Prepared>>,
    /// Those of an output, if it finds them for the next stage. The two are then one launch.
    finds: Option<Arc<Extremes>>,
}

/// What the launches ask of one buffer.
struct Use {
    buffer: usize,
    is_written: bool,
    bytes: usize,
    start: *mut u8,
}

struct Scratch {
    needs: Needs,
    shared: Block,
    workers: Vec<Worker>,
    _private: Vec<Block>,
}

impl CpuSequence {
    pub(crate) fn new(machine: Arc<Machine>, launches: &[Launch]) -> Result<Self, DeviceError> {
        let named = launches.iter().flat_map(|launch| launch.inputs.iter().chain(&launch.outputs));
        let mut buffers: Vec<usize> = named.copied().collect();
        buffers.sort_unstable();
        buffers.dedup();
        let unused = |buffer| Use { buffer, is_written: false, bytes: 0, start: [].as_mut_ptr() };
        let mut uses: Vec<Use> = buffers.iter().copied().map(unused).collect();
        let (mut stages, mut operands) = (Vec::new(), Vec::new());
        for launch in launches {
            let first = operands.len();
            for (position, buffer) in launch.inputs.iter().chain(&launch.outputs).enumerate() {
                let used = buffers.partition_point(|other| other < buffer);
                uses[used].is_written |= position >= launch.inputs.len();
                operands.push(used);
            }
            let kernel = checked_kernel(&machine, launch)?;
            stages.push(Stage {
                kernel,
                operands: first..operands.len(),
                prepared: None,
                finds: None,
            });
        }
        let pointers = vec![[].as_mut_ptr(); operands.len()];
        Ok(Self { machine, stages, uses, operands, pointers, scratch: None })
    }

    /// Prepares the `nth` stage, [linked](crate::link) to the one before if it can be.
    fn prepare(&mut self, nth: usize, sizes: &Sizes) -> Result<Box<dyn Prepared>, DeviceError> {
        let (earlier, [Stage { kernel, operands, .. }, ..]) = self.stages.split_at_mut(nth) else {
            unreachable!("it is one of the stages");
        };
        if let Some((input, before)) = kernel.launcher.measures().zip(earlier.last_mut())
            && sizes.size(&kernel.inputs[input].elements)? > 0
            && let outputs = &self.operands[before.operands.clone()][before.kernel.inputs.len()..]
            && let used = self.operands[operands.start + input]
            && let Some(output) = outputs.iter().position(|&other| other == used)
            && before.kernel.outputs[output] == kernel.inputs[input]
            && let extremes = Arc::new(Extremes::new(self.machine.level))
            && before.prepared.as_mut().is_some_and(|own| own.watch(output, sizes, &extremes))
        {
            before.finds = Some(Arc::clone(&extremes));
            return kernel.launcher.prepare_given(&self.machine, sizes, extremes);
        }
        kernel.launcher.prepare(&self.machine, sizes)
    }

    fn bind(&mut self, buffers: &[Buffer]) -> Result<(), DeviceError> {
        for used in &mut self.uses {
            let refuse =
                |why| Err(DeviceError::Validation(format!("buffer {} {why}", used.buffer)));
            let (start, bytes) = match buffers.get(used.buffer) {
                None => return refuse("was not given"),
                Some(Buffer::Host(_)) if used.is_written => return refuse("cannot be written"),
                Some(Buffer::Host(tensor)) => {
                    let bytes = tensor.bytes();
                    (bytes.as_ptr().cast_mut(), bytes.len())
                }
                Some(buffer) => match BlockBuffer::of(buffer).map(BlockBuffer::block) {
                    Some(block) => (block.as_mut_ptr(), block.len()),
                    None => return refuse("is another device's"),
                },
            };
            if bytes < used.bytes {
                return refuse(&format!("has {bytes} bytes, and needs {}", used.bytes));
            }
            used.start = start;
        }
        for (pointer, &used) in self.pointers.iter_mut().zip(&self.operands) {
            *pointer = self.uses[used].start;
        }
        Ok(())
    }
}

fn checked_kernel(machine: &Arc<Machine>, launch: &Launch) -> Result<Arc<CpuKernel>, DeviceError> {
    let refuse = |why: &str| DeviceError::Validation(why.into());
    let compiled: Arc<dyn Any + Send + Sync> = launch.compiled.clone();
    let kernel = compiled.downcast::<CpuKernel>().ok();
    let kernel = kernel
        .filter(|kernel| Arc::ptr_eq(&kernel.machine, machine))
        .ok_or_else(|| refuse("the kernel is another device's"))?;
    if (launch.inputs.len(), launch.outputs.len()) != (kernel.inputs.len(), kernel.outputs.len()) {
        return Err(refuse("a launch has not as many buffers as its kernel has operands"));
    }
    let mut kept =
        launch.inputs.iter().enumerate().filter(|(at, _)| !kernel.overwritten.contains(at));
    if kept.any(|(_, input)| launch.outputs.contains(input)) {
        return Err(refuse("a launch writes a buffer that it reads"));
    }
    Ok(kernel)
}

impl Scratch {
    fn new(machine: &Machine, needs: Needs) -> Result<Self, DeviceError> {
        let (mut workers, mut private) = (Vec::new(), Vec::new());
        for _ in 0..machine.threads {
            let scratch = machine.pool.allocate(needs.per_worker)?;
            let workspace = machine.pool.allocate(needs.workspace)?;
            workers
                .push(Worker { scratch: scratch.as_mut_ptr(), workspace: workspace.as_mut_ptr() });
            private.extend([scratch, workspace]);
        }
        Ok(Self { needs, shared: machine.pool.allocate(needs.shared)?, workers, _private: private })
    }
}

impl Sequence for CpuSequence {
    fn resize(&mut self, sizes: &Sizes) -> Result<(), DeviceError> {
        let (old, mut needs) = (self.scratch.take(), Needs::default());
        self.uses.iter_mut().for_each(|used| used.bytes = 0);
        for nth in 0..self.stages.len() {
            let own = self.prepare(nth, sizes)?;
            let Stage { kernel, operands, prepared, finds } = &mut self.stages[nth];
            let described = kernel.inputs.iter().chain(&kernel.outputs).enumerate();
            for ((position, operand), &used) in described.zip(&self.operands[operands.clone()]) {
                let bytes = match kernel.launcher.packing(position) {
                    Some(packing) => packing.bytes(),
                    None => sizes.size(&operand.elements)?.saturating_mul(operand.dtype.size()),
                };
                self.uses[used].bytes = self.uses[used].bytes.max(bytes);
            }
            (needs, *finds) = (needs.max(prepared.insert(own).needs()), None);
        }
        let kept = old.filter(|old| old.needs.max(needs) == old.needs);
        self.scratch = Some(kept.map_or_else(|| Scratch::new(&self.machine, needs), Ok)?);
        Ok(())
    }

    fn run(&mut self, buffers: &[Buffer]) -> Result<(), DeviceError> {
        self.bind(buffers)?;
        let written = self.uses.iter().filter(|used| used.is_written);
        let _permit =
            Writing::new(written.filter_map(|used| BlockBuffer::of(&buffers[used.buffer])))?;
        let no_sizes = || DeviceError::Validation("the sizes have not been set".into());
        let scratch = self.scratch.as_ref().ok_or_else(no_sizes)?;
        // The mode changes once for each stretch of generated kernels.
        let mut flushing = None;
        for (launch, stage) in self.stages.iter().enumerate() {
            pause();
            match stage.kernel.launcher.is_adopted() {
                true => flushing = None,
                false => _ = flushing.get_or_insert_with(|| FloatMode::Flushing.enter()),
            }
            let call = Call {
                operands: &self.pointers[stage.operands.clone()],
                inputs: stage.kernel.inputs.len(),
                shared: scratch.shared.as_mut_ptr(),
                workers: &scratch.workers,
                team: &self.machine.team,
            };
            let prepared = stage.prepared.as_ref().ok_or_else(no_sizes)?;
            stage.finds.iter().for_each(|extremes| extremes.forget());
            // SAFETY: `bind` checked the operands against the sizes, for which `resize` made the
            // scratch. No output of a launch is one of its inputs, but in a kernel that allows it.
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| unsafe { prepared.run(&call) })) {
                let message = format!("it panicked: {}", panic_message(&*panic));
                return Err(DeviceError::Launch { launch, message });
            }
        }
        Ok(())
    }

    fn time(&mut self, buffers: &[Buffer], repeats: usize) -> Result<Timing, DeviceError> {
        let stopwatch = Stopwatch::start();
        (0..repeats).try_for_each(|_| self.run(buffers))?;
        Ok(Timing { ns: stopwatch.elapsed().as_nanos() as f64, clock: Clock::Wall })
    }

    fn launches(&self) -> usize {
        self.stages.iter().filter(|stage| stage.finds.is_none()).count()
    }
}
