//! Quantised values: *codes* that stand for `(code - zero point) * scale`.
//!
//! Dequantisation stays in the graph, where a product finds it and multiplies the codes themselves.

use super::Value;
use crate::{Composite, DType, Dim};

/// The greatest code of a block that is quantised at run time.
const GREATEST_CODE: f64 = i8::MAX as f64;

impl Value<'_> {
    /// The codes `round(self / scale) + zero`, with ties to even, saturated to the integer `dtype`.
    ///
    /// `scale` and `zero` broadcast. If they have all the axes of `self`, and along one have several
    /// elements but fewer, each serves a *block* of neighbours.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph, shape};
    /// let g = Graph::new();
    /// let scale = g.scalar(DType::F32, 0.05);
    /// let codes = g.input("x", DType::F32, shape!["rows", 64]).quantize(scale, None, DType::I8);
    /// let weights = g.input("weights", DType::I8, [64, 10]);
    /// let scales = g.input("scale_of_each_32_rows", DType::F32, [2, 10]);
    /// let y = codes.dequantize(scale, None).matmul(weights.dequantize(scales, None));
    /// assert_eq!((y.dtype(), y.shape()), (DType::F32, shape!["rows", 10]));
    /// ```
    #[track_caller]
    pub fn quantize(self, scale: Self, zero: Option<Self>, dtype: DType) -> Self {
        if !self.dtype().is_float() || !dtype.is_integer() {
            let problem = format!("it makes integers of floats, not {dtype} of {}", self.dtype());
            return self.graph.fail("quantize", problem);
        }
        if scale.dtype() != self.dtype() {
            let problem = format!("the scale is {}, not {}", scale.dtype(), self.dtype());
            return self.graph.fail("quantize", problem);
        }
        let _parts = self.expand(Composite::Quantize);
        let spread = |own: Self| own.spread_over(self, "quantize");
        let mut steps = (self / spread(scale)).widened().round();
        if let Some(zero) = zero {
            steps += spread(zero.cast(steps.dtype()));
        }
        steps.cast(dtype)
    }

    /// `(self - zero) * scale`, in the dtype of `scale`. The two are shaped as for
    /// [`quantize`](Self::quantize).
    #[track_caller]
    pub fn dequantize(self, scale: Self, zero: Option<Self>) -> Self {
        let dtype = scale.dtype();
        if !dtype.is_float() {
            return self.graph.fail("dequantize", format!("the scale is {dtype}, not a float"));
        }
        let _parts = self.expand(Composite::Dequantize);
        let spread = |own: Self| own.spread_over(self, "dequantize");
        // Every kind of float holds the difference of two bytes.
        let are_bytes = self.dtype().is_byte() && zero.is_none_or(|zero| zero.dtype().is_byte());
        let scale = if are_bytes { scale } else { scale.widened() };
        let mut steps = self;
        if let Some(zero) = zero {
            let exact = if are_bytes { DType::I32 } else { scale.dtype() };
            steps = self.cast(exact) - spread(zero.cast(exact));
        }
        (steps.cast(scale.dtype()) * spread(scale)).cast(dtype)
    }

    /// As `i8` codes from -127 to 127, and a scale for each block of `size` along the last axis.
    ///
    /// [Dequantised](Self::dequantize) again, they let a product with quantised weights multiply
    /// integers. A block that holds an infinity or a NaN becomes all NaN.
    #[track_caller]
    pub fn quantize_blocks(self, size: usize) -> (Self, Self) {
        let (shape, last) = (self.shape(), self.rank().saturating_sub(1));
        let Some(count) = self.dim(-1).exact_div(&size.into()) else {
            let problem = format!("the rows of {shape} are not whole blocks of {size}");
            let failed = self.graph.fail("quantize_blocks", problem);
            return (failed, failed);
        };
        let blocks = self.widened().reshape(shape.with_axis(last, [count, size.into()]));
        let scales = blocks.abs().max(-1) / GREATEST_CODE;
        (blocks.quantize(scales, None, DType::I8).reshape(shape), scales.squeeze(-1))
    }

    /// This scale or zero point, in a shape that broadcasts with `whole`.
    #[track_caller]
    fn spread_over(self, whole: Self, op: &str) -> Self {
        // With fewer axes, one for each row would pass for one for each block of the last axis.
        let spread = if self.rank() == whole.rank() { self.over_blocks_of(whole) } else { self };
        if spread.shape().broadcast(&whole.shape()).is_some() {
            return spread;
        }
        let (own, whole) = (self.shape(), whole.shape());
        self.graph
            .fail(op, format!("{own} does not broadcast to {whole}, nor divide it into blocks"))
    }

    /// With each element repeated over its block of `whole`.
    #[track_caller]
    pub(super) fn over_blocks_of(mut self, whole: Self) -> Self {
        for (axis, size) in (0..self.rank()).rev().zip(whole.shape().iter().rev()) {
            let (shape, count) = (self.shape(), self.dim(axis as isize));
            if let Some(block) = size.exact_div(&count).filter(|_| count != Dim::ONE)
                && block != Dim::ONE
            {
                let blocks = shape.with_axis(axis, [count, block]);
                let repeated = self.unsqueeze(axis as isize + 1).broadcast(blocks);
                self = repeated.reshape(shape.with_axis(axis, [size]));
            }
        }
        self
    }
}
