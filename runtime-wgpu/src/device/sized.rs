//! One dispatch of a sequence at its current sizes, and the bind groups that it has used.

use std::ops::Range;
use std::sync::Arc;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Buffer, DeviceError, Slot};
use smallvec::SmallVec;

use super::drivers::Handle;
use super::executable::Dispatch;
use super::gpu::{Command, Gpu, GpuBuffer};
use super::launches::GpuLaunch;
use crate::codegen::Grid;

/// Outputs and swapped state take turns among a few buffers, and a journal among many small ones. So
/// many bind groups are kept as differ in this many bytes, within these limits.
const KEPT_BYTES: u64 = 16 << 20;
const KEPT_BIND_GROUPS: [u64; 2] = [4, 256];

pub(super) struct SizedDispatch {
    dispatch: Arc<Dispatch>,
    /// For each binding, its buffer and the bytes that it needs.
    buffers: Vec<(BufferSource, u64)>,
    grid: [u32; 3],
    arguments: Range<u64>,
    /// With the buffers that each binds. The first is the current one.
    bind_groups: Vec<(Vec<Handle<wgpu::Buffer>>, Handle<wgpu::BindGroup>)>,
}

#[derive(Clone, Copy)]
enum BufferSource {
    Given(usize),
    Scratch(usize),
}

/// The buffers of one run.
pub(super) struct RunBuffers<'a> {
    pub gpu: &'a Gpu,
    pub given: &'a [Buffer],
    pub scratch: &'a [Buffer],
}

impl<'a> RunBuffers<'a> {
    fn find(&self, (source, bytes): (BufferSource, u64)) -> Result<&'a GpuBuffer, DeviceError> {
        let buffer = match source {
            BufferSource::Given(position) => self.given.get(position),
            BufferSource::Scratch(position) => self.scratch.get(position),
        };
        self.gpu.own(buffer.ok_or_else(missing_buffer)?, bytes)
    }
}

impl SizedDispatch {
    pub fn new(
        gpu: &Gpu,
        dispatch: &Arc<Dispatch>,
        launch: &GpuLaunch,
        arguments: Range<u64>,
        sizes: &Sizes,
    ) -> Result<Self, DeviceError> {
        let buffers = dispatch.shader.bindings.iter().map(|binding| {
            let source = match binding.slot {
                Slot::Input(input) => launch.inputs.get(input).copied().map(BufferSource::Given),
                Slot::Output(output) => {
                    launch.outputs.get(output).copied().map(BufferSource::Given)
                }
                Slot::Scratch(scratch) => Some(BufferSource::Scratch(scratch)),
            };
            let bytes = sizes.size(&binding.bytes)? as u64;
            if binding.exact {
                gpu.caps.check_binding(bytes)?;
            }
            Ok((source.ok_or_else(missing_buffer)?, bytes))
        });
        let most = gpu.limits.max_compute_workgroups_per_dimension;
        let grid = match &dispatch.shader.grid {
            Grid::Linear(count) => {
                let count = word(count, sizes)?;
                let rows = count.div_ceil(most).max(1);
                [count.div_ceil(rows), rows, 1]
            }
            Grid::Exact([x, y, z]) => [word(x, sizes)?, word(y, sizes)?, word(z, sizes)?],
        };
        if grid.iter().any(|&count| count > most) {
            return Err(DeviceError::Unsupported(format!(
                "a grid of {grid:?} workgroups is past the device's limit of {most} in each dimension"
            )));
        }
        let buffers = buffers.collect::<Result<_, DeviceError>>()?;
        Ok(Self { dispatch: dispatch.clone(), buffers, grid, arguments, bind_groups: Vec::new() })
    }

    pub fn is_live(&self) -> bool {
        !self.grid.contains(&0)
    }

    pub fn command(&self) -> Command {
        let (pipeline, bind_group) =
            (self.dispatch.pipeline.raw.clone(), self.bind_groups[0].1.clone());
        Command { pipeline, bind_group, grid: self.grid }
    }

    /// The buffer for each binding.
    pub fn buffers<'a>(&self, run: &RunBuffers<'a>) -> Result<Vec<&'a GpuBuffer>, DeviceError> {
        self.buffers.iter().map(|&source| run.find(source)).collect()
    }

    /// Takes the bind groups that it had at `earlier` sizes, if they are the same at these.
    pub fn inherit(&mut self, earlier: Self) {
        let mut sizes =
            self.dispatch.shader.bindings.iter().zip(self.buffers.iter().zip(&earlier.buffers));
        if Arc::ptr_eq(&self.dispatch, &earlier.dispatch)
            && self.arguments == earlier.arguments
            && sizes.all(|(binding, (own, other))| !binding.exact || own.1 == other.1)
        {
            self.bind_groups = earlier.bind_groups;
        }
    }

    /// Forgets its bind groups.
    pub fn unbind(&mut self) {
        self.bind_groups.clear();
    }

    /// Makes the bind group for `run` the current one, and says whether there is one.
    pub fn rebind(&mut self, run: &RunBuffers<'_>) -> Result<bool, DeviceError> {
        let wanted = self.buffers.iter().map(|&source| Ok(&run.find(source)?.raw));
        let wanted: SmallVec<[_; 16]> = wanted.collect::<Result<_, DeviceError>>()?;
        let found =
            self.bind_groups.iter().position(|(bound, _)| bound.iter().eq(wanted.iter().copied()));
        Ok(found.inspect(|&found| self.bind_groups[..=found].rotate_right(1)).is_some())
    }

    /// Makes a new bind group the current one.
    pub fn bind(
        &mut self,
        gpu: &Gpu,
        bound: Vec<Handle<wgpu::Buffer>>,
        arguments: Option<&wgpu::Buffer>,
    ) -> Result<(), DeviceError> {
        let storage = self.dispatch.shader.bindings.iter().zip(&self.buffers).zip(&bound);
        let storage = storage.map(|((binding, &(_, bytes)), raw)| {
            let exact = if binding.exact { bytes.max(1).next_multiple_of(4) } else { u64::MAX };
            let end = (raw.size() / 4 * 4).min(binding.offset + gpu.caps.window_bytes).min(exact);
            (binding.number, &**raw, binding.offset..end)
        });
        let uniform = (self.dispatch.shader.arguments.as_ref().zip(arguments))
            .map(|((number, _), buffer)| (*number, buffer, self.arguments.clone()));
        let bind_group = gpu.bind_group(&self.dispatch.pipeline, storage.chain(uniform))?;
        tracing::trace!("bind group");
        let current = self.bind_groups.iter().take(1).flat_map(|(buffers, _)| buffers);
        let changed = bound.iter().zip(current).filter(|(new, old)| new != old);
        let bytes: u64 = changed.map(|(new, old)| new.size().max(old.size())).sum();
        let [least, most] = KEPT_BIND_GROUPS;
        self.bind_groups.truncate((KEPT_BYTES / bytes.max(1)).clamp(least, most) as usize - 1);
        self.bind_groups.insert(0, (bound, bind_group));
        Ok(())
    }
}

fn missing_buffer() -> DeviceError {
    DeviceError::Validation("a launch has fewer buffers than its kernel has operands".to_owned())
}

/// `dim` as shaders take it: 32 bits, wrapped if it is negative.
pub(super) fn word(dim: &Dim, sizes: &Sizes) -> Result<u32, DeviceError> {
    let problem = match dim.evaluate(sizes) {
        Some(number) if let Ok(narrow) = i32::try_from(number) => return Ok(narrow as u32),
        Some(number) => format!("`{dim}` is {number}, which is past a GPU's 32-bit indices"),
        None => format!("the size `{dim}` has no value"),
    };
    Err(DeviceError::Unsupported(problem))
}
