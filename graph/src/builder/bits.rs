//! Reading the bits of a value as another dtype.

use super::Value;
use crate::{DType, Op};

/// How many more bits of fraction an `f32` has than an `f16`.
const SPARE_BITS: u32 = 13;
/// What an exponent of `f32` exceeds that of `f16` by, where it stands in an `f16`.
const REBIAS: u32 = (127 - 15) << 10;
/// The least subnormal `f16`.
const HALF_UNIT: f64 = 1.0 / (1 << 24) as f64;
const HALF_LEAST_NORMAL: u32 = 0x400;
const HALF_INFINITY: u32 = 0x7c00;
const HALF_SIGN: u32 = 0x8000;

impl Value<'_> {
    /// The same bits as another dtype of the same size. A NaN stays a NaN, but may change its bits.
    #[track_caller]
    pub fn bitcast(self, to: DType) -> Self {
        let from = self.dtype();
        if from.size() != to.size() {
            return self.graph.fail("bitcast", format!("{from} and {to} differ in size"));
        }
        match (from, to) {
            _ if from == to || !(from.is_float() || to.is_float()) => self.cast(to),
            (DType::F16, _) => self.bits_of_f16().cast(DType::U16).bitcast(to),
            (DType::BF16, _) => {
                (self.widened().bitcast(DType::U32) >> 16).cast(DType::U16).bitcast(to)
            }
            (_, DType::F16) => self.cast(DType::U32).f16_of_bits(),
            (_, DType::BF16) => (self.cast(DType::U32) << 16).bitcast(DType::F32).cast(to),
            _ => self.apply(Op::Bitcast(to)),
        }
    }

    /// The bits of an `f16`, in a `u32`. Kernels hold it as an `f32`, so they must be worked out.
    #[track_caller]
    fn bits_of_f16(self) -> Self {
        let wide = self.widened();
        let bits = wide.bitcast(DType::U32);
        let shifted = (bits & i32::MAX) >> SPARE_BITS;
        let subnormal = (wide.abs() / HALF_UNIT).cast(DType::U32);
        let finite = subnormal.less(HALF_LEAST_NORMAL).select(subnormal, shifted - REBIAS);
        let magnitude =
            shifted.less(REBIAS + HALF_INFINITY).select(finite, shifted & (HALF_SIGN - 1));
        magnitude | ((bits >> 16) & HALF_SIGN)
    }

    /// The `f16` whose bits are the low ones of a `u32`.
    #[track_caller]
    fn f16_of_bits(self) -> Self {
        let magnitude = self & (HALF_SIGN - 1);
        let rebiased = magnitude.less(HALF_INFINITY).select(magnitude, magnitude + REBIAS) + REBIAS;
        let subnormal = (magnitude.cast(DType::F32) * HALF_UNIT).bitcast(DType::U32);
        let wide = magnitude.less(HALF_LEAST_NORMAL).select(subnormal, rebiased << SPARE_BITS);
        (wide | ((self & HALF_SIGN) << 16)).bitcast(DType::F32).cast(DType::F16)
    }
}
