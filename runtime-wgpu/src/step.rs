//! One dispatch of a sequence at its current sizes, and the bind groups that it has used.

use std::ops::Range;
use std::sync::Arc;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Buffer, DeviceError};

use crate::backlog::Command;
use crate::bindings;
use crate::drivers::Handle;
use crate::executable::{Dispatch, Grid};
use crate::gpu::Gpu;
use crate::pool::GpuBuffer;
use crate::program::Slot;
use crate::sequence::Call;

/// Outputs and swapped state take turns among a few buffers.
const BIND_GROUPS_KEPT: usize = 4;

pub(crate) struct Step {
    dispatch: Arc<Dispatch>,
    /// For each binding, its buffer and the bytes that it needs.
    buffers: Vec<(Source, u64)>,
    grid: [u32; 3],
    arguments: Range<u64>,
    /// With the buffers that each binds. The first is the current one.
    bind_groups: Vec<(Vec<Handle<wgpu::Buffer>>, Handle<wgpu::BindGroup>)>,
}

#[derive(Clone, Copy)]
enum Source {
    Given(usize),
    Scratch(usize),
}

/// The buffers of one run.
pub(crate) struct Supply<'a> {
    pub gpu: &'a Gpu,
    pub given: &'a [Buffer],
    pub scratch: &'a [Buffer],
}

impl<'a> Supply<'a> {
    fn find(&self, (source, bytes): (Source, u64)) -> Result<&'a GpuBuffer, DeviceError> {
        let buffer = match source {
            Source::Given(position) => self.given.get(position),
            Source::Scratch(position) => self.scratch.get(position),
        };
        self.gpu.own(buffer.ok_or_else(missing_buffer)?, bytes)
    }
}

impl Step {
    pub fn new(
        gpu: &Gpu,
        dispatch: &Arc<Dispatch>,
        call: &Call,
        arguments: Range<u64>,
        sizes: &Sizes,
    ) -> Result<Self, DeviceError> {
        let buffers = dispatch.bindings.iter().map(|binding| {
            let source = match binding.slot {
                Slot::Input(input) => call.inputs.get(input).copied().map(Source::Given),
                Slot::Output(output) => call.outputs.get(output).copied().map(Source::Given),
                Slot::Scratch(scratch) => Some(Source::Scratch(scratch)),
            };
            let bytes = evaluate(&binding.bytes, sizes)?.max(0) as u64;
            if binding.exact {
                bindings::check_whole(bytes, &gpu.caps)?;
            }
            Ok((source.ok_or_else(missing_buffer)?, bytes))
        });
        let most = gpu.caps.limits.max_compute_workgroups_per_dimension;
        let grid = match &dispatch.grid {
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
    pub fn buffers<'a>(&self, supply: &Supply<'a>) -> Result<Vec<&'a GpuBuffer>, DeviceError> {
        self.buffers.iter().map(|&source| supply.find(source)).collect()
    }

    /// Takes the bind groups of the step at `earlier` sizes, if they are the same at these.
    pub fn inherit(&mut self, earlier: Self) {
        let mut sizes =
            self.dispatch.bindings.iter().zip(self.buffers.iter().zip(&earlier.buffers));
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

    /// Makes the bind group for `supply` the current one, and says whether there is one.
    pub fn rebind(&mut self, supply: &Supply<'_>) -> Result<bool, DeviceError> {
        let mut matches = [true; BIND_GROUPS_KEPT];
        for (position, &source) in self.buffers.iter().enumerate() {
            let raw = &supply.find(source)?.raw;
            for (matches, (bound, _)) in matches.iter_mut().zip(&self.bind_groups) {
                *matches &= bound[position] == *raw;
            }
        }
        let found = matches[..self.bind_groups.len()].iter().position(|&matches| matches);
        Ok(found.inspect(|&found| self.bind_groups[..=found].rotate_right(1)).is_some())
    }

    /// Whether a buffer that it writes is also bound for another slot.
    pub fn has_aliases(&self, bound: &[Handle<wgpu::Buffer>]) -> bool {
        let all = || self.dispatch.bindings.iter().zip(bound);
        all().filter(|(binding, _)| binding.writable).any(|(written, raw)| {
            all().any(|(binding, other)| binding.slot != written.slot && other == raw)
        })
    }

    /// Makes a new bind group the current one.
    pub fn bind(
        &mut self,
        gpu: &Gpu,
        bound: Vec<Handle<wgpu::Buffer>>,
        arguments: Option<&wgpu::Buffer>,
    ) -> Result<(), DeviceError> {
        let storage = self.dispatch.bindings.iter().zip(&self.buffers).zip(&bound);
        let storage = storage.map(|((binding, &(_, bytes)), raw)| {
            let exact = if binding.exact { bytes.max(1).next_multiple_of(4) } else { u64::MAX };
            let end = (raw.size() / 4 * 4).min(binding.offset + gpu.caps.window_bytes()).min(exact);
            (binding.number, &**raw, binding.offset..end)
        });
        let uniform = (self.dispatch.arguments.as_ref().zip(arguments))
            .map(|((number, _), buffer)| (*number, buffer, self.arguments.clone()));
        let bind_group = gpu.bind_group(&self.dispatch.pipeline, storage.chain(uniform))?;
        self.bind_groups.truncate(BIND_GROUPS_KEPT - 1);
        self.bind_groups.insert(0, (bound, bind_group));
        Ok(())
    }
}

fn missing_buffer() -> DeviceError {
    DeviceError::Validation("a launch has fewer buffers than its kernel has operands".to_owned())
}

pub(crate) fn evaluate(dim: &Dim, sizes: &Sizes) -> Result<i64, DeviceError> {
    dim.evaluate(sizes)
        .ok_or_else(|| DeviceError::Unsupported(format!("the size `{dim}` has no value")))
}

/// `dim` as shaders take it: 32 bits, wrapped if it is negative.
pub(crate) fn word(dim: &Dim, sizes: &Sizes) -> Result<u32, DeviceError> {
    let number = evaluate(dim, sizes)?;
    let narrow = i32::try_from(number).map_err(|_| {
        DeviceError::Unsupported(format!(
            "`{dim}` is {number}, which is past a GPU's 32-bit indices"
        ))
    });
    Ok(narrow? as u32)
}
