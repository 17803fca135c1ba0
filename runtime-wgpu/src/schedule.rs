//! Which generator takes a kernel, and which kernels the device cannot run.

use pleach_graph::Sizes;
use pleach_kernel::{Form, Kernel, MAX_INDEX, Role, RuntimeError, Schedule, Ty};

use crate::caps::Caps;
use crate::program::Program;
use crate::{attention, contraction, generic, link, sweep};

/// Lavapipe silently ends a thread's loops after 65,535 trips in all, which a scatter of twice this
/// many updates would pass.
const MAX_SOFTWARE_UPDATES: i64 = 1 << 19;

/// The schedules for `kernel`, the most promising first.
pub(crate) fn list(
    kernel: &Kernel,
    sizes: &Sizes,
    caps: &Caps,
) -> Result<Vec<Schedule>, RuntimeError> {
    check(kernel, sizes, caps)?;
    let mut schedules = match kernel.form {
        Form::Sweep | Form::Serial => sweep::schedules(kernel, sizes, caps),
        Form::Contraction { .. } => contraction::schedules(kernel, sizes, caps),
        Form::Attention { .. } => attention::schedules(kernel, sizes, caps),
    };
    if schedules.is_empty() {
        let name = generic::NAME.to_owned();
        schedules.push(Schedule { group: name.clone(), name, generic: true });
    }
    Ok(schedules)
}

/// The program for the schedule called `name`.
pub(crate) fn generate(kernel: &Kernel, name: &str, caps: &Caps) -> Result<Program, RuntimeError> {
    check(kernel, &Sizes::default(), caps)?;
    let program = match kernel.form {
        _ if name == generic::NAME => Some(generic::generate(kernel, caps)),
        Form::Sweep | Form::Serial => sweep::generate(kernel, name, caps),
        Form::Contraction { .. } => contraction::generate(kernel, name, caps),
        Form::Attention { .. } => attention::generate(kernel, name, caps),
    };
    program
        .ok_or_else(|| RuntimeError::Compile(format!("`{name}` is not a schedule for this kernel")))
}

fn check(kernel: &Kernel, sizes: &Sizes, caps: &Caps) -> Result<(), RuntimeError> {
    let refuse = |cause: String| Err(RuntimeError::Unsupported(cause));
    if !caps.f64 && kernel.body.iter().any(|(value, _)| kernel.body.ty(value) == Ty::F64) {
        return refuse("this GPU was opened without f64 arithmetic".to_owned());
    }
    for role in [Role::Parallel, Role::Reduced, Role::Serial, Role::Depth] {
        if let Some(count) = kernel.extent(role).evaluate(sizes).filter(|&count| count > MAX_INDEX)
        {
            return refuse(format!(
                "a kernel over {count} positions is past the limit of {MAX_INDEX}"
            ));
        }
    }

    let is_scatter = kernel.stores.iter().any(|store| !store.index.values().is_empty());
    let updates = kernel.extent(Role::Serial).evaluate(sizes).unwrap_or(0);
    if caps.software && is_scatter && updates > MAX_SOFTWARE_UPDATES {
        return refuse(format!(
            "a scatter of {updates} updates is past a software adapter's limit of {MAX_SOFTWARE_UPDATES}"
        ));
    }

    let operands = kernel.inputs.iter().chain(&kernel.outputs);
    let bytes: Vec<_> =
        operands.map(|operand| &operand.elements * operand.dtype.size() as i64).collect();
    let largest = bytes.iter().filter_map(|bytes| bytes.evaluate(sizes)).max().unwrap_or(0);
    let most = caps.limits.max_buffer_size;
    if largest as u64 > most {
        return refuse(format!(
            "a tensor of {largest} bytes is larger than the device's largest buffer, of {most} bytes"
        ));
    }
    let windows = bytes.iter().map(|bytes| link::windows(bytes, caps, sizes));
    if windows.filter(|&windows| windows > 1).sum::<usize>() > caps.storage_bindings() {
        let total = bytes.iter().filter_map(|bytes| bytes.evaluate(sizes)).sum();
        return Err(link::too_large(total, caps));
    }
    Ok(())
}
