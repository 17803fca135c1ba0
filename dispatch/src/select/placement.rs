//! Placement: a device for each region, so that kernels and transfers together take least.
//!
//! Regions run in one order, so a placement is a path through that order, and dynamic programming
//! finds the cheapest. A change of device is charged for every value that is alive at that point.
//! That is exact for a chain, and errs towards staying where some of those values need not move.

use pleach_fusion::flow::{Flow, Region, Wire, bytes_of};
use pleach_graph::Sizes;
use pleach_plan::Device;
use smallvec::SmallVec;

use crate::Residence;

/// The time to move `bytes` between two devices, where `None` is the host.
pub(super) fn transfer_ns(bytes: f64, from: Option<&Device>, to: Option<&Device>) -> f64 {
    let rates =
        |device: Option<&Device>| device.filter(|device| !device.is_cpu()).map(Device::rates);
    if from == to {
        return 0.0;
    }
    let down = rates(from).map_or(0.0, |rates| rates.round_trip_ns + bytes / rates.download_gbps);
    down + rates(to).map_or(0.0, |rates| bytes / rates.upload_gbps)
}

/// For each region, a position in `devices`. `run_ns(region, device)` is infinite where it cannot run.
pub(super) fn place(
    regions: &Flow<Region>,
    devices: &[Device],
    residence: &Residence,
    sizes: &Sizes,
    run_ns: impl Fn(usize, usize) -> f64,
) -> Vec<usize> {
    let Traffic { alive, arriving, leaving } = Traffic::of(regions, sizes);
    let home = |input: usize| {
        let (_, position) = residence.on_gpus.iter().find(|(own, _)| *own == input)?;
        devices.iter().find(|device| device.position() == *position)
    };
    let mut totals = vec![0.0; devices.len()];
    let mut came_from: Vec<SmallVec<[usize; 4]>> = Vec::with_capacity(regions.nodes.len());
    for region in 0..regions.nodes.len() {
        let best = devices.iter().enumerate().map(|(to, device)| {
            let ways = devices.iter().enumerate().map(|(from, previous)| {
                (from, totals[from] + transfer_ns(alive[region], Some(previous), Some(device)))
            });
            let (from, so_far) = ways.min_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
            let arrivals = arriving[region]
                .iter()
                .filter(|_| !residence.inputs_stay)
                .map(|&(input, bytes)| transfer_ns(bytes, home(input), Some(device)));
            let departures = leaving[region].iter().filter(|_| !residence.outputs_stay);
            let departures = departures.map(|&bytes| transfer_ns(bytes, Some(device), None));
            (from, so_far + arrivals.chain(departures).sum::<f64>() + run_ns(region, to))
        });
        let (from, next): (SmallVec<_>, Vec<f64>) = best.unzip();
        came_from.push(from);
        totals = next;
    }
    let mut device =
        (0..devices.len()).min_by(|&a, &b| totals[a].total_cmp(&totals[b])).unwrap_or(0);
    let backwards = came_from.iter().rev().map(|from| {
        let previous = from[device];
        std::mem::replace(&mut device, previous)
    });
    let mut path: Vec<usize> = backwards.collect();
    path.reverse();
    path
}

/// Bytes that may have to move, by region.
struct Traffic {
    /// Those that earlier regions made or read, and that this or a later one reads.
    alive: Vec<f64>,
    /// The inputs that it is the first to read.
    arriving: Vec<Vec<(usize, f64)>>,
    /// The results that it makes.
    leaving: Vec<Vec<f64>>,
}

impl Traffic {
    fn of(regions: &Flow<Region>, sizes: &Sizes) -> Self {
        let count = regions.nodes.len();
        let (mut arriving, mut leaving) = (vec![Vec::new(); count], vec![Vec::new(); count]);
        // For each value: its bytes, and the first and last regions that have it.
        let mut made: Vec<(f64, usize, usize)> = Vec::new();
        let mut inputs = rustc_hash::FxHashMap::default();
        for (position, region) in regions.nodes.iter().enumerate() {
            for (wire, ty) in region.inputs.iter().zip(region.work.signature.input_types()) {
                match *wire {
                    Wire::Made(value) => made[value].2 = position,
                    Wire::Input(input) => {
                        let span = inputs.entry(input).or_insert_with(|| {
                            arriving[position].push((input, bytes_of(ty, sizes)));
                            (bytes_of(ty, sizes), position, position)
                        });
                        span.2 = position;
                    }
                    Wire::Constant(_) => {}
                }
            }
            made.extend(
                region
                    .work
                    .signature
                    .output_types()
                    .map(|ty| (bytes_of(ty, sizes), position, position)),
            );
        }
        for wire in &regions.results {
            if let Wire::Made(value) = *wire {
                leaving[made[value].1].push(made[value].0);
            }
        }
        let mut alive = vec![0.0; count + 1];
        for &(bytes, first, last) in made.iter().chain(inputs.values()) {
            alive[first + 1] += bytes;
            alive[last + 1] -= bytes;
        }
        (1..=count).for_each(|region| alive[region] += alive[region - 1]);
        Self { alive, arriving, leaving }
    }
}
