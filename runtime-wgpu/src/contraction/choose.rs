//! Which plans are worth a pipeline, by a rough model of a large GPU. The tuner has the last word.

use pleach_graph::Sizes;
use pleach_kernel::{Kernel, Role};

use super::cooperative::Cooperative;
use super::fragments::Format;
use super::frame::Tile;
use super::parts::MAX_PARTS;
use super::thin::Thin;
use super::tiled::Tiled;
use super::{Method, Plan, precision, transposed};
use crate::caps::Caps;

/// The units that run workgroups side by side.
pub(crate) const UNITS: f64 = 128.0;

/// Each plan costs a pipeline, which takes far longer to build than to time.
const MAX_PLANS: usize = 3;

/// A plan that is expected to be this much slower than the best is not offered.
const HOPELESS: f64 = 1.6;

/// Nanoseconds: for a load to arrive, and for one more pass.
const LATENCY: f64 = 600.0;
const PASS: f64 = 4000.0;

/// Bytes a nanosecond.
const BANDWIDTH: f64 = 2500.0;

/// The most rows of a thin product, and the most that one workgroup takes.
const MAX_THIN_ROWS: f64 = 8.0;
const THIN_TILE_ROWS: u32 = 4;

/// A tile, its threads or subgroups, and the multiply-adds that one unit does with it in a nanosecond.
type Entry = ([u32; 3], [u32; 3], f64);

const TILED: [Entry; 8] = [
    ([128, 128, 16], [16, 16, 1], 155.0),
    ([128, 128, 8], [16, 16, 1], 140.0),
    ([128, 64, 16], [16, 8, 1], 145.0),
    ([64, 64, 16], [8, 8, 1], 125.0),
    ([64, 64, 32], [16, 16, 1], 105.0),
    ([128, 16, 16], [32, 4, 1], 60.0),
    ([32, 32, 32], [8, 8, 4], 80.0),
    ([16, 32, 64], [4, 8, 8], 55.0),
];

const HALF: [Entry; 4] = [
    ([128, 128, 32], [2, 2, 2], 1000.0),
    ([128, 64, 32], [2, 2, 2], 750.0),
    ([64, 64, 64], [2, 2, 1], 550.0),
    ([32, 32, 128], [2, 2, 1], 200.0),
];

const SPLIT: [Entry; 3] = [
    ([128, 128, 32], [2, 4, 1], 330.0),
    ([128, 64, 32], [2, 2, 1], 300.0),
    ([64, 64, 32], [2, 2, 1], 230.0),
];

/// The size of a product.
#[derive(Clone, Copy)]
struct Problem {
    batches: f64,
    rows: f64,
    columns: f64,
    depth: f64,
}

/// The positions over `role`. A name without a size counts as a middling one.
pub(crate) fn extent(kernel: &Kernel, role: Role, sizes: &Sizes) -> f64 {
    let extent = kernel.extent(role).evaluate_with(&mut |name| sizes.get(name).or(Some(128)));
    extent.unwrap_or(1).max(1) as f64
}

impl Problem {
    fn of(kernel: &Kernel, sizes: &Sizes) -> Self {
        let [batches, rows, columns, depth] = [Role::Batch, Role::Row, Role::Column, Role::Depth]
            .map(|role| extent(kernel, role, sizes));
        Self { batches, rows, columns, depth }
    }

    fn tiles(&self, tile: Tile) -> f64 {
        self.batches
            * (self.rows / f64::from(tile.rows)).ceil()
            * (self.columns / f64::from(tile.columns)).ceil()
    }

    fn steps(&self, tile: Tile, parts: u32) -> f64 {
        (self.depth / f64::from(tile.depth * parts)).ceil()
    }

    fn time_to_join(&self, parts: u32) -> f64 {
        let bytes = 8.0 * f64::from(parts) * self.batches * self.rows * self.columns;
        if parts == 1 { 0.0 } else { PASS + bytes / BANDWIDTH }
    }

    /// The time in tiles that a unit goes through at `rate`.
    fn time(&self, tile: Tile, rate: f64, parts: u32) -> f64 {
        let waves = (self.tiles(tile) * f64::from(parts) / UNITS).ceil();
        let step = f64::from(tile.rows * tile.columns * tile.depth) / rate;
        // One more step stands for the epilogue.
        (self.steps(tile, parts) + 1.0) * (waves * step).max(step + LATENCY)
            + self.time_to_join(parts)
    }
}

/// Whether a tile would be mostly padding.
pub(super) fn is_too_small_for_tiles(kernel: &Kernel, sizes: &Sizes) -> bool {
    let Problem { rows, columns, depth, .. } = Problem::of(kernel, sizes);
    depth <= 4.0 || rows.max(columns) <= MAX_THIN_ROWS
}

/// The most promising first.
pub(super) fn plans(kernel: &Kernel, sizes: &Sizes, caps: &Caps) -> Vec<Plan> {
    let problem = Problem::of(kernel, sizes);
    let mut timed = if problem.rows.min(problem.columns) > MAX_THIN_ROWS {
        in_tiles(kernel, problem, caps)
    } else if problem.rows <= problem.columns {
        thin(kernel, problem, Method::Thin)
    } else {
        let kernel = transposed(kernel);
        thin(&kernel, Problem::of(&kernel, sizes), Method::Narrow)
    };
    timed.retain(|(plan, _)| plan.fits(kernel, caps));
    timed.sort_by(|a, b| a.1.total_cmp(&b.1));

    let best = timed.first().map_or(0.0, |&(_, time)| time + PASS);
    let mut plans: Vec<Plan> = Vec::new();
    for (plan, _) in timed.into_iter().take_while(|&(_, time)| time + PASS <= HOPELESS * best) {
        if plans.iter().all(|other| other.method != plan.method) {
            plans.push(plan);
        }
    }
    plans.truncate(if caps.software { 1 } else { MAX_PLANS });
    plans
}

fn powers_of_two(most: u32) -> impl Iterator<Item = u32> + Clone {
    (0..=most.ilog2()).map(|exponent| 1 << exponent)
}

fn in_tiles(kernel: &Kernel, problem: Problem, caps: &Caps) -> Vec<(Plan, f64)> {
    let tile = |[rows, columns, depth]: [u32; 3]| Tile { rows, columns, depth };
    let tiled = TILED.map(|(sizes, [down, across, slices], rate)| {
        (Method::Tiled(Tiled { tile: tile(sizes), down, across, slices }), sizes, rate)
    });
    let cooperative =
        Format::for_precision(precision(kernel), caps).into_iter().flat_map(|format| {
            let (entries, gain) = match format {
                Format::Half => (&HALF[..], 1.0),
                Format::Scaled => (&SPLIT[..], 2.0),
                Format::Split => (&SPLIT[..], 1.0),
            };
            entries.iter().map(move |&(sizes, [down, across, copies], rate)| {
                (
                    Method::Cooperative(Cooperative {
                        format,
                        tile: tile(sizes),
                        down,
                        across,
                        copies,
                    }),
                    sizes,
                    rate * gain,
                )
            })
        });
    let methods = tiled.into_iter().chain(cooperative);
    let in_parts = |(method, sizes, rate)| {
        powers_of_two(MAX_PARTS)
            .map(move |parts| (Plan { method, parts }, problem.time(tile(sizes), rate, parts)))
    };
    methods.flat_map(in_parts).collect()
}

fn thin(kernel: &Kernel, problem: Problem, method: fn(Thin) -> Method) -> Vec<(Plan, f64)> {
    /// The threads that it takes to keep memory busy, and that the device holds at once.
    const BUSY_THREADS: f64 = UNITS * 512.0;
    const RESIDENT_THREADS: f64 = UNITS * 1024.0;

    let grain = Thin::grain(kernel);
    let rows = (problem.rows as u32).next_power_of_two().min(THIN_TILE_ROWS);
    let mut timed = Vec::new();
    for threads in [64, 256, 1024] {
        for across in powers_of_two(32) {
            let thin = Thin { rows, across, slices: threads / across };
            let tile = thin.tile(kernel);
            // Short runs of neighbouring bytes waste part of each access.
            let run = if grain.along_depth { thin.slices } else { across };
            let efficiency = [0.4, 0.7, 0.85, 0.97, 1.0][run.ilog2().min(4) as usize];
            for parts in powers_of_two(MAX_PARTS) {
                let (groups, steps) =
                    (problem.tiles(tile) * f64::from(parts), problem.steps(tile, parts));
                let all = groups * f64::from(threads);
                let bytes = all * steps * 64.0;
                let share = (groups / UNITS).min(all / BUSY_THREADS).min(1.0);
                let waits = (steps + 1.0) * (all / RESIDENT_THREADS).ceil() * LATENCY;
                let time =
                    (bytes / (BANDWIDTH * efficiency * share.sqrt())).max(waits) + 0.05 * waits;
                timed.push((
                    Plan { method: method(thin), parts },
                    time + problem.time_to_join(parts),
                ));
            }
        }
    }
    timed
}
