//! An open device, and calls to it that return errors where wgpu would panic.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use pleach_kernel::{DeviceError, panic_message};
use wgpu::{Backend, CommandEncoder, ErrorFilter, PollError, PollType, SubmissionIndex};

use crate::backlog::Backlog;
use crate::caps::Caps;
use crate::drivers::{self, Handle};
use crate::pipelines::Pipelines;
use crate::pool::Pool;
use crate::receipts::Receipts;
use crate::transfer::Staging;

/// A caller that is this many submits ahead of the device waits, so that queued commands cannot
/// fill the memory.
const MAX_SUBMITS_IN_FLIGHT: usize = 256;

/// A wait goes in slices, since on OpenGL it keeps every other thread out, and ends after 2 seconds.
const WAIT_SLICE: Duration = Duration::from_millis(100);

/// What the runtime, its kernels and its sequences share.
pub(crate) struct Gpu {
    pub device: Handle<wgpu::Device>,
    pub queue: Handle<wgpu::Queue>,
    pub backend: Backend,
    pub caps: Caps,
    pub staging: Staging,
    pub pipelines: Pipelines,
    /// The most dispatches in one submit.
    pub submit_batch: usize,
    /// Why the device was lost, once it is.
    pub lost: Arc<OnceLock<String>>,
    pub recent_submits: Mutex<VecDeque<SubmissionIndex>>,
    pub backlog: Mutex<Backlog>,
    pub receipts: OnceLock<Mutex<Receipts>>,
    /// See [`await_submit`](Self::await_submit).
    pub mapped_for_good: OnceLock<Handle<wgpu::Buffer>>,
    /// Last, because it keeps the device.
    pub pool: Arc<Pool>,
}

impl Gpu {
    /// Runs `calls`, and gives the first error that the device reported for them.
    pub fn checked<T>(&self, calls: impl FnOnce() -> T) -> Result<T, DeviceError> {
        let _in_use = drivers::shared(self.backend);
        let internal = self.device.push_error_scope(ErrorFilter::Internal);
        let validation = self.device.push_error_scope(ErrorFilter::Validation);
        let memory = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let result = calls();
        let errors = [memory, validation, internal].map(|scope| pollster::block_on(scope.pop()));
        self.check_not_lost()?;
        match errors.into_iter().flatten().next() {
            None => Ok(result),
            Some(wgpu::Error::OutOfMemory { .. }) => Err(DeviceError::OutOfMemory { bytes: 0 }),
            Some(error) => Err(DeviceError::Validation(error.to_string().trim().to_owned())),
        }
    }

    /// The object that `create` makes on the device.
    pub fn create<T>(
        &self,
        create: impl FnOnce(&wgpu::Device) -> T,
    ) -> Result<Handle<T>, DeviceError> {
        self.checked(|| Handle::new(create(&self.device), self.backend))
    }

    /// Writes `bytes` at `offset` in `buffer`, after the runs issued so far.
    pub fn write(
        &self,
        buffer: &wgpu::Buffer,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        self.after_backlog(|| ())?;
        let mut receipts = self.receipts.get().map(Mutex::lock);
        self.checked(|| {
            self.queue.write_buffer(buffer, offset, bytes);
            receipts.iter_mut().for_each(|receipts| receipts.sign_write(&self.queue));
        })
    }

    /// Submits the copies that `encode` records, after the runs issued so far.
    pub fn submit_copies(
        &self,
        encode: impl FnOnce(&mut CommandEncoder, Option<&Receipts>),
    ) -> Result<SubmissionIndex, DeviceError> {
        self.after_backlog(|| ())?;
        self.submit(true, |encoder, receipts| {
            receipts
                .inspect(|it| it.sign_pass(&mut encoder.begin_compute_pass(&Default::default())));
            encode(encoder, receipts);
            receipts.inspect(|receipts| receipts.sign_copies(encoder));
        })
    }

    /// Submits the dispatches that `encode` records, ahead of the backlog.
    pub fn submit_pass(
        &self,
        descriptor: &wgpu::ComputePassDescriptor<'_>,
        encode: impl FnOnce(&mut wgpu::ComputePass<'_>),
    ) -> Result<SubmissionIndex, DeviceError> {
        self.submit(false, |encoder, receipts| {
            let mut pass = encoder.begin_compute_pass(descriptor);
            encode(&mut pass);
            receipts.inspect(|receipts| receipts.sign_pass(&mut pass));
        })
    }

    fn submit(
        &self,
        has_copies: bool,
        encode: impl FnOnce(&mut CommandEncoder, Option<&Receipts>),
    ) -> Result<SubmissionIndex, DeviceError> {
        let receipts = self.receipts.get().map(Mutex::lock);
        let index = self.checked(|| {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encode(&mut encoder, receipts.as_deref());
            let commands = Some(encoder.finish());
            #[cfg(test)]
            let commands = commands.filter(|_| !crate::receipts::tests::fails_now());
            let mut recent = self.recent_submits.lock();
            self.queue.submit(commands).inspect(|index| recent.push_back(index.clone()))
        })?;
        // wgpu reports every failure but this one.
        let index = index.ok_or_else(|| self.lose("it no longer takes commands".to_owned()))?;
        receipts.into_iter().for_each(|mut receipts| receipts.submitted(has_copies));

        let mut recent = self.recent_submits.lock();
        if recent.len() > MAX_SUBMITS_IN_FLIGHT {
            let halfway = recent.drain(..MAX_SUBMITS_IN_FLIGHT / 2).next_back();
            drop(recent);
            self.wait(halfway)?;
        }
        Ok(index)
    }

    /// Waits for one submit, or for all of this runtime's so far.
    pub fn wait(&self, submit: Option<SubmissionIndex>) -> Result<(), DeviceError> {
        let submission_index = submit.or_else(|| self.recent_submits.lock().back().cloned());
        let wait = PollType::Wait { submission_index, timeout: Some(WAIT_SLICE) };
        loop {
            let _in_use = drivers::shared(self.backend);
            // wgpu panics if the driver fails during the wait.
            let polled = catch_unwind(AssertUnwindSafe(|| self.device.poll(wait.clone())));
            let polled = polled.map_err(|panic| self.lose(panic_message(&*panic).to_owned()))?;
            self.check_not_lost()?;
            match polled {
                Ok(_) => return Ok(()),
                Err(PollError::Timeout) => {}
                Err(error) => return Err(DeviceError::Validation(error.to_string())),
            }
        }
    }

    /// Gives the device up for good.
    pub fn lose(&self, cause: String) -> DeviceError {
        DeviceError::DeviceLost(self.lost.get_or_init(|| cause).clone())
    }

    fn check_not_lost(&self) -> Result<(), DeviceError> {
        self.lost.get().map_or(Ok(()), |cause| Err(DeviceError::DeviceLost(cause.clone())))
    }
}
