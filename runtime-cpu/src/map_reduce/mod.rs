//! Schedules for map-reduces and serial kernels, and the generic schedule for the other forms.
//!
//! | family | what it does |
//! | --- | --- |
//! | `map` | one pass, with loops cut where a pad or concat changes source |
//! | `transpose` | a map in square tiles, with 32-bit elements transposed in registers |
//! | `row` | a pass along the row for each stage of reductions, keeping costly values between passes |
//! | `column` | the same, with a different row in each lane |
//! | `split` | partial results for chunks of one axis, then their totals |
//! | `interleaved` | a split whose lanes run over all the rows and the short axis within them, as in a channels-last group norm |
//! | `serial` | one axis in order |
//! | `generic` | products, attention and transforms as plain map-reduces, with the scores stored |
//!
//! A name such as `jit/split/a1/x4/c0-42/p/s` spells out the parameters:
//!
//! | part | meaning |
//! | --- | --- |
//! | `jit`, `portable256` | machine code, or the evaluator with 256 lanes |
//! | `a1` | the kernel's axis 1 is spread over the lanes |
//! | `x4`, `r2` | a turn of the loops takes 4 vectors, from each of 2 rows |
//! | `t0` | axis 0 is tiled with the lane axis |
//! | `c0-42` | axis 0 is split into chunks of 42 |
//! | `i`, `m` | it runs on the calling thread alone, or on several; offered where the estimate of its time is too close to call |
//! | `p` | operands are prefetched; offered when they exceed the cores' own caches |
//! | `s` | outputs are written past the caches; offered when the operands exceed half the last cache |

mod choice;
mod passes;
mod plan;
mod variations;

use pleach_graph::{ReduceOp, Sizes};
use pleach_kernel::{Axis, DeviceError, Inst, Kernel, Role, Stores, Ty};

use self::passes::Passes;
pub(crate) use self::plan::LoopPlan;
use crate::launch::{Launcher, misfit};
use crate::loop_nest::Blocks;
use crate::machine::Machine;

/// A running sum of more `f32`s than this is kept as an `f64`, since it cannot be blocked.
const SHORT_SCAN: i64 = 256;

/// The plans to offer for `kernel`, the most promising first.
pub(crate) fn plans(machine: &Machine, kernel: &Kernel, sizes: &Sizes) -> Vec<LoopPlan> {
    choice::plans(machine, &prepared(kernel), sizes)
}

pub(crate) fn compile(
    machine: &Machine,
    kernel: &Kernel,
    plan: &LoopPlan,
) -> Result<Box<dyn Launcher>, DeviceError> {
    let kernel = prepared(kernel.as_sum_of_products().as_ref().unwrap_or(kernel));
    if !plan.suits(&kernel) {
        return Err(misfit());
    }
    let Some((axis, size)) = plan.chunk else {
        let mut passes = Passes::new(&[]);
        passes.add(machine, kernel.into(), plan, None)?;
        return Ok(Box::new(passes));
    };
    let mut chunks = Blocks { axis, selector: Axis(kernel.axes.len()), size };
    let multi_pass = match plan.lane.filter(|_| plan.interleaves) {
        Some(short) => kernel.split_interleaved(&chunks.count(&kernel), short),
        None => kernel.split_reduction(&chunks.count(&kernel), Stores::Early),
    };
    let mut passes = Passes::new(&multi_pass.scratch);
    for mut pass in multi_pass.passes {
        if pass.chunked {
            let last = |role| pass.kernel.axes_of(role).iter().next_back().ok_or_else(misfit);
            let mut lane = plan.lane;
            if plan.interleaves {
                (chunks.axis, chunks.selector) = (last(Role::Reduced)?, last(Role::Batch)?);
                lane = Some(last(Role::Parallel)?);
            }
            pass.kernel.axes[chunks.selector.0].role = Role::Parallel;
            // Partial results are read again at once.
            let stores = pass.kernel.stores.iter().any(|store| store.output < kernel.outputs.len());
            let plan = LoopPlan { lane, streams: plan.streams && stores, ..plan.clone() };
            passes.add(machine, pass, &plan, Some(chunks))?;
        } else {
            let plan = choice::plain_plan(machine, &pass.kernel);
            passes.add(machine, pass, &plan, None)?;
        }
    }
    Ok(Box::new(passes))
}

pub(crate) fn compile_generic(
    machine: &Machine,
    kernel: &Kernel,
) -> Result<Box<dyn Launcher>, DeviceError> {
    let multi_pass = kernel.as_map_reduces();
    let mut passes = Passes::new(&multi_pass.scratch);
    for mut pass in multi_pass.passes {
        pass.kernel = prepared(&pass.kernel);
        let plan = choice::plain_plan(machine, &pass.kernel);
        passes.add(machine, pass, &plan, None)?;
    }
    Ok(Box::new(passes))
}

/// `kernel` with only the instructions that a nest can write.
fn prepared(kernel: &Kernel) -> Kernel {
    let expanded = kernel.expand_math(&|inst, _| inst.is_exact());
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
