//! Runs of tiny kernels, joined into one launch.
//!
//! A dispatch that depends on the one before it costs several microseconds, whatever it does. A
//! *chain* has one workgroup run its *links* in turn, with barriers in place of those dispatches.

use std::sync::Arc;

use indexmap::IndexSet;
use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Kernel, Role};

use crate::executable::Executable;
use crate::gpu::Gpu;
use crate::program::Slot;
use crate::sequence::Call;
use crate::sweep;
use crate::wgsl::{Shader, Wired};

/// What one workgroup gets through in about the time of a dispatch.
const MAX_POSITIONS: i64 = 1 << 14;
const MAX_OPERATIONS: f64 = 100e3;

/// A shorter chain does not repay building its pipeline, and a longer one takes too long to build.
const MIN_LINKS: usize = 3;
const MAX_LINKS: usize = 64;

/// `kernel` as a link, if it is tiny and has no named size.
pub(crate) fn as_link(kernel: &Kernel) -> Option<Kernel> {
    // A sum of no terms still has its results to write.
    let positions: Dim = kernel.axes.iter().map(|axis| axis.size.at_least(1)).product();
    let mut operands = kernel.inputs.iter().chain(&kernel.outputs);
    let is_tiny = positions.known().is_some_and(|count| count <= MAX_POSITIONS)
        && kernel.axes_of(Role::Serial).is_empty()
        && kernel.arguments().is_empty()
        && operands.all(|operand| operand.elements.known().is_some())
        && kernel.work(&Sizes::default()).operations <= MAX_OPERATIONS;
    is_tiny.then(|| sweep::as_sweep(kernel)).flatten()
}

/// `calls`, with a chain in place of each run of links.
pub(crate) fn join(gpu: &Arc<Gpu>, calls: &[Call]) -> Vec<Call> {
    let (mut joined, mut rest) = (Vec::new(), calls);
    while !rest.is_empty() {
        let mut buffers = IndexSet::<usize>::new();
        let fits = |call: &&Call| {
            buffers.extend(call.inputs.iter().chain(&call.outputs));
            link(call).is_some() && buffers.len() <= gpu.caps.storage_bindings()
        };
        let run;
        (run, rest) = rest.split_at(rest.iter().take(MAX_LINKS).take_while(fits).count().max(1));
        match (run.len() >= MIN_LINKS).then(|| chain(gpu, run)) {
            Some(Ok(chain)) => joined.push(chain),
            Some(Err(error)) => {
                tracing::warn!("{} tiny kernels stay apart: {error}", run.len());
                joined.extend_from_slice(run);
            }
            None => joined.extend_from_slice(run),
        }
    }
    joined
}

fn link(call: &Call) -> Option<&Kernel> {
    let kernel = call.executable.generated.as_ref()?.tiny.as_ref()?;
    (kernel.inputs.len() == call.inputs.len() && kernel.outputs.len() == call.outputs.len())
        .then_some(kernel)
}

fn chain(gpu: &Arc<Gpu>, calls: &[Call]) -> Result<Call, DeviceError> {
    let mut shader = Shader::new(&gpu.caps, gpu.caps.threads());
    let mut buffers = IndexSet::new();
    let (mut read, mut written) = (Vec::new(), Vec::new());
    for call in calls {
        let mut slots = |positions: &[usize]| -> Vec<Slot> {
            positions
                .iter()
                .map(|&position| Slot::Output(buffers.insert_full(position).0))
                .collect()
        };
        let (inputs, outputs) = (slots(&call.inputs), slots(&call.outputs));
        if inputs.iter().chain(&outputs).any(|slot| written.contains(slot))
            || outputs.iter().any(|slot| read.contains(slot))
        {
            shader.line("storageBarrier();");
            (read, written) = (Vec::new(), Vec::new());
        }
        read.extend_from_slice(&inputs);
        written.extend_from_slice(&outputs);

        let kernel = link(call).expect("a run of links");
        let plan = sweep::within_one_workgroup(kernel, shader.threads, &gpu.caps);
        let wired = Wired::with_slots(kernel, inputs, outputs);
        let groups = plan.emit(&mut Shader::new(&gpu.caps, shader.threads), &wired);
        let group = shader.open_loop(groups, 1);
        shader.line(&format!("let group = {group};"));
        plan.emit(&mut shader, &wired);
        shader.close();
    }
    let executable =
        Executable::build(gpu, shader.finish(Dim::ONE).into(), None, &Sizes::default())?;
    Ok(Call {
        executable: Arc::new(executable),
        inputs: Vec::new(),
        outputs: buffers.into_iter().collect(),
    })
}
