//! Numbers that have no dtype. They are stored as bytes, and unpacked where they are read.

use super::Value;
use crate::DType;

const F32_FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
const F32_BIAS: i32 = f32::MAX_EXP - 1;

named_enum! {
    /// A kind of number of up to 8 bits that has no [`DType`]. The floats are those of the Open
    /// Compute Project and of ONNX.
    #[non_exhaustive]
    pub enum Narrow {
        I4 = "i4",
        U4 = "u4",
        I2 = "i2",
        U2 = "u2",
        /// It has no infinities.
        F8E4M3 = "f8e4m3",
        /// It has no infinities, and a NaN in place of -0.
        F8E4M3Fnuz = "f8e4m3fnuz",
        F8E5M2 = "f8e5m2",
        /// It has no infinities, and a NaN in place of -0.
        F8E5M2Fnuz = "f8e5m2fnuz",
        /// A power of two, for scales.
        F8E8M0 = "f8e8m0",
        /// It has no infinities and no NaN.
        F4E2M1 = "f4e2m1",
    }
}

/// The fields of a float, after its sign.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct FloatFields {
    pub exponent_bits: u32,
    pub fraction_bits: u32,
    pub bias: i32,
    pub greatest: f64,
}

impl Narrow {
    /// The bits that one takes.
    pub fn bits(self) -> usize {
        match self {
            Self::I2 | Self::U2 => 2,
            Self::I4 | Self::U4 | Self::F4E2M1 => 4,
            _ => 8,
        }
    }

    /// The dtype that it is [unpacked](Value::unpack) to.
    pub fn dtype(self) -> DType {
        match self {
            Self::I4 | Self::I2 => DType::I8,
            Self::U4 | Self::U2 => DType::U8,
            _ => DType::F32,
        }
    }

    /// Its fields, if it is a float with a sign.
    #[doc(hidden)]
    pub fn float_fields(self) -> Option<FloatFields> {
        let (exponent_bits, fraction_bits, bias, greatest) = match self {
            Self::F8E4M3 => (4, 3, 7, 448.0),
            Self::F8E4M3Fnuz => (4, 3, 8, 240.0),
            Self::F8E5M2 => (5, 2, 15, 57344.0),
            Self::F8E5M2Fnuz => (5, 2, 16, 57344.0),
            Self::F4E2M1 => (2, 1, 1, 6.0),
            _ => return None,
        };
        Some(FloatFields { exponent_bits, fraction_bits, bias, greatest })
    }
}

impl Value<'_> {
    /// The numbers that these `u8`s hold, those in a byte's low bits first. The last axis grows by
    /// as many times as a byte holds numbers.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph, Narrow, shape};
    /// let g = Graph::new();
    /// let codes = g.input("bytes", DType::U8, [10, 32]).unpack(Narrow::I4);
    /// let weights = codes.dequantize(g.input("scale_of_each_32", DType::F16, [10, 2]), None);
    /// assert_eq!((weights.dtype(), weights.shape()), (DType::F16, shape![10, 64]));
    /// ```
    #[track_caller]
    pub fn unpack(self, narrow: Narrow) -> Self {
        let codes = self.unpack_bits(narrow.bits(), 1);
        if let Some(fields) = narrow.float_fields() {
            let codes = codes.cast(DType::I32);
            let value = codes.finite(fields);
            return match narrow {
                Narrow::F8E4M3 => (codes & 0x7F).equal(0x7F).select(f64::NAN, value),
                Narrow::F8E5M2 => {
                    let beyond = (codes & 3).equal(0).select(value * f64::INFINITY, f64::NAN);
                    (codes & 0x7C).equal(0x7C).select(beyond, value)
                }
                Narrow::F4E2M1 => value,
                _ => codes.equal(0x80).select(f64::NAN, value),
            };
        }
        match narrow {
            Narrow::F8E8M0 => {
                // The least is subnormal, and so has a bit of its own.
                let bits = (codes.cast(DType::I32) << F32_FRACTION_BITS).maximum(1 << 22);
                codes.equal(0xFF).select(f64::NAN, bits.bitcast(DType::F32))
            }
            Narrow::I4 | Narrow::I2 => {
                let sign = 1_i32 << (narrow.bits() - 1);
                (codes ^ sign).cast(DType::I8) - sign
            }
            _ => codes,
        }
    }

    /// The fields of so many `bits` in these `u8`s: 1, 2, 4 or 8. Each `run` of bytes along the last
    /// axis gives the lowest field of each of them, then the next field of each, and so on.
    #[track_caller]
    pub fn unpack_bits(self, bits: usize, run: usize) -> Self {
        let (shape, last) = (self.shape(), self.rank().saturating_sub(1));
        let runs = shape.last().and_then(|size| size.exact_div(&run.into()));
        let (DType::U8, 1 | 2 | 4 | 8, Some(runs)) = (self.dtype(), bits, runs) else {
            let problem = format!(
                "it takes u8s in runs of {run}, with fields of 1, 2, 4 or 8 bits; not {} with fields of {bits}",
                self.ty()
            );
            return self.graph.fail("unpack", problem);
        };
        if bits == 8 {
            return self;
        }
        let bytes = self.reshape(shape.with_axis(last, [runs, 1.into(), run.into()]));
        let shifts = self.graph.iota(8 / bits).cast(DType::U8).unsqueeze(1) * bits;
        let fields = (bytes >> shifts) & ((1_u32 << bits) - 1);
        fields.reshape(shape.with_axis(last, [&shape[last] * (8 / bits)]))
    }

    /// The inverse of [`unpack`](Self::unpack), for a value of the [dtype](Narrow::dtype) of `narrow`
    /// whose last axis fills whole bytes.
    ///
    /// An integer keeps its low bits. A float is rounded to the nearest, with ties to even, and one that
    /// is too large becomes the greatest. Infinities and NaN stay, where `narrow` has them; `F4E2M1` has 0
    /// for NaN. `F8E8M0` takes the power of two at or below a float's size.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph, Narrow, shape};
    /// let g = Graph::new();
    /// let weights = g.input("weights", DType::F32, [10, 64]);
    /// let codes = weights.quantize(weights.abs().max(1) / 7, None, DType::I8);
    /// assert_eq!(codes.pack(Narrow::I4).shape(), shape![10, 32]);
    /// ```
    #[track_caller]
    pub fn pack(self, narrow: Narrow) -> Self {
        self.graph.attempt("pack", || {
            let (ty, bits, dtype) = (self.ty(), narrow.bits(), narrow.dtype());
            let each = 8 / bits;
            let bytes = ty.shape.last().and_then(|size| size.exact_div(&each.into()));
            let Some(bytes) = bytes.filter(|_| ty.dtype == dtype) else {
                return Err(format!("{ty} is not rows of {dtype} that fill bytes with {narrow}"));
            };
            let codes = self.codes(narrow).cast(DType::U8);
            if each == 1 {
                return Ok(codes);
            }
            // A constant, so that a weight is packed once, when the graph is compiled.
            let places = self.graph.constant(Vec::from_iter((0..each).map(|n| 1_u8 << (n * bits))));
            let by_byte = ty.shape.with_axis(self.rank() - 1, [bytes, each.into()]);
            Ok((codes.reshape(by_byte) * places).sum(-1).squeeze(-1))
        })
    }

    /// The bits with which `narrow` stores each element, as an integer.
    fn codes(self, narrow: Narrow) -> Self {
        let Some(fields) = narrow.float_fields() else {
            return match narrow {
                Narrow::F8E8M0 => (self.bitcast(DType::I32) >> F32_FRACTION_BITS) & 0xFF,
                _ => self & ((1_i32 << narrow.bits()) - 1),
            };
        };
        let (magnitude, sign) = (self.magnitude_code(fields), 1_i32 << (narrow.bits() - 1));
        let signed = |code: Self| code | ((self.bitcast(DType::I32) >> 31) & sign);
        let (number, nan) = match narrow {
            Narrow::F8E4M3 => (signed(magnitude), 0x7F),
            Narrow::F8E5M2 => {
                (signed(self.abs().equal(f64::INFINITY).select(0x7C, magnitude)), 0x7F)
            }
            Narrow::F4E2M1 => (signed(magnitude), 0),
            _ => (magnitude.equal(0).select(0, signed(magnitude)), 0x80),
        };
        self.is_nan().select(nan, number)
    }

    /// The `i32` code of the finite number that is nearest to the size of this `f32`.
    fn magnitude_code(
        self,
        FloatFields { fraction_bits, bias, greatest, .. }: FloatFields,
    ) -> Self {
        let (size, least) = (self.abs().minimum(greatest), 1 - bias);
        let exponent = ((size.bitcast(DType::I32) >> F32_FRACTION_BITS) - F32_BIAS).maximum(least);
        let scale = (F32_BIAS + fraction_bits as i32 - exponent) << F32_FRACTION_BITS;
        let significand = (size * scale.bitcast(DType::F32)).round().cast(DType::I32);
        // The leading 1 of a normal number, and any carry from rounding, add to the exponent's field.
        ((exponent - least) << fraction_bits) + significand
    }

    /// `entries[self]` as `dtype`, for `u8` codes of 4 bits. Unlike a gather, it reads no table.
    #[doc(hidden)]
    #[track_caller]
    pub fn look_up(self, entries: &[f64; 16], dtype: DType) -> Self {
        let mut choices = entries.map(|entry| self.graph.scalar(dtype, entry)).to_vec();
        for bit in 0..4 {
            let is_clear = (self & (1_u32 << bit)).equal(0);
            choices = choices.chunks(2).map(|pair| is_clear.select(pair[0], pair[1])).collect();
        }
        choices[0]
    }

    /// The `f32` that these `i32` codes are, if no exponent means an infinity or a NaN.
    #[track_caller]
    fn finite(self, fields: FloatFields) -> Self {
        let FloatFields { exponent_bits, fraction_bits, bias, .. } = fields;
        let (one, sign) = (1_u32 << fraction_bits, 1_u32 << (exponent_bits + fraction_bits));
        let magnitude = self & (sign - 1);
        let shift = (magnitude >> fraction_bits).maximum(1) - 1;
        let significand = (magnitude - shift * one).cast(DType::F32);
        let least = f64::from(1 - bias - fraction_bits as i32).exp2();
        let size = significand * (self.scalar_like(1) << shift).cast(DType::F32) * least;
        self.less(sign).select(size, -size)
    }
}
