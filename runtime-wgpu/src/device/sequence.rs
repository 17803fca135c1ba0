//! Launches strung together, with their grids, arguments and bind groups worked out ahead.

use std::any::Any;
use std::sync::Arc;

use indexmap::IndexSet;
use pleach_graph::Sizes;
use pleach_kernel::{Buffer, Clock, DeviceError, Launch, Sequence, Timing};
use pleach_platform::Instant;
use rustc_hash::FxHashSet;
use wgpu::BufferUsages;

use super::drivers::Handle;
use super::executable::Executable;
use super::gpu::{COPIED, Command, Gpu, GpuBuffer, Recording, Stopwatch};
use super::joints::Joined;
use super::launches::{GpuLaunch, chained};
use super::sized::{RunBuffers, SizedDispatch, word};

/// The [`Sequence`] of a [`WgpuRuntime`](crate::WgpuRuntime).
pub(super) struct GpuSequence {
    given: Vec<GpuLaunch>,
    /// The same with chains, and then with joint launches too. There are none after a run that
    /// [has aliases](Self::has_aliases).
    chained: Option<Vec<GpuLaunch>>,
    joined: Option<Joined>,
    /// The positions of the buffers that it takes contents from, and of those that it leaves results in.
    reads: IndexSet<usize>,
    writes: IndexSet<usize>,
    /// Those that `dispatches` are for, unless the last attempt to set them failed.
    sizes: Option<Sizes>,
    dispatches: Vec<SizedDispatch>,
    /// What was enqueued and is not yet issued.
    held_back: Vec<Command>,
    /// Why launches that were issued early failed. The next flush tells it.
    failure: Option<DeviceError>,
    /// Whether the device has accepted a run with every bind group that is kept.
    is_accepted: bool,
    /// Shared by all the launches.
    scratch: Vec<Buffer>,
    arguments: Option<Handle<wgpu::Buffer>>,
    /// Whether commands that the application has yet to submit may read `arguments`.
    recorded: bool,
    stopwatch: Option<Stopwatch>,
    /// Last, because it keeps the device.
    gpu: Arc<Gpu>,
}

impl GpuSequence {
    pub fn new(gpu: &Arc<Gpu>, launches: &[Launch]) -> Result<Self, DeviceError> {
        let given = launches.iter().map(|launch| GpuLaunch::new(gpu, launch));
        let given = given.collect::<Result<Vec<_>, _>>()?;
        let (mut reads, mut writes) = (IndexSet::new(), IndexSet::new());
        for GpuLaunch { executable, inputs, outputs } in &given {
            reads.extend(inputs.iter().filter(|input| !writes.contains(*input)));
            let fault = executable.fault_output.and_then(|output| outputs.get(output));
            writes.extend(outputs.iter().copied().filter(|output| Some(output) != fault));
        }
        Ok(Self {
            gpu: gpu.clone(),
            chained: (given.len() > 1).then(|| chained(gpu, &given)),
            joined: None,
            given,
            reads,
            writes,
            sizes: None,
            dispatches: Vec::new(),
            held_back: Vec::new(),
            failure: None,
            is_accepted: false,
            scratch: Vec::new(),
            arguments: None,
            recorded: false,
            stopwatch: None,
        })
    }

    /// Makes each dispatch ready to run on `buffers`.
    fn bind(&mut self, buffers: &[Buffer]) -> Result<(), DeviceError> {
        let Some(sizes) = &self.sizes else {
            return Err(DeviceError::Validation("a run has no sizes".to_owned()));
        };
        if self.current().len() < self.given.len() && self.has_aliases(buffers) {
            (self.chained, self.joined) = (None, None);
            self.resize(&sizes.clone())?;
        }
        let run = RunBuffers { gpu: &self.gpu, given: buffers, scratch: &self.scratch };
        for sized in self.dispatches.iter_mut().filter(|sized| sized.is_live()) {
            if sized.rebind(&run)? {
                continue;
            }
            let bound: Vec<_> = sized.buffers(&run)?.iter().map(|own| own.raw.clone()).collect();
            self.is_accepted = false;
            sized.bind(&self.gpu, bound, self.arguments.as_deref())?;
        }
        Ok(())
    }

    fn current(&self) -> &[GpuLaunch] {
        self.joined.as_ref().map_or(&self.given, |joined| &joined.launches)
    }

    /// Whether a buffer that is written is under two positions. Launches that never meet may share
    /// one so, but not if they are joined or change places.
    #[allow(clippy::mutable_key_type, reason = "a buffer is hashed by its identity")]
    fn has_aliases(&self, buffers: &[Buffer]) -> bool {
        let raw = |&at: &usize| Some(&*self.gpu.own(buffers.get(at)?, 0).ok()?.raw);
        let mut written =
            FxHashSet::with_capacity_and_hasher(self.writes.len(), Default::default());
        !self.writes.iter().filter_map(raw).all(|own| written.insert(own))
            || self.reads.difference(&self.writes).filter_map(raw).any(|own| written.contains(own))
    }

    fn recordings<'a>(
        &'a self,
        positions: &'a IndexSet<usize>,
        buffers: &'a [Buffer],
    ) -> impl Iterator<Item = &'a Recording> {
        positions.iter().filter_map(|&at| Some(&self.gpu.own(buffers.get(at)?, 0).ok()?.recording))
    }

    /// Grows the scratch buffers to what `executable` needs.
    fn reserve_scratch(
        &mut self,
        executable: &Executable,
        sizes: &Sizes,
    ) -> Result<(), DeviceError> {
        for (position, bytes) in executable.scratch.iter().enumerate() {
            let bytes = sizes.size(bytes)? as u64;
            if self.scratch.get(position).is_none_or(|kept| self.gpu.own(kept, bytes).is_err()) {
                let grown = Buffer::Device(self.gpu.allocate(bytes)?);
                self.scratch.splice(position..self.scratch.len().min(position + 1), [grown]);
            }
        }
        Ok(())
    }

    fn write_arguments(&mut self, words: &[u32]) -> Result<(), DeviceError> {
        if words.is_empty() {
            return Ok(());
        }
        let size = size_of_val(words) as u64;
        let is_reusable = |kept: &Handle<wgpu::Buffer>| kept.size() >= size && !self.recorded;
        let buffer = match self.arguments.take().filter(is_reusable) {
            Some(kept) => kept,
            None => {
                self.dispatches.iter_mut().for_each(SizedDispatch::unbind);
                self.gpu.create_buffer(size, BufferUsages::UNIFORM | COPIED)?
            }
        };
        self.recorded = false;
        self.gpu.write(self.arguments.insert(buffer), 0, bytemuck::cast_slice(words))
    }
}

impl Sequence for GpuSequence {
    fn resize(&mut self, sizes: &Sizes) -> Result<(), DeviceError> {
        self.flush()?;
        let mut kept = self.sizes.take().unwrap_or_default();
        let gpu = self.gpu.clone();
        let alignment = gpu.limits.min_uniform_buffer_offset_alignment.max(16) as usize / 4;
        let mut earlier = std::mem::take(&mut self.dispatches).into_iter();
        let (mut dispatches, mut words) = (Vec::with_capacity(earlier.len()), Vec::new());
        if !self.joined.as_ref().is_some_and(|joined| joined.suits(sizes)) {
            self.joined = self.chained.as_ref().map(|chained| Joined::new(&gpu, chained, sizes));
        }
        for position in 0..self.current().len() {
            let executable = self.current()[position].executable.at(sizes)?;
            self.reserve_scratch(&executable, sizes)?;
            for dispatch in &executable.dispatches {
                let start = words.len();
                for argument in
                    dispatch.shader.arguments.iter().flat_map(|(_, arguments)| arguments)
                {
                    words.push(word(argument, sizes)?);
                }
                let arguments = 4 * start as u64..4 * words.len().next_multiple_of(4) as u64;
                words.resize(words.len().next_multiple_of(alignment), 0);
                let mut sized = SizedDispatch::new(
                    &gpu,
                    dispatch,
                    &self.current()[position],
                    arguments,
                    sizes,
                )?;
                if let Some(earlier) = earlier.next() {
                    sized.inherit(earlier);
                }
                dispatches.push(sized);
            }
        }
        self.dispatches = dispatches;
        self.write_arguments(&words)?;
        kept.clone_from(sizes);
        self.sizes = Some(kept);
        Ok(())
    }

    fn run(&mut self, buffers: &[Buffer]) -> Result<(), DeviceError> {
        self.enqueue(buffers)?;
        self.flush()
    }

    fn enqueue(&mut self, buffers: &[Buffer]) -> Result<(), DeviceError> {
        self.bind(buffers)?;
        if self.gpu.has_recorded() {
            self.recordings(&self.reads, buffers).try_for_each(Recording::check)?;
            self.recordings(&self.writes, buffers).for_each(Recording::forget);
        }
        self.held_back.extend(
            self.dispatches.iter().filter(|sized| sized.is_live()).map(SizedDispatch::command),
        );
        // The device can start on a full submit while the host makes the next.
        if self.held_back.len() + self.dispatches.len() > self.gpu.submit_batch {
            self.failure = self.flush().err();
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), DeviceError> {
        if let Some(failure) = self.failure.take() {
            self.held_back.clear();
            return Err(failure);
        } else if self.held_back.is_empty() {
            return Ok(());
        }
        let issued = self.gpu.issue(&mut self.held_back, self.is_accepted);
        self.is_accepted = issued.is_ok();
        if issued.is_err() {
            self.held_back.clear();
            self.dispatches.iter_mut().for_each(SizedDispatch::unbind);
        }
        issued
    }

    /// None of the buffers will be reused for another tensor, since the run may start at any time.
    fn record(&mut self, buffers: &[Buffer], encoder: &mut dyn Any) -> Result<(), DeviceError> {
        let foreign = || DeviceError::Validation("the encoder is not wgpu's".to_owned());
        let encoder: &mut wgpu::CommandEncoder = encoder.downcast_mut().ok_or_else(foreign)?;
        self.bind(buffers)?;
        let run = RunBuffers { gpu: &self.gpu, given: buffers, scratch: &self.scratch };
        for sized in self.dispatches.iter().filter(|sized| sized.is_live()) {
            sized.buffers(&run)?.into_iter().for_each(GpuBuffer::share);
        }
        self.recorded = true;
        self.gpu.await_submit(encoder, self.recordings(&self.writes, buffers))?;
        self.gpu.checked(|| {
            encode(&mut encoder.begin_compute_pass(&Default::default()), &self.dispatches)
        })
    }

    fn time(&mut self, buffers: &[Buffer], repeats: usize) -> Result<Timing, DeviceError> {
        self.bind(buffers)?;
        if self.stopwatch.is_none() {
            self.stopwatch = Stopwatch::new(&self.gpu)?;
        }
        self.gpu.after_backlog(|| ())?;
        self.gpu.wait(None)?;
        let (start, stopwatch) = (Instant::now(), self.stopwatch.as_ref());
        let timestamp_writes = stopwatch.map(Stopwatch::writes);
        let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
        let submit = (self.gpu).submit_pass(&descriptor, |pass| {
            (0..repeats).for_each(|_| encode(pass, &self.dispatches))
        })?;
        self.gpu.wait(submit)?;
        let wall = Timing { ns: start.elapsed().as_secs_f64() * 1e9, clock: Clock::Wall };
        let ns = match stopwatch {
            Some(stopwatch) => stopwatch.read(&self.gpu)?,
            None => self.gpu.finish().map(|()| None)?,
        };
        Ok(ns.map_or(wall, |ns| Timing { ns, clock: Clock::Timestamps }))
    }

    fn launches(&self) -> usize {
        self.dispatches.iter().filter(|sized| sized.is_live()).count()
    }
}

fn encode(pass: &mut wgpu::ComputePass<'_>, dispatches: &[SizedDispatch]) {
    dispatches
        .iter()
        .filter(|sized| sized.is_live())
        .for_each(|sized| sized.command().encode(pass));
}
