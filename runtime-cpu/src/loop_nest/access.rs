//! Indices, guards, loads and stores at a point.

use pleach_graph::{BinaryOp, DType, Dim, ReduceOp, UnaryOp};
use pleach_kernel::{Bound, Index, Store, Term, Ty};

use super::values::Frame;
use super::walk::Active;
use super::{Local, Writer, ZERO_BYTES};
use crate::vector_ir::{Access, Class, IntegerOp, Lanes, Linear, Op, Statement, Table, Vector};

/// The most elements between two lanes that is still given as a number.
const MAX_STRIDE: i64 = 1 << 20;
/// Guarded loads within a stretch of this many elements share the choice of their address.
const NEARBY: i64 = 128;

/// An index for each lane: `first + lane * stride + irregular`.
#[derive(Clone, Default)]
pub(super) struct Offsets {
    pub(super) first: Linear,
    pub(super) stride: Linear,
    pub(super) irregular: Option<Vector>,
}

/// Elements of an array, one for each lane.
#[derive(Clone)]
pub(super) struct Place {
    pub(super) dtype: DType,
    pub(super) start: Linear,
    pub(super) offsets: Offsets,
    /// The lanes whose element exists, if they are active.
    pub(super) guard: Vector,
    pub(super) active: Active,
}

impl Offsets {
    fn is_uniform(&self) -> bool {
        self.stride.known() == Some(0) && self.irregular.is_none()
    }

    /// The elements between two lanes, if that is one small number.
    pub(super) fn known_stride(&self) -> Option<i32> {
        let stride = self.stride.known().filter(|_| self.irregular.is_none());
        stride.filter(|stride| stride.abs() <= MAX_STRIDE).map(|stride| stride as i32)
    }
}

impl Writer<'_> {
    pub(super) fn local(&mut self, local: Local) -> Linear {
        self.code.argument(Table::Locals, local as usize).into()
    }

    pub(super) fn offsets(&mut self, index: &Index, frame: Frame<'_>) -> Offsets {
        let mut sum = Offsets { first: self.dimension(index.offset()), ..Offsets::default() };
        for (term, coefficient) in index.terms() {
            let (term, coefficient) = (self.term(term, frame), self.dimension(coefficient));
            sum.first = sum.first + self.code.product(&term.first, &coefficient);
            sum.stride = sum.stride + self.code.product(&term.stride, &coefficient);
            if let Some(irregular) = term.irregular {
                let coefficient = self.code.splat(&coefficient);
                let scaled = self.code.binary(BinaryOp::Mul, irregular, coefficient);
                let add = |so_far| self.code.binary(BinaryOp::Add, so_far, scaled);
                sum.irregular = Some(sum.irregular.map_or(scaled, add));
            }
        }
        sum
    }

    fn term(&mut self, term: &Term, frame: Frame<'_>) -> Offsets {
        let uniform = |first| Offsets { first, ..Offsets::default() };
        let irregular = |vector| Offsets { irregular: Some(vector), ..Offsets::default() };
        match term {
            Term::Axis(axis) => Offsets {
                stride: i64::from(Some(*axis) == self.nest.lane).into(),
                ..uniform(frame.point.at[axis.0].position.clone())
            },
            Term::Value(value, _) if self.code.is_uniform(frame.get(*value)) => {
                uniform(self.code.first_lane(frame.get(*value)))
            }
            Term::Value(value, _) => irregular(frame.get(*value)),
            Term::Div(dividend, divisor) | Term::Mod(dividend, divisor) => {
                let (dividend, divisor) = (self.offsets(dividend, frame), self.dimension(divisor));
                let is_quotient = matches!(term, Term::Div(..));
                if !dividend.is_uniform() {
                    let (dividend, divisor) =
                        (self.spelled_out(&dividend), self.code.splat(&divisor));
                    let op = if is_quotient { BinaryOp::Div } else { BinaryOp::Rem };
                    return irregular(self.code.binary(op, dividend, divisor));
                }
                let quotient = self.code.quotient(&dividend.first, &divisor);
                let remainder = dividend.first - self.code.product(&quotient, &divisor);
                uniform(if is_quotient { quotient } else { remainder })
            }
        }
    }

    /// `offsets` as an `I32` for each lane.
    pub(super) fn spelled_out(&mut self, offsets: &Offsets) -> Vector {
        let mut sum = self.code.splat(&offsets.first);
        if offsets.stride.known() != Some(0) {
            let (numbers, stride) = (self.code.lane_numbers(), self.code.splat(&offsets.stride));
            let steps = self.code.binary(BinaryOp::Mul, numbers, stride);
            sum = self.code.binary(BinaryOp::Add, sum, steps);
        }
        offsets.irregular.map_or(sum, |irregular| self.code.binary(BinaryOp::Add, sum, irregular))
    }

    /// The lanes in which all `bounds` hold.
    pub(super) fn guard(&mut self, bounds: &[Bound], frame: Frame<'_>) -> Vector {
        bounds.iter().fold(self.code.whole(Ty::Bool, 1), |all, bound| {
            let holds = match decide(bound, frame) {
                Some(holds) => self.code.whole(Ty::Bool, holds.into()),
                None => {
                    let (index, limit) =
                        (self.offsets(&bound.index, frame), self.dimension(&bound.limit));
                    self.is_below(&index, &limit)
                }
            };
            self.code.binary(BinaryOp::And, all, holds)
        })
    }

    /// The lanes in which `0 <= index < limit`.
    fn is_below(&mut self, index: &Offsets, limit: &Linear) -> Vector {
        let limit = self.code.integer(IntegerOp::Max, limit, &0.into());
        if index.is_uniform() {
            let holds = self.code.integer(IntegerOp::Below, &index.first, &limit);
            return self.code.mask(&holds);
        }
        // Moving both by half the range makes the signed comparison an unsigned one.
        let half = i64::from(i32::MIN);
        let index =
            self.spelled_out(&Offsets { first: index.first.clone() + half, ..index.clone() });
        let limit = self.code.splat(&(limit + half));
        self.code.binary(BinaryOp::Lt, index, limit)
    }

    pub(super) fn active_mask(&mut self, active: Active) -> Vector {
        match active {
            Active::First(count) => self.code.first_lanes(&(count as i64).into()),
            Active::Masked(mask) => mask,
        }
    }

    /// See [`Inst::Position`](pleach_kernel::Inst::Position).
    pub(super) fn position(
        &mut self,
        index: Vector,
        limit: &Dim,
        from_end: bool,
        guard: Vector,
        active: Active,
    ) -> Vector {
        let limit = self.dimension(limit);
        let end = self.code.splat(&limit);
        let zero = self.code.whole(Ty::I32, 0);
        let (given, mut index) = (index, self.code.convert(Ty::I32, index));
        let is_whole = match given.ty {
            Ty::I64 => {
                let restored = self.code.convert(Ty::I64, index);
                self.code.binary(BinaryOp::Eq, restored, given)
            }
            Ty::U32 => self.code.binary(BinaryOp::Le, zero, index),
            _ => self.code.whole(Ty::Bool, 1),
        };
        if from_end {
            let is_negative = self.code.binary(BinaryOp::Lt, index, zero);
            let shift = self.code.select(is_negative, end, zero);
            index = self.code.binary(BinaryOp::Add, index, shift);
        }
        let (low, high) = (
            self.code.binary(BinaryOp::Le, zero, index),
            self.code.binary(BinaryOp::Lt, index, end),
        );
        let is_in_range = self.code.binary(BinaryOp::And, low, high);
        let is_in_range = self.code.binary(BinaryOp::And, is_in_range, is_whole);
        let mut failed = self.code.unary(UnaryOp::Not, is_in_range);
        failed = self.code.binary(BinaryOp::And, failed, guard);
        if !self.code.is_uniform(failed) {
            let active = self.active_mask(active);
            failed = self.code.binary(BinaryOp::And, failed, active);
        }
        if let Some(output) = self.kernel.fault_output {
            let address = self.code.argument(Table::Operands, self.kernel.inputs.len() + output);
            let code = self.code.materialise(&(limit + 1));
            self.code.push_hoisted(Statement::Report { failed: failed.reg, address, code });
        }
        self.code.select(is_in_range, index, zero)
    }

    /// The elements at `index` of the kernel's `operand`, counting inputs and then outputs.
    pub(super) fn place(
        &mut self,
        operand: usize,
        index: &Index,
        bounds: &[Bound],
        frame: Frame<'_>,
    ) -> Place {
        // A position along an empty axis is 0, which is no element either.
        let mut bounds = bounds.to_vec();
        index.visit(&mut |part| {
            bounds.extend(part.terms().iter().filter_map(|(term, _)| match term {
                Term::Value(_, limit) => Some(Bound { index: Index::ZERO, limit: limit.clone() }),
                _ => None,
            }));
        });
        let mut operands = self.kernel.inputs.iter().chain(&self.kernel.outputs);
        Place {
            dtype: operands.nth(operand).expect("an operand of the kernel").dtype,
            start: self.code.argument(Table::Operands, operand).into(),
            offsets: self.offsets(index, frame),
            guard: self.guard(&bounds, frame),
            active: frame.point.active,
        }
    }

    fn access(&mut self, place: Place) -> Access {
        let Place { dtype, start, mut offsets, guard, active } = place;
        let address = self.code.address(start, std::mem::take(&mut offsets.first), dtype.size());
        let stride = offsets.known_stride();
        let lanes = match (stride, active, self.code.decided(guard)) {
            (Some(stride), Active::First(count), Some(true)) => Lanes::Strided { stride, count },
            _ => {
                let active = self.active_mask(active);
                let mask = self.code.binary(BinaryOp::And, guard, active).reg;
                match stride {
                    Some(1) => Lanes::Masked(mask),
                    _ => Lanes::Scattered { offsets: self.spelled_out(&offsets).reg, mask },
                }
            }
        };
        Access {
            dtype: if dtype == DType::Bool { DType::U8 } else { dtype },
            address,
            lanes,
            streams: false,
        }
    }

    /// Reads `place`. Memory that the function writes `may_change`, and is read where it stands.
    pub(super) fn load(&mut self, mut place: Place, may_change: bool) -> Vector {
        let ty = Ty::of(place.dtype);
        if self.code.decided(place.guard) == Some(false) {
            return self.code.whole(ty, 0);
        }
        self.redirect(&mut place);
        if place.offsets.is_uniform() && self.code.is_uniform(place.guard) {
            place.active = Active::First(self.code.target.lanes);
        }
        let (class, op) = (Class::of(ty), Op::Load(self.access(place)));
        let reg = if may_change { self.code.pinned(class, op) } else { self.code.pure(class, op) };
        match ty {
            Ty::Bool => self.code.convert(ty, Vector { reg, ty: Ty::I32 }),
            _ => Vector { reg, ty },
        }
    }

    /// Has `place` read zeros when its guard fails, if that is the same for all lanes. A masked
    /// load would be slow wherever its address is not valid.
    fn redirect(&mut self, place: &mut Place) {
        let (size, lanes) = (place.dtype.size() as i64, self.code.target.lanes as i64);
        let fits = |stride| {
            stride >= 0 && (NEARBY + lanes * i64::from(stride)) * size <= ZERO_BYTES as i64
        };
        let varies = self.code.is_uniform(place.guard) && self.code.decided(place.guard).is_none();
        if varies && place.offsets.known_stride().is_some_and(fits) {
            let (zeros, holds) = (self.local(Local::Zeros), self.code.first_lane(place.guard));
            let near = place.offsets.first.offset().rem_euclid(NEARBY);
            let far = std::mem::replace(&mut place.offsets.first, near.into()) - near;
            let distance = place.start.clone() + far * size - zeros.clone();
            place.start = zeros + self.code.integer(IntegerOp::And, &distance, &holds);
            place.guard = self.code.whole(Ty::Bool, 1);
        }
    }

    /// Writes `value` to `place`, past the caches if it `streams`.
    pub(super) fn write(&mut self, mut place: Place, value: Vector, streams: bool) {
        if place.offsets.is_uniform() {
            (place.offsets.stride, place.active) = (1.into(), Active::First(1));
        }
        let value = match place.dtype {
            DType::Bool => self.code.convert(Ty::I32, value),
            DType::BF16 => self.code.narrow(DType::BF16, value),
            _ => value,
        };
        let access = Access { streams, ..self.access(place) };
        self.code.push(Statement::Store(access, value.reg));
    }

    /// The elements that `store` writes.
    pub(super) fn destination(&mut self, store: &Store, frame: Frame<'_>) -> Place {
        self.place(self.kernel.inputs.len() + store.output, &store.index, &[], frame)
    }

    /// Makes a `store` that combines its value with the one that is there by `op`.
    pub(super) fn combine(&mut self, store: &Store, op: ReduceOp, frame: Frame<'_>) {
        let place = self.destination(store, frame);
        let old = self.load(place.clone(), true);
        let value = self.code.binary(op.binary(), old, frame.get(store.value));
        self.write(place, value, frame.point.streams);
    }

    /// The elements of the caller's tile.
    pub(super) fn tile_place(&mut self, frame: Frame<'_>) -> Place {
        let tile = self.nest.tile.as_ref().expect("the nest has a tile");
        let (row, mut offsets) =
            (self.offsets(&tile.row, frame), self.offsets(&tile.column, frame));
        let row_stride = self.local(Local::RowStride);
        offsets.first = offsets.first + self.code.product(&row.first, &row_stride);
        let (start, guard) = (self.local(Local::Memory), self.code.whole(Ty::Bool, 1));
        let held = tile.given.or(tile.yields).expect("a tile that is accessed holds a value");
        let dtype = self.kernel.body.ty(held).dtype();
        Place { dtype, start, offsets, guard, active: frame.point.active }
    }
}

/// Whether `bound` holds, if that is the same for all active lanes whenever the point is reached.
fn decide(bound: &Bound, frame: Frame<'_>) -> Option<bool> {
    let offset = i128::from(bound.index.offset().known()?);
    let (mut least, mut greatest) = (offset, offset);
    for (term, coefficient) in bound.index.terms() {
        let (Term::Axis(axis), coefficient) = (term, coefficient.known()?) else { return None };
        let [a, b] =
            frame.point.at[axis.0].limits.map(|at| i128::from(at) * i128::from(coefficient));
        (least, greatest) = (least + a.min(b), greatest + a.max(b));
    }
    let limit = bound.limit.known().map(i128::from);
    if greatest < 0 || limit.is_some_and(|limit| least >= limit) {
        return Some(false);
    }
    (least >= 0 && greatest < limit?).then_some(true)
}
