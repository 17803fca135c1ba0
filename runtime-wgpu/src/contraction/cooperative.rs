//! The product on matrix units.
//!
//! At each step the workgroup puts a panel of each operand in its memory as `f16`s, and each
//! subgroup multiplies its [fragments](super::fragments) of them while the next two are on their way.

use pleach_kernel::{Kernel, Role};

use super::fragments::{
    FRAGMENT, Feed, Format, Halves, NO_SUMS, SUBGROUP, Side, Tray, declare_memory, multiply_add,
    synchronize,
};
use super::frame::{Frame, Tile};
use super::operands;
use super::panel::Panel;
use super::registers::QUAD_BYTES;
use super::span::{self, Span, Spot};
use super::split::Guard;
use crate::caps::Caps;
use crate::program::Pass;
use crate::wgsl::{Shader, Wired, emit};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Cooperative {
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
        let guard = if self.format == Format::Half { 0 } else { Guard::memory_bytes(self.tile) };
        self.halves(kernel)[1].end() * Halves::QUAD_BYTES
            + self.down * self.across * self.tray().quads() * QUAD_BYTES
            + guard
    }

    fn halves(&self, kernel: &Kernel) -> [Halves; 2] {
        let halves = |value, role, size, start| {
            let panel = Panel::new(kernel, value, (role, size), (Role::Depth, self.tile.depth));
            Halves::new(kernel, panel, [role, Role::Depth], self.format, start)
        };
        let [left, right] = operands(kernel);
        let left = halves(left, Role::Row, self.tile.rows, 0);
        [left, halves(right, Role::Column, self.tile.columns, left.end())]
    }

    /// The trays of all subgroups together are 128 columns wide at most.
    fn tray(&self) -> Tray {
        let columns = (128 / (self.down * self.across)).clamp(FRAGMENT, 2 * FRAGMENT);
        Tray { rows: FRAGMENT, columns: columns.min(self.tile.columns / self.across) }
    }

    pub fn generate(&self, wired: &Wired, caps: &Caps) -> Pass {
        let Self { format, tile, down, across } = *self;
        let mut text = Shader::new(caps, self.threads());
        let shader = &mut text;
        let halves = self.halves(&wired.kernel);
        declare_memory(shader, format, halves[1].end(), down * across * self.tray().quads());
        let frame = Frame::new(shader, wired, tile);
        let (rows, columns) = (tile.rows / down, tile.columns / across);
        let firsts = [
            shader.bind(format!("subgroup_id / {across}u * {rows}u")),
            shader.bind(format!("subgroup_id % {across}u * {columns}u")),
        ];
        let mut row = |_| (0..columns / FRAGMENT).map(|_| shader.variable(NO_SUMS)).collect();
        let sums: Vec<Vec<_>> = (0..rows / FRAGMENT).map(&mut row).collect();
        let feeds = halves.map(|halves| Feed::new(shader, halves));
        let guard = Guard::new(shader, tile, &feeds);

        let fetch = |shader: &mut Shader, depth: &Span| {
            for (feed, outer) in feeds.iter().zip([&frame.rows, &frame.columns]) {
                feed.fetch(shader, wired, &frame.origin, [outer, depth]);
            }
        };
        let put = |shader: &mut Shader| {
            guard.iter().for_each(|guard| guard.observe(shader));
            feeds.iter().for_each(|feed| feed.put(shader));
        };

        // The scales are guessed from the first panels. If later ones do not fit, the sum starts anew.
        let attempt = guard.is_some().then(|| shader.open_loop(2, 1));
        frame.fetch_first(shader, fetch);
        if let (Some(guard), Some(attempt)) = (&guard, &attempt) {
            shader.open(&format!("if {attempt} == 0u"));
            feeds.iter().for_each(|feed| feed.observe(shader));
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
        text.finish(frame.groups)
    }

    /// Adds the product of the panels to `sums`, which start at the row and column `firsts`.
    fn multiply(
        &self,
        shader: &mut Shader,
        halves: &[Halves; 2],
        firsts: &[String; 2],
        sums: &[Vec<String>],
    ) {
        let [left, right] = [0, 1].map(|side| halves[side].position(shader, &firsts[side], "0u"));
        // Split planes are summed a few steps at a time, to share the additions that follow.
        let steps: Vec<_> = (0..self.tile.depth / FRAGMENT).collect();
        for steps in steps.chunks(self.format.planes() as usize) {
            let load = |shader: &mut Shader, halves: &Halves, side, at: &str, outer| -> Vec<_> {
                steps.iter().map(|&step| halves.load(shader, side, at, outer, step)).collect()
            };
            let columns = 0..sums[0].len() as u32;
            let rights: Vec<_> = columns
                .map(|column| load(shader, &halves[1], Side::Right, &right, column))
                .collect();
            for (row, sums) in (0..).zip(sums) {
                let lefts = load(shader, &halves[0], Side::Left, &left, row);
                for (sums, rights) in sums.iter().zip(&rights) {
                    multiply_add(shader, sums, &lefts, rights);
                }
            }
        }
    }

    /// Does the epilogue a tray at a time, in a loop, so that it is compiled only once.
    fn store(
        &self,
        shader: &mut Shader,
        frame: &Frame,
        guard: Option<&Guard>,
        firsts: &[String; 2],
        sums: &[Vec<String>],
    ) {
        let tray = self.tray();
        let servings: Vec<_> =
            sums.iter().flat_map(|row| row.chunks((tray.columns / FRAGMENT) as usize)).collect();
        let per_row = servings.len() / sums.len();
        let serving = shader.open_loop(servings.len(), 1);
        shader.open(&format!("switch {serving}"));
        for (case, fragments) in servings.iter().enumerate() {
            shader.open(&if case == 0 { "default".to_owned() } else { format!("case {case}u") });
            (0..).zip(*fragments).for_each(|(column, sums)| tray.put(shader, 0, column, sums));
            shader.close();
        }
        shader.close();
        synchronize(shader);
        let row = format!("{} + {serving} / {per_row}u * {FRAGMENT}u", firsts[0]);
        let column = format!("{} + {serving} % {per_row}u * {}u", firsts[1], tray.columns);
        let results = self.results(shader, frame, guard, [&row, &column]);
        span::store(shader, frame.wired, &results);
        synchronize(shader);
        shader.close();
    }

    /// This thread's share of the sums in the tray, which start at the row and column `firsts`.
    fn results(
        &self,
        shader: &mut Shader,
        frame: &Frame,
        guard: Option<&Guard>,
        firsts: [&str; 2],
    ) -> Vec<Spot> {
        let tray = self.tray();
        let quads = tray.columns / 4;
        let column = format!("subgroup_invocation_id % {quads}u * 4u");
        let mut results = Vec::new();
        for first in (0..tray.rows).step_by((SUBGROUP / quads) as usize) {
            let row = format!("subgroup_invocation_id / {quads}u + {first}u");
            let at = tray.position(shader, &row, &column);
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
