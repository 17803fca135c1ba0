//! The ONNX importer of Pleach: a model becomes an ordinary [`Graph`] of primitives.
//!
//! This crate is not a stable interface; use `pleach::onnx`.

#[macro_use]
mod error;

mod file;
mod importer;
mod inputs;
mod known;
mod library;
mod node;
mod operators;
mod order;
mod proto;
mod state;
mod tensor;
mod translate;

use std::ops::RangeInclusive;
use std::path::Path;

pub use error::ImportError;
pub use importer::Importer;
pub use node::Node;
use pleach_graph::{Graph, Tensor};

/// The versions of the standard operator set whose meaning the importer knows.
const OPSETS: RangeInclusive<i64> = 1..=29;

/// Imports the model at `path`, as [`Importer::import`] does with no options set.
///
/// ```no_run
/// # use pleach_onnx::import;
/// let graph = import("encoder.onnx")?;
/// let hidden = graph.remove_output("last_hidden_state").ok_or("it is not an encoder")?;
/// graph.output("embedding", hidden.mean(1).squeeze(1));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn import(path: impl AsRef<Path>) -> Result<Graph, ImportError> {
    Importer::new().import(path)
}

/// Reads a tensor from a `.pb` file, as in ONNX's test data. Gives its name, which may be empty.
pub fn read_tensor(path: impl AsRef<Path>) -> Result<(String, Tensor), ImportError> {
    let source = file::Source::open(path.as_ref())?;
    let message: proto::Tensor = source.decode("tensor")?;
    let tensor = tensor::Tensors::new(source, Some(path.as_ref())).read(&message)?;
    Ok((message.name, tensor))
}

/// The names of the inputs that the model at `path` needs, in order: those with no initializer.
pub fn input_names(path: impl AsRef<Path>) -> Result<Vec<String>, ImportError> {
    let (_, graph) = importer::decode(&file::Source::open(path.as_ref())?)?;
    Ok(inputs::required(&graph))
}
