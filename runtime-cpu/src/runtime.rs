//! The CPU as a [`Runtime`].

use std::sync::Arc;

use pleach_graph::{DType, DeviceKind, Sizes, Tensor};
use pleach_kernel::{
    Buffer, Compiled, DeviceError, DeviceInfo, Kernel, Launch, MemoryUse, Operand, Rates, Runtime,
    Schedule, Sequence, Variation,
};
use pleach_platform::{IS_BROWSER, cores};
use rayon::ThreadPool;

use crate::buffer::{self, BlockBuffer, Writing};
use crate::evict::evict;
use crate::launch::{CpuKernel, Launcher};
use crate::machine::{Isa, Machine};
use crate::memory::Pool;
use crate::processor::identify;
use crate::sequence::CpuSequence;
use crate::team::Team;
use crate::{isa, link, schedule};

/// See [`DeviceInfo::revision`].
const REVISION: u32 = 12;
/// For a processor that does not tell the size of its last cache.
const USUAL_CACHE_BYTES: usize = 16 << 20;
/// More threads than any machine has are a mistake, and would take minutes to start.
const MAX_THREADS: usize = 4096;

/// How a [`CpuRuntime`] uses the machine.
#[derive(Clone, Debug)]
pub struct CpuOptions {
    /// How many threads a run uses, the caller's among them. By default, as many as `pool` has, or
    /// else one for each core. In a browser there is always one.
    pub threads: Option<usize>,
    /// Where the other threads come from. By default, a pool of the runtime's own.
    pub pool: Option<Arc<ThreadPool>>,
    /// Whether machine code may be generated. Without it, the portable evaluator runs.
    pub jit: bool,
    /// Whether products of `f32`s may round their operands to `bf16`, where that is faster.
    pub reduced_precision: bool,
    /// For tests: whether AVX-512 may be used. Without it, one machine can test AVX2 too.
    pub avx512: bool,
    /// For tests: the size of the last cache, in place of the processor's own.
    pub cache_bytes: Option<usize>,
    /// For tests: puts each buffer between pages that fault, and pools nothing.
    pub guard_pages: bool,
    /// For tests: fills each buffer with NaNs before handing it out.
    pub poison: bool,
}

impl Default for CpuOptions {
    fn default() -> Self {
        Self {
            threads: None,
            pool: None,
            jit: true,
            reduced_precision: false,
            avx512: true,
            cache_bytes: None,
            guard_pages: false,
            poison: false,
        }
    }
}

/// Runs kernels on the host's processor.
pub struct CpuRuntime {
    machine: Arc<Machine>,
    info: DeviceInfo,
}

impl CpuRuntime {
    /// A runtime with its own memory pool. It fails if its threads cannot be started.
    pub fn new(options: CpuOptions) -> Result<Self, DeviceError> {
        let threads = match (options.threads, &options.pool) {
            (Some(threads), _) => threads,
            (None, Some(pool)) => pool.current_num_threads(),
            (None, None) => cores(),
        };
        if !(1..=MAX_THREADS).contains(&threads) {
            let problem = format!("the threads must number 1 to {MAX_THREADS}, not {threads}");
            return Err(DeviceError::Unsupported(problem));
        }
        let threads = if IS_BROWSER { 1 } else { threads };
        let ((isa, level), (name, cache_bytes)) = (Isa::detect(options.avx512), identify());
        let machine = Machine {
            level,
            isa,
            jit: options.jit && isa::can_generate_code(isa),
            reduced_precision: options.reduced_precision,
            threads,
            cache_bytes: options.cache_bytes.or(cache_bytes).unwrap_or(USUAL_CACHE_BYTES),
            pool: Pool::new(options.guard_pages, options.poison),
            team: Team::new(threads, options.pool)?,
        };
        let name = name.unwrap_or_else(|| std::env::consts::ARCH.into());
        Ok(Self { info: describe(&machine, name), machine: machine.into() })
    }

    /// `launcher` as a kernel that this runtime's sequences take.
    pub(crate) fn launchable(
        &self,
        launcher: Box<dyn Launcher>,
        inputs: Vec<Operand>,
        outputs: Vec<Operand>,
    ) -> Arc<dyn Compiled> {
        let (machine, launcher) = (self.machine.clone(), launcher.into());
        Arc::new(CpuKernel { machine, launcher, inputs, outputs, overwritten: Vec::new() })
    }
}

fn describe(machine: &Machine, name: String) -> DeviceInfo {
    let Machine { isa, threads, jit, .. } = *machine;
    // Two multiply-adds of a whole register each cycle, at 4 GHz.
    let gflops = (threads * isa.lanes() * 16) as f64;
    // Host tensors are shared, so a transfer takes no time to speak of.
    let transfer_gbps = 1e6;
    DeviceInfo {
        kind: DeviceKind::Cpu,
        backend: "Cpu".into(),
        name,
        driver: "n/a".into(),
        software: false,
        reduced_precision: machine.reduced_precision,
        configuration: format!(
            "{isa:?}, {threads} threads, jit {}{}",
            if jit { "on" } else { "off" },
            if machine.reduced_precision { ", reduced precision" } else { "" }
        ),
        revision: REVISION,
        rates: Rates {
            gflops,
            half_gflops: gflops,
            memory_gbps: (50.0 * threads as f64).min(600.0),
            upload_gbps: transfer_gbps,
            download_gbps: transfer_gbps,
            launch_ns: 30.0,
            round_trip_ns: 0.0,
        },
        cache_bytes: machine.cache_bytes as u64,
        max_buffer_bytes: isize::MAX as u64,
    }
}

impl Runtime for CpuRuntime {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn schedules(&self, kernel: &Kernel, sizes: &Sizes) -> Result<Vec<Schedule>, DeviceError> {
        schedule::offer(&self.machine, kernel, sizes)
    }

    fn variations(&self, kernel: &Kernel, _: &Sizes, offered: &Schedule) -> Vec<Variation> {
        schedule::vary(&self.machine, kernel, offered)
    }

    fn compile(
        &self,
        kernel: &Kernel,
        schedule: &Schedule,
    ) -> Result<Arc<dyn Compiled>, DeviceError> {
        let launcher = link::linkable(kernel, schedule::compile(&self.machine, kernel, schedule)?);
        Ok(self.launchable(launcher, kernel.inputs.clone(), kernel.outputs.clone()))
    }

    fn sequence(&self, launches: &[Launch]) -> Result<Box<dyn Sequence>, DeviceError> {
        Ok(Box::new(CpuSequence::new(self.machine.clone(), launches)?))
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer, DeviceError> {
        self.machine.pool.allocate_operand(bytes).map(Buffer::from)
    }

    fn fill(&self, buffer: &Buffer, byte: u8) -> Result<(), DeviceError> {
        let own = BlockBuffer::of(buffer).ok_or_else(buffer::foreign)?;
        let (block, _permit) = (own.block(), Writing::new(std::iter::once(own))?);
        // SAFETY: the block has this many bytes, and no tensor shares it.
        unsafe { block.as_mut_ptr().write_bytes(byte, block.len()) };
        Ok(())
    }

    fn upload(&self, tensor: &Tensor) -> Result<Buffer, DeviceError> {
        if !self.machine.pool.has_guard_pages() {
            return Ok(Buffer::Host(tensor.clone()));
        }
        let copy = self.duplicate(&Buffer::Host(tensor.clone()), tensor.bytes().len())?;
        self.download(&copy, tensor.dtype(), tensor.shape()).map(Buffer::Host)
    }

    fn duplicate(&self, buffer: &Buffer, bytes: usize) -> Result<Buffer, DeviceError> {
        let (source, block) = (buffer::share(buffer)?, self.machine.pool.allocate_operand(bytes)?);
        // SAFETY: the block is new, and has this many bytes.
        unsafe {
            block.as_mut_ptr().copy_from_nonoverlapping(source.bytes()[..bytes].as_ptr(), bytes)
        };
        Ok(block.into())
    }

    fn download(
        &self,
        buffer: &Buffer,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Tensor, DeviceError> {
        buffer::download(buffer, dtype, shape)
    }

    fn is_exclusive(&self, buffer: &Buffer) -> bool {
        buffer::is_exclusive(buffer)
    }

    fn borrow(
        &self,
        read: &[&[u8]],
        written: &mut [&mut [u8]],
        work: &mut dyn FnMut(&[Buffer]),
    ) -> Result<(), DeviceError> {
        buffer::borrow(&self.machine.pool, read, written, work)
    }

    fn wait(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    fn flush_caches(&self, buffers: &[Buffer]) {
        let operands =
            Vec::from_iter(buffers.iter().filter_map(|buffer| buffer::share(buffer).ok()));
        evict(&self.machine, &Vec::from_iter(operands.iter().map(|operand| operand.bytes())));
    }

    fn memory(&self) -> MemoryUse {
        self.machine.pool.usage()
    }

    fn trim(&self) {
        self.machine.pool.trim();
    }
}
