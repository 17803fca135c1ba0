//! What a device offers the dispatcher.
//!
//! A runtime lists [`Schedule`]s for a kernel and compiles any of them. [`Launch`]es of compiled
//! kernels are strung into a [`Sequence`], which does everything ahead that can be done ahead.
//! Work on one device happens in the order in which it was issued.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use pleach_graph::{DType, DeviceKind, Sizes, Tensor};
use serde::{Deserialize, Serialize};

use crate::{DeviceError, Kernel, Rates, Schedule, Variation};

/// Waits for a number that is on its way from a device.
pub type Reading = Box<dyn FnOnce() -> Result<i32, DeviceError>>;

/// A device, behind its kernel generator and memory pool.
pub trait Runtime: Any + Send + Sync {
    /// What the device is.
    fn info(&self) -> &DeviceInfo;

    /// The ways to run `kernel`, the most promising at `sizes` first; never none. Each is right
    /// for every other value of the names too, 0 included. If the device cannot run the kernel,
    /// [`DeviceError::Unsupported`] says why.
    fn schedules(&self, kernel: &Kernel, sizes: &Sizes) -> Result<Vec<Schedule>, DeviceError>;

    /// For a search: `offered`, which is one of the [`schedules`](Self::schedules), and then many
    /// more of its group in no order. None if it has no parameters to vary.
    fn variations(&self, _kernel: &Kernel, _sizes: &Sizes, _offered: &Schedule) -> Vec<Variation> {
        Vec::new()
    }

    /// Builds one of the schedules that this runtime gave for `kernel`.
    fn compile(
        &self,
        kernel: &Kernel,
        schedule: &Schedule,
    ) -> Result<Arc<dyn Compiled>, DeviceError>;

    /// Strings together launches of kernels that this runtime compiled.
    fn sequence(&self, launches: &[Launch]) -> Result<Box<dyn Sequence>, DeviceError>;

    /// A writable buffer of at least `bytes`, with any contents. Dropping it returns it to a pool.
    fn allocate(&self, bytes: usize) -> Result<Buffer, DeviceError>;

    /// Sets every byte of an allocated buffer.
    fn fill(&self, buffer: &Buffer, byte: u8) -> Result<(), DeviceError>;

    /// A writable copy of the first `bytes` of `buffer`.
    fn duplicate(&self, _buffer: &Buffer, _bytes: usize) -> Result<Buffer, DeviceError> {
        Err(DeviceError::Unsupported("this device cannot copy a buffer".into()))
    }

    /// `tensor` where kernels can read it, though not write it. The CPU shares it without a copy.
    fn upload(&self, tensor: &Tensor) -> Result<Buffer, DeviceError>;

    /// The start of `buffer`, once the work issued so far is done. The CPU shares it without a
    /// copy, and refuses to write the buffer while the tensor lives.
    fn download(
        &self,
        buffer: &Buffer,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Tensor, DeviceError>;

    /// Asks for the `i32` that the work issued so far leaves in `buffer`. Later work does not delay it.
    fn read_later(&self, buffer: &Buffer) -> Result<Reading, DeviceError> {
        let number = self.download(buffer, DType::I32, &[])?;
        let number = i32::from_ne_bytes(std::array::from_fn(|at| number.bytes()[at]));
        Ok(Box::new(move || Ok(number)))
    }

    /// Whether `buffer` may be written without anyone else seeing it change.
    fn is_exclusive(&self, buffer: &Buffer) -> bool {
        buffer.is_sole_handle()
    }

    /// Calls `work` with a buffer over each of `read`, and then of `written`, with no copy. Only
    /// the CPU can. The process aborts if `work` lets one of the buffers outlive the call.
    fn borrow(
        &self,
        _read: &[&[u8]],
        _written: &mut [&mut [u8]],
        _work: &mut dyn FnMut(&[Buffer]),
    ) -> Result<(), DeviceError> {
        Err(DeviceError::Unsupported("this device cannot work in the caller's memory".into()))
    }

    /// Waits for the work issued so far.
    fn wait(&self) -> Result<(), DeviceError>;

    /// Whether the device is known to be gone. It is, once any call has given
    /// [`DeviceError::DeviceLost`].
    fn is_lost(&self) -> bool {
        false
    }

    /// Pushes `buffers`, which no kernel is using, out of the processor's caches.
    fn flush_caches(&self, buffers: &[Buffer]);

    /// What its pool holds.
    fn memory(&self) -> MemoryUse;

    /// Gives back the pooled memory that is not in use.
    fn trim(&self);
}

/// A kernel that is ready to launch.
pub trait Compiled: Any + Send + Sync {
    /// The generated WGSL or assembly.
    fn code(&self) -> String;

    /// If it reads the constant `input` in a layout of its own, a name for that layout. Equal names
    /// on one device mean that [`pack`](Self::pack) gives the same bytes for the same tensor.
    fn packing(&self, _input: usize) -> Option<String> {
        None
    }

    /// The same kernel, for launches that give one buffer as both the input and the output of each of
    /// `pairs`, which it [may overwrite](Kernel::may_overwrite). `None` if it cannot do that.
    fn in_place(&self, _pairs: &[[usize; 2]]) -> Option<Arc<dyn Compiled>> {
        None
    }

    /// The buffer to pass for an `input` that has a [`packing`](Self::packing).
    fn pack(&self, input: usize, _tensor: &Tensor) -> Result<Buffer, DeviceError> {
        Err(DeviceError::Unsupported(format!("input {input} has no packed layout")))
    }
}

/// One use of a compiled kernel. Its buffers are positions in the slice given to [`Sequence::run`].
#[derive(Clone)]
pub struct Launch {
    /// The kernel.
    pub compiled: Arc<dyn Compiled>,
    /// Its inputs, in order. One buffer may be given more than once.
    pub inputs: Vec<usize>,
    /// Its outputs, in order, none of them among the inputs unless it works [in place](Compiled::in_place).
    pub outputs: Vec<usize>,
}

/// Launches in order, with the scratch memory and bindings that they need. One run at a time.
pub trait Sequence: Send {
    /// Sets the named dimensions for the runs that follow. It is called before the first.
    fn resize(&mut self, sizes: &Sizes) -> Result<(), DeviceError>;

    /// Issues the launches. Buffers may be larger than their operands, and most are the same from
    /// run to run. A warm run allocates nothing.
    fn run(&mut self, buffers: &[Buffer]) -> Result<(), DeviceError>;

    /// Like [`run`](Self::run), but the launches may be held back until the next `run`, `resize`
    /// or [`flush`](Self::flush), to be issued together. The buffers must be kept until then.
    fn enqueue(&mut self, buffers: &[Buffer]) -> Result<(), DeviceError> {
        self.run(buffers)
    }

    /// Issues the launches that were held back.
    fn flush(&mut self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Writes the launches to the application's command `encoder`, and issues nothing.
    fn record(&mut self, _buffers: &[Buffer], _encoder: &mut dyn Any) -> Result<(), DeviceError> {
        Err(DeviceError::Unsupported("only a GPU's work can be recorded".into()))
    }

    /// Runs `repeats` times back to back, waits, and gives the time of them all.
    fn time(&mut self, buffers: &[Buffer], repeats: usize) -> Result<Timing, DeviceError>;

    /// How many times a run launches something on the device, at the current sizes.
    fn launches(&self) -> usize;
}

/// Memory that a runtime's kernels can use.
#[derive(Clone)]
pub enum Buffer {
    /// A host tensor, which the CPU reads in place.
    Host(Tensor),
    /// Memory of the runtime's own.
    Device(Arc<dyn Any + Send + Sync>),
}

impl Buffer {
    /// Whether it is a runtime's memory, and has no clones.
    pub fn is_sole_handle(&self) -> bool {
        let is_sole = matches!(self, Self::Device(memory) if Arc::strong_count(memory) == 1);
        // Other threads' reads through the clones that they dropped come before our writes.
        fence(Ordering::Acquire);
        is_sole
    }
}

/// What a device is.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceInfo {
    /// Which runtime drives it.
    pub kind: DeviceKind,
    /// `Cpu`, or the graphics API: `Vulkan`, `Metal`, `Dx12`, `Gl`.
    pub backend: String,
    /// The processor's or adapter's name.
    pub name: String,
    /// The driver and its version; `n/a` on the CPU.
    pub driver: String,
    /// Whether it is a GPU imitated in software.
    pub software: bool,
    /// Whether its products of `f32`s may round their operands to 16 bits.
    pub reduced_precision: bool,
    /// Everything else that decides which kernel wins: features, limits, threads.
    pub configuration: String,
    /// Raised whenever the generator's output changes, so that old timings are dropped.
    pub revision: u32,
    /// Guesses at its ceilings, on the high side, for use until they are measured.
    pub rates: Rates,
    /// The size of its last cache, in bytes.
    pub cache_bytes: u64,
    /// The largest buffer that a kernel can use, in bytes.
    pub max_buffer_bytes: u64,
}

/// What a runtime's pool holds, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// In buffers that are alive.
    pub in_use: u64,
    /// Kept for reuse.
    pub pooled: u64,
}

impl MemoryUse {
    #[doc(hidden)]
    pub fn new(in_use: u64, pooled: u64) -> Self {
        Self { in_use, pooled }
    }
}

/// A measured time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    /// Nanoseconds.
    pub ns: f64,
    /// What measured them.
    pub clock: Clock,
}

/// What measured a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Clock {
    /// The host's clock, around the work and the wait for it.
    Wall,
    /// Timestamps written by the GPU.
    Timestamps,
}
