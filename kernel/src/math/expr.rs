//! Values with operators, so that an expansion reads like its formula.

use std::cell::RefCell;
use std::ops;

use pleach_graph::{BinaryOp, Scalar, UnaryOp};

use crate::{Body, Inst, Ty, Value};

/// One thing for `F32` and another for `F64`.
#[derive(Clone, Copy)]
pub struct PerFloat<T> {
    pub single: T,
    pub double: T,
}

/// The layout of a float type.
#[derive(Clone, Copy)]
pub struct Format {
    pub float: Ty,
    /// The signed integer type of the same width.
    pub integer: Ty,
    pub width: i64,
    pub fraction_bits: i64,
    /// What the exponent field holds for 1. It is also the greatest exponent.
    pub bias: i64,
}

impl Format {
    const ALL: PerFloat<Self> = PerFloat {
        single: Self { float: Ty::F32, integer: Ty::I32, width: 32, fraction_bits: 23, bias: 127 },
        double: Self { float: Ty::F64, integer: Ty::I64, width: 64, fraction_bits: 52, bias: 1023 },
    };

    /// The bits of the least normal number, which are also the leading one of a significand.
    pub fn least_normal(self) -> i64 {
        1 << self.fraction_bits
    }

    /// The bits of infinity.
    pub fn infinity(self) -> i64 {
        (2 * self.bias + 1) << self.fraction_bits
    }

    /// The sign bit.
    pub fn sign(self) -> i64 {
        -1 << (self.width - 1)
    }

    /// The bits of `value`.
    pub fn bits(self, value: f64) -> i64 {
        self.float.bits(Scalar::Float(value)) as i64
    }
}

/// A body being added to, and what its runtime computes by itself.
pub struct Builder<'a> {
    pub body: RefCell<Body>,
    pub native: &'a dyn Fn(&Inst, Ty) -> bool,
}

/// A value of a [`Builder`]'s body. Each operation on it adds an instruction.
#[derive(Clone, Copy)]
pub struct Expr<'a> {
    pub builder: &'a Builder<'a>,
    pub value: Value,
}

/// An [`Expr`], or a number that takes the type of the expression that it meets.
pub trait Argument<'a>: Copy {
    fn like(self, other: Expr<'a>) -> Expr<'a>;
}

impl<'a> Argument<'a> for Expr<'a> {
    fn like(self, _: Self) -> Self {
        self
    }
}

impl<'a> Argument<'a> for f64 {
    fn like(self, other: Expr<'a>) -> Expr<'a> {
        other.push(Inst::Const(other.ty(), other.ty().bits(Scalar::Float(self))))
    }
}

impl<'a> Argument<'a> for i64 {
    fn like(self, other: Expr<'a>) -> Expr<'a> {
        other.push(Inst::Const(other.ty(), other.ty().bits(Scalar::Int(self))))
    }
}

macro_rules! unary_methods {
    ($($method:ident: $op:ident),*) => {$(
        pub fn $method(self) -> Self {
            self.push(Inst::Unary(UnaryOp::$op, self.value))
        }
    )*};
}

macro_rules! binary_methods {
    ($($method:ident: $op:ident),*) => {$(
        pub fn $method(self, other: impl Argument<'a>) -> Self {
            self.binary(BinaryOp::$op, other)
        }
    )*};
}

impl<'a> Expr<'a> {
    unary_methods!(abs: Abs, floor: Floor, round: Round, sqrt: Sqrt, nan: IsNan);
    binary_methods!(max: Max, min: Min, eq: Eq, ne: Ne, lt: Lt, le: Le);

    pub fn push(self, inst: Inst) -> Self {
        Self { value: self.builder.body.borrow_mut().push(inst), ..self }
    }

    fn binary(self, op: BinaryOp, other: impl Argument<'a>) -> Self {
        self.push(Inst::Binary(op, self.value, other.like(self).value))
    }

    pub fn ty(self) -> Ty {
        self.builder.body.borrow().ty(self.value)
    }

    pub fn as_constant(self) -> Option<Scalar> {
        self.builder.body.borrow().as_constant(self.value)
    }

    /// Whether the runtime has its own `op` for this type.
    pub fn has_native(self, op: UnaryOp) -> bool {
        (self.builder.native)(&Inst::Unary(op, self.value), self.ty())
    }

    /// The choice for the float type of its width.
    pub fn pick<T>(self, choices: PerFloat<T>) -> T {
        if self.ty().dtype().size() == 8 { choices.double } else { choices.single }
    }

    /// The layout of the float type of its width.
    pub fn format(self) -> Format {
        self.pick(Format::ALL)
    }

    pub fn gt(self, other: impl Argument<'a>) -> Self {
        other.like(self).lt(self)
    }

    pub fn ge(self, other: impl Argument<'a>) -> Self {
        other.like(self).le(self)
    }

    pub fn clamp(self, low: f64, high: f64) -> Self {
        self.max(low).min(high)
    }

    /// `self * factor + addend`.
    pub fn mul_add(self, factor: impl Argument<'a>, addend: impl Argument<'a>) -> Self {
        self.push(Inst::Fma(self.value, factor.like(self).value, addend.like(self).value))
    }

    /// The polynomial at `self`, by Horner's rule. The constant term comes first.
    pub fn polynomial(self, coefficients: &[f64]) -> Self {
        let terms = coefficients.iter().rev().map(|coefficient| coefficient.like(self));
        terms.reduce(|sum, term| sum.mul_add(self, term)).expect("a polynomial has a term")
    }

    /// `self + self³ P(self²)`.
    pub fn odd_series(self, coefficients: PerFloat<&[f64]>) -> Self {
        let square = self * self;
        (square.polynomial(self.pick(coefficients)) * square).mul_add(self, self)
    }

    /// `replacement` where `condition` holds, and `self` elsewhere.
    pub fn unless(self, condition: Self, replacement: impl Argument<'a>) -> Self {
        self.push(Inst::Select(condition.value, replacement.like(self).value, self.value))
    }

    /// The same value if it is above -10^30, but no shader compiler can regroup arithmetic across it.
    pub fn behind_barrier(self) -> Self {
        self.max(-1e30)
    }

    /// The bits of a float, as a signed integer.
    pub fn bits(self) -> Self {
        self.push(Inst::Bitcast(self.format().integer, self.value))
    }

    /// The bits of a float without its sign. They order as magnitudes do, with NaN last.
    pub fn magnitude_bits(self) -> Self {
        self.bits() & !self.format().sign()
    }

    /// The whole significand of a float, and the exponent field that scales it.
    pub fn decomposed(self) -> (Self, Self) {
        let (fraction_bits, bits) = (self.format().fraction_bits, self.magnitude_bits());
        let field = (bits >> fraction_bits).max(1);
        (bits - ((field - 1) << fraction_bits), field)
    }

    /// The float with these bits.
    pub fn reinterpreted(self) -> Self {
        self.push(Inst::Bitcast(self.format().float, self.value))
    }

    /// The float nearest to an integer.
    pub fn float(self) -> Self {
        self.push(Inst::Convert(self.format().float, self.value))
    }

    /// A float truncated to an integer.
    pub fn integer(self) -> Self {
        self.push(Inst::Convert(self.format().integer, self.value))
    }

    /// The float, negated where the top bit of the integer `sign` is set.
    pub fn flipped_by(self, sign: Self) -> Self {
        (self.bits() ^ (sign & self.format().sign())).reinterpreted()
    }

    /// Whether this bit of an integer is set.
    pub fn bit(self, position: i64) -> Self {
        (self & (1 << position)).ne(0)
    }

    /// A right shift that brings in zeros, for a `count` from 0 to the width.
    pub fn shr_unsigned(self, count: Self) -> Self {
        if self.ty() == Ty::I64 {
            return (self >> count) & !((-1).like(self) << (64.like(self) - count));
        }
        let unsigned = |signed: Self| signed.push(Inst::Bitcast(Ty::U32, signed.value));
        (unsigned(self) >> unsigned(count)).bits()
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident: $op:ident),*) => {$(
        impl<'a, A: Argument<'a>> ops::$trait<A> for Expr<'a> {
            type Output = Self;

            fn $method(self, other: A) -> Self {
                self.binary(BinaryOp::$op, other)
            }
        }
    )*};
}

operators!(Add add: Add, Sub sub: Sub, Mul mul: Mul, Div div: Div);
operators!(BitAnd bitand: And, BitOr bitor: Or, BitXor bitxor: Xor, Shl shl: Shl, Shr shr: Shr);

impl ops::Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.push(Inst::Unary(UnaryOp::Neg, self.value))
    }
}

impl ops::Not for Expr<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.push(Inst::Unary(UnaryOp::Not, self.value))
    }
}

impl<'a> ops::Sub<Expr<'a>> for f64 {
    type Output = Expr<'a>;

    fn sub(self, other: Expr<'a>) -> Expr<'a> {
        self.like(other) - other
    }
}

impl<'a> ops::Div<Expr<'a>> for f64 {
    type Output = Expr<'a>;

    fn div(self, other: Expr<'a>) -> Expr<'a> {
        self.like(other) / other
    }
}
