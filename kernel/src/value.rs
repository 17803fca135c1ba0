//! The values of a kernel's body, and their types.

use std::fmt;

use pleach_graph::{DType, Scalar};

/// The type of a scalar in a register. Narrower dtypes exist only in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Ty {
    F32,
    F64,
    I32,
    U32,
    I64,
    Bool,
}

impl Ty {
    /// The type in which `dtype` is computed.
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F32 | DType::F16 | DType::BF16 => Self::F32,
            DType::F64 => Self::F64,
            DType::I32 | DType::I16 | DType::U16 | DType::I8 | DType::U8 => Self::I32,
            DType::U32 => Self::U32,
            DType::I64 | DType::U64 => Self::I64,
            DType::Bool => Self::Bool,
            other => unreachable!("{other} has no type to be computed in"),
        }
    }

    /// The dtype with the same values.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::I32 => DType::I32,
            Self::U32 => DType::U32,
            Self::I64 => DType::I64,
            Self::Bool => DType::Bool,
        }
    }

    /// The bits of `value` cast to this type, in the low end of the word.
    pub fn bits(self, value: Scalar) -> u64 {
        let value = value.cast(self.dtype());
        match self {
            Self::F32 => (value.to_f64() as f32).to_bits().into(),
            Self::F64 => value.to_f64().to_bits(),
            Self::I32 | Self::U32 | Self::Bool => (value.to_i64() as u32).into(),
            Self::I64 => value.to_i64() as u64,
        }
    }

    /// The value with these bits.
    pub fn scalar(self, bits: u64) -> Scalar {
        match self {
            Self::F32 => Scalar::Float(f32::from_bits(bits as u32).into()),
            Self::F64 => Scalar::Float(f64::from_bits(bits)),
            _ => Scalar::Int(bits as i64).cast(self.dtype()),
        }
    }
}

/// The result of an instruction: its position in the [`Body`](crate::Body).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) u32);

impl Value {
    /// Its position, for side tables.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.0)
    }
}
