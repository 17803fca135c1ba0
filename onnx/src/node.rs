//! An ONNX node, as the code that expands its operator sees it.

use std::fmt;

use pleach_graph::{DType, Dim, Graph, Tensor, Value};

use crate::known::{Known, Reasoner, number};
use crate::proto::{self, AttributeKind};
use crate::tensor::Tensors;

/// A node of an ONNX model, with its inputs as values of the graph being built.
///
/// An attribute that is absent reads as `None`. One of another kind fails the import.
///
/// ```
/// # use pleach_onnx::Importer;
/// let importer = Importer::new().operator("com.example", "ScaledSum", |node| {
///     let sum = node.input(0)? + node.input(1)?;
///     Ok(vec![sum * node.float("scale").unwrap_or(1.0)])
/// });
/// ```
pub struct Node<'a, 'g> {
    pub(crate) known: &'a Known<'g>,
    pub(crate) tensors: &'a Tensors,
    pub(crate) proto: &'a proto::Node,
    pub(crate) inputs: Vec<Option<Value<'g>>>,
    pub(crate) attributes: Vec<(&'a str, &'a proto::Attribute)>,
    pub(crate) opset: i64,
    pub(crate) call: &'a CallGraph<'a, 'g>,
}

/// Gives the outputs of the graph attribute of this name, for these inputs.
pub type CallGraph<'a, 'g> = dyn Fn(&str, &[Value<'g>]) -> Result<Vec<Value<'g>>, String> + 'a;

impl<'a, 'g> Node<'a, 'g> {
    /// The graph being built.
    pub fn graph(&self) -> &'g Graph {
        self.known.graph()
    }

    /// The version of the operator's domain that the model uses.
    pub fn opset(&self) -> i64 {
        self.opset
    }

    /// The input at `position`.
    pub fn input(&self, position: usize) -> Result<Value<'g>, String> {
        self.optional_input(position).ok_or_else(|| format!("its input {position} is missing"))
    }

    /// The input at `position`, unless it is left out.
    pub fn optional_input(&self, position: usize) -> Option<Value<'g>> {
        self.inputs.get(position).copied().flatten()
    }

    /// The inputs that are not left out.
    pub fn inputs(&self) -> Vec<Value<'g>> {
        self.inputs.iter().copied().flatten().collect()
    }

    /// The number of outputs that the node lists.
    pub fn output_count(&self) -> usize {
        self.proto.outputs.len()
    }

    /// An integer attribute.
    pub fn int(&self, name: &str) -> Option<i64> {
        self.attribute(name, AttributeKind::Int).map(|attribute| attribute.int)
    }

    /// An attribute that lists integers.
    pub fn ints(&self, name: &str) -> Option<&'a [i64]> {
        self.attribute(name, AttributeKind::Ints).map(|attribute| &attribute.ints[..])
    }

    /// A floating-point attribute.
    pub fn float(&self, name: &str) -> Option<f64> {
        self.attribute(name, AttributeKind::Float).map(|attribute| attribute.float.into())
    }

    /// An attribute that lists floating-point numbers.
    pub fn floats(&self, name: &str) -> Option<&'a [f32]> {
        self.attribute(name, AttributeKind::Floats).map(|attribute| &attribute.floats[..])
    }

    /// A text attribute.
    pub fn string(&self, name: &str) -> Option<&'a str> {
        let bytes = &self.attribute(name, AttributeKind::String)?.string;
        self.or_fail(name, str::from_utf8(bytes))
    }

    /// An attribute that lists texts.
    pub fn strings(&self, name: &str) -> Option<Vec<&'a str>> {
        let texts = self.attribute(name, AttributeKind::Strings)?.strings.iter();
        self.or_fail(name, texts.map(|bytes| str::from_utf8(bytes)).collect())
    }

    /// A tensor attribute.
    pub fn tensor(&self, name: &str) -> Option<Tensor> {
        let tensor = self.attribute(name, AttributeKind::Tensor)?.tensor.as_deref()?;
        self.or_fail(name, self.tensors.read(tensor))
    }

    /// Adds the nodes of a graph attribute for these `inputs`, and gives its outputs.
    pub fn call_graph(&self, name: &str, inputs: &[Value<'g>]) -> Result<Vec<Value<'g>>, String> {
        (self.call)(name, inputs)
    }

    /// The elements of `value`, which must follow from constants and the [samples](crate::Importer::sample)
    /// of inputs. If the error is passed on, the import starts again with those inputs as constants.
    pub fn known_tensor(&self, value: Value<'g>) -> Result<Tensor, String> {
        self.known.tensor(value)
    }

    /// Like [`known_tensor`](Self::known_tensor), for sizes. They may depend on named dimensions,
    /// and each that comes from data is a new one.
    pub fn known_dims(&self, value: Value<'g>) -> Result<Vec<Dim>, String> {
        self.known.dims(value)
    }

    /// The tensor attribute `name`, as a value.
    pub(crate) fn constant(&self, name: &str) -> Option<Value<'g>> {
        let code = self.attribute(name, AttributeKind::Tensor)?.tensor.as_deref()?.data_type;
        Some(self.known.marks.typed(self.graph().constant(self.tensor(name)?), code.into()))
    }

    /// What tells it from the model's other nodes, in every attempt at the import.
    pub(crate) fn address(&self) -> usize {
        std::ptr::from_ref(self.proto).addr()
    }

    pub(crate) fn sizes(&self) -> &'a Reasoner<'g> {
        &self.known.sizes
    }

    /// The first `N` inputs, which are about to be broadcast against each other.
    pub(crate) fn broadcast_inputs<const N: usize>(&self) -> Result<[Value<'g>; N], String> {
        let mut inputs = [self.input(0)?; N];
        for (position, input) in inputs.iter_mut().enumerate() {
            *input = self.input(position)?;
        }
        self.known.stretch_together(&mut inputs);
        self.sizes().align(&inputs.map(Value::shape));
        Ok(inputs)
    }

    pub(crate) fn required_int(&self, name: &str) -> Result<i64, String> {
        self.int(name).ok_or_else(|| format!("it has no attribute {name:?}"))
    }

    /// A text attribute that must be one of `choices`, and is the first if it is absent.
    pub(crate) fn choice(&self, name: &str, choices: &[&'a str]) -> Result<&'a str, String> {
        let chosen = self.string(name).unwrap_or(choices[0]);
        require!(choices.contains(&chosen), "its {name} {chosen:?} is none of {choices:?}");
        Ok(chosen)
    }

    /// An attribute that names an element type. ONNX writes 0 for none.
    pub(crate) fn dtype(&self, name: &str) -> Result<Option<DType>, String> {
        self.int(name).filter(|&code| code != 0).map(crate::tensor::dtype).transpose()
    }

    pub(crate) fn known_ints(&self, value: Value<'g>) -> Result<Vec<i64>, String> {
        if value.shape().elements() == Dim::ZERO {
            return Ok(Vec::new());
        }
        self.known.fixed(value)?.iter().map(number).collect()
    }

    pub(crate) fn known_int(&self, value: Value<'g>) -> Result<i64, String> {
        match self.known_ints(value)?[..] {
            [only] => Ok(only),
            _ => Err(format!("one number is needed, not {}", value.ty())),
        }
    }

    /// A list that is the attribute `name` in early opsets, and the input at `position` later.
    pub(crate) fn list(&self, name: &str, position: usize) -> Result<Option<Vec<Dim>>, String> {
        match self.ints(name) {
            Some(numbers) => Ok(Some(numbers.iter().map(|&number| number.into()).collect())),
            None => self.optional_input(position).map(|list| self.known_dims(list)).transpose(),
        }
    }

    /// Like [`list`](Self::list), for one that is not left to the run.
    fn fixed_list(&self, name: &str, position: usize) -> Result<Option<Vec<i64>>, String> {
        match self.ints(name) {
            Some(numbers) => Ok(Some(numbers.to_vec())),
            None => self.optional_input(position).map(|list| self.known_ints(list)).transpose(),
        }
    }

    /// The list `axes`, as by [`fixed_list`](Self::fixed_list), counted from the start of `rank` axes.
    pub(crate) fn axes(&self, position: usize, rank: usize) -> Result<Option<Vec<usize>>, String> {
        let Some(list) = self.fixed_list("axes", position)? else { return Ok(None) };
        let mut axes = Vec::new();
        for &written in &list {
            let axis = axis(written, rank)?;
            require!(!axes.contains(&axis), "the axes {list:?} repeat");
            axes.push(axis);
        }
        Ok(Some(axes))
    }

    /// The attribute `axis`, counted from the start of the axes of `value`.
    pub(crate) fn axis(&self, value: Value<'g>, default: i64) -> Result<usize, String> {
        axis(self.int("axis").unwrap_or(default), value.rank())
    }

    /// Whether an integer attribute is there and is not 0.
    pub(crate) fn flag(&self, name: &str) -> bool {
        self.int(name).is_some_and(|flag| flag != 0)
    }

    /// Whether the model has a name for the output at `position`.
    pub(crate) fn wants(&self, position: usize) -> bool {
        self.proto.outputs.get(position).is_some_and(|name| !name.is_empty())
    }

    fn attribute(&self, name: &str, kind: AttributeKind) -> Option<&'a proto::Attribute> {
        let &(_, attribute) = self.attributes.iter().find(|attribute| attribute.0 == name)?;
        if attribute.kind != kind as i32 {
            return self.or_fail(name, Err(format!("it is not of the kind {kind:?}")));
        }
        Some(attribute)
    }

    fn or_fail<T>(&self, name: &str, read: Result<T, impl fmt::Display>) -> Option<T> {
        let fail = |problem| self.graph().fail(&format!("attribute {name:?}"), problem);
        read.map_err(|problem| fail(problem.to_string())).ok()
    }
}

/// `axis` counted from the start of `rank` axes.
pub fn axis(axis: i64, rank: usize) -> Result<usize, String> {
    let rank = rank as i64;
    require!((-rank..rank).contains(&axis), "the axis {axis} is out of range for {rank} axes");
    Ok(axis.rem_euclid(rank) as usize)
}

impl fmt::Debug for Node<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {:?}", self.proto.describe(), self.inputs)
    }
}
