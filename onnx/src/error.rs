//! Why a model could not be imported.

use std::io;
use std::path::{Path, PathBuf};

use pleach_graph::GraphError;

/// A model or a tensor could not be imported.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum ImportError {
    /// A file could not be opened.
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The bytes are not ONNX.
    #[error("{file} {problem}")]
    #[non_exhaustive]
    Format {
        /// The file's path, or a description of the bytes.
        file: String,
        /// What they are instead.
        problem: String,
    },
    /// The model is of an opset whose meaning the importer does not know.
    #[error("the model uses opset {0}; opsets {first} to {last} are supported",
        first = crate::OPSETS.start(), last = crate::OPSETS.end())]
    Opset(i64),
    /// The model uses operators that have no importer. Each is listed once.
    #[error("the model uses operators that are not supported: {}", .0.join(", "))]
    MissingOperators(Vec<String>),
    /// A given input is not one of the model's.
    #[error("the model has no input {name:?}; its inputs are {inputs:?}")]
    #[non_exhaustive]
    UnknownInput {
        /// The name that was given.
        name: String,
        /// The names that the model has.
        inputs: Vec<String>,
    },
    /// An input, a tensor or a node is malformed, or asks for something that is not supported.
    #[error("{place}: {problem}")]
    #[non_exhaustive]
    Invalid {
        /// The input, tensor or node.
        place: String,
        /// What is wrong with it.
        problem: String,
    },
    /// An operator does not accept its operands.
    #[error(transparent)]
    Graph(#[from] GraphError),
}

pleach_graph::debug_as_display!(ImportError);

impl ImportError {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io { path: path.into(), cause }
    }

    pub(crate) fn invalid(place: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Invalid { place: place.into(), problem: problem.into() }
    }
}

/// Returns the formatted problem unless the condition holds.
macro_rules! require {
    ($condition:expr, $($problem:tt)*) => {
        if !$condition {
            return Err(format!($($problem)*));
        }
    };
}
