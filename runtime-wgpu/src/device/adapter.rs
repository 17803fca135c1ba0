//! Finding the machine's adapters, and opening one.

use wgpu::{DeviceType, Features};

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

/// Every adapter on every graphics API, the preferred first. None is opened.
pub fn adapters() -> Vec<AdapterInfo> {
    let mut found = Found::default();
    for api in Api::ALL {
        found.add(api, false);
    }
    found.infos.sort_by_key(|adapter| (adapter.kind, adapter.index, adapter.api));
    found.infos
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
        // Starting an API takes long, so stop once a later one cannot better the choice. OpenGL
        // never calls a GPU discrete.
        let is_settled = |&at: &usize| match found.infos[at].kind {
            _ if selector.api.is_some() || !selector.is_for_any_device() => true,
            AdapterKind::Discrete => true,
            kind => api == Api::Dx12 && kind != AdapterKind::Software,
        };
        if let Some(position) = selector.choose(&found.infos).filter(is_settled) {
            return Ok(found.adapters.swap_remove(position));
        }
    }
    if let Some(position) = selector.choose(&found.infos) {
        return Ok(found.adapters.swap_remove(position));
    }
    let describe = |adapter: &AdapterInfo| format!("{} ({})", adapter.selector(), adapter.name);
    Err(match selector.api {
        Some(api) if found.infos.iter().all(|adapter| adapter.api != api) => {
            GpuError::ApiUnavailable(api)
        }
        _ => GpuError::NoSuchAdapter {
            selector: (!selector.is_for_any_device()).then(|| selector.to_string()),
            available: found.infos.iter().map(describe).collect(),
        },
    })
}

pub(crate) fn open(
    adapter: &wgpu::Adapter,
    settings: &Settings,
) -> Result<(wgpu::Device, wgpu::Queue), GpuError> {
    let mut descriptor = wgpu::DeviceDescriptor { label: Some("pleach"), ..Default::default() };
    if !settings.webgpu_limits {
        descriptor.required_features = adapter.features() & FEATURES;
        descriptor.required_limits = adapter.limits();
        // SAFETY: the only experimental feature is cooperative matrices, which generated shaders use
        // on workgroup memory, within bounds and in uniform control flow.
        descriptor.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
    }
    let _alone = drivers::exclusive();
    pollster::block_on(adapter.request_device(&descriptor)).map_err(|error| {
        GpuError::DeviceRefused { adapter: adapter.get_info().name, cause: error.to_string() }
    })
}
