//! The ONNX importer of Pleach: a model becomes an ordinary [`Graph`] of primitives.
//!
//! This crate is not a stable interface; use `pleach::onnx`.

#[macro_use]
mod error;

mod external;
mod file;
mod importer;
mod inputs;
mod known;
mod library;
mod narrow;
mod node;
mod operators;
mod order;
mod proto;
mod raw_data;
mod search;
mod state;
mod tensor;
mod translate;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

pub use error::ImportError;
pub use importer::Importer;
pub use node::Node;
use pleach_graph::{DType, Graph, Tensor};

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
    let tensor = tensor::Tensors::new(source, false).read(&message)?;
    Ok((message.name, tensor))
}

/// The names of the inputs that the model at `path` needs, in order: those with no initializer.
pub fn input_names(path: impl AsRef<Path>) -> Result<Vec<String>, ImportError> {
    let (_, graph) = importer::decode(&file::Source::open(path.as_ref())?)?;
    Ok(inputs::required(&graph))
}

/// The names of the operators that it imports, in order. A domain other than the standard one comes
/// first in its operators' names, as in `com.microsoft.Attention`.
pub fn operator_names() -> Vec<&'static str> {
    let mut names = Vec::from_iter(operators::all().map(|(name, _)| name));
    names.sort_unstable();
    names
}

/// The dtype of each input of the model at `path`, where that is a supported one.
#[doc(hidden)]
pub fn input_dtypes(path: &Path) -> Result<Vec<(String, DType)>, ImportError> {
    let (_, graph) = importer::decode(&file::Source::open(path)?)?;
    let typed = |input: proto::ValueInfo| {
        Some((input.name, tensor::dtype(input.ty?.tensor?.data_type.into()).ok()?))
    };
    Ok(graph.inputs.into_iter().filter_map(typed).collect())
}

/// The files that the model at `path` names as its external data.
#[doc(hidden)]
pub fn data_files(path: &Path) -> Result<BTreeSet<PathBuf>, ImportError> {
    let (model, main) = importer::decode(&file::Source::open(path)?)?;
    let mut tensors = Vec::from_iter(&main.initializers);
    let mut nodes =
        Vec::from_iter(model.functions.iter().flat_map(|f| &f.nodes).chain(&main.nodes));
    while let Some(node) = nodes.pop() {
        tensors.extend(node.attributes.iter().filter_map(|attribute| attribute.tensor.as_deref()));
        tensors.extend(node.subgraphs().flat_map(|graph| &graph.initializers));
        nodes.extend(node.subgraphs().flat_map(|graph| &graph.nodes));
    }
    let locations = tensors.iter().filter_map(|tensor| tensor.external("location"));
    Ok(locations.map(|location| path.with_file_name(location)).collect())
}
