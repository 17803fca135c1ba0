//! A sequence's launches, and the joining of tiny ones into [chains](chain).

use std::any::Any;
use std::sync::Arc;

use indexmap::IndexSet;
use pleach_graph::Sizes;
use pleach_kernel::{DeviceError, Launch, Pass, Slot};

use super::executable::Executable;
use super::gpu::Gpu;
use crate::codegen::chain;

/// A shorter chain does not repay building its pipeline, and a longer one takes too long to build.
const MIN_MEMBERS: usize = 3;
const MAX_MEMBERS: usize = 64;

/// A [`Launch`] of this runtime.
#[derive(Clone)]
pub(super) struct GpuLaunch {
    pub executable: Arc<Executable>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

impl GpuLaunch {
    pub fn new(gpu: &Arc<Gpu>, launch: &Launch) -> Result<Self, DeviceError> {
        let compiled: Arc<dyn Any + Send + Sync> = launch.compiled.clone();
        let executable = (compiled.downcast::<Executable>().ok())
            .filter(|executable| Arc::ptr_eq(&executable.gpu, gpu))
            .ok_or_else(|| DeviceError::Validation("a kernel is another device's".to_owned()))?;
        Ok(Self { executable, inputs: launch.inputs.clone(), outputs: launch.outputs.clone() })
    }

    /// Itself as a member of a chain whose outputs are all the `buffers` of its members.
    fn as_member(&self, buffers: &mut IndexSet<usize>) -> Option<Pass> {
        let kernel = self.executable.as_member.clone()?;
        let [inputs, outputs] = [&self.inputs, &self.outputs].map(|positions| {
            Vec::from_iter(positions.iter().map(|&at| Slot::Output(buffers.insert_full(at).0)))
        });
        (kernel.inputs.len() == inputs.len() && kernel.outputs.len() == outputs.len())
            .then_some(Pass { kernel, inputs, outputs, chunked: false })
    }
}

/// `launches`, with a chain in place of each run of tiny ones.
pub(super) fn chained(gpu: &Arc<Gpu>, mut launches: &[GpuLaunch]) -> Vec<GpuLaunch> {
    let mut joined = Vec::new();
    while !launches.is_empty() {
        let (mut buffers, mut members, mut outputs) = (IndexSet::new(), Vec::new(), Vec::new());
        for launch in launches.iter().take(MAX_MEMBERS) {
            match launch.as_member(&mut buffers) {
                Some(member) if buffers.len() <= gpu.caps.storage_bindings => members.push(member),
                _ => break,
            }
            outputs.extend(&buffers[outputs.len()..]);
        }
        let run = launches.split_off(..members.len().max(1)).expect("there are that many");
        if run.len() >= MIN_MEMBERS {
            let program = chain::generate(&members, &gpu.caps);
            match Executable::generated(gpu, program, &Sizes::default()).map(Arc::new) {
                Ok(executable) => {
                    joined.push(GpuLaunch { executable, inputs: Vec::new(), outputs });
                    continue;
                }
                Err(error) => tracing::warn!("{} tiny kernels stay apart: {error}", run.len()),
            }
        }
        joined.extend_from_slice(run);
    }
    joined
}
