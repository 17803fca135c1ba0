//! The kernel IR's operations on vectors, in terms of the fewer that a function has.

use pleach_graph::{BinaryOp, DType, ReduceOp, Scalar, UnaryOp};
use pleach_kernel::Ty;

use super::{Builder, Class, IntegerOp, Linear, Op, Shuffle, Vector};

/// The bits of a lane of a mask that is set.
const SET: u64 = u32::MAX as u64;

impl Vector {
    /// The same bits as another type.
    pub(crate) fn as_type(self, ty: Ty) -> Self {
        Self { ty, ..self }
    }

    fn as_bits(self) -> Self {
        self.as_type(if Class::of(self.ty) == Class::Wide { Ty::I64 } else { Ty::I32 })
    }
}

/// The op that gives `op` of `a` and `b`.
pub(super) fn binary_op(op: BinaryOp, a: Vector, b: Vector) -> Op {
    match (op, a.ty) {
        (BinaryOp::Max | BinaryOp::Add, Ty::Bool) => {
            Op::Binary(BinaryOp::Or, Ty::I32, a.reg, b.reg)
        }
        (BinaryOp::Min | BinaryOp::Mul, Ty::Bool) => {
            Op::Binary(BinaryOp::And, Ty::I32, a.reg, b.reg)
        }
        (_, Ty::Bool) => Op::Binary(op, Ty::I32, a.reg, b.reg),
        _ => Op::Binary(op, a.ty, a.reg, b.reg),
    }
}

/// The reduction of numbers that does what `op` does to `ty`. A lane of a mask that is set is -1.
fn on_numbers(op: ReduceOp, ty: Ty) -> (ReduceOp, Ty) {
    match (op, ty) {
        (ReduceOp::Max | ReduceOp::Sum, Ty::Bool) => (ReduceOp::Min, Ty::I32),
        (ReduceOp::Min | ReduceOp::Product, Ty::Bool) => (ReduceOp::Max, Ty::I32),
        _ => (op, ty),
    }
}

impl Builder {
    pub(crate) fn vector(&mut self, ty: Ty, op: Op) -> Vector {
        Vector { reg: self.pure(Class::of(ty), op), ty }
    }

    /// The constant with these [bits](Ty::bits).
    pub(crate) fn bits(&mut self, ty: Ty, bits: u64) -> Vector {
        let bits = if ty == Ty::Bool && bits != 0 { SET } else { bits };
        self.vector(ty, Op::Constant(Class::of(ty), bits))
    }

    /// `number` cast to `ty`.
    pub(crate) fn whole(&mut self, ty: Ty, number: i64) -> Vector {
        self.bits(ty, ty.bits(Scalar::Int(number)))
    }

    pub(crate) fn single(&mut self, number: f32) -> Vector {
        self.bits(Ty::F32, number.to_bits().into())
    }

    pub(crate) fn identity(&mut self, op: ReduceOp, ty: Ty) -> Vector {
        self.bits(ty, ty.bits(op.identity(ty.dtype())))
    }

    pub(crate) fn lane_numbers(&mut self) -> Vector {
        self.vector(Ty::I32, Op::LaneNumbers)
    }

    /// `integer` in every lane, as an `I32`.
    pub(crate) fn splat(&mut self, integer: &Linear) -> Vector {
        match integer.known() {
            Some(number) => self.whole(Ty::I32, number),
            None => {
                let reg = self.materialise(integer);
                self.vector(Ty::I32, Op::Splat(reg))
            }
        }
    }

    /// A mask that is the same in all lanes. `holds` is -1 or 0.
    pub(crate) fn mask(&mut self, holds: &Linear) -> Vector {
        let mask = self.splat(holds).as_type(Ty::Bool);
        self.conditions.insert(mask.reg, holds.clone());
        mask
    }

    /// The first lane of an `I32` or a mask.
    pub(crate) fn first_lane(&mut self, vector: Vector) -> Linear {
        match self.as_constant(vector.reg) {
            Some(bits) => i64::from(bits as i32).into(),
            None if self.conditions.contains_key(&vector.reg) => {
                self.conditions[&vector.reg].clone()
            }
            None => self.pure(Class::Integer, Op::FirstLane(vector.reg)).into(),
        }
    }

    /// A mask of the first `count` lanes.
    pub(crate) fn first_lanes(&mut self, count: &Linear) -> Vector {
        if count.known().is_some_and(|count| count >= self.target.lanes as i64) {
            return self.whole(Ty::Bool, 1);
        }
        let (numbers, count) = (self.lane_numbers(), self.splat(count));
        self.binary(BinaryOp::Lt, numbers, count)
    }

    /// What a mask is, if it is the same everywhere.
    pub(crate) fn decided(&self, mask: Vector) -> Option<bool> {
        self.as_constant(mask.reg).map(|bits| bits != 0)
    }

    /// `op`, which is not a math function.
    pub(crate) fn unary(&mut self, op: UnaryOp, a: Vector) -> Vector {
        let sign = if Class::of(a.ty) == Class::Wide { i64::MIN } else { i32::MIN.into() };
        match (op, a.ty.dtype().is_float()) {
            (UnaryOp::Neg, true) => self.with_whole(BinaryOp::Xor, a.as_bits(), sign).as_type(a.ty),
            (UnaryOp::Abs, true) => {
                self.with_whole(BinaryOp::And, a.as_bits(), !sign).as_type(a.ty)
            }
            (UnaryOp::Not, _) => self.with_whole(BinaryOp::Xor, a, -1),
            (UnaryOp::IsNan, _) => self.binary(BinaryOp::Ne, a, a),
            (UnaryOp::Abs, false) if a.ty == Ty::U32 => a,
            (UnaryOp::Abs, false) => {
                let negated = self.unary(UnaryOp::Neg, a);
                self.binary(BinaryOp::Max, a, negated)
            }
            (UnaryOp::Neg, false) => {
                let zero = self.whole(a.ty, 0);
                self.binary(BinaryOp::Sub, zero, a)
            }
            _ => self.vector(a.ty, Op::Unary(op, a.ty, a.reg)),
        }
    }

    pub(crate) fn binary(&mut self, op: BinaryOp, a: Vector, b: Vector) -> Vector {
        // Renderers look for a constant in second place.
        let swaps = op.is_commutative() && self.as_constant(a.reg).is_some();
        let (a, b) = if swaps { (b, a) } else { (a, b) };
        let is_exact = !a.ty.dtype().is_float();
        match (op, self.as_constant(b.reg)) {
            (BinaryOp::And, Some(SET)) if a.ty == Ty::Bool => a,
            (BinaryOp::And, Some(0)) => b,
            (BinaryOp::Add | BinaryOp::Sub, Some(0)) | (BinaryOp::Mul, Some(1)) if is_exact => a,
            (BinaryOp::And, _)
                if [a, b].iter().all(|mask| self.conditions.contains_key(&mask.reg)) =>
            {
                let [first, second] = [a, b].map(|mask| self.first_lane(mask));
                let both = self.integer(IntegerOp::And, &first, &second);
                self.mask(&both).as_type(a.ty)
            }
            (BinaryOp::Div | BinaryOp::Rem, _) if is_exact && self.target.in_registers => {
                self.composed_division(op, a, b)
            }
            _ => self.vector(if op.is_comparison() { Ty::Bool } else { a.ty }, binary_op(op, a, b)),
        }
    }

    /// `op` of `a` and `number`.
    pub(crate) fn with_whole(&mut self, op: BinaryOp, a: Vector, number: i64) -> Vector {
        let b = self.whole(a.ty, number);
        self.binary(op, a, b)
    }

    /// See [`Op::Fma`].
    pub(crate) fn fma(&mut self, negated: [bool; 2], operands: [Vector; 3]) -> Vector {
        let ty = operands[0].ty;
        self.vector(ty, Op::Fma { ty, negated, operands: operands.map(|operand| operand.reg) })
    }

    /// `a / b` for `F32`s, with the division itself left outside the loops that `b` is outside.
    ///
    /// The reciprocal of a subnormal or huge `b` is not a normal number, so then both are scaled.
    pub(crate) fn divide_by_reciprocal(&mut self, a: Vector, b: Vector) -> Vector {
        let size = self.unary(UnaryOp::Abs, b);
        let [tiny, huge, up, down, one] =
            [f32::MIN_POSITIVE, 1.0 / f32::MIN_POSITIVE, 16_777_216.0, 0.25, 1.0]
                .map(|number| self.single(number));
        let is_tiny = self.binary(BinaryOp::Lt, size, tiny);
        let is_huge = self.binary(BinaryOp::Lt, huge, size);
        let scale = self.select(is_tiny, up, one);
        let scale = self.select(is_huge, down, scale);
        let [a, b] = [a, b].map(|operand| self.binary(BinaryOp::Mul, operand, scale));
        let reciprocal = self.binary(BinaryOp::Div, one, b);
        self.binary(BinaryOp::Mul, a, reciprocal)
    }

    pub(crate) fn select(&mut self, mask: Vector, if_set: Vector, if_clear: Vector) -> Vector {
        let is_zero = self.as_constant(if_clear.reg) == Some(0);
        match self.decided(mask) {
            Some(true) => if_set,
            Some(false) => if_clear,
            None if is_zero && Class::of(if_set.ty) == Class::Narrow => {
                self.binary(BinaryOp::And, mask.as_bits(), if_set.as_bits()).as_type(if_set.ty)
            }
            None => self.vector(if_set.ty, Op::Select(mask.reg, if_set.reg, if_clear.reg)),
        }
    }

    /// A cast, as by [`Scalar::cast`].
    pub(crate) fn convert(&mut self, to: Ty, a: Vector) -> Vector {
        match (a.ty, to) {
            (from, _) if from == to => a,
            (Ty::I32, Ty::U32) | (Ty::U32, Ty::I32) => a.as_type(to),
            (_, Ty::Bool) => self.with_whole(BinaryOp::Ne, a, 0),
            (Ty::Bool, _) => {
                let [one, zero] = [1, 0].map(|number| self.whole(to, number));
                self.select(a, one, zero)
            }
            (from, _) => {
                let composed =
                    self.target.in_registers.then(|| self.composed_cast(to, a)).flatten();
                composed.unwrap_or_else(|| self.vector(to, Op::Convert { from, to, value: a.reg }))
            }
        }
    }

    /// `a` rounded or wrapped to the values of `dtype`.
    pub(crate) fn narrow(&mut self, dtype: DType, a: Vector) -> Vector {
        match dtype {
            DType::U8 => self.with_whole(BinaryOp::And, a, 0xFF),
            DType::U16 => self.with_whole(BinaryOp::And, a, 0xFFFF),
            DType::I8 | DType::I16 => {
                let spare = 32 - 8 * dtype.size() as i64;
                let raised = self.with_whole(BinaryOp::Shl, a, spare);
                self.with_whole(BinaryOp::Shr, raised, spare)
            }
            DType::F16 => self.vector(Ty::F32, Op::RoundToHalf(a.reg)),
            DType::BF16 => {
                let kept = self.with_whole(BinaryOp::Shr, a.as_bits(), 16);
                let is_odd = self.with_whole(BinaryOp::And, kept, 1);
                let half = self.with_whole(BinaryOp::Add, is_odd, 0x7FFF);
                let raised = self.binary(BinaryOp::Add, a.as_bits(), half);
                // The sum may have carried a NaN over into a number.
                let is_nan = self.unary(UnaryOp::IsNan, a);
                let raised = self.binary(BinaryOp::Or, raised, is_nan.as_bits());
                self.with_whole(BinaryOp::And, raised, !0xFFFF).as_type(Ty::F32)
            }
            _ => a,
        }
    }

    pub(crate) fn shuffle(&mut self, shuffle: Shuffle, a: Vector) -> Vector {
        if self.is_uniform(a) { a } else { self.vector(a.ty, Op::Shuffle(shuffle, a.reg)) }
    }

    /// The last lane of `a`, in every lane.
    pub(crate) fn last_lane(&mut self, a: Vector) -> Vector {
        self.shuffle(Shuffle::Last, a)
    }

    /// All lanes of `a` combined, in every lane.
    pub(crate) fn fold(&mut self, op: ReduceOp, mut a: Vector) -> Vector {
        if !self.target.in_registers {
            let (op, ty) = on_numbers(op, a.ty);
            a = self.vector(a.ty, Op::Fold(op, ty, a.reg));
        } else {
            for distance in self.doublings() {
                let swapped = self.shuffle(Shuffle::Swap(distance), a);
                a = self.binary(op.binary(), a, swapped);
            }
        }
        self.assume_uniform(a);
        a
    }

    /// Each lane of `a` combined with those before it.
    pub(crate) fn prefix(&mut self, op: ReduceOp, mut a: Vector) -> Vector {
        if !self.target.in_registers {
            let (op, ty) = on_numbers(op, a.ty);
            return self.vector(a.ty, Op::Prefix(op, ty, a.reg));
        }
        for distance in self.doublings() {
            let earlier = self.shuffle(Shuffle::Up(distance), a);
            let combined = self.binary(op.binary(), a, earlier);
            let has_no_earlier = self.first_lanes(&(distance as i64).into());
            a = self.select(has_no_earlier, a, combined);
        }
        a
    }

    /// 1, 2, 4 and so on, below the number of lanes.
    fn doublings(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.target.lanes.ilog2()).map(|power| 1 << power)
    }
}
