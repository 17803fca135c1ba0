//! The usual layers of neural networks, each a [`Composite`] with its expansion to primitives.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::{Operand, Value};
use crate::{Composite, DType};

impl<'g> Value<'g> {
    /// `max(x, 0)`.
    #[track_caller]
    pub fn relu(self) -> Self {
        let _parts = self.expand(Composite::Relu);
        self.maximum(0)
    }

    /// `1 / (1 + e^-x)`.
    #[track_caller]
    pub fn sigmoid(self) -> Self {
        let _parts = self.expand(Composite::Sigmoid);
        (1.0 / (1.0 + (-self.widened()).exp())).cast(self.dtype())
    }

    /// `x * sigmoid(x)`.
    #[track_caller]
    pub fn silu(self) -> Self {
        let _parts = self.expand(Composite::Silu);
        self * self.sigmoid()
    }

    /// The Gaussian error linear unit.
    #[track_caller]
    pub fn gelu(self) -> Self {
        let _parts = self.expand(Composite::Gelu);
        0.5 * self * (1.0 + (self * FRAC_1_SQRT_2).erf())
    }

    /// The approximation of [`gelu`](Self::gelu) through `tanh`.
    #[track_caller]
    pub fn gelu_tanh(self) -> Self {
        let _parts = self.expand(Composite::Gelu);
        0.5 * self * (1.0 + (FRAC_2_PI.sqrt() * (self + 0.044715 * self * self * self)).tanh())
    }

    /// `e^x`, scaled to sum to 1 along `axis`.
    #[track_caller]
    pub fn softmax(self, axis: isize) -> Self {
        let _parts = self.expand(Composite::Softmax);
        let x = self.widened();
        let weights = (x - x.max(axis)).exp();
        (weights / weights.sum(axis)).cast(self.dtype())
    }

    /// The logarithm of [`softmax`](Self::softmax), without its underflow.
    #[track_caller]
    pub fn log_softmax(self, axis: isize) -> Self {
        let _parts = self.expand(Composite::LogSoftmax);
        let x = self.widened();
        let shifted = x - x.max(axis);
        (shifted - shifted.exp().sum(axis).log()).cast(self.dtype())
    }

    /// Shifted and scaled to mean 0 and variance 1 along `axis`, with no gain or bias.
    #[track_caller]
    pub fn layer_norm(self, axis: isize, epsilon: f64) -> Self {
        self.layer_norm_over(&[axis], epsilon)
    }

    /// Like [`layer_norm`](Self::layer_norm), along several axes.
    #[doc(hidden)]
    #[track_caller]
    pub fn layer_norm_over(self, axes: &[isize], epsilon: impl Operand<'g>) -> Self {
        let _parts = self.expand(Composite::LayerNorm);
        let x = self.widened();
        (x - x.mean_over(axes)).rms_norm_over(axes, epsilon).cast(self.dtype())
    }

    /// Scaled to a mean square of 1 along `axis`, with no gain.
    #[track_caller]
    pub fn rms_norm(self, axis: isize, epsilon: f64) -> Self {
        self.rms_norm_over(&[axis], epsilon)
    }

    /// Like [`rms_norm`](Self::rms_norm), along several axes.
    #[doc(hidden)]
    #[track_caller]
    pub fn rms_norm_over(self, axes: &[isize], epsilon: impl Operand<'g>) -> Self {
        let _parts = self.expand(Composite::RmsNorm);
        let x = self.widened();
        (x / ((x * x).mean_over(axes) + epsilon).sqrt()).cast(self.dtype())
    }

    /// Scaled dot-product attention of the queries `self`. Positions and features are the last two axes.
    ///
    /// A float `mask` is added to the scores. A `bool` one says which keys a query sees, and a query
    /// that sees none gives zeros.
    #[track_caller]
    pub fn attention(self, keys: Self, values: Self, mask: Option<Self>) -> Self {
        let _parts = self.expand(Composite::Attention);
        let features = self.graph.size(self.dim(-1)).cast(self.dtype());
        let scores = self.matmul(keys.transpose(-1, -2)) / features.sqrt();
        match mask {
            None => scores.softmax(-1).matmul(values),
            Some(sees) if sees.dtype() == DType::Bool => {
                let attended = sees.select(scores, f64::NEG_INFINITY).softmax(-1).matmul(values);
                if sees.rank() > 0 { sees.max(-1) } else { sees }.select(attended, 0)
            }
            Some(mask) => (scores + mask).softmax(-1).matmul(values),
        }
    }

    /// As f32 if it is a 16-bit float, whose range and precision are too small for long sums.
    #[doc(hidden)]
    #[track_caller]
    pub fn widened(self) -> Self {
        if self.dtype().is_half() { self.cast(DType::F32) } else { self }
    }
}
