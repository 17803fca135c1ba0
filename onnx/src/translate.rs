//! One attempt at turning a model's nodes into primitives. Functions are inlined.

use std::cell::Cell;
use std::collections::HashMap;

use pleach_graph::{Graph, Tensor, Value};

use crate::inputs::Inputs;
use crate::known::Known;
use crate::library::{self, Library, Meaning};
use crate::node::CallGraph;
use crate::state::Pairing;
use crate::tensor::Tensors;
use crate::{ImportError, Node, order, proto};

/// The deepest that functions and branches may nest. It keeps the stack small, and stops recursion.
const MAX_NESTING: usize = 64;

/// The most nodes that a model may have once inlined, which a small file can make exponential.
const MAX_NODES: usize = 1_000_000;

/// Each node has names of its own for sizes from data, which so stay the same from attempt to attempt.
const NAMES_PER_NODE: usize = 100;

pub struct Translation<'m, 'g> {
    pub known: Known<'g>,
    graph: &'g Graph,
    library: &'m Library<'m>,
    tensors: &'m Tensors,
    nodes: Cell<usize>,
}

/// What the nodes of one graph or function body can refer to.
struct Scope<'s, 'm, 'g> {
    values: HashMap<&'m str, Value<'g>>,
    /// The scope around a branch or a loop. A function has none.
    outer: Option<&'s Self>,
    /// The attributes of the call whose body this is.
    arguments: &'s [(&'m str, &'m proto::Attribute)],
    opsets: &'m [proto::Opset],
    depth: usize,
}

impl<'g> Scope<'_, '_, 'g> {
    fn find(&self, name: &str) -> Option<Value<'g>> {
        self.values.get(name).copied().or_else(|| self.outer?.find(name))
    }

    fn output(&self, name: &str) -> Result<Value<'g>, ImportError> {
        let undefined = || ImportError::invalid(format!("output {name:?}"), "it is undefined");
        self.find(name).ok_or_else(undefined)
    }
}

impl<'m, 'g> Translation<'m, 'g> {
    pub fn new(known: Known<'g>, library: &'m Library<'m>, tensors: &'m Tensors) -> Self {
        Self { graph: known.graph(), known, library, tensors, nodes: Cell::new(0) }
    }

    pub fn model(
        &self,
        model: &'m proto::Model,
        main: &'m proto::Graph,
        initializers: &[Tensor],
        inputs: &Inputs<'m>,
        pairings: &[Pairing],
        draws: bool,
    ) -> Result<(), ImportError> {
        let mut values: HashMap<_, _> = inputs.declare(self.graph).collect();
        for input in &main.inputs {
            let declared = input.ty.as_ref().and_then(|ty| ty.tensor.as_ref());
            if let Some((&value, declared)) = values.get(&*input.name).zip(declared) {
                let _ = self.known.marks.typed(value, declared.data_type.into());
            }
        }
        for (name, &value) in &values {
            let presents = pairings.iter().filter_map(|pairing| pairing.output_for(name));
            self.known.pasts.borrow_mut().extend(presents.map(|present| (present, value)));
        }
        if draws {
            self.graph.describe_origin(Some("the random state"));
            self.known.draws.declare_state(self.graph);
        }
        self.graph.describe_origin(Some("an initializer"));
        for (proto, tensor) in main.initializers.iter().zip(initializers) {
            let constant = || self.graph.named_constant(&proto.name, tensor);
            values
                .entry(&proto.name)
                .or_insert_with(|| self.known.marks.initializer(proto, constant()));
        }
        self.graph.check()?;
        let mut scope =
            Scope { values, outer: None, arguments: &[], opsets: &model.opsets, depth: 0 };
        self.body(&main.nodes, &mut scope, &[])?;
        self.graph.describe_origin(Some("the model's outputs"));
        for proto::ValueInfo { name, .. } in &main.outputs {
            // Some exporters list an output twice.
            if self.graph.find_output(name).is_none() {
                let output = scope.output(name)?;
                if self.known.sequence(output).is_some() {
                    let problem = "it is not a tensor, and only tensors are supported";
                    return Err(ImportError::invalid(format!("output {name:?}"), problem));
                }
                self.graph.output(name, output);
            }
        }
        self.graph.describe_origin(None);
        Ok(self.graph.finish().map(drop)?)
    }

    /// The value of `proto`, which was [read](Tensors::read_packed) as `tensor`.
    fn initializer(&self, proto: &proto::Tensor, tensor: &Tensor) -> Value<'g> {
        self.known.marks.initializer(proto, self.graph.constant(tensor))
    }

    /// Adds `nodes` to the graph, and their outputs to `scope`. `omitted` names the optional inputs
    /// that the call of a function left out.
    fn body(
        &self,
        nodes: &'m [proto::Node],
        scope: &mut Scope<'_, 'm, 'g>,
        omitted: &[&str],
    ) -> Result<(), ImportError> {
        for proto in order::sorted(nodes)? {
            pleach_platform::pause();
            let place = proto.describe();
            self.graph.describe_origin(Some(&place));
            let call = |name: &str, inputs: &[Value<'g>]| {
                let graph = attributes(proto, scope).find(|attribute| attribute.0 == name);
                let graph = graph.and_then(|(_, attribute)| attribute.graph.as_deref());
                let graph = graph.ok_or_else(|| format!("it has no {name}"))?;
                let outputs = self.known.in_body(|| self.subgraph(graph, inputs, scope, omitted));
                self.graph.describe_origin(Some(&place));
                outputs.map_err(|error| error.to_string())
            };
            let node = self.node(proto, scope, omitted, &call);
            let node = node.map_err(|problem| ImportError::invalid(&place, problem))?;
            let outputs = self.expand(proto, &node, scope);
            // The builder's error is the cause, if there is one: what follows it works on stand-ins.
            self.graph.check()?;
            let mut outputs = outputs?.into_iter();
            for name in &proto.outputs {
                let problem = match outputs.next() {
                    _ if name.is_empty() => continue,
                    None => format!("its output {name:?} is not supported"),
                    Some(value) => match scope.values.insert(name, self.known.folded(value)) {
                        None => continue,
                        Some(_) => format!("{name:?} is defined twice"),
                    },
                };
                return Err(ImportError::invalid(place, problem));
            }
        }
        Ok(())
    }

    /// `proto`, with its inputs and attributes looked up.
    fn node<'a>(
        &'a self,
        proto: &'m proto::Node,
        scope: &Scope<'_, 'm, 'g>,
        omitted: &[&str],
        call: &'a CallGraph<'a, 'g>,
    ) -> Result<Node<'a, 'g>, String> {
        self.nodes.set(self.nodes.get() + 1);
        self.graph.skip_names_to(self.nodes.get() * NAMES_PER_NODE);
        require!(self.nodes.get() <= MAX_NODES, "the model has more than {MAX_NODES} nodes");
        require!(
            scope.depth <= MAX_NESTING,
            "a function calls itself, or functions and branches nest more than {MAX_NESTING} deep"
        );
        let input = |name: &String| match scope.find(name) {
            _ if name.is_empty() => Ok(None),
            None if !omitted.contains(&name.as_str()) => {
                Err(format!("its input {name:?} is undefined"))
            }
            found => Ok(found.map(|value| self.known.resolved(value))),
        };
        let opset = library::opset(scope.opsets, &proto.domain);
        Ok(Node {
            known: &self.known,
            tensors: self.tensors,
            proto,
            call,
            inputs: proto.inputs.iter().map(input).collect::<Result<_, _>>()?,
            attributes: attributes(proto, scope).collect(),
            opset: opset.ok_or_else(|| format!("the domain {:?} has no opset", proto.domain))?,
        })
    }

    fn expand(
        &self,
        proto: &'m proto::Node,
        node: &Node<'_, 'g>,
        scope: &Scope<'_, 'm, 'g>,
    ) -> Result<Vec<Value<'g>>, ImportError> {
        let invalid = |problem| ImportError::invalid(proto.describe(), problem);
        let takes_sequences =
            ["Sequence", "Optional"].iter().any(|kind| proto.operator.contains(kind))
                || ["Identity", "Loop"].contains(&&*proto.operator);
        let has_sequences = node.inputs().iter().any(|&input| self.known.sequence(input).is_some());
        match self.library.find(proto).expect("the library has checked every operator") {
            Meaning::Standard(_) | Meaning::Custom(_) if has_sequences && !takes_sequences => {
                Err(invalid("it takes tensors, not a sequence or an empty optional".into()))
            }
            Meaning::Standard(expansion) => expansion.apply(node).map_err(invalid),
            Meaning::Custom(expand) => {
                let outputs = expand(node).map_err(invalid)?;
                if outputs.iter().any(|output| !std::ptr::eq(output.graph(), self.graph)) {
                    return Err(invalid("its importer gave a value of another graph".into()));
                }
                Ok(outputs)
            }
            Meaning::Function(function) => self.call(function, proto, node, scope),
        }
    }

    fn call(
        &self,
        function: &'m proto::Function,
        proto: &'m proto::Node,
        node: &Node<'_, 'g>,
        caller: &Scope<'_, 'm, 'g>,
    ) -> Result<Vec<Value<'g>>, ImportError> {
        let (mut values, mut omitted) = (HashMap::new(), Vec::new());
        for (position, name) in function.inputs.iter().enumerate() {
            match node.optional_input(position) {
                Some(value) => _ = values.insert(name.as_str(), value),
                None => omitted.push(name.as_str()),
            }
        }
        let defaults = function.defaults.iter().map(|default| (default.name.as_str(), default));
        let arguments: Vec<_> = attributes(proto, caller).chain(defaults).collect();
        let (opsets, depth) = (&function.opsets, caller.depth + 1);
        let mut scope = Scope { values, outer: None, arguments: &arguments, opsets, depth };
        self.body(&function.nodes, &mut scope, &omitted)?;
        function.outputs.iter().map(|name| scope.output(name)).collect()
    }

    /// The outputs of a graph that is an attribute.
    fn subgraph(
        &self,
        graph: &'m proto::Graph,
        inputs: &[Value<'g>],
        outer: &Scope<'_, 'm, 'g>,
        omitted: &[&str],
    ) -> Result<Vec<Value<'g>>, ImportError> {
        let names = crate::inputs::required(graph);
        if ![names.len(), graph.inputs.len()].contains(&inputs.len()) {
            let problem = format!("it takes {} values, not {}", names.len(), inputs.len());
            return Err(ImportError::invalid("its graph", problem));
        }
        let mut values = HashMap::new();
        for tensor in &graph.initializers {
            values.insert(
                tensor.name.as_str(),
                self.initializer(tensor, &self.tensors.read_packed(tensor)?),
            );
        }
        values.extend(graph.inputs.iter().map(|input| &*input.name).zip(inputs.iter().copied()));
        let mut scope = Scope { values, outer: Some(outer), depth: outer.depth + 1, ..*outer };
        self.body(&graph.nodes, &mut scope, omitted)?;
        graph.outputs.iter().map(|output| scope.output(&output.name)).collect()
    }
}

/// The attributes of `node` by name, with references to those of a call followed.
fn attributes<'m>(
    node: &'m proto::Node,
    scope: &Scope<'_, 'm, '_>,
) -> impl Iterator<Item = (&'m str, &'m proto::Attribute)> {
    node.attributes.iter().filter_map(|attribute| {
        let value = match attribute.reference.as_str() {
            "" => attribute,
            name => scope.arguments.iter().find(|argument| argument.0 == name)?.1,
        };
        Some((attribute.name.as_str(), value))
    })
}
