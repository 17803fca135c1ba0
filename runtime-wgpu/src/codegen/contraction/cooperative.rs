//! The product on matrix units.
//!
//! At each step the workgroup puts a panel of each operand in its memory as `f16`s, and each
//! subgroup multiplies its fragments of them while the next two are on their way.

use pleach_kernel::{Kernel, Role};

use super::operands;
use super::range_guard::RangeGuard;
use crate::codegen::program::ShaderPass;
use crate::codegen::tiles::{
    FRAGMENT, Format, Frame, HalfPanel, Loader, NO_SUMS, Panel, QUAD_BYTES, SUBGROUP, Side, Span,
    Spill, Spot, Tile, declare_memory, multiply_add, new_sums, span, synchronize,
};
use crate::codegen::wgsl::{Prepared, Shader, emit};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cooperative {
    pub format: Format,
    pub tile: Tile,
    /// The subgroups that share out the rows, and the columns.
    pub down: u32,
    pub across: u32,
}

impl Cooperative {
    pub fn threads(&self) -> u32 {
        self.down * self.across * SUBGROUP
    }

    pub fn memory_bytes(&self, kernel: &Kernel) -> u32 {
        let guard =
            if self.format == Format::Half { 0 } else { RangeGuard::memory_bytes(self.tile) };
        self.halves(kernel)[1].end() * HalfPanel::QUAD_BYTES
            + self.down * self.across * self.spill().quads() * QUAD_BYTES
            + guard
    }

    fn halves(&self, kernel: &Kernel) -> [HalfPanel; 2] {
        let halves = |value, role, size, start| {
            let panel = Panel::new(kernel, value, (role, size), (Role::Depth, self.tile.depth));
            HalfPanel::new(panel, self.format, start)
        };
        let [left, right] = operands(kernel);
        let left = halves(left, Role::Row, self.tile.rows, 0);
        [left, halves(right, Role::Column, self.tile.columns, left.end())]
    }

    /// The spills of all subgroups together are 128 columns wide at most.
    fn spill(&self) -> Spill {
        let columns = (128 / (self.down * self.across)).clamp(FRAGMENT, 2 * FRAGMENT);
        Spill { rows: FRAGMENT, columns: columns.min(self.tile.columns / self.across) }
    }

    pub fn generate(&self, prepared: &Prepared) -> ShaderPass {
        let Self { format, tile, down, across } = *self;
        let shader = &mut Shader::new(prepared, self.threads());
        let halves = self.halves(&prepared.kernel);
        declare_memory(shader, format, halves[1].end(), down * across * self.spill().quads());
        let frame = Frame::new(shader, tile);
        let (rows, columns) = (tile.rows / down, tile.columns / across);
        let firsts = [
            shader.bind(format!("subgroup_id / {across}u * {rows}u")),
            shader.bind(format!("subgroup_id % {across}u * {columns}u")),
        ];
        let sums = new_sums(shader, rows / FRAGMENT, columns / FRAGMENT, NO_SUMS);
        let loaders = halves.map(|halves| Loader::new(shader, halves));
        let guard = RangeGuard::new(shader, tile, &loaders);

        let fetch = |shader: &mut Shader, depth: &Span| {
            for (loader, outer) in loaders.iter().zip([&frame.rows, &frame.columns]) {
                loader.fetch(shader, &frame.origin, [outer, depth]);
            }
        };
        let put = |shader: &mut Shader| {
            guard.iter().for_each(|guard| guard.observe(shader));
            loaders.iter().for_each(|loader| loader.put(shader));
        };

        // The scales are guessed from the first panels. If later ones do not fit, the sum starts anew.
        let attempt = guard.is_some().then(|| shader.open_loop(2, 1));
        frame.fetch_first(shader, fetch);
        if let (Some(guard), Some(attempt)) = (&guard, &attempt) {
            shader.open(&format!("if {attempt} == 0u"));
            loaders.iter().for_each(|loader| loader.observe(shader));
            guard.guess(shader);
            shader.close();
            sums.iter().flatten().for_each(|sums| emit!(shader, "{sums} = {NO_SUMS};"));
        }
        frame.pipeline(shader, put, fetch, |shader, _| {
            // NVIDIA's compiler unrolls the innermost loop around a product eight times, which makes
            // it five times as slow to build and no faster to run. So that loop runs once.
            shader.open_loop(1, 1);
            self.multiply(shader, &halves, &firsts, &sums);
            shader.close();
        });
        if let Some(guard) = &guard {
            guard.accept_or_adjust(shader);
            shader.close();
        }

        self.store(shader, &frame, guard.as_ref(), &firsts, &sums);
        shader.finish(frame.groups)
    }

    /// Adds the product of the panels to `sums`, which start at the row and column `firsts`.
    fn multiply(
        &self,
        shader: &mut Shader,
        halves: &[HalfPanel; 2],
        firsts: &[String; 2],
        sums: &[Vec<String>],
    ) {
        let [left, right] = [0, 1].map(|side| halves[side].position(shader, &firsts[side], "0u"));
        // Split planes are summed a few steps at a time, to share the additions that follow.
        let (steps, planes) = (self.tile.depth / FRAGMENT, self.format.planes());
        for first in (0..steps).step_by(planes as usize) {
            let steps = || first..steps.min(first + planes);
            let load = |column| halves[1].load(shader, Side::Right, &right, column, steps());
            let rights: Vec<_> = (0..sums[0].len() as u32).map(load).collect();
            for (row, sums) in (0..).zip(sums) {
                let lefts = halves[0].load(shader, Side::Left, &left, row, steps());
                for (sums, rights) in sums.iter().zip(&rights) {
                    multiply_add(shader, sums, &lefts, rights);
                }
            }
        }
    }

    /// Does the epilogue a spill at a time, in a loop, so that it is compiled only once.
    fn store(
        &self,
        shader: &mut Shader,
        frame: &Frame,
        guard: Option<&RangeGuard>,
        firsts: &[String; 2],
        sums: &[Vec<String>],
    ) {
        let spill = self.spill();
        let rounds: Vec<_> =
            sums.iter().flat_map(|row| row.chunks((spill.columns / FRAGMENT) as usize)).collect();
        let per_row = rounds.len() / sums.len();
        let round = shader.open_loop(rounds.len(), 1);
        shader.open(&format!("switch {round}"));
        for (case, fragments) in rounds.iter().enumerate() {
            shader.open(&if case == 0 { "default".to_owned() } else { format!("case {case}u") });
            (0..).zip(*fragments).for_each(|(column, sums)| spill.put(shader, 0, column, sums));
            shader.close();
        }
        shader.close();
        synchronize(shader);
        let row = format!("{} + {round} / {per_row}u * {FRAGMENT}u", firsts[0]);
        let column = format!("{} + {round} % {per_row}u * {}u", firsts[1], spill.columns);
        let results = self.results(shader, frame, guard, [&row, &column]);
        span::store(shader, &results, &shader.kernel().stores);
        synchronize(shader);
        shader.close();
    }

    /// This thread's share of the sums in the spill, which start at the row and column `firsts`.
    fn results(
        &self,
        shader: &mut Shader,
        frame: &Frame,
        guard: Option<&RangeGuard>,
        firsts: [&str; 2],
    ) -> Vec<Spot> {
        let spill = self.spill();
        let quads = spill.columns / 4;
        let column = format!("subgroup_invocation_id % {quads}u * 4u");
        let mut results = Vec::new();
        for first in (0..spill.rows).step_by((SUBGROUP / quads) as usize) {
            let row = format!("subgroup_invocation_id / {quads}u + {first}u");
            let at = spill.position(shader, &row, &column);
            let mut quad = shader.snapshot(&format!("pool[{at}]"));
            let [row, column] = [(firsts[0], &row), (firsts[1], &column)]
                .map(|(first, own)| shader.bind(format!("{first} + {own}")));
            if let Some(guard) = guard {
                quad = guard.settle(shader, frame, [&row, &column], &quad);
            }
            results.extend(frame.results(shader, &row, &column, &quad));
        }
        results
    }
}
