//! Reading a graph: its values in order, and what each is.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};

use super::{Graph, Value};
use crate::{DType, Dim, NodeId, Op, Opaque, Origin, ReduceOp, Tensor};

/// What a value is computed by: a primitive of the manual, with its attributes. A shape that the
/// value's own type tells is left out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the manual's table of primitives describes them")]
pub enum Operation {
    /// An input or a state.
    Input,
    Constant(Tensor),
    Size(Dim),
    Iota,
    /// An elementwise function of one operand, by its name in the text form, such as `"exp"`.
    Unary(&'static str),
    /// An elementwise function of two operands, by its name in the text form, such as `"add"`.
    Binary(&'static str),
    Select,
    Cast(DType),
    #[non_exhaustive]
    Reduce {
        op: ReduceOp,
        axes: Vec<usize>,
    },
    #[non_exhaustive]
    Scan {
        op: ReduceOp,
        axis: usize,
    },
    Reshape,
    Permute(Vec<usize>),
    Broadcast,
    #[non_exhaustive]
    Slice {
        axis: usize,
        start: Dim,
        step: i64,
    },
    #[non_exhaustive]
    Pad {
        axis: usize,
        before: Dim,
        after: Dim,
    },
    #[non_exhaustive]
    Concat {
        axis: usize,
    },
    #[non_exhaustive]
    Window {
        axis: usize,
        size: usize,
        stride: usize,
        dilation: usize,
    },
    #[non_exhaustive]
    Gather {
        axis: usize,
    },
    #[non_exhaustive]
    Scatter {
        combine: Option<ReduceOp>,
    },
    #[non_exhaustive]
    UpdateSlice {
        axis: usize,
    },
    MatMul,
    Opaque(Opaque),
    /// A later result of its operand.
    Result(usize),
    /// Any other, by its name in the text form.
    Other(&'static str),
}

/// One use of a composite, such as a convolution.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layer<'g> {
    /// Its name in reports, such as `"conv"` or `"layer norm"`.
    pub name: &'static str,
    /// The values that it reads, in the order of its method's arguments.
    pub operands: Vec<Value<'g>>,
}

impl Graph {
    /// Its values so far, each after its operands. Those that no output needs are among them.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value<'_>> {
        let ids = (0..self.next_id().index()).map(NodeId::at);
        ids.filter(|&id| !self.bodies.borrow().holds(id)).map(|id| self.value(id))
    }

    /// Each state that has an update, with its next value.
    pub fn updates(&self) -> Vec<(Value<'_>, Value<'_>)> {
        let dag = self.dag.borrow();
        dag.updates().iter().map(|it| (self.value(it.state), self.value(it.next))).collect()
    }

    pub(crate) fn next_id(&self) -> NodeId {
        NodeId::at(self.dag.borrow().len())
    }

    pub(crate) fn value(&self, id: NodeId) -> Value<'_> {
        Value { graph: self, id }
    }
}

impl<'g> Value<'g> {
    /// What it is computed by.
    pub fn op(self) -> Operation {
        use Operation as View;
        match self.definition().0 {
            Op::Input { .. } => View::Input,
            Op::Constant(tensor) => View::Constant(tensor),
            Op::Size(dim) => View::Size(dim),
            Op::Iota(_) => View::Iota,
            Op::Unary(op) => View::Unary(op.name()),
            Op::Binary(op) => View::Binary(op.name()),
            Op::Select => View::Select,
            Op::Cast(dtype) => View::Cast(dtype),
            Op::Reduce { op, axes } => View::Reduce { op, axes: axes.into_vec() },
            Op::Scan { op, axis } => View::Scan { op, axis },
            Op::Reshape(_) => View::Reshape,
            Op::Permute(order) => View::Permute(order.into_vec()),
            Op::Broadcast(_) => View::Broadcast,
            Op::Slice { axis, start, step, .. } => View::Slice { axis, start, step },
            Op::Pad { axis, before, after } => View::Pad { axis, before, after },
            Op::Concat { axis } => View::Concat { axis },
            Op::Window { axis, size, stride, dilation } => {
                View::Window { axis, size, stride, dilation }
            }
            Op::Gather { axis } => View::Gather { axis },
            Op::Scatter { combine } => View::Scatter { combine },
            Op::UpdateSlice { axis } => View::UpdateSlice { axis },
            Op::MatMul => View::MatMul,
            Op::Opaque { op, .. } => View::Opaque(op),
            Op::Output(position) => View::Result(position),
            other => View::Other(other.name()),
        }
    }

    /// The bodies of a conditional or a loop, as graphs of their own.
    pub fn bodies(self) -> Vec<Graph> {
        self.definition().0.nested().iter().cloned().map(Graph::from).collect()
    }

    /// The values that it is computed from.
    pub fn operands(self) -> Vec<Self> {
        self.graph.dag.borrow()[self.id].args.iter().map(|&id| self.graph.value(id)).collect()
    }

    /// The values so far that it is an operand of, each once and in order.
    pub fn users(self) -> Vec<Self> {
        let (dag, mut users) = (self.graph.dag.borrow(), self.graph.users.borrow_mut());
        for user in (users.len()..dag.len()).map(NodeId::at) {
            users.push(Vec::new());
            for arg in &dag[user].args {
                if users[arg.index()].last() != Some(&user) {
                    users[arg.index()].push(user);
                }
            }
        }
        users[self.id.index()].iter().map(|&id| self.graph.value(id)).collect()
    }

    /// Where it was written: a line of Rust or of text, or a node of an ONNX file.
    pub fn origin(self) -> Origin {
        let mut origin = self.graph.dag.borrow()[self.id].origin.clone();
        while let Origin::Pinned(_, place) = &origin {
            origin = Origin::clone(place);
        }
        origin
    }

    /// Its name, if it is an input or a named constant.
    pub fn name(self) -> Option<String> {
        let dag = self.graph.dag.borrow();
        match &dag[self.id].op {
            Op::Input { name, .. } => Some(name.to_string()),
            Op::Constant(_) => dag.constant_name(self.id).map(str::to_owned),
            _ => None,
        }
    }

    /// The composite that it is the result of. The text form keeps only primitives, so a graph that
    /// was parsed or loaded has none but its shorthands.
    pub fn layer(self) -> Option<Layer<'g>> {
        let mark = |value: &Self| self.graph.dag.borrow()[value.id].part_of;
        let instance = mark(&self)?;
        let is_part = |value: &Self| mark(value) == Some(instance);
        if self.users().iter().any(is_part) {
            return None;
        }
        let (mut parts, mut pending) = (BTreeSet::new(), vec![self]);
        while let Some(part) = pending.pop() {
            if parts.insert(part.id) {
                pending.extend(part.operands().into_iter().filter(is_part));
            }
        }
        let mut operands = Vec::new();
        for read in parts.into_iter().flat_map(|id| self.graph.value(id).operands()) {
            if !is_part(&read) && !operands.contains(&read) {
                operands.push(read);
            }
        }
        Some(Layer { name: instance.composite.name(), operands })
    }

    /// It in an error's words, such as `the input "x"` or `the matmul at model.rs:12`.
    pub(crate) fn described(self) -> String {
        match (self.definition().0, self.name()) {
            (op, Some(name)) => format!("the {} {name:?}", op.name()),
            (Op::Opaque { op, .. }, _) => {
                format!("the opaque op {:?}{}", op.name(), self.origin().as_suffix())
            }
            (op, None) => format!("the {}{}", op.name(), self.origin().as_suffix()),
        }
    }
}

/// Values are equal if they are the same node of the same graph. [`Value::equal`] compares elements.
impl PartialEq for Value<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.graph, other.graph) && self.id == other.id
    }
}

impl Eq for Value<'_> {}

impl Hash for Value<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}
