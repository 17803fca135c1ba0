//! Keeps the results of a run from being read while it is only in the application's encoder.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pleach_kernel::DeviceError;
use pleach_platform::Mutex;

use super::Gpu;

/// If a recorded run was the last to write a buffer, whether that run has been submitted.
#[derive(Default)]
pub(crate) struct Recording(Mutex<Option<Arc<AtomicBool>>>);

impl Recording {
    /// Refuses to go on if the buffer's contents are yet to be submitted.
    pub fn check(&self) -> Result<(), DeviceError> {
        match &*self.0.lock() {
            Some(is_submitted) if !is_submitted.load(Ordering::Acquire) => {
                let problem = "a recorded run's output was read before its encoder was submitted";
                Err(DeviceError::Validation(problem.to_owned()))
            }
            _ => Ok(()),
        }
    }

    /// Takes note that the buffer has been written in another way.
    pub fn forget(&self) {
        *self.0.lock() = None;
    }
}

impl Gpu {
    /// Has each of `written` wait for `encoder` to be submitted.
    pub fn await_submit<'a>(
        &self,
        encoder: &wgpu::CommandEncoder,
        written: impl IntoIterator<Item = &'a Recording>,
    ) -> Result<(), DeviceError> {
        // wgpu's only call during a submit is that which refuses to map a buffer a second time.
        let descriptor = wgpu::BufferDescriptor {
            label: None,
            size: 4,
            usage: wgpu::BufferUsages::MAP_WRITE,
            mapped_at_creation: true,
        };
        let mapped = match self.mapped_for_good.get() {
            Some(mapped) => mapped,
            None => {
                let mapped = self.create(|device| device.create_buffer(&descriptor))?;
                self.mapped_for_good.get_or_init(|| mapped)
            }
        };
        let is_submitted = Arc::new(AtomicBool::new(false));
        written.into_iter().for_each(|own| *own.0.lock() = Some(is_submitted.clone()));
        let on_submit = move |_| is_submitted.store(true, Ordering::Release);
        encoder.map_buffer_on_submit(mapped, wgpu::MapMode::Write, .., on_submit);
        Ok(())
    }

    /// Whether any run has been recorded.
    pub fn has_recorded(&self) -> bool {
        self.mapped_for_good.get().is_some()
    }
}
