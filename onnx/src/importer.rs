//! The importer's options.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::path::Path;

use pleach_graph::{Dim, Graph, Tensor, Value};

use crate::file::Source;
use crate::inputs::Inputs;
use crate::known::{Assumptions, Known};
use crate::library::{Custom, Library};
use crate::state::{self, Pairing};
use crate::tensor::Tensors;
use crate::translate::Translation;
use crate::{ImportError, Node, proto, search};

/// Imports ONNX models, with what the caller knows of their inputs and operators.
///
/// ```no_run
/// # use pleach_onnx::Importer;
/// let graph = Importer::new()
///     .dim("batch", 8)
///     .operator("com.example", "Cube", |node| Ok(vec![node.input(0)?.pow(3)]))
///     .import("model.onnx")?;
/// # Ok::<(), pleach_onnx::ImportError>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Importer {
    given: Vec<(String, Tensor)>,
    /// Those among them that may become constants wherever that helps.
    offered: HashSet<String>,
    dims: BTreeMap<String, Dim>,
    operators: HashMap<(String, String), Box<Custom>>,
    pairings: Vec<Pairing>,
    in_place: bool,
}

impl Importer {
    /// An importer of the standard operators, which knows nothing about the inputs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks for an input to be the constant `value`, if a shape, an axis or a condition follows from
    /// it by arithmetic on small values. The graph then has no such input: see [`Graph::find_input`].
    /// Otherwise it is a [`sample`](Self::sample).
    pub fn given(mut self, name: &str, value: &Tensor) -> Self {
        self.offered.insert(name.into());
        self.sample(name, value)
    }

    /// Tells it a value that an input will have, to be used only where the model cannot do without.
    ///
    /// Its shape is used if the model declares none, and as by [`dim`](Self::dim). It becomes a
    /// constant only if the import would fail otherwise. An input that has
    /// an initializer is a constant unless it has a sample. A name that the model lacks is an error.
    pub fn sample(mut self, name: &str, value: &Tensor) -> Self {
        self.given.retain(|(other, _)| other != name);
        self.given.push((name.into(), value.clone()));
        self
    }

    /// Tells it the size of a named dimension: an expression over other names, which always
    /// takes its place, or a number, which does only if the model cannot be imported without.
    pub fn dim(mut self, name: &str, size: impl Into<Dim>) -> Self {
        self.dims.insert(name.into(), size.into());
        self
    }

    /// Imports the operator `name` of `domain` with `expand`, which gives the node's outputs or says
    /// what is wrong. It takes the place of a standard operator or local function of that name.
    pub fn operator(
        mut self,
        domain: &str,
        name: &str,
        expand: impl for<'g> Fn(&Node<'_, 'g>) -> Result<Vec<Value<'g>>, String> + Send + Sync + 'static,
    ) -> Self {
        self.operators.insert((proto::domain(domain).into(), name.into()), Box::new(expand));
        self
    }

    /// Makes state of each input whose name starts with `past`. Its next value is the output with
    /// `present` in that place, which is then an output no more.
    ///
    /// Where the output is longer than the input, the state has room for `capacity` along that axis
    /// and is written in place. How much of it is in use is read off another input's shape, such as
    /// an attention mask's. If none tells, the graph gains a `bool` vector that is named after the
    /// dimension, and whose length alone is read.
    pub fn state(mut self, past: &str, present: &str, capacity: usize) -> Self {
        self.pairings.push(Pairing { past: past.into(), present: present.into(), capacity });
        self
    }

    /// Maps large weights from the model's own files, which saves copying them.
    ///
    /// # Safety
    /// Nothing may write to those files or shorten them while the graph, a program compiled from it
    /// or one of its tensors is in use.
    #[allow(unsafe_code)]
    pub unsafe fn map_in_place(self) -> Self {
        Self { in_place: true, ..self }
    }

    /// Imports the model at `path`. The graph does not depend on the model's files afterwards.
    pub fn import(&self, path: impl AsRef<Path>) -> Result<Graph, ImportError> {
        self.import_source(Source::open(path.as_ref())?)
    }

    /// Imports a model held in memory, such as a `Vec<u8>` or the result of `include_bytes!`. It
    /// cannot have external data.
    pub fn import_bytes(
        &self,
        bytes: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Graph, ImportError> {
        self.import_source(Source::from_bytes(bytes::Bytes::from_owner(bytes))?)
    }

    fn import_source(&self, source: Source) -> Result<Graph, ImportError> {
        let (model, main) = decode(&source)?;
        let library = Library::new(&model, &self.operators);
        library.check(&model, &main)?;
        let inputs = Inputs::new(&main, &self.given, &self.dims)?;
        let tensors = Tensors::new(source, self.in_place);
        let initializers = tensors.read_all(&main.initializers)?;
        let draws = Cell::new(false);
        let translate = |inputs: &Inputs, assumptions: &Assumptions| loop {
            let graph = Graph::new();
            let known = Known::new(&graph, assumptions, self.offered.clone());
            let translation = Translation::new(known, &library, &tensors);
            let translated = translation.model(
                &model,
                &main,
                &initializers,
                inputs,
                &self.pairings,
                draws.get(),
            );
            if !translation.known.draws.lacks_state() || draws.replace(true) {
                let findings = translation.known.findings();
                break (translated.map(|()| graph), findings);
            }
        };
        state::bind(search::least_specialised(inputs, &translate)?, &self.pairings)
    }
}

/// The model, and its main graph taken out of it.
pub fn decode(source: &Source) -> Result<(proto::Model, proto::Graph), ImportError> {
    let mut model: proto::Model = source.decode("model")?;
    match model.graph.take() {
        Some(main) if !model.opsets.is_empty() => Ok((model, main)),
        _ => {
            Err(source.error("is cut off, or is not an ONNX model (it lacks a graph or an opset)"))
        }
    }
}

impl fmt::Debug for Importer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Importer")
            .field("given", &self.given)
            .field("dims", &self.dims)
            .field("operators", &self.operators.keys())
            .field("pairings", &self.pairings)
            .field("in_place", &self.in_place)
            .finish()
    }
}
