//! Which schedules are worth a pipeline, by a rough model: the times of one of a GPU's units, and the
//! number of those that the device has. The tuner has the last word.

use std::mem::discriminant;

use pleach_graph::Sizes;
use pleach_kernel::{Kernel, Role};

use super::cooperative::Cooperative;
use super::thin::Thin;
use super::tiled::Tiled;
use super::{Contraction, Method, transposed, types};
use crate::codegen::tiles::{Format, MAX_PARTS, Tile, extent};
use crate::codegen::{Capabilities, MatrixUnits};

/// Each schedule costs a pipeline, which takes far longer to build than to time.
const MAX_CANDIDATES: usize = 3;

/// So many of them may be of one family, in case the model is wrong about that.
const MAX_ALIKE: usize = 2;

/// Many tiles of `f16`s are close, and the model was fitted to one GPU.
const MAX_HALF_CANDIDATES: usize = 4;

/// A schedule that is expected to be this much slower than the best is not offered.
const HOPELESS: f64 = 1.6;

/// Nanoseconds: for a load to arrive, and for one more pass.
const LATENCY: f64 = 600.0;
const PASS: f64 = 3000.0;

/// A shorter sum takes about as long as the launch that would join its parts.
const MIN_SPLIT_DEPTH: f64 = 512.0;

/// Bytes a nanosecond, for each unit.
const BANDWIDTH: f64 = 19.0;

/// The most rows of a thin product, and the most that one workgroup takes.
const MAX_THIN_ROWS: f64 = 8.0;
const THIN_TILE_ROWS: u32 = 4;

/// Matrices up to this size are quicker to read from the cache than to put in workgroup memory.
const MAX_SMALL_SIDE: f64 = 20.0;

/// A tile, its threads or subgroups, and the multiply-adds that one unit does with it in a nanosecond.
type Entry<const N: usize> = ([u32; 3], [u32; N], f64);

const TILED: [Entry<3>; 9] = [
    ([128, 128, 16], [16, 16, 1], 168.0),
    ([128, 64, 16], [16, 8, 1], 163.0),
    ([64, 64, 16], [8, 16, 1], 142.0),
    ([64, 64, 32], [16, 16, 1], 130.0),
    ([128, 16, 16], [32, 4, 1], 70.0),
    ([32, 32, 32], [8, 8, 4], 110.0),
    ([32, 32, 8], [8, 8, 1], 100.0),
    ([16, 64, 32], [4, 16, 2], 105.0),
    ([16, 32, 64], [4, 8, 8], 100.0),
];

/// Tiles of `f16`s in fragments, and their subgroups. Sides other than powers of two let the tiles of
/// a product come out even over the device.
const HALF: [([u32; 3], [u32; 2]); 22] = [
    ([12, 12, 2], [4, 2]),
    ([8, 16, 2], [2, 4]),
    ([8, 12, 2], [2, 4]),
    ([10, 8, 2], [2, 2]),
    ([8, 8, 2], [2, 2]),
    ([8, 8, 4], [2, 4]),
    ([6, 8, 2], [2, 2]),
    ([6, 8, 4], [2, 4]),
    ([8, 6, 2], [2, 2]),
    ([8, 6, 1], [2, 2]),
    ([6, 6, 2], [2, 2]),
    ([4, 10, 2], [2, 2]),
    ([8, 4, 2], [2, 2]),
    ([4, 8, 2], [2, 2]),
    ([6, 4, 2], [2, 2]),
    ([4, 4, 2], [2, 2]),
    ([4, 4, 4], [2, 2]),
    ([2, 4, 4], [2, 2]),
    ([2, 2, 8], [2, 2]),
    ([8, 2, 2], [2, 1]),
    ([4, 2, 2], [2, 1]),
    ([8, 1, 2], [2, 1]),
];

const SPLIT: [Entry<2>; 3] = [
    ([128, 128, 32], [2, 4], 290.0),
    ([128, 64, 32], [4, 2], 240.0),
    ([64, 64, 32], [2, 4], 175.0),
];

/// The terms of a sum that take as long as the start and the epilogue of a tile.
const TILED_EXTRA: f64 = 32.0;
const COOPERATIVE_EXTRA: f64 = 144.0;

/// The size of a product, and the units that share it.
#[derive(Clone, Copy)]
struct Problem {
    batches: f64,
    rows: f64,
    columns: f64,
    depth: f64,
    units: f64,
}

impl Problem {
    fn of(kernel: &Kernel, sizes: &Sizes, caps: &Capabilities) -> Self {
        let [batches, rows, columns, depth] = [Role::Batch, Role::Row, Role::Column, Role::Depth]
            .map(|role| extent(kernel, role, sizes));
        Self { batches, rows, columns, depth, units: caps.compute_units.into() }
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
        if parts == 1 { 0.0 } else { PASS + bytes / (self.units * BANDWIDTH) }
    }

    /// The time in tiles that a unit goes through at `rate`, and that each cost `extra` terms more.
    fn time(&self, tile: Tile, rate: f64, extra: f64, parts: u32) -> f64 {
        let waves = (self.tiles(tile) * f64::from(parts) / self.units).ceil();
        let step = f64::from(tile.rows * tile.columns * tile.depth) / rate;
        let steps = self.steps(tile, parts) + extra / f64::from(tile.depth);
        steps * (waves * step).max(step + LATENCY / 4.0) + self.time_to_join(parts)
    }

    /// The time in tiles of `f16`s on matrix units, fitted to an H200. That goes mostly by the size of
    /// the panels. A unit takes its tiles in *waves* of so many `resident` ones, which cover half of
    /// each other's waits.
    fn time_in_halves(&self, tile: Tile, resident: f64, parts: u32) -> f64 {
        /// Nanoseconds: for an element of a panel, a multiply-add and a result; and the waits of a
        /// step, and of a tile.
        const COSTS: [f64; 5] = [0.048, 6.7e-5, 0.175, 180.0, 540.0];

        let [element, multiply_add, result, step_wait, tile_wait] = COSTS;
        let [rows, columns, depth] = [tile.rows, tile.columns, tile.depth].map(f64::from);
        let steps = self.steps(tile, parts);
        let step = depth * ((rows + columns) * element + rows * columns * multiply_add);
        let (work, waits) = (steps * step + rows * columns * result, steps * step_wait + tile_wait);
        let wave =
            |tiles: f64| (tiles * work).max((tiles + 1.0) / 2.0 * work + waits) * tiles.min(1.0);
        let tiles = (self.tiles(tile) * f64::from(parts) / self.units).ceil();
        (tiles / resident).floor() * wave(resident)
            + wave(tiles % resident)
            + self.time_to_join(parts)
    }
}

/// Whether a tile would be mostly padding.
pub(super) fn is_too_small_for_tiles(kernel: &Kernel, sizes: &Sizes) -> bool {
    let [rows, columns, depth] =
        [Role::Row, Role::Column, Role::Depth].map(|role| extent(kernel, role, sizes));
    let is_thin = |side| side <= MAX_THIN_ROWS;
    let is_small = |side| side <= MAX_SMALL_SIDE;
    depth <= 4.0
        || is_thin(rows.max(columns))
        || (is_small(depth) && (is_thin(columns) || is_small(rows.max(columns))))
}

/// The most promising first.
pub(super) fn candidates(kernel: &Kernel, sizes: &Sizes, caps: &Capabilities) -> Vec<Contraction> {
    let problem = Problem::of(kernel, sizes, caps);
    let mut timed = if problem.rows.min(problem.columns) > MAX_THIN_ROWS {
        in_tiles(kernel, problem, caps)
    } else if problem.rows <= problem.columns {
        thin(kernel, problem, caps, Method::Thin)
    } else {
        let kernel = transposed(kernel);
        thin(&kernel, Problem::of(&kernel, sizes, caps), caps, Method::Narrow)
    };
    timed.retain(|(schedule, _)| schedule.parts == 1 || problem.depth >= MIN_SPLIT_DEPTH);
    timed.retain(|(schedule, _)| schedule.fits(kernel, caps));
    timed.sort_by(|a, b| a.1.total_cmp(&b.1));

    let is_half = matches!(
        timed.first(),
        Some((
            Contraction {
                method: Method::Cooperative(Cooperative { format: Format::Half, .. }),
                ..
            },
            _
        ))
    );
    let [most, most_alike] =
        if is_half { [MAX_HALF_CANDIDATES; 2] } else { [MAX_CANDIDATES, MAX_ALIKE] };
    let mut schedules: Vec<Contraction> = Vec::new();
    let best = timed.first().map_or(0.0, |&(_, time)| time + PASS);
    for (schedule, _) in timed.into_iter().take_while(|&(_, time)| time + PASS <= HOPELESS * best) {
        let is_alike = |method: &Method| discriminant(method) == discriminant(&schedule.method);
        let methods = || schedules.iter().map(|other| other.method);
        if methods().filter(is_alike).count() < most_alike
            && methods().all(|it| it != schedule.method)
        {
            schedules.push(schedule);
        }
    }
    schedules.truncate(if caps.software { 1 } else { most });
    let unshared =
        unshared(problem).filter(|own| has_dear_barriers(caps) && own.fits(kernel, caps));
    unshared.into_iter().chain(schedules).collect()
}

/// A software adapter stops each subgroup in turn at a barrier, and saves its registers.
fn has_dear_barriers(caps: &Capabilities) -> bool {
    caps.software && caps.subgroup_size.is_none_or(|lanes| lanes <= 4)
}

/// A schedule with no barrier in its loop: each thread reads its own operands, over the whole depth.
fn unshared(Problem { rows, columns, depth, .. }: Problem) -> Option<Contraction> {
    const MAX_DEPTH: f64 = 8192.0;
    let across = ((columns.min(64.0) / 4.0) as u32).next_power_of_two().max(4);
    let method = Method::Thin(Thin { rows: 16, across, slices: 1 });
    let suits = rows.min(columns) > MAX_THIN_ROWS && depth <= MAX_DEPTH;
    suits.then_some(Contraction { method, parts: 1 })
}

fn powers_of_two(most: u32) -> impl Iterator<Item = u32> + Clone {
    (0..=most.ilog2()).map(|exponent| 1 << exponent)
}

fn in_tiles(kernel: &Kernel, problem: Problem, caps: &Capabilities) -> Vec<(Contraction, f64)> {
    let mut timed = Vec::new();
    let mut add = |method, tile, rate, extra| {
        let in_parts =
            |parts| (Contraction { method, parts }, problem.time(tile, rate, extra, parts));
        timed.extend(powers_of_two(MAX_PARTS).map(in_parts));
    };
    for ([rows, columns, depth], [down, across, slices], rate) in TILED {
        let tile = Tile { rows, columns, depth };
        add(Method::Tiled(Tiled { tile, down, across, slices }), tile, rate, TILED_EXTRA);
    }
    let Some((format, units)) = Format::offered(types(kernel), caps) else { return timed };
    if format == Format::Half {
        timed.extend(HALF.iter().flat_map(|&(fragments, [down, across])| {
            let [rows, columns, depth] = fragments.map(|count| count * units.side);
            let own = Cooperative { format, tile: Tile { rows, columns, depth }, down, across };
            let (method, resident) = (Method::Cooperative(own), resident(own, kernel, caps, units));
            let time = move |parts| problem.time_in_halves(own.tile, resident, parts);
            powers_of_two(MAX_PARTS).map(move |parts| (Contraction { method, parts }, time(parts)))
        }));
        return timed;
    }
    let gain = if format == Format::Scaled { 1.5 } else { 1.0 };
    for (sides, [down, across], rate) in SPLIT {
        let [rows, columns, depth] = sides.map(|side| side / 16 * units.side);
        let tile = Tile { rows, columns, depth };
        let method = Method::Cooperative(Cooperative { format, tile, down, across });
        add(method, tile, rate * gain, COOPERATIVE_EXTRA);
    }
    timed
}

/// The workgroups that a unit holds at once. Under NVIDIA's driver they have no more memory between
/// them than one may have.
fn resident(own: Cooperative, kernel: &Kernel, caps: &Capabilities, units: MatrixUnits) -> f64 {
    const REGISTERS: u32 = 1 << 16;
    /// Those of a thread, beside its sums and its pieces of the panels.
    const OTHER_REGISTERS: u32 = 56;

    let (Tile { rows, columns, depth }, threads) = (own.tile, units.threads(own.down * own.across));
    let registers = rows * columns + (rows + columns) * depth / 2 + threads * OTHER_REGISTERS;
    (caps.workgroup_bytes / own.memory_bytes(kernel, units))
        .min(REGISTERS / registers)
        .max(1)
        .into()
}

fn thin(
    kernel: &Kernel,
    problem: Problem,
    caps: &Capabilities,
    method: fn(Thin) -> Method,
) -> Vec<(Contraction, f64)> {
    /// The threads that it takes to keep a unit's loads going, and that it holds at once.
    const BUSY_THREADS: f64 = 512.0;
    const RESIDENT_THREADS: f64 = 1024.0;

    let (units, bandwidth) = (f64::from(caps.busy_groups()), problem.units * BANDWIDTH);
    let layout = Thin::layout(kernel);
    let rows = (problem.rows as u32).next_power_of_two().min(THIN_TILE_ROWS);
    let mut timed = Vec::new();
    for threads in [64, 256, 1024] {
        for across in powers_of_two(32) {
            let thin = Thin { rows, across, slices: threads / across };
            let tile = thin.tile(kernel);
            // Short runs of neighbouring bytes waste part of each access.
            let run = if layout.along_depth { thin.slices } else { across };
            let efficiency = [0.3, 0.55, 0.78, 0.98, 0.99, 1.0][run.ilog2().min(5) as usize];
            for parts in powers_of_two(MAX_PARTS) {
                let (groups, steps) =
                    (problem.tiles(tile) * f64::from(parts), problem.steps(tile, parts));
                let all = groups * f64::from(threads);
                let bytes = all * steps * 64.0;
                let share = (groups.min(all / BUSY_THREADS) / units).min(1.0);
                let waits = (steps + 1.0) * (all / RESIDENT_THREADS / units).ceil() * LATENCY;
                let time =
                    (bytes / (bandwidth * efficiency * share.sqrt())).max(waits) + 0.05 * waits;
                timed.push((
                    Contraction { method: method(thin), parts },
                    time + problem.time_to_join(parts),
                ));
            }
        }
    }
    timed
}

#[cfg(test)]
mod tests {
    use pleach_graph::{DType, Graph};

    use super::*;

    #[test]
    fn a_sum_is_split_only_for_a_device_that_its_tiles_leave_idle() {
        let graph = Graph::new();
        let [x, y] = [("x", [256, 4096]), ("y", [4096, 512])];
        let [x, y] = [x, y].map(|(name, shape)| graph.input(name, DType::F32, shape));
        graph.output("product", x.matmul(y));
        let kernel = pleach_fusion::lower(&graph.finish().unwrap()).unwrap().kernel;
        let parts = |compute_units| {
            let (max_threads, workgroup_bytes) = (256, 48 << 10);
            let caps =
                Capabilities { compute_units, max_threads, workgroup_bytes, ..Default::default() };
            candidates(&kernel, &Sizes::default(), &caps)[0].parts
        };
        assert_eq!(parts(8), 1);
        assert!(parts(132) > 1);
    }
}
