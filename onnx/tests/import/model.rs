//! Writes small models, and runs imported ones on the reference interpreter.

use pleach_graph::{Graph, Sizes, Tensor, reference};
use pleach_onnx::{ImportError, Importer};
use prost::Message;

use crate::proto::{self, AttributeKind};

pub const FLOAT: i32 = 1;
pub const INT64: i32 = 7;
pub const BOOL: i32 = 9;

/// A model of opset 18.
#[derive(Default)]
pub struct Model {
    pub graph: proto::Graph,
    pub functions: Vec<proto::Function>,
}

pub fn names(list: &str) -> Vec<String> {
    list.split_whitespace().map(String::from).collect()
}

pub fn opsets() -> Vec<proto::Opset> {
    [("", 18), ("local", 1)].map(|(d, version)| proto::Opset { domain: d.into(), version }).into()
}

/// A node from `outputs = Operator inputs @attribute=integer`. A domain goes before a dot.
pub fn node(text: &str) -> proto::Node {
    let (outputs, rest) = text.split_once(" = ").unwrap();
    let (attributes, mut inputs): (Vec<_>, Vec<_>) =
        names(rest).into_iter().partition(|word| word.starts_with('@'));
    let name = inputs.remove(0);
    let (domain, operator) = name.split_once('.').unwrap_or(("", &name));
    let attribute = |word: &String| {
        let (name, value) = word[1..].split_once('=').unwrap();
        let reference = value.strip_prefix('@').unwrap_or_default().into();
        let (int, kind) = (value.parse().unwrap_or(0), AttributeKind::Int as i32);
        proto::Attribute { name: name.into(), int, kind, reference, ..Default::default() }
    };
    proto::Node {
        inputs,
        outputs: names(outputs),
        operator: operator.into(),
        domain: domain.into(),
        attributes: attributes.iter().map(attribute).collect(),
        ..Default::default()
    }
}

impl Model {
    /// `shape` lists numbers and names.
    pub fn input(mut self, name: &str, data_type: i32, shape: &str) -> Self {
        let dim = |name: String| proto::Dimension { value: name.parse().ok(), name };
        let shape = Some(proto::Shape { dims: names(shape).into_iter().map(dim).collect() });
        let ty = Some(proto::Type { tensor: Some(proto::TensorType { data_type, shape }) });
        self.graph.inputs.push(proto::ValueInfo { name: name.into(), ty });
        self
    }

    pub fn ints(mut self, name: &str, values: &[i64]) -> Self {
        self.graph.initializers.push(proto::Tensor {
            name: name.into(),
            data_type: INT64,
            dims: vec![values.len() as i64],
            int64_data: values.into(),
            ..Default::default()
        });
        self
    }

    /// Small positive floats, which follow from how many initializers came before.
    pub fn weights(mut self, name: &str, dims: &[i64]) -> Self {
        let seed = self.graph.initializers.len() as i64;
        let element = |i| ((i * 7 + seed * 3) % 11 + 1) as f32 / 64.0;
        self.graph.initializers.push(proto::Tensor {
            name: name.into(),
            data_type: FLOAT,
            dims: dims.into(),
            float_data: (0..dims.iter().product()).map(element).collect(),
            ..Default::default()
        });
        self
    }

    /// Adds the nodes, which `;` separates.
    pub fn nodes(mut self, text: &str) -> Self {
        self.graph.nodes.extend(text.split(';').map(node));
        self
    }

    pub fn outputs(mut self, list: &str) -> Self {
        let info = |name| proto::ValueInfo { name, ty: None };
        self.graph.outputs.extend(names(list).into_iter().map(info));
        self
    }

    pub fn bytes(self) -> Vec<u8> {
        proto::Model { graph: Some(self.graph), opsets: opsets(), functions: self.functions }
            .encode_to_vec()
    }

    pub fn import_with(self, importer: &Importer) -> Result<Graph, ImportError> {
        importer.import_bytes(self.bytes())
    }

    pub fn import(self) -> Graph {
        self.import_with(&Importer::new()).unwrap()
    }

    pub fn problem(self) -> String {
        self.import_with(&Importer::new()).unwrap_err().to_string()
    }
}

pub fn floats(values: &[f32]) -> Tensor {
    values.to_vec().into()
}

/// The outputs, then the next state, or why the inputs are refused.
pub fn run(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>, String> {
    let (dag, mut sizes) = (graph.finish().unwrap(), Sizes::default());
    for (&id, input) in dag.inputs().values().zip(inputs) {
        for (dim, &size) in dag[id].ty.shape.iter().zip(input.shape()) {
            dim.as_shared_name().inspect(|&name| sizes.set(name.clone(), size as i64));
        }
    }
    reference::evaluate(&dag, inputs, &sizes).map_err(|error| error.to_string())
}

#[track_caller]
pub fn assert_says(problem: impl ToString, words: &str) {
    let problem = problem.to_string();
    assert!(problem.contains(words), "{problem:?} does not say {words:?}");
}
