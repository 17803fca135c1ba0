//! Keeps shader compilers from rewriting floats by rules that hold only for real numbers.
//!
//! WGSL lets them turn `(x + y) - y` into `x`, `x * y + x * z` into `x * (y + z)` and `0 * x` into 0.
//! An *optimisation barrier* adds a hidden 0 to the bits of an operand, so that nothing is known about
//! it. To gain from such a rewrite a compiler has to see one of five things, so each is hidden:
//!
//! - the value of a constant, or of an integer that is converted. Hiding a constant costs nothing
//!   for each element;
//! - that two operands have an *origin* in common: a load, a product, an index or a constant;
//! - that an operand is a *power*, which joins with others: a quotient, a root or an exponential;
//! - that two *parts* of a sum or a product both stay the same along an axis, and so could be
//!   combined once for all its positions;
//! - that a term is added to a sum of two products, which it could go between.
//!
//! What is left is `a * b + c` as one operation, which graphs allow. Where they do not, the product
//! is narrowed to its own type, which is a barrier too.

use indexmap::IndexSet;
use pleach_graph::{BinaryOp, ReduceOp, UnaryOp};
use pleach_kernel::{AxisSet, Body, Form, Inst, Kernel, Role, Ty, Value};

/// For each value of a body, what a compiler can see of how it was made.
pub(super) struct Barriers(Vec<Seen>);

#[derive(Clone, Copy)]
struct Seen {
    /// The most instructions between it and a load or a constant.
    depth: usize,
    /// Whether it is made of constants alone.
    is_constant: bool,
    /// A bit for each origin. Where there are too many, some share one, which only adds barriers.
    origins: u128,
    /// Whether it is a power, or has one as a factor.
    has_power: bool,
    /// The axes that it varies with.
    axes: AxisSet,
    /// If it is a sum or a product: which, and the axes that all its parts vary with.
    parts: Option<(Grouping, AxisSet)>,
    /// Whether it is a term or a factor in a reduction that a compiler could take something out of.
    is_loose_term: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Grouping {
    Sum,
    Product,
}

impl Grouping {
    fn of(op: BinaryOp) -> Option<Self> {
        match op {
            BinaryOp::Add | BinaryOp::Sub => Some(Self::Sum),
            BinaryOp::Mul | BinaryOp::Div => Some(Self::Product),
            _ => None,
        }
    }
}

impl Seen {
    fn is_product(&self) -> bool {
        self.parts_in(Some(Grouping::Product)).is_some()
    }

    /// The axes that all its parts vary with, if it is that kind of `grouping`.
    fn parts_in(&self, grouping: Option<Grouping>) -> Option<AxisSet> {
        self.parts.filter(|(own, _)| Some(*own) == grouping).map(|(_, axes)| axes)
    }
}

impl Barriers {
    /// `dependence` is that of [`Kernel::dependence`].
    pub fn new(kernel: &Kernel, dependence: &[AxisSet]) -> Self {
        let (mut seen, mut numbered) = (Vec::<Seen>::new(), IndexSet::new());
        for (value, inst) in kernel.body.iter() {
            let operands = || inst.operands().into_iter().map(|operand| seen[operand.index()]);
            let depth = operands().map(|operand| operand.depth + 1).max().unwrap_or(0);
            let is_source = matches!(
                inst,
                Inst::Load { .. } | Inst::Index(_) | Inst::Product(_) | Inst::Attended
            );
            let is_constant = !is_source && operands().all(|operand| operand.is_constant);
            // A constant looks the same behind all the barriers of one depth.
            let constants = inst.operands().into_iter().filter(|own| seen[own.index()].is_constant);
            let own = constants.filter(|_| is_arithmetic(inst)).chain(is_source.then_some(value));
            let origins = own
                .map(|origin| 1_u128.rotate_left(numbered.insert_full((origin, depth)).0 as u32))
                .chain(operands().filter(|_| !is_source).map(|operand| operand.origins))
                .fold(0, |all, origins| all | origins);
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
            let parts = match *inst {
                Inst::Unary(UnaryOp::Neg, x) => seen[x.index()].parts,
                Inst::Binary(op, a, b) => Grouping::of(op).map(|grouping| {
                    let [a, b] = [a, b].map(|operand| seen[operand.index()]);
                    let [a, b] = [a, b].map(|own| own.parts_in(Some(grouping)).unwrap_or(own.axes));
                    (grouping, a.without(a.without(b)))
                }),
                _ => None,
            };
            let axes = dependence[value.index()];
            seen.push(Seen {
                depth,
                is_constant,
                origins,
                has_power,
                axes,
                parts,
                is_loose_term: false,
            });
        }
        let mut barriers = Self(seen);
        barriers.find_loose_terms(kernel);
        barriers
    }

    fn find_loose_terms(&mut self, kernel: &Kernel) {
        let lacks = |axes: AxisSet, role| !kernel.axes_of(role).without(axes).is_empty();
        for (_, inst) in kernel.body.iter() {
            let (term, role) = match *inst {
                Inst::Reduce(ReduceOp::Sum | ReduceOp::Product, term) => (term, Role::Reduced),
                Inst::Running(ReduceOp::Sum | ReduceOp::Product, term) => (term, Role::Serial),
                _ => continue,
            };
            let seen = &mut self.0[term.index()];
            seen.is_loose_term = kernel.body.ty(term).dtype().is_float()
                && seen.parts.is_some_and(|(_, axes)| lacks(axes, role));
        }
        let factors = match kernel.form {
            Form::Contraction { left, right, .. } => {
                vec![(left, Role::Depth), (right, Role::Depth)]
            }
            Form::Attention { key, value, .. } => vec![(key, Role::Depth), (value, Role::Key)],
            _ => Vec::new(),
        };
        for (factor, role) in factors {
            let seen = &mut self.0[factor.index()];
            seen.is_loose_term |= lacks(seen.axes, role);
        }
    }

    /// The number of the barrier for an operand of `value`. It differs from those in the operand's own
    /// making, but not among the taps of a stencil, which lanes can then still share.
    pub fn number(&self, value: Value, side: usize) -> usize {
        2 * self.0[value.index()].depth + side
    }

    /// Whether to hide each term or factor that `value` gives to a reduction or a product.
    pub fn for_term(&self, value: Value) -> bool {
        self.0[value.index()].is_loose_term
    }

    /// Whether to hide `x` as the only operand of `op` on floats.
    pub fn for_unary(&self, body: &Body, op: UnaryOp, x: Value) -> bool {
        self.0[x.index()].is_constant
            || (op == UnaryOp::Sqrt && !matches!(body[x], Inst::Load { .. }))
    }

    /// Whether to hide each operand of `op` on floats.
    pub fn for_binary(&self, body: &Body, op: BinaryOp, operands: [Value; 2]) -> [bool; 2] {
        let seen = operands.map(|operand| self.0[operand.index()]);
        let parts = seen.map(|own| own.parts_in(Grouping::of(op)));
        let [a, b] = [0, 1].map(|side| parts[side].unwrap_or(seen[side].axes));
        let invites_regrouping = a | b != seen[0].axes | seen[1].axes;
        let identities = self.against_identities(body, op, operands);
        let is_addition = Grouping::of(op) == Some(Grouping::Sum);
        [0, 1].map(|side| {
            identities[side]
                || (invites_regrouping && parts[side].is_some())
                || (is_addition && self.is_sum_of_two_products(body, operands[side]))
        })
    }

    /// Mesa turns `(a * b + c * d) + e` into `a * b + (c * d + e)`, to fuse both products.
    fn is_sum_of_two_products(&self, body: &Body, mut value: Value) -> bool {
        while let Inst::Unary(UnaryOp::Neg, negated) = body[value] {
            value = negated;
        }
        let Inst::Binary(BinaryOp::Add | BinaryOp::Sub, a, b) = body[value] else { return false };
        [a, b].iter().all(|term| self.0[term.index()].is_product())
    }

    fn against_identities(&self, body: &Body, op: BinaryOp, operands: [Value; 2]) -> [bool; 2] {
        let [a, b] = operands.map(|operand| self.0[operand.index()]);
        let known = [a.is_constant, b.is_constant];
        let is_related = a.origins & b.origins != 0;
        let needs_one = match op {
            BinaryOp::Max | BinaryOp::Min => return [false; 2],
            BinaryOp::Div if is_one(body, operands[0]) => return [false, known[1] || b.has_power],
            BinaryOp::Div if b.has_power => return [known[0], true],
            _ if known.contains(&true) => return known,
            BinaryOp::Add | BinaryOp::Sub | BinaryOp::Div => is_related,
            BinaryOp::Mul if is_related => {
                [a, b].iter().any(|own| own.has_power || own.is_product())
            }
            BinaryOp::Mul => a.has_power && b.has_power,
            // A comparison would join with a select of its operands, as a `max` that drops NaN.
            _ => true,
        };
        // The cheaper one changes less often, or is not a product that an addition could take in.
        let cost = |own: Seen| (own.axes.iter().count(), own.is_product());
        let is_first = cost(a) < cost(b);
        [needs_one && is_first, needs_one && !is_first]
    }
}

/// Whether to hide `from` once it is converted to `ty`. A compiler knows the indices of unrolled
/// loops, the exact algebra of integers, and that a `bool` is 0 or 1.
pub(super) fn for_conversion(body: &Body, ty: Ty, from: Value) -> bool {
    let is_unknown = matches!(body[from], Inst::Load { .. }) && body.ty(from) != Ty::Bool;
    ty.dtype().is_float() && !body.ty(from).dtype().is_float() && !is_unknown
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

fn is_arithmetic(inst: &Inst) -> bool {
    matches!(*inst, Inst::Binary(op, ..) if Grouping::of(op).is_some())
}

fn is_one(body: &Body, value: Value) -> bool {
    body.as_constant(value).is_some_and(|constant| constant.to_f64() == 1.0)
}
