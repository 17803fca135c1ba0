//! How many units of a GPU run workgroups side by side, which decides how a kernel is best cut up.
//!
//! wgpu does not tell, so a Vulkan driver is asked directly. A measurement would not do, since the
//! same device must be offered the same schedules every time.

use super::adapter;
use super::selector::AdapterKind;

/// NVIDIA's multiprocessors, AMD's compute units or Arm's shader cores. Where the driver does not
/// count them, a usual number for that kind of device.
pub(super) fn count(device: &wgpu::Device) -> u32 {
    let usual = match adapter::kind(&device.adapter_info()) {
        AdapterKind::Integrated => 16,
        // It stands in for a large GPU in tests.
        AdapterKind::Software => 128,
        _ => 64,
    };
    let reported = reported(device).filter(|&count| count > 0);
    tracing::debug!(reported, usual, "compute units");
    reported.unwrap_or(usual)
}

#[cfg(any(windows, target_os = "linux", target_os = "android"))]
fn reported(device: &wgpu::Device) -> Option<u32> {
    use ash::vk;

    let _in_use = super::drivers::shared(wgpu::Backend::Vulkan);
    // SAFETY: its handles are only read.
    let device = unsafe { device.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (shared, physical) = (device.shared_instance(), device.raw_physical_device());
    let instance = shared.raw_instance();
    if shared.instance_api_version() < vk::API_VERSION_1_1 {
        return None;
    }
    // SAFETY: the physical device is the instance's, and `device` keeps both.
    let extensions = unsafe { instance.enumerate_device_extension_properties(physical) }.ok()?;
    let fill = |extension, properties: &mut dyn vk::ExtendsPhysicalDeviceProperties2| {
        if extensions.iter().any(|own| own.extension_name_as_c_str() == Ok(extension)) {
            let chain = &mut vk::PhysicalDeviceProperties2::default().push_next(properties);
            // SAFETY: Vulkan 1.1 has the call, and the device has the structure's extension.
            unsafe { instance.get_physical_device_properties2(physical, chain) };
        }
    };

    let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
    let mut amd = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
    let mut arm = vk::PhysicalDeviceShaderCoreBuiltinsPropertiesARM::default();
    fill(ash::nv::shader_sm_builtins::NAME, &mut nvidia);
    fill(ash::amd::shader_core_properties2::NAME, &mut amd);
    fill(ash::arm::shader_core_builtins::NAME, &mut arm);
    Some(nvidia.shader_sm_count.max(amd.active_compute_unit_count).max(arm.shader_core_count))
}

#[cfg(not(any(windows, target_os = "linux", target_os = "android")))]
fn reported(_: &wgpu::Device) -> Option<u32> {
    None
}

#[cfg(test)]
mod tests {
    use crate::GpuOptions;
    use crate::device::describe::NVIDIA;
    use crate::tests::harness::open;

    #[test]
    fn a_driver_counts_them_only_if_it_has_an_extension_for_that() {
        let Some(runtime) = open(GpuOptions::default()) else { return };
        let (info, reported) = (runtime.device().adapter_info(), super::reported(runtime.device()));
        println!("{}: {reported:?}", info.name);
        if (info.vendor, info.backend) == (NVIDIA, wgpu::Backend::Vulkan) {
            assert!(matches!(reported, Some(1..1000)));
        } else if runtime.gpu.caps.software {
            assert_eq!(reported.unwrap_or(0), 0);
        }
    }
}
