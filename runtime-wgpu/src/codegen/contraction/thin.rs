//! The product of a few rows with a matrix, which runs at the speed of memory.
//!
//! Each element of the matrix is used by one thread only, so it goes straight to a register. The
//! threads form *slices* that share out the depth, and add up their sums at the end.

use pleach_graph::Dim;
use pleach_kernel::{Kernel, Pass, Role, Slot, Store};

use super::dots::Dots;
use super::operands;
use super::planes::{Codes, RUN};
use crate::codegen::Capabilities;
use crate::codegen::program::{ShaderPass, div_ceil};
use crate::codegen::tiles::{
    BlockedSums, Frame, Layout, QUAD_BYTES, Span, Spot, Tile, declare_pool, new_sums, quad, span,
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

    /// The columns and the depth that a thread covers at each step: four of the widest loads, or
    /// four runs of codes.
    pub fn block(kernel: &Kernel) -> (u32, u32) {
        let layout = Self::layout(kernel);
        match layout.along_depth {
            true if layout.dtype.size() == 1 => (4, RUN),
            true => (4, layout.lanes()),
            false => (layout.lanes(), 4),
        }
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
        self.pass(prepared, None)
    }

    fn pass(&self, prepared: &Prepared, dots: Option<&Dots>) -> ShaderPass {
        Shader::write_pass(prepared, self.threads(), |shader| {
            declare_pool(shader, self.memory_bytes(&prepared.kernel) / QUAD_BYTES);
            self.emit(shader, dots)
        })
    }

    /// Writes the product into a shader that has `pool`, and gives its workgroups.
    fn emit(&self, shader: &mut Shader, dots: Option<&Dots>) -> Dim {
        let (Self { rows, across, slices }, kernel) = (*self, shader.kernel());
        let (tile, (columns, depth)) = (self.tile(kernel), Self::block(kernel));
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
        let (steps, first) = (frame.depth(&counter), format!("{slice} * {depth}u"));
        let sides = [(&frame.rows, "0u", rows), (&frame.columns, &*column, columns)];
        if let Some(dots) = dots {
            let [rows, columns] = sides.map(|(outer, offset, count)| {
                let lines = outer.spots(shader, &frame.origin, offset, count).into_iter();
                Vec::from_iter(
                    lines.map(|line| steps.spots(shader, &line.unconditional(), &first, depth)),
                )
            });
            dots.step(shader, [&rows, &columns], &sums);
        } else {
            let steps = steps.spots(shader, &frame.origin, &first, depth);
            multiply_floats(shader, &steps, sides, &sums);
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
        frame.groups
    }
}

/// Adds the terms at `steps` to `sums`. Each side is so many rows or columns, from an offset in a span.
fn multiply_floats(
    shader: &mut Shader,
    steps: &[Spot],
    [rows, columns]: [(&Span, &str, u32); 2],
    sums: &[Vec<String>],
) {
    let [left, right] = operands(shader.kernel());
    let mut read = |value, (outer, offset, count): (&Span, &str, u32)| {
        let mut spots = Vec::new();
        for step in steps {
            let line = outer.spots(shader, step, offset, count).into_iter();
            spots.extend(line.map(|spot| Spot { inside: step.inside.clone(), ..spot }));
        }
        span::evaluate(shader, &spots, value, "0f")
    };
    let (rights, lefts) = (read(right, columns), read(left, rows));
    for (lefts, rights) in lefts.chunks(rows.2 as usize).zip(rights.chunks(columns.2 as usize)) {
        for (left, row) in lefts.iter().zip(sums) {
            for (rights, sum) in rights.chunks(4).zip(row) {
                emit!(shader, "{sum} = fma(vec4({left}), {}, {sum});", quad(rights));
            }
        }
    }
}

/// A kernel with a thin schedule of one pass, which multiplies integers if it can.
#[derive(Clone)]
pub(crate) struct ThinProduct {
    pub kernel: Kernel,
    thin: Thin,
    dots: Option<Dots>,
}

impl ThinProduct {
    /// `codes` are those of its right-hand factor, if that is packed.
    pub(super) fn new(thin: Thin, mut kernel: Kernel, codes: Option<&Codes>) -> Self {
        let (factors, codes) =
            (operands(&kernel), codes.filter(|_| Thin::block(&kernel) == (4, RUN)));
        let dots = codes.and_then(|codes| Dots::of(&mut kernel, factors, codes));
        Self { kernel, thin, dots }
    }

    pub(super) fn generate(self, caps: &Capabilities) -> ShaderPass {
        let Pass { inputs, outputs, .. } = self.kernel.clone().into();
        let (prepared, product) = self.prepare(inputs, outputs, caps);
        product.thin.pass(&prepared, product.dots.as_ref())
    }

    /// Its kernel on these operands, and itself as it can be [written](Self::emit) for that.
    pub fn prepare(
        mut self,
        inputs: Vec<Slot>,
        outputs: Vec<Slot>,
        caps: &Capabilities,
    ) -> (Prepared<'_>, Self) {
        let kernel = self.kernel.clone();
        let mut prepared = Prepared::new(Pass { kernel, inputs, outputs, chunked: false }, caps);
        self.dots.iter_mut().for_each(|dots| dots.take_parts(&mut prepared.kernel));
        (prepared, self)
    }

    /// The same for workgroups of so many `threads`.
    pub fn for_threads(mut self, threads: u32) -> Self {
        let Thin { across, slices, .. } = &mut self.thin;
        if Thin::layout(&self.kernel).along_depth {
            *slices = threads.min(*slices);
            *across = threads / *slices;
        } else {
            *slices = threads / *across;
        }
        self
    }

    /// The same with the schedule of `other`.
    pub fn like(&self, other: &Self) -> Self {
        Self { thin: other.thin, ..self.clone() }
    }

    /// Whether one schedule would give each thread the same results of both.
    pub fn has_results_of(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|Self { kernel, .. }| {
            let axes = kernel.result_axes().iter().map(|axis| (axis, &kernel.axes[axis.0]));
            (Vec::from_iter(axes), Thin::block(kernel).0)
        });
        own == other
    }

    pub fn stores(&self) -> &[Store] {
        let all = &self.kernel.stores;
        self.dots.as_ref().map_or(all, |dots| &all[..dots.stores])
    }

    pub fn groups(&self) -> Dim {
        let (kernel, tile) = (&self.kernel, self.thin.tile(&self.kernel));
        div_ceil(&kernel.extent(Role::Column), tile.columns)
            * div_ceil(&kernel.extent(Role::Row), tile.rows)
            * kernel.extent(Role::Batch)
    }

    pub fn memory_bytes(&self) -> u32 {
        self.thin.memory_bytes(&self.kernel)
    }

    /// Writes it into a shader that has `pool`, and gives its workgroups.
    pub fn emit(&self, shader: &mut Shader) -> Dim {
        self.thin.emit(shader, self.dots.as_ref())
    }
}
