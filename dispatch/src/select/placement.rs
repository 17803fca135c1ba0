//! Placement: a device for each site, so that kernels and transfers together take least.
//!
//! Sites run in one order, so a placement is a path through that order, and dynamic programming
//! finds the cheapest. A change of device is charged for every value that is alive at that point.
//! That is exact for a chain, and errs towards staying where some of those values need not move.

use pleach_graph::{DeviceKind, Sizes};
use smallvec::SmallVec;

use super::bytes_of;
use crate::Device;
use crate::flow::{Flow, Wire};
use crate::site::Site;

/// Where a run's inputs are, and where its outputs are wanted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Residence {
    /// The inputs that are on a GPU, and the position of each one's device.
    pub(crate) on_gpus: SmallVec<[(usize, usize); 4]>,
    /// Whether the outputs may stay wherever they are made.
    pub(crate) outputs_stay: bool,
    /// Whether the inputs move once, to stay where they are read for many runs.
    pub(crate) inputs_stay: bool,
}

impl Residence {
    /// That of a session's steps.
    pub(crate) fn settled() -> Self {
        Self { outputs_stay: true, inputs_stay: true, ..Self::default() }
    }
}

/// The time to move `bytes` between two devices, where `None` is the host.
pub(super) fn transfer_ns(bytes: f64, from: Option<&Device>, to: Option<&Device>) -> f64 {
    let rates = |device: Option<&Device>| {
        device.filter(|device| device.kind() != DeviceKind::Cpu).map(Device::rates)
    };
    if from == to {
        return 0.0;
    }
    let down = rates(from).map_or(0.0, |rates| rates.round_trip_ns + bytes / rates.download_gbps);
    down + rates(to).map_or(0.0, |rates| bytes / rates.upload_gbps)
}

/// For each site, a position in `devices`. `run_ns(site, device)` is infinite where it cannot run.
pub(super) fn place(
    sites: &Flow<Site>,
    devices: &[Device],
    residence: &Residence,
    sizes: &Sizes,
    run_ns: impl Fn(usize, usize) -> f64,
) -> Vec<usize> {
    let Traffic { alive, arriving, leaving } = Traffic::of(sites, sizes);
    let home = |input: usize| {
        let (_, position) = residence.on_gpus.iter().find(|(own, _)| *own == input)?;
        devices.iter().find(|device| device.position() == *position)
    };
    let mut totals = vec![0.0; devices.len()];
    let mut came_from: Vec<SmallVec<[usize; 4]>> = Vec::with_capacity(sites.steps.len());
    for site in 0..sites.steps.len() {
        let best = devices.iter().enumerate().map(|(to, device)| {
            let ways = devices.iter().enumerate().map(|(from, previous)| {
                (from, totals[from] + transfer_ns(alive[site], Some(previous), Some(device)))
            });
            let (from, so_far) = ways.min_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
            let arrivals = arriving[site]
                .iter()
                .filter(|_| !residence.inputs_stay)
                .map(|&(input, bytes)| transfer_ns(bytes, home(input), Some(device)));
            let departures = leaving[site].iter().filter(|_| !residence.outputs_stay);
            let departures = departures.map(|&bytes| transfer_ns(bytes, Some(device), None));
            (from, so_far + arrivals.chain(departures).sum::<f64>() + run_ns(site, to))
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

/// Bytes that may have to move, by site.
struct Traffic {
    /// Those that earlier sites made or read, and that this or a later one reads.
    alive: Vec<f64>,
    /// The inputs that it is the first to read.
    arriving: Vec<Vec<(usize, f64)>>,
    /// The results that it makes.
    leaving: Vec<Vec<f64>>,
}

impl Traffic {
    fn of(sites: &Flow<Site>, sizes: &Sizes) -> Self {
        let count = sites.steps.len();
        let (mut arriving, mut leaving) = (vec![Vec::new(); count], vec![Vec::new(); count]);
        // For each value: its bytes, and the first and last sites that have it.
        let mut made: Vec<(f64, usize, usize)> = Vec::with_capacity(sites.made());
        let mut inputs = rustc_hash::FxHashMap::default();
        for (position, site) in sites.steps.iter().enumerate() {
            for (wire, ty) in site.inputs.iter().zip(site.work.region.input_types()) {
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
                site.work.region.output_types().map(|ty| (bytes_of(ty, sizes), position, position)),
            );
        }
        for wire in &sites.results {
            if let Wire::Made(value) = *wire {
                leaving[made[value].1].push(made[value].0);
            }
        }
        let mut alive = vec![0.0; count + 1];
        for &(bytes, first, last) in made.iter().chain(inputs.values()) {
            alive[first + 1] += bytes;
            alive[last + 1] -= bytes;
        }
        (1..=count).for_each(|site| alive[site] += alive[site - 1]);
        Self { alive, arriving, leaving }
    }
}
