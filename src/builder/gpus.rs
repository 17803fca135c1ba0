//! The GPUs that an engine is given.

use std::sync::Arc;

use pleach_dispatch::DeviceSource;
use pleach_runtime_wgpu::{AdapterInfo, GpuError, GpuOptions, WgpuRuntime, adapters, wgpu};

use super::{BuildError, EngineBuilder};
use crate::capabilities::Matrix;
use crate::{DeviceKind, Placement};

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

    pub(super) fn open_gpus(&self, matrix: &Arc<Matrix>) -> Result<Vec<DeviceSource>, BuildError> {
        let Gpus { default, added } = &self.gpus;
        let cached = |options: &GpuOptions| match &self.cache_dir {
            Some(folder) => options.clone().pipeline_cache(folder),
            None => options.clone(),
        };
        if added.is_empty() && self.settings.placement != Placement::Wgpu {
            let (options, matrix) = (cached(default), Arc::clone(matrix));
            options.check()?;
            return Ok(vec![DeviceSource::lazy(DeviceKind::Wgpu, move || {
                let runtime = WgpuRuntime::open(&fastest(options.clone(), &matrix));
                if let Err(refusal @ GpuError::DeviceRefused { .. }) = &runtime {
                    tracing::warn!("{refusal}");
                }
                Ok(Arc::new(runtime.map_err(|error| error.to_string())?))
            })]);
        }
        if !pleach_platform::can_wait() {
            return Err(BuildError::WouldBlock);
        }
        let default = [(default.clone(), None)];
        let mut sources = Vec::new();
        for (options, given) in if added.is_empty() { &default[..] } else { added } {
            let runtime = match given.clone() {
                Some((device, queue)) => WgpuRuntime::from_device(device, queue, &cached(options))?,
                None => WgpuRuntime::open(&fastest(cached(options), matrix))?,
            };
            sources.push(DeviceSource::opened(Arc::new(runtime)));
        }
        Ok(sources)
    }
}

/// `options` with the adapter that was measured to be the fastest, if they leave the choice open and
/// it is still there.
fn fastest(options: GpuOptions, matrix: &Matrix) -> GpuOptions {
    let Some(best) = matrix.faster_than_default().filter(|_| !options.chooses_adapter()) else {
        return options;
    };
    let is_there =
        |adapter: &AdapterInfo| adapter.selector() == best.selector && adapter.name == best.name;
    if adapters().iter().any(is_there) { options.adapter(&best.selector) } else { options }
}
