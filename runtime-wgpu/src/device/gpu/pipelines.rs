//! Building pipelines, and not building them twice.

use std::borrow::Cow;
use std::num::NonZeroU64;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use pleach_kernel::{DeviceError, panic_message, replace_file};
use pleach_platform::{IS_BROWSER, Mutex, block_on};
use rustc_hash::FxHashMap;
use wgpu::Backend;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::Gpu;
use crate::codegen::LinkedShader;
use crate::device::drivers::{self, Handle};
use crate::device::options::{GpuOptions, Settings};

/// A cache file past this size starts over: reading it would cost more than most programs save.
const MAX_FILE_BYTES: usize = 64 << 20;

pub(crate) struct Pipeline {
    pub raw: Handle<wgpu::ComputePipeline>,
    pub layout: wgpu::BindGroupLayout,
}

/// A device's live pipelines, and the driver's cache of all that it has built.
pub(crate) struct Pipelines {
    live: Mutex<FxHashMap<u128, Weak<Pipeline>>>,
    /// With the folder and the name of its file.
    disk: Option<(wgpu::PipelineCache, PathBuf, String)>,
    has_news: AtomicBool,
    /// Where the text of each generated shader goes.
    shader_folder: Option<PathBuf>,
    #[cfg(test)]
    miscompile: Option<fn(&str) -> String>,
}

impl Pipelines {
    pub fn new(device: &wgpu::Device, options: &GpuOptions, settings: &Settings) -> Self {
        let name = wgpu::util::pipeline_cache_key(&device.adapter_info())
            .filter(|_| device.features().contains(wgpu::Features::PIPELINE_CACHE));
        let disk = options.pipeline_cache.as_deref().zip(name).map(|(folder, name)| {
            let file = std::fs::read(folder.join(&name)).unwrap_or_default();
            let data = (file.split_first_chunk())
                .filter(|(sum, data)| {
                    !data.is_empty() && u64::from_le_bytes(**sum) == xxh3_64(data)
                })
                .map(|(_, data)| data);
            let descriptor = wgpu::PipelineCacheDescriptor { label: None, data, fallback: true };
            let _in_use = drivers::shared(Backend::Vulkan);
            // SAFETY: the checksum shows that the data is what `save` had from `get_data`. wgpu
            // discards it if it came from another adapter, driver or version.
            (unsafe { device.create_pipeline_cache(&descriptor) }, folder.to_owned(), name)
        });
        Self {
            live: Mutex::default(),
            disk,
            has_news: AtomicBool::new(false),
            shader_folder: settings.shader_folder.clone(),
            #[cfg(test)]
            miscompile: options.miscompile,
        }
    }

    /// Writes the driver's cache, if it has grown. A failure costs only a warning.
    pub fn save(&self) {
        let Some((cache, folder, name)) = &self.disk else { return };
        let path = &folder.join(name);
        let _in_use = drivers::shared(Backend::Vulkan);
        let news = self.has_news.swap(false, Ordering::Relaxed).then(|| cache.get_data()).flatten();
        let Some(data) = news else { return };
        if std::fs::metadata(path).is_ok_and(|file| file.len() == data.len() as u64 + 8) {
            return;
        }
        let kept = if data.len() <= MAX_FILE_BYTES { &data[..] } else { &[] };
        if let Err(error) =
            replace_file(folder, name, &[&xxh3_64(kept).to_le_bytes(), kept].concat())
        {
            tracing::warn!("the pipeline cache {} was not saved: {error}", path.display());
        }
    }
}

impl Gpu {
    /// The pipeline for `shader`.
    pub fn pipeline(&self, shader: &LinkedShader) -> Result<Arc<Pipeline>, DeviceError> {
        let LinkedShader { source, entry_point, is_generated, bindings, arguments, .. } = shader;
        let storage = bindings.iter().map(|binding| {
            (binding.number, wgpu::BufferBindingType::Storage { read_only: !binding.writable })
        });
        let uniform =
            arguments.iter().map(|(number, _)| (*number, wgpu::BufferBindingType::Uniform));
        let kinds: Vec<_> = storage.chain(uniform).collect();
        let description = format!("{kinds:?} {is_generated} {entry_point} {source}");
        let key = xxh3_128(description.as_bytes());
        if let Some(pipeline) = self.pipelines.live.lock().get(&key).and_then(Weak::upgrade) {
            return Ok(pipeline);
        }
        if let Some(folder) = self.pipelines.shader_folder.as_ref().filter(|_| *is_generated)
            && let Err(error) = replace_file(folder, &format!("{key:032x}.wgsl"), source.as_bytes())
        {
            tracing::warn!("a shader was not saved in {}: {error}", folder.display());
        }

        DeviceError::unless_caller_can_wait()?;
        let built = catch_unwind(AssertUnwindSafe(|| {
            let module = self.module(shader)?;
            self.confirmed(|| self.build(shader, &module, &kinds))
        }));
        let pipeline = match built {
            Ok(Ok(pipeline)) => Arc::new(pipeline),
            Ok(Err(DeviceError::Validation(cause))) => return Err(DeviceError::Compile(cause)),
            Ok(Err(error)) => return Err(error),
            Err(panic) => return Err(DeviceError::Compile(panic_message(&*panic).to_owned())),
        };
        self.pipelines.has_news.store(true, Ordering::Relaxed);
        let mut live = self.pipelines.live.lock();
        live.retain(|_, pipeline| pipeline.strong_count() > 0);
        live.insert(key, Arc::downgrade(&pipeline));
        Ok(pipeline)
    }

    /// A bind group for `pipeline`, of a range of a buffer under each number.
    pub fn bind_group<'a>(
        &self,
        pipeline: &Pipeline,
        entries: impl IntoIterator<Item = (u32, &'a wgpu::Buffer, Range<u64>)>,
    ) -> Result<Handle<wgpu::BindGroup>, DeviceError> {
        let entry = |(binding, buffer, Range { start, end })| {
            let range =
                wgpu::BufferBinding { buffer, offset: start, size: NonZeroU64::new(end - start) };
            wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
        };
        let entries: &Vec<_> = &entries.into_iter().map(entry).collect();
        let descriptor =
            wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries };
        self.checked(|| Handle::new(self.device.create_bind_group(&descriptor), self.backend))
    }

    fn module(&self, shader: &LinkedShader) -> Result<wgpu::ShaderModule, DeviceError> {
        let mut text = Cow::from(&shader.source);
        // What naga takes for granted, a browser's compiler must be told. Lines keep their numbers.
        if IS_BROWSER && self.device.features().contains(wgpu::Features::SUBGROUP) {
            text.to_mut().insert_str(0, "enable subgroups; diagnostic(off, subgroup_uniformity); ");
        }
        #[cfg(test)]
        let text = self.pipelines.miscompile.map_or(text, |driver| driver(&shader.source).into());
        let descriptor =
            wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(text) };
        let checks = wgpu::ShaderRuntimeChecks {
            int_div_checks: true,
            ..wgpu::ShaderRuntimeChecks::all(!shader.is_generated)
        };
        let mut info = None;
        let module = self.confirmed(|| {
            // SAFETY: only generated code goes unchecked. Its loops are counted, and its accesses stay
            // within their operands: threads past the end are clamped, and indices that come from data
            // are checked. Sequences refuse a buffer that is smaller than its operand.
            let module = unsafe { self.device.create_shader_module_trusted(descriptor, checks) };
            info = Some(module.get_compilation_info());
            module
        });
        let Err(DeviceError::Validation(cause)) = module else { return module };
        let mut messages = info.into_iter().flat_map(|info| block_on(info).messages);
        let first = messages.find(|own| own.message_type == wgpu::CompilationMessageType::Error);
        Err(DeviceError::Compile(first.map_or(cause, |first| first.message)))
    }

    fn build(
        &self,
        shader: &LinkedShader,
        module: &wgpu::ShaderModule,
        kinds: &[(u32, wgpu::BufferBindingType)],
    ) -> Pipeline {
        let device = &self.device;
        let entry = |&(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let entries: Vec<_> = kinds.iter().map(entry).collect();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: None,
            entries: &entries,
        });
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label: None,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 0,
            })),
            module,
            entry_point: Some(&shader.entry_point),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: !shader.is_generated,
                ..Default::default()
            },
            cache: self.pipelines.disk.as_ref().map(|(cache, ..)| cache),
        });
        Pipeline { raw: Handle::new(raw, self.backend), layout }
    }
}
