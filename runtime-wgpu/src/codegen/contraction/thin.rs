//! The product of a few rows with a matrix, which runs at the speed of memory.
//!
//! Each element of the matrix is used by one thread only, so it goes straight to a register. The
//! threads form *slices* that share out the depth, and add up their sums at the end.

use pleach_kernel::{Kernel, Role};

use super::operands;
use crate::codegen::program::ShaderPass;
use crate::codegen::tiles::{
    BlockedSums, Frame, Layout, QUAD_BYTES, Span, Tile, declare_pool, new_sums, quad, span,
};
use crate::codegen::wgsl::{Prepared, Shader, emit};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Thin {
    pub rows: u32,
    /// The threads of a slice, which share out the columns.
    pub across: u32,
    pub slices: u32,
}

impl Thin {
    /// The layout of the matrix.
    pub fn layout(kernel: &Kernel) -> Layout {
        Layout::of(kernel, operands(kernel)[1], Role::Column, Role::Depth)
    }

    /// The columns and the depth that a thread covers at each step: four of the widest loads.
    pub fn block(kernel: &Kernel) -> (u32, u32) {
        let layout = Self::layout(kernel);
        if layout.along_depth { (4, layout.lanes()) } else { (layout.lanes(), 4) }
    }

    pub fn tile(&self, kernel: &Kernel) -> Tile {
        let (columns, depth) = Self::block(kernel);
        Tile { rows: self.rows, columns: columns * self.across, depth: depth * self.slices }
    }

    pub fn threads(&self) -> u32 {
        self.across * self.slices
    }

    pub fn memory_bytes(&self, kernel: &Kernel) -> u32 {
        self.slices * self.rows * self.tile(kernel).columns / 4 * QUAD_BYTES
    }

    pub fn generate(&self, prepared: &Prepared) -> ShaderPass {
        let Self { rows, across, slices } = *self;
        let kernel = &prepared.kernel;
        let (tile, (columns, depth)) = (self.tile(kernel), Self::block(kernel));
        let shader = &mut Shader::new(prepared, self.threads());
        declare_pool(shader, self.memory_bytes(kernel) / QUAD_BYTES);
        let frame = Frame::new(shader, tile);
        let (place, slice) = match Self::layout(kernel).along_depth {
            true => (format!("thread / {slices}u"), format!("thread % {slices}u")),
            false => (format!("thread % {across}u"), format!("thread / {across}u")),
        };
        let column = shader.bind(format!("{place} * {columns}u"));
        let sums = new_sums(shader, rows, columns / 4, "vec4(0f)");
        let blocks = BlockedSums::new(shader, &sums, &frame.length, slices);

        let counter = frame.open_depth(shader);
        blocks.step(shader, &format!("{counter} / {slices}u"));
        let steps = frame.depth(&counter);
        let steps = steps.spots(shader, &frame.origin, &format!("{slice} * {depth}u"), depth);
        let mut read = |value, outer: &Span, offset: &str, count| {
            let mut spots = Vec::new();
            for step in &steps {
                let line = outer.spots(shader, step, offset, count).into_iter();
                spots.extend(line.map(|spot| span::Spot { inside: step.inside.clone(), ..spot }));
            }
            span::evaluate(shader, &spots, value, "0f")
        };
        let [left, right] = operands(kernel);
        let rights = read(right, &frame.columns, &column, columns);
        let lefts = read(left, &frame.rows, "0u", rows);
        for (lefts, rights) in lefts.chunks(rows as usize).zip(rights.chunks(columns as usize)) {
            for (left, row) in lefts.iter().zip(&sums) {
                for (rights, sum) in rights.chunks(4).zip(row) {
                    emit!(shader, "{sum} = fma(vec4({left}), {}, {sum});", quad(rights));
                }
            }
        }
        shader.close();
        blocks.finish(shader);

        let per_row = tile.columns / 4;
        let first = shader.bind(format!("{slice} * {}u + {column} / 4u", rows * per_row));
        for (row, quads) in (0..).zip(&sums) {
            for (at, sum) in (row * per_row..).zip(quads) {
                emit!(shader, "pool[{first} + {at}u] = {sum};");
            }
        }
        frame.store_slices(shader, slices);
        shader.finish(frame.groups)
    }
}
