//! An open device, and calls to it that return errors where wgpu would panic.

mod backlog;
mod errors;
mod host;
mod pipelines;
mod pool;
mod receipts;
mod recording;
mod stopwatch;
#[cfg(test)]
mod tests;
mod transfer;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pleach_kernel::{DeviceError, panic_message};
use pleach_platform::{IS_BROWSER, Mutex, OnceLock, RwLock, can_wait, mpsc};
use wgpu::{Backend, CommandEncoder, DeviceType, PollError, PollType, SubmissionIndex};

use self::backlog::Backlog;
pub(super) use self::backlog::Command;
use self::errors::Unanswered;
use self::host::HostPool;
pub(super) use self::pipelines::Pipeline;
use self::pipelines::Pipelines;
use self::pool::Pool;
pub(super) use self::pool::{COPIED, GpuBuffer};
use self::receipts::Receipts;
pub(super) use self::recording::Recording;
pub(super) use self::stopwatch::Stopwatch;
use self::transfer::Staging;
use super::drivers::{self, DeviceOwner, Handle};
use super::options::{GpuOptions, Settings};
use crate::codegen::Capabilities;

/// A caller that is this many submits ahead of the device waits, so that queued commands cannot
/// fill the memory.
const MAX_SUBMITS_IN_FLIGHT: usize = 256;

/// A wait goes in slices, since on OpenGL it keeps every other thread out, and ends after 2 seconds.
const WAIT_SLICE: Duration = Duration::from_millis(100);

/// A submit to wait for. `None` stands for all so far, and is all that a browser offers.
pub(super) type Submit = Option<SubmissionIndex>;

/// What the runtime, its kernels and its sequences share.
pub(crate) struct Gpu {
    pub device: Handle<wgpu::Device>,
    pub queue: Handle<wgpu::Queue>,
    backend: Backend,
    pub caps: Capabilities,
    pub limits: wgpu::Limits,
    /// Whether its buffers are in the host's memory, and can be mapped.
    shares_memory: bool,
    staging: Staging,
    host: Arc<HostPool>,
    /// Held exclusively while a buffer that a submit could use is mapped.
    submitting: RwLock<()>,
    pub pipelines: Pipelines,
    /// The most dispatches in one submit.
    pub submit_batch: usize,
    /// Why the device was lost, once it is.
    lost: Arc<OnceLock<String>>,
    unanswered: Arc<Unanswered>,
    recent_submits: Mutex<VecDeque<Submit>>,
    backlog: Mutex<Backlog>,
    /// Whether a wait found the queue empty, and no dispatch has been submitted since.
    is_drained: AtomicBool,
    receipts: OnceLock<Mutex<Receipts>>,
    /// See [`await_submit`](Self::await_submit).
    mapped_for_good: OnceLock<Handle<wgpu::Buffer>>,
    /// Last, because it keeps the device.
    pool: Arc<Pool>,
}

impl Gpu {
    /// A device that this crate did not open keeps its callbacks, and its queue is shared.
    pub fn new(
        device: wgpu::Device,
        queue: wgpu::Queue,
        is_owned: bool,
        caps: Capabilities,
        options: &GpuOptions,
        settings: &Settings,
    ) -> Result<Self, DeviceError> {
        let wgpu::AdapterInfo { backend, device_type, .. } = device.adapter_info();
        let pool_bytes = if device_type == DeviceType::DiscreteGpu { 2 << 30 } else { 512 << 20 };
        let owner = DeviceOwner(is_owned.then(|| (device.clone(), queue.clone())));
        let gpu = Self {
            pool: Pool::new(options.pool_bytes.unwrap_or(pool_bytes), owner),
            pipelines: Pipelines::new(&device, options, settings),
            limits: device.limits(),
            shares_memory: is_owned
                && device.features().contains(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS),
            device: Handle::new(device, backend),
            queue: Handle::new(queue, backend),
            backend,
            caps,
            submit_batch: settings.submit_batch,
            staging: Staging::default(),
            host: Arc::default(),
            submitting: RwLock::default(),
            lost: Arc::default(),
            unanswered: Arc::default(),
            recent_submits: Mutex::default(),
            backlog: Mutex::default(),
            is_drained: AtomicBool::new(true),
            receipts: OnceLock::new(),
            mapped_for_good: OnceLock::new(),
        };
        if is_owned {
            let lost = gpu.lost.clone();
            gpu.device.set_device_lost_callback(move |reason, message| {
                let unexplained = || format!("{reason:?}").to_lowercase();
                lost.get_or_init(|| if message.is_empty() { unexplained() } else { message });
            });
        } else {
            gpu.share_queue();
        }
        if !matches!(backend, Backend::Vulkan | Backend::Dx12 | Backend::BrowserWebGpu) {
            gpu.keep_receipts()?;
        }
        Ok(gpu)
    }

    /// The object that `create` makes on the device.
    pub fn create<T>(
        &self,
        create: impl FnOnce(&wgpu::Device) -> T,
    ) -> Result<Handle<T>, DeviceError> {
        self.confirmed(|| Handle::new(create(&self.device), self.backend))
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
            if let Some(receipts) = &mut receipts {
                receipts.sign_write(|buffer, step| self.queue.write_buffer(buffer, 0, step));
            }
        })
    }

    /// Submits the copies that `encode` records, after the runs issued so far.
    fn submit_copies(
        &self,
        encode: impl FnOnce(&mut CommandEncoder, Option<&Receipts>),
    ) -> Result<Submit, DeviceError> {
        self.after_backlog(|| ())?;
        let submit = self.submit(true, |encoder, receipts| match receipts {
            Some(own) => own.sign_copies(encoder, |encoder| encode(encoder, receipts)),
            None => encode(encoder, None),
        })?;
        self.keep_pace().map(|()| submit)
    }

    /// Submits the dispatches that `encode` records, ahead of the backlog.
    pub fn submit_pass(
        &self,
        descriptor: &wgpu::ComputePassDescriptor<'_>,
        encode: impl FnOnce(&mut wgpu::ComputePass<'_>),
    ) -> Result<Submit, DeviceError> {
        self.is_drained.store(false, Ordering::Relaxed);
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
    ) -> Result<Submit, DeviceError> {
        let receipts = self.receipts.get().map(Mutex::lock);
        let submitting = self.submitting.read();
        let index = self.checked(|| {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encode(&mut encoder, receipts.as_deref());
            let commands = Some(encoder.finish());
            #[cfg(test)]
            let commands = commands.filter(|_| !tests::fails_now());
            let (mut recent, index) = (self.recent_submits.lock(), self.queue.submit(commands));
            recent.push_back(index.clone());
            index
        })?;
        drop(submitting);
        tracing::trace!(has_copies, "submit");
        // wgpu reports every failure but this one.
        if index.is_none() && !IS_BROWSER {
            return Err(self.lose("it no longer takes commands".to_owned()));
        }
        receipts.into_iter().for_each(|mut receipts| receipts.submitted(has_copies));
        Ok(index)
    }

    /// Waits if the device is far behind. The caller holds no lock that a page may need meanwhile.
    fn keep_pace(&self) -> Result<(), DeviceError> {
        let mut recent = self.recent_submits.lock();
        if recent.len() <= MAX_SUBMITS_IN_FLIGHT {
            return Ok(());
        }
        let done = recent.len() - MAX_SUBMITS_IN_FLIGHT / 2;
        let halfway = recent.drain(..done).next_back().flatten();
        drop(recent);
        if can_wait() { self.wait(halfway) } else { Ok(()) }
    }

    /// Waits for `submit` to be done.
    pub fn wait(&self, submit: Submit) -> Result<(), DeviceError> {
        if IS_BROWSER {
            let (sender, receiver) = mpsc::channel();
            self.queue.on_submitted_work_done(move || _ = sender.send(()));
            return self.called_back(&receiver);
        }
        let submission_index = submit.or_else(|| self.recent_submits.lock().back()?.clone());
        let wait = PollType::Wait { submission_index, timeout: Some(WAIT_SLICE) };
        loop {
            match self.poll(wait.clone())? {
                Ok(status) => {
                    self.is_drained.store(status.is_queue_empty(), Ordering::Relaxed);
                    return Ok(());
                }
                Err(PollError::Timeout) => {}
                Err(error) => return Err(DeviceError::Validation(error.to_string())),
            }
        }
    }

    /// Waits for what one of wgpu's callbacks sends, and for the errors of all calls before it.
    fn called_back<T>(&self, receiver: &mpsc::Receiver<T>) -> Result<T, DeviceError> {
        DeviceError::unless_caller_can_wait()?;
        let sent = receiver.recv();
        self.unanswered.wait();
        self.check_not_lost()?;
        sent.map_err(|_| DeviceError::Validation("a wait was abandoned".to_owned()))
    }

    fn poll(&self, poll: PollType) -> Result<Result<wgpu::PollStatus, PollError>, DeviceError> {
        let _in_use = drivers::shared(self.backend);
        // wgpu panics if the driver fails during a wait.
        let polled = catch_unwind(AssertUnwindSafe(|| self.device.poll(poll)));
        let polled = polled.map_err(|panic| self.lose(panic_message(&*panic).to_owned()))?;
        self.check_not_lost().map(|()| polled)
    }

    /// Gives the device up for good.
    fn lose(&self, cause: String) -> DeviceError {
        DeviceError::DeviceLost(self.lost.get_or_init(|| cause).clone())
    }

    pub fn check_not_lost(&self) -> Result<(), DeviceError> {
        self.lost.get().map_or(Ok(()), |cause| Err(DeviceError::DeviceLost(cause.clone())))
    }
}
