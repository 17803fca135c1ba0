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
const MIN_LINKS: usize = 3;
const MAX_LINKS: usize = 64;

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

    /// The positions of the buffers that it only reads, and of those that it writes but a fault flag.
    pub fn uses(&self) -> (Vec<usize>, Vec<usize>) {
        let Executable { dispatches, fault_output, .. } = &*self.executable;
        let (mut reads, mut writes) = (IndexSet::new(), IndexSet::new());
        for binding in dispatches.iter().flat_map(|own| &own.shader.bindings) {
            let position = match binding.slot {
                Slot::Input(input) => self.inputs.get(input),
                Slot::Output(output) if Some(output) != *fault_output => self.outputs.get(output),
                _ => None,
            };
            if binding.writable { &mut writes } else { &mut reads }.extend(position.copied());
        }
        (reads.difference(&writes).copied().collect(), writes.into_iter().collect())
    }

    /// Itself as a link of a chain whose outputs are all the `buffers` of its links.
    fn as_link(&self, buffers: &mut IndexSet<usize>) -> Option<Pass> {
        let kernel = self.executable.as_link.clone()?;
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
        let (mut buffers, mut links, mut outputs) = (IndexSet::new(), Vec::new(), Vec::new());
        for launch in launches.iter().take(MAX_LINKS) {
            match launch.as_link(&mut buffers) {
                Some(link) if buffers.len() <= gpu.caps.storage_bindings => links.push(link),
                _ => break,
            }
            outputs.extend(&buffers[outputs.len()..]);
        }
        let run = launches.split_off(..links.len().max(1)).expect("there are that many");
        if run.len() >= MIN_LINKS {
            let program = chain::generate(&links, &gpu.caps);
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
