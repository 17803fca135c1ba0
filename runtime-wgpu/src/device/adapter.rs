//! Finding the machine's adapters, and opening one.

use pleach_platform::block_on;
use wgpu::{Backend, DeviceType, DownlevelFlags, Features};

use super::drivers;
use super::error::GpuError;
use super::options::Settings;
use super::selector::{self, AdapterInfo, AdapterKind, Api};

/// The optional features that the generators use.
const FEATURES: Features = Features::TIMESTAMP_QUERY
    .union(Features::PIPELINE_CACHE)
    .union(Features::SUBGROUP)
    .union(Features::SUBGROUP_BARRIER)
    .union(Features::SHADER_F16)
    .union(Features::SHADER_F64)
    .union(Features::SHADER_I16)
    .union(Features::SHADER_INT64)
    .union(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);

/// The least that the generators can work with.
const MIN_THREADS: u32 = 64;
const MIN_STORAGE_BINDINGS: u32 = 4;

/// Every adapter that can run compute shaders, on every graphics API, the preferred first. None is
/// opened.
pub fn adapters() -> Vec<AdapterInfo> {
    let mut found = Found::default();
    for api in Api::ALL {
        found.add(api, false);
    }
    let mut fit = found.fit();
    fit.sort_by_key(|adapter| (adapter.kind, adapter.index, adapter.api));
    fit
}

#[derive(Default)]
struct Found {
    infos: Vec<AdapterInfo>,
    adapters: Vec<wgpu::Adapter>,
}

impl Found {
    fn add(&mut self, api: Api, validation: bool) {
        for adapter in drivers::adapters(api, validation) {
            let info = adapter.get_info();
            let (kind, driver) = (kind(&info), driver(&info));
            let bus = info.device_pci_bus_id;
            self.infos.push(AdapterInfo { name: info.name, kind, index: 0, api, driver, bus });
            self.adapters.push(adapter);
        }
        selector::number(&mut self.infos);
    }

    /// Those that can run compute shaders. The others keep their numbers.
    fn fit(&self) -> Vec<AdapterInfo> {
        let all = self.infos.iter().zip(&self.adapters);
        all.filter(|(_, adapter)| check(adapter).is_ok()).map(|(info, _)| info.clone()).collect()
    }

    fn take(mut self, info: &AdapterInfo) -> wgpu::Adapter {
        let position = self.infos.iter().position(|own| own == info);
        self.adapters.swap_remove(position.expect("it is one of them"))
    }
}

/// Why `adapter` cannot run compute shaders, if it cannot.
fn check(adapter: &wgpu::Adapter) -> Result<(), String> {
    let info = adapter.get_info();
    // NVIDIA's EGL gives wgpu version 3.3, with an extension for them that naga does not write for.
    let is_too_old = info.backend == Backend::Gl && is_before_opengl_4_2(&info.driver_info);
    if is_too_old
        || !adapter.get_downlevel_capabilities().flags.contains(DownlevelFlags::COMPUTE_SHADERS)
    {
        return Err(format!("its driver, {}, has no compute shaders", driver(&info)));
    }
    check_limits(&adapter.limits())
}

/// The version of OpenGL ES starts with that name, and so is not.
fn is_before_opengl_4_2(version: &str) -> bool {
    let mut numbers = version.split(['.', ' ']).map(str::parse::<u32>);
    matches!((numbers.next(), numbers.next()), (Some(Ok(major)), Some(Ok(minor))) if (major, minor) < (4, 2))
}

/// Refuses `limits` that are too tight for generated shaders.
pub(crate) fn check_limits(limits: &wgpu::Limits) -> Result<(), String> {
    let threads =
        limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
    let bindings = limits.max_storage_buffers_per_shader_stage;
    if threads < MIN_THREADS
        || bindings < MIN_STORAGE_BINDINGS
        || limits.max_storage_buffer_binding_size
            < limits.min_storage_buffer_offset_alignment.into()
    {
        return Err(format!(
            "compute shaders need {MIN_THREADS} threads in a workgroup and {MIN_STORAGE_BINDINGS} \
             storage buffers, but its limits are {threads} and {bindings}"
        ));
    }
    Ok(())
}

pub(crate) fn kind(info: &wgpu::AdapterInfo) -> AdapterKind {
    match info.device_type {
        DeviceType::DiscreteGpu => AdapterKind::Discrete,
        DeviceType::IntegratedGpu => AdapterKind::Integrated,
        DeviceType::VirtualGpu => AdapterKind::Virtual,
        DeviceType::Other => AdapterKind::Other,
        DeviceType::Cpu => AdapterKind::Software,
    }
}

pub(crate) fn driver(info: &wgpu::AdapterInfo) -> String {
    format!("{} {}", info.driver, info.driver_info).trim().to_owned()
}

/// The adapter that `settings` ask for.
pub(crate) fn choose(settings: &Settings) -> Result<wgpu::Adapter, GpuError> {
    let (selector, mut found) = (&settings.selector, Found::default());
    for api in Api::ALL {
        found.add(api, settings.validation);
        // Starting an API takes long, so stop once a later one cannot better the choice. OpenGL,
        // the last, never calls a GPU discrete.
        let is_settled = |adapter: &&AdapterInfo| match adapter.kind {
            _ if api == Api::Gl || selector.api.is_some() || !selector.is_for_any_device() => true,
            AdapterKind::Discrete => true,
            kind => api == Api::Dx12 && kind != AdapterKind::Software,
        };
        let fit = found.fit();
        if let Some(chosen) = selector.choose(&fit).map(|at| &fit[at]).filter(is_settled) {
            return Ok(found.take(chosen));
        }
    }
    if let Some(at) = selector.choose(&found.infos)
        && let Err(cause) = check(&found.adapters[at])
    {
        return Err(GpuError::DeviceRefused { adapter: found.infos[at].name.clone(), cause });
    }
    let describe = |adapter: &AdapterInfo| format!("{} ({})", adapter.selector(), adapter.name);
    Err(match selector.api {
        Some(api) if found.infos.iter().all(|adapter| adapter.api != api) => {
            GpuError::ApiUnavailable(api)
        }
        _ => GpuError::NoSuchAdapter {
            selector: (!selector.is_for_any_device()).then(|| selector.to_string()),
            available: found.fit().iter().map(describe).collect(),
        },
    })
}

/// The feature that maps kernels' buffers, if the device's memory is the host's. AMD's integrated GPUs
/// are slower in memory that the host caches.
fn mapping(info: &wgpu::AdapterInfo) -> Features {
    const AMD: u32 = 0x1002;
    let is_shared = matches!(info.device_type, DeviceType::IntegratedGpu | DeviceType::Cpu)
        && matches!(info.backend, wgpu::Backend::Vulkan | wgpu::Backend::Metal)
        && info.vendor != AMD;
    if is_shared { Features::MAPPABLE_PRIMARY_BUFFERS } else { Features::empty() }
}

pub(crate) fn open(
    adapter: &wgpu::Adapter,
    settings: &Settings,
) -> Result<(wgpu::Device, wgpu::Queue), GpuError> {
    let mut descriptor = wgpu::DeviceDescriptor { label: Some("pleach"), ..Default::default() };
    if !settings.webgpu_limits {
        descriptor.required_features =
            adapter.features() & (FEATURES | mapping(&adapter.get_info()));
        descriptor.required_limits = adapter.limits();
        // SAFETY: the only experimental feature is cooperative matrices, which generated shaders use
        // on workgroup memory, within bounds and in uniform control flow.
        descriptor.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
    }
    let _alone = drivers::exclusive();
    block_on(adapter.request_device(&descriptor)).map_err(|error| GpuError::DeviceRefused {
        adapter: adapter.get_info().name,
        cause: error.to_string(),
    })
}
