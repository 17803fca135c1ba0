//! Attention with one thread for each result, and one key at a time.

use std::slice::from_ref;

use pleach_kernel::{Inst, Role, Ty};

use super::Operands;
use super::softmax::{self, Row};
use crate::codegen::program::{ShaderPass, div_ceil};
use crate::codegen::tiles::Spot;
use crate::codegen::wgsl::{Point, Prepared, Shader, emit};

pub(super) fn generate(prepared: &Prepared) -> ShaderPass {
    let (kernel, shader) = (&prepared.kernel, &mut Shader::new(prepared, prepared.caps.threads()));
    let Operands { query, key, score, value, .. } = Operands::of(kernel);
    let open_loop = |shader: &mut Shader, from: &Spot, role| {
        let at = shader.open_loop(kernel.extent(role), 1);
        Spot::from(shader.locate(&from.point, kernel.axes_of(role), &at, 1))
    };
    let evaluate = |shader: &mut Shader, spot: &Spot, value| {
        shader.evaluate(from_ref(&spot.point), value).remove(0)
    };
    softmax::declare(shader);
    let (axes, threads) = (kernel.result_axes(), shader.threads);
    let task = shader.bind(format!("group * {threads}u + thread"));
    let end = shader.dim(&kernel.positions(axes));
    shader.open(&format!("if {task} < {end}"));
    let mut result = Spot::from(shader.locate(&Point::origin(kernel), axes, &task, 1));
    let (row, sum) = (Row::new(shader), shader.variable("0f"));

    let mut at_key = open_loop(shader, &result, Role::Key);
    let dot = shader.variable("0f");
    let term = open_loop(shader, &at_key, Role::Depth);
    let [query, key] = [query, key].map(|factor| evaluate(shader, &term, factor));
    emit!(shader, "{dot} += {query} * {key};");
    shader.close();
    at_key.give(shader, &Inst::Product(Ty::F32), &dot);
    let [score, value] = [score, value].map(|own| evaluate(shader, &at_key, own));
    let (shrink, weight) = row.weigh_key(shader, &score, 1);
    emit!(shader, "{sum} = {sum} * {shrink} + {weight} * {value};");
    shader.close();

    let factor = softmax::factor(shader, &row.scaled_total());
    result.give(shader, &Inst::Attended, &format!("{sum} * {factor}"));
    shader.store(&[result.point], &kernel.stores);
    shader.close();
    shader.finish(div_ceil(&kernel.positions(axes), threads))
}
