//! The [`Runtime`] that drives a wgpu device.

use std::panic::{catch_unwind, resume_unwind};
use std::sync::Arc;

use futures_channel::oneshot;
use pleach_graph::{DType, DeviceKind, Sizes, Tensor};
use pleach_kernel::{
    Buffer, Compiled, DeviceError, DeviceInfo, Kernel, Launch, MemoryUse, Rates, Runtime, Schedule,
    Sequence,
};
use wgpu::Backend;

use crate::caps::Caps;
use crate::drivers::{Handle, Keeper};
use crate::executable::Executable;
use crate::gpu::Gpu;
use crate::options::Settings;
use crate::pipelines::Pipelines;
use crate::pool::Pool;
use crate::sequence::GpuSequence;
use crate::{AdapterKind, GpuError, GpuOptions, adapter, chain, schedule};

/// See [`DeviceInfo::revision`].
const REVISION: u32 = 6;

/// The least that the generators can work with.
const MIN_THREADS: u32 = 64;
const MIN_STORAGE_BINDINGS: usize = 4;

/// A GPU, behind its kernel generators and its memory pool.
pub struct WgpuRuntime {
    pub(crate) gpu: Arc<Gpu>,
    info: DeviceInfo,
}

impl WgpuRuntime {
    /// Opens the adapter that `options` ask for, by default the best.
    pub fn open(options: &GpuOptions) -> Result<Self, GpuError> {
        let settings = options.settings()?;
        let adapter = adapter::choose(&settings)?;
        let (device, queue) = adapter::open(&adapter, &settings)?;
        let runtime = Self::new(device, queue, Some(&adapter), options, &settings)?;
        let lost = runtime.gpu.lost.clone();
        runtime.gpu.device.set_device_lost_callback(move |reason, message| {
            lost.get_or_init(|| {
                if message.is_empty() { format!("{reason:?}").to_lowercase() } else { message }
            });
        });
        Ok(runtime)
    }

    /// Like [`open`](Self::open), on a thread of its own, since a driver blocks while it starts.
    pub async fn open_async(options: &GpuOptions) -> Result<Self, GpuError> {
        let (options, (sender, receiver)) = (options.clone(), oneshot::channel());
        std::thread::spawn(move || drop(sender.send(catch_unwind(|| Self::open(&options)))));
        let opened = receiver.await.expect("the thread always sends");
        opened.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Runs on the application's device, with the features and limits that it has. The options that
    /// choose and open an adapter do not apply, and the device's callbacks are left alone.
    pub fn from_device(
        device: wgpu::Device,
        queue: wgpu::Queue,
        options: &GpuOptions,
    ) -> Result<Self, GpuError> {
        Self::new(device, queue, None, options, &options.settings()?)
    }

    fn new(
        device: wgpu::Device,
        queue: wgpu::Queue,
        adapter: Option<&wgpu::Adapter>,
        options: &GpuOptions,
        settings: &Settings,
    ) -> Result<Self, GpuError> {
        let caps = Caps::of(&device, adapter, options.reduced_precision);
        let info = describe(&device, &caps);
        let (threads, bindings) =
            (caps.limits.max_compute_invocations_per_workgroup, caps.storage_bindings());
        if caps.max_threads() < MIN_THREADS
            || bindings < MIN_STORAGE_BINDINGS
            || caps.window_bytes() == 0
        {
            let cause = format!(
                "compute shaders need {MIN_THREADS} threads in a workgroup and {MIN_STORAGE_BINDINGS} storage \
                 buffers, but its limits are {threads} and {bindings}"
            );
            return Err(GpuError::DeviceRefused { adapter: info.name, cause });
        }
        let is_discrete = adapter::kind(&device.adapter_info()) == AdapterKind::Discrete;
        let pool_bytes =
            options.pool_bytes.unwrap_or(if is_discrete { 2 << 30 } else { 512 << 20 });
        let backend = device.adapter_info().backend;
        let gpu = Gpu {
            pool: Pool::new(pool_bytes, Keeper(adapter.map(|_| (device.clone(), queue.clone())))),
            staging: Default::default(),
            pipelines: Pipelines::new(&device, options.pipeline_cache.as_deref()),
            submit_batch: settings.submit_batch,
            lost: Arc::default(),
            recent_submits: Default::default(),
            backlog: Default::default(),
            receipts: Default::default(),
            mapped_for_good: Default::default(),
            device: Handle::new(device, backend),
            queue: Handle::new(queue, backend),
            backend,
            caps,
        };
        if !matches!(backend, Backend::Vulkan | Backend::Dx12) {
            gpu.keep_receipts().map_err(|error| GpuError::DeviceRefused {
                adapter: info.name.clone(),
                cause: error.to_string(),
            })?;
        }
        if adapter.is_none() {
            gpu.share_queue();
        }
        Ok(Self { gpu: Arc::new(gpu), info })
    }

    /// The device that it runs on.
    pub fn device(&self) -> &wgpu::Device {
        self.gpu.share_queue();
        &self.gpu.device
    }

    /// The queue that it submits to.
    pub fn queue(&self) -> &wgpu::Queue {
        self.gpu.share_queue();
        &self.gpu.queue
    }

    /// The application's `buffer` as one that kernels can use, with no copy. It needs the usage
    /// `STORAGE`, and `COPY_SRC` if it is to be read back.
    pub fn wrap(&self, buffer: wgpu::Buffer) -> Result<Buffer, DeviceError> {
        if !buffer.usage().contains(wgpu::BufferUsages::STORAGE) {
            let usage = buffer.usage();
            return Err(DeviceError::Validation(format!(
                "a buffer needs the usage STORAGE, but has {usage:?}"
            )));
        }
        let wrapped = self.gpu.pool.adopt(Handle::new(buffer, self.gpu.backend));
        wrapped.share();
        Ok(Buffer::Device(wrapped))
    }

    /// The wgpu buffer behind `buffer`, which may be larger than its tensor. It is the application's
    /// from now on: the pool will not reuse it.
    pub fn raw_buffer(&self, buffer: &Buffer) -> Result<wgpu::Buffer, DeviceError> {
        let own = self.gpu.own(buffer, 0)?;
        own.share();
        self.gpu.share_queue();
        Ok((*own.raw).clone())
    }

    /// Has reads of `buffer` refused until `encoder`, which writes it, has been submitted.
    pub fn await_submit(
        &self,
        encoder: &wgpu::CommandEncoder,
        buffer: &Buffer,
    ) -> Result<(), DeviceError> {
        self.gpu.await_submit(encoder, [&self.gpu.own(buffer, 0)?.recording])
    }
}

impl Drop for WgpuRuntime {
    fn drop(&mut self) {
        self.gpu.pipelines.save();
    }
}

impl Runtime for WgpuRuntime {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn schedules(&self, kernel: &Kernel, sizes: &Sizes) -> Result<Vec<Schedule>, DeviceError> {
        schedule::list(kernel, sizes, &self.gpu.caps)
    }

    fn compile(
        &self,
        kernel: &Kernel,
        schedule: &Schedule,
    ) -> Result<Arc<dyn Compiled>, DeviceError> {
        let program = schedule::generate(kernel, &schedule.name, &self.gpu.caps)?;
        let tiny = program.packings.is_empty().then(|| chain::as_link(kernel)).flatten();
        let built = Executable::build(&self.gpu, program, tiny, &Sizes::default())?;
        Ok(Arc::new(Executable { fault_output: kernel.fault_output, ..built }))
    }

    fn sequence(&self, launches: &[Launch]) -> Result<Box<dyn Sequence>, DeviceError> {
        Ok(Box::new(GpuSequence::new(&self.gpu, launches)?))
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer, DeviceError> {
        Ok(Buffer::Device(self.gpu.allocate(bytes as u64)?))
    }

    fn fill(&self, buffer: &Buffer, byte: u8) -> Result<(), DeviceError> {
        let own = self.gpu.own(buffer, 0)?;
        own.recording.forget();
        self.gpu.fill(&own.raw, byte)
    }

    fn upload(&self, tensor: &Tensor) -> Result<Buffer, DeviceError> {
        Ok(Buffer::Device(self.gpu.upload(tensor.bytes())?))
    }

    fn download(
        &self,
        buffer: &Buffer,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Tensor, DeviceError> {
        let bytes = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        let own = self.gpu.own(buffer, bytes as u64)?;
        own.recording.check()?;
        let mut aligned = bytemuck::try_zeroed_vec::<i64>(bytes.div_ceil(8))
            .map_err(|()| DeviceError::OutOfMemory { bytes: bytes as u64 })?;
        self.gpu.download(&own.raw, 0, &mut bytemuck::cast_slice_mut(&mut aligned)[..bytes])?;
        Tensor::from_storage(dtype, shape, Arc::new(aligned))
            .map_err(|error| DeviceError::Validation(error.to_string()))
    }

    fn is_exclusive(&self, buffer: &Buffer) -> bool {
        buffer.is_sole_handle() && self.gpu.own(buffer, 0).is_ok_and(|own| !own.is_shared())
    }

    fn wait(&self) -> Result<(), DeviceError> {
        self.gpu.finish()
    }

    fn is_lost(&self) -> bool {
        self.gpu.lost.get().is_some()
    }

    fn flush_caches(&self, _: &[Buffer]) {
        let bytes = self.info.cache_bytes.min(self.info.max_buffer_bytes);
        // If this fails, so will the launch that it was for.
        let _ = self.gpu.allocate(bytes).and_then(|filler| self.gpu.fill(&filler.raw, 0));
    }

    fn memory(&self) -> MemoryUse {
        let pool = self.gpu.pool.memory();
        MemoryUse::new(pool.in_use, pool.pooled + self.gpu.staging.bytes())
    }

    fn trim(&self) {
        // A lost device has no memory left to give back.
        let _ = self.gpu.trim_pool();
        self.gpu.staging.trim();
    }
}

/// wgpu tells neither rates nor cache sizes, so these are those of the best of each kind of device.
fn describe(device: &wgpu::Device, caps: &Caps) -> DeviceInfo {
    let info = device.adapter_info();
    let (gflops, memory_gbps, cache_megabytes) = match adapter::kind(&info) {
        AdapterKind::Software => (200.0, 50.0, 32),
        AdapterKind::Integrated => (20_000.0, 800.0, 32),
        _ => (70_000.0, 3_500.0, 64),
    };
    let limits = &caps.limits;
    DeviceInfo {
        kind: DeviceKind::Wgpu,
        backend: format!("{:?}", info.backend),
        driver: adapter::driver(&info),
        name: info.name,
        software: caps.software,
        configuration: format!(
            "features {:x?}, {} threads, {} bytes of workgroup memory, {} bindings of {} bytes, {} precision",
            device.features().bits().0,
            caps.max_threads(),
            limits.max_compute_workgroup_storage_size,
            caps.storage_bindings(),
            caps.window_bytes(),
            if caps.reduced_precision { "reduced" } else { "full" },
        ),
        revision: REVISION,
        rates: Rates {
            // Matrix units also multiply `f32`s that are split into two `f16`s.
            gflops: if caps.cooperative { 2.0 * gflops } else { gflops },
            half_gflops: if caps.cooperative { 8.0 * gflops } else { gflops },
            memory_gbps,
            upload_gbps: 12.0,
            download_gbps: 8.0,
            launch_ns: 2_000.0,
            round_trip_ns: 60_000.0,
        },
        cache_bytes: cache_megabytes << 20,
        max_buffer_bytes: limits.max_buffer_size / 4 * 4,
    }
}
