//! Schedules for sweeps and serial kernels, and the generic schedule for the other forms.

mod choice;
mod generic;
mod phases;
mod plan;
mod split;

use pleach_graph::{ReduceOp, Sizes};
use pleach_kernel::{DeviceError, Inst, Kernel, Role, Ty};

pub(crate) use self::choice::unrolling;
use self::phases::Phases;
pub(crate) use self::plan::Plan;
use crate::launch::{Launcher, misfit};
use crate::machine::Machine;

/// A running sum of more `f32`s than this is kept as an `f64`, since it cannot be blocked.
const SHORT_SCAN: i64 = 256;

/// The plans to offer for `kernel`, the most promising first.
pub(crate) fn plans(machine: &Machine, kernel: &Kernel, sizes: &Sizes) -> Vec<Plan> {
    choice::plans(machine, &prepared(kernel), sizes)
}

pub(crate) fn compile(
    machine: &Machine,
    kernel: &Kernel,
    plan: &Plan,
) -> Result<Box<dyn Launcher>, DeviceError> {
    if !plan.suits(kernel) {
        return Err(misfit());
    }
    let (mut phases, kernel) = (Phases::new(kernel), prepared(kernel));
    let operands = phases.operands();
    match plan.chunk {
        Some(chunk) => split::add_phases(&mut phases, machine, &kernel, plan, chunk)?,
        None => phases.add(machine, kernel, plan, operands, None)?,
    }
    Ok(Box::new(phases))
}

pub(crate) fn compile_generic(
    machine: &Machine,
    kernel: &Kernel,
) -> Result<Box<dyn Launcher>, DeviceError> {
    let mut phases = Phases::new(kernel);
    for (sweep, operands) in generic::sweeps(kernel, &mut phases) {
        let sweep = prepared(&sweep);
        let plan = choice::plain_plan(machine, &sweep);
        phases.add(machine, sweep, &plan, operands, None)?;
    }
    Ok(Box::new(phases))
}

/// `kernel` with only the instructions that a nest can write.
fn prepared(kernel: &Kernel) -> Kernel {
    let expanded = kernel.expand_math(&|_, _| false);
    if kernel.extent(Role::Serial).known().is_some_and(|length| length <= SHORT_SCAN) {
        return expanded;
    }
    expanded.rewrite(|body, inst| match inst {
        Inst::Running(ReduceOp::Sum, element) if body.ty(element) == Ty::F32 => {
            let wide = body.push(Inst::Convert(Ty::F64, element));
            let sum = body.push(Inst::Running(ReduceOp::Sum, wide));
            body.push(Inst::Convert(Ty::F32, sum))
        }
        _ => body.push(inst),
    })
}
