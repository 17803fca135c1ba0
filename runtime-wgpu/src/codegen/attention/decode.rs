//! Attention for a few queries, which runs at the speed of memory.
//!
//! A workgroup takes one row. For each block of keys, a few neighbouring threads score each key. The
//! threads then form *slices* that share out the block's values, and add up their sums at the end.

use pleach_graph::ReduceOp;
use pleach_kernel::{Inst, Kernel, Role, Ty};

use super::softmax::{self, Row};
use super::{Operands, head_size};
use crate::codegen::map_reduce::in_parts;
use crate::codegen::program::{ShaderPass, ShaderProgram};
use crate::codegen::tiles::{
    Frame, Layout, QUAD_BYTES, Span, Spot, Tile, add_slices, declare_pool, quad, repeat, span,
};
use crate::codegen::wgsl::{Partial, Prepared, Shader, Team, emit, float};

/// More threads share a key while each has more loads than this, and the workgroup has room.
const LOADS_FOR_A_KEY: u32 = 4;
const MAX_THREADS: u32 = 512;

/// A thread reads its values along with its keys, if they are at most so many quads. A short row then
/// waits for memory only once.
const MAX_QUADS_AHEAD: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Decode {
    /// The keys in a block, and so the fewest threads.
    pub threads: u32,
    /// The workgroups that share out a row's keys.
    pub parts: u32,
}

impl Decode {
    /// For `pool`, the weights and the exchange of one word.
    pub fn memory_bytes(&self) -> u32 {
        self.threads * (QUAD_BYTES + 2 * 4)
    }

    /// The threads that share a key, where `across` of them share a value.
    fn sharers(&self, Prepared { kernel, caps, .. }: &Prepared, across: u32) -> u32 {
        let loads = depth(kernel).size / key_lanes(kernel);
        let suits = |&sharers: &u32| {
            loads.is_multiple_of(sharers)
                && loads >= LOADS_FOR_A_KEY * sharers
                && sharers * self.threads <= MAX_THREADS
                && caps.holds(sharers * self.threads, sharers * self.memory_bytes())
        };
        (1..=across.ilog2()).rev().map(|power| 1 << power).find(suits).unwrap_or(1)
    }

    /// `prepared` is `kernel`'s.
    pub fn generate(&self, kernel: &Kernel, prepared: &Prepared) -> ShaderProgram {
        let join = |body: &mut _, parts: &[Vec<_>]| softmax::join_parts(body, kernel, parts);
        let split = (self.parts > 1).then(|| kernel.split_product(self.parts, 3, join));
        in_parts(prepared, split, |first| self.pass(first))
    }

    fn pass(&self, prepared: &Prepared) -> ShaderPass {
        let (kernel, keys) = (&prepared.kernel, self.threads);
        let across = head_size(kernel, Role::Column).div_ceil(4).next_power_of_two().min(keys);
        let sharers = self.sharers(prepared, across);
        let (threads, steps) = (keys * sharers, across / sharers);
        let shader = &mut Shader::new(prepared, threads);
        declare_pool(shader, threads);
        shader.declare(&format!("var<workgroup> weights: array<f32, {threads}>;"));
        softmax::declare(shader);
        let frame = Frame::new(shader, Tile { rows: 1, columns: 4 * across, depth: keys });
        let row = frame.rows.spot(shader, &frame.origin, "0u").unconditional();
        let (state, sums) = (Row::new(shader), shader.variable("vec4(0f)"));
        let column = shader.bind(format!("thread % {across}u * 4u"));
        let columns = frame.columns.spots(shader, &frame.origin, &column, 4);

        let counter = frame.open_depth(shader);
        let block = frame.depth(&counter);
        // The weight of this thread's key at a step, and its quad of values.
        let term = |shader: &mut Shader, step: &str| {
            let key = shader.bind(format!("thread / {across}u + {step} * {}u", threads / across));
            let at = |column: &Spot| block.spot(shader, &column.clone().unconditional(), &key);
            let spots: Vec<_> = columns.iter().map(at).collect();
            let values = span::evaluate(shader, &spots, Operands::of(kernel).value, "0f");
            format!("vec4(weights[{key} * {sharers}u]), {}", quad(&values))
        };
        let ahead = (steps <= MAX_QUADS_AHEAD)
            .then(|| Vec::from_iter((0..steps).map(|step| term(shader, &format!("{step}u")))));
        let key = block.spot(shader, &row, &format!("thread / {sharers}u"));
        let score = score(shader, key, sharers);
        let (shrink, weight) = state.weigh_key(shader, &score, threads);
        emit!(shader, "{sums} *= {shrink};");
        emit!(shader, "workgroupBarrier(); weights[thread] = {weight}; workgroupBarrier();");
        let add = |shader: &mut Shader, term: &str| emit!(shader, "{sums} = fma({term}, {sums});");
        match ahead {
            Some(terms) => terms.iter().for_each(|term| add(shader, term)),
            None => repeat(shader, steps, |shader, step| {
                let term = term(shader, step);
                add(shader, &term);
            }),
        }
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

/// The score for `key`, in the first of its `sharers`. The others have that of no key.
fn score(shader: &mut Shader, mut key: Spot, sharers: u32) -> String {
    let (kernel, operands) = (shader.kernel(), Operands::of(shader.kernel()));
    let (sums, from) = (shader.variable("vec4(0f)"), key.clone().unconditional());
    let (depth, lanes) = (depth(kernel), key_lanes(kernel));
    repeat(shader, depth.size / lanes / sharers, |shader, step| {
        let first = shader.bind(format!("({step} * {sharers}u + thread % {sharers}u) * {lanes}u"));
        let spots = depth.spots(shader, &from, &first, lanes);
        let [keys, query] =
            [operands.key, operands.query].map(|value| span::evaluate(shader, &spots, value, "0f"));
        for (query, keys) in query.chunks(4).zip(keys.chunks(4)) {
            emit!(shader, "{sums} = fma({}, {}, {sums});", quad(query), quad(keys));
        }
    });
    let value = shader.snapshot(&format!("softmax_sum({sums})"));
    let mut product = [Partial { op: ReduceOp::Sum, ty: Ty::F32, value }];
    shader.combine(Team { size: sharers, stride: 1, shuffles: true }, &mut product);
    key.give(shader, &Inst::Product(Ty::F32), &product[0].value);
    key.inside.extend((sharers > 1).then(|| format!("(thread % {sharers}u == 0u)")));
    let nothing = float(f32::NEG_INFINITY);
    span::evaluate(shader, &[key], operands.score, &nothing).swap_remove(0)
}
