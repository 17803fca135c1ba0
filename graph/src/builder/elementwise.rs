//! Elementwise primitives, as methods and operators.

use std::ops;

use super::Value;
use crate::{BinaryOp, DType, Op, Scalar, UnaryOp};

/// The other operand of an elementwise operation: a [`Value`] or a number. It cannot be implemented
/// outside this crate.
pub trait Operand<'g>: Copy {
    #[doc(hidden)]
    fn spelling(self) -> Spelling<'g>;

    /// The operand as a value, to be combined with `other`.
    #[doc(hidden)]
    #[track_caller]
    fn beside(self, other: Value<'g>) -> Value<'g> {
        let (number, dtype) = match self.spelling() {
            Spelling::Value(value) => return value,
            Spelling::Number(number) => (number, other.dtype()),
        };
        if !dtype.is_float() && number.cast(dtype).to_f64() != number.to_f64() {
            return other.graph.fail("constant", format!("{number} is not a value of {dtype}"));
        }
        other.graph.scalar(dtype, number)
    }
}

/// What an [`Operand`] is. It is not exported, which seals that trait.
pub enum Spelling<'g> {
    Value(Value<'g>),
    Number(Scalar),
}

impl<'g> Operand<'g> for Value<'g> {
    fn spelling(self) -> Spelling<'g> {
        Spelling::Value(self)
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl<'g> Operand<'g> for $number {
            fn spelling(self) -> Spelling<'g> {
                Spelling::Number(self.into())
            }
        }
    )*};
}

numbers!(Scalar, f32, f64, i32, i64, u32);

impl<'g> Operand<'g> for usize {
    fn spelling(self) -> Spelling<'g> {
        Spelling::Number(i64::try_from(self).map_or(Scalar::Float(self as f64), Scalar::Int))
    }
}

macro_rules! unary_methods {
    ($($(#[$doc:meta])* $method:ident => $op:ident;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(self) -> Self {
            self.apply(Op::Unary(UnaryOp::$op))
        }
    )*};
}

macro_rules! binary_methods {
    ($($(#[$doc:meta])* $method:ident => $op:ident;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(self, other: impl Operand<'g>) -> Self {
            self.binary(BinaryOp::$op, other)
        }
    )*};
}

impl<'g> Value<'g> {
    unary_methods! {
        /// The absolute value.
        abs => Abs;
        /// Whether each element is NaN.
        is_nan => IsNan;
        /// Rounded down.
        floor => Floor;
        /// Rounded up.
        ceil => Ceil;
        /// Rounded to nearest, ties to even.
        round => Round;
        /// The square root.
        sqrt => Sqrt;
        /// `e^x`.
        exp => Exp;
        /// `e^x - 1`, accurate near 0.
        expm1 => Expm1;
        /// The natural logarithm.
        log => Log;
        /// `log(1 + x)`, accurate near 0.
        log1p => Log1p;
        /// The sine.
        sin => Sin;
        /// The cosine.
        cos => Cos;
        /// The arctangent.
        atan => Atan;
        /// The hyperbolic tangent.
        tanh => Tanh;
        /// The error function.
        erf => Erf;
    }

    binary_methods! {
        /// Raised to the power `other`.
        pow => Pow;
        /// The greater of the two, or NaN if either is.
        maximum => Max;
        /// The lesser of the two, or NaN if either is.
        minimum => Min;
        /// `self == other`.
        equal => Eq;
        /// `self != other`.
        not_equal => Ne;
        /// `self < other`.
        less => Lt;
        /// `self <= other`.
        less_equal => Le;
    }

    /// `self > other`.
    #[track_caller]
    pub fn greater(self, other: impl Operand<'g>) -> Self {
        other.beside(self).less(self)
    }

    /// `self >= other`.
    #[track_caller]
    pub fn greater_equal(self, other: impl Operand<'g>) -> Self {
        other.beside(self).less_equal(self)
    }

    /// Limited to `least..=greatest`.
    #[track_caller]
    pub fn clamp(self, least: impl Operand<'g>, greatest: impl Operand<'g>) -> Self {
        self.maximum(least).minimum(greatest)
    }

    /// `if_true` where `self` holds, and `if_false` elsewhere. Two numbers give `i64` if both are
    /// integers, and otherwise `f32`.
    #[track_caller]
    pub fn select(self, if_true: impl Operand<'g>, if_false: impl Operand<'g>) -> Self {
        use Spelling::{Number, Value};
        let if_true = match (if_true.spelling(), if_false.spelling()) {
            (Value(value), _) => value,
            (Number(number), Value(other)) => number.beside(other),
            (Number(number @ Scalar::Int(_)), Number(Scalar::Int(_))) => {
                self.graph.scalar(DType::I64, number)
            }
            (Number(number), Number(_)) => self.graph.scalar(DType::F32, number),
        };
        self.graph.apply(Op::Select, &[self, if_true, if_false.beside(if_true)])
    }

    /// Converted to `dtype`, as by [`Scalar::cast`].
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        if self.dtype() == dtype { self } else { self.apply(Op::Cast(dtype)) }
    }

    /// A number as a scalar of the same graph and dtype.
    #[track_caller]
    pub fn scalar_like(self, number: impl Operand<'g>) -> Self {
        number.beside(self)
    }

    #[track_caller]
    fn binary(self, op: BinaryOp, other: impl Operand<'g>) -> Self {
        self.graph.apply(Op::Binary(op), &[self, other.beside(self)])
    }
}

/// Nothing has it. An `f32` on the left of an operator asks for it, so that the error gives the way out.
#[diagnostic::on_unimplemented(
    message = "an `f32` cannot stand on the left of a `Value`",
    label = "write `2.0 * x` with no suffix, `f64::from(a) * x`, or `x * a`",
    note = "the number takes the value's dtype either way"
)]
pub trait TakesF32OnTheLeft {}

macro_rules! operators {
    ($($op:ident: $trait:ident $method:ident $(and $($left:ty $(: $bound:ident)?),*)?;)*) => {$(
        impl<'g, T: Operand<'g>> ops::$trait<T> for Value<'g> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: T) -> Self {
                self.binary(BinaryOp::$op, other)
            }
        }

        // One float and one integer type only on the left, or `(1.0 - x).exp()` could not be inferred.
        $($(impl<'g> ops::$trait<Value<'g>> for $left $(where Value<'g>: $bound)? {
            type Output = Value<'g>;

            #[track_caller]
            fn $method(self, other: Value<'g>) -> Value<'g> {
                self.beside(other).binary(BinaryOp::$op, other)
            }
        })*)?
    )*};
}

operators! {
    Add: Add add and f64, i32, f32: TakesF32OnTheLeft;
    Sub: Sub sub and f64, i32, f32: TakesF32OnTheLeft;
    Mul: Mul mul and f64, i32, f32: TakesF32OnTheLeft;
    Div: Div div and f64, i32, f32: TakesF32OnTheLeft;
    Rem: Rem rem;
    And: BitAnd bitand;
    Or: BitOr bitor;
    Xor: BitXor bitxor;
    Shl: Shl shl and i32;
    Shr: Shr shr;
}

macro_rules! assignments {
    ($($trait:ident $method:ident $operator:tt;)*) => {$(
        impl<'g, T: Operand<'g>> ops::$trait<T> for Value<'g> {
            #[track_caller]
            fn $method(&mut self, other: T) {
                *self = *self $operator other;
            }
        }
    )*};
}

assignments! {
    AddAssign add_assign +;
    SubAssign sub_assign -;
    MulAssign mul_assign *;
    DivAssign div_assign /;
}

impl ops::Neg for Value<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.apply(Op::Unary(UnaryOp::Neg))
    }
}

impl ops::Not for Value<'_> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        self.apply(Op::Unary(UnaryOp::Not))
    }
}
