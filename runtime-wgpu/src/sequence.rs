//! Launches strung together, with their grids, arguments and bind groups worked out ahead.

use std::any::Any;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Buffer, Clock, Launch, RuntimeError, Sequence, Timing};
use wgpu::BufferUsages;

use crate::backlog::Command;
use crate::chain;
use crate::executable::{Dispatch, Executable, Grid};
use crate::gpu::Gpu;
use crate::pool::GpuBuffer;
use crate::program::Slot;
use crate::stopwatch::Stopwatch;

/// Outputs and swapped state take turns among a few buffers.
const BIND_GROUPS_KEPT: usize = 4;

/// A [`Launch`] of this runtime.
#[derive(Clone)]
pub(crate) struct Call {
    pub executable: Arc<Executable>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

/// The [`Sequence`] of a [`WgpuRuntime`](crate::WgpuRuntime).
pub struct GpuSequence {
    calls: Vec<Call>,
    /// The calls as they were given, while `calls` has chains in their place.
    unchained: Option<Vec<Call>>,
    sizes: Sizes,
    steps: Vec<Step>,
    /// What was enqueued and is not yet issued.
    held_back: Vec<Command>,
    /// Whether the device has accepted a run with every bind group that is kept.
    is_accepted: bool,
    /// Shared by all the calls.
    scratch: Vec<Buffer>,
    arguments: Option<wgpu::Buffer>,
    /// Whether commands that the application has yet to submit may read `arguments`.
    recorded: bool,
    stopwatch: Option<Stopwatch>,
    /// Last, because it keeps the device.
    gpu: Arc<Gpu>,
}

/// One dispatch at the current sizes.
struct Step {
    dispatch: Arc<Dispatch>,
    /// For each binding, its buffer and the bytes that it needs.
    buffers: Vec<(Source, u64)>,
    grid: [u32; 3],
    arguments: Range<u64>,
    /// With the buffers that each binds. The first is the current one.
    bind_groups: Vec<(Vec<wgpu::Buffer>, wgpu::BindGroup)>,
}

#[derive(Clone, Copy)]
enum Source {
    Given(usize),
    Scratch(usize),
}

impl GpuSequence {
    pub(crate) fn new(gpu: &Arc<Gpu>, launches: &[Launch]) -> Result<Self, RuntimeError> {
        let call = |launch: &Launch| {
            let compiled: Arc<dyn Any + Send + Sync> = launch.compiled.clone();
            let executable = (compiled.downcast::<Executable>().ok())
                .filter(|executable| Arc::ptr_eq(&executable.gpu, gpu))
                .ok_or_else(|| {
                    RuntimeError::Validation("a kernel is another device's".to_owned())
                })?;
            Ok(Call { executable, inputs: launch.inputs.clone(), outputs: launch.outputs.clone() })
        };
        let given = launches.iter().map(call).collect::<Result<Vec<_>, RuntimeError>>()?;
        let calls = chain::join(gpu, &given);
        Ok(Self {
            gpu: gpu.clone(),
            unchained: (calls.len() < given.len()).then_some(given),
            calls,
            sizes: Sizes::default(),
            steps: Vec::new(),
            held_back: Vec::new(),
            is_accepted: false,
            scratch: Vec::new(),
            arguments: None,
            recorded: false,
            stopwatch: None,
        })
    }

    /// Records a run into the application's `encoder`, as one compute pass, and submits nothing.
    /// None of the buffers will be reused for another tensor, since the run may start at any time.
    pub fn record(
        &mut self,
        buffers: &[Buffer],
        encoder: &mut wgpu::CommandEncoder,
    ) -> Result<(), RuntimeError> {
        self.bind(buffers)?;
        for step in self.steps.iter().filter(|step| step.is_live()) {
            for &source in &step.buffers {
                find(&self.gpu, buffers, &self.scratch, source)?.share();
            }
        }
        self.recorded = true;
        self.gpu.checked(|| encode(encoder, &self.steps, 1, None))
    }

    /// Makes each step's first bind group the one for `buffers`.
    fn bind(&mut self, buffers: &[Buffer]) -> Result<(), RuntimeError> {
        for step in self.steps.iter_mut().filter(|step| step.is_live()) {
            let find = |source| find(&self.gpu, buffers, &self.scratch, source).map(|own| &own.raw);
            let mut candidates = (1_u32 << step.bind_groups.len()) - 1;
            for (position, &source) in step.buffers.iter().enumerate() {
                let raw = find(source)?;
                for (kept, (bound, _)) in step.bind_groups.iter().enumerate() {
                    candidates &= !(u32::from(bound[position] != *raw) << kept);
                }
            }
            if candidates != 0 {
                step.bind_groups[..=candidates.trailing_zeros() as usize].rotate_right(1);
                continue;
            }
            let bound = step.buffers.iter().map(|&source| find(source).cloned());
            let bound = bound.collect::<Result<Vec<_>, _>>()?;
            // Launches that never meet may share a buffer under two positions. A chain cannot.
            if step.has_aliases(&bound)
                && let Some(calls) = self.unchained.take()
            {
                self.calls = calls;
                self.resize(&self.sizes.clone())?;
                return self.bind(buffers);
            }
            let bind_group = step.bind_group(&self.gpu, &bound, self.arguments.as_ref())?;
            self.is_accepted = false;
            step.bind_groups.truncate(BIND_GROUPS_KEPT - 1);
            step.bind_groups.insert(0, (bound, bind_group));
        }
        Ok(())
    }

    /// Grows the scratch buffers to what `executable` needs.
    fn reserve_scratch(
        &mut self,
        executable: &Executable,
        sizes: &Sizes,
    ) -> Result<(), RuntimeError> {
        for (position, bytes) in executable.scratch.iter().enumerate() {
            let bytes = evaluate(bytes, sizes)?.max(0) as u64;
            if self.scratch.get(position).is_none_or(|kept| self.gpu.own(kept, bytes).is_err()) {
                let grown = Buffer::Device(self.gpu.allocate(bytes)?);
                self.scratch.splice(position..self.scratch.len().min(position + 1), [grown]);
            }
        }
        Ok(())
    }

    fn write_arguments(&mut self, words: &[u32]) -> Result<(), RuntimeError> {
        if words.is_empty() {
            return Ok(());
        }
        let size = size_of_val(words) as u64;
        let is_reusable = |kept: &wgpu::Buffer| kept.size() >= size && !self.recorded;
        let buffer = match self.arguments.take().filter(is_reusable) {
            Some(kept) => kept,
            None => {
                self.steps.iter_mut().for_each(|step| step.bind_groups.clear());
                self.gpu.create_buffer(size, BufferUsages::UNIFORM | BufferUsages::COPY_DST)?
            }
        };
        self.recorded = false;
        let buffer = self.arguments.insert(buffer);
        // The write goes ahead of the next submit, and runs in the backlog need the old values.
        self.gpu.after_backlog(|| ())?;
        self.gpu.checked(|| self.gpu.queue.write_buffer(buffer, 0, bytemuck::cast_slice(words)))
    }
}

impl Sequence for GpuSequence {
    fn resize(&mut self, sizes: &Sizes) -> Result<(), RuntimeError> {
        self.flush()?;
        let gpu = self.gpu.clone();
        let alignment = gpu.caps.limits.min_uniform_buffer_offset_alignment.max(16) as usize / 4;
        let mut earlier = std::mem::take(&mut self.steps).into_iter();
        let (mut steps, mut words) = (Vec::with_capacity(earlier.len()), Vec::new());
        for position in 0..self.calls.len() {
            let executable = self.calls[position].executable.at(sizes)?;
            self.reserve_scratch(&executable, sizes)?;
            for dispatch in &executable.dispatches {
                let start = words.len();
                for argument in dispatch.arguments.iter().flat_map(|(_, arguments)| arguments) {
                    words.push(word(argument, sizes)?);
                }
                let arguments = 4 * start as u64..4 * words.len().next_multiple_of(4) as u64;
                words.resize(words.len().next_multiple_of(alignment), 0);
                let mut step = Step::new(&gpu, dispatch, &self.calls[position], arguments, sizes)?;
                if let Some(earlier) = earlier.next().filter(|earlier| earlier.binds_like(&step)) {
                    step.bind_groups = earlier.bind_groups;
                }
                steps.push(step);
            }
        }
        self.steps = steps;
        self.sizes.clone_from(sizes);
        self.write_arguments(&words)
    }

    fn run(&mut self, buffers: &[Buffer]) -> Result<(), RuntimeError> {
        self.enqueue(buffers)?;
        self.flush()
    }

    fn enqueue(&mut self, buffers: &[Buffer]) -> Result<(), RuntimeError> {
        self.bind(buffers)?;
        self.held_back.extend(self.steps.iter().filter(|step| step.is_live()).map(Step::command));
        Ok(())
    }

    fn flush(&mut self) -> Result<(), RuntimeError> {
        if self.held_back.is_empty() {
            return Ok(());
        }
        let issued = self.gpu.issue(&mut self.held_back, self.is_accepted);
        self.is_accepted = issued.is_ok();
        if issued.is_err() {
            self.steps.iter_mut().for_each(|step| step.bind_groups.clear());
        }
        issued
    }

    fn record(&mut self, buffers: &[Buffer], encoder: &mut dyn Any) -> Result<(), RuntimeError> {
        let foreign = || RuntimeError::Validation("the encoder is not wgpu's".to_owned());
        Self::record(self, buffers, encoder.downcast_mut().ok_or_else(foreign)?)
    }

    fn time(&mut self, buffers: &[Buffer], repeats: usize) -> Result<Timing, RuntimeError> {
        self.bind(buffers)?;
        if self.stopwatch.is_none() {
            self.stopwatch = Stopwatch::new(&self.gpu)?;
        }
        self.gpu.after_backlog(|| ())?;
        self.gpu.wait(None)?;
        let (start, stopwatch) = (Instant::now(), self.stopwatch.as_ref());
        let submit = self.gpu.submit(|encoder| {
            encode(encoder, &self.steps, repeats, stopwatch.map(Stopwatch::writes));
            stopwatch.inspect(|stopwatch| stopwatch.resolve(encoder));
        })?;
        self.gpu.wait(Some(submit))?;
        let wall = Timing { ns: start.elapsed().as_secs_f64() * 1e9, clock: Clock::Wall };
        let ns = stopwatch.map(|stopwatch| stopwatch.read(&self.gpu)).transpose()?.flatten();
        Ok(ns.map_or(wall, |ns| Timing { ns, clock: Clock::Timestamps }))
    }

    fn launches(&self) -> usize {
        self.steps.iter().filter(|step| step.is_live()).count()
    }
}

impl Step {
    fn new(
        gpu: &Gpu,
        dispatch: &Arc<Dispatch>,
        call: &Call,
        arguments: Range<u64>,
        sizes: &Sizes,
    ) -> Result<Self, RuntimeError> {
        let buffers = dispatch.bindings.iter().map(|binding| {
            let source = match binding.slot {
                Slot::Input(input) => call.inputs.get(input).copied().map(Source::Given),
                Slot::Output(output) => call.outputs.get(output).copied().map(Source::Given),
                Slot::Scratch(scratch) => Some(Source::Scratch(scratch)),
            };
            Ok((source.ok_or_else(missing_buffer)?, evaluate(&binding.bytes, sizes)?.max(0) as u64))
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
            return Err(RuntimeError::Unsupported(format!(
                "a grid of {grid:?} workgroups is past the device's limit of {most} in each dimension"
            )));
        }
        let buffers = buffers.collect::<Result<_, RuntimeError>>()?;
        Ok(Self { dispatch: dispatch.clone(), buffers, grid, arguments, bind_groups: Vec::new() })
    }

    fn is_live(&self) -> bool {
        !self.grid.contains(&0)
    }

    fn command(&self) -> Command {
        let (pipeline, bind_group) =
            (self.dispatch.pipeline.raw.clone(), self.bind_groups[0].1.clone());
        Command { pipeline, bind_group, grid: self.grid }
    }

    /// Whether equal buffers give the two equal bind groups.
    fn binds_like(&self, other: &Self) -> bool {
        let mut sizes = self.dispatch.bindings.iter().zip(self.buffers.iter().zip(&other.buffers));
        Arc::ptr_eq(&self.dispatch, &other.dispatch)
            && self.arguments == other.arguments
            && sizes.all(|(binding, (own, others))| !binding.exact || own.1 == others.1)
    }

    /// Whether a buffer that it writes is also bound for another slot.
    fn has_aliases(&self, bound: &[wgpu::Buffer]) -> bool {
        let all = || self.dispatch.bindings.iter().zip(bound);
        all().filter(|(binding, _)| binding.writable).any(|(written, raw)| {
            all().any(|(binding, other)| binding.slot != written.slot && other == raw)
        })
    }

    fn bind_group(
        &self,
        gpu: &Gpu,
        bound: &[wgpu::Buffer],
        arguments: Option<&wgpu::Buffer>,
    ) -> Result<wgpu::BindGroup, RuntimeError> {
        let entry = |binding, buffer, Range { start, end }: Range<u64>| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer,
                offset: start,
                size: NonZeroU64::new(end - start),
            }),
        };
        let storage = self.dispatch.bindings.iter().zip(&self.buffers).zip(bound);
        let storage = storage.map(|((binding, &(_, bytes)), raw)| {
            let exact = if binding.exact { bytes.max(1).next_multiple_of(4) } else { u64::MAX };
            let end = (raw.size() / 4 * 4).min(binding.offset + gpu.caps.window_bytes()).min(exact);
            entry(binding.number, raw, binding.offset..end)
        });
        let uniform = (self.dispatch.arguments.as_ref().zip(arguments))
            .map(|((number, _), buffer)| entry(*number, buffer, self.arguments.clone()));
        let entries: Vec<_> = storage.chain(uniform).collect();
        let layout = &self.dispatch.pipeline.layout;
        gpu.checked(|| {
            gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout,
                entries: &entries,
            })
        })
    }
}

fn encode(
    encoder: &mut wgpu::CommandEncoder,
    steps: &[Step],
    repeats: usize,
    timestamp_writes: Option<wgpu::ComputePassTimestampWrites<'_>>,
) {
    let mut pass =
        encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
    for step in std::iter::repeat_n(steps, repeats).flatten().filter(|step| step.is_live()) {
        step.command().encode(&mut pass);
    }
}

fn find<'a>(
    gpu: &Gpu,
    given: &'a [Buffer],
    scratch: &'a [Buffer],
    (source, bytes): (Source, u64),
) -> Result<&'a GpuBuffer, RuntimeError> {
    let buffer = match source {
        Source::Given(position) => given.get(position),
        Source::Scratch(position) => scratch.get(position),
    };
    gpu.own(buffer.ok_or_else(missing_buffer)?, bytes)
}

fn missing_buffer() -> RuntimeError {
    RuntimeError::Validation("a launch has fewer buffers than its kernel has operands".to_owned())
}

fn evaluate(dim: &Dim, sizes: &Sizes) -> Result<i64, RuntimeError> {
    dim.evaluate(sizes)
        .ok_or_else(|| RuntimeError::Unsupported(format!("the size `{dim}` has no value")))
}

/// `dim` as shaders take it: 32 bits, wrapped if it is negative.
fn word(dim: &Dim, sizes: &Sizes) -> Result<u32, RuntimeError> {
    let number = evaluate(dim, sizes)?;
    let narrow = i32::try_from(number).map_err(|_| {
        RuntimeError::Unsupported(format!(
            "`{dim}` is {number}, which is past a GPU's 32-bit indices"
        ))
    });
    Ok(narrow? as u32)
}
