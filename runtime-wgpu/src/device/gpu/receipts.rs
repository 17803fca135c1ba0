//! Proof, written by the device, that it did what it was given.
//!
//! Vulkan, DirectX 12 and browsers report every failure. Metal signals a command buffer that failed like any
//! other, and OpenGL reports nothing, so a result could be whatever its buffer held before. There the
//! device keeps a *count*, and the host works out what it should be:
//!
//! - the last dispatch of every compute pass adds a *step* to the count;
//! - every write to the queue also writes a greater step;
//! - a submit's copies end by moving the count from one buffer to another. Unless they directly follow
//!   a pass they bring their own, so that the count is new and takes in the latest step.
//!
//! Each of those may be a command buffer of its own, and whichever is lost leaves the count behind
//! for good. It comes back with every download and wait, and a wrong one loses the device.

use pleach_kernel::DeviceError;
use pleach_platform::{Mutex, unique_id};
use wgpu::{BufferUsages, CommandEncoder};

use super::Gpu;
use super::backlog::Command;
use super::pool::COPIED;
use crate::codegen::LinkedShader;
use crate::device::drivers::Handle;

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
    is_after_pass: bool,
}

impl Receipts {
    /// Ends a submit's compute pass.
    pub fn sign_pass(&self, pass: &mut wgpu::ComputePass<'_>) {
        self.counters[0].1.encode(pass);
    }

    /// Signs the copies that `encode` records.
    pub fn sign_copies(
        &self,
        encoder: &mut CommandEncoder,
        encode: impl FnOnce(&mut CommandEncoder),
    ) {
        if !self.is_after_pass {
            self.sign_pass(&mut encoder.begin_compute_pass(&Default::default()));
        }
        encode(encoder);
        self.copy_count(encoder, &self.counters[1].0, 0);
    }

    /// Has the next step written by `write`.
    pub fn sign_write(&mut self, write: impl FnOnce(&wgpu::Buffer, &[u8])) {
        (self.step, self.is_after_pass) = (self.step.wrapping_add(1).max(1), false);
        write(&self.step_buffer, &self.step.to_le_bytes());
    }

    /// Copies the count to `offset` in `buffer`, and gives what it should be in this submit.
    pub fn copy_count(
        &self,
        encoder: &mut CommandEncoder,
        buffer: &wgpu::Buffer,
        offset: u64,
    ) -> u32 {
        encoder.copy_buffer_to_buffer(&self.counters[0].0, 0, buffer, offset, RECEIPT_BYTES);
        self.next_count(true)
    }

    /// Takes note that a signed submit is on the queue.
    pub fn submitted(&mut self, has_copies: bool) {
        (self.count, self.is_after_pass) = (self.next_count(has_copies), !has_copies);
        self.counters.rotate_left(has_copies.into());
    }

    fn next_count(&self, has_copies: bool) -> u32 {
        self.count.wrapping_add(if has_copies && self.is_after_pass { 0 } else { self.step })
    }
}

impl Gpu {
    /// Asks for receipts from now on. Nothing else may be using it yet.
    pub fn keep_receipts(&self) -> Result<(), DeviceError> {
        let shader = LinkedShader::with_one_output(SHADER.to_owned());
        let pipeline =
            self.pipeline(&LinkedShader { arguments: Some((1, Vec::new())), ..shader })?;
        let step_buffer = self.create_buffer(16, BufferUsages::UNIFORM | COPIED)?;
        let counter = || {
            let buffer = self.create_buffer(16, BufferUsages::STORAGE | COPIED)?;
            let entries = [(0, &*buffer, 0..16), (1, &*step_buffer, 0..16)];
            let bind_group = self.bind_group(&pipeline, entries)?;
            let add = Command { pipeline: pipeline.raw.clone(), bind_group, grid: [1; 3] };
            Ok::<_, DeviceError>((buffer, add))
        };
        let counters = [counter()?, counter()?];
        self.write(&step_buffer, 0, &1_u32.to_le_bytes())?;
        let receipts = Receipts { counters, step_buffer, step: 1, count: 0, is_after_pass: false };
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
            None => self.wait(self.submit_copies(|_, _| ())?),
        }
    }

    /// Whether there is memory behind `buffer`, going by whether its end keeps a random number.
    pub fn is_backed(&self, buffer: &wgpu::Buffer) -> Result<bool, DeviceError> {
        let (stamp, mut found) = (unique_id().to_le_bytes(), [0; 8]);
        let offset = buffer.size() - 8;
        self.write(buffer, offset, &stamp)?;
        self.download(buffer, offset, &mut found)?;
        Ok(found == stamp)
    }
}
