//! Runs of tiny kernels, joined into one launch.
//!
//! A dispatch that depends on the one before it costs several microseconds, whatever it does. A
//! *chain* has one workgroup run its *members* in turn, with barriers in place of those dispatches.

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Kernel, Pass, Role};

use super::capabilities::Capabilities;
use super::map_reduce;
use super::program::ShaderProgram;
use super::wgsl::{Prepared, Shader};

/// What one workgroup gets through in about the time of a dispatch.
const MAX_POSITIONS: i64 = 1 << 14;
const MAX_OPERATIONS: f64 = 100e3;

/// `kernel` as a member, if it is tiny and has no named size.
pub(crate) fn as_member(kernel: &Kernel) -> Option<Kernel> {
    // A sum of no terms still has its results to write.
    let positions: Dim = kernel.axes.iter().map(|axis| axis.size.at_least(1)).product();
    let mut operands = kernel.inputs.iter().chain(&kernel.outputs);
    let is_tiny = positions.known().is_some_and(|count| count <= MAX_POSITIONS)
        && kernel.axes_of(Role::Serial).is_empty()
        && kernel.arguments().is_empty()
        && operands.all(|operand| operand.elements.known().is_some())
        && kernel.work(&Sizes::default()).is_ok_and(|work| work.operations <= MAX_OPERATIONS);
    is_tiny.then(|| map_reduce::as_map_reduce(kernel)).flatten()
}

/// The program that runs `members` in order.
pub(crate) fn generate(members: &[Pass], caps: &Capabilities) -> ShaderProgram {
    let prepared = Vec::from_iter(members.iter().map(|member| Prepared::new(member.clone(), caps)));
    let shader = &mut Shader::new(&prepared[0], caps.threads());
    let (mut read, mut written) = (Vec::new(), Vec::new());
    for (Pass { kernel, inputs, outputs, .. }, prepared) in members.iter().zip(&prepared) {
        if inputs.iter().chain(outputs).any(|slot| written.contains(slot))
            || outputs.iter().any(|slot| read.contains(slot))
        {
            shader.line("storageBarrier();");
            (read, written) = (Vec::new(), Vec::new());
        }
        read.extend_from_slice(inputs);
        written.extend_from_slice(outputs);

        let schedule = map_reduce::within_one_workgroup(kernel, shader.threads, caps);
        shader.prepared = prepared;
        let groups = schedule.emit(&mut Shader::new(prepared, shader.threads));
        let group = shader.open_loop(groups, 1);
        shader.line(&format!("let group = {group};"));
        schedule.emit(shader);
        shader.close();
    }
    shader.finish(Dim::ONE).into()
}
