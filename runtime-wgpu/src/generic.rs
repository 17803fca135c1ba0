//! The schedule that runs any kernel: one thread for each result, and plain loops.

use pleach_graph::{BinaryOp, Dim};
use pleach_kernel::{Form, Inst, Kernel, Role, Ty};

use crate::caps::Caps;
use crate::contraction::parts::result_axes;
use crate::program::{Program, div_ceil};
use crate::sweep;
use crate::wgsl::{Point, Shader, Wired, emit, scalar};

pub(crate) const NAME: &str = "generic";

pub(crate) fn generate(kernel: &Kernel, caps: &Caps) -> Program {
    let Some(kernel) = sweep::as_sweep(kernel) else {
        let mut shader = Shader::new(caps, caps.threads());
        let groups = attention(&mut shader, &Wired::new(kernel));
        return shader.finish(groups).into();
    };
    sweep::plain(&kernel, caps)
}

fn attention(shader: &mut Shader, wired: &Wired) -> Dim {
    let kernel = &wired.kernel;
    let Form::Attention { value, safe, .. } = kernel.form else {
        unreachable!("it is not a sweep")
    };
    let results = result_axes(kernel);
    let (count, threads) = (kernel.positions(results), shader.threads);
    let task = shader.bind(format!("group * {threads}u + thread"));
    let end = shader.dim(&count);
    shader.open(&format!("if {task} < {end}"));
    let mut point = shader.locate(kernel, &Point::origin(kernel), results, &task, 1);

    let highest = shader.variable(&scalar::constant(Ty::F32, f32::NEG_INFINITY.to_bits().into()));
    for_each_score(shader, wired, &point, |shader, _, score| {
        emit!(shader, "{highest} = {};", scalar::binary(BinaryOp::Max, Ty::F32, &highest, score));
    });
    let is_masked =
        shader.snapshot(&format!("{safe} && (bitcast<u32>({highest}) << 1u) >= 0xff000000u"));
    let [total, sum] = ["0f"; 2].map(|start| shader.variable(start));
    for_each_score(shader, wired, &point, |shader, point, score| {
        let weight = format!("select(exp({score} - {highest}), bitcast<f32>(zero), {is_masked})");
        let weight = shader.snapshot(&weight);
        let value = shader.evaluate(wired, std::slice::from_ref(point), value).remove(0);
        emit!(shader, "{total} += {weight}; {sum} += {weight} * {value};");
    });

    for (attended, _) in kernel.body.iter().filter(|(_, inst)| **inst == Inst::Attended) {
        shader.give(&mut point, attended, &format!("{sum} / select({total}, 1f, {total} == 0f)"));
    }
    shader.store(wired, &[point], &kernel.stores.iter().collect::<Vec<_>>());
    shader.close();
    div_ceil(&count, threads)
}

/// Loops over the keys of the row at `point`.
fn for_each_score(
    shader: &mut Shader,
    wired: &Wired,
    point: &Point,
    visit: impl FnOnce(&mut Shader, &Point, &str),
) {
    let kernel = &wired.kernel;
    let Form::Attention { query, key, score, .. } = kernel.form else {
        unreachable!("it is not a sweep")
    };
    let open = |shader: &mut Shader, point: &Point, role| {
        let at = shader.open_loop(kernel.extent(role), 1);
        shader.locate(kernel, point, kernel.axes_of(role), &at, 1)
    };
    let mut point = open(shader, point, Role::Key);
    let dot = shader.variable("0f");
    let term = [open(shader, &point, Role::Depth)];
    let [query, key] = [query, key].map(|factor| shader.evaluate(wired, &term, factor).remove(0));
    emit!(shader, "{dot} += {query} * {key};");
    shader.close();
    for (product, _) in kernel.body.iter().filter(|(_, inst)| matches!(inst, Inst::Product(_))) {
        shader.give(&mut point, product, &dot);
    }
    let score = shader.evaluate(wired, std::slice::from_ref(&point), score).remove(0);
    visit(shader, &point, &score);
    shader.close();
}
