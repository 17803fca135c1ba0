//! The graph as plain data: an arena of typed nodes, each after its operands.

mod branch;
mod constants;
mod control;
mod indices;
mod infer;
mod nested;
mod op;
mod rounding;
mod verify;

use std::hash::{Hash, Hasher};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use smallvec::SmallVec;

pub use self::branch::{Arm, Backing, Branch, Fused, KernelId};
pub use self::control::{Bind, If, Loop, Trips};
pub use self::indices::IndexUse;
pub use self::op::{BinaryOp, Op, OpClass, ReduceOp, UnaryOp};
use crate::{DeviceKind, Dim, GraphError, Instance, Origin, Scalar, Tensor, Type};

/// A node's place in its [`Dag`]. Operands have smaller ids than their users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(u32);

impl NodeId {
    pub(crate) fn at(index: usize) -> Self {
        Self(index as u32)
    }

    /// Its position among the nodes.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// How closely a kernel must follow the reference in rounding a node's result.
///
/// It follows from the whole graph, so the text form leaves it out. Nodes carry it into regions,
/// which cannot see their readers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Rounding {
    /// Every numerical freedom holds.
    Free,
    /// It has the same bits wherever it is computed, and so is rounded to its dtype before it is read.
    Repeatable,
    /// It is repeatable, and correctly rounded if it is a quotient or a root.
    Exact,
}

/// An op applied to operands. Nodes are equal wherever they were written.
#[derive(Clone, Debug, Eq)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// Its operands.
    pub args: SmallVec<[NodeId; 4]>,
    /// The type of its result.
    pub ty: Type,
    /// Where it was written.
    pub origin: Origin,
    /// What its readers are known to need. [`Dag::roundings`] finds out.
    pub rounding: Rounding,
    /// The outermost composite that it was expanded from.
    pub part_of: Option<Instance>,
}

impl Node {
    /// Whether it does arithmetic whose result may need rounding.
    pub fn rounds(&self) -> bool {
        use {BinaryOp::*, ReduceOp::*};
        match self.op {
            _ if !self.ty.dtype.is_float() => false,
            Op::Unary(op) => op.is_math() || op == UnaryOp::Sqrt,
            Op::Binary(op) => matches!(op, Add | Sub | Mul | Div | Pow),
            Op::Reduce { op, .. } => matches!(op, Sum | Product),
            _ => self.op == Op::MatMul,
        }
    }

    /// Whether its operand stands for an op with several results, and not for the first of those.
    pub(crate) fn is_later_result(&self) -> bool {
        matches!(self.op, Op::Output(_))
    }

    /// Its value, if it is a constant with one element.
    pub fn as_scalar(&self) -> Option<Scalar> {
        match &self.op {
            Op::Constant(tensor) if tensor.len() == 1 => Some(tensor.get(0)),
            _ => None,
        }
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        (&self.args, &self.op, self.rounding) == (&other.args, &other.op, other.rounding)
    }
}

impl Hash for Node {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.args, &self.op).hash(state);
    }
}

/// State: an input, and the value that it takes at the next step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Update {
    /// The input.
    pub state: NodeId,
    /// Its next value.
    pub next: NodeId,
}

/// A pure dataflow graph. It only grows, and every node is checked as it is added.
#[derive(Clone, Debug, Default, Eq)]
pub struct Dag {
    nodes: Vec<Node>,
    /// In the order of their nodes.
    inputs: IndexMap<Arc<str>, NodeId>,
    /// Those that have names. The names change no result.
    constants: IndexMap<Arc<str>, NodeId>,
    outputs: IndexMap<Arc<str>, NodeId>,
    updates: Vec<Update>,
}

impl Dag {
    /// Adds a node, if `op` accepts these operands.
    pub fn push(&mut self, op: Op, args: &[NodeId], origin: Origin) -> Result<NodeId, GraphError> {
        let node = self.node(op, args, origin)?;
        let id = NodeId(self.nodes.len() as u32);
        if let Op::Input { name, .. } = &node.op {
            if self.source(name).is_some() {
                return Err(GraphError::op("input", &node.origin, format!("{name:?} is taken")));
            }
            self.inputs.insert(name.clone(), id);
        }
        self.nodes.push(node);
        Ok(id)
    }

    /// The node that [`push`](Self::push) would add.
    pub fn node(&self, op: Op, args: &[NodeId], origin: Origin) -> Result<Node, GraphError> {
        let ty = infer::result_type(self, &op, args)
            .map_err(|problem| GraphError::op(op.name(), &origin, problem))?;
        Ok(Node { op, args: args.into(), ty, origin, rounding: Rounding::Free, part_of: None })
    }

    /// Has `id` rounded at least as strictly as `rounding`.
    pub fn tighten(&mut self, id: NodeId, rounding: Rounding) {
        let node = &mut self.nodes[id.index()];
        if node.rounds() {
            node.rounding = node.rounding.max(rounding);
        }
    }

    /// Marks the nodes from the start of `instance` on as its parts.
    pub(crate) fn mark(&mut self, instance: Instance) {
        self.nodes[instance.start as usize..]
            .iter_mut()
            .for_each(|node| node.part_of = Some(instance));
    }

    /// Makes the node behind `id`, and any reshapes of it, run on `device`.
    pub fn pin(&mut self, mut id: NodeId, device: DeviceKind) {
        while let Op::Reshape(_) = self[id].op {
            id = self[id].args[0];
        }
        let origin = &mut self.nodes[id.index()].origin;
        *origin = Origin::Pinned(device, Arc::new(std::mem::take(origin)));
    }

    /// Leaves an idle constant in the place of `id`, which has moved into a body.
    pub(crate) fn vacate(&mut self, id: NodeId) {
        let node = &mut self.nodes[id.index()];
        if let Op::Input { name, .. } = &node.op {
            self.inputs.shift_remove(name);
        }
        (node.op, node.args) = (Op::Constant(Tensor::scalar(false)), SmallVec::new());
    }

    /// Makes `value` an output.
    pub fn add_output(&mut self, name: &str, value: NodeId, at: &Origin) -> Result<(), GraphError> {
        if self.outputs.contains_key(name) {
            return Err(GraphError::op("output", at, format!("{name:?} is taken")));
        }
        self.outputs.insert(name.into(), value);
        Ok(())
    }

    /// Adds the next input of a body or a region, which are called `in0, in1, ...`.
    pub fn push_numbered_input(&mut self, ty: Type) -> Result<NodeId, GraphError> {
        let name = format!("in{}", self.inputs.len()).into();
        self.push(Op::Input { name, ty }, &[], Origin::Unknown)
    }

    /// Makes `value` the next of their outputs, `out0, out1, ...`.
    pub fn add_numbered_output(&mut self, value: NodeId) -> Result<(), GraphError> {
        self.add_output(&format!("out{}", self.outputs.len()), value, &Origin::Unknown)
    }

    /// Makes the output called `name` an ordinary value again, and gives it.
    pub fn remove_output(&mut self, name: &str) -> Option<NodeId> {
        self.outputs.shift_remove(name)
    }

    /// Makes an input into state.
    pub fn add_update(&mut self, update: Update, at: &Origin) -> Result<(), GraphError> {
        let (state, next) = (&self[update.state], &self[update.next]);
        let problem = match &state.op {
            Op::Input { name, .. } if self.updates.iter().any(|u| u.state == update.state) => {
                format!("{name:?} already has an update")
            }
            Op::Input { name, .. } if state.ty != next.ty => {
                format!("{name:?} is {}, but its next value is {}", state.ty, next.ty)
            }
            Op::Input { .. } => {
                self.updates.push(update);
                return Ok(());
            }
            Op::Constant(_) => "a constant is no state; `constant_to_input` makes it one".into(),
            other => format!("only state can be updated, not the result of {}", other.name()),
        };
        Err(GraphError::op("update", at, problem))
    }

    /// The number of nodes.
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Whether it has no nodes.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// The nodes, operands first.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> + ExactSizeIterator {
        self.nodes.iter().enumerate().map(|(index, node)| (NodeId(index as u32), node))
    }

    /// The inputs by name, state among them, in the order that they were added.
    pub fn inputs(&self) -> &IndexMap<Arc<str>, NodeId> {
        &self.inputs
    }

    /// The outputs by name, in the order that they were added.
    pub fn outputs(&self) -> &IndexMap<Arc<str>, NodeId> {
        &self.outputs
    }

    /// The types of the inputs.
    pub fn input_types(&self) -> impl ExactSizeIterator<Item = &Type> {
        self.inputs.values().map(|&id| &self[id].ty)
    }

    /// The types of the outputs.
    pub fn output_types(&self) -> impl ExactSizeIterator<Item = &Type> {
        self.outputs.values().map(|&id| &self[id].ty)
    }

    /// The state.
    pub fn updates(&self) -> &[Update] {
        &self.updates
    }

    /// The position among the inputs of each state that has an update.
    pub fn state_positions(&self) -> impl Iterator<Item = usize> {
        self.updates.iter().filter_map(|update| match &self[update.state].op {
            Op::Input { name, .. } => self.inputs.get_index_of(name),
            _ => None,
        })
    }

    /// Everything that a run must compute: the outputs, then the next values of the state.
    pub fn results(&self) -> impl Iterator<Item = NodeId> {
        self.outputs.values().copied().chain(self.updates.iter().map(|update| update.next))
    }

    /// Which nodes are [results](Self::results).
    pub fn result_table(&self) -> Table<bool> {
        let mut is_result = self.table(false);
        self.results().for_each(|id| is_result[id] = true);
        is_result
    }

    /// Which nodes the results depend on.
    pub fn live(&self) -> Table<bool> {
        self.needed_for(self.results().collect())
    }

    /// `roots` and what they are computed from, in this step of a session or an earlier one. The
    /// search goes on past the nodes that `passes` accepts.
    pub(crate) fn ancestors(
        &self,
        roots: Vec<NodeId>,
        passes: impl Fn(&Node) -> bool,
    ) -> Table<bool> {
        self.ancestors_over_trips(roots, 0, passes)
    }

    /// Like [`ancestors`](Self::ancestors), in the body of a loop that has `carried` values.
    fn ancestors_over_trips(
        &self,
        mut roots: Vec<NodeId>,
        carried: usize,
        passes: impl Fn(&Node) -> bool,
    ) -> Table<bool> {
        let (mut found, mut next) = (self.table(false), self.table(None));
        self.updates().iter().for_each(|update| next[update.state] = Some(update.next));
        let trips = self.inputs.values().zip(self.outputs.values()).take(carried);
        trips.for_each(|(&input, &output)| next[input] = Some(output));
        while let Some(id) = roots.pop() {
            if !std::mem::replace(&mut found[id], true) && passes(&self[id]) {
                roots.extend(self[id].args.iter().copied().chain(next[id]));
            }
        }
        found
    }

    /// The nodes that read each node, each once, in ascending order.
    pub fn users(&self) -> Table<SmallVec<[NodeId; 4]>> {
        let mut users = self.table(SmallVec::new());
        for (id, node) in self.nodes() {
            for &arg in &node.args {
                if users[arg].last() != Some(&id) {
                    users[arg].push(id);
                }
            }
        }
        users
    }

    /// The named dimensions that a run must be given, in order of appearance.
    pub fn dimension_names(&self) -> IndexSet<Arc<str>> {
        let mut names: IndexSet<_> =
            self.nodes.iter().flat_map(|own| own.op.used_names()).collect();
        let given: IndexSet<_> = self.given_names().collect();
        names.retain(|name| !given.contains(name));
        names
    }

    /// The nodes from the one at `start` on.
    pub(crate) fn nodes_from(&self, start: usize) -> impl Iterator<Item = (NodeId, &Node)> {
        (start as u32..).map(NodeId).zip(&self.nodes[start..])
    }

    /// A side table with `value` for every node.
    pub fn table<T: Clone>(&self, value: T) -> Table<T> {
        Table(vec![value; self.len()])
    }

    /// A new graph with the same inputs, outputs and state, and without dead code.
    ///
    /// `translate` is given each node, and its operands as they are in the new graph. It gives the
    /// value that stands for the node there.
    pub fn rebuild(
        &self,
        translate: impl FnMut(&mut Self, NodeId, &[NodeId]) -> Result<NodeId, GraphError>,
    ) -> Result<Self, GraphError> {
        let live = self.live();
        self.rebuild_where(|id| live[id] || matches!(self[id].op, Op::Input { .. }), translate)
    }

    /// The graph without dead code.
    pub fn pruned(&self) -> Result<Self, GraphError> {
        self.rebuild(|new, id, args| new.push_like(&self[id], args))
    }

    /// Like [`rebuild`](Self::rebuild), with the nodes that `keeps` accepts. They must read no others.
    pub(crate) fn rebuild_where(
        &self,
        keeps: impl Fn(NodeId) -> bool,
        mut translate: impl FnMut(&mut Self, NodeId, &[NodeId]) -> Result<NodeId, GraphError>,
    ) -> Result<Self, GraphError> {
        let (mut new, mut moved) = (Self::default(), self.table(NodeId(u32::MAX)));
        for (id, node) in self.nodes() {
            if keeps(id) {
                let args: SmallVec<[_; 4]> = node.args.iter().map(|&arg| moved[arg]).collect();
                moved[id] = translate(&mut new, id, &args)?;
            }
        }
        new.copy_names(self, |id| keeps(id).then(|| moved[id]));
        new.copy_results(self, |id| moved[id])?;
        Ok(new)
    }

    /// Takes over the outputs and state of `other`, whose nodes `moved` finds here.
    pub fn copy_results(
        &mut self,
        other: &Self,
        moved: impl Fn(NodeId) -> NodeId,
    ) -> Result<(), GraphError> {
        for (name, &id) in &other.outputs {
            self.add_output(name, moved(id), &Origin::Unknown)?;
        }
        other.updates.iter().try_for_each(|update| {
            let update = Update { state: moved(update.state), next: moved(update.next) };
            self.add_update(update, &Origin::Unknown)
        })
    }

    /// Adds a node like `node`, with other operands.
    pub fn push_like(&mut self, node: &Node, args: &[NodeId]) -> Result<NodeId, GraphError> {
        let id = self.push(node.op.clone(), args, node.origin.clone())?;
        let copy = &mut self.nodes[id.index()];
        (copy.rounding, copy.part_of) = (node.rounding, node.part_of);
        Ok(id)
    }

    /// The graph with named dimensions replaced where `replacement` gives one.
    pub fn substitute(
        &self,
        replacement: &dyn Fn(&str) -> Option<Dim>,
    ) -> Result<Self, GraphError> {
        let mut new = Self::default();
        for node in &self.nodes {
            let op = node.op.substitute(replacement)?;
            new.push_like(&Node { op, ..node.clone() }, &node.args)?;
        }
        new.copy_names(self, Some);
        new.copy_results(self, |id| id)?;
        Ok(new)
    }
}

impl PartialEq for Dag {
    fn eq(&self, other: &Self) -> bool {
        (&self.nodes, &self.updates) == (&other.nodes, &other.updates)
            && self.outputs.as_slice() == other.outputs.as_slice()
    }
}

impl Hash for Dag {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.nodes, &self.updates, self.outputs.as_slice()).hash(state);
    }
}

impl Index<NodeId> for Dag {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}

/// One value for each node of a [`Dag`]: where analyses keep their results.
#[derive(Clone, Debug)]
pub struct Table<T>(Vec<T>);

impl<T> Index<NodeId> for Table<T> {
    type Output = T;

    fn index(&self, id: NodeId) -> &T {
        &self.0[id.index()]
    }
}

impl<T> IndexMut<NodeId> for Table<T> {
    fn index_mut(&mut self, id: NodeId) -> &mut T {
        &mut self.0[id.index()]
    }
}
