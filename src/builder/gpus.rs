//! The GPUs that an engine is given.

use std::path::Path;
use std::sync::Arc;

use pleach_dispatch::DeviceSource;
use pleach_runtime_wgpu::{GpuError, GpuOptions, WgpuRuntime, wgpu};

use super::{BuildError, EngineBuilder};
use crate::{DeviceKind, Engine, Placement};

#[derive(Debug, Default)]
pub(super) struct Gpus {
    /// How to open the best adapter, if none is added.
    default: GpuOptions,
    added: Vec<(GpuOptions, Option<(wgpu::Device, wgpu::Queue)>)>,
}

impl EngineBuilder {
    /// How to choose and open the engine's GPU, if none is [added](Self::add_gpu).
    pub fn gpu_options(mut self, options: GpuOptions) -> Self {
        self.gpus.default = options;
        self
    }

    /// Adds the GPU that `options` choose. It is opened at once, and counts under
    /// [`Placement::Auto`] even if it is a software adapter.
    pub fn add_gpu(mut self, options: GpuOptions) -> Self {
        self.gpus.added.push((options, None));
        self
    }

    /// Adds the application's own device. Only the features that are enabled there are used.
    pub fn add_wgpu_device(
        mut self,
        device: wgpu::Device,
        queue: wgpu::Queue,
        options: GpuOptions,
    ) -> Self {
        self.gpus.added.push((options, Some((device, queue))));
        self
    }

    /// Like [`build`](Self::build), for async code.
    pub async fn build_async(self) -> Result<Engine, BuildError> {
        let gpus = self.gpus.open_async(self.settings.placement, self.cache_dir.as_deref()).await?;
        self.finish(gpus)
    }
}

impl Gpus {
    pub(super) fn open(
        &self,
        placement: Placement,
        cache: Option<&Path>,
    ) -> Result<Vec<DeviceSource>, GpuError> {
        pollster::block_on(self.open_async(placement, cache))
    }

    async fn open_async(
        &self,
        placement: Placement,
        cache: Option<&Path>,
    ) -> Result<Vec<DeviceSource>, GpuError> {
        let cached = |options: &GpuOptions| match cache {
            Some(folder) => options.clone().pipeline_cache(folder),
            None => options.clone(),
        };
        if self.added.is_empty() && placement != Placement::Wgpu {
            let options = cached(&self.default);
            options.check()?;
            return Ok(vec![DeviceSource::lazy(DeviceKind::Wgpu, move || {
                Ok(Arc::new(WgpuRuntime::open(&options).map_err(|error| error.to_string())?))
            })]);
        }
        let default = [(self.default.clone(), None)];
        let mut sources = Vec::new();
        for (options, given) in if self.added.is_empty() { &default[..] } else { &self.added } {
            let runtime = match given.clone() {
                Some((device, queue)) => WgpuRuntime::from_device(device, queue, &cached(options))?,
                None => WgpuRuntime::open_async(&cached(options)).await?,
            };
            sources.push(DeviceSource::opened(Arc::new(runtime)));
        }
        Ok(sources)
    }
}
