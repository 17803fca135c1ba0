//! What happens at each position of the outer loops: *passes* over the inner axes, each of which
//! ends some reductions, and makes the stores that need no later ones.

use pleach_graph::{BinaryOp, Dim, ReduceOp};
use pleach_kernel::{Axis, AxisSet, Form, Index, Inst, Store, Ty, Value};

use super::access::Place;
use super::streams::{Fetch, Lead};
use super::values::Frame;
use super::walk::{Active, Point, Span};
use super::{Local, TUPLE, Writer};
use crate::vector_ir::{Accumulator, Vector};

/// Inner axes with this many positions in all are written out without a loop.
const WRITTEN_OUT: i64 = 12;
/// So are more, such as a filter's taps, if that takes no more instructions than this for each point.
/// Neighbouring rows then share their loads, and padding is left out where it is known.
const WRITTEN_OUT_INSTRUCTIONS: i64 = 200;
/// The most turns over which one register sums floats. Longer sums would lose accuracy.
const SERIAL_SUM: usize = 256;
/// A value that takes this many operations is kept for later passes instead of being recomputed.
const WORTH_KEEPING: u32 = 3;
/// Longer rows are not kept, since they would not stay in a core's own cache.
const LONGEST_KEPT: i64 = 1 << 16;

#[derive(Default)]
struct Pass<'a> {
    /// Each [`Inst::Reduce`], with its op and operand.
    reductions: Vec<(Value, ReduceOp, Value)>,
    stores: Vec<&'a Store>,
    /// What it leaves in scratch memory, and where.
    keeps: Vec<(Value, Dim)>,
    fetches: Vec<Fetch>,
}

/// For each reduction of a pass, an accumulator for each point.
type Sums = Vec<Vec<Accumulator>>;

impl Pass<'_> {
    fn roots(&self) -> Vec<Value> {
        let stored = self.stores.iter().flat_map(|s| s.index.values().into_iter().chain([s.value]));
        self.reductions.iter().map(|&(_, _, operand)| operand).chain(stored).collect()
    }
}

impl<'a> Writer<'a> {
    pub(super) fn outer_loops(&mut self, axes: &[Axis], points: &[Point]) {
        match axes.split_first() {
            Some((&axis, rest)) => {
                let span = self.span(axis, &points[0]);
                let stores = Vec::from_iter(&self.kernel.stores);
                self.walk_storing(axis, &span, points, &stores, &mut |writer, points| {
                    writer.outer_loops(rest, points)
                });
            }
            None if self.kernel.form == Form::Serial => self.serial(points),
            None => match self.nest.tile.as_ref().and_then(|tile| tile.yields) {
                Some(value) => self.fill_tile(value, points),
                None => self.passes(points.to_vec()),
            },
        }
    }

    fn fill_tile(&mut self, value: Value, points: &[Point]) {
        for frame in self.evaluate(&[value], points).frames() {
            let place = self.tile_place(frame);
            self.write(place, frame.get(value), false);
        }
    }

    fn serial(&mut self, points: &[Point]) {
        let kernel = self.kernel;
        for (value, inst) in kernel.body.iter() {
            if let Inst::Running(op, _) = *inst {
                let carry = Accumulator::new(&self.code, op, kernel.body.ty(value));
                self.carries.insert(value, vec![carry; points.len()]);
            }
        }
        let pass = Pass {
            stores: kernel.stores.iter().collect(),
            fetches: self.fetches(1),
            ..Pass::default()
        };
        self.inner_loops(&self.nest.inner, points, &pass, &mut Sums::new());
    }

    fn passes(&mut self, mut points: Vec<Point>) {
        let (mut passes, last) = self.sort_into_passes();
        self.kept.clear();
        self.rows = points.len();
        let mut scratch = Dim::ZERO;
        while !passes.is_empty() {
            let mut pass = passes.remove(0);
            for value in self.worth_keeping(&pass, &passes) {
                pass.keeps.push((value, scratch.clone()));
                scratch = scratch + self.kept_bytes() * self.rows as i64;
            }
            let mut sums = self.sums(&pass, points.len());
            self.inner_loops(&self.nest.inner, &points, &pass, &mut sums);
            self.kept.extend(pass.keeps);
            for ((reduction, op, _), sums) in pass.reductions.into_iter().zip(sums) {
                for (point, sum) in points.iter_mut().zip(sums) {
                    let total = match sum.finish() {
                        Some(sum) if self.nest.works_along_rows() => self.code.fold(op, sum),
                        Some(sum) => sum,
                        None => self.code.identity(op, self.kernel.body.ty(reduction)),
                    };
                    if self.nest.lane.is_none() {
                        self.code.assume_uniform(total);
                    }
                    point.results.push((reduction, total));
                }
            }
        }
        self.scratch = self.scratch.at_least(scratch);
        self.innermost(&points, &last, &mut Sums::new());
    }

    /// The passes, and the stores that are made once for each row.
    fn sort_into_passes(&self) -> (Vec<Pass<'a>>, Pass<'a>) {
        let (kernel, inner) = (self.kernel, self.inner_axes());
        let stages = kernel.stages();
        let count = stages.iter().max().map_or(0, |last| last + 1);
        let (mut passes, mut last) = (Vec::new(), Pass::default());
        passes.resize_with(count, Pass::default);
        for (value, inst) in kernel.body.iter() {
            if let Inst::Reduce(op, operand) = *inst {
                passes[stages[operand.index()]].reductions.push((value, op, operand));
            }
        }
        for store in &kernel.stores {
            let is_full = store.index.axes(&self.dependence).meets(inner);
            let pass = if is_full { &mut passes[stages[store.value.index()]] } else { &mut last };
            pass.stores.push(store);
        }
        passes.retain(|pass| !pass.roots().is_empty());
        let count = passes.len();
        for (turn, fetch) in self.fetches(count).into_iter().enumerate() {
            match fetch.lead {
                Lead::Onward => passes.first_mut().unwrap_or(&mut last).fetches.push(fetch),
                Lead::NextRow => passes[1 + turn % (count - 1)].fetches.push(fetch),
                Lead::Down => passes.iter_mut().for_each(|pass| pass.fetches.push(fetch.clone())),
            }
        }
        (passes, last)
    }

    fn inner_axes(&self) -> AxisSet {
        self.nest.inner.iter().copied().collect()
    }

    /// The values that `pass` computes at some cost, and that `later` passes start from.
    fn worth_keeping(&self, pass: &Pass<'_>, later: &[Pass<'_>]) -> Vec<Value> {
        let (body, inner) = (&self.kernel.body, self.inner_axes());
        let in_registers =
            self.nest.lane.map_or(0, |lane| self.width(lane) * self.nest.unrolling(lane));
        let is_long = |length| length > in_registers as i64 && length <= LONGEST_KEPT;
        let suits = self.kernel.positions(inner).known().is_none_or(is_long);
        if later.is_empty() || !self.nest.works_along_rows() || !suits {
            return Vec::new();
        }
        let computed = body.needed_by(pass.roots(), |value| self.is_at_hand(value));
        let is_computed = |value: Value| computed.binary_search(&value).is_ok();
        let roots = later.iter().flat_map(Pass::roots);
        let varies = |value: &Value| self.dependence[value.index()].meets(inner);
        let cost = |value: Value| if self.is_at_hand(value) { 1 } else { body[value].cost() };
        let is_dear = |&value: &Value| {
            let needed = body.needed_by([value], |value| self.is_at_hand(value));
            needed.into_iter().filter(varies).map(cost).sum::<u32>() >= WORTH_KEEPING
        };
        let starts = body.needed_by(roots, |value| is_computed(value) || self.is_at_hand(value));
        starts
            .into_iter()
            .filter(|&value| is_computed(value))
            .filter(varies)
            .filter(is_dear)
            .collect()
    }

    /// Room for a kept row of any type, and for the whole of its last vector.
    fn kept_bytes(&self) -> Dim {
        let lanes = self.code.target.lanes as i64;
        (self.kernel.positions(self.inner_axes()).floor_div(lanes) + 2) * (lanes * 8)
    }

    pub(super) fn kept_place(&mut self, value: Value, frame: Frame<'_>) -> Place {
        self.scratch_place(value, &self.kept[&value].clone(), frame)
    }

    /// All lanes are accessed: what a tail writes past a piece's end, the next piece writes anew.
    fn scratch_place(&mut self, value: Value, offset: &Dim, frame: Frame<'_>) -> Place {
        let within =
            |flat: Index, &axis: &Axis| flat * &self.kernel.axes[axis.0].size + axis.into();
        let index = self.nest.inner.iter().fold(Index::ZERO, within);
        let ty = self.kernel.body.ty(value);
        let offset = offset + self.kept_bytes() * (frame.position % self.rows) as i64;
        Place {
            dtype: if ty == Ty::Bool { Ty::I32 } else { ty }.dtype(),
            start: self.local(Local::Memory) + self.dimension(&offset),
            offsets: self.offsets(&index, frame),
            guard: self.code.whole(Ty::Bool, 1),
            active: Active::First(self.code.target.lanes),
        }
    }

    fn sums(&self, pass: &Pass<'_>, points: usize) -> Sums {
        let empty = |&(value, op, _): &(Value, ReduceOp, Value)| {
            vec![Accumulator::new(&self.code, op, self.kernel.body.ty(value)); points]
        };
        pass.reductions.iter().map(empty).collect()
    }

    fn inner_loops(&mut self, axes: &[Axis], points: &[Point], pass: &Pass<'_>, sums: &mut Sums) {
        let Some((&axis, rest)) = axes.split_first() else {
            return self.innermost(points, pass, sums);
        };
        let span = self.span(axis, &points[0]);
        let length = span.length().known();
        let positions = self.kernel.positions(self.inner_axes()).known();
        let is_short = positions.is_some_and(|positions| self.is_written_out(positions));
        if let (true, 1, Some(start), Some(end)) =
            (is_short, self.width(axis), span.start.known(), span.end.known())
        {
            let mut steps = Vec::from_iter((start..end).map(|at| self.moved(axis, at, points)));
            // A tuple's members must be side by side to be loaded and stored together.
            let is_tuple = positions == Some(end - start) && TUPLE.contains(&(end - start));
            if is_tuple && rest.is_empty() && self.kernel.form == Form::MapReduce {
                steps = vec![steps.concat()];
            }
            return steps.iter().for_each(|points| self.inner_loops(rest, points, pass, sums));
        }
        let block = (SERIAL_SUM * self.width(axis) * self.nest.unrolling(axis)) as i64;
        let sums_floats = |&(value, op, _): &(Value, ReduceOp, Value)| {
            op == ReduceOp::Sum && self.kernel.body.ty(value).dtype().is_float()
        };
        let longest =
            self.nest.blocks.iter().find(|blocks| blocks.axis == axis).map(|blocks| blocks.size);
        if length.or(longest).is_some_and(|n| n <= 2 * block)
            || !pass.reductions.iter().any(sums_floats)
        {
            return self.inner_loop(axis, &span, rest, points, pass, sums);
        }
        let open = self.code.open(&span.start, &span.end, block as usize);
        let is_full = length.is_some_and(|length| length % block == 0);
        let span = self.block(open.counter.into(), block, &span.end, is_full);
        self.inner_loop(axis, &span, rest, points, pass, sums);
        self.code.close(open);
    }

    fn is_written_out(&self, positions: i64) -> bool {
        let varying = self.dependence.iter().filter(|axes| axes.meets(self.inner_axes())).count();
        let has_taps = self.kernel.form == Form::MapReduce && self.nest.inner.len() > 1;
        positions <= WRITTEN_OUT
            || (has_taps
                && self.code.target.in_registers
                && !self.nest.works_along_rows()
                && positions.saturating_mul(varying as i64) <= WRITTEN_OUT_INSTRUCTIONS)
    }

    /// The loop over `span` of `axis`, with accumulators of its own for each unrolled step.
    fn inner_loop(
        &mut self,
        axis: Axis,
        span: &Span,
        rest: &[Axis],
        points: &[Point],
        pass: &Pass<'_>,
        sums: &mut Sums,
    ) {
        let mut own = self.sums(pass, points.len() * self.nest.unrolling(axis));
        self.walk_storing(axis, span, points, &pass.stores, &mut |writer, at| {
            writer.inner_loops(rest, at, pass, &mut own)
        });
        for ((&(_, op, _), own), sums) in pass.reductions.iter().zip(own).zip(sums) {
            let own: Vec<_> = own.into_iter().map(Accumulator::finish).collect();
            for (point, sum) in sums.iter_mut().take(points.len()).enumerate() {
                let parts = own.iter().skip(point).step_by(points.len()).flatten().copied();
                if let Some(total) = self.tree(op.binary(), &parts.collect::<Vec<_>>()) {
                    sum.add(&mut self.code, total);
                }
            }
        }
    }

    fn tree(&mut self, op: BinaryOp, parts: &[Vector]) -> Option<Vector> {
        if parts.len() <= 1 {
            return parts.first().copied();
        }
        let (left, right) = parts.split_at(parts.len() / 2);
        let (left, right) = (self.tree(op, left)?, self.tree(op, right)?);
        Some(self.code.binary(op, left, right))
    }

    fn innermost(&mut self, points: &[Point], pass: &Pass<'_>, sums: &mut Sums) {
        let values = self.evaluate(&pass.roots(), points);
        pass.fetches.iter().for_each(|fetch| self.prefetch(fetch, &values));
        for (&(_, op, operand), sums) in pass.reductions.iter().zip(sums) {
            for frame in values.frames() {
                // The members of a tuple share their accumulator.
                let position = frame.position % sums.len();
                let sum = &mut sums[position];
                let element = self.padded(op, frame.get(operand), frame);
                let fuses = op == ReduceOp::Sum && element == frame.get(operand);
                match frame.factors(self.uses.factors(operand)).filter(|_| fuses) {
                    Some([a, b]) => sum.add_product(&mut self.code, a, b),
                    None => sum.add(&mut self.code, element),
                }
            }
        }
        for (value, offset) in &pass.keeps {
            for frame in values.frames() {
                let place = self.scratch_place(*value, offset, frame);
                self.write(place, frame.get(*value), false);
            }
        }
        pass.stores.iter().for_each(|store| self.store_together(store, &values));
    }
}
