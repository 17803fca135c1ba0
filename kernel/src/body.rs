//! The scalar program of a kernel, in SSA form with no control flow.

use std::fmt;

use indexmap::IndexMap;
use pleach_graph::{BinaryOp, DType, Dim, ReduceOp, Scalar, UnaryOp};
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::{Bound, Guard, Index, Term, Ty, Value};

/// One scalar operation. The graph's ops mean here exactly what they mean in a graph.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant's doc describes its fields")]
pub enum Inst {
    /// A constant, by its [bits](Ty::bits).
    Const(Ty, u64),
    /// The value of an index, as an `I32`.
    Index(Index),
    /// Whether a bound holds.
    Holds(Bound),
    /// An element of an input, widened to `ty`. Where `guard` fails, 0 and no access.
    Load {
        ty: Ty,
        input: usize,
        index: Index,
        guard: Guard,
    },
    /// The integer `value` as an `I32` in `0..limit`. With `from_end`, a negative one counts from
    /// `limit`. One out of range gives 0 and, if `guard` holds, writes `limit + 1` to the kernel's
    /// [fault output](crate::Kernel::fault_output).
    Position {
        value: Value,
        limit: Dim,
        from_end: bool,
        guard: Guard,
    },
    Unary(UnaryOp, Value),
    Binary(BinaryOp, Value, Value),
    /// A correctly rounded quotient of floats. That of a `Binary` may go through a reciprocal.
    ExactDiv(Value, Value),
    /// A correctly rounded square root.
    ExactSqrt(Value),
    /// `a * b + c` on floats, rounded once where the device can.
    Fma(Value, Value, Value),
    /// `condition, if_true, if_false`.
    Select(Value, Value, Value),
    /// A cast, as by [`Scalar::cast`].
    Convert(Ty, Value),
    /// The same bits as another type of the same width.
    Bitcast(Ty, Value),
    /// A float rounded to a dtype, or an `I32` wrapped to 8 or 16 bits. The type stays. Rounding to
    /// the float's own dtype keeps a product from being fused with an addition.
    Narrow(DType, Value),
    /// The value combined over all [`Role::Reduced`](crate::Role::Reduced) axes, in any order.
    Reduce(ReduceOp, Value),
    /// The value combined over the [`Role::Serial`](crate::Role::Serial) positions so far, this one too.
    Running(ReduceOp, Value),
    /// The sum over the depth axes that the kernel's [`Form`](crate::Form) describes.
    Product(Ty),
    /// The `F32` result of [`Form::Attention`](crate::Form::Attention).
    Attended,
}

impl Inst {
    /// The values that it reads, those inside its indices too.
    pub fn operands(&self) -> SmallVec<[Value; 4]> {
        let mut operands: SmallVec<_> = match *self {
            Self::Position { value: a, .. }
            | Self::Unary(_, a)
            | Self::ExactSqrt(a)
            | Self::Convert(_, a)
            | Self::Bitcast(_, a)
            | Self::Narrow(_, a)
            | Self::Reduce(_, a)
            | Self::Running(_, a) => [a][..].into(),
            Self::Binary(_, a, b) | Self::ExactDiv(a, b) => [a, b][..].into(),
            Self::Fma(a, b, c) | Self::Select(a, b, c) => [a, b, c][..].into(),
            _ => SmallVec::new(),
        };
        self.indices().for_each(|index| operands.extend(index.values()));
        operands
    }

    /// Whether it is a correctly rounded quotient or root.
    pub fn is_exact(&self) -> bool {
        matches!(self, Self::ExactDiv(..) | Self::ExactSqrt(_))
    }

    /// Its indices, those of its guard too.
    pub fn indices(&self) -> impl Iterator<Item = &Index> {
        let own = match self {
            Self::Index(index) | Self::Load { index, .. } => Some(index),
            _ => None,
        };
        own.into_iter().chain(self.bounds().iter().map(|bound| &bound.index))
    }

    /// The bounds that it tests.
    pub fn bounds(&self) -> &[Bound] {
        match self {
            Self::Holds(bound) => std::slice::from_ref(bound),
            Self::Load { guard, .. } | Self::Position { guard, .. } => guard,
            _ => &[],
        }
    }

    /// The instruction with its direct operands and its indices replaced.
    pub fn map(&self, value: &dyn Fn(Value) -> Value, index: &dyn Fn(&Index) -> Index) -> Self {
        let mut inst = self.clone();
        let bound = |bound: &mut Bound| bound.index = index(&bound.index);
        match &mut inst {
            Self::Const(..) | Self::Product(_) | Self::Attended => {}
            Self::Index(own) => *own = index(own),
            Self::Holds(own) => bound(own),
            Self::Load { index: own, guard, .. } => {
                *own = index(own);
                guard.iter_mut().for_each(bound);
            }
            Self::Position { value: a, guard, .. } => {
                *a = value(*a);
                guard.iter_mut().for_each(bound);
            }
            Self::Unary(_, a)
            | Self::ExactSqrt(a)
            | Self::Convert(_, a)
            | Self::Bitcast(_, a)
            | Self::Narrow(_, a)
            | Self::Reduce(_, a)
            | Self::Running(_, a) => *a = value(*a),
            Self::Binary(_, a, b) | Self::ExactDiv(a, b) => [*a, *b] = [*a, *b].map(value),
            Self::Fma(a, b, c) | Self::Select(a, b, c) => [*a, *b, *c] = [*a, *b, *c].map(value),
        }
        inst
    }
}

impl Index {
    /// The body's values that it reads.
    pub fn values(&self) -> SmallVec<[Value; 4]> {
        let mut values = SmallVec::new();
        self.visit(&mut |part| {
            values.extend(part.terms().iter().filter_map(|(term, _)| match term {
                Term::Value(value, _) => Some(*value),
                _ => None,
            }));
        });
        values
    }
}

/// Instructions, each after its operands. Equal instructions are stored once.
#[derive(Clone, Debug, Default)]
pub struct Body(IndexMap<Inst, Ty, FxBuildHasher>);

impl Body {
    /// The value of `inst`, added unless it is there already.
    pub fn push(&mut self, inst: Inst) -> Value {
        let ty = match inst {
            Inst::Const(ty, _) | Inst::Load { ty, .. } | Inst::Product(ty) => ty,
            Inst::Convert(ty, a) | Inst::Bitcast(ty, a) if ty == self.ty(a) => return a,
            Inst::Convert(ty, _) | Inst::Bitcast(ty, _) => ty,
            Inst::Index(_) | Inst::Position { .. } => Ty::I32,
            Inst::Holds(_) | Inst::Unary(UnaryOp::IsNan, _) => Ty::Bool,
            Inst::Binary(op, ..) if op.is_comparison() => Ty::Bool,
            Inst::Attended => Ty::F32,
            Inst::Unary(_, a)
            | Inst::Binary(_, a, _)
            | Inst::ExactDiv(a, _)
            | Inst::ExactSqrt(a)
            | Inst::Fma(a, ..)
            | Inst::Select(_, a, _)
            | Inst::Narrow(_, a)
            | Inst::Reduce(_, a)
            | Inst::Running(_, a) => self.ty(a),
        };
        Value(self.0.insert_full(inst, ty).0 as u32)
    }

    /// `value` cast to `ty`, as a constant.
    pub fn constant(&mut self, ty: Ty, value: Scalar) -> Value {
        self.push(Inst::Const(ty, ty.bits(value)))
    }

    /// `op` of `a`.
    pub fn unary(&mut self, op: UnaryOp, a: Value) -> Value {
        self.push(Inst::Unary(op, a))
    }

    /// `op` of `a` and `b`.
    pub fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        self.push(Inst::Binary(op, a, b))
    }

    /// `values`, of which there is at least one, combined by `op` in order.
    pub fn fold(&mut self, op: BinaryOp, values: &[Value]) -> Value {
        values[1..].iter().fold(values[0], |so_far, &value| self.binary(op, so_far, value))
    }

    /// The type of `value`.
    pub fn ty(&self, value: Value) -> Ty {
        self.0[value.index()]
    }

    /// What `value` is, if it is a constant.
    pub fn as_constant(&self, value: Value) -> Option<Scalar> {
        match self[value] {
            Inst::Const(ty, bits) => Some(ty.scalar(bits)),
            _ => None,
        }
    }

    /// The number of instructions.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has no instructions.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The instructions, operands first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Value, &Inst)> + ExactSizeIterator {
        self.0.keys().enumerate().map(|(position, inst)| (Value(position as u32), inst))
    }

    /// The values that `roots` need, themselves too, operands first. Values for which `given`
    /// holds are listed, but their operands are not followed.
    pub fn needed_by(
        &self,
        roots: impl IntoIterator<Item = Value>,
        given: impl Fn(Value) -> bool,
    ) -> Vec<Value> {
        let mut needed = vec![false; self.len()];
        roots.into_iter().for_each(|root| needed[root.index()] = true);
        for (value, inst) in self.iter().rev() {
            if needed[value.index()] && !given(value) {
                inst.operands().iter().for_each(|operand| needed[operand.index()] = true);
            }
        }
        self.iter().map(|(value, _)| value).filter(|value| needed[value.index()]).collect()
    }
}

impl std::ops::Index<Value> for Body {
    type Output = Inst;

    fn index(&self, value: Value) -> &Inst {
        self.0.get_index(value.index()).expect("a value of this body").0
    }
}

impl fmt::Display for Inst {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Const(ty, bits) => write!(f, "{}", ty.scalar(*bits)),
            Self::Index(index) => write!(f, "index {index}"),
            Self::Holds(_) => f.write_str("true"),
            Self::Load { input, index, .. } => write!(f, "in{input}[{index}]"),
            Self::Position { value, limit, from_end, .. } => {
                write!(
                    f,
                    "position {value} below {limit}{}",
                    if *from_end { " or from the end" } else { "" }
                )
            }
            Self::Unary(op, a) => write!(f, "{op} {a}"),
            Self::Binary(op, a, b) => write!(f, "{op} {a} {b}"),
            Self::ExactDiv(a, b) => write!(f, "exact div {a} {b}"),
            Self::ExactSqrt(a) => write!(f, "exact sqrt {a}"),
            Self::Fma(a, b, c) => write!(f, "fma {a} {b} {c}"),
            Self::Select(condition, a, b) => write!(f, "select {condition} {a} {b}"),
            Self::Convert(_, a) => write!(f, "convert {a}"),
            Self::Bitcast(_, a) => write!(f, "bitcast {a}"),
            Self::Narrow(dtype, a) => write!(f, "narrow {a} to {dtype}"),
            Self::Reduce(op, a) => write!(f, "reduce {op} {a}"),
            Self::Running(op, a) => write!(f, "running {op} {a}"),
            Self::Product(_) => f.write_str("product"),
            Self::Attended => f.write_str("attended"),
        }?;
        self.bounds().iter().try_for_each(|b| write!(f, " if {} in 0..{}", b.index, b.limit))
    }
}
