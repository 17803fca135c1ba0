//! The register-tiled product, which needs no optional feature.
//!
//! At each step the workgroup puts a panel of each operand in its memory, and multiplies them while
//! the next two are on their way. A small tile has too few results to keep a workgroup busy, so its
//! threads form *slices* that share out the depth.

use pleach_kernel::{Kernel, Role};

use super::operands;
use crate::codegen::program::ShaderPass;
use crate::codegen::tiles::{
    BlockedSums, Frame, Panel, QUAD_BYTES, Share, SharedPanel, Span, Tile, declare_pool, multiply,
    quad,
};
use crate::codegen::wgsl::{Prepared, Shader, emit};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tiled {
    pub tile: Tile,
    /// The threads of a slice that share out the rows, and the columns.
    pub down: u32,
    pub across: u32,
    pub slices: u32,
}

impl Tiled {
    pub fn threads(&self) -> u32 {
        self.down * self.across * self.slices
    }

    pub fn memory_bytes(&self, kernel: &Kernel) -> u32 {
        let copies = if self.slices > 1 { self.slices } else { 0 };
        let results = copies * self.tile.rows * self.tile.columns / 4;
        self.staged(kernel)[1].end().max(results) * QUAD_BYTES
    }

    fn staged(&self, kernel: &Kernel) -> [SharedPanel; 2] {
        let ([left, right], depth) = (operands(kernel), (Role::Depth, self.tile.depth));
        let left = Panel::new(kernel, left, (Role::Row, self.tile.rows), depth);
        let right = Panel::new(kernel, right, (Role::Column, self.tile.columns), depth);
        let left = SharedPanel { panel: left, start: 0 };
        [left, SharedPanel { panel: right, start: left.end() }]
    }

    pub fn generate(&self, prepared: &Prepared) -> ShaderPass {
        let Self { tile, down, across, slices } = *self;
        let shader = &mut Shader::new(prepared, self.threads());
        declare_pool(shader, self.memory_bytes(&prepared.kernel) / QUAD_BYTES);
        let frame = Frame::new(shader, tile);
        let at = shader.digits("thread", &[across, down, slices].map(|n| i64::from(n).into()));
        let columns = Share::new(shader, &at[0], across, tile.columns);
        let rows = Share::new(shader, &at[1], down, tile.rows);
        let slice = if slices > 1 { &at[2] } else { "0u" };
        let sums = rows.sums(shader, &columns);
        let blocks = BlockedSums::new(shader, &sums, &frame.length, slices);

        let [left, right] = self.staged(&prepared.kernel);
        let mut held = Vec::new();
        for (staged, outer) in [(left, &frame.rows), (right, &frame.columns)] {
            for piece in staged.panel.pieces(shader) {
                held.push((staged, outer, piece, shader.variable("vec4(0f)")));
            }
        }
        let fetch = |shader: &mut Shader, depth: &Span| {
            for (staged, outer, piece, held) in &held {
                let values = staged.panel.fetch(shader, &frame.origin, [outer, depth], piece);
                emit!(shader, "{held} = {};", quad(&values));
            }
        };

        frame.fetch_first(shader, fetch);
        let put = |shader: &mut Shader, _: &Span| {
            held.iter().for_each(|(staged, _, piece, held)| staged.put_piece(shader, piece, held));
        };
        frame.pipeline(shader, put, fetch, |shader, counter| {
            let quads = tile.depth / 4 / slices;
            let first = format!("{slice} * {quads}u");
            multiply(shader, [(&left, &rows), (&right, &columns)], [&first, &first], quads, &sums);
            blocks.step(shader, &format!("{counter} / {slices}u"));
        });
        blocks.finish(shader);

        if slices == 1 {
            frame.store_sums(shader, [&rows, &columns], &sums);
        } else {
            for (row, quads) in rows.offsets().iter().zip(&sums) {
                let row = format!("({slice} * {}u + {row}) * {}u", tile.rows, tile.columns / 4);
                for (column, quad) in columns.quads.iter().zip(quads) {
                    emit!(shader, "pool[{row} + {column}] = {quad};");
                }
            }
            frame.store_slices(shader, slices);
        }
        shader.finish(frame.groups)
    }
}
