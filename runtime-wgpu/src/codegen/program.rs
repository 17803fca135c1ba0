//! What a generator makes of a kernel: passes, and the scratch memory between them.

use indexmap::IndexSet;
use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Kernel, Preparation, Slot};
use xxhash_rust::xxh3::xxh3_128;

/// Lavapipe silently ends a thread's loops after this many trips in all.
const MAX_TRIPS: i64 = 65_535;

/// Passes that run in order, each seeing what those before it wrote.
#[derive(Clone, Default)]
pub(crate) struct ShaderProgram {
    pub passes: Vec<ShaderPass>,
    /// The bytes of each scratch buffer.
    pub scratch: Vec<Dim>,
    /// The constant inputs that it reads in a layout of its own.
    pub preparations: Vec<(usize, Preparation)>,
    /// Likewise, if the device is to do the work.
    pub packing: Option<Packing>,
}

/// A layout of a constant input that kernels compute.
#[derive(Clone)]
pub(crate) struct Packing {
    pub input: usize,
    /// See [`Compiled::packing`](pleach_kernel::Compiled::packing).
    pub layout: String,
    pub bytes: u64,
    /// Each reads the constant, and writes a part of the new one.
    pub kernels: Vec<Kernel>,
}

impl Packing {
    pub fn new(input: usize, bytes: i64, kernels: impl IntoIterator<Item = Kernel>) -> Self {
        let kernels = Vec::from_iter(kernels);
        let text: String = kernels.iter().map(|own| format!("{own}{:?}", own.outputs)).collect();
        let layout = format!("planes {:032x}", xxh3_128(text.as_bytes()));
        Self { input, layout, bytes: bytes as u64, kernels }
    }
}

impl ShaderProgram {
    /// A new scratch buffer.
    pub fn add_scratch(&mut self, bytes: Dim) -> Slot {
        self.scratch.push(bytes);
        Slot::Scratch(self.scratch.len() - 1)
    }

    /// Refuses `sizes` at which the driver would cut a loop short.
    pub fn check_trips(&self, sizes: &Sizes) -> Result<(), DeviceError> {
        match self.passes.iter().filter_map(|pass| pass.trips.evaluate(sizes)).max() {
            Some(trips) if trips > MAX_TRIPS => Err(DeviceError::Unsupported(format!(
                "a kernel's loops take up to {trips} trips, which is past a software adapter's \
                 limit of {MAX_TRIPS}"
            ))),
            _ => Ok(()),
        }
    }
}

impl From<ShaderPass> for ShaderProgram {
    fn from(pass: ShaderPass) -> Self {
        Self { passes: vec![pass], ..Self::default() }
    }
}

/// One dispatch, as WGSL that is not yet tied to bindings: it reaches memory through functions that
/// [`link`](super::link) defines.
#[derive(Clone, Debug)]
pub(crate) struct ShaderPass {
    /// The language's extensions that it uses, such as `f16`.
    pub extensions: IndexSet<&'static str>,
    pub uses_f64: bool,
    /// Whether it reads `subgroup_id` and `subgroup_invocation_id`.
    pub uses_subgroup_ids: bool,
    /// Module-level text.
    pub declarations: String,
    /// The statements of the entry point.
    pub code: String,
    pub threads: u32,
    pub groups: Dim,
    /// The most trips that one thread makes in all its loops. Only a software adapter's are counted.
    pub trips: Dim,
    /// What the text reads as `arguments`.
    pub arguments: IndexSet<Dim>,
    pub accesses: Vec<Access>,
}

/// How a pass uses one buffer. A *word* is 32 bits; a *unit* is 1, 2 or 4 words, aligned to its size.
#[derive(Clone, Debug)]
pub(crate) struct Access {
    pub slot: Slot,
    /// The words in the buffer before the operand, a multiple of 4.
    pub start: Dim,
    /// The size of the operand.
    pub bytes: Dim,
    /// The sizes of the units that it reads, in words, as a set of bits.
    pub reads: u32,
    /// Likewise for those that it writes.
    pub writes: u32,
    /// The sizes of the elements that it writes into parts of words, in bytes, as a set of bits.
    pub patches: u32,
    /// Whether it adds to words, or raises them, atomically.
    pub updates: bool,
    /// Whether words that it does not write must keep their contents.
    pub partial: bool,
    /// If the buffer is in the workgroup's own memory, the bytes that are set aside for it.
    pub local_bytes: Option<u32>,
}

impl Access {
    /// One that does nothing yet.
    pub fn new(slot: Slot, bytes: Dim) -> Self {
        let (reads, writes, patches, updates, partial, local_bytes) = Default::default();
        Self {
            slot,
            start: Dim::ZERO,
            bytes,
            reads,
            writes,
            patches,
            updates,
            partial,
            local_bytes,
        }
    }

    pub fn is_writable(&self) -> bool {
        self.writes != 0 || self.is_atomic()
    }

    /// Whether other threads may change a word while this one does.
    pub fn is_atomic(&self) -> bool {
        self.patches != 0 || self.updates
    }
}

/// `dividend / divisor`, rounded up.
pub(crate) fn div_ceil(dividend: &Dim, divisor: impl Into<i64>) -> Dim {
    let divisor = divisor.into();
    dividend
        .exact_div(&divisor.into())
        .unwrap_or_else(|| (dividend + (divisor - 1)).floor_div(divisor))
}
