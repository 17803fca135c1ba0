//! Keeps graphics drivers from being started or stopped while they are in use.
//!
//! The Vulkan loader, EGL and NVIDIA's driver crash or hang if one thread makes or drops an instance
//! or a device while another calls them, even about another device. OpenGL has one context, and wgpu
//! panics in a thread that has waited a few seconds for it. The two locks here are the only state
//! that all the runtimes of a process share. A browser needs neither.

use std::ops::Deref;

use parking_lot::ReentrantMutex;
use pleach_platform::{IS_BROWSER, RwLock, block_on, can_wait};
use wgpu::{Backend, Backends, InstanceFlags};

use super::selector::Api;

/// A graphics API that has been started. It is never stopped.
struct Driver {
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
                Api::WebGpu => Backends::BROWSER_WEBGPU,
            },
            flags: if validation { InstanceFlags::debugging() } else { InstanceFlags::empty() },
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        });
        let mut driver = Self { api, validation, instance, kept_adapters: None };
        driver.kept_adapters = (api == Api::Gl).then(|| driver.adapters());
        driver
    }

    fn adapters(&self) -> Vec<wgpu::Adapter> {
        if self.api == Api::WebGpu {
            // A browser lists nothing, and gives one adapter for a wish.
            let power_preference = wgpu::PowerPreference::HighPerformance;
            let wish = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
            return block_on(self.instance.request_adapter(&wish)).into_iter().collect();
        }
        let list = || block_on(self.instance.enumerate_adapters(Backends::all()));
        self.kept_adapters.clone().unwrap_or_else(list)
    }
}

static DRIVERS: RwLock<Vec<Driver>> = RwLock::new(Vec::new());

/// Taken after [`DRIVERS`], around all that may use OpenGL's context.
static OPENGL: ReentrantMutex<()> = ReentrantMutex::new(());

/// The adapters of `api`, which is started if need be.
pub(crate) fn adapters(api: Api, validation: bool) -> Vec<wgpu::Adapter> {
    // A browser has only WebGPU, and nothing else has that. A page cannot wait for its adapter.
    if (api == Api::WebGpu) != IS_BROWSER || !can_wait() {
        return Vec::new();
    }
    let (mut drivers, _context) = (DRIVERS.write(), OPENGL.lock());
    let is_wanted = |driver: &Driver| (driver.api, driver.validation) == (api, validation);
    let position = drivers.iter().position(is_wanted).unwrap_or_else(|| {
        drivers.push(Driver::start(api, validation));
        drivers.len() - 1
    });
    drivers[position].adapters()
}

/// Held to make or drop a device.
pub(crate) fn exclusive() -> impl Sized {
    (!IS_BROWSER).then(|| (DRIVERS.write(), OPENGL.lock()))
}

/// Held to use a device. A thread must not take it twice.
pub(crate) fn shared(backend: Backend) -> impl Sized {
    (!IS_BROWSER).then(|| (DRIVERS.read(), context(backend)))
}

fn context(backend: Backend) -> impl Sized {
    (backend == Backend::Gl).then(|| OPENGL.lock())
}

/// One of wgpu's objects, which waits for its turn at OpenGL's context to be dropped.
#[derive(Clone, PartialEq)]
pub(crate) struct Handle<T> {
    object: Option<T>,
    backend: Backend,
}

impl<T> Handle<T> {
    pub fn new(object: T, backend: Backend) -> Self {
        Self { object: Some(object), backend }
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.object.as_ref().expect("it is there until it is dropped")
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        let _context = context(self.backend);
        self.object = None;
    }
}

/// The last handles to a device that this crate opened, so whatever holds it must drop it last.
pub(crate) struct DeviceOwner(pub Option<(wgpu::Device, wgpu::Queue)>);

impl Drop for DeviceOwner {
    fn drop(&mut self) {
        let _alone = self.0.is_some().then(exclusive);
        self.0 = None;
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::sync::Barrier;
    use std::time::Duration;

    use pleach_graph::Tensor;
    use pleach_harness::copy;

    use crate::tests::harness::open;
    use crate::{Api, GpuOptions};

    /// wgpu gives up on the context after 6 seconds, which a slow build or submit can take.
    #[test]
    fn threads_outwait_one_that_keeps_opengl_busy() {
        let Some(runtime) = open(GpuOptions::default().api(Api::Gl)) else { return };
        let (doomed, is_busy) = (copy(&runtime, &Tensor::scalar(1), 0, 1), Barrier::new(3));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                is_busy.wait();
                drop(doomed);
            });
            scope.spawn(|| {
                is_busy.wait();
                copy(&runtime, &Tensor::scalar(true), 0, 1);
            });
            let keep_busy = || {
                // SAFETY: nothing is done with the device or its context.
                let device =
                    unsafe { runtime.gpu.device.as_hal::<wgpu::hal::api::Gles>() }.unwrap();
                let _context = device.context().lock();
                is_busy.wait();
                std::thread::sleep(Duration::from_secs(7));
            };
            runtime.gpu.checked(keep_busy).unwrap();
        });
    }
}
