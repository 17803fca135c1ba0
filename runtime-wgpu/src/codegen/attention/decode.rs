//! Attention for a few queries, which runs at the speed of memory.
//!
//! A workgroup takes one row. For each block of keys, every thread scores one key. The threads then
//! form *slices* that share out the block's values, and add up their sums at the end.

use pleach_kernel::{Inst, Kernel, Role, Ty};

use super::softmax::{self, Row};
use super::{Operands, head_size};
use crate::codegen::map_reduce::in_parts;
use crate::codegen::program::{ShaderPass, ShaderProgram};
use crate::codegen::tiles::{
    Frame, Layout, QUAD_BYTES, Span, Spot, Tile, add_slices, declare_pool, quad, repeat, span,
};
use crate::codegen::wgsl::{Prepared, Shader, emit, float};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Decode {
    pub threads: u32,
    /// The workgroups that share out a row's keys.
    pub parts: u32,
}

impl Decode {
    /// For `pool`, the weights and the exchange of one word.
    pub fn memory_bytes(&self, kernel: &Kernel) -> u32 {
        self.threads.max(depth(kernel).size / 4) * QUAD_BYTES + 2 * 4 * self.threads
    }

    /// `prepared` is `kernel`'s.
    pub fn generate(&self, kernel: &Kernel, prepared: &Prepared) -> ShaderProgram {
        let join = |body: &mut _, parts: &[Vec<_>]| softmax::join_parts(body, kernel, parts);
        let split = (self.parts > 1).then(|| kernel.split_product(self.parts, 3, join));
        in_parts(prepared, split, |first| self.pass(first))
    }

    fn pass(&self, prepared: &Prepared) -> ShaderPass {
        let (kernel, threads) = (&prepared.kernel, self.threads);
        let across = head_size(kernel, Role::Column).div_ceil(4).next_power_of_two().min(threads);
        let shader = &mut Shader::new(prepared, threads);
        let depth = depth(kernel);
        declare_pool(shader, threads.max(depth.size / 4));
        shader.declare(&format!("var<workgroup> weights: array<f32, {threads}>;"));
        softmax::declare(shader);
        let frame = Frame::new(shader, Tile { rows: 1, columns: 4 * across, depth: threads });
        let row = frame.rows.spot(shader, &frame.origin, "0u").unconditional();
        let (state, sums) = (Row::new(shader), shader.variable("vec4(0f)"));
        let column = shader.bind(format!("thread % {across}u * 4u"));
        let columns = frame.columns.spots(shader, &frame.origin, &column, 4);
        stage_query(shader, &row, &depth);

        let counter = frame.open_depth(shader);
        let block = frame.depth(&counter);
        let key = block.spot(shader, &row, "thread");
        let score = score(shader, key, &depth);
        let (shrink, weight) = state.weigh_key(shader, &score, threads);
        emit!(shader, "{sums} *= {shrink};");
        emit!(shader, "workgroupBarrier(); weights[thread] = {weight}; workgroupBarrier();");
        repeat(shader, across, |shader, step| {
            let key = shader.bind(format!("thread / {across}u + {step} * {}u", threads / across));
            let at = |column: &Spot| block.spot(shader, &column.clone().unconditional(), &key);
            let spots: Vec<_> = columns.iter().map(at).collect();
            let values = span::evaluate(shader, &spots, Operands::of(kernel).value, "0f");
            emit!(shader, "{sums} = fma(vec4(weights[{key}]), {}, {sums});", quad(&values));
        });
        shader.close();

        emit!(shader, "workgroupBarrier(); pool[thread] = {sums};");
        add_slices(shader, threads / across, across);
        shader.open(&format!("if thread < {across}u"));
        let total = state.scaled_total();
        if self.parts == 1 {
            let factor = softmax::factor(shader, &total);
            let quad = shader.snapshot(&format!("pool[thread] * {factor}"));
            let results = frame.results(shader, "0u", &column, &quad);
            span::store(shader, &results, &kernel.stores);
        } else {
            let quads = [
                format!("(pool[thread] * softmax_factor({total}, bitcast<f32>(zero)))"),
                format!("vec4({})", state.top),
                format!("vec4({})", state.total),
            ];
            for (quad, store) in quads.iter().zip(kernel.stores.chunks(1)) {
                let results = frame.results(shader, "0u", &column, quad);
                span::store(shader, &results, store);
            }
        }
        shader.close();
        shader.finish(frame.groups)
    }
}

fn key_lanes(kernel: &Kernel) -> u32 {
    Layout::of(kernel, Operands::of(kernel).key, Role::Key, Role::Depth).lanes()
}

/// All of a head, in whole loads.
fn depth(kernel: &Kernel) -> Span {
    Span::new(Role::Depth, "0u", head_size(kernel, Role::Depth).next_multiple_of(key_lanes(kernel)))
}

/// Puts the query at the start of `pool`.
fn stage_query(shader: &mut Shader, row: &Spot, depth: &Span) {
    let at = shader.open_shared_loop(depth.size / 4);
    let spots = depth.spots(shader, row, &format!("{at} * 4u"), 4);
    let query = span::evaluate(shader, &spots, Operands::of(shader.kernel()).query, "0f");
    emit!(shader, "pool[{at}] = {};", quad(&query));
    shader.close();
    shader.line("workgroupBarrier();");
}

/// The score of the query in `pool` for `key`.
fn score(shader: &mut Shader, mut key: Spot, depth: &Span) -> String {
    let (kernel, operands) = (shader.kernel(), Operands::of(shader.kernel()));
    let (sums, from) = (shader.variable("vec4(0f)"), key.clone().unconditional());
    let lanes = key_lanes(kernel);
    repeat(shader, depth.size / lanes, |shader, step| {
        let first = shader.bind(format!("{step} * {lanes}u"));
        let spots = depth.spots(shader, &from, &first, lanes);
        for (at, keys) in span::evaluate(shader, &spots, operands.key, "0f").chunks(4).enumerate() {
            emit!(shader, "{sums} = fma(pool[{first} / 4u + {at}u], {}, {sums});", quad(keys));
        }
    });
    key.give(shader, &Inst::Product(Ty::F32), &format!("softmax_sum({sums})"));
    let nothing = float(f32::NEG_INFINITY);
    span::evaluate(shader, &[key], operands.score, &nothing).swap_remove(0)
}
