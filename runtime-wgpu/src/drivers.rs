//! Keeps graphics drivers from being started or stopped while they are in use.
//!
//! The Vulkan loader, EGL and NVIDIA's driver crash or hang if one thread makes or drops an instance
//! or a device while another calls them, even about another device. This is the one piece of state
//! that all the runtimes of a process share.

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::Api;

/// The instances that have been made, by API and validation. They are never dropped.
pub(crate) type Instances = Vec<((Api, bool), wgpu::Instance)>;

static DRIVERS: RwLock<Instances> = RwLock::new(Vec::new());

/// Held to list adapters, and to make or drop a device.
pub(crate) fn exclusive() -> RwLockWriteGuard<'static, Instances> {
    DRIVERS.write()
}

/// Held to use a device. A thread must not take it twice.
pub(crate) fn shared() -> RwLockReadGuard<'static, Instances> {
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
