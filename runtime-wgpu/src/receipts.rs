//! Proof, written by the device, that it did what it was given.
//!
//! Vulkan and DirectX 12 report every failure. Metal signals a command buffer that failed like any
//! other, and OpenGL reports nothing, so a result could be whatever its buffer held before. There the
//! device keeps a *count*, and the host works out what it should be:
//!
//! - every submit has a compute pass, whose last dispatch adds a *step* to the count;
//! - a submit's copies end by moving the count from one buffer to another;
//! - every write to the queue also writes a greater step.
//!
//! Each of those may be a command buffer of its own, and whichever is lost leaves the count behind
//! for good. It comes back with every download and wait, and a wrong one loses the device.

use std::hash::{BuildHasher, RandomState};

use parking_lot::Mutex;
use pleach_graph::Dim;
use pleach_kernel::DeviceError;
use wgpu::BufferUsages;

use crate::backlog::Command;
use crate::drivers::Handle;
use crate::executable::Binding;
use crate::gpu::Gpu;
use crate::pipelines::Source;
use crate::pool::COPIED;
use crate::program::Slot;

/// The size of a count.
pub(crate) const RECEIPT_BYTES: u64 = 4;

const SHADER: &str = "
@group(0) @binding(0) var<storage, read_write> count: u32;
@group(0) @binding(1) var<uniform> increment: vec4<u32>;
@compute @workgroup_size(1) fn main() { count += increment.x; }";

pub(crate) struct Receipts {
    /// Each with the dispatch that adds to it. The first holds the count.
    counters: [(Handle<wgpu::Buffer>, Command); 2],
    step_buffer: Handle<wgpu::Buffer>,
    step: u32,
    /// What the count should be after the submits so far.
    count: u32,
}

impl Receipts {
    /// Ends a submit's compute pass.
    pub fn sign_pass(&self, pass: &mut wgpu::ComputePass<'_>) {
        self.counters[0].1.encode(pass);
    }

    /// Ends a submit's copies.
    pub fn sign_copies(&self, encoder: &mut wgpu::CommandEncoder) {
        self.copy_count(encoder, &self.counters[1].0, 0);
    }

    /// Follows a write to `queue`.
    pub fn sign_write(&mut self, queue: &wgpu::Queue) {
        self.step = self.step.wrapping_add(1).max(1);
        queue.write_buffer(&self.step_buffer, 0, &self.step.to_le_bytes());
    }

    /// Copies the count to `offset` in `buffer`, and gives what it should be in this submit.
    pub fn copy_count(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        buffer: &wgpu::Buffer,
        offset: u64,
    ) -> u32 {
        encoder.copy_buffer_to_buffer(&self.counters[0].0, 0, buffer, offset, RECEIPT_BYTES);
        self.count.wrapping_add(self.step)
    }

    /// Takes note that a signed submit is on the queue.
    pub fn submitted(&mut self, has_copies: bool) {
        self.count = self.count.wrapping_add(self.step);
        self.counters.rotate_left(has_copies.into());
    }
}

impl Gpu {
    /// Asks for receipts from now on. Nothing else may be using it yet.
    pub fn keep_receipts(&self) -> Result<(), DeviceError> {
        let count = Binding {
            number: 0,
            slot: Slot::Output(0),
            offset: 0,
            bytes: Dim::ZERO,
            writable: true,
            exact: false,
        };
        let source = Source { text: SHADER, entry_point: "main", generated: true };
        let pipeline = self.pipeline(source, &[count], Some(1))?;
        let step_buffer = self.create_buffer(16, BufferUsages::UNIFORM | COPIED)?;
        let counter = || {
            let buffer = self.create_buffer(16, BufferUsages::STORAGE | COPIED)?;
            let entries = [(0, &*buffer, 0..16), (1, &*step_buffer, 0..16)];
            let bind_group = self.bind_group(&pipeline, entries)?;
            let add = Command { pipeline: pipeline.raw.clone(), bind_group, grid: [1; 3] };
            Ok::<_, DeviceError>((buffer, add))
        };
        let counters = [counter()?, counter()?];
        let mut receipts = Receipts { counters, step_buffer, step: 0, count: 0 };
        self.checked(|| receipts.sign_write(&self.queue))?;
        self.receipts.get_or_init(|| Mutex::new(receipts));
        Ok(())
    }

    /// Loses the device if the count that was `found` is not the one that was `expected`.
    pub fn check_receipt(&self, expected: u32, found: &[u8]) -> Result<(), DeviceError> {
        if found != expected.to_le_bytes() {
            return Err(self.lose("it did not carry out all of its commands".to_owned()));
        }
        Ok(())
    }

    /// Waits for the work so far, and for the proof that it was done.
    pub fn finish(&self) -> Result<(), DeviceError> {
        match self.receipts.get().map(|receipts| receipts.lock().counters[0].0.clone()) {
            Some(any_buffer) => self.download(&any_buffer, 0, &mut [0]),
            None => self.wait(Some(self.submit_copies(|_, _| ())?)),
        }
    }

    /// Whether there is memory behind `buffer`, going by whether its end keeps a random number.
    pub fn is_backed(&self, buffer: &wgpu::Buffer) -> Result<bool, DeviceError> {
        let (stamp, mut found) = (RandomState::new().hash_one(()).to_le_bytes(), [0; 8]);
        let offset = buffer.size() - 8;
        self.write(buffer, offset, &stamp)?;
        self.download(buffer, offset, &mut found)?;
        Ok(found == stamp)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::cell::Cell;

    use pleach_graph::{DType, Sizes, Tensor};
    use pleach_kernel::Runtime;

    use super::*;
    use crate::{GpuOptions, WgpuRuntime};

    thread_local! {
        /// How many more of this thread's command buffers run before one does not.
        static UNTIL_FAILURE: Cell<Option<usize>> = const { Cell::new(None) };
    }

    /// Whether to drop the next command buffer in silence, as a failing device would.
    pub fn fails_now() -> bool {
        UNTIL_FAILURE.replace(UNTIL_FAILURE.get().and_then(|left| left.checked_sub(1))) == Some(0)
    }

    /// Moves `number` through a large upload, a small one, a fill and a kernel, and reads it back.
    fn round_trips(runtime: &WgpuRuntime, number: u8) -> Result<(), DeviceError> {
        let tensors = [300_000, 8].map(|length| Tensor::from_fn(&[length], |_| number));
        let small = &tensors[1];
        let mut sequence = runtime.sequence(&[pleach_harness::copy(runtime, small, 1, 3)])?;
        let buffers = [
            runtime.upload(&tensors[0])?,
            runtime.upload(small)?,
            runtime.allocate(8)?,
            runtime.allocate(8)?,
        ];
        runtime.fill(&buffers[2], number)?;
        sequence.resize(&Sizes::default())?;
        sequence.run(&buffers)?;
        for buffer in &buffers {
            assert_eq!(runtime.download(buffer, DType::U8, &[8])?, *small);
        }
        sequence.run(&buffers)?;
        runtime.wait()
    }

    #[test]
    fn whichever_command_buffer_is_dropped_the_device_is_lost() {
        for survivors in 0.. {
            let Some(runtime) = crate::contraction::tests::harness::open(GpuOptions::default())
            else {
                return;
            };
            if runtime.gpu.receipts.get().is_none() {
                runtime.gpu.keep_receipts().unwrap();
            }
            round_trips(&runtime, 1).unwrap();
            UNTIL_FAILURE.set(Some(survivors));
            let outcome = round_trips(&runtime, 2);
            if UNTIL_FAILURE.take().is_some() {
                assert!(outcome.is_ok() && survivors > 8, "{outcome:?} after {survivors}");
                return;
            }
            assert!(matches!(outcome, Err(DeviceError::DeviceLost(_))), "{survivors}: {outcome:?}");
            assert!(runtime.is_lost());
        }
    }
}
