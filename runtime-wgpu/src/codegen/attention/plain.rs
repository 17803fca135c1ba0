//! Attention with one thread for each result, and one key at a time.

use std::slice::from_ref;

use pleach_kernel::{Inst, Role, Ty};

use super::Operands;
use super::softmax::{self, Row, Weighed};
use crate::codegen::capabilities::Capabilities;
use crate::codegen::program::{ShaderPass, div_ceil};
use crate::codegen::tiles::span::Spot;
use crate::codegen::wgsl::{Point, Prepared, Shader, emit};

pub(super) fn generate(prepared: &Prepared, caps: &Capabilities) -> ShaderPass {
    let (kernel, shader) = (&prepared.kernel, &mut Shader::new(caps, caps.threads()));
    let Operands { query, key, score, value, .. } = Operands::of(kernel);
    let open_loop = |shader: &mut Shader, from: &Spot, role| {
        let at = shader.open_loop(kernel.extent(role), 1);
        Spot::from(shader.locate(kernel, &from.point, kernel.axes_of(role), &at, 1))
    };
    let evaluate = |shader: &mut Shader, spot: &Spot, value| {
        shader.evaluate(prepared, from_ref(&spot.point), value).remove(0)
    };
    softmax::declare(shader);
    let (axes, threads) = (kernel.result_axes(), shader.threads);
    let task = shader.bind(format!("group * {threads}u + thread"));
    let end = shader.dim(&kernel.positions(axes));
    shader.open(&format!("if {task} < {end}"));
    let mut result = Spot::from(shader.locate(kernel, &Point::origin(kernel), axes, &task, 1));
    let (row, sum) = (Row::new(shader), shader.variable("0f"));

    let mut at_key = open_loop(shader, &result, Role::Key);
    let dot = shader.variable("0f");
    let term = open_loop(shader, &at_key, Role::Depth);
    let [query, key] = [query, key].map(|factor| evaluate(shader, &term, factor));
    emit!(shader, "{dot} += {query} * {key};");
    shader.close();
    at_key.give(shader, kernel, &Inst::Product(Ty::F32), &dot);
    let [score, value] = [score, value].map(|own| evaluate(shader, &at_key, own));
    let scores = [softmax::alone(shader, &score)];
    let Weighed { shrink, weights } =
        softmax::weigh_block(shader, kernel, from_ref(&row), &scores, 1).remove(0);
    emit!(shader, "{sum} = {sum} * {shrink} + {}.x * {value};", weights[0]);
    shader.close();

    let factor = softmax::factor(shader, kernel, &row.scaled_total());
    result.give(shader, kernel, &Inst::Attended, &format!("{sum} * {factor}"));
    shader.store(prepared, &[result.point], &kernel.stores.iter().collect::<Vec<_>>());
    shader.close();
    shader.finish(div_ceil(&kernel.positions(axes), threads))
}
