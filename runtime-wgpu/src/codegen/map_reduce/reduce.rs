//! Row and column reductions.
//!
//! A *team* of threads shares a few parallel positions. The reduced positions are cut into *steps*
//! of `lanes`, which the team's members take in turn. After each stage the team combines its partial
//! results. If one trip of the loop covers all the steps there is no loop, and the row stays in
//! registers from stage to stage.

use pleach_graph::{Dim, ReduceOp};
use pleach_kernel::{Axis, AxisSet, Inst, Kernel, Role, Value};

use super::fit_lanes;
use crate::codegen::program::div_ceil;
use crate::codegen::wgsl::{Linear, Partial, Point, Shader, Team};

/// A float sum starts afresh after this many trips, which keeps its rounding errors small.
const BLOCK_TRIPS: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Reduce {
    /// The threads in a team.
    pub along: u32,
    /// The teams in a workgroup.
    pub across: u32,
    /// Whether neighbouring threads are in different teams.
    pub columns: bool,
    /// The parallel positions of a team.
    pub spread: u32,
    pub lanes: u32,
    /// The steps that a thread takes in one trip.
    pub unroll: u32,
    /// Whether teams combine through subgroups, where the device has them.
    pub shuffles: bool,
}

/// Workgroups that take turns at the same reduction, each for one position along `axis`.
#[derive(Clone, Copy)]
pub(super) struct Chunks {
    pub axis: Axis,
    pub count: u32,
    /// Whether to start at the far end.
    pub backwards: bool,
}

/// How one thread goes over its steps.
struct Traversal {
    schedule: Reduce,
    reduced: AxisSet,
    steps: Dim,
    /// The thread's first step, and the distance to its next.
    first: String,
    gap: u32,
    backwards: bool,
    /// One for each parallel position, given the results so far.
    rows: Vec<Point>,
}

/// The points of one step, row by row, and the condition that it is not past the end.
type StepPoints = (Vec<Point>, Option<String>);

impl Reduce {
    pub fn plain(across: u32) -> Self {
        Self { along: 1, across, columns: false, spread: 1, lanes: 1, unroll: 1, shuffles: true }
    }

    /// Its numbers by name, when it is cut into `chunks`.
    pub(super) fn numbers(self, chunks: u32) -> Vec<(&'static str, u32)> {
        let names = ["along", "across", "spread", "lanes", "unroll", "chunks"];
        let Self { along, across, spread, lanes, unroll, .. } = self;
        names.into_iter().zip([along, across, spread, lanes, unroll, chunks]).collect()
    }

    pub(super) fn emit(mut self, shader: &mut Shader, chunks: Option<Chunks>) -> Dim {
        let (prepared, kernel) = (shader.prepared, shader.kernel());
        let (parallel, reduced) = (kernel.axes_of(Role::Parallel), kernel.axes_of(Role::Reduced));
        if self.columns || parallel.is_empty() {
            self.spread = fit_lanes(kernel, parallel, self.spread);
        }
        self.lanes = fit_lanes(kernel, reduced, self.lanes);
        let Self { along, across, .. } = self;
        let mut counts: Vec<Dim> =
            parallel.iter().rev().map(|axis| kernel.axes[axis.0].size.clone()).collect();
        counts.iter_mut().take(1).for_each(|inner| *inner = div_ceil(inner, self.spread));
        let teams: Dim = counts.iter().product();
        let groups = div_ceil(&teams, across);

        let (mut origin, mut group) = (Point::origin(kernel), "group".to_owned());
        let (team, member) = match self.columns {
            _ if along == 1 => ("thread".to_owned(), "0u".to_owned()),
            true => (format!("thread % {across}u"), shader.bind(format!("thread / {across}u"))),
            false => (format!("thread / {along}u"), shader.bind(format!("thread % {along}u"))),
        };
        let (mut first, count) = (member.clone(), chunks.map_or(1, |chunks| chunks.count));
        if let Some(Chunks { axis, .. }) = chunks {
            let digits = shader.digits("group", &[groups.clone(), i64::from(count).into()]);
            group.clone_from(&digits[0]);
            first = shader.bind(format!("{} * {along}u + {member}", digits[1]));
            origin.coordinates[axis.0] = Linear::scaled(digits[1].clone(), 1);
        }
        let team = shader.bind(format!("{group} * {across}u + {team}"));
        let (team, live) = shader.clamp(&team, &teams, across);
        let digits = shader.digits(&team, &counts);
        let rows = self.rows(shader, origin, digits);
        let mut traversal = Traversal {
            schedule: self,
            reduced,
            steps: kernel.positions(reduced).floor_div(i64::from(self.lanes)),
            first,
            gap: along * count,
            backwards: chunks.is_some_and(|chunks| chunks.backwards),
            rows,
        };

        for stage in reductions_by_stage(kernel) {
            traversal.reduce(shader, &stage);
        }
        let (full, once): (Vec<_>, Vec<_>) = kernel
            .stores
            .iter()
            .cloned()
            .partition(|store| store.index.axes(&prepared.dependence).meets(reduced));
        if !full.is_empty() {
            shader.hoist(&traversal.rows, &shader.stored(&full), reduced);
            traversal.each_trip(shader, &traversal.first, None, &mut |shader, steps| {
                steps.iter().for_each(|(points, _)| shader.precompute(points, &full));
                for (points, is_inside) in steps {
                    shader.when(&[&live, is_inside], |shader| shader.store(points, &full));
                }
            });
        }
        if !once.is_empty() {
            let leads = (along > 1).then(|| format!("{member} == 0u"));
            shader.when(&[&live, &leads], |shader| shader.store(&traversal.rows, &once));
        }
        groups * i64::from(count)
    }

    /// A team's parallel positions, from the `digits` of its number. Those past the end of the
    /// innermost axis repeat its last.
    fn rows(self, shader: &mut Shader, mut first: Point, digits: Vec<String>) -> Vec<Point> {
        let kernel = shader.kernel();
        let parallel = kernel.axes_of(Role::Parallel);
        let Some(inner) = parallel.iter().next_back() else { return vec![first] };
        for (axis, digit) in parallel.iter().rev().zip(digits) {
            let step = if axis == inner { self.spread } else { 1 };
            first.coordinates[axis.0] = Linear::scaled(digit, i64::from(step));
        }
        let (mut rows, size) = (first.lanes(Some(inner), self.spread), &kernel.axes[inner.0].size);
        if !size.is_multiple_of(self.spread.into()) {
            for row in &mut rows[1..] {
                let position = shader.sum(&row.coordinates[inner.0]);
                row.coordinates[inner.0] =
                    Linear::scaled(shader.clamp(&position, size, self.spread).0, 1);
            }
        }
        rows
    }
}

/// An [`Inst::Reduce`]: its value, its op and its operand.
pub(super) type Reduction = (Value, ReduceOp, Value);

/// The reductions that can share each pass over the reduced axes.
pub(super) fn reductions_by_stage(kernel: &Kernel) -> Vec<Vec<Reduction>> {
    let stages = kernel.stages();
    let mut by_stage = vec![Vec::new(); stages.iter().copied().max().unwrap_or(0)];
    for (value, inst) in kernel.body.iter() {
        if let Inst::Reduce(op, operand) = *inst {
            by_stage[stages[value.index()] - 1].push((value, op, operand));
        }
    }
    by_stage
}

impl Traversal {
    fn stride(&self) -> u32 {
        self.gap * self.schedule.unroll
    }

    /// The steps after which a float sum starts afresh.
    fn block(&self) -> u32 {
        BLOCK_TRIPS * self.stride()
    }

    /// Computes `stage` for each row.
    fn reduce(&mut self, shader: &mut Shader, stage: &[Reduction]) {
        let (kernel, rows) = (shader.kernel(), self.rows.len());
        let operands: Vec<Value> = stage.iter().map(|&(_, _, operand)| operand).collect();
        shader.hoist(&self.rows, &operands, self.reduced);
        let start = |shader: &mut Shader| -> Vec<Partial> {
            let each = stage.iter().flat_map(|reduction| std::iter::repeat_n(reduction, rows));
            each.map(|&(value, op, _)| shader.start(op, kernel.body.ty(value))).collect()
        };

        let mut totals = start(shader);
        let block = self.block();
        let rounds =
            totals.iter().any(|total| total.op == ReduceOp::Sum && total.ty.dtype().is_float());
        if rounds && self.steps.known().is_none_or(|steps| steps > block.into()) {
            let end = shader.dim(&self.steps);
            let first = shader.open_range([&self.first, &end], block, &self.steps);
            let (sums, end) =
                (start(shader), shader.snapshot(&format!("min({end}, {first} + {block}u)")));
            self.each_trip(shader, &first, Some(&end), &mut |shader, steps| {
                self.accumulate(shader, &operands, &sums, steps);
            });
            totals.iter().zip(&sums).for_each(|(total, sum)| shader.update(total, &sum.value));
            shader.close();
        } else {
            self.each_trip(shader, &self.first, None, &mut |shader, steps| {
                self.accumulate(shader, &operands, &totals, steps);
            });
        }

        let Reduce { along, across, columns, shuffles, .. } = self.schedule;
        shader.combine(
            Team { size: along, stride: if columns { across } else { 1 }, shuffles },
            &mut totals,
        );
        for (&(value, ..), totals) in stage.iter().zip(totals.chunks(rows)) {
            self.rows
                .iter_mut()
                .zip(totals)
                .for_each(|(row, total)| shader.give(row, value, &total.value));
        }
    }

    /// Adds the `operands` at `steps` to `totals`, which has an entry for each operand and row.
    fn accumulate(
        &self,
        shader: &mut Shader,
        operands: &[Value],
        totals: &[Partial],
        steps: &[StepPoints],
    ) {
        for (points, is_inside) in steps {
            let terms: Vec<_> = operands
                .iter()
                .flat_map(|&operand| shader.evaluate_terms(points, operand))
                .collect();
            for (total, lanes) in totals.iter().zip(terms.chunks(self.schedule.lanes as usize)) {
                let join = |a: String, b: String| shader.bind(shader.join(total, &a, &b));
                let mut term = lanes.iter().cloned().reduce(join).expect("a step has a lane");
                if let Some(is_inside) = is_inside {
                    term = format!(
                        "select({}, {term}, {is_inside})",
                        shader.identity(total.op, total.ty)
                    );
                }
                shader.update(total, &term);
            }
        }
    }

    /// Calls `visit` within a loop from step `first` to the `end` of its block, or to the last step.
    fn each_trip(
        &self,
        shader: &mut Shader,
        first: &str,
        end: Option<&str>,
        visit: &mut dyn FnMut(&mut Shader, &[StepPoints]),
    ) {
        let (gap, stride) = (i64::from(self.gap), self.stride());
        if let Some(steps) = self.steps.known().filter(|&steps| steps <= stride.into()) {
            let starts = (0..steps).step_by(gap as usize);
            let steps: Vec<_> =
                starts.map(|start| self.step(shader, first, start, start + gap <= steps)).collect();
            return visit(shader, &steps);
        }
        let last = shader.dim(&self.steps);
        let counter = match end {
            Some(end) => shader.open_range([first, end], stride, &i64::from(self.block()).into()),
            None => shader.open_range([first, &last], stride, &self.steps),
        };
        let (first, is_even) =
            (shader.snapshot(&counter), self.steps.is_multiple_of(stride.into()));
        let starts = (0..stride.into()).step_by(gap as usize);
        let steps: Vec<_> =
            starts.map(|start| self.step(shader, &first, start, start == 0 || is_even)).collect();
        visit(shader, &steps);
        shader.close();
    }

    fn step(&self, shader: &mut Shader, first: &str, offset: i64, is_inside: bool) -> StepPoints {
        let (mut step, mut test) = (shader.bind(format!("{first} + {offset}u")), None);
        let end = shader.dim(&self.steps);
        if !is_inside {
            test = Some(shader.bind(format!("{step} < {end}")));
            step = shader.bind(format!("min({step}, {end} - 1u)"));
        }
        if self.backwards {
            step = shader.bind(format!("{end} - 1u - {step}"));
        }
        let (inner, lanes) = (self.reduced.iter().next_back(), self.schedule.lanes);
        let points = self
            .rows
            .iter()
            .flat_map(|row| shader.locate(row, self.reduced, &step, lanes).lanes(inner, lanes));
        (points.collect(), test)
    }
}
