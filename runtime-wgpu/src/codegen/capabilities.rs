//! What a device can do, as far as the generators care.

use std::collections::BTreeSet;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::DeviceError;

use super::flaw::Flaw;

/// The features and limits that were enabled on a device.
#[derive(Clone, Debug, Default)]
pub(crate) struct Capabilities {
    /// The units that run workgroups side by side.
    pub compute_units: u32,
    /// The most threads in a workgroup, as a power of two.
    pub max_threads: u32,
    pub workgroup_bytes: u32,
    /// The most storage buffers in a shader.
    pub storage_bindings: usize,
    /// The most bytes that one binding shows. A further binding can start where it ends.
    pub window_bytes: u64,
    pub buffer_bytes: u64,
    /// Whether shaders have the type `f64`, and the `u64` through which they get at its bits.
    pub f64: bool,
    /// Whether shaders have the type `u16`.
    pub u16: bool,
    /// The least size of a subgroup, if shaders may use them.
    pub subgroup_size: Option<u32>,
    pub matrix_units: Option<MatrixUnits>,
    /// Whether the user lets `f32` products round their operands.
    pub reduced_precision: bool,
    /// Whether the device is imitated on the CPU.
    pub software: bool,
    /// Whether `pack2x16float` rounds to nearest. WGSL lets it truncate.
    pub packs_to_nearest: bool,
    /// What its driver gets wrong.
    pub flaws: BTreeSet<Flaw>,
}

/// Cooperative matrices of `f16` with `f32` sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MatrixUnits {
    /// The rows of one, and its columns.
    pub side: u32,
    /// The least and the most threads that the driver may give a subgroup.
    pub lanes: u32,
    pub most_lanes: u32,
    /// Whether they can be loaded from an array of `vec4`s, and not just from one of scalars.
    pub takes_quads: bool,
    /// Whether three products on them are quicker than one in `f32`.
    pub outrun_f32: bool,
}

impl Capabilities {
    /// Has generated code do without what `flaw` spoils.
    pub fn avoid(&mut self, flaw: Flaw) {
        self.flaws.insert(flaw);
        self.u16 &= flaw != Flaw::U16;
        self.f64 &= flaw != Flaw::F64;
        if flaw == Flaw::Subgroups {
            self.subgroup_size = None;
            self.matrix_units = None;
        }
    }

    /// Whether a workgroup can have so many threads, and so many bytes of memory.
    pub fn holds(&self, threads: u32, bytes: u32) -> bool {
        threads <= self.max_threads && bytes <= self.workgroup_bytes
    }

    /// The threads in an ordinary workgroup.
    pub fn threads(&self) -> u32 {
        self.max_threads.min(256)
    }

    /// About the workgroups that leave no unit idle. It is a power of two, as most counts of tiles are.
    pub fn busy_groups(&self) -> u32 {
        1 << self.compute_units.ilog2()
    }

    /// About the threads that keep the device's memory busy.
    pub fn busy_threads(&self) -> u64 {
        u64::from(self.busy_groups()) * 1024
    }

    /// The bindings that it takes to show `bytes`. Until its names have sizes, that is one.
    pub fn windows(&self, bytes: &Dim, sizes: &Sizes) -> usize {
        bytes
            .evaluate(sizes)
            .map_or(1, |bytes| (bytes.max(1) as u64).div_ceil(self.window_bytes) as _)
    }

    /// Refuses a tensor of `bytes` that no buffer can hold.
    pub fn check_buffer(&self, bytes: u64) -> Result<(), DeviceError> {
        check_size(bytes, "buffer", self.buffer_bytes)
    }

    /// Refuses a tensor of `bytes` that one binding cannot show. A user's shader has no windows.
    pub fn check_binding(&self, bytes: u64) -> Result<(), DeviceError> {
        check_size(bytes, "binding", self.window_bytes)
    }

    /// The error for operands of these sizes that all the bindings together cannot show.
    pub fn too_few_bindings<'a>(
        &self,
        bytes: impl IntoIterator<Item = &'a Dim>,
        sizes: &Sizes,
    ) -> DeviceError {
        let bytes: i64 = bytes.into_iter().filter_map(|bytes| bytes.evaluate(sizes)).sum();
        DeviceError::Unsupported(format!(
            "a kernel's operands take {bytes} bytes, which is more than the device's {} bindings of {} \
             bytes can show",
            self.storage_bindings, self.window_bytes,
        ))
    }
}

fn check_size(bytes: u64, holder: &str, most: u64) -> Result<(), DeviceError> {
    if bytes > most {
        return Err(DeviceError::Unsupported(format!(
            "a tensor of {bytes} bytes is larger than the device's largest {holder}, of {most} bytes"
        )));
    }
    Ok(())
}
