//! The primitives. Everything else that a graph can say expands to these.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{
    Bind, Branch, DType, Dag, Dim, Distribution, Fused, If, Loop, Opaque, Scalar, Shape, Tensor,
    Trips, Type,
};

named_enum! {
    /// An elementwise function of one operand.
    pub enum UnaryOp {
        Neg = "neg",
        Abs = "abs",
        /// Logical for `bool`, bitwise for integers.
        Not = "not",
        IsNan = "is_nan",
        Floor = "floor",
        Ceil = "ceil",
        /// To nearest, ties to even.
        Round = "round",
        Sqrt = "sqrt",
        Exp = "exp",
        Expm1 = "expm1",
        Log = "log",
        Log1p = "log1p",
        Sin = "sin",
        Cos = "cos",
        Atan = "atan",
        Tanh = "tanh",
        Erf = "erf",
    }
}

impl UnaryOp {
    /// Whether it is defined on `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Neg | Self::Abs => dtype != DType::Bool,
            Self::Not => !dtype.is_float(),
            _ => dtype.is_float(),
        }
    }

    /// Whether it is a math function: one that is approximated, within a documented bound.
    pub fn is_math(self) -> bool {
        use UnaryOp::*;
        matches!(self, Exp | Expm1 | Log | Log1p | Sin | Cos | Atan | Tanh | Erf)
    }
}

named_enum! {
    /// An elementwise function of two operands of one dtype.
    pub enum BinaryOp {
        Add = "add",
        Sub = "sub",
        Mul = "mul",
        /// Integers truncate, and give 0 for a divisor of 0.
        Div = "div",
        /// With the sign of the dividend. Integers give 0 for a divisor of 0.
        Rem = "rem",
        /// As in C. An integer to a negative power is the exact result truncated, or 0.
        Pow = "pow",
        /// NaN if either operand is.
        Max = "max",
        /// NaN if either operand is.
        Min = "min",
        And = "and",
        Or = "or",
        Xor = "xor",
        /// A count that is negative or at least the width shifts every bit out.
        Shl = "shl",
        /// Arithmetic for signed types; counts as for `shl`.
        Shr = "shr",
        Eq = "eq",
        Ne = "ne",
        Lt = "lt",
        Le = "le",
    }
}

impl BinaryOp {
    /// Whether it is defined on `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        use BinaryOp::*;
        match self {
            Add | Sub | Mul | Div | Rem | Pow | Lt | Le => dtype != DType::Bool,
            And | Or | Xor => !dtype.is_float(),
            Shl | Shr => dtype.is_integer(),
            Max | Min | Eq | Ne => true,
        }
    }

    /// Whether its result is a `bool`.
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le)
    }

    /// Whether its operands can change places.
    pub fn is_commutative(self) -> bool {
        use BinaryOp::*;
        matches!(self, Add | Mul | Max | Min | And | Or | Xor | Eq | Ne)
    }
}

named_enum! {
    /// How a reduction, scan or scatter combines elements.
    pub enum ReduceOp {
        Sum = "sum",
        Product = "product",
        Max = "max",
        Min = "min",
    }
}

impl ReduceOp {
    /// The function that combines two elements.
    #[doc(hidden)]
    pub fn binary(self) -> BinaryOp {
        match self {
            Self::Sum => BinaryOp::Add,
            Self::Product => BinaryOp::Mul,
            Self::Max => BinaryOp::Max,
            Self::Min => BinaryOp::Min,
        }
    }

    /// The result for no elements.
    #[doc(hidden)]
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum => Scalar::Int(0),
            Self::Product => Scalar::Int(1),
            Self::Max if dtype == DType::Bool => Scalar::Int(0),
            Self::Max => Scalar::Float(f64::NEG_INFINITY),
            Self::Min => Scalar::Float(f64::INFINITY),
        }
        .cast(dtype)
    }
}

/// What a node computes. Elementwise ops broadcast their operands as in NumPy.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant's doc describes its fields")]
pub enum Op {
    /// A value given at each run.
    Input { name: Arc<str>, ty: Type },
    /// A value known now.
    Constant(Tensor),
    /// The value of a dimension, as an `i64` scalar.
    Size(Dim),
    /// `0, 1, 2, ...` as `i64`, with this length.
    Iota(Dim),
    /// `(x)`.
    Unary(UnaryOp),
    /// `(a, b)`.
    Binary(BinaryOp),
    /// `(condition, if_true, if_false)`.
    Select,
    /// `(x)`, converted as by [`Scalar::cast`].
    Cast(DType),
    /// `(x)`: the same bits, from an `f32` or `f64` to an integer of its width, or back.
    Bitcast(DType),
    /// `(high key, low key, counter, position)`, all `u32`: the random number that they stand for.
    Random(Distribution),
    /// `(x)`: the ascending `axes` are combined, and stay with size 1.
    Reduce { op: ReduceOp, axes: SmallVec<[usize; 4]> },
    /// `(x)`: each element is combined with all those before it along `axis`.
    Scan { op: ReduceOp, axis: usize },
    /// `(x)`: the `i64` positions of the `count` least elements along the last axis, least first.
    /// Equal elements keep their order, and NaNs come last.
    Order { count: Dim },
    /// `(x)`: the discrete Fourier transform of complex numbers, whose two parts are the last axis,
    /// along the axis before that.
    Dft,
    /// `(x)`: the same elements in the same order.
    Reshape(Shape),
    /// `(x)`: axis `i` of the result is axis `order[i]` of `x`.
    Permute(SmallVec<[usize; 4]>),
    /// `(x)`, repeated to this shape.
    Broadcast(Shape),
    /// `(x)`: along `axis`, element `i < length` is element `start + i * step`.
    Slice { axis: usize, start: Dim, length: Dim, step: i64 },
    /// `(x, fill)`: `axis` is extended at both ends with the scalar `fill`.
    Pad { axis: usize, before: Dim, after: Dim },
    /// `(parts...)`, joined along `axis`.
    Concat { axis: usize },
    /// `(x)`: `axis` becomes two, the windows that fit and the `size` taps of each, so that
    /// element `[i, j]` is element `i * stride + j * dilation`.
    Window { axis: usize, size: usize, stride: usize, dilation: usize },
    /// `(x, indices)`: `axis` is replaced by the axes of `indices`. Negative ones count from the end.
    Gather { axis: usize },
    /// `(x, indices, updates)`: `updates[i]` replaces `x[indices[i]]` in order of `i`, or is combined
    /// with it in any order. Negative indices count from the end.
    Scatter { combine: Option<ReduceOp> },
    /// `(x, update, start)`: `update` is written over `x` along `axis`, from the scalar `start`.
    UpdateSlice { axis: usize },
    /// `(a, b)`: the product over the last two axes, with the others broadcast.
    MatMul,
    /// `(x, dx, a, da, b, db, ...)`: `x` itself. Its gradient passes only to `a`, `b` and so on, as
    /// `da` and `db` are computed from the stand-in `dx`. With `x` alone, it passes nowhere.
    WithGradient,
    /// `(operands...)`: the user's own op, with the type that its shape rule gave.
    Opaque { op: Opaque, ty: Type },
    /// `(condition, operands...)`: one of two bodies. The node is its first output.
    If(Arc<If>),
    /// `(operands...)`: a body that is repeated. The node is its first result.
    Loop(Arc<Loop>),
    /// `(x)`: the integers `x`, which become the values of named dimensions.
    Bind(Arc<Bind>),
    /// `(inputs...)`: alternative ways to compute a region. The node is the region's first output.
    Branch(Arc<Branch>),
    /// `(inputs...)`: a region computed by one kernel. The node is the region's first output.
    Fused(Arc<Fused>),
    /// `(region)`: a later result of a node that has several.
    Output(usize),
}

/// The kinds of op that rules speak of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpClass {
    /// Is in memory before the run starts.
    Source,
    /// Follows from an element's position alone.
    Generator,
    /// Computes each element from the operands' elements at the same position.
    Elementwise,
    /// Rearranges elements, by position alone.
    View,
    /// Reads elements at positions given by data.
    Gather,
    /// Combines the elements along some axes.
    Reduce,
    /// Sums products.
    Contraction,
    /// Needs whole lines of its operand, or writes over a copy of its first operand.
    Serial,
    /// Has no kernel IR.
    Opaque,
    /// Decides what runs, or at which sizes.
    Control,
    /// Records a choice of the optimizer.
    Region,
}

impl Op {
    /// What kind of op it is.
    pub fn class(&self) -> OpClass {
        match self {
            Self::Input { .. } | Self::Constant(_) => OpClass::Source,
            Self::Size(_) | Self::Iota(_) => OpClass::Generator,
            Self::Unary(_)
            | Self::Binary(_)
            | Self::Select
            | Self::Cast(_)
            | Self::Bitcast(_)
            | Self::Random(_) => OpClass::Elementwise,
            Self::Reshape(_)
            | Self::Permute(_)
            | Self::Broadcast(_)
            | Self::Slice { .. }
            | Self::Pad { .. }
            | Self::Concat { .. }
            | Self::Window { .. }
            | Self::WithGradient => OpClass::View,
            Self::Gather { .. } => OpClass::Gather,
            Self::Reduce { .. } => OpClass::Reduce,
            Self::MatMul => OpClass::Contraction,
            Self::Scan { .. }
            | Self::Order { .. }
            | Self::Dft
            | Self::Scatter { .. }
            | Self::UpdateSlice { .. } => OpClass::Serial,
            Self::Opaque { .. } => OpClass::Opaque,
            Self::If(_) | Self::Loop(_) | Self::Bind(_) => OpClass::Control,
            Self::Branch(_) | Self::Fused(_) | Self::Output(_) => OpClass::Region,
        }
    }

    /// Its name in errors and in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Input { .. } => "input",
            Self::Constant(_) => "constant",
            Self::Size(_) => "size",
            Self::Iota(_) => "iota",
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Select => "select",
            Self::Cast(_) => "cast",
            Self::Bitcast(_) => "bitcast",
            Self::Random(_) => "random",
            Self::Reduce { .. } => "reduce",
            Self::Scan { .. } => "scan",
            Self::Order { .. } => "order",
            Self::Dft => "dft",
            Self::Reshape(_) => "reshape",
            Self::Permute(_) => "permute",
            Self::Broadcast(_) => "broadcast",
            Self::Slice { .. } => "slice",
            Self::Pad { .. } => "pad",
            Self::Concat { .. } => "concat",
            Self::Window { .. } => "window",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::UpdateSlice { .. } => "update_slice",
            Self::MatMul => "matmul",
            Self::WithGradient => "with_gradient",
            Self::Opaque { .. } => "opaque",
            Self::If(_) => "if",
            Self::Loop(own) if matches!(own.trips, Trips::While(_)) => "while",
            Self::Loop(_) => "loop",
            Self::Bind(_) => "bind",
            Self::Branch(_) => "branch",
            Self::Fused(_) => "fused",
            Self::Output(_) => "result",
        }
    }

    /// The primitives that define it, if it is a `Branch` or a `Fused` op.
    pub fn body(&self) -> Option<&Dag> {
        match self {
            Self::Branch(branch) => Some(&branch.arms[0].body),
            Self::Fused(fused) => Some(&fused.body),
            _ => None,
        }
    }

    /// The op with `change` applied to each of its own dimensions. Nested regions stay as they are.
    pub fn map_dims(&self, change: &mut dyn FnMut(&Dim) -> Dim) -> Self {
        let mut op = self.clone();
        match &mut op {
            Self::Input { ty: Type { shape, .. }, .. }
            | Self::Opaque { ty: Type { shape, .. }, .. }
            | Self::Reshape(shape)
            | Self::Broadcast(shape) => *shape = shape.iter().map(change).collect(),
            Self::Size(dim) | Self::Iota(dim) | Self::Order { count: dim } => *dim = change(dim),
            Self::Slice { start: a, length: b, .. } | Self::Pad { before: a, after: b, .. } => {
                (*a, *b) = (change(a), change(b));
            }
            _ => {}
        }
        op
    }
}
