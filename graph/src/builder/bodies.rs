//! Bodies, as closures write them.
//!
//! A closure adds its nodes to the graph around it, and so can read any value there. Afterwards they
//! move into a graph of their own. Their places stay vacant, so that every other value keeps its id.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Graph, Value};
use crate::{Dag, Dim, GraphError, Node, NodeId, Op, Type};

pub(super) const ESCAPED: &str = "a value that was made in a branch or a loop is used outside it";

/// What a graph remembers of its bodies.
#[derive(Clone, Debug, Default)]
pub(super) struct Bodies {
    vacant: FxHashSet<NodeId>,
    /// The number of the next name that is made up.
    next_name: usize,
}

impl Bodies {
    /// For building on `dag`.
    pub(super) fn of(dag: &Dag) -> Self {
        let names = dag.with_nested().into_iter().flat_map(Dag::given_names);
        let numbers = names.filter_map(|name| name.rsplit_once('#')?.1.parse::<u32>().ok());
        Self { next_name: numbers.max().map_or(0, |last| last as usize + 1), ..Self::default() }
    }

    /// Whether `id` has moved into a body.
    pub(super) fn holds(&self, id: NodeId) -> bool {
        self.vacant.contains(&id)
    }

    /// `dag` without its vacant places.
    pub(super) fn compacted<'a>(&self, dag: Cow<'a, Dag>) -> Cow<'a, Dag> {
        // A result that is vacant is a mistake, which has been reported.
        if self.vacant.is_empty() || dag.results().any(|id| self.holds(id)) {
            return dag;
        }
        dag.rebuild_where(|id| !self.holds(id), |new, id, args| new.push_like(&dag[id], args))
            .map_or(dag, Cow::Owned)
    }
}

/// What a closure has written.
pub(super) struct Trace {
    parameters: Vec<NodeId>,
    nodes: Vec<(NodeId, Node)>,
    results: Vec<NodeId>,
}

impl Trace {
    /// The values that it reads from around it.
    pub(super) fn captured(&self) -> impl Iterator<Item = NodeId> {
        let read = self.nodes.iter().flat_map(|(_, node)| &node.args).chain(&self.results);
        read.copied().filter(|id| self.nodes.binary_search_by_key(id, |own| own.0).is_err())
    }
}

impl Graph {
    /// A name for a dimension that no other has.
    #[doc(hidden)]
    pub fn new_name(&self, kind: &str) -> Arc<str> {
        let next = &mut self.bodies.borrow_mut().next_name;
        *next += 1;
        format!("{kind}#{}", *next - 1).into()
    }

    /// A new name for each that `dag` gives a value, so that it can be copied in beside itself.
    pub(crate) fn new_names_for(&self, dag: &Dag) -> HashMap<Arc<str>, Dim> {
        let names = dag.with_nested().into_iter().flat_map(Dag::given_names);
        names.map(|name| (name.clone(), Dim::named(&self.new_name("size")))).collect()
    }

    /// Has the next new name be at least the one with this `number`.
    #[doc(hidden)]
    pub fn skip_names_to(&self, number: usize) {
        let next = &mut self.bodies.borrow_mut().next_name;
        *next = number.max(*next);
    }

    /// Calls `write` with parameters of these `types`, and takes its nodes out of the graph. Inputs
    /// and weights stay, wherever they were declared.
    #[track_caller]
    pub(super) fn trace<'g>(
        &'g self,
        op: &str,
        types: Vec<Type>,
        write: impl FnOnce(Vec<Value<'g>>) -> Vec<Value<'g>>,
    ) -> Trace {
        let (start, mut parameters) = (self.dag.borrow().len(), Vec::new());
        for ty in types {
            let name = format!("parameter#{}", self.dag.borrow().len()).into();
            parameters.push(self.apply(Op::Input { name, ty }, &[]));
        }
        let ids = |values: &[Value<'_>]| Vec::from_iter(values.iter().map(|value| value.id));
        let (parameters, mut results) = (ids(&parameters), write(parameters));
        if !self.owns(op, &results) {
            results.fill(self.stand_in());
        }
        let (mut dag, mut bodies) = (self.dag.borrow_mut(), self.bodies.borrow_mut());
        let moves = |(id, node): &(NodeId, &Node)| match &node.op {
            Op::Input { .. } => id.index() < start + parameters.len(),
            Op::Constant(tensor) => {
                tensor.len() == 1 && !bodies.holds(*id) && dag.constant_name(*id).is_none()
            }
            _ => true,
        };
        let nodes = dag.nodes_from(start).filter(moves).map(|(id, node)| (id, node.clone()));
        let nodes: Vec<_> = nodes.collect();
        nodes.iter().for_each(|(id, _)| dag.vacate(*id));
        bodies.vacant.extend(nodes.iter().map(|(id, _)| *id));
        self.users.take();
        let has_escaped = dag.results().any(|id| bodies.holds(id));
        drop((dag, bodies));
        if has_escaped {
            let _ = self.fail(op, ESCAPED);
        }
        Trace { parameters, nodes, results: ids(&results) }
    }

    /// `trace` as a graph, whose inputs are its parameters and then `captured`.
    pub(super) fn body(&self, trace: &Trace, captured: &IndexSet<NodeId>) -> Dag {
        let (around, mut body, mut moved) =
            (self.dag.borrow(), Dag::default(), FxHashMap::default());
        let mut copy = || -> Result<(), GraphError> {
            for &id in trace.parameters.iter().chain(captured) {
                moved.insert(id, body.push_numbered_input(around[id].ty.clone())?);
            }
            for (id, node) in &trace.nodes[trace.parameters.len()..] {
                let args: Vec<_> = node.args.iter().map(|arg| moved[arg]).collect();
                moved.insert(*id, body.push_like(node, &args)?);
            }
            trace.results.iter().try_for_each(|id| body.add_numbered_output(moved[id]))
        };
        self.keep_error(copy());
        body
    }

    /// The outputs of a copy of `body` that reads `inputs`.
    pub(crate) fn inline<'g>(&'g self, body: &Dag, inputs: &[Value<'g>]) -> Vec<Value<'g>> {
        let (names, mut inputs, mut copies) = (self.new_names_for(body), inputs.iter(), Vec::new());
        for (_, node) in body.nodes() {
            let _origin = self.write_at(node.origin.clone());
            let operands = Vec::from_iter(node.args.iter().map(|arg| copies[arg.index()]));
            copies.push(match node.op.substitute(&|name| names.get(name).cloned()) {
                Ok(Op::Input { .. }) => {
                    *inputs.next().expect("a body has an operand for each input")
                }
                Ok(op) => self.apply(op, &operands),
                Err(error) => self.fail(node.op.name(), error.to_string()),
            });
        }
        body.outputs().values().map(|id| copies[id.index()]).collect()
    }
}
