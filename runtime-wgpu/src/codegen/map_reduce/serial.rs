//! Serial kernels, in order: scatters, and any scan plainly.
//!
//! Updates of different targets do not meet, so a scatter's targets can be shared out among *owners*.
//! Every owner reads all the indices and applies only its own updates. That keeps their order, and so
//! the bits of a float sum, while the slow reads of the targets overlap.

use pleach_graph::Dim;
use pleach_kernel::{Inst, Role};

use crate::codegen::program::div_ceil;
use crate::codegen::wgsl::{Point, Shader};

/// An owner reads this many indices before it acts on any, so that the reads overlap.
const INDICES_AHEAD: u32 = 16;

pub(super) fn emit(shader: &mut Shader, owners: u32) -> Dim {
    let (kernel, threads) = (shader.kernel(), shader.threads);
    let counts = [kernel.extent(Role::Parallel), i64::from(owners).into()];
    let tasks: Dim = counts.iter().product();
    let (task, end) = (shader.bind(format!("group * {threads}u + thread")), shader.dim(&tasks));
    shader.open(&format!("if {task} < {end}"));
    let digits = shader.digits(&task, &counts);
    let row = shader.locate(&Point::origin(kernel), kernel.axes_of(Role::Parallel), &digits[0], 1);
    let running = kernel.body.iter().filter_map(|(value, inst)| {
        let Inst::Running(op, operand) = *inst else { return None };
        Some((value, operand, shader.start(op, kernel.body.ty(value))))
    });
    let running: Vec<_> = running.collect();

    let steps = kernel.extent(Role::Serial);
    let target = kernel.as_scatter().map(|scatter| scatter.target);
    let trip = if target.is_some() { INDICES_AHEAD } else { 1 };
    let first = shader.open_loop(&steps, trip);
    let look_ahead = |offset| {
        let step = shader.snapshot(&format!("{first} + {offset}u"));
        let (step, is_inside) = shader.clamp(&step, &steps, trip);
        let points = [shader.locate(&row, kernel.axes_of(Role::Serial), &step, 1)];
        let is_own = target.filter(|_| owners > 1).map(|target| {
            format!("u32({}) % {owners}u == {}", shader.evaluate(&points, target)[0], digits[1])
        });
        (points, [is_inside, is_own])
    };
    for (mut points, [is_inside, is_own]) in (0..trip).map(look_ahead).collect::<Vec<_>>() {
        for (value, operand, total) in &running {
            let term = shader.evaluate(&points, *operand).remove(0);
            shader.update(total, &term);
            shader.give(&mut points[0], *value, &total.value);
        }
        shader.when(&[&is_inside, &is_own], |shader| shader.store(&points, &kernel.stores));
    }
    shader.close();
    shader.close();
    div_ceil(&tasks, threads)
}
