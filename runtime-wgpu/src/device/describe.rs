//! What a wgpu device is and can do, in terms that do not mention wgpu.

use pleach_graph::DeviceKind;
use pleach_kernel::{DeviceInfo, Rates};
use wgpu::{Backend, CooperativeMatrixProperties, CooperativeScalarType, DeviceType, Features};

use super::selector::AdapterKind;
use super::{adapter, compute_units};
use crate::codegen::{Capabilities, MatrixUnits, REVISION};

pub(super) const NVIDIA: u32 = 0x10de;

/// The threads in a subgroup on Apple's own GPUs.
const APPLE_LANES: u32 = 32;

/// Matrix units are used only if the `adapter` is there to tell their shapes.
pub(super) fn capabilities(
    device: &wgpu::Device,
    adapter: Option<&wgpu::Adapter>,
    reduced_precision: bool,
) -> Capabilities {
    let (features, limits, info) = (device.features(), device.limits(), device.adapter_info());
    let has_subgroups = features.contains(Features::SUBGROUP) && info.subgroup_min_size > 0;
    let shapes = adapter.map(wgpu::Adapter::cooperative_matrix_properties).unwrap_or_default();
    let has_matrices = has_subgroups
        && features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16);
    let matrix_units = matrix_units(&info, &shapes).filter(|_| has_matrices);

    let threads =
        limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
    // The launch's arguments take one more slot, and wgpu may take another.
    let slots = limits.max_buffers_and_acceleration_structures_per_shader_stage;
    let slots = slots.min(limits.max_bindings_per_bind_group).saturating_sub(2);
    let alignment = u64::from(limits.min_storage_buffer_offset_alignment).max(16);
    Capabilities {
        compute_units: compute_units::count(device),
        max_threads: 1 << threads.clamp(1, 1024).ilog2(),
        workgroup_bytes: limits.max_compute_workgroup_storage_size,
        storage_bindings: limits.max_storage_buffers_per_shader_stage.min(slots) as usize,
        window_bytes: limits.max_storage_buffer_binding_size / alignment * alignment,
        buffer_bytes: limits.max_buffer_size / 4 * 4,
        f64: features.contains(Features::SHADER_F64 | Features::SHADER_INT64),
        u16: features.contains(Features::SHADER_I16),
        subgroup_size: has_subgroups.then_some(info.subgroup_min_size),
        matrix_units,
        reduced_precision,
        software: info.device_type == DeviceType::Cpu,
        flaws: Default::default(),
        packs_to_nearest: info.backend == Backend::Metal
            || (info.backend == Backend::Vulkan && info.vendor == NVIDIA),
    }
}

/// The largest of `shapes` that WGSL has a type for, which takes a square one.
fn matrix_units(
    info: &wgpu::AdapterInfo,
    shapes: &[CooperativeMatrixProperties],
) -> Option<MatrixUnits> {
    let usable = shapes.iter().filter(|shape| {
        [shape.n_size, shape.k_size] == [shape.m_size; 2]
            && shape.ab_type == CooperativeScalarType::F16
            && shape.cr_type == CooperativeScalarType::F32
    });
    let side = usable.map(|shape| shape.m_size).max()?;
    let is_metal = info.backend == Backend::Metal;
    // wgpu gives one range for all that Metal runs on.
    let [lanes, most_lanes] = match is_metal && info.name.starts_with("Apple") {
        true => [APPLE_LANES; 2],
        false => [info.subgroup_min_size, info.subgroup_max_size],
    };
    Some(MatrixUnits {
        side,
        lanes,
        most_lanes,
        takes_quads: !is_metal,
        outrun_f32: info.vendor == NVIDIA,
    })
}

/// wgpu tells neither rates nor cache sizes, so these are those of the best of each kind of device.
pub(super) fn info(device: &wgpu::Device, caps: &Capabilities) -> DeviceInfo {
    let info = device.adapter_info();
    let (gflops, memory_gbps, cache_megabytes) = match adapter::kind(&info) {
        AdapterKind::Software => (200.0, 50.0, 32),
        AdapterKind::Integrated => (20_000.0, 800.0, 32),
        _ => (70_000.0, 3_500.0, 64),
    };
    let has_half_tiles = caps.matrix_units.is_some() && !caps.software;
    let Capabilities { max_threads, workgroup_bytes, storage_bindings, window_bytes, .. } = caps;
    let (driver, name) = (adapter::driver(&info), info.name);
    #[cfg(target_family = "wasm")]
    let (name, driver) = super::browser::name_and_driver(device).unwrap_or((name, driver));
    DeviceInfo {
        kind: DeviceKind::Wgpu,
        backend: format!("{:?}", info.backend),
        driver,
        name,
        software: caps.software,
        reduced_precision: caps.reduced_precision,
        configuration: format!(
            "features {:x?}, {max_threads} threads, {workgroup_bytes} bytes of workgroup memory, \
             {storage_bindings} bindings of {window_bytes} bytes, {} precision",
            device.features().bits().0,
            if caps.reduced_precision { "reduced" } else { "full" },
        ),
        revision: REVISION,
        rates: Rates {
            // Matrix units also multiply `f32`s that are split into two `f16`s.
            gflops: if has_half_tiles { 2.0 * gflops } else { gflops },
            half_gflops: if has_half_tiles { 8.0 * gflops } else { gflops },
            memory_gbps,
            upload_gbps: 12.0,
            download_gbps: 8.0,
            launch_ns: 2_000.0,
            round_trip_ns: 60_000.0,
        },
        cache_bytes: cache_megabytes << 20,
        max_buffer_bytes: caps.buffer_bytes,
    }
}
