//! The block formats of GGUF files, each written as a graph of its bytes.
//!
//! Most are `scale * code`, or that less a minimum. A product reads any format of that shape packed.

use super::Value;
use crate::{DType, Narrow};

named_enum! {
    /// How a GGUF file stores a block of weights.
    #[non_exhaustive]
    #[allow(non_camel_case_types, reason = "these are the formats' own names")]
    pub enum BlockFormat {
        Q1_0 = "q1_0",
        Q2_0 = "q2_0",
        Q4_0 = "q4_0",
        Q4_1 = "q4_1",
        Q5_0 = "q5_0",
        Q5_1 = "q5_1",
        Q8_0 = "q8_0",
        Q8_1 = "q8_1",
        Q2_K = "q2_k",
        Q3_K = "q3_k",
        Q4_K = "q4_k",
        Q5_K = "q5_k",
        Q6_K = "q6_k",
        IQ4_NL = "iq4_nl",
        IQ4_XS = "iq4_xs",
        TQ2_0 = "tq2_0",
        MXFP4 = "mxfp4",
    }
}

/// The levels of the `iq4` formats.
const UNEVEN_LEVELS: [f64; 16] =
    [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];

/// Twice the values of [`Narrow::F4E2M1`], which makes them whole.
const DOUBLED_F4: [f64; 16] =
    [0., 1., 2., 3., 4., 6., 8., 12., 0., -1., -2., -3., -4., -6., -8., -12.];

impl BlockFormat {
    /// The weights in a block.
    pub fn elements(self) -> usize {
        self.sizes().0
    }

    /// The bytes in a block.
    pub fn bytes(self) -> usize {
        self.sizes().1
    }

    fn sizes(self) -> (usize, usize) {
        match self {
            Self::Q1_0 => (128, 18),
            Self::Q2_0 => (64, 18),
            Self::Q4_0 | Self::IQ4_NL => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::Q8_1 => (32, 36),
            Self::Q2_K => (256, 84),
            Self::Q3_K => (256, 110),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
            Self::IQ4_XS => (256, 136),
            Self::TQ2_0 => (256, 66),
            Self::MXFP4 => (32, 17),
        }
    }
}

impl Value<'_> {
    /// The `f32`s that these `u8`s stand for. The last axis holds whole blocks of `format`.
    #[track_caller]
    pub fn dequantize_blocks(self, format: BlockFormat) -> Self {
        let (shape, last) = (self.shape(), self.rank().saturating_sub(1));
        let count = shape.last().and_then(|size| size.exact_div(&format.bytes().into()));
        let (DType::U8, Some(count)) = (self.dtype(), count) else {
            let problem = format!(
                "{} is not whole blocks of {format}, which are {} u8s each",
                self.ty(),
                format.bytes()
            );
            return self.graph.fail("dequantize_blocks", problem);
        };
        let blocks = Block(self.reshape(shape.with_axis(last, [&count, &format.bytes().into()])));
        blocks.weights(format).reshape(shape.with_axis(last, [count * format.elements()]))
    }
}

/// Blocks, whose bytes lie along the last axis.
#[derive(Clone, Copy)]
struct Block<'g>(Value<'g>);

impl<'g> Block<'g> {
    fn weights(self, format: BlockFormat) -> Value<'g> {
        use BlockFormat::*;
        let float = |codes: Value<'g>| codes.cast(DType::F32);
        let centred = |codes: Value<'g>, zero: i32| codes.cast(DType::I8) - zero;
        let scaled = |codes: Value<'g>, scales| codes.dequantize(scales, None);
        // The weights of a format that has a scale and a minimum for each part of a block.
        let less_minima = |codes, at, [scales, minima]: [Value<'g>; 2]| {
            let minima = (self.half(at + 2) * float(minima)).over_blocks_of(codes);
            scaled(codes, self.half(at) * float(scales)) - minima
        };
        let nibbles = |at| self.fields(at, 16, 4, 16);
        let five_bits = |at| nibbles(at + 4) | self.fields(at, 4, 1, 1) << 4;
        match format {
            Q1_0 => scaled(centred(self.fields(2, 16, 1, 1) << 1, 1), self.half(0)),
            Q2_0 => scaled(centred(self.fields(2, 16, 2, 1), 1), self.half(0)),
            Q4_0 => scaled(centred(nibbles(2), 8), self.half(0)),
            Q4_1 => scaled(nibbles(4), self.half(0)) + self.half(2),
            Q5_0 => scaled(centred(five_bits(2), 16), self.half(0)),
            Q5_1 => scaled(five_bits(4), self.half(0)) + self.half(2),
            Q8_0 => scaled(self.bytes(2, 32).cast(DType::I8), self.half(0)),
            Q8_1 => scaled(self.bytes(4, 32).cast(DType::I8), self.half(0)),
            Q2_K => {
                let both = self.bytes(0, 16);
                less_minima(self.fields(16, 64, 2, 32), 80, [both & 15, both >> 4])
            }
            Q3_K => {
                let codes = self.fields(32, 64, 2, 32) | self.fields(0, 32, 1, 32) << 2;
                let scales = self.fields(96, 8, 4, 8) | self.fields(104, 4, 2, 4) << 4;
                scaled(centred(codes, 4), self.half(108) * float(centred(scales, 32)))
            }
            Q4_K => less_minima(self.fields(16, 128, 4, 32), 0, self.six_bit_pairs(4)),
            Q5_K => {
                let codes = self.fields(48, 128, 4, 32) | self.fields(16, 32, 1, 32) << 4;
                less_minima(codes, 0, self.six_bit_pairs(4))
            }
            Q6_K => {
                let codes = self.fields(0, 128, 4, 64) | self.fields(128, 64, 2, 32) << 4;
                let scales = self.bytes(192, 16).cast(DType::I8);
                scaled(centred(codes, 32), self.half(208) * float(scales))
            }
            IQ4_NL => scaled(nibbles(2).look_up(&UNEVEN_LEVELS, DType::I8), self.half(0)),
            IQ4_XS => {
                let codes = self.fields(8, 128, 4, 16).look_up(&UNEVEN_LEVELS, DType::I8);
                let scales = self.fields(4, 4, 4, 1) | self.fields(2, 2, 2, 1) << 4;
                scaled(codes, self.half(0) * float(centred(scales, 32)))
            }
            TQ2_0 => scaled(centred(self.fields(0, 64, 2, 32), 1), self.half(64)),
            MXFP4 => {
                let scale = self.bytes(0, 1).unpack(Narrow::F8E8M0) * 0.5;
                scaled(nibbles(1).look_up(&DOUBLED_F4, DType::I8), scale)
            }
        }
    }

    fn bytes(self, at: usize, count: usize) -> Value<'g> {
        self.0.slice(-1, at, count)
    }

    /// See [`Value::unpack_bits`].
    fn fields(self, at: usize, bytes: usize, bits: usize, run: usize) -> Value<'g> {
        self.bytes(at, bytes).unpack_bits(bits, run)
    }

    /// The `f16` in two bytes, as an `f32`.
    fn half(self, at: usize) -> Value<'g> {
        let [low, high] = [at, at + 1].map(|at| self.bytes(at, 1).cast(DType::U16));
        (low | high << 8).bitcast(DType::F16).cast(DType::F32)
    }

    /// Eight scales and eight minima of six bits each, in twelve bytes. The first four of each have
    /// a byte to themselves, whose two spare bits top up a nibble of the last four.
    fn six_bit_pairs(self, at: usize) -> [Value<'g>; 2] {
        let (graph, shape) = (self.0.graph, self.0.shape());
        let is_first = graph.iota(2).unsqueeze(1).equal(0);
        let nibbles = self.bytes(at + 8, 4).unsqueeze(-2);
        [(at, nibbles & 15), (at + 4, nibbles >> 4)].map(|(at, nibbles)| {
            let own = self.bytes(at, 4).unsqueeze(-2);
            let all = is_first.select(own & 63, nibbles | (own >> 6) << 4);
            all.reshape(shape.with_axis(shape.len().saturating_sub(1), [8]))
        })
    }
}
