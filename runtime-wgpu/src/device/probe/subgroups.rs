//! The trial of subgroups. Generated code takes each to be a run of neighbouring threads, which WGSL
//! does not promise.

use std::sync::Arc;

use pleach_kernel::DeviceError;

use super::{Finding, launch};
use crate::codegen::{Flaw, LinkedProgram, LinkedShader};
use crate::device::executable::Executable;
use crate::device::gpu::Gpu;

pub(super) fn layout(gpu: &Arc<Gpu>) -> Result<Vec<Finding>, DeviceError> {
    let Some(least) = gpu.caps.subgroup_size else { return Ok(Vec::new()) };
    let threads = gpu.caps.threads();
    let source = format!(
        "@group(0) @binding(0) var<storage, read_write> seen: array<vec4<u32>>;
@compute @workgroup_size({threads})
fn main(
  @builtin(local_invocation_index) thread: u32,
  @builtin(subgroup_size) size: u32,
  @builtin(subgroup_invocation_id) lane: u32,
) {{
  var strays = 0u;
  for (var stride = 1u; stride < {least}u; stride *= 2u) {{
    strays += u32(subgroupShuffleXor(thread, stride) != (thread ^ stride));
  }}
  seen[thread] = vec4(thread, size, lane, strays);
}}"
    );
    let shaders = vec![LinkedShader::with_one_output(source)];
    let program = LinkedProgram { shaders, scratch: Vec::new(), preparations: Vec::new() };
    let seen = launch(Executable::new(gpu, program)?, &[], &[16 * threads as usize])?;
    let finding = |[thread, size, lane, strays]: [u32; 4]| {
        (size < least.max(1) || lane != thread % size || strays > 0).then(|| Finding {
            suspects: &[Flaw::Subgroups],
            evidence: format!(
                "thread {thread} is lane {lane} of {size}, and {strays} shuffles strayed"
            ),
        })
    };
    let seen = seen[0].chunks(16).map(bytemuck::pod_read_unaligned);
    Ok(seen.filter_map(finding).take(1).collect())
}
