//! Keeps graphics drivers from being started or stopped while they are in use.
//!
//! The Vulkan loader, EGL and NVIDIA's driver crash or hang if one thread makes or drops an instance
//! or a device while another calls them, even about another device. This is the one piece of state
//! that all the runtimes of a process share.

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use wgpu::{Backends, InstanceFlags};

use crate::Api;

/// A graphics API that has been started. It is never stopped.
pub(crate) struct Driver {
    api: Api,
    validation: bool,
    instance: wgpu::Instance,
    /// OpenGL's are listed once and kept. Each listing would put another lock on the instance's one
    /// context, which only one thread at a time may use, even to drop an adapter.
    kept_adapters: Option<Vec<wgpu::Adapter>>,
}

impl Driver {
    fn start(api: Api, validation: bool) -> Self {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
            backends: match api {
                Api::Metal => Backends::METAL,
                Api::Vulkan => Backends::VULKAN,
                Api::Dx12 => Backends::DX12,
                Api::Gl => Backends::GL,
            },
            flags: if validation { InstanceFlags::debugging() } else { InstanceFlags::empty() },
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        });
        let mut driver = Self { api, validation, instance, kept_adapters: None };
        driver.kept_adapters = (api == Api::Gl).then(|| driver.adapters());
        driver
    }

    fn adapters(&self) -> Vec<wgpu::Adapter> {
        let list = || pollster::block_on(self.instance.enumerate_adapters(Backends::all()));
        self.kept_adapters.clone().unwrap_or_else(list)
    }
}

static DRIVERS: RwLock<Vec<Driver>> = RwLock::new(Vec::new());

/// The adapters of `api`, which is started if need be.
pub(crate) fn adapters(api: Api, validation: bool) -> Vec<wgpu::Adapter> {
    let mut drivers = exclusive();
    let is_wanted = |driver: &Driver| (driver.api, driver.validation) == (api, validation);
    let position = drivers.iter().position(is_wanted).unwrap_or_else(|| {
        drivers.push(Driver::start(api, validation));
        drivers.len() - 1
    });
    drivers[position].adapters()
}

/// Held to list adapters, and to make or drop a device.
pub(crate) fn exclusive() -> RwLockWriteGuard<'static, Vec<Driver>> {
    DRIVERS.write()
}

/// Held to use a device. A thread must not take it twice.
pub(crate) fn shared() -> RwLockReadGuard<'static, Vec<Driver>> {
    DRIVERS.read()
}

/// The last handles to a device that this crate opened, so whatever holds it must drop it last.
pub(crate) struct Keeper(pub Option<(wgpu::Device, wgpu::Queue)>);

impl Drop for Keeper {
    fn drop(&mut self) {
        let _alone = self.0.is_some().then(exclusive);
        self.0 = None;
    }
}
