//! The few plans that are worth timing for a kernel, the most promising first.

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Kernel, Role};

use super::traffic::{Traffic, nominal};
use super::{Map, Plan, Reduce, Scan, fit_lanes, scan, serial};
use crate::caps::Caps;

/// About the threads that keep a large GPU's memory busy.
const BUSY_THREADS: u64 = 1 << 17;

/// Below this many positions a launch's own cost hides any difference between plans.
const SMALL_POSITIONS: u64 = 1 << 16;

/// The most instructions to unroll a body into. Building a pipeline takes time in proportion.
const MAX_INSTRUCTIONS: usize = 4096;

/// The most elements of a row that one thread keeps in registers.
const MAX_HELD: u32 = 32;

/// An operand that is shared within a tile saves traffic only if it outgrows the nearest cache.
const NEAR_CACHE_BYTES: f64 = 128e3;

struct Chooser<'a> {
    kernel: &'a Kernel,
    sizes: &'a Sizes,
    caps: &'a Caps,
    traffic: Traffic<'a>,
    /// The most points to compute the body at, in one trip.
    max_points: u32,
}

pub(super) fn plans(kernel: &Kernel, sizes: &Sizes, caps: &Caps) -> Vec<Plan> {
    let chooser = Chooser::new(kernel, sizes, caps);
    let mut plans = if !kernel.axes_of(Role::Serial).is_empty() {
        chooser.serial()
    } else if kernel.axes_of(Role::Reduced).is_empty() {
        chooser.maps()
    } else if chooser.is_columnar() {
        chooser.columns()
    } else {
        chooser.rows()
    };
    let positions = [Role::Parallel, Role::Reduced, Role::Serial].map(|role| chooser.count(role));
    if positions.into_iter().fold(1, u64::saturating_mul) < SMALL_POSITIONS {
        plans.truncate(1);
    }
    let mut seen = Vec::new();
    plans.retain(|plan| {
        !seen.contains(plan) && {
            seen.push(*plan);
            true
        }
    });
    plans
}

/// The plan of one pass for a sweep that a single workgroup of `threads` is to run.
pub(crate) fn within_one_workgroup(kernel: &Kernel, threads: u32, caps: &Caps) -> Plan {
    let sizes = Sizes::default();
    let chooser = Chooser::new(kernel, &sizes, caps);
    let rows = chooser.count(Role::Parallel);
    let wide = |role, count: u64| chooser.lanes(role).min(floor_power(count / u64::from(threads)));
    if kernel.axes_of(Role::Reduced).is_empty() {
        let narrowest = kernel.outputs.iter().map(|output| output.dtype.size()).min().unwrap_or(4);
        let lanes = wide(Role::Parallel, rows).max(4 / narrowest as u32);
        return Plan::Map(Map { lanes, ..Map::PLAIN });
    }
    let (columns, length) = (chooser.is_columnar(), chooser.count(Role::Reduced));
    let lanes = wide(if columns { Role::Parallel } else { Role::Reduced }, rows * length);
    let (spread, lanes) = if columns { (lanes, 1) } else { (1, lanes) };
    let steps = length / u64::from(lanes);
    let along =
        (threads / ceil_power(rows / u64::from(spread)).min(threads)).min(ceil_power(steps));
    let unroll = ceil_power(steps.div_ceil(along.into())).min(4);
    Plan::Reduce(Reduce {
        along,
        across: threads / along,
        columns,
        spread,
        lanes,
        unroll,
        shuffles: true,
    })
}

impl<'a> Chooser<'a> {
    fn new(kernel: &'a Kernel, sizes: &'a Sizes, caps: &'a Caps) -> Self {
        let instructions = crate::wgsl::Wired::new(kernel).kernel.body.len();
        let max_points = floor_power((MAX_INSTRUCTIONS / instructions.max(1)) as u64);
        Self { kernel, sizes, caps, traffic: Traffic::of(kernel), max_points }
    }

    fn number(&self, dim: &Dim) -> u64 {
        dim.evaluate(self.sizes).unwrap_or_else(|| nominal(dim)).max(1) as u64
    }

    fn count(&self, role: Role) -> u64 {
        self.number(&self.kernel.extent(role))
    }

    fn innermost(&self, role: Role) -> Option<pleach_kernel::Axis> {
        self.kernel.axes_of(role).iter().next_back()
    }

    /// The lanes for wide accesses along the innermost axis of `role`.
    fn lanes(&self, role: Role) -> u32 {
        let wanted = self.traffic.lanes(self.innermost(role)).min(self.max_points.max(4));
        fit_lanes(self.kernel, self.kernel.axes_of(role), wanted)
    }

    /// Whether neighbours in memory are at different parallel positions.
    fn is_columnar(&self) -> bool {
        let near = |role| self.traffic.contiguous_bytes(self.innermost(role));
        near(Role::Parallel) > near(Role::Reduced).max(near(Role::Serial))
    }

    fn maps(&self) -> Vec<Plan> {
        let lanes = self.lanes(Role::Parallel);
        let tiles = self.count(Role::Parallel) / u64::from(lanes);
        let depth = |wanted: u32| {
            wanted.min((self.max_points / lanes).max(1)).min(floor_power(tiles * 4 / BUSY_THREADS))
        };
        let flat = Map { lanes, repeats: depth((4 / lanes).max(1)), ..Map::PLAIN };
        let maps = match (self.traffic.transposed_axis(), self.traffic.second_axis()) {
            (Some(_), _) => {
                let tile =
                    Map { lanes: lanes.min(8), rows: 4.min(self.max_points), width: 8, repeats: 1 };
                vec![tile, Map { rows: 2 * tile.rows, width: 16, ..tile }, flat]
            }
            (_, Some(axis)) if self.traffic.shared_bytes(axis) > NEAR_CACHE_BYTES => {
                let rows = |rows| Map { lanes, rows: depth(rows), ..Map::PLAIN };
                vec![rows(4), rows(if lanes < 4 { 8 } else { 2 }), flat]
            }
            _ => vec![flat, Map { repeats: depth(2 * flat.repeats), ..flat }],
        };
        maps.into_iter().map(Plan::Map).collect()
    }

    fn rows(&self) -> Vec<Plan> {
        let (threads, most) = (self.caps.threads(), self.caps.max_threads());
        let (lanes, rows) = (self.lanes(Role::Reduced), self.count(Role::Parallel));
        let steps = self.count(Role::Reduced).div_ceil(lanes.into());
        let is_shared =
            self.innermost(Role::Parallel).is_some_and(|axis| self.traffic.is_shared_along(axis));
        let spread = fit_lanes(
            self.kernel,
            self.kernel.axes_of(Role::Parallel),
            if is_shared && rows >= 1024 { 4 } else { 1 },
        );
        let teams = rows / u64::from(spread);
        let stages = self.kernel.stages().into_iter().max().unwrap_or(0);
        let revisits = stages > 1
            || self.kernel.stores.iter().any(|store| {
                store
                    .index
                    .axes(&self.kernel.dependence())
                    .meets(self.kernel.axes_of(Role::Reduced))
            });
        let holds = |along: u32| {
            let points = ceil_power(steps.div_ceil(along.into())).saturating_mul(lanes * spread);
            self.kernel.extent(Role::Reduced).known().is_some()
                && points <= MAX_HELD.min(self.max_points)
        };
        let plan = |along: u32| {
            let trip = ceil_power(steps.div_ceil(along.into()));
            let looped = (16.min(self.max_points) / (lanes * spread)).clamp(1, 4);
            let unroll = if holds(along) { trip } else { trip.min(looped) };
            Reduce {
                along,
                across: (threads / along).max(1),
                columns: false,
                spread,
                lanes,
                unroll,
                shuffles: true,
            }
        };

        // About 16 elements a thread, but fewer while that leaves the device idle.
        let filling = ceil_power(BUSY_THREADS / teams).min(ceil_power(steps));
        let wanted = ceil_power(steps * u64::from(lanes) / 16)
            .max(ceil_power(steps).min(32 / lanes.min(8)))
            .max(filling);
        let mut along = if is_shared { filling.min(threads) } else { wanted.min(threads) };
        if revisits && !holds(along) {
            along = [2 * along, 4 * along]
                .into_iter()
                .find(|&along| along <= most && holds(along))
                .unwrap_or(along);
        }
        let mut plans = vec![plan(along), plan((along / 2).max(1))];
        plans.extend((2 * along <= most && u64::from(along) < steps).then(|| plan(2 * along)));
        plans.extend(
            (along > 1 && self.caps.subgroups.is_some())
                .then(|| Reduce { shuffles: false, ..plan(along) }),
        );
        self.with_splits(
            plans,
            Reduce { unroll: plan(1).unroll.min(4), ..plan(threads) },
            teams,
            steps,
        )
    }

    fn columns(&self) -> Vec<Plan> {
        let (threads, spread) = (self.caps.threads(), self.lanes(Role::Parallel).min(8));
        let (teams, steps) =
            (self.count(Role::Parallel).div_ceil(spread.into()), self.count(Role::Reduced));
        let plan = |across: u32| {
            let across =
                across.min(ceil_power(teams)).max(threads / ceil_power(steps).min(threads));
            let along = threads / across;
            let unroll = ceil_power(steps.div_ceil(along.into()))
                .min((self.max_points / spread).clamp(1, 4));
            Reduce { along, across, columns: true, spread, lanes: 1, unroll, shuffles: true }
        };
        // The widest workgroup that still fills the device, but at least one full memory sector.
        let across = floor_power(teams * u64::from(threads) / BUSY_THREADS)
            .clamp((16 / spread).max(2), threads);
        self.with_splits(
            vec![plan(across), plan((4 * across).min(threads))],
            plan(32),
            teams,
            steps,
        )
    }

    /// `plans`, after splits of `whole` if they would leave much of the device idle for long.
    fn with_splits(&self, plans: Vec<Reduce>, whole: Reduce, teams: u64, steps: u64) -> Vec<Plan> {
        let threads = teams.next_multiple_of(whole.across.into()) * u64::from(whole.along);
        let trips = steps / u64::from(whole.along * whole.unroll);
        let chunks = floor_power(2 * BUSY_THREADS / threads).min(floor_power(trips)).min(1024);
        let own_trips = steps / u64::from(plans[0].along * plans[0].unroll);
        let mut plans: Vec<_> = plans.into_iter().map(Plan::Reduce).collect();
        if chunks >= 4 && own_trips >= 8 {
            let splits = [Plan::Split(whole, chunks), Plan::Split(whole, chunks / 2)];
            plans = if own_trips >= 32 {
                [&splits, &plans[..1]].concat()
            } else {
                [&plans[..2], &splits[..1]].concat()
            };
        }
        plans
    }

    fn serial(&self) -> Vec<Plan> {
        let (rows, length) = (self.count(Role::Parallel), self.count(Role::Serial));
        let spare = floor_power(BUSY_THREADS / rows);
        if scan::running(self.kernel).is_none() {
            let owners = spare.min(floor_power(length / 4)).min(4096);
            let owners = if serial::target(self.kernel).is_some() { owners } else { 1 };
            return vec![Plan::Scatter(owners), Plan::Scatter((owners / 8).max(1))];
        }
        let lanes = fit_lanes(self.kernel, self.kernel.axes_of(Role::Serial), 4);
        let steps = length / u64::from(lanes);
        let is_wide = self.is_columnar() && rows >= 32;
        let along =
            if is_wide { 1 } else { ceil_power(steps).min(spare.clamp(32, self.caps.threads())) };
        let chunks = (spare / along).max(1).min(floor_power(steps / u64::from(along) / 8));
        let chunks = if chunks < 4 { 1 } else { chunks.min(if is_wide { 128 } else { 1024 }) };
        [chunks, (chunks / 4).max(1)].map(|chunks| Plan::Scan(Scan { along, lanes, chunks })).into()
    }
}

/// The greatest power of two up to `number`, at least 1.
fn floor_power(number: u64) -> u32 {
    1 << number.clamp(1, 1 << 30).ilog2()
}

fn ceil_power(number: u64) -> u32 {
    number.clamp(1, 1 << 30).next_power_of_two() as u32
}
