//! An open device, and calls to it that return errors where wgpu would panic.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pleach_kernel::{DeviceError, panic_message};
use wgpu::{ErrorFilter, PollType, SubmissionIndex};

use crate::backlog::Backlog;
use crate::caps::Caps;
use crate::drivers;
use crate::pipelines::Pipelines;
use crate::pool::Pool;
use crate::transfer::Staging;

/// A caller that is this many submits ahead of the device waits, so that queued commands cannot
/// fill the memory.
const MAX_SUBMITS_IN_FLIGHT: usize = 256;

/// What the runtime, its kernels and its sequences share.
pub(crate) struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub caps: Caps,
    pub staging: Staging,
    pub pipelines: Pipelines,
    /// The most dispatches in one submit.
    pub submit_batch: usize,
    /// Why the device was lost, once it is.
    pub lost: Arc<OnceLock<String>>,
    pub recent_submits: Mutex<VecDeque<SubmissionIndex>>,
    pub backlog: Mutex<Backlog>,
    /// Last, because it keeps the device.
    pub pool: Arc<Pool>,
}

impl Gpu {
    /// Runs `calls`, and gives the first error that the device reported for them.
    pub fn checked<T>(&self, calls: impl FnOnce() -> T) -> Result<T, DeviceError> {
        let _in_use = drivers::shared();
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

    /// Submits what `encode` records, after the runs issued so far.
    pub fn submit(
        &self,
        encode: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<SubmissionIndex, DeviceError> {
        self.after_backlog(|| ())?;
        self.submit_now(encode)
    }

    /// Submits what `encode` records, ahead of the backlog.
    pub fn submit_now(
        &self,
        encode: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<SubmissionIndex, DeviceError> {
        let index = self.checked(|| {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encode(&mut encoder);
            self.queue.submit([encoder.finish()])
        })?;
        // wgpu reports every failure but this one.
        let index = index.ok_or_else(|| self.lose("it no longer takes commands".to_owned()))?;
        let mut recent = self.recent_submits.lock();
        recent.push_back(index.clone());
        if recent.len() > MAX_SUBMITS_IN_FLIGHT {
            let halfway = recent.drain(..MAX_SUBMITS_IN_FLIGHT / 2).next_back();
            drop(recent);
            self.wait(halfway)?;
        }
        Ok(index)
    }

    /// Waits for one submit, or for all so far.
    pub fn wait(&self, submission_index: Option<SubmissionIndex>) -> Result<(), DeviceError> {
        let wait = PollType::Wait { submission_index, timeout: None };
        let _in_use = drivers::shared();
        // wgpu panics if the driver fails during the wait.
        match catch_unwind(AssertUnwindSafe(|| self.device.poll(wait))) {
            Ok(Ok(_)) => self.check_not_lost(),
            Ok(Err(error)) => {
                self.check_not_lost().and(Err(DeviceError::Validation(error.to_string())))
            }
            Err(panic) => Err(self.lose(panic_message(&*panic).to_owned())),
        }
    }

    fn lose(&self, cause: String) -> DeviceError {
        DeviceError::DeviceLost(self.lost.get_or_init(|| cause).clone())
    }

    fn check_not_lost(&self) -> Result<(), DeviceError> {
        self.lost.get().map_or(Ok(()), |cause| Err(DeviceError::DeviceLost(cause.clone())))
    }
}
