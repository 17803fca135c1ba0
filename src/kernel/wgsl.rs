//! Kernels written in WGSL.

use std::sync::Arc;

use pleach_dispatch::{Body, Build};
use pleach_fusion::Pattern;
use pleach_graph::DeviceKind;
use pleach_runtime_wgpu::{WgpuRuntime, Wgsl};
use xxhash_rust::xxh3::xxh3_64;

use super::{Kernel, downcast};

impl Kernel {
    /// A kernel that runs the passes of `shader` on a GPU.
    pub fn wgsl(name: &str, pattern: Pattern, shader: Wgsl) -> Self {
        let revision = xxh3_64(shader.identity().as_bytes());
        let build: Arc<Build> = Arc::new(move |runtime, region| {
            downcast::<WgpuRuntime>(runtime)?.compile_user(&shader, region)
        });
        let mut kernel = Self::new(name, pattern, Body::Code(DeviceKind::Wgpu, build));
        kernel.0.revision = Some(revision);
        kernel
    }
}
