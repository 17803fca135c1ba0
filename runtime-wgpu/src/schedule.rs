//! Which generator takes a kernel, and which kernels the device cannot run.

use pleach_graph::Sizes;
use pleach_kernel::{
    DeviceError, Form, Kernel, MAX_INDEX, Operand, ProductTypes, Role, Schedule, Ty,
};

use crate::caps::Caps;
use crate::program::Program;
use crate::{attention, bindings, contraction, sweep};

/// The schedule that runs any kernel: one thread for each result, and plain loops.
pub(crate) const GENERIC: &str = "generic";

/// A kernel with no longer sum or run than this is not worth generating only to count its trips.
const SHORT_LOOP: i64 = 1024;

/// The roles along which a thread loops.
const LOOPED: [Role; 4] = [Role::Reduced, Role::Serial, Role::Depth, Role::Key];

/// The tiles that a GPU has. Operands that are 16-bit floats may be rounded back for faster ones.
const TILES: [ProductTypes; 1] = [ProductTypes::F32];

/// The schedules for `kernel`, the most promising first.
pub(crate) fn list(
    kernel: &Kernel,
    sizes: &Sizes,
    caps: &Caps,
) -> Result<Vec<Schedule>, DeviceError> {
    let kernel = &*kernel.for_tiles(&TILES);
    check(kernel, sizes, caps)?;
    let mut schedules = match kernel.form {
        Form::MapReduce | Form::Serial => sweep::schedules(kernel, sizes, caps),
        Form::Contraction { .. } => contraction::schedules(kernel, sizes, caps),
        Form::Attention { .. } => attention::schedules(kernel, sizes, caps),
    };
    if schedules.is_empty() {
        schedules.push(Schedule::generic());
    }
    let is_long = |role| kernel.extent(role).evaluate(sizes).is_some_and(|size| size > SHORT_LOOP);
    if caps.software && LOOPED.into_iter().any(is_long) {
        let check =
            |schedule: &Schedule| generate(kernel, &schedule.name, caps)?.check_trips(sizes);
        let best = schedules[0].clone();
        schedules.retain(|schedule| check(schedule).is_ok());
        if schedules.is_empty() {
            check(&best)?;
        }
    }
    Ok(schedules)
}

/// The program for the schedule called `name`.
pub(crate) fn generate(kernel: &Kernel, name: &str, caps: &Caps) -> Result<Program, DeviceError> {
    let kernel = &*kernel.for_tiles(&TILES);
    check(kernel, &Sizes::default(), caps)?;
    let program = match kernel.form {
        _ if name == GENERIC => Some(match sweep::as_sweep(kernel) {
            Some(kernel) => sweep::plain(&kernel, caps),
            None => attention::plain::generate(kernel, caps).into(),
        }),
        Form::MapReduce | Form::Serial => sweep::generate(kernel, name, caps),
        Form::Contraction { .. } => contraction::generate(kernel, name, caps),
        Form::Attention { .. } => attention::generate(kernel, name, caps),
    };
    program
        .ok_or_else(|| DeviceError::Compile(format!("`{name}` is not a schedule for this kernel")))
}

fn check(kernel: &Kernel, sizes: &Sizes, caps: &Caps) -> Result<(), DeviceError> {
    let refuse = |cause: String| Err(DeviceError::Unsupported(cause));
    if !caps.f64 && kernel.body.iter().any(|(value, _)| kernel.body.ty(value) == Ty::F64) {
        return refuse("this GPU was opened without f64 arithmetic".to_owned());
    }
    for role in [Role::Parallel].into_iter().chain(LOOPED) {
        if let Some(count) = kernel.extent(role).evaluate(sizes).filter(|&count| count > MAX_INDEX)
        {
            return refuse(format!(
                "a kernel over {count} positions is past the limit of {MAX_INDEX}"
            ));
        }
    }

    let bytes: Vec<_> = kernel.inputs.iter().chain(&kernel.outputs).map(Operand::bytes).collect();
    let largest = bytes.iter().filter_map(|bytes| bytes.evaluate(sizes)).max().unwrap_or(0);
    let most = caps.limits.max_buffer_size;
    if largest.max(0) as u64 > most {
        return refuse(format!(
            "a tensor of {largest} bytes is larger than the device's largest buffer, of {most} bytes"
        ));
    }
    let windows = bytes.iter().map(|bytes| bindings::windows(bytes, caps, sizes));
    if windows.filter(|&windows| windows > 1).sum::<usize>() > caps.storage_bindings() {
        let total = bytes.iter().filter_map(|bytes| bytes.evaluate(sizes)).sum();
        return Err(bindings::too_large(total, caps));
    }
    Ok(())
}
