//! What can be wrong with a tensor or a graph.

use crate::{DType, Origin};

/// Has a public error's `Debug` give its message, since that is what `main` and `unwrap` print.
#[doc(hidden)]
#[macro_export]
macro_rules! debug_as_display {
    ($error:ty) => {
        impl std::fmt::Debug for $error {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }
    };
}

/// A tensor could not be made or read as asked.
#[derive(Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum TensorError {
    /// The number of elements is not that of the shape.
    #[error("{found} elements do not fill the shape {shape:?}")]
    Length {
        /// The shape asked for.
        shape: Vec<usize>,
        /// The elements given.
        found: usize,
    },
    /// The elements were asked for as another type.
    #[error("the tensor holds {held}, not {asked}")]
    #[non_exhaustive]
    DType {
        /// The tensor's dtype.
        held: DType,
        /// The dtype asked for.
        asked: DType,
    },
    /// Shared storage does not start on a multiple of the element size.
    #[error("the storage is not aligned for {0}")]
    Misaligned(DType),
    /// A byte of a `bool` tensor is neither 0 nor 1.
    #[error("a bool must be stored as 0 or 1")]
    NotBool,
}

debug_as_display!(TensorError);

/// A graph is malformed, or does not fit the sizes that it was given.
#[derive(Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum GraphError {
    /// An op does not accept its operands.
    #[error("{op}{}: {problem}", origin.as_suffix())]
    #[non_exhaustive]
    Op {
        /// The op's name.
        op: String,
        /// Where it was written.
        origin: Origin,
        /// The requirement, and the actual values.
        problem: String,
    },
    /// The graph computes nothing.
    #[error("the graph has no outputs")]
    NoOutputs,
    /// A named dimension cannot be read off any input.
    #[error("no input has an axis of size {0:?}, so nothing gives that dimension a value")]
    UnboundDimension(String),
    /// A dimension is negative, or has a name without a value.
    #[error("{dim} is not a size, with {sizes}")]
    #[non_exhaustive]
    NoSize {
        /// The dimension, in the text form.
        dim: String,
        /// The values that names had.
        sizes: String,
    },
}

debug_as_display!(GraphError);

impl GraphError {
    /// An error in the op called `op`.
    #[doc(hidden)]
    pub fn op(op: &str, origin: &Origin, problem: impl Into<String>) -> Self {
        Self::Op { op: op.into(), origin: origin.clone(), problem: problem.into() }
    }
}
