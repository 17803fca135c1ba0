//! The schedules that a search tries in place of one that is offered.

use pleach_graph::Sizes;
use pleach_kernel::{Kernel, Role, Variation, combinations};

use super::{Contraction, Cooperative, Method, Thin, Tiled, weights};
use crate::codegen::tiles::{Format, MAX_PARTS, Tile, extent};
use crate::codegen::{Capabilities, MatrixUnits};

/// `offered`, and others of its method that the device can run.
pub(crate) fn variations(
    kernel: &Kernel,
    sizes: &Sizes,
    offered: Contraction,
    caps: &Capabilities,
) -> Vec<Variation> {
    let kernel = &weights::packed(kernel).0;
    let [rows, columns, depth] = [Role::Row, Role::Column, Role::Depth]
        .map(|role| (extent(kernel, role, sizes).min(1e9) as u32).next_power_of_two().max(32));
    let is_filled = |own: Tile| own.rows <= rows && own.columns <= columns && own.depth <= depth;
    let methods: Vec<Method> = match offered.method {
        Method::Tiled(_) => tiled().filter(|own| is_filled(own.tile)).map(Method::Tiled).collect(),
        Method::Cooperative(own) => {
            let all =
                caps.matrix_units.into_iter().flat_map(|units| cooperative(own.format, units));
            all.filter(|own| is_filled(own.tile)).map(Method::Cooperative).collect()
        }
        Method::Thin(own) => thin(own.rows).map(Method::Thin).collect(),
        Method::Narrow(own) => thin(own.rows).map(Method::Narrow).collect(),
    };
    let parts = (offered.parts / 4).max(1).ilog2()..=(offered.parts * 2).min(MAX_PARTS).ilog2();
    let fitting =
        methods.into_iter().filter(|&method| Contraction { method, parts: 1 }.fits(kernel, caps));
    let others = fitting.flat_map(|method| {
        parts.clone().map(move |power| Contraction { method, parts: 1 << power })
    });
    let variation = |own: Contraction| Variation { numbers: numbers(own), schedule: own.into() };
    [offered].into_iter().chain(others).map(variation).collect()
}

/// Those in which a thread has 16 to 128 sums. Only a small tile has slices.
fn tiled() -> impl Iterator<Item = Tiled> {
    const SIDES: &[u32] = &[16, 32, 64, 128];
    const THREADS: &[u32] = &[4, 8, 16, 32];
    let all = combinations([SIDES, SIDES, &[8, 16, 32, 64], THREADS, THREADS, &[1, 2, 4, 8]]);
    all.filter_map(|[rows, columns, depth, down, across, slices]| {
        let is_shared_out = rows >= 4 * down && columns >= 4 * across && depth >= 4 * slices;
        let is_balanced = (16..=128).contains(&(rows * columns / (down * across)))
            && (64..=256).contains(&(down * across * slices))
            && (slices == 1 || rows * columns <= 1024)
            && (rows + columns) * depth <= 32 * down * across * slices;
        let tile = Tile { rows, columns, depth };
        (is_shared_out && is_balanced).then_some(Tiled { tile, down, across, slices })
    })
}

/// Those in which a subgroup's fragments of sums, and a thread's share of the panels, fit registers.
fn cooperative(format: Format, units: MatrixUnits) -> impl Iterator<Item = Cooperative> {
    const SHARES: &[u32] = &[1, 2, 3, 4, 5, 6, 8];
    const SUBGROUPS: &[u32] = &[1, 2, 4, 8];
    let (most_fragments, most_fetched) = if format == Format::Half { (20, 16) } else { (8, 8) };
    let all = combinations([SHARES, SHARES, &[1, 2, 4, 8], SUBGROUPS, SUBGROUPS]);
    all.filter_map(move |[high, wide, deep, down, across]| {
        let [rows, columns, depth] = [high * down, wide * across, deep].map(|n| n * units.side);
        let is_balanced = (2..=16).contains(&(down * across))
            && high * wide <= most_fragments
            && high.max(wide) <= 4 * high.min(wide)
            && (high * down).max(wide * across) <= 16
            && (high * down + wide * across) * deep <= most_fetched * down * across;
        let tile = Tile { rows, columns, depth };
        is_balanced.then_some(Cooperative { format, tile, down, across })
    })
}

fn thin(rows: u32) -> impl Iterator<Item = Thin> {
    let all = combinations([&[64, 128, 256, 512, 1024], &[1, 2, 4, 8, 16, 32]]);
    all.map(move |[threads, across]| Thin { rows, across, slices: threads / across })
}

fn numbers(Contraction { method, parts }: Contraction) -> Vec<u32> {
    match method {
        Method::Tiled(Tiled { tile, down, across, slices }) => {
            vec![tile.rows, tile.columns, tile.depth, down, across, slices, parts]
        }
        Method::Cooperative(Cooperative { tile, down, across, .. }) => {
            vec![tile.rows, tile.columns, tile.depth, down, across, parts]
        }
        Method::Thin(own) | Method::Narrow(own) => vec![own.across, own.slices, parts],
    }
}
