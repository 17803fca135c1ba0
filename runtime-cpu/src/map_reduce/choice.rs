//! Which plans are worth trying for a kernel, and in what order.

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Axis, AxisSet, Form, Index, Inst, Kernel, Role};

use super::plan::{LoopPlan, lane_axes};
use crate::loop_nest::TUPLE;
use crate::machine::Machine;
use crate::render::{Renderer, unrolling};
use crate::vector_ir::GROUP;

/// A pass that is thought to take less than this runs on the calling thread alone, unless its plan
/// says otherwise.
pub(super) const INLINE_NS: f64 = 6000.0;
/// What a named size is taken to be when it has no value.
const TYPICAL_SIZE: i64 = 256;
/// The most lanes of the evaluator. A few dozen such vectors fit the first cache.
const PORTABLE_LANES: usize = 256;
/// The time of one operation on a machine register.
const OPERATION_NS: f64 = 0.13;
/// The time to move a byte, for a core with the data in its second cache.
const BYTE_NS: f64 = 0.012;
/// What a core is taken to keep in a cache of its own.
const CORE_CACHE_BYTES: usize = 512 << 10;
/// A lane axis that costs this many times as much as the best is not offered.
const HOPELESS: f64 = 2.5;
/// The rows of a chunk of a column reduction: enough to make its partial results few, and few
/// enough that the prefetcher follows each one.
const COLUMN_CHUNK: i64 = 32;
/// The elements of a chunk of a long row.
const ROW_CHUNK: i64 = 8192;
/// Rows that lie in runs no longer than this are read quickest together, in the order of memory.
const SHORT_RUN: i64 = 64;

/// A kernel at given sizes, for estimates.
struct Survey<'a> {
    machine: &'a Machine,
    kernel: &'a Kernel,
    sizes: &'a Sizes,
    dependence: Vec<AxisSet>,
}

/// The plans to offer for `kernel`, the most promising first.
pub(super) fn plans(machine: &Machine, kernel: &Kernel, sizes: &Sizes) -> Vec<LoopPlan> {
    let survey = Survey::new(machine, kernel, sizes);
    let mut plans = Vec::from_iter(survey.interleaved());
    for (rank, whole) in survey.ranked(machine.jit).into_iter().enumerate() {
        let mut shapes = vec![whole.clone()];
        if let Some((split, is_better)) = survey.split(&whole) {
            shapes.insert(usize::from(!is_better), split);
        }
        if let Some(tiled) = survey.tiled(&whole) {
            shapes.insert(0, tiled);
        }
        shapes.iter_mut().for_each(|plan| survey.add_hints(plan));
        let variants = if rank == 0 { survey.variants(&shapes[0]) } else { Vec::new() };
        plans.extend(shapes.into_iter().chain(variants));
    }
    if machine.jit {
        plans.extend(survey.ranked(false).into_iter().take(1));
    }
    plans
}

/// A plan of one pass, chosen without knowing the named sizes.
pub(super) fn plain_plan(machine: &Machine, kernel: &Kernel) -> LoopPlan {
    Survey::new(machine, kernel, &Sizes::default()).ranked(machine.jit).swap_remove(0)
}

/// About how many nanoseconds `plan` takes for each position of `kernel`'s own axes.
pub(super) fn cost_per_position(machine: &Machine, kernel: &Kernel, plan: &LoopPlan) -> f64 {
    let sizes = Sizes::default();
    let survey = Survey::new(machine, kernel, &sizes);
    let is_looped = |axis: &Axis| plan.chunk.is_none() || axis.0 + 1 < kernel.axes.len();
    let axes: AxisSet = (0..kernel.axes.len()).map(Axis).filter(is_looped).collect();
    let bytes = survey.footprint() as f64;
    let positions = survey.count(axes).max(1.0);
    (survey.ns(plan.lane, plan.renderer, axes) / positions)
        + (bytes / positions).min(64.0) * BYTE_NS
}

impl<'a> Survey<'a> {
    fn new(machine: &'a Machine, kernel: &'a Kernel, sizes: &'a Sizes) -> Self {
        Self { machine, kernel, sizes, dependence: kernel.dependence() }
    }

    fn number(&self, dim: &Dim) -> i64 {
        let number = dim.evaluate_with(&mut |name| self.sizes.get(name).or(Some(TYPICAL_SIZE)));
        number.unwrap_or(TYPICAL_SIZE).min(i32::MAX.into())
    }

    fn size(&self, axis: Axis) -> i64 {
        self.number(&self.kernel.axes[axis.0].size).max(1)
    }

    fn count(&self, axes: AxisSet) -> f64 {
        axes.iter().map(|axis| self.size(axis) as f64).product()
    }

    fn all_axes(&self) -> AxisSet {
        self.kernel.axes_of(Role::Parallel) | self.inner_axes()
    }

    fn inner_axes(&self) -> AxisSet {
        self.kernel.axes_of(Role::Reduced) | self.kernel.axes_of(Role::Serial)
    }

    /// A plan of one pass for each promising lane axis, the best first.
    fn ranked(&self, jit: bool) -> Vec<LoopPlan> {
        let lanes: Vec<_> = lane_axes(self.kernel).map(Some).collect();
        let mut costed: Vec<(f64, LoopPlan)> = (lanes.iter().rev().copied())
            .chain(lanes.is_empty().then_some(None))
            .map(|lane| self.plan(lane, jit))
            .map(|plan| (self.ns(plan.lane, plan.renderer, self.all_axes()), plan))
            .collect();
        costed.sort_by(|a, b| a.0.total_cmp(&b.0));
        let best = costed[0].0;
        costed
            .into_iter()
            .take(2)
            .filter(|(ns, _)| *ns <= best * HOPELESS)
            .map(|(_, plan)| plan)
            .collect()
    }

    fn plan(&self, lane: Option<Axis>, jit: bool) -> LoopPlan {
        let renderer =
            if jit { Renderer::Jit } else { Renderer::Portable(self.portable_lanes(lane)) };
        let is_along = lane.is_some_and(|lane| self.inner_axes().contains(lane));
        let family = match self.kernel.form {
            Form::Serial => "serial",
            _ if self.inner_axes().is_empty() => "map",
            _ if is_along => "row",
            _ => "column",
        };
        let mut plan = LoopPlan::new(renderer, family, lane);
        plan.unroll = unrolling(self.machine, self.kernel, renderer);
        // Short rows have too little work of their own to hide the latency of their reductions.
        if self.has_rows(&plan, 4) && renderer == Renderer::Jit {
            let axes = lane.zip(plan.row_axis(self.kernel, None));
            let holds =
                |test: fn(_, _, _) -> bool| axes.is_some_and(|(lane, row)| test(self, lane, row));
            match self.vectors(&plan) {
                _ if holds(Self::rows_share_strided_loads) => (plan.unroll, plan.rows) = (1, 4),
                _ if holds(Self::rows_are_transposed) => (plan.unroll, plan.rows) = (1, 4),
                1 | 2 => (plan.unroll, plan.rows) = (2, plan.unroll),
                3..=8 if is_along => (plan.unroll, plan.rows) = (plan.unroll.div_ceil(2), 2),
                _ if !is_along && holds(Self::rows_share_taps) => {
                    (plan.unroll, plan.rows) = (plan.unroll.div_ceil(2), 2);
                }
                _ => {}
            }
        }
        plan
    }

    /// Whether some costly load is the same for all rows, as when every pair of points is compared.
    fn rows_share_strided_loads(&self, lane: Axis, row: Axis) -> bool {
        let is_strided = |index: &Index| !matches!(self.stride(index, lane), Some(0 | 1));
        // With the lanes outside the row's loop, such a load has left that loop already.
        let is_shared =
            |index: &Index| self.stride(index, row) == Some(0) && !self.inner_axes().contains(row);
        self.accesses().any(|index| is_strided(index) && is_shared(index))
    }

    /// Whether a reduction strides through an operand in which its rows lie side by side. Four rows
    /// are then transposed in registers. A map is [tiled](Self::tiled) instead.
    fn rows_are_transposed(&self, lane: Axis, row: Axis) -> bool {
        let is_transposed = |inst: &Inst| {
            let Inst::Load { input, index, .. } = inst else { return false };
            let stride = index.stride(lane, &self.dependence).and_then(|stride| stride.known());
            self.kernel.inputs[*input].dtype.size() == 4
                && self.stride(index, row) == Some(1)
                && stride.is_some_and(|stride| stride.abs() > *TUPLE.end())
        };
        !self.inner_axes().is_empty()
            && self.kernel.body.iter().any(|(_, inst)| is_transposed(inst))
    }

    /// Whether the inner loops load vectors that are the same for all rows, as a filter's taps are.
    fn rows_share_taps(&self, lane: Axis, row: Axis) -> bool {
        let is_tap = |axes: AxisSet| {
            axes.contains(lane) && axes.meets(self.inner_axes()) && !axes.contains(row)
        };
        self.accesses().any(|index| is_tap(index.axes(&self.dependence)))
    }

    /// The machine registers that the lane axis fills.
    fn vectors(&self, plan: &LoopPlan) -> usize {
        (plan.lane.map_or(1, |lane| self.size(lane)) as usize).div_ceil(self.machine.isa.lanes())
    }

    /// Whether `plan` has an axis from which to take this many `rows` at a time.
    fn has_rows(&self, plan: &LoopPlan, rows: usize) -> bool {
        plan.row_axis(self.kernel, None).is_some_and(|axis| self.size(axis) >= rows as i64)
    }

    /// The bytes of all the operands.
    fn footprint(&self) -> usize {
        let operands = self.kernel.inputs.iter().chain(&self.kernel.outputs);
        operands
            .map(|operand| self.number(&operand.elements).max(0) as usize * operand.dtype.size())
            .sum()
    }

    /// Operands that fit the last cache need no hints, and outputs are best left there for the
    /// kernel that reads them next.
    fn add_hints(&self, plan: &mut LoopPlan) {
        let is_large = 2 * self.footprint() > self.machine.cache_bytes;
        plan.prefetches = is_large && plan.can_prefetch();
        plan.streams = is_large && plan.can_stream(self.kernel);
    }

    /// Plans that differ from `best` in one respect.
    fn variants(&self, best: &LoopPlan) -> Vec<LoopPlan> {
        let (unroll, rows) = (best.unroll, best.rows);
        let shapes = [
            (unroll / 2, rows),
            (unroll * 2, rows),
            (unroll, rows / 2),
            (unroll.div_ceil(2), rows * 2),
        ];
        let fits = |&(unroll, rows): &(usize, usize)| {
            let is_filled = unroll == best.unroll || unroll < self.vectors(best);
            best.renderer == Renderer::Jit
                && unroll * rows > 0
                && is_filled
                && (rows == 1 || self.has_rows(best, rows))
        };
        let shaped = shapes.into_iter().filter(fits).map(|(unroll, rows)| LoopPlan {
            unroll,
            rows,
            ..best.clone()
        });
        let leaves_cores = self.footprint() > CORE_CACHE_BYTES * self.machine.threads;
        let prefetches = !best.prefetches && leaves_cores && best.can_prefetch();
        let other_hints =
            [LoopPlan { streams: false, ..best.clone() }, LoopPlan { prefetches, ..best.clone() }];
        // Near the threshold, only a measurement can say whether threads are worth starting.
        let ns =
            self.ns(best.lane, best.renderer, self.all_axes()) + self.footprint() as f64 * BYTE_NS;
        let is_near = self.machine.threads > 1 && (INLINE_NS / 2.0..4.0 * INLINE_NS).contains(&ns);
        let shared = is_near.then_some(ns < INLINE_NS);
        let others = [LoopPlan { shared, ..best.clone() }].into_iter().chain(other_hints);
        others.filter(|plan| plan != best).chain(shaped).collect()
    }

    /// As many as cover the axis in equal blocks.
    fn portable_lanes(&self, lane: Option<Axis>) -> usize {
        let length = lane.map_or(1, |lane| self.size(lane) as usize);
        length.div_ceil(length.div_ceil(PORTABLE_LANES)).next_multiple_of(GROUP)
    }

    fn accesses(&self) -> impl Iterator<Item = &'a Index> {
        let loads = self.kernel.body.iter().filter_map(|(_, inst)| match inst {
            Inst::Load { index, .. } => Some(index),
            _ => None,
        });
        loads.chain(self.kernel.stores.iter().map(|store| &store.index))
    }

    fn stride(&self, index: &Index, axis: Axis) -> Option<i64> {
        index.stride(axis, &self.dependence).map(|stride| self.number(&stride))
    }

    /// The time of the arithmetic and the accesses over `axes`, on one thread.
    fn ns(&self, lane: Option<Axis>, renderer: Renderer, axes: AxisSet) -> f64 {
        let register = self.machine.isa.lanes() as f64;
        let (lanes, operation) = match renderer {
            Renderer::Jit => (register, 1.0),
            Renderer::Portable(lanes) => (lanes as f64, 25.0 + 2.5 * lanes as f64 / register),
        };
        let mut loops = Vec::from_iter(axes.iter());
        loops.sort_by_key(|&axis| (self.inner_axes().contains(axis), Some(axis) == lane));
        let turns = |axis: &Axis| {
            (self.size(*axis) as f64 / if Some(*axis) == lane { lanes } else { 1.0 }).ceil()
        };
        // A step runs once for each turn of the innermost loop that it varies with.
        let runs = |varies: AxisSet| {
            let depth =
                loops.iter().rposition(|&axis| varies.contains(axis)).map_or(0, |at| at + 1);
            loops[..depth].iter().map(turns).product::<f64>()
        };
        let is_along = lane.is_some_and(|lane| self.inner_axes().contains(lane));
        // Combining the lanes is a chain of shuffles in a register, and one call in the evaluator.
        let fold: f64 = if renderer == Renderer::Jit { 30.0 } else { 3.0 };
        let arithmetic = self.kernel.body.iter().map(|(value, inst)| {
            let varies = self.dependence[value.index()];
            match *inst {
                Inst::Reduce(..) => runs(axes) + if is_along { fold * runs(varies) } else { 0.0 },
                Inst::Running(..) if is_along => 12.0 * runs(varies),
                _ => f64::from(inst.cost()) * runs(varies),
            }
        });
        let accesses = self.accesses().map(|index| {
            let used = lane.map_or(1.0, |lane| lanes.min(self.size(lane) as f64));
            let each = match lane.map_or(Some(0), |lane| self.stride(index, lane)) {
                Some(0 | 1) => 0.0,
                _ if renderer != Renderer::Jit => 12.0 * used,
                Some(-4..=4) => 1.5 * used,
                Some(-16..=16) => 3.0 * used,
                _ => 8.0 * used,
            };
            (operation + each) * runs(index.axes(&self.dependence))
        });
        (arithmetic.sum::<f64>() * operation + accesses.sum::<f64>()) * OPERATION_NS
    }

    /// `whole` in tiles, if its lanes stride through some operand. Several rows of a tile are taken
    /// at once, so that each line of that operand is used up while it is at hand. A short axis,
    /// such as that of a point's coordinates, is taken whole, and its rows share what they can.
    fn tiled(&self, whole: &LoopPlan) -> Option<LoopPlan> {
        let parallel = self.kernel.axes_of(Role::Parallel);
        let lane = whole.lane.filter(|&lane| parallel.contains(lane))?;
        let mut strided = self
            .accesses()
            .filter(|index| self.stride(index, lane).is_some_and(|stride| stride.abs() > 1));
        let axis = strided
            .find_map(|index| parallel.iter().find(|&axis| self.stride(index, axis) == Some(1)))?;
        let (size, is_map) = (self.size(axis), self.inner_axes().is_empty());
        let is_tuple = size <= *TUPLE.end();
        let (unroll, rows) = match whole.renderer {
            _ if !is_tuple && !is_map => return None,
            Renderer::Jit if is_tuple => (whole.unroll.div_ceil(2), size as usize),
            // Four rows are transposed in registers.
            Renderer::Jit => (whole.unroll.div_ceil(2), 4),
            Renderer::Portable(_) => (1, 1),
        };
        let family = if is_map { "transpose" } else { whole.family };
        Some(LoopPlan { tiled: Some(axis), family, unroll, rows, ..whole.clone() })
    }

    /// A split for rows that lie in short runs, side by side, as a norm's groups of channels do.
    fn interleaved(&self) -> Option<LoopPlan> {
        let reduced = Vec::from_iter(self.kernel.axes_of(Role::Reduced).iter());
        let (&[long, short], Some(row)) =
            (&reduced[..], self.kernel.axes_of(Role::Parallel).iter().next_back())
        else {
            return None;
        };
        let (run, width) = (self.size(short), self.size(row) * self.size(short));
        let is_interleaved = |index: &Index| {
            self.stride(index, long) != Some(0)
                && [short, row].map(|axis| self.stride(index, axis)) == [Some(1), Some(run)]
        };
        let chunk = COLUMN_CHUNK.max(2 * ROW_CHUNK / width);
        let pays = run <= SHORT_RUN && self.size(long) >= 2 * chunk;
        (pays && self.machine.jit && self.accesses().any(is_interleaved)).then(|| LoopPlan {
            unroll: unrolling(self.machine, self.kernel, Renderer::Jit),
            chunk: Some((long, chunk)),
            interleaves: true,
            ..LoopPlan::new(Renderer::Jit, "interleaved", Some(short))
        })
    }

    /// `whole` with a reduced axis split, if that may help, and whether it is likely to.
    fn split(&self, whole: &LoopPlan) -> Option<(LoopPlan, bool)> {
        let reduced = self.kernel.axes_of(Role::Reduced);
        let lane = whole.lane?;
        let axis = reduced.iter().find(|&axis| self.size(axis) >= 2 * COLUMN_CHUNK)?;
        let within = self.count(reduced.iter().filter(|&other| other > axis).collect());
        let rows = self.count(self.kernel.axes_of(Role::Parallel));
        let threads = self.machine.threads as f64;
        let (chunk, is_better) = if reduced.contains(lane) {
            let chunk = (ROW_CHUNK as f64 / within).ceil() as i64;
            (rows < 4.0 * threads && threads > 1.0).then_some((chunk, rows < 2.0 * threads))?
        } else {
            let streams = |index: &Index| {
                self.stride(index, lane) == Some(1) && self.stride(index, axis) != Some(0)
            };
            let chunk = COLUMN_CHUNK.max(2 * ROW_CHUNK / self.size(lane) / within as i64);
            let is_tall = self.accesses().any(streams) && self.size(axis) >= 8 * chunk;
            (is_tall || rows < 64.0 * threads).then_some((chunk, true))?
        };
        let plan = LoopPlan { family: "split", chunk: Some((axis, chunk)), ..whole.clone() };
        (self.size(axis) >= 2 * chunk).then_some((plan, is_better))
    }
}
