//! Attention as two register-tiled products, which needs no optional feature.
//!
//! For each block of keys the workgroup multiplies queries by keys, leaves the weights in its memory,
//! and multiplies those by the values. Operands pass through that memory a *chunk* of the sum at a
//! time, so heads of any width fit.

use pleach_kernel::{Kernel, Role};

use super::softmax::{self, Row};
use super::{Operands, head_size};
use crate::codegen::program::ShaderPass;
use crate::codegen::tiles::{
    Frame, Panel, QUAD_BYTES, Share, SharedPanel, Span, Spot, Tile, declare_pool, multiply, quad,
    repeat,
};
use crate::codegen::wgsl::{Prepared, Shader, emit};

/// Wider values are shared among workgroups, which each compute the scores.
pub(super) const MAX_COLUMNS: u32 = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tiled {
    pub rows: u32,
    pub keys: u32,
    pub chunk: u32,
    /// The threads that share out the rows; and the keys, then the columns.
    pub down: u32,
    pub across: u32,
}

/// The scores are done with before the weights are written, so the two pairs overlap.
struct Memory {
    queries: SharedPanel,
    keys: SharedPanel,
    weights: SharedPanel,
    values: SharedPanel,
}

impl Tiled {
    pub fn threads(&self) -> u32 {
        self.down * self.across
    }

    /// With room for threads to exchange their greatest scores and their totals.
    pub fn memory_bytes(&self, kernel: &Kernel) -> u32 {
        (self.memory(kernel).quads() + self.threads()) * QUAD_BYTES
    }

    fn columns(&self, kernel: &Kernel) -> u32 {
        head_size(kernel, Role::Column).clamp(1, MAX_COLUMNS).next_multiple_of(4 * self.across)
    }

    fn memory(&self, kernel: &Kernel) -> Memory {
        let Operands { query, key, score, value, .. } = Operands::of(kernel);
        let head = head_size(kernel, Role::Depth).next_power_of_two().max(4);
        let depth = (Role::Depth, self.chunk.min(head));
        let staged = |panel, start| SharedPanel { panel, start };
        let queries = staged(Panel::new(kernel, query, (Role::Row, self.rows), depth), 0);
        let keys = staged(Panel::new(kernel, key, (Role::Key, self.keys), depth), queries.end());
        let weights = staged(Panel::computed(score, self.rows, self.keys), 0);
        let columns = (Role::Column, self.columns(kernel));
        let values = Panel::new(kernel, value, columns, (Role::Key, self.chunk.min(self.keys)));
        Memory { queries, keys, weights, values: staged(values, weights.end()) }
    }

    /// `prologue` may have a workgroup return before it has done anything.
    pub fn generate(&self, prepared: &Prepared, prologue: impl FnOnce(&mut Shader)) -> ShaderPass {
        let kernel = &prepared.kernel;
        let shader = &mut Shader::new(prepared, self.threads());
        prologue(shader);
        let memory = self.memory(kernel);
        declare_pool(shader, memory.quads());
        softmax::declare(shader);
        let tile = Tile { rows: self.rows, columns: self.columns(kernel), depth: self.keys };
        let frame = Frame::new(shader, tile);
        let at = shader.digits("thread", &[self.across, self.down].map(|n| i64::from(n).into()));
        let rows = Share::new(shader, &at[1], self.down, tile.rows);
        let keys = Share::new(shader, &at[0], self.across, self.keys);
        let columns = Share::new(shader, &at[0], self.across, tile.columns);
        let states: Vec<_> = rows.offsets().iter().map(|_| Row::new(shader)).collect();
        let sums = rows.sums(shader, &columns);

        let counter = frame.open_depth(shader);
        let block = frame.depth(&counter);
        let products = rows.sums(shader, &keys);
        let chunk = memory.queries.panel.depth;
        let first = shader.open_loop(kernel.extent(Role::Depth), chunk);
        let depth = Span::new(Role::Depth, &first, chunk);
        let panels = [(&memory.queries, [&frame.rows, &depth]), (&memory.keys, [&block, &depth])];
        stage(shader, &frame.origin, &panels);
        let factors = [(&memory.queries, &rows), (&memory.keys, &keys)];
        multiply(shader, factors, ["0u"; 2], chunk / 4, &products);
        shader.close();

        let mut scores = Vec::new();
        for (row, products) in rows.offsets().iter().zip(&products) {
            let row = frame.rows.spot(shader, &frame.origin, row).unconditional();
            let quads = keys.quad_offsets().into_iter().zip(products);
            let own =
                quads.map(|(at, products)| softmax::scores(shader, &row, (&block, &at), products));
            scores.push(own.collect());
        }
        let weighed = softmax::weigh_block(shader, &states, &scores, self.across);
        shader.line("workgroupBarrier();");
        for ((row, sums), weighed) in rows.offsets().iter().zip(&sums).zip(weighed) {
            sums.iter().for_each(|sum| emit!(shader, "{sum} *= {};", weighed.shrink));
            for (at, weights) in keys.quad_offsets().iter().zip(&weighed.weights) {
                shader.line(&memory.weights.put(row, at, weights));
            }
        }

        let chunk = memory.values.panel.depth;
        repeat(shader, self.keys / chunk, |shader, step| {
            let first = shader.bind(format!("{counter} + {step} * {chunk}u"));
            let keys = Span::new(Role::Key, &first, chunk);
            // A whole chunk may lie past the last key, also where the keys are a multiple of it.
            let exists = (!kernel.extent(Role::Key).is_multiple_of(self.keys.into()))
                .then(|| format!("{first} < {}", frame.end));
            shader.when(&[&exists], |shader| {
                stage(shader, &frame.origin, &[(&memory.values, [&frame.columns, &keys])]);
                let factors = [(&memory.weights, &rows), (&memory.values, &columns)];
                let first = format!("{step} * {}u", chunk / 4);
                multiply(shader, factors, [&first, "0u"], chunk / 4, &sums);
            });
        });
        shader.close();

        for (state, sums) in states.iter().zip(&sums) {
            let factor = softmax::factor(shader, &state.scaled_total());
            sums.iter().for_each(|sum| emit!(shader, "{sum} *= {factor};"));
        }
        frame.store_sums(shader, [&rows, &columns], &sums);
        shader.finish(frame.groups)
    }
}

impl Memory {
    fn quads(&self) -> u32 {
        self.keys.end().max(self.values.end())
    }
}

/// Fills `panels`, each from its outer and depth spans, once no thread needs what was there.
fn stage(shader: &mut Shader, from: &Spot, panels: &[(&SharedPanel, [&Span; 2])]) {
    let mut held = Vec::new();
    for &(staged, spans) in panels {
        for piece in staged.panel.pieces(shader) {
            let values = staged.panel.fetch(shader, from, spans, &piece);
            held.push((staged, piece, quad(&values)));
        }
    }
    shader.line("workgroupBarrier();");
    held.iter().for_each(|(staged, piece, quad)| staged.put_piece(shader, piece, quad));
    shader.line("workgroupBarrier();");
}
