//! The [`Runtime`] that drives a wgpu device.

use std::sync::Arc;

use pleach_graph::{DType, Sizes, Tensor};
use pleach_kernel::{
    Buffer, Compiled, DeviceError, DeviceInfo, Kernel, Launch, MemoryUse, Reading, Runtime,
    Schedule, Sequence, UserRegion, Variation,
};

use super::drivers::DeviceOwner;
use super::error::GpuError;
use super::executable::Executable;
use super::gpu::Gpu;
use super::options::{GpuOptions, Settings};
use super::probe::{self, Record};
use super::sequence::GpuSequence;
use super::{adapter, describe};
use crate::codegen::joint::Member;
use crate::codegen::{self, ScaffoldRequest, ScaffoldShader, Wgsl, chain};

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
        Self::new(device, queue, Some(&adapter), options, &settings)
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
        // Whether or not it is refused, a device that was opened here is closed under the lock.
        let (handles, is_owned) = ((device, queue), adapter.is_some());
        let (_owner, (device, queue)) = (DeviceOwner(is_owned.then(|| handles.clone())), handles);
        let open = |is_owned, caps, options: &GpuOptions| {
            Gpu::new(device.clone(), queue.clone(), is_owned, caps, options, settings)
        };
        let refuse = |cause| GpuError::DeviceRefused { adapter: device.adapter_info().name, cause };
        let offered = describe::capabilities(&device, adapter, options.reduced_precision);
        adapter::check_limits(&device.limits()).map_err(refuse)?;

        let mut uncached = options.clone();
        let folder = uncached.pipeline_cache.take();
        let subject = describe::info(&device, &offered);
        let record = folder.as_deref().and_then(|folder| Record::new(folder, &subject));
        let caps = match record.as_ref().and_then(|record| record.recall(offered.clone())) {
            Some(caps) => caps,
            None => probe::trusted(offered, |caps| open(false, caps, &uncached))
                .inspect(|caps| record.iter().for_each(|record| record.keep(caps)))
                .map_err(refuse)?,
        };

        let mut info = describe::info(&device, &caps);
        if !caps.flaws.is_empty() {
            info.configuration += &format!(", flaws {:?}", caps.flaws);
        }
        let gpu = open(is_owned, caps, options).map_err(|error| refuse(error.to_string()))?;
        Ok(Self { gpu: Arc::new(gpu), info })
    }

    /// `shader` as a kernel for `region`.
    pub fn compile_user(
        &self,
        shader: &Wgsl,
        region: &UserRegion,
    ) -> Result<Arc<dyn Compiled>, DeviceError> {
        let linked = shader.link(region).map_err(DeviceError::Compile)?;
        Ok(Arc::new(Executable::new(&self.gpu, linked)?))
    }

    /// A start for a user's kernel, with all the features that this device has.
    pub fn scaffold(&self, request: &ScaffoldRequest<'_>) -> Result<ScaffoldShader, DeviceError> {
        ScaffoldShader::new(request, &self.gpu.caps)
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
        Ok(Buffer::Device(self.gpu.adopt(buffer)))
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
        codegen::schedules(kernel, sizes, &self.gpu.caps)
    }

    fn variations(&self, kernel: &Kernel, sizes: &Sizes, offered: &Schedule) -> Vec<Variation> {
        codegen::variations(kernel, sizes, offered, &self.gpu.caps)
    }

    fn compile(
        &self,
        kernel: &Kernel,
        schedule: &Schedule,
    ) -> Result<Arc<dyn Compiled>, DeviceError> {
        let program = codegen::generate(kernel, schedule, &self.gpu.caps)?;
        let is_unpacked = program.preparations.is_empty() && program.packing.is_none();
        let mut built = Executable::generated(&self.gpu, program, &Sizes::default())?;
        built.as_link = is_unpacked.then(|| chain::as_link(kernel)).flatten();
        built.as_member = Member::of(kernel, schedule, &self.gpu.caps);
        built.fault_output = kernel.fault_output;
        Ok(Arc::new(built))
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

    fn duplicate(&self, buffer: &Buffer, bytes: usize) -> Result<Buffer, DeviceError> {
        let own = self.gpu.own(buffer, bytes as u64)?;
        own.recording.check()?;
        Ok(Buffer::Device(self.gpu.duplicate(&own.raw, bytes as u64)?))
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
        Tensor::from_storage(dtype, shape, self.gpu.fetch(own, bytes)?)
            .map_err(|error| DeviceError::Validation(error.to_string()))
    }

    fn read_later(&self, buffer: &Buffer) -> Result<Reading, DeviceError> {
        let own = self.gpu.own(buffer, 4)?;
        own.recording.check()?;
        let (gpu, piece) = (self.gpu.clone(), self.gpu.request(&own.raw, 0, 4)?);
        Ok(Box::new(move || {
            let mut bytes = [0; 4];
            gpu.receive(piece, &mut bytes).map(|()| i32::from_le_bytes(bytes))
        }))
    }

    fn is_exclusive(&self, buffer: &Buffer) -> bool {
        buffer.is_sole_handle() && self.gpu.own(buffer, 0).is_ok_and(|own| !own.is_shared())
    }

    fn wait(&self) -> Result<(), DeviceError> {
        self.gpu.finish()
    }

    fn is_lost(&self) -> bool {
        self.gpu.check_not_lost().is_err()
    }

    fn flush_caches(&self, _: &[Buffer]) {
        let bytes = self.info.cache_bytes.min(self.info.max_buffer_bytes);
        // If this fails, so will the launch that it was for.
        let _ = self.gpu.allocate(bytes).and_then(|filler| self.gpu.fill(&filler.raw, 0));
    }

    fn memory(&self) -> MemoryUse {
        self.gpu.memory()
    }

    fn trim(&self) {
        // A lost device has no memory left to give back.
        let _ = self.gpu.trim();
    }
}
