//! Timing a compute pass by the GPU's own clock.

use std::sync::atomic::{AtomicU64, Ordering};

use pleach_kernel::DeviceError;
use wgpu::BufferUsages;

use super::Gpu;
use crate::device::drivers::Handle;

pub(crate) struct Stopwatch {
    queries: Handle<wgpu::QuerySet>,
    ticks: Handle<wgpu::Buffer>,
    /// When the last pass that it timed ended.
    latest: AtomicU64,
}

impl Stopwatch {
    /// One for `gpu`, if it writes timestamps.
    pub fn new(gpu: &Gpu) -> Result<Option<Self>, DeviceError> {
        if !gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Ok(None);
        }
        let descriptor =
            wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 };
        let queries = gpu.create(|device| device.create_query_set(&descriptor))?;
        let ticks = gpu.create_buffer(16, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
        Ok(Some(Self { queries, ticks, latest: AtomicU64::new(0) }))
    }

    pub fn writes(&self) -> wgpu::ComputePassTimestampWrites<'_> {
        wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: Some(0),
            end_of_pass_write_index: Some(1),
        }
    }

    /// The pass's nanoseconds, unless the driver skipped a timestamp, gave an old one or reset its clock.
    pub fn read(&self, gpu: &Gpu) -> Result<Option<f64>, DeviceError> {
        let mut ticks = [0_u64; 2];
        // Metal gives stale timestamps to the submit that writes them.
        gpu.submit_copies(|encoder, _| {
            encoder.resolve_query_set(&self.queries, 0..2, &self.ticks, 0)
        })?;
        gpu.download(&self.ticks, 0, bytemuck::cast_slice_mut(&mut ticks))?;
        let [start, end] = ticks;
        let period = f64::from(gpu.queue.get_timestamp_period());
        let latest = self.latest.swap(end, Ordering::Relaxed);
        Ok((latest < start && start < end).then(|| (end - start) as f64 * period))
    }
}
