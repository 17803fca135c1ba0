//! What a device can do, as far as the generators care.

use wgpu::{Backend, DeviceType, Features};

const NVIDIA: u32 = 0x10de;

/// The features and limits that were enabled on a device.
#[derive(Clone, Debug)]
pub(crate) struct Caps {
    pub limits: wgpu::Limits,
    /// Whether shaders have the type `f64`, and the `u64` through which they get at its bits.
    pub f64: bool,
    /// Whether shaders have the type `u16`.
    pub u16: bool,
    /// The least and greatest size of a subgroup, if shaders may use them.
    pub subgroups: Option<(u32, u32)>,
    /// Whether subgroups of 32 multiply 16 x 16 cooperative matrices of `f16` into `f32` sums.
    pub cooperative: bool,
    /// Whether the user lets `f32` products round their operands.
    pub reduced_precision: bool,
    /// Whether the device is imitated on the CPU.
    pub software: bool,
    /// Whether `pack2x16float` rounds to nearest. WGSL lets it truncate.
    pub packs_to_nearest: bool,
}

impl Caps {
    pub fn of(device: &wgpu::Device, adapter: Option<&wgpu::Adapter>, reduced: bool) -> Self {
        let (features, info) = (device.features(), device.adapter_info());
        let has_subgroups = features.contains(Features::SUBGROUP) && info.subgroup_min_size > 0;
        let f16 = features.contains(Features::SHADER_F16);
        let shapes = adapter.map(wgpu::Adapter::cooperative_matrix_properties).unwrap_or_default();
        let has_shape = shapes.iter().any(|shape| {
            [shape.m_size, shape.n_size, shape.k_size] == [16; 3]
                && shape.ab_type == wgpu::CooperativeScalarType::F16
                && shape.cr_type == wgpu::CooperativeScalarType::F32
        });
        Self {
            limits: device.limits(),
            u16: features.contains(Features::SHADER_I16),
            f64: features.contains(Features::SHADER_F64 | Features::SHADER_INT64),
            subgroups: has_subgroups.then_some((info.subgroup_min_size, info.subgroup_max_size)),
            cooperative: features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX)
                && has_shape
                && has_subgroups
                && [info.subgroup_min_size, info.subgroup_max_size] == [32; 2]
                && f16,
            reduced_precision: reduced,
            software: info.device_type == DeviceType::Cpu,
            packs_to_nearest: info.backend == Backend::Metal
                || (info.backend == Backend::Vulkan && info.vendor == NVIDIA),
        }
    }

    /// What every WebGPU device can do.
    pub fn webgpu() -> Self {
        Self {
            limits: wgpu::Limits::defaults(),
            f64: false,
            u16: false,
            subgroups: None,
            cooperative: false,
            reduced_precision: false,
            software: false,
            packs_to_nearest: false,
        }
    }

    /// The most threads in a workgroup, as a power of two.
    pub fn max_threads(&self) -> u32 {
        let limits = &self.limits;
        let most = limits.max_compute_invocations_per_workgroup;
        1 << most.min(limits.max_compute_workgroup_size_x).clamp(1, 1024).ilog2()
    }

    /// Whether a workgroup can have so many threads, and the memory that `bytes` then works out.
    pub fn holds(&self, threads: u32, bytes: impl FnOnce() -> u32) -> bool {
        threads <= self.max_threads() && bytes() <= self.limits.max_compute_workgroup_storage_size
    }

    /// The threads in an ordinary workgroup.
    pub fn threads(&self) -> u32 {
        self.max_threads().min(256)
    }

    /// The most storage buffers in a shader. The launch's arguments take one more slot, and wgpu may
    /// take another.
    pub fn storage_bindings(&self) -> usize {
        let limits = &self.limits;
        let all = limits.max_buffers_and_acceleration_structures_per_shader_stage;
        let in_group = all.min(limits.max_bindings_per_bind_group).saturating_sub(2);
        limits.max_storage_buffers_per_shader_stage.min(in_group) as usize
    }

    /// The most bytes that one binding shows. A further binding can start where it ends.
    pub fn window_bytes(&self) -> u64 {
        let alignment = u64::from(self.limits.min_storage_buffer_offset_alignment).max(16);
        self.limits.max_storage_buffer_binding_size / alignment * alignment
    }
}
