//! Keeps shader compilers from rewriting floats by rules that hold only for real numbers.
//!
//! WGSL lets them turn `(x + y) - y` into `x`, `x * y + x * z` into `x * (y + z)` and `0 * x` into 0.
//! A *fence* adds a hidden 0 to the bits of an operand, so that nothing is known about it. Such a
//! rewrite has to know one of three things, and each is fenced off wherever it shows:
//!
//! - a constant's value. Fencing one costs nothing for each element;
//! - that two operands have an *origin* in common: a load, a product or an index;
//! - that an operand is a *power*, which joins with others: a quotient, a root or an exponential.
//!
//! What is left is `a * b + c` as one operation, which graphs allow.

use pleach_graph::{BinaryOp, UnaryOp};
use pleach_kernel::{AxisSet, Body, Inst, Value};

/// For each value of a body, what a compiler can see of how it was made.
pub(super) struct Fences(Vec<Seen>);

#[derive(Clone, Copy, Default)]
struct Seen {
    /// A bit for each origin. Where there are too many, some share one, which only adds fences.
    origins: u128,
    /// Whether it is a power, or has one as a factor.
    has_power: bool,
    /// The number of axes that it varies with.
    rank: usize,
}

impl Fences {
    /// `dependence` is that of [`Kernel::dependence`](pleach_kernel::Kernel::dependence).
    pub fn new(body: &Body, dependence: &[AxisSet]) -> Self {
        let (mut seen, mut count) = (Vec::<Seen>::with_capacity(body.len()), 0);
        for (value, inst) in body.iter() {
            let operands = || inst.operands().into_iter().map(|operand| seen[operand.index()]);
            let origins = match inst {
                Inst::Load { .. } | Inst::Index(_) | Inst::Product | Inst::Attended => {
                    count += 1;
                    1_u128.rotate_left(count)
                }
                _ => operands().fold(0, |all, operand| all | operand.origins),
            };
            let has_power = match inst {
                Inst::Unary(UnaryOp::Sqrt | UnaryOp::Exp, _) | Inst::Binary(BinaryOp::Div, ..) => {
                    true
                }
                Inst::Binary(BinaryOp::Add | BinaryOp::Sub, ..)
                | Inst::Fma(..)
                | Inst::Load { .. }
                | Inst::Bitcast(..) => false,
                _ => operands().any(|operand| operand.has_power),
            };
            seen.push(Seen { origins, has_power, rank: dependence[value.index()].iter().count() });
        }
        Self(seen)
    }

    /// Whether to fence `x` as the only operand of `op` on floats.
    pub fn for_unary(&self, body: &Body, op: UnaryOp, x: Value) -> bool {
        self.is_known(body, x) || (op == UnaryOp::Sqrt && !matches!(body[x], Inst::Load { .. }))
    }

    /// Whether to fence each operand of `op` on floats.
    pub fn for_binary(&self, body: &Body, op: BinaryOp, operands: [Value; 2]) -> [bool; 2] {
        let [a, b] = operands.map(|operand| self.0[operand.index()]);
        let (known, is_related) =
            (operands.map(|operand| self.is_known(body, operand)), a.origins & b.origins != 0);
        let needs_one = match op {
            BinaryOp::Max | BinaryOp::Min => return [false; 2],
            BinaryOp::Div if is_one(body, operands[0]) => return [false, known[1] || b.has_power],
            BinaryOp::Div if b.has_power => return [known[0], true],
            _ if known.contains(&true) => return known,
            BinaryOp::Add => is_related && operands[0] != operands[1],
            BinaryOp::Sub | BinaryOp::Div => is_related,
            BinaryOp::Mul if is_related => a.has_power || b.has_power,
            BinaryOp::Mul => a.has_power && b.has_power,
            // A comparison would join with a select of its operands, as a `max` that drops NaN.
            _ => true,
        };
        // The cheaper one changes less often, or is not a product that an addition could take in.
        let is_product = |at: usize| matches!(body[operands[at]], Inst::Binary(BinaryOp::Mul, ..));
        let is_first = (a.rank, is_product(0)) < (b.rank, is_product(1));
        [needs_one && is_first, needs_one && !is_first]
    }

    /// Whether a compiler may be able to work out `value`. It knows the indices of unrolled loops,
    /// and the exact algebra of integers.
    fn is_known(&self, body: &Body, value: Value) -> bool {
        match body[value] {
            Inst::Convert(_, from) if !body.ty(from).dtype().is_float() => {
                !matches!(body[from], Inst::Load { .. })
            }
            _ => self.0[value.index()].origins == 0,
        }
    }
}

/// The two factors of `value`, if the second is a moderate constant. `exp` multiplies its operand by
/// a constant of its own, and the two may be joined.
pub(super) fn as_scaled(body: &Body, value: Value) -> Option<[Value; 2]> {
    let Inst::Binary(BinaryOp::Mul, a, b) = body[value] else { return None };
    let is_moderate = |factor| {
        body.as_constant(factor).is_some_and(|factor| (1e-9..1e9).contains(&factor.to_f64().abs()))
    };
    [[a, b], [b, a]].into_iter().find(|&[_, factor]| is_moderate(factor))
}

fn is_one(body: &Body, value: Value) -> bool {
    body.as_constant(value).is_some_and(|constant| constant.to_f64() == 1.0)
}
