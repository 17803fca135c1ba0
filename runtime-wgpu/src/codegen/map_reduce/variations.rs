//! The schedules that a search tries in place of one that is offered.

use pleach_graph::Sizes;
use pleach_kernel::{Kernel, Role, Variation, combinations};

use super::traffic::Traffic;
use super::{Map, MapReduce, Reduce, Window, fit_lanes};
use crate::codegen::Capabilities;
use crate::codegen::tiles::extent;

/// A thread computes its body at no more points than this in one trip, unless what is offered does.
const MAX_POINTS: u32 = 32;

/// `offered`, and others of its family.
pub(crate) fn variations(
    kernel: &Kernel,
    sizes: &Sizes,
    offered: MapReduce,
    caps: &Capabilities,
) -> Vec<Variation> {
    let others: Vec<MapReduce> = match offered {
        MapReduce::Map(own) => maps(kernel, own).map(MapReduce::Map).collect(),
        MapReduce::Reduce(own) => {
            reductions(kernel, sizes, own, caps).into_iter().map(MapReduce::Reduce).collect()
        }
        MapReduce::Split(own, chunks) => {
            let counts = [chunks / 4, chunks, chunks * 4].into_iter();
            let counts = counts.filter(|count| (2..=1024).contains(count));
            let each = |own| counts.clone().map(move |count| MapReduce::Split(own, count));
            reductions(kernel, sizes, own, caps).into_iter().flat_map(each).collect()
        }
        MapReduce::Window(_) => combinations([&[1, 2, 4, 8], &[2, 3, 4, 7, 8]])
            .map(|[lanes, places]| MapReduce::Window(Window { lanes, places }))
            .collect(),
        _ => return Vec::new(),
    };
    let variation = |own: MapReduce| Variation { numbers: numbers(own), schedule: own.into() };
    [offered].into_iter().chain(others).map(variation).collect()
}

fn maps(kernel: &Kernel, offered: Map) -> impl Iterator<Item = Map> {
    let has_rows = Traffic::of(kernel).second_axis().is_some();
    let rows: &[u32] = if has_rows { &[1, 2, 4, 8] } else { &[1] };
    let [widths, repeats]: [&[u32]; 2] =
        if offered.width > 1 { [&[4, 8, 16, 32], &[1]] } else { [&[1], &[1, 2, 4]] };
    let widest = fit_lanes(kernel, kernel.axes_of(Role::Parallel), 2 * offered.lanes);
    combinations([&[1, 2, 4, 8, 16], rows, widths, repeats])
        .map(|[lanes, rows, width, repeats]| Map { lanes, rows, width, repeats })
        .filter(move |own| (offered.lanes / 2..=widest).contains(&own.lanes))
        .filter(|own| own.lanes * own.rows * own.repeats <= MAX_POINTS)
}

fn reductions(kernel: &Kernel, sizes: &Sizes, offered: Reduce, caps: &Capabilities) -> Vec<Reduce> {
    let steps = (extent(kernel, Role::Reduced, sizes) / f64::from(offered.lanes)).ceil();
    let points = |own: &Reduce| own.unroll * own.lanes * own.spread;
    let powers = Vec::from_iter((0..=10).map(|power| 1 << power));
    let all = combinations([&[64, 128, 256, 512, 1024], &powers, &[1, 2, 4, 8, 16]]);
    let all = all.filter(|&[threads, along, unroll]| {
        along <= threads && threads <= caps.max_threads && f64::from(along * unroll) < 2.0 * steps
    });
    all.map(|[threads, along, unroll]| Reduce { along, across: threads / along, unroll, ..offered })
        .filter(|own| points(own) <= MAX_POINTS.max(points(&offered)))
        .collect()
}

fn numbers(own: MapReduce) -> Vec<u32> {
    match own {
        MapReduce::Map(own) => vec![own.lanes, own.rows, own.width, own.repeats],
        MapReduce::Reduce(own) => vec![own.along, own.across, own.unroll],
        MapReduce::Split(own, chunks) => vec![own.along, own.across, own.unroll, chunks],
        MapReduce::Window(own) => vec![own.lanes, own.places],
        _ => Vec::new(),
    }
}
