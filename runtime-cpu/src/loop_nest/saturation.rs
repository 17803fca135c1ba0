//! Quantisation in a few instructions. As written, it is a quotient, a rounding, a sum and a
//! saturating cast, which would take longer than a short product before it.

use pleach_graph::{BinaryOp, Scalar, UnaryOp};
use pleach_kernel::{Body, Inst, Ty, Value};

use super::Writer;
use super::values::Frame;
use crate::vector_ir::{Op, Vector};

/// Limits and zero points up to this size are exact as floats, and so are their sums.
const SMALL: f64 = (1 << 16) as f64;

/// A divisor within this factor of 1 leaves no remainder that matters subnormal.
const ORDINARY: f32 = (1_u64 << 60) as f32;

/// `round(steps) + zero`, as an integer from `least` to `greatest`.
struct Saturation {
    steps: Value,
    /// A whole number of no great size.
    zero: Option<Value>,
    least: i64,
    greatest: i64,
}

fn small_constant(body: &Body, value: Value) -> Option<i64> {
    let number = body.as_constant(value)?.to_f64();
    (number.fract() == 0.0 && number.abs() <= SMALL).then_some(number as i64)
}

/// Whether the float `value` is a small whole number, or NaN.
fn is_small_whole(body: &Body, value: Value) -> bool {
    let Inst::Unary(UnaryOp::Round, rounded) = body[value] else {
        return small_constant(body, value).is_some();
    };
    let Inst::Binary(BinaryOp::Min, raised, greatest) = body[rounded] else { return false };
    let Inst::Binary(BinaryOp::Max, _, least) = body[raised] else { return false };
    small_constant(body, least).and(small_constant(body, greatest)).is_some()
}

impl Saturation {
    fn of(body: &Body, value: Value) -> Option<Self> {
        let Inst::Binary(BinaryOp::Min, raised, greatest) = body[value] else { return None };
        let Inst::Binary(BinaryOp::Max, converted, least) = body[raised] else { return None };
        let Inst::Convert(Ty::I32, whole) = body[converted] else { return None };
        let (rounded, zero) = match body[whole] {
            Inst::Binary(BinaryOp::Add, a, b) if is_small_whole(body, b) => (a, Some(b)),
            _ => (whole, None),
        };
        let Inst::Unary(UnaryOp::Round, steps) = body[rounded] else { return None };
        let [least, greatest] = [small_constant(body, least)?, small_constant(body, greatest)?];
        let holds_zero = least <= 0 && greatest >= 0;
        (body.ty(steps) == Ty::F32 && holds_zero).then_some(Self { steps, zero, least, greatest })
    }
}

impl Writer<'_> {
    /// `value`, if it is a quantisation whose operands are at hand. What it passes over is then dead.
    pub(super) fn quantised(&mut self, value: Value, frame: Frame<'_>) -> Option<Vector> {
        let body = &self.kernel.body;
        let Saturation { steps, zero, least, greatest } =
            Saturation::of(body, value).filter(|_| self.code.target.in_registers)?;
        let known_zero = zero.map_or(Some(0), |zero| small_constant(body, zero));
        let (steps_vector, zero) =
            (frame.find(steps)?, zero.map_or(Some(None), |zero| frame.find(zero).map(Some))?);
        let quotient = match body[steps] {
            Inst::ExactDiv(a, b) => frame.find(a).zip(body.as_constant(b).map(Scalar::to_f64)),
            _ => None,
        };
        let code = &mut self.code;

        // Only the top needs a limit as a float. Any other failure to convert gives the least integer.
        let (limited, zero, nan_source) = match (known_zero, quotient) {
            (Some(zero), Some((a, divisor)))
                if (1.0 / ORDINARY..ORDINARY).contains(&(divisor as f32)) =>
            {
                // The remainder of a product with the reciprocal is exact, and mends its last bit.
                let (divisor, top) = (divisor as f32, (greatest - zero) as f32);
                let [limit, reciprocal, divisor] =
                    [top * divisor, 1.0 / divisor, divisor].map(|n| code.single(n));
                let a = code.binary(BinaryOp::Min, a, limit);
                let guess = code.binary(BinaryOp::Mul, a, reciprocal);
                let rest = code.fma([true, false], [guess, divisor, a]);
                (code.fma([false; 2], [rest, reciprocal, guess]), code.whole(Ty::I32, zero), a)
            }
            (Some(zero), _) => {
                let top = code.single((greatest - zero) as f32);
                let limited = code.binary(BinaryOp::Min, steps_vector, top);
                (limited, code.whole(Ty::I32, zero), limited)
            }
            (None, _) => {
                let (zero, greatest) = (zero?, code.single(greatest as f32));
                let top = code.binary(BinaryOp::Sub, greatest, zero);
                let limited = code.binary(BinaryOp::Min, steps_vector, top);
                (limited, code.convert(Ty::I32, zero), limited)
            }
        };
        let (nearest, lowest) =
            (code.vector(Ty::I32, Op::Nearest(limited.reg)), code.whole(Ty::I32, least));
        let bottom = code.binary(BinaryOp::Sub, lowest, zero);
        let bottom = known_zero.map_or(bottom, |zero| code.whole(Ty::I32, least - zero));
        let raised = code.binary(BinaryOp::Max, nearest, bottom);
        let codes = code.binary(BinaryOp::Add, raised, zero);
        if least == 0 {
            return Some(codes);
        }
        let (is_number, nothing) =
            (code.binary(BinaryOp::Eq, nan_source, nan_source), code.whole(Ty::I32, 0));
        Some(code.select(is_number, codes, nothing))
    }
}
