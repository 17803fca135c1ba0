//! Composites: layers that expand to primitives, and stay known for what they are.
//!
//! Each is one method of the builder, and every node that the method adds is marked as a part of
//! it. The marks change no result, so the text form leaves them out, and fusion finds the same
//! composites again in a graph that has none.

named_enum! {
    /// A layer that the builder expands.
    pub enum Composite {
        Relu = "relu",
        Sigmoid = "sigmoid",
        Silu = "silu",
        /// Exact, or through `tanh`.
        Gelu = "gelu",
        Softmax = "softmax",
        LogSoftmax = "log softmax",
        LayerNorm = "layer norm",
        RmsNorm = "rms norm",
        Attention = "attention",
        Conv = "conv",
        ConvTranspose = "transposed conv",
        Pool = "pool",
        TakeAlong = "take along",
        ScatterAlong = "scatter along",
        Quantize = "quantize",
        Dequantize = "dequantize",
    }
}

/// One use of a composite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Instance {
    /// Which composite it is.
    pub composite: Composite,
    /// The position of its first node in the graph as it was built, which no other use shares.
    pub(crate) start: u32,
}
