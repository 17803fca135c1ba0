//! Maps: each thread computes a small tile of the outputs.
//!
//! The tile is `lanes` along the innermost axis by `rows` along the [second](Traffic::second_axis).
//! Its rows share a stencil's taps or a broadcast operand. In a transpose they are neighbours in the
//! input, so both sides get wide accesses, and the exchange happens in registers.

use pleach_graph::Dim;
use pleach_kernel::{Axis, Role};

use super::fit_lanes;
use super::traffic::Traffic;
use crate::codegen::program::div_ceil;
use crate::codegen::wgsl::{Linear, Point, Shader};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Map {
    pub lanes: u32,
    pub rows: u32,
    /// If over 1, a workgroup is so many threads wide, and covers the second axis with the rest.
    pub width: u32,
    /// The tiles of one thread, a workgroup apart.
    pub repeats: u32,
}

/// A tile's first point, and the conditions under which it is not a repeat of another.
pub(super) struct Tile {
    pub point: Point,
    pub live: [Option<String>; 2],
}

impl Map {
    pub const PLAIN: Self = Self { lanes: 1, rows: 1, width: 1, repeats: 1 };

    pub(super) fn emit(mut self, shader: &mut Shader) -> Dim {
        let kernel = shader.kernel();
        let axes = kernel.axes_of(Role::Parallel);
        let (inner, second) = (axes.iter().next_back(), Traffic::of(kernel).second_axis());
        self.lanes = fit_lanes(kernel, axes, self.lanes);
        if second.is_none() {
            (self.rows, self.width) = (1, 1);
        }
        let (tiles, groups) = self.tiles(shader, second);

        let stores = &kernel.stores;
        let points = |first: &Point, rows| -> Vec<Point> {
            first.lanes(second, rows).iter().flat_map(|row| row.lanes(inner, self.lanes)).collect()
        };
        let ragged =
            second.filter(|axis| !kernel.axes[axis.0].size.is_multiple_of(self.rows.into()));
        if ragged.is_none() && self.repeats > 1 {
            tiles
                .iter()
                .for_each(|tile| shader.precompute(&points(&tile.point, self.rows), stores));
        }
        for Tile { mut point, live: [across, down] } in tiles {
            shader.when(&[&across, &down], |shader| {
                let Some(axis) = ragged else {
                    return shader.store(&points(&point, self.rows), stores);
                };
                let first = shader.sum(&point.coordinates[axis.0]);
                let end = shader.dim(&kernel.axes[axis.0].size);
                shader.open(&format!("if {first} + {}u <= {end}", self.rows));
                shader.store(&points(&point, self.rows), stores);
                shader.close();
                shader.open("else");
                let row = shader.open_range([&first, &end], 1, &i64::from(self.rows).into());
                point.coordinates[axis.0] = Linear::scaled(shader.snapshot(&row), 1);
                shader.store(&points(&point, 1), stores);
                shader.close();
                shader.close();
            });
        }
        groups
    }

    /// This thread's tiles, and the workgroups that cover them all.
    pub(super) fn tiles(self, shader: &mut Shader, second: Option<Axis>) -> (Vec<Tile>, Dim) {
        let (kernel, threads) = (shader.kernel(), shader.threads);
        let axes: Vec<Axis> = kernel.axes_of(Role::Parallel).iter().rev().collect();
        let per_axis = |inner: u32, along_second: u32| -> Vec<u32> {
            let pick = |axis| if Some(axis) == second { along_second } else { 1 };
            axes.iter().map(|&axis| if axis == axes[0] { inner } else { pick(axis) }).collect()
        };
        let steps = per_axis(self.lanes, self.rows);
        let counts: Vec<Dim> = axes
            .iter()
            .zip(&steps)
            .map(|(axis, &step)| div_ceil(&kernel.axes[axis.0].size, step))
            .collect();
        let place = |digits: Vec<String>| {
            let mut point = Point::origin(kernel);
            for ((axis, digit), &step) in axes.iter().zip(digits).zip(&steps) {
                point.coordinates[axis.0] = Linear::scaled(digit, i64::from(step));
            }
            point
        };

        if self.width == 1 {
            let (total, batch): (Dim, _) = (counts.iter().product(), threads * self.repeats);
            let tile = |repeat| {
                let task =
                    shader.bind(format!("group * {batch}u + thread + {}u", repeat * threads));
                let (task, live) = shader.clamp(&task, &total, batch);
                Tile { point: place(shader.digits(&task, &counts)), live: [live, None] }
            };
            return ((0..self.repeats).map(tile).collect(), div_ceil(&total, batch));
        }
        let spans = per_axis(self.width, threads / self.width);
        let blocks: Vec<Dim> =
            counts.iter().zip(&spans).map(|(count, &span)| div_ceil(count, span)).collect();
        let mut digits = shader.digits("group", &blocks);
        let down =
            axes.iter().position(|&axis| Some(axis) == second).expect("a block has two axes");
        let live = [(0, '%'), (down, '/')].map(|(at, part)| {
            let position = shader
                .bind(format!("{} * {}u + thread {part} {}u", digits[at], spans[at], self.width));
            let live;
            (digits[at], live) = shader.clamp(&position, &counts[at], spans[at]);
            live
        });
        (vec![Tile { point: place(digits), live }], blocks.iter().product())
    }
}
