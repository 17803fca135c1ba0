//! Element types, and single values of them.

use bytemuck::{CheckedBitPattern, NoUninit};
use half::{bf16, f16};

named_enum! {
    /// The type of a tensor's elements.
    #[non_exhaustive]
    pub enum DType {
        F32 = "f32",
        F16 = "f16",
        BF16 = "bf16",
        F64 = "f64",
        I64 = "i64",
        I32 = "i32",
        U32 = "u32",
        I8 = "i8",
        U8 = "u8",
        /// One byte, 0 or 1.
        Bool = "bool",
        I16 = "i16",
        U16 = "u16",
        /// A [`Scalar`] holds it as the `i64` with the same bits.
        U64 = "u64",
    }
}

impl DType {
    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 | Self::U64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::I8 | Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether it is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16 | Self::F64)
    }

    /// Whether it is a 16-bit float, which is computed in `f32`.
    #[doc(hidden)]
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether it is an 8-bit integer, which is computed in `i32`.
    #[doc(hidden)]
    pub fn is_byte(self) -> bool {
        matches!(self, Self::I8 | Self::U8)
    }

    /// Whether it is an integer type, which `bool` is not.
    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// Whether it is an integer type of under 32 bits, which is computed in `i32`.
    #[doc(hidden)]
    pub fn is_narrow_integer(self) -> bool {
        self.is_integer() && self.size() < 4
    }

    /// The least and greatest value of an integer type or `bool`, as far as an `i64` reaches.
    pub fn integer_range(self) -> Option<(i64, i64)> {
        match self {
            Self::I64 => Some((i64::MIN, i64::MAX)),
            Self::U64 => Some((0, i64::MAX)),
            Self::I32 => Some((i32::MIN.into(), i32::MAX.into())),
            Self::U32 => Some((0, u32::MAX.into())),
            Self::I16 => Some((i16::MIN.into(), i16::MAX.into())),
            Self::U16 => Some((0, u16::MAX.into())),
            Self::I8 => Some((i8::MIN.into(), i8::MAX.into())),
            Self::U8 => Some((0, u8::MAX.into())),
            Self::Bool => Some((0, 1)),
            Self::F32 | Self::F16 | Self::BF16 | Self::F64 => None,
        }
    }
}

/// One element of any dtype, held exactly. A `bool` is the integer 0 or 1, and a `u64` the
/// `i64` with the same bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    /// A value of a floating-point type.
    Float(f64),
    /// A value of an integer type or `bool`.
    Int(i64),
}

impl Scalar {
    /// The value as an `f64`, which rounds integers beyond 2^53.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Int(value) => value as f64,
        }
    }

    /// The value as an `i64`, truncated and saturated if it is a float.
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Float(value) => value as i64,
            Self::Int(value) => value,
        }
    }

    /// The value that a cast to `dtype` gives: floats round to nearest, integers wrap, a float
    /// becomes an integer by truncating and saturating (NaN gives 0), and anything but 0 is true.
    pub fn cast(self, dtype: DType) -> Self {
        match (self, dtype) {
            (_, DType::Bool) => Self::Int((self.to_f64() != 0.0).into()),
            (Self::Int(value), DType::F32) => Self::Float((value as f32).into()),
            (_, DType::F32) => Self::Float((self.to_f64() as f32).into()),
            (_, DType::F16) => Self::Float(f16::from_f32(to_odd(self.to_f64())).into()),
            (_, DType::BF16) => Self::Float(bf16::from_f32(to_odd(self.to_f64())).into()),
            (_, DType::F64) => Self::Float(self.to_f64()),
            (Self::Float(value), DType::U64) => Self::Int(value as u64 as i64),
            (_, DType::I64 | DType::U64) => Self::Int(self.to_i64()),
            (Self::Float(value), _) => {
                let (least, greatest) = dtype.integer_range().expect("floats are handled above");
                Self::Int((value as i64).clamp(least, greatest))
            }
            (Self::Int(value), DType::I32) => Self::Int((value as i32).into()),
            (Self::Int(value), DType::U32) => Self::Int((value as u32).into()),
            (Self::Int(value), DType::I16) => Self::Int((value as i16).into()),
            (Self::Int(value), DType::U16) => Self::Int((value as u16).into()),
            (Self::Int(value), DType::I8) => Self::Int((value as i8).into()),
            (Self::Int(value), DType::U8) => Self::Int((value as u8).into()),
        }
    }

    /// Like [`cast`](Self::cast), for an element of the dtype `from`, which may be `u64`.
    pub(crate) fn convert(self, from: DType, to: DType) -> Self {
        match (self, from) {
            (Self::Int(bits), DType::U64) if to == DType::F32 => (bits as u64 as f32).into(),
            (Self::Int(bits), DType::U64) if to.is_float() => Self::Float(bits as u64 as f64),
            _ => self,
        }
        .cast(to)
    }

    /// Its text, as an element of `dtype`.
    pub(crate) fn display(self, dtype: DType) -> String {
        match (self, dtype) {
            (Self::Int(bits), DType::U64) => (bits as u64).to_string(),
            _ => self.to_string(),
        }
    }
}

/// `value` as an `f32` whose last bit is set if it is inexact, so that rounding it again to 16 bits
/// gives what rounding once would. `half`'s own conversions from `f64` misjudge near-ties.
fn to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if nearest.to_bits() & 1 == 1 || !nearest.is_finite() || f64::from(nearest) == value {
        nearest
    } else if f64::from(nearest) < value {
        nearest.next_up()
    } else {
        nearest.next_down()
    }
}

impl<T: Element> From<T> for Scalar {
    fn from(element: T) -> Self {
        element.to_scalar()
    }
}

impl std::fmt::Display for Scalar {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Float(value) if f64::from(value as f32) == value => {
                write!(f, "{:?}", value as f32)
            }
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Int(value) => write!(f, "{value}"),
        }
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold.
pub trait Element: CheckedBitPattern + NoUninit + Send + Sync + sealed::Sealed {
    /// The dtype of tensors of this type.
    const DTYPE: DType;

    /// The value, exactly.
    fn to_scalar(self) -> Scalar;

    /// The value cast to this type.
    fn from_scalar(value: Scalar) -> Self;
}

macro_rules! elements {
    ($($rust:ty: $dtype:ident as $kind:ident $(by $bits:ty)?, $narrow:expr;)*) => {$(
        impl sealed::Sealed for $rust {}

        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;

            fn to_scalar(self) -> Scalar {
                Scalar::$kind((self $(as $bits)?).into())
            }

            fn from_scalar(value: Scalar) -> Self {
                let narrow: fn(Scalar) -> Self = $narrow;
                narrow(value.cast(Self::DTYPE))
            }
        }
    )*};
}

elements! {
    f32: F32 as Float, |value| value.to_f64() as f32;
    f16: F16 as Float, |value| f16::from_f64(value.to_f64());
    bf16: BF16 as Float, |value| bf16::from_f64(value.to_f64());
    f64: F64 as Float, |value| value.to_f64();
    i64: I64 as Int, |value| value.to_i64();
    i32: I32 as Int, |value| value.to_i64() as i32;
    u32: U32 as Int, |value| value.to_i64() as u32;
    u64: U64 as Int by i64, |value| value.to_i64() as u64;
    i16: I16 as Int, |value| value.to_i64() as i16;
    u16: U16 as Int, |value| value.to_i64() as u16;
    i8: I8 as Int, |value| value.to_i64() as i8;
    u8: U8 as Int, |value| value.to_i64() as u8;
    bool: Bool as Int, |value| value.to_i64() != 0;
}

/// Evaluates `$body` with `$T` naming the Rust type of `$dtype`.
#[doc(hidden)]
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@arms $dtype, $T, $body, F32 f32, F16 $crate::f16, BF16 $crate::bf16,
            F64 f64, I64 i64, U64 u64, I32 i32, U32 u32, I16 i16, U16 u16, I8 i8, U8 u8, Bool bool)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($variant:ident $rust:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $rust;
                $body
            })*
            #[allow(unreachable_patterns, reason = "only other crates need it")]
            other => unreachable!("{other} has no Rust type"),
        }
    };
}
