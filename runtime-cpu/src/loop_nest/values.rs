//! The body's values at several points. Each instruction is written for all of them before the next
//! one is, which gives the processor independent work to overlap.

use pleach_graph::{BinaryOp, ReduceOp, UnaryOp};
use pleach_kernel::{Inst, Value};

use super::Writer;
use super::walk::Point;
use crate::vector_ir::Vector;

/// Some values of the body, at each of some points.
pub(super) struct Values<'p> {
    points: &'p [Point],
    /// By value, then by point.
    vectors: Vec<Option<Vector>>,
}

/// One point, and the values at it.
#[derive(Clone, Copy)]
pub(super) struct Frame<'v> {
    pub(super) point: &'v Point,
    values: &'v Values<'v>,
    pub(super) position: usize,
}

impl Values<'_> {
    pub(super) fn frame(&self, position: usize) -> Frame<'_> {
        Frame { point: &self.points[position], values: self, position }
    }

    pub(super) fn frames(&self) -> impl Iterator<Item = Frame<'_>> {
        (0..self.points.len()).map(|position| self.frame(position))
    }
}

impl Frame<'_> {
    pub(super) fn get(self, value: Value) -> Vector {
        self.find(value).expect("the value was asked for")
    }

    pub(super) fn find(self, value: Value) -> Option<Vector> {
        self.values.vectors[value.index() * self.values.points.len() + self.position]
    }

    /// `factors`, unless their product came from memory and they were never computed.
    pub(super) fn factors(self, factors: Option<[Value; 2]>) -> Option<[Vector; 2]> {
        let [a, b] = factors?;
        Some([self.find(a)?, self.find(b)?])
    }
}

impl Writer<'_> {
    /// `roots` and all that they need, at each of `points`.
    pub(super) fn evaluate<'p>(&mut self, roots: &[Value], points: &'p [Point]) -> Values<'p> {
        let body = &self.kernel.body;
        let mut values = Values { points, vectors: vec![None; body.len() * points.len()] };
        for value in body.needed_by(roots.iter().copied(), |value| self.is_at_hand(value)) {
            let vectors = match body[value] {
                Inst::Load { input, ref index, ref guard, .. } if !self.is_at_hand(value) => {
                    let places =
                        values.frames().map(|frame| self.place(input, index, guard, frame));
                    let places = places.collect();
                    self.load_together(places)
                }
                _ => values.frames().map(|frame| self.compute(value, frame)).collect(),
            };
            for (position, vector) in vectors.into_iter().enumerate() {
                values.vectors[value.index() * points.len() + position] = Some(vector);
            }
        }
        values
    }

    /// Whether `value` is to be had without its operands.
    pub(super) fn is_at_hand(&self, value: Value) -> bool {
        matches!(self.kernel.body[value], Inst::Reduce(..))
            || self.kept.contains_key(&value)
            || self.is_in_tile(value)
    }

    fn is_in_tile(&self, value: Value) -> bool {
        self.nest.tile.as_ref().is_some_and(|tile| tile.given == Some(value))
    }

    fn compute(&mut self, value: Value, frame: Frame<'_>) -> Vector {
        if self.is_in_tile(value) {
            let place = self.tile_place(frame);
            return self.load(place, true);
        }
        if self.kept.contains_key(&value) {
            let place = self.kept_place(value, frame);
            return self.load(place, true).as_type(self.kernel.body.ty(value));
        }
        let get = |value| frame.get(value);
        match self.kernel.body[value] {
            Inst::Const(ty, bits) => self.code.bits(ty, bits),
            Inst::Index(ref index) => {
                let offsets = self.offsets(index, frame);
                self.spelled_out(&offsets)
            }
            Inst::Holds(ref bound) => self.guard(std::slice::from_ref(bound), frame),
            Inst::Load { .. } => unreachable!("a load is made for all points together"),
            Inst::Position { value, ref limit, from_end, ref guard } => {
                let guard = self.guard(guard, frame);
                self.position(get(value), limit, from_end, guard, frame.point.active)
            }
            Inst::Unary(op, a) => self.code.unary(op, get(a)),
            Inst::Binary(_, a, b) if self.uses.divides_by_reciprocal(value) => {
                self.code.divide_by_reciprocal(get(a), get(b))
            }
            Inst::Binary(BinaryOp::Min, ..) if let Some(codes) = self.quantised(value, frame) => {
                codes
            }
            Inst::Binary(op, a, b) => self.binary(op, a, b, frame),
            Inst::ExactDiv(a, b) => self.code.binary(BinaryOp::Div, get(a), get(b)),
            Inst::ExactSqrt(a) => self.code.unary(UnaryOp::Sqrt, get(a)),
            Inst::Fma(a, b, c) => self.code.fma([false; 2], [a, b, c].map(get)),
            Inst::Select(mask, a, b) => self.code.select(get(mask), get(a), get(b)),
            Inst::Convert(ty, a) => self.code.convert(ty, get(a)),
            Inst::Bitcast(ty, a) => get(a).as_type(ty),
            Inst::Narrow(dtype, a) => self.code.narrow(dtype, get(a)),
            Inst::Running(op, a) => self.running(value, op, get(a), frame),
            Inst::Reduce(..) | Inst::Product(_) | Inst::Attended => {
                let result = frame.point.results.iter().find(|(reduction, _)| *reduction == value);
                result.expect("a reduction ends before it is read").1
            }
        }
    }

    fn binary(&mut self, op: BinaryOp, a: Value, b: Value, frame: Frame<'_>) -> Vector {
        let subtracts = op == BinaryOp::Sub;
        if subtracts || op == BinaryOp::Add {
            for (product, other, negated) in
                [(b, a, [subtracts, false]), (a, b, [false, subtracts])]
            {
                if let Some([x, y]) = frame.factors(self.uses.factors(product)) {
                    return self.code.fma(negated, [x, y, frame.get(other)]);
                }
            }
        }
        self.code.binary(op, frame.get(a), frame.get(b))
    }

    /// `value`, with the identity of `op` in the lanes that are past the end of a row.
    pub(super) fn padded(&mut self, op: ReduceOp, value: Vector, frame: Frame<'_>) -> Vector {
        if !self.nest.works_along_rows() {
            return value;
        }
        let (active, identity) =
            (self.active_mask(frame.point.active), self.code.identity(op, value.ty));
        self.code.select(active, value, identity)
    }

    fn running(&mut self, scan: Value, op: ReduceOp, element: Vector, frame: Frame<'_>) -> Vector {
        let element = self.padded(op, element, frame);
        let carries = self.carries.get_mut(&scan).expect("each scan has its carries");
        let rows = carries.len();
        let carry = &mut carries[frame.position % rows];
        if !self.nest.works_along_rows() {
            carry.add(&mut self.code, element);
            return carry.so_far(&mut self.code);
        }
        let (before, within) = (carry.so_far(&mut self.code), self.code.prefix(op, element));
        let total = self.code.last_lane(within);
        carry.add(&mut self.code, total);
        self.code.binary(op.binary(), before, within)
    }
}
