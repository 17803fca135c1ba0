//! The types of a product, and of the tiles with which a device multiplies.

use std::fmt;

use pleach_graph::DType;

use crate::Ty;

/// What a product multiplies, and what it sums in. A kernel states its own, and a runtime lists
/// those of the tiles that its device has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProductTypes {
    /// The dtypes of the left and right operands.
    pub operands: [DType; 2],
    /// The type of the sums.
    pub accumulator: Ty,
}

impl ProductTypes {
    /// `f32`s, summed as `f32`s.
    pub const F32: Self = Self { operands: [DType::F32; 2], accumulator: Ty::F32 };
    /// `f64`s, summed as `f64`s.
    pub const F64: Self = Self { operands: [DType::F64; 2], accumulator: Ty::F64 };
    /// Bytes, summed as `i32`s.
    pub const BYTES: Self = Self { operands: [DType::U8, DType::I8], accumulator: Ty::I32 };

    /// Those of a graph's matmul of `dtype`.
    pub fn of(dtype: DType) -> Self {
        Self { operands: [dtype; 2], accumulator: Ty::of(dtype) }
    }

    /// Whether such a product can run on `tile`, which takes each operand as it is, or widened.
    pub fn fit(self, tile: Self) -> bool {
        let takes = |(own, taken): (DType, DType)| taken == own || taken == Ty::of(own).dtype();
        self.accumulator == tile.accumulator
            && self.operands.into_iter().zip(tile.operands).all(takes)
    }
}

impl fmt::Display for ProductTypes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.operands {
            [left, right] if left == right => write!(f, "{left}"),
            [left, right] => write!(f, "{left} by {right}"),
        }
    }
}
