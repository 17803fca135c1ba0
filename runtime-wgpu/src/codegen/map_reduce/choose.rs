//! The few schedules that are worth timing for a kernel, the most promising first.

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Axis, Kernel, Role};

use super::traffic::{Traffic, nominal};
use super::{Map, MapReduce, Reduce, Scan, Slide, Window, fit_lanes, scan, scatter};
use crate::codegen::Capabilities;
use crate::codegen::wgsl::Prepared;

/// Below this many positions a launch's own cost hides any difference between schedules.
const SMALL_POSITIONS: u64 = 1 << 16;

/// The most instructions to unroll a body into. Building a pipeline takes time in proportion, and
/// a loop that is far longer runs at two thirds of the speed.
const MAX_INSTRUCTIONS: usize = 4096;

/// The most elements of a row that one thread keeps in registers.
const MAX_HELD: u32 = 36;

/// A row of `f32` that is shorter than this does not fill a cache line.
const SHORT_ROW: u64 = 32;

/// An operand that is shared within a tile saves traffic only if it outgrows the nearest cache.
const NEAR_CACHE_BYTES: f64 = 128e3;

/// A thread gets through this many updates of a scatter in the time that more passes would take.
const FEW_UPDATES: u64 = 64;

/// Atomic additions seldom wait for each other if they are spread over this many totals.
const SPREAD_TOTALS: u64 = 1 << 15;

struct Chooser<'a> {
    kernel: &'a Kernel,
    sizes: &'a Sizes,
    caps: &'a Capabilities,
    traffic: Traffic<'a>,
    /// The most points to compute the body at, in one trip.
    max_points: u32,
}

pub(super) fn candidates(kernel: &Kernel, sizes: &Sizes, caps: &Capabilities) -> Vec<MapReduce> {
    let chooser = Chooser::new(kernel, sizes, caps);
    let mut schedules = if !kernel.axes_of(Role::Serial).is_empty() {
        chooser.serial()
    } else if kernel.axes_of(Role::Reduced).is_empty() {
        chooser.maps()
    } else if chooser.is_interleaved() {
        chooser.interleaved()
    } else if chooser.is_columnar() {
        [chooser.windows(), chooser.columns(1)].concat()
    } else {
        chooser.rows()
    };
    let positions = [Role::Parallel, Role::Reduced, Role::Serial].map(|role| chooser.count(role));
    if positions.into_iter().fold(1, u64::saturating_mul) < SMALL_POSITIONS {
        schedules.truncate(1);
    }
    let mut distinct = Vec::new();
    for schedule in schedules {
        if !distinct.contains(&schedule) {
            distinct.push(schedule);
        }
    }
    distinct
}

/// The schedule of one pass for a map-reduce that a single workgroup of `threads` is to run.
pub(crate) fn within_one_workgroup(
    kernel: &Kernel,
    threads: u32,
    caps: &Capabilities,
) -> MapReduce {
    // A kernel is this small only where its named sizes are.
    let mut sizes = Sizes::default();
    kernel.axes.iter().flat_map(|axis| axis.size.names()).for_each(|name| sizes.set(name, 1));
    let chooser = Chooser::new(kernel, &sizes, caps);
    let rows = chooser.count(Role::Parallel);
    let wide = |role, count: u64| chooser.lanes(role).min(floor_power(count / u64::from(threads)));
    if kernel.axes_of(Role::Reduced).is_empty() {
        let narrowest = kernel.outputs.iter().map(|output| output.dtype.size()).min().unwrap_or(4);
        let lanes = wide(Role::Parallel, rows).max(4 / narrowest as u32);
        return MapReduce::Map(Map { lanes, ..Map::PLAIN });
    }
    let (columns, length) = (chooser.is_columnar(), chooser.count(Role::Reduced));
    let lanes = wide(if columns { Role::Parallel } else { Role::Reduced }, rows * length);
    let (spread, lanes) = if columns { (lanes, 1) } else { (1, lanes) };
    let steps = length / u64::from(lanes);
    let along =
        (threads / ceil_power(rows / u64::from(spread)).min(threads)).min(ceil_power(steps));
    let unroll = ceil_power(steps.div_ceil(along.into())).min(4);
    MapReduce::Reduce(Reduce {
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
    fn new(kernel: &'a Kernel, sizes: &'a Sizes, caps: &'a Capabilities) -> Self {
        let instructions = Prepared::new(kernel.clone(), caps).kernel.body.len();
        let max_points = floor_power((MAX_INSTRUCTIONS / instructions.max(1)) as u64);
        Self { kernel, sizes, caps, traffic: Traffic::of(kernel), max_points }
    }

    fn number(&self, dim: &Dim) -> u64 {
        dim.evaluate(self.sizes).unwrap_or_else(|| nominal(dim)).max(1) as u64
    }

    fn count(&self, role: Role) -> u64 {
        self.number(&self.kernel.extent(role))
    }

    fn innermost(&self, role: Role) -> Option<Axis> {
        self.kernel.axes_of(role).iter().next_back()
    }

    /// The lanes for wide accesses along the innermost axis of `role`.
    fn lanes(&self, role: Role) -> u32 {
        let wanted = self.traffic.lanes(self.innermost(role)).min(self.max_points);
        fit_lanes(self.kernel, self.kernel.axes_of(role), wanted)
    }

    /// Whether neighbours in memory are at different parallel positions.
    fn is_columnar(&self) -> bool {
        let near = |role| self.traffic.contiguous_bytes(self.innermost(role));
        near(Role::Parallel) > near(Role::Reduced).max(near(Role::Serial))
    }

    /// Whether a row is made of short runs, with those of the next rows between them in memory. The
    /// groups of a channels-last value lie so.
    fn is_interleaved(&self) -> bool {
        let [Some(run), Some(row)] =
            [Role::Reduced, Role::Parallel].map(|role| self.innermost(role))
        else {
            return false;
        };
        let length = self.number(&self.kernel.axes[run.0].size);
        length <= SHORT_ROW
            && length * SHORT_ROW <= self.count(Role::Reduced)
            && self.traffic.has_strides([(run, 1), (row, length as i64)])
    }

    fn is_short(&self, axis: Axis) -> bool {
        self.number(&self.kernel.axes[axis.0].size) < SHORT_ROW
    }

    fn maps(&self) -> Vec<MapReduce> {
        let lanes = self.lanes(Role::Parallel);
        let tiles = self.count(Role::Parallel) / u64::from(lanes);
        let depth = |wanted: u32| {
            wanted
                .min((self.max_points / lanes).max(1))
                .min(floor_power(tiles * 4 / self.caps.busy_threads()))
        };
        let flat = Map { lanes, repeats: depth((4 / lanes).max(1)), ..Map::PLAIN };
        let rows = |rows| Map { lanes, rows: depth(rows), ..Map::PLAIN };
        let shared = self.traffic.second_axis().map(|axis| self.traffic.shared_bytes(axis));
        let maps = if let Some(transposed) = self.traffic.transposed_axis() {
            // A workgroup's row is 128 bytes of `f32` either way.
            let tile = Map {
                lanes: lanes.min(8),
                rows: 4.min(self.max_points),
                width: (32 / lanes).max(8),
                repeats: 1,
            };
            // Along a short side, most of the tile's threads would be idle.
            if self.innermost(Role::Parallel).is_some_and(|axis| self.is_short(axis)) {
                vec![flat, rows(4), tile]
            } else if self.is_short(transposed) {
                vec![rows(4), flat, tile]
            } else if lanes < 4 {
                vec![tile, Map { rows: 2 * tile.rows, ..tile }]
            } else {
                vec![tile, Map { width: 4, ..tile }]
            }
        } else if shared.is_some_and(|bytes| bytes >= self.count(Role::Parallel) as f64) {
            vec![rows(4), rows(if lanes < 4 { 8 } else { 2 }), flat]
        } else if shared.is_some_and(|bytes| lanes < 4 || bytes > NEAR_CACHE_BYTES) {
            vec![flat, rows(if lanes < 4 { 8 } else { 4 })]
        } else {
            vec![flat]
        };
        maps.into_iter().map(MapReduce::Map).collect()
    }

    /// Whether the kernel goes over its reduced axes more than once.
    fn revisits(&self) -> bool {
        let (reduced, dependence) = (self.kernel.axes_of(Role::Reduced), self.kernel.dependence());
        self.kernel.stages().into_iter().any(|stage| stage > 1)
            || self.kernel.stores.iter().any(|store| store.index.axes(&dependence).meets(reduced))
    }

    /// The steps for one trip of a thread that has `steps` of `points` each, and whether that is all.
    fn unroll(&self, steps: u64, points: u32) -> (u32, bool) {
        let (all, is_known) =
            (ceil_power(steps), self.kernel.extent(Role::Reduced).known().is_some());
        if is_known && steps * u64::from(points) <= MAX_HELD.min(self.max_points).into() {
            return (all.min(32), steps <= 32);
        }
        (all.min((16.min(self.max_points) / points).clamp(1, 4)), false)
    }

    fn rows(&self) -> Vec<MapReduce> {
        let (threads, most) = (self.caps.threads(), self.caps.max_threads);
        let (lanes, rows) = (self.lanes(Role::Reduced), self.count(Role::Parallel));
        let length = self.count(Role::Reduced);
        let steps = length.div_ceil(lanes.into());
        let is_short_sum = length < SHORT_ROW && !self.revisits();
        let shares = |axis| {
            self.traffic.is_shared_along(axis)
                || (is_short_sum && self.traffic.is_half_shared_along(axis))
        };
        let is_shared = rows >= 1024 && self.innermost(Role::Parallel).is_some_and(shares);
        let spread = if is_shared { self.max_points.min(4) } else { 1 };
        let teams = rows / u64::from(spread);
        let unroll = |along: u32| self.unroll(steps.div_ceil(along.into()), lanes * spread);
        let schedule = |along: u32| Reduce {
            along,
            spread,
            lanes,
            unroll: unroll(along).0,
            ..Reduce::plain((threads / along).max(1))
        };

        // About 16 elements a thread, or as few as 3 if that gives a team 128 bytes at a time, and
        // fewer still while the device would be idle.
        let filling = ceil_power(2 * self.caps.busy_threads() / teams);
        let wanted = ceil_power(length / 16).max((32 / lanes.min(8)).min(floor_power(length / 3)));
        let mut along = if is_shared { filling } else { wanted.max(filling) };
        along = along.min(ceil_power(steps)).min(threads);
        // A row that is not in registers should at least stay in the cache, so few may be under way.
        let rereads = self.revisits() && !is_shared;
        if rereads && !unroll(along).1 && along == threads {
            along =
                if unroll(2 * along).1 || steps <= 8192 { 2 * along } else { 4 * along }.min(most);
        }
        let mut schedules = vec![schedule(along)];
        schedules
            .extend((along > 1 && (!rereads || unroll(along / 2).1)).then(|| schedule(along / 2)));
        schedules
            .extend((2 * along <= most && u64::from(along) < steps).then(|| schedule(2 * along)));
        if along > 1 && self.caps.subgroup_size.is_some() {
            schedules.push(Reduce { shuffles: false, ..schedule(along) });
        }
        self.with_splits(
            schedules,
            Reduce { unroll: schedule(1).unroll.min(4), ..schedule(threads) },
            teams,
            steps,
        )
    }

    /// Such rows are read as columns are, unless a workgroup can keep one in its registers.
    fn interleaved(&self) -> Vec<MapReduce> {
        let mut both = [self.columns(self.lanes(Role::Reduced)), self.rows()];
        if self.count(Role::Reduced) <= u64::from(MAX_HELD * self.caps.max_threads) {
            both.reverse();
        }
        both.into_iter().flat_map(|own| own.into_iter().take(2)).collect()
    }

    /// None unless the kernel has a window that slides, and enough places to keep the device busy.
    fn windows(&self) -> Vec<MapReduce> {
        let Some(slide) = Slide::of(self.kernel) else { return Vec::new() };
        let lanes = self.lanes(Role::Parallel).min(4);
        let spare = self.count(Role::Parallel) * 4 / (u64::from(lanes) * self.caps.busy_threads());
        let most = (self.max_points / (lanes * slide.taps)).min(floor_power(spare));
        // The places are shared out evenly.
        let window = |most: u32| {
            let places = slide.places.div_ceil(slide.places.div_ceil(most));
            MapReduce::Window(Window { lanes, places })
        };
        [8, 4]
            .map(|places| most.min(places))
            .into_iter()
            .filter(|&most| most > 1)
            .map(window)
            .collect()
    }

    /// Each team takes `lanes` of its row at a time.
    fn columns(&self, lanes: u32) -> Vec<MapReduce> {
        let threads = self.caps.threads();
        let widest =
            if lanes == 1 { 8 } else { self.traffic.lanes(self.innermost(Role::Reduced)) / lanes };
        let spread = self.lanes(Role::Parallel).min(widest.max(1));
        let teams = self.count(Role::Parallel).div_ceil(spread.into());
        let steps = self.count(Role::Reduced) / u64::from(lanes);
        let schedule = |across: u32| {
            let across =
                across.min(ceil_power(teams)).max(threads / ceil_power(steps).min(threads));
            let along = threads / across;
            let (unroll, _) = self.unroll(steps.div_ceil(along.into()), spread * lanes);
            Reduce { along, columns: true, spread, lanes, unroll, ..Reduce::plain(across) }
        };
        // The widest workgroup that still fills the device, but at least two memory sectors.
        let across = floor_power(teams * u64::from(threads) / self.caps.busy_threads())
            .clamp((16 / (spread * lanes)).max(1), threads);
        let schedules = vec![schedule(across), schedule((4 * across).min(threads))];
        // Teams that are not neighbours in memory gain nothing from sharing a workgroup.
        let inner = self
            .innermost(Role::Parallel)
            .map_or(1, |axis| self.number(&self.kernel.axes[axis.0].size));
        let whole = schedule(ceil_power(inner / u64::from(spread)).min(32));
        self.with_splits(schedules, Reduce { unroll: whole.unroll.min(4), ..whole }, teams, steps)
    }

    /// `schedules`, with splits of `whole` if they would leave much of the device idle for long.
    fn with_splits(
        &self,
        schedules: Vec<Reduce>,
        whole: Reduce,
        teams: u64,
        steps: u64,
    ) -> Vec<MapReduce> {
        let threads = teams.next_multiple_of(whole.across.into()) * u64::from(whole.along);
        let trips = steps / u64::from(whole.along * whole.unroll);
        let chunks =
            floor_power(2 * self.caps.busy_threads() / threads).min(floor_power(trips)).min(1024);
        let own_trips = steps / u64::from(schedules[0].along * schedules[0].unroll);
        let schedules = schedules.into_iter().map(MapReduce::Reduce);
        let splits = [chunks, chunks / 2].map(|chunks| MapReduce::Split(whole, chunks));
        match own_trips {
            _ if chunks < 4 => schedules.collect(),
            0..4 => schedules.collect(),
            4..16 => schedules.take(2).chain([splits[0]]).collect(),
            16..128 => splits.into_iter().chain(schedules.take(1)).collect(),
            _ => splits.into(),
        }
    }

    /// `spare` is how many threads each parallel position may have.
    fn scatters(&self, spare: u32) -> Vec<MapReduce> {
        let Some(scatter) = self.kernel.as_scatter() else { return vec![MapReduce::Scatter(1)] };
        let (updates, targets) = (self.count(Role::Serial), self.number(&scatter.targets));
        let owners = spare.min(floor_power(targets.min(updates / 4))).min(4096);
        let mut schedules =
            vec![MapReduce::Scatter(owners), MapReduce::Scatter((owners / 8).max(1))];
        if updates <= FEW_UPDATES {
            return schedules;
        }
        schedules.insert(0, MapReduce::SortedScatter);
        if scatter::adds_integers_or_f32(self.kernel) && targets <= 8 * updates {
            let (width, crowding) = (self.count(Role::Parallel), updates / targets);
            let copies = floor_power((SPREAD_TOTALS / (targets * width)).min(crowding / 16));
            // Sorting costs little beside wide rows, unless one thread is left with a long sum.
            let place = usize::from(width >= SHORT_ROW && crowding < FEW_UPDATES);
            schedules.insert(place, MapReduce::AtomicScatter(copies));
        }
        schedules
    }

    fn serial(&self) -> Vec<MapReduce> {
        let (rows, length) = (self.count(Role::Parallel), self.count(Role::Serial));
        let spare = floor_power(self.caps.busy_threads() / rows);
        if scan::running(self.kernel).is_none() {
            return self.scatters(spare);
        }
        let lanes = fit_lanes(self.kernel, self.kernel.axes_of(Role::Serial), 4);
        let steps = length / u64::from(lanes);
        let is_wide = self.is_columnar() && rows >= 32;
        let along =
            if is_wide { 1 } else { ceil_power(steps).min(spare.clamp(32, self.caps.threads())) };
        let chunks = (spare / along).max(1).min(floor_power(steps / u64::from(along) / 8));
        let chunks = if chunks < 4 { 1 } else { chunks.min(if is_wide { 128 } else { 1024 }) };
        vec![MapReduce::Scan(Scan { along, lanes, chunks })]
    }
}

/// The greatest power of two up to `number`, at least 1.
fn floor_power(number: u64) -> u32 {
    1 << number.clamp(1, 1 << 30).ilog2()
}

fn ceil_power(number: u64) -> u32 {
    number.clamp(1, 1 << 30).next_power_of_two() as u32
}
