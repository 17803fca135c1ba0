//! Turns kernels into WGSL, for a device that it knows only by its [`Capabilities`].
//!
//! The generator for a kernel's form ([`map_reduce`], [`contraction`] or [`attention`]) offers
//! schedules, and makes a [`ShaderProgram`] of any of them. That is [linked](link) once the sizes of
//! its operands are known, which ties it to bindings within the device's limits.

pub(crate) mod attention;
mod bindings;
mod capabilities;
pub(crate) mod chain;
pub(crate) mod contraction;
mod flaw;
pub(crate) mod joint;
pub(crate) mod link;
mod linked;
pub(crate) mod map_reduce;
pub(crate) mod program;
mod scaffold;
mod sort;
pub(crate) mod tiles;
mod user;
mod wgsl;

use pleach_graph::Sizes;
use pleach_kernel::{
    DeviceError, Form, Kernel, MAX_INDEX, MultiPass, Operand, ProductTypes, Role, Schedule, Ty,
    Variation,
};

pub(crate) use self::capabilities::{Capabilities, MatrixUnits};
pub(crate) use self::flaw::Flaw;
pub(crate) use self::linked::{Binding, Grid, LinkedProgram, LinkedShader};
pub(crate) use self::program::{Packing, ShaderProgram};
pub use self::scaffold::{ScaffoldRequest, ScaffoldShader};
pub use self::user::Wgsl;

/// See [`DeviceInfo::revision`](pleach_kernel::DeviceInfo::revision).
pub(crate) const REVISION: u32 = 11;

/// The products that there are tiles for. They take narrower floats too, as do matrix units.
const TILES: &[ProductTypes] = &[ProductTypes::F32];

/// A kernel with no longer sum or run than this is not worth generating only to count its trips.
const SHORT_LOOP: i64 = 1024;

/// The roles along which a thread loops.
const LOOPED: [Role; 4] = [Role::Reduced, Role::Serial, Role::Depth, Role::Key];

/// The schedules for `kernel`, the most promising first.
pub(crate) fn schedules(
    kernel: &Kernel,
    sizes: &Sizes,
    caps: &Capabilities,
) -> Result<Vec<Schedule>, DeviceError> {
    let kernel = &*kernel.for_tiles(TILES);
    check(kernel, sizes, caps)?;
    let mut schedules = match kernel.form {
        Form::MapReduce | Form::Serial => map_reduce::schedules(kernel, sizes, caps),
        Form::Contraction { .. } => contraction::schedules(kernel, sizes, caps),
        Form::Attention { .. } => attention::schedules(kernel, sizes, caps),
        Form::Sort { key } => sort::schedules(kernel, key, sizes),
        Form::Fourier { .. } => vec![Schedule::named("fourier")],
    };
    if schedules.is_empty() {
        schedules.push(Schedule::generic());
    }
    if may_be_cut_short(kernel, sizes, caps) {
        let check = |schedule: &Schedule| generate(kernel, schedule, caps)?.check_trips(sizes);
        let best = schedules[0].clone();
        schedules.retain(|schedule| check(schedule).is_ok());
        if schedules.is_empty() {
            check(&best)?;
        }
    }
    Ok(schedules)
}

/// See [`Runtime::variations`](pleach_kernel::Runtime::variations).
pub(crate) fn variations(
    kernel: &Kernel,
    sizes: &Sizes,
    offered: &Schedule,
    caps: &Capabilities,
) -> Vec<Variation> {
    let kernel = &*kernel.for_tiles(TILES);
    let variations = match kernel.form {
        _ if may_be_cut_short(kernel, sizes, caps) => None,
        Form::MapReduce | Form::Serial => {
            offered.parameters().ok().map(|&own| map_reduce::variations(kernel, sizes, own, caps))
        }
        Form::Contraction { .. } => {
            offered.parameters().ok().map(|&own| contraction::variations(kernel, sizes, own, caps))
        }
        Form::Attention { .. } => {
            offered.parameters().ok().map(|&own| attention::variations(kernel, own, caps))
        }
        Form::Sort { .. } | Form::Fourier { .. } => None,
    };
    variations.unwrap_or_default()
}

/// Whether some schedules may loop for longer than a software adapter allows.
fn may_be_cut_short(kernel: &Kernel, sizes: &Sizes, caps: &Capabilities) -> bool {
    let is_long = |role| kernel.extent(role).evaluate(sizes).is_some_and(|size| size > SHORT_LOOP);
    caps.software && LOOPED.into_iter().any(is_long)
}

/// The program that runs `kernel` by `schedule`.
pub(crate) fn generate(
    kernel: &Kernel,
    schedule: &Schedule,
    caps: &Capabilities,
) -> Result<ShaderProgram, DeviceError> {
    let kernel = &*kernel.for_tiles(TILES);
    check(kernel, &Sizes::default(), caps)?;
    let program = match kernel.form {
        Form::Attention { .. } => attention::generate(kernel, schedule, caps),
        Form::Sort { .. } => sort::generate(kernel, schedule, caps),
        Form::Fourier { .. } => Some(map_reduce::in_passes(kernel, caps)),
        Form::Contraction { .. } if let Ok(tiled) = schedule.parameters() => {
            contraction::generate(kernel, tiled, caps)
        }
        _ => map_reduce::generate(kernel, schedule, caps),
    };
    program.ok_or_else(|| schedule.misfit())
}

/// The program that makes a packed constant, as its only output, from its only input.
pub(crate) fn packer(packing: &Packing, caps: &Capabilities) -> ShaderProgram {
    let whole = wgsl::Prepared::new(packing.kernels[0].clone(), caps);
    let passes = packing.kernels.iter().cloned().map(Into::into).collect();
    let passes = MultiPass { scratch: Vec::new(), passes };
    map_reduce::in_parts(&whole, Some(passes), |_| unreachable!("no packer is chunked"))
}

/// Refuses a kernel that the device cannot run by any schedule.
fn check(kernel: &Kernel, sizes: &Sizes, caps: &Capabilities) -> Result<(), DeviceError> {
    let refuse = |cause: String| Err(DeviceError::Unsupported(cause));
    if !caps.f64 && kernel.body.iter().any(|(value, _)| kernel.body.ty(value) == Ty::F64) {
        return refuse("this GPU was opened without f64 arithmetic".to_owned());
    }
    if matches!(kernel.form, Form::Attention { .. }) && caps.flaws.contains(&Flaw::Exp) {
        return refuse("attention in one kernel needs an `exp` that this driver lacks".to_owned());
    }
    let roles = [Role::Parallel].into_iter().chain(LOOPED);
    let mut counts = roles.filter_map(|role| kernel.extent(role).evaluate(sizes));
    if let Some(count) = counts.find(|&count| count > MAX_INDEX) {
        return refuse(format!("a kernel over {count} positions is past the limit of {MAX_INDEX}"));
    }

    let bytes: Vec<_> = kernel.inputs.iter().chain(&kernel.outputs).map(Operand::bytes).collect();
    if let Some(largest) = bytes.iter().filter_map(|bytes| bytes.evaluate(sizes)).max() {
        caps.check_buffer(largest.max(0) as u64)?;
    }
    let windows = bytes.iter().map(|bytes| caps.windows(bytes, sizes));
    if windows.filter(|&windows| windows > 1).sum::<usize>() > caps.storage_bindings {
        return Err(caps.too_few_bindings(&bytes, sizes));
    }
    Ok(())
}
