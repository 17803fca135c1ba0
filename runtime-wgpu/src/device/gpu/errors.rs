//! The errors that a device reports for calls to it.
//!
//! A native device answers at once. A browser answers after a round trip to another process, which is
//! worth waiting for only where a failure can be mended. Any other failure there loses the device, and
//! no result is given out before the calls behind it have been answered.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use pleach_kernel::DeviceError;
use pleach_platform::{IS_BROWSER, Signal, block_on, can_wait, lock};
use wgpu::ErrorFilter;

use super::Gpu;
use crate::device::drivers;

/// The calls that a browser has yet to answer.
#[derive(Default)]
pub(super) struct Unanswered {
    /// The number of the latest call, and those of the open ones.
    calls: Mutex<(u64, BTreeSet<u64>)>,
    answered: Signal,
}

impl Unanswered {
    /// Waits for the answers to the calls so far.
    pub fn wait(&self) {
        let latest = lock(&self.calls).0;
        let is_open = |(_, open): &mut (_, BTreeSet<u64>)| open.range(..=latest).next().is_some();
        drop(self.answered.wait_while(&self.calls, None, is_open));
    }

    fn open(&self) -> u64 {
        let (latest, open) = &mut *lock(&self.calls);
        *latest += 1;
        open.insert(*latest);
        *latest
    }

    fn close(&self, call: u64) {
        lock(&self.calls).1.remove(&call);
        self.answered.notify_all();
    }
}

impl Gpu {
    /// Runs `calls`, and gives the first error that the device reports for them, if it does so at once.
    pub fn checked<T>(&self, calls: impl FnOnce() -> T) -> Result<T, DeviceError> {
        self.answered(!IS_BROWSER, calls)
    }

    /// The same, but waits for a browser's answer if the caller can.
    pub fn confirmed<T>(&self, calls: impl FnOnce() -> T) -> Result<T, DeviceError> {
        self.answered(can_wait(), calls)
    }

    fn answered<T>(&self, waits: bool, calls: impl FnOnce() -> T) -> Result<T, DeviceError> {
        let _in_use = drivers::shared(self.backend);
        let internal = self.device.push_error_scope(ErrorFilter::Internal);
        let validation = self.device.push_error_scope(ErrorFilter::Validation);
        let memory = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let result = calls();
        let answers = [memory, validation, internal].map(|scope| scope.pop());
        let error = move || answers.map(block_on).into_iter().flatten().next().map(translate);
        let error = if waits { error() } else { self.lose_later_on(error) };
        self.check_not_lost()?;
        error.map_or(Ok(result), Err)
    }

    /// Gives an error only if nothing will wait for `error`.
    fn lose_later_on(
        &self,
        error: impl FnOnce() -> Option<DeviceError> + Send + 'static,
    ) -> Option<DeviceError> {
        let (unanswered, lost) = (Arc::clone(&self.unanswered), Arc::clone(&self.lost));
        let call = unanswered.open();
        let watching = pleach_platform::spawn("pleach-errors", move || {
            if let Some(error) = error() {
                lost.get_or_init(|| error.to_string());
            }
            unanswered.close(call);
        });
        watching.err().map(|error| self.lose(error.to_string()))
    }
}

fn translate(error: wgpu::Error) -> DeviceError {
    match error {
        wgpu::Error::OutOfMemory { .. } => DeviceError::OutOfMemory { bytes: 0 },
        error => DeviceError::Validation(error.to_string().trim().to_owned()),
    }
}
