//! The loop over one axis: cut into pieces, unrolled, and with a tail for the last few positions.

use pleach_graph::Dim;
use pleach_kernel::{Axis, Bound, Kernel, MAX_INDEX, Term, Value};
use smallvec::SmallVec;

use super::{LOCALS, LoopNest, Writer};
use crate::vector_ir::{IntegerOp, Linear, Table, Target, Vector};

/// Cutting loops copies the body, and stops before the copies have this many instructions in all.
const CUT_BUDGET: usize = 1200;
/// The limits of a coordinate of which nothing is known.
const ANYWHERE: [i64; 2] = [0, MAX_INDEX];

/// One position of the loops so far, or one vector of positions.
#[derive(Clone)]
pub(super) struct Point {
    pub(super) at: SmallVec<[Coordinate; 4]>,
    pub(super) active: Active,
    /// Whether its stores fill whole lines, and go past the caches.
    pub(super) streams: bool,
    /// The results of the reductions that have ended.
    pub(super) results: Vec<(Value, Vector)>,
}

#[derive(Clone)]
pub(super) struct Coordinate {
    /// The position of the first lane.
    pub(super) position: Linear,
    /// The least and the greatest that any active lane can be at.
    pub(super) limits: [i64; 2],
}

/// The lanes that stand for a position.
#[derive(Clone, Copy)]
pub(super) enum Active {
    First(usize),
    Masked(Vector),
}

/// The positions `start..end` of an axis.
#[derive(Clone)]
pub(super) struct Span {
    pub(super) start: Linear,
    pub(super) end: Linear,
}

/// Writes the body of a loop, for several points side by side. If the loop itself was given `n`
/// points, point `i` comes from the one at `i % n`.
pub(super) type LoopBody<'f, 'a> = dyn FnMut(&mut Writer<'a>, &[Point]) + 'f;

impl Point {
    pub(super) fn origin(kernel: &Kernel, target: Target) -> Self {
        let start = Coordinate { position: 0.into(), limits: ANYWHERE };
        let at = kernel.axes.iter().map(|_| start.clone()).collect();
        Self { at, active: Active::First(target.lanes), streams: false, results: Vec::new() }
    }
}

impl Span {
    pub(super) fn length(&self) -> Linear {
        self.end.clone() - self.start.clone()
    }
}

/// For each axis, the positions at which a guard starts or stops holding.
pub(super) fn cuts(kernel: &Kernel, nest: &LoopNest) -> Vec<Vec<i64>> {
    let mut cuts = vec![Vec::new(); kernel.axes.len()];
    let mut instructions = kernel.body.len();
    let loops = nest.outer.iter().chain(&nest.inner).rev().copied();
    for axis in nest.lane.into_iter().chain(loops.filter(|&axis| Some(axis) != nest.lane)) {
        let size = kernel.axes[axis.0].size.known().unwrap_or(i64::MAX);
        // Where one turn takes the whole axis, each step knows its position without a cut.
        let is_stepped = Some(axis) != nest.lane && !nest.outer[..nest.ranged].contains(&axis);
        if is_stepped && size <= nest.unrolling(axis) as i64 {
            continue;
        }
        let bounds = kernel.body.iter().flat_map(|(_, inst)| inst.bounds());
        // A window's guard is worth a cut along the lanes, and then across the rows of the same plane.
        let is_in_plane =
            |lane: Axis| axis == lane || (nest.outer.contains(&axis) && !cuts[lane.0].is_empty());
        let takes_windows = nest.lane.is_some_and(is_in_plane);
        let alone = |bound: &&Bound| bound.index.terms().len() == 1 || takes_windows;
        let edges = bounds.filter(alone).filter_map(|bound| edges(bound, axis, kernel));
        let mut found: Vec<i64> = edges.flatten().filter(|edge| (1..size).contains(edge)).collect();
        found.sort_unstable();
        found.dedup();
        if instructions * (found.len() + 1) <= CUT_BUDGET {
            instructions *= found.len() + 1;
            cuts[axis.0] = found;
        }
    }
    cuts
}

/// The ends of the stretch of `axis` over which `bound` holds, wherever the other axes are.
fn edges(bound: &Bound, axis: Axis, kernel: &Kernel) -> Option<[i64; 2]> {
    let stride = bound.index.coefficient(axis).known().filter(|&stride| stride != 0)?;
    let is_affine = bound.index.terms().iter().all(|(term, _)| matches!(term, Term::Axis(_)));
    let others = bound.index.clone() + pleach_kernel::Index::from(axis) * -stride;
    let (least, greatest) = is_affine.then(|| others.range(&kernel.axes))?;
    // The bound holds while `stride * position` is from `low` to `high`.
    let (low, high) = (-least.known()?, bound.limit.known()? - 1 - greatest.known()?);
    let (low, high) = if stride > 0 { (low, high) } else { (-high, -low) };
    Some([-(-low).div_euclid(stride.abs()), high.div_euclid(stride.abs()) + 1])
}

impl<'a> Writer<'a> {
    pub(super) fn dimension(&mut self, dim: &Dim) -> Linear {
        dim.known().map_or_else(
            || {
                let (position, _) = self.dimensions.insert_full(dim.clone());
                self.code.argument(Table::Dimensions, position).into()
            },
            Linear::from,
        )
    }

    /// The positions that a step of the loop over `axis` covers.
    pub(super) fn width(&self, axis: Axis) -> usize {
        if Some(axis) == self.nest.lane { self.code.target.lanes } else { 1 }
    }

    /// What the loop over `axis` covers at `point`.
    pub(super) fn span(&mut self, axis: Axis, point: &Point) -> Span {
        let ranged = self.nest.outer[..self.nest.ranged].iter().position(|&other| other == axis);
        if let Some(position) = ranged {
            let [start, end] =
                [0, 1].map(|side| self.code.argument(Table::Locals, LOCALS + 2 * position + side));
            return Span { start: start.into(), end: end.into() };
        }
        let size = &self.kernel.axes[axis.0].size;
        let whole = self.dimension(size);
        let Some(blocks) = self.nest.blocks.iter().find(|blocks| blocks.axis == axis) else {
            return Span { start: 0.into(), end: whole };
        };
        let start = point.at[blocks.selector.0].position.clone() * blocks.size;
        self.block(start, blocks.size, &whole, size.is_multiple_of(blocks.size))
    }

    /// `size` positions from `start`, or as many as there are before `end` unless it `is_full`.
    pub(super) fn block(&mut self, start: Linear, size: i64, end: &Linear, is_full: bool) -> Span {
        let full = start.clone() + size;
        let end = if is_full { full } else { self.code.integer(IntegerOp::Min, &full, end) };
        Span { start, end }
    }

    /// The loop over `span` of `axis`.
    pub(super) fn walk(
        &mut self,
        axis: Axis,
        span: &Span,
        from: &[Point],
        body: &mut LoopBody<'_, 'a>,
    ) {
        let size = self.kernel.axes[axis.0].size.known().unwrap_or(MAX_INDEX);
        let edges = [&[0], &self.cuts[axis.0][..], &[size]].concat();
        for piece in edges.windows(2) {
            let mut span = span.clone();
            if piece[0] > 0 {
                span.start = self.code.integer(IntegerOp::Max, &span.start, &piece[0].into());
            }
            if piece[1] < size {
                span.end = self.code.integer(IntegerOp::Min, &span.end, &piece[1].into());
            }
            if edges.len() > 2 {
                span.end = self.code.integer(IntegerOp::Max, &span.end, &span.start);
            }
            let piece = Piece { axis, limits: [piece[0], piece[1] - 1], from };
            match span.length().known() {
                Some(length) => self.known_length(&piece, span.start, length as usize, body),
                None => self.any_length(&piece, span, body),
            }
        }
    }

    fn known_length(
        &mut self,
        piece: &Piece<'_>,
        start: Linear,
        length: usize,
        body: &mut LoopBody<'_, 'a>,
    ) {
        let turn = self.width(piece.axis) * self.nest.unrolling(piece.axis);
        let rest = start.clone() + (length - length % turn) as i64;
        match length / turn {
            0 => {}
            1 => body(self, &self.steps(piece, start, turn)),
            _ => self.turns(piece, &Span { start, end: rest.clone() }, turn, body),
        }
        if !length.is_multiple_of(turn) {
            body(self, &self.steps(piece, rest, length % turn));
        }
    }

    fn any_length(&mut self, piece: &Piece<'_>, span: Span, body: &mut LoopBody<'_, 'a>) {
        let start = self.whole_steps(piece, span.clone(), body);
        if self.width(piece.axis) > 1 {
            self.masked(piece, &Span { start, ..span }, body);
        }
    }

    /// The loops over as much of `span` as whole steps cover. It gives where they end.
    pub(super) fn whole_steps(
        &mut self,
        piece: &Piece<'_>,
        mut span: Span,
        body: &mut LoopBody<'_, 'a>,
    ) -> Linear {
        let width = self.width(piece.axis);
        let mut turns = vec![width * self.nest.unrolling(piece.axis), width];
        turns.dedup();
        for turn in turns {
            let end = span.start.clone() + self.code.round_down(&span.length(), turn);
            self.turns(piece, &Span { start: span.start, end: end.clone() }, turn, body);
            span.start = end;
        }
        span.start
    }

    /// The loop over a short `span` of the lane axis, with every step masked.
    pub(super) fn masked(&mut self, piece: &Piece<'_>, span: &Span, body: &mut LoopBody<'_, 'a>) {
        let width = self.width(piece.axis);
        let open = self.code.open(&span.start, &span.end, width);
        let mask = self.code.first_lanes(&(span.end.clone() - open.counter));
        let mut points = self.steps(piece, open.counter.into(), width);
        points.iter_mut().for_each(|point| point.active = Active::Masked(mask));
        body(self, &points);
        self.code.close(open);
    }

    fn turns(&mut self, piece: &Piece<'_>, span: &Span, turn: usize, body: &mut LoopBody<'_, 'a>) {
        let open = self.code.open(&span.start, &span.end, turn);
        body(self, &self.steps(piece, open.counter.into(), turn));
        self.code.close(open);
    }

    /// The points that cover `length` positions from `start`.
    fn steps(&self, piece: &Piece<'_>, start: Linear, length: usize) -> Vec<Point> {
        let width = self.width(piece.axis);
        let step = |offset: usize| {
            let (position, count) = (start.clone() + offset as i64, width.min(length - offset));
            let limits = position.known().map_or(piece.limits, |at| [at, at + count as i64 - 1]);
            piece.from.iter().cloned().map(move |mut point| {
                point.at[piece.axis.0] = Coordinate { position: position.clone(), limits };
                if width > 1 {
                    point.active = Active::First(count);
                }
                point
            })
        };
        (0..length).step_by(width).flat_map(step).collect()
    }

    /// The points `from`, moved to the known `position` of an axis that is not the lanes'.
    pub(super) fn moved(&self, axis: Axis, position: i64, from: &[Point]) -> Vec<Point> {
        self.steps(&Piece { axis, limits: [position; 2], from }, position.into(), 1)
    }
}

/// A stretch of an axis between two cuts, entered from some points.
pub(super) struct Piece<'p> {
    axis: Axis,
    limits: [i64; 2],
    from: &'p [Point],
}

impl<'p> Piece<'p> {
    /// All of an `axis` that has no cuts.
    pub(super) fn whole(axis: Axis, from: &'p [Point]) -> Self {
        Self { axis, limits: ANYWHERE, from }
    }
}
