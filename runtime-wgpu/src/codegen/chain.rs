//! Runs of tiny kernels, joined into one launch.
//!
//! A dispatch that depends on the one before it costs several microseconds, whatever it does. A
//! *chain* has one workgroup run its *links* in turn, with barriers in place of those dispatches.

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Kernel, Pass, Role};

use super::capabilities::Capabilities;
use super::map_reduce;
use super::program::ShaderProgram;
use super::wgsl::{Prepared, Shader};

/// What one workgroup gets through in about the time of a dispatch.
const MAX_POSITIONS: i64 = 1 << 14;
const MAX_OPERATIONS: f64 = 100e3;

/// The positions that `kernel` goes over. A sum of no terms still has its results to write.
pub(super) fn positions(kernel: &Kernel) -> Dim {
    kernel.axes.iter().map(|axis| axis.size.at_least(1)).product()
}

/// Whether one workgroup is enough for `kernel`.
pub(super) fn is_tiny(kernel: &Kernel, sizes: &Sizes) -> bool {
    positions(kernel).evaluate(sizes).is_some_and(|count| count <= MAX_POSITIONS)
        && kernel.work(sizes).is_ok_and(|work| work.operations <= MAX_OPERATIONS)
}

/// `kernel` as a link, if it is tiny and has no named size.
pub(crate) fn as_link(kernel: &Kernel) -> Option<Kernel> {
    let mut operands = kernel.inputs.iter().chain(&kernel.outputs);
    let suits = is_tiny(kernel, &Sizes::default())
        && kernel.axes_of(Role::Serial).is_empty()
        && kernel.arguments().is_empty()
        && operands.all(|operand| operand.elements.known().is_some());
    suits.then(|| map_reduce::as_map_reduce(kernel)).flatten()
}

/// The program that runs `links` in order.
pub(crate) fn generate(links: &[Pass], caps: &Capabilities) -> ShaderProgram {
    let prepared = Vec::from_iter(links.iter().map(|link| Prepared::new(link.clone(), caps)));
    let shader = &mut Shader::new(&prepared[0], caps.threads());
    let (mut read, mut written) = (Vec::new(), Vec::new());
    for (Pass { inputs, outputs, .. }, prepared) in links.iter().zip(&prepared) {
        if inputs.iter().chain(outputs).any(|slot| written.contains(slot))
            || outputs.iter().any(|slot| read.contains(slot))
        {
            shader.line("storageBarrier();");
            (read, written) = (Vec::new(), Vec::new());
        }
        read.extend_from_slice(inputs);
        written.extend_from_slice(outputs);
        emit_alone(shader, prepared);
    }
    shader.finish(Dim::ONE).into()
}

/// Has this workgroup run all of `prepared`.
pub(super) fn emit_alone<'a>(shader: &mut Shader<'a>, prepared: &'a Prepared) {
    let schedule =
        map_reduce::within_one_workgroup(&prepared.kernel, shader.threads, prepared.caps);
    shader.prepared = prepared;
    let groups = schedule.emit(&mut Shader::new(prepared, shader.threads));
    let group = shader.open_loop(groups, 1);
    shader.line(&format!("let group = {group};"));
    schedule.emit(shader);
    shader.close();
}
