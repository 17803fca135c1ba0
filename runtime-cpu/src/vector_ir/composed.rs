//! Casts and integer divisions for which registers have no instruction, made of ops that they have.

use pleach_graph::{BinaryOp, UnaryOp};
use pleach_kernel::Ty;

use super::{Builder, Op, Vector};

/// Adding this to a whole `f64` of up to 51 bits leaves it as an integer in the low bits.
const SHIFTER: f64 = (3_u64 << 51) as f64;
const TWO_TO_THE_32: f64 = (1_u64 << 32) as f64;

impl Builder {
    fn double(&mut self, number: f64) -> Vector {
        self.bits(Ty::F64, number.to_bits())
    }

    fn with_double(&mut self, op: BinaryOp, a: Vector, number: f64) -> Vector {
        let b = self.double(number);
        self.binary(op, a, b)
    }

    /// The cast of the number `a`, if it is one of those.
    pub(super) fn composed_cast(&mut self, to: Ty, a: Vector) -> Option<Vector> {
        Some(match (a.ty, to) {
            (Ty::U32, Ty::F32 | Ty::F64) => {
                let high = self.with_whole(BinaryOp::Shr, a, 16);
                let low = self.with_whole(BinaryOp::And, a, 0xFFFF);
                let [high, low] = [high, low].map(|half| self.convert(to, half.as_type(Ty::I32)));
                let scale = self.whole(to, 1 << 16);
                self.fma([false; 2], [high, scale, low])
            }
            (Ty::I64, Ty::F64) => {
                let sign = self.with_whole(BinaryOp::Xor, a, i64::MIN);
                let high = self.with_whole(BinaryOp::Shr, sign, 32);
                let [high, low] = [high, a].map(|half| self.low_word_as_double(half));
                let high = self.with_double(BinaryOp::Sub, high, TWO_TO_THE_32 / 2.0);
                let scale = self.double(TWO_TO_THE_32);
                self.fma([false; 2], [high, scale, low])
            }
            (Ty::I64, Ty::F32) => {
                let exact = self.rounded_to_odd(a);
                let exact = self.convert(Ty::F64, exact);
                self.convert(to, exact)
            }
            (Ty::F32 | Ty::F64, Ty::I64) => self.saturated_long(a),
            (Ty::F32 | Ty::F64, Ty::U32) | (Ty::F64, Ty::I32) => {
                let (least, greatest) = to.dtype().integer_range()?;
                let whole = self.clamped(a, least as f64, greatest as f64);
                self.low_word(to, whole)
            }
            _ => return None,
        })
    }

    /// The quotient or remainder of integers. Either is 0 if `b` is.
    pub(super) fn composed_division(&mut self, op: BinaryOp, a: Vector, b: Vector) -> Vector {
        let [zero, one] = [0, 1].map(|number| self.whole(a.ty, number));
        let is_by_zero = self.binary(BinaryOp::Eq, b, zero);
        let result = if a.ty == Ty::I64 {
            // The instruction faults on both of these.
            let negates = self.with_whole(BinaryOp::Eq, b, -1);
            let is_special = self.binary(BinaryOp::Or, is_by_zero, negates);
            let divisor = self.select(is_special, one, b);
            let result = self.vector(a.ty, Op::Binary(op, a.ty, a.reg, divisor.reg));
            let negated = self.unary(UnaryOp::Neg, result);
            self.select(negates, negated, result)
        } else {
            // An `f64` has bits enough that no quotient is rounded up to a whole number.
            let [dividend, divisor] = [a, b].map(|operand| self.convert(Ty::F64, operand));
            let quotient = self.binary(BinaryOp::Div, dividend, divisor);
            let quotient = self.truncated(quotient);
            let quotient = self.low_word(a.ty, quotient);
            let product = self.binary(BinaryOp::Mul, quotient, b);
            if op == BinaryOp::Div { quotient } else { self.binary(BinaryOp::Sub, a, product) }
        };
        self.select(is_by_zero, zero, result)
    }

    fn truncated(&mut self, a: Vector) -> Vector {
        self.vector(a.ty, Op::Truncate(a.reg))
    }

    /// The float `a` as a whole `f64` within limits. NaN gives 0.
    fn clamped(&mut self, a: Vector, least: f64, greatest: f64) -> Vector {
        let (is_nan, zero) = (self.unary(UnaryOp::IsNan, a), self.whole(a.ty, 0));
        let number = self.select(is_nan, zero, a);
        let number = self.convert(Ty::F64, number);
        let raised = self.with_double(BinaryOp::Max, number, least);
        let lowered = self.with_double(BinaryOp::Min, raised, greatest);
        self.truncated(lowered)
    }

    /// An `I64` whose low 32 bits are those of the whole `f64` `a`.
    fn shifted(&mut self, a: Vector) -> Vector {
        self.with_double(BinaryOp::Add, a, SHIFTER).as_type(Ty::I64)
    }

    fn low_word(&mut self, to: Ty, a: Vector) -> Vector {
        let shifted = self.shifted(a);
        self.convert(to, shifted)
    }

    /// The low 32 bits of an `I64`, without a sign.
    fn low_word_as_double(&mut self, a: Vector) -> Vector {
        let word = self.with_whole(BinaryOp::And, a, u32::MAX.into());
        let shifted = self.with_whole(BinaryOp::Or, word, SHIFTER.to_bits() as i64);
        self.with_double(BinaryOp::Sub, shifted.as_type(Ty::F64), SHIFTER)
    }

    fn saturated_long(&mut self, a: Vector) -> Vector {
        let beyond = -(i64::MIN as f64);
        let whole = self.clamped(a, -beyond, beyond);
        let scaled = self.with_double(BinaryOp::Mul, whole, TWO_TO_THE_32.recip());
        let (high, scale) = (self.unary(UnaryOp::Floor, scaled), self.double(TWO_TO_THE_32));
        let low = self.fma([true, false], [high, scale, whole]);
        let [high, low] = [high, low].map(|half| self.shifted(half));
        let high = self.with_whole(BinaryOp::Shl, high, 32);
        let low = self.with_whole(BinaryOp::And, low, u32::MAX.into());
        let long = self.binary(BinaryOp::Or, high, low);
        let (is_beyond, greatest) =
            (self.with_double(BinaryOp::Eq, whole, beyond), self.whole(Ty::I64, i64::MAX));
        self.select(is_beyond, greatest, long)
    }

    /// An `I64` that an `f64` holds exactly, and that rounds to the same `f32` as `a`.
    fn rounded_to_odd(&mut self, a: Vector) -> Vector {
        const EXACT: i64 = 1 << 53;
        const LOST: i64 = (1 << 11) - 1;
        let lost = self.with_whole(BinaryOp::And, a, LOST);
        let carried = self.with_whole(BinaryOp::Add, lost, LOST);
        let marked = self.binary(BinaryOp::Or, a, carried);
        let odd = self.with_whole(BinaryOp::And, marked, !LOST);
        let raised = self.with_whole(BinaryOp::Add, a, EXACT);
        let excess = self.with_whole(BinaryOp::And, raised, -2 * EXACT);
        let is_exact = self.with_whole(BinaryOp::Eq, excess, 0);
        self.select(is_exact, a, odd)
    }
}
