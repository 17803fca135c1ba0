//! The builder: graphs written as ordinary Rust expressions.
//!
//! No call fails. The first error is kept with the caller's file and line, and surfaces when the
//! graph is finished; meanwhile the failed call gives a stand-in value.

mod bits;
mod block_formats;
mod bodies;
mod call;
mod constants;
mod control;
mod convolution;
mod edit;
mod einsum;
mod elementwise;
mod fourier;
mod indexing;
mod layers;
mod narrow;
mod phases;
mod pooling;
mod quantization;
mod random;
mod reduce;
mod selection;
mod sliding;
mod sorting;
mod views;
mod walk;

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

pub use block_formats::BlockFormat;
pub use call::Results;
pub use control::{Looping, Values};
pub use elementwise::Operand;
pub use narrow::{FloatFields, Narrow};
pub use random::Random;
pub use selection::Unique;
pub use sliding::Sliding;
pub use walk::{Layer, Operation};

use crate::{
    Composite, DType, Dag, Dim, GraphError, Instance, NodeId, Op, Opaque, Origin, Scalar, Shape,
    Tensor, Type, Update,
};

/// A dataflow graph under construction.
///
/// No call fails. The first mistake is kept with its file and line, and compiling reports it.
///
/// ```
/// # use pleach_graph::{DType, Graph, shape};
/// let g = Graph::new();
/// let x = g.input("x", DType::F32, shape!["batch", 8]);
/// g.output("centred", x - x.mean(-1));
/// assert_eq!(g.check(), Ok(()));
///
/// g.output("wrong", x.matmul(g.input("w", DType::F32, [7, 2])));
/// assert!(g.check().is_err_and(|error| error.to_string().contains("inner sizes differ")));
/// ```
#[derive(Clone, Debug, Default)]
pub struct Graph {
    dag: RefCell<Dag>,
    first_error: RefCell<Option<GraphError>>,
    described: RefCell<Option<Origin>>,
    bodies: RefCell<bodies::Bodies>,
    /// By node, among the nodes that there were when it was last asked for.
    users: RefCell<Vec<Vec<NodeId>>>,
}

/// A tensor in a [`Graph`]. Its methods and operators add nodes to that graph.
///
/// Axes count from 0, or from the end if negative. Elementwise operations broadcast as in NumPy,
/// and a number takes the dtype of the other operand. On the left of an operator it must be an `f64`
/// or an `i32`; for any other, use [`scalar_like`](Self::scalar_like).
///
/// ```
/// # use pleach_graph::{DType, Graph, shape};
/// let g = Graph::new();
/// let scores = g.input("scores", DType::F32, shape!["n", "n"]);
/// let is_future = g.iota("n").greater(g.iota("n").unsqueeze(-1));
/// let weights = is_future.select(f32::NEG_INFINITY, scores * 0.125).softmax(-1);
/// assert_eq!(weights.ty(), scores.ty());
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Value<'g> {
    graph: &'g Graph,
    id: NodeId,
}

/// The expansion of a composite. The nodes that are added while it lives are its parts.
struct Expansion<'g>(&'g Graph, Instance);

impl Drop for Expansion<'_> {
    fn drop(&mut self) {
        self.0.dag.borrow_mut().mark(self.1);
    }
}

/// While it lives, nodes are written at another place than their caller's. It holds the one before.
pub(crate) struct Elsewhere<'g>(&'g Graph, Option<Origin>);

impl Drop for Elsewhere<'_> {
    fn drop(&mut self) {
        self.0.described.replace(self.1.take());
    }
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// A value that is given at each run.
    #[track_caller]
    pub fn input(&self, name: &str, dtype: DType, shape: impl Into<Shape>) -> Value<'_> {
        self.apply(Op::Input { name: name.into(), ty: Type::new(dtype, shape) }, &[])
    }

    /// A value that a session keeps from step to step. It stays the same until it is given an
    /// [`update`](Self::update).
    #[track_caller]
    pub fn state(&self, name: &str, dtype: DType, shape: impl Into<Shape>) -> Value<'_> {
        self.input(name, dtype, shape)
    }

    /// A named dimension that no tensor of the model has, such as the number of tokens so far.
    ///
    /// It adds an input of that name without elements, `bool[NAME, 0]`, which a session fills in
    /// when the dimension is set.
    #[track_caller]
    pub fn dimension(&self, name: &str) -> Dim {
        self.input(name, DType::Bool, [Dim::named(name), Dim::ZERO]).dim(0)
    }

    /// A value that is known now, such as a weight.
    #[track_caller]
    pub fn constant(&self, tensor: impl Into<Tensor>) -> Value<'_> {
        self.apply(Op::Constant(tensor.into()), &[])
    }

    /// A constant with no axes: `value` cast to `dtype`.
    #[track_caller]
    pub fn scalar(&self, dtype: DType, value: impl Into<Scalar>) -> Value<'_> {
        let value = value.into();
        self.constant(Tensor::from_scalars(dtype, &[], |_| value))
    }

    /// A value whose elements are all 0. It takes no memory.
    #[track_caller]
    pub fn zeros(&self, dtype: DType, shape: impl Into<Shape>) -> Value<'_> {
        self.scalar(dtype, 0).broadcast(shape)
    }

    /// The value of a dimension, as an `i64` scalar.
    #[track_caller]
    pub fn size(&self, dim: impl Into<Dim>) -> Value<'_> {
        self.apply(Op::Size(dim.into()), &[])
    }

    /// The `i64` vector `0, 1, ..., length - 1`.
    #[track_caller]
    pub fn iota(&self, length: impl Into<Dim>) -> Value<'_> {
        self.apply(Op::Iota(length.into()), &[])
    }

    /// The user's own op, applied to `operands`.
    #[track_caller]
    pub fn opaque<'g>(&'g self, op: &Opaque, operands: &[Value<'g>]) -> Value<'g> {
        let types: Vec<_> = operands.iter().map(|operand| operand.ty()).collect();
        match op.result_type(&types) {
            Ok(ty) => self.apply(Op::Opaque { op: op.clone(), ty }, operands),
            Err(problem) => self.fail(op.name(), problem),
        }
    }

    /// Makes `value` an output.
    #[track_caller]
    pub fn output(&self, name: &str, value: Value<'_>) {
        if self.owns("output", &[value]) {
            let added = self.dag.borrow_mut().add_output(name, value.id, &self.origin());
            self.keep_error(added);
        }
    }

    /// Makes `next` the value of `state` at the next step. Every update reads the old state.
    #[track_caller]
    pub fn update(&self, state: Value<'_>, next: Value<'_>) {
        if self.owns("update", &[state, next]) {
            let update = Update { state: state.id, next: next.id };
            let added = self.dag.borrow_mut().add_update(update, &self.origin());
            self.keep_error(added);
        }
    }

    /// The inputs with their names, state among them, in the order in which they were added.
    pub fn inputs(&self) -> Vec<(String, Value<'_>)> {
        self.dag.borrow().inputs().iter().map(|port| self.named(port)).collect()
    }

    /// The outputs with their names, in the order in which they were added.
    pub fn outputs(&self) -> Vec<(String, Value<'_>)> {
        self.dag.borrow().outputs().iter().map(|port| self.named(port)).collect()
    }

    /// The input called `name`.
    pub fn find_input(&self, name: &str) -> Option<Value<'_>> {
        self.dag.borrow().inputs().get(name).map(|&id| Value { graph: self, id })
    }

    /// The output called `name`.
    pub fn find_output(&self, name: &str) -> Option<Value<'_>> {
        self.dag.borrow().outputs().get(name).map(|&id| Value { graph: self, id })
    }

    /// Stops giving the output called `name`, and gives its value to build on.
    pub fn remove_output(&self, name: &str) -> Option<Value<'_>> {
        self.dag.borrow_mut().remove_output(name).map(|id| Value { graph: self, id })
    }

    /// The first error made in building so far, if any.
    pub fn check(&self) -> Result<(), GraphError> {
        self.first_error.borrow().clone().map_or(Ok(()), Err)
    }

    /// The graph as plain data, verified.
    #[doc(hidden)]
    pub fn finish(&self) -> Result<Dag, GraphError> {
        self.check()?;
        let dag = self.bodies.borrow().compacted(Cow::Borrowed(&self.dag.borrow())).into_owned();
        dag.verify()?;
        Ok(dag)
    }

    /// The nodes added so far, unverified.
    #[doc(hidden)]
    pub fn into_dag(self) -> Dag {
        self.bodies.into_inner().compacted(Cow::Owned(self.dag.into_inner())).into_owned()
    }

    /// Has errors name `place` instead of the Rust caller, until it is called with `None`.
    #[doc(hidden)]
    pub fn describe_origin(&self, place: Option<&str>) {
        self.described.replace(place.map(|place| Origin::Described(place.into())));
    }

    pub(crate) fn write_at(&self, origin: Origin) -> Elsewhere<'_> {
        Elsewhere(self, self.described.replace(Some(origin)))
    }

    /// Adds a primitive.
    #[doc(hidden)]
    #[track_caller]
    pub fn apply<'g>(&'g self, op: Op, operands: &[Value<'g>]) -> Value<'g> {
        if !self.owns(op.name(), operands) {
            return self.stand_in();
        }
        let args: Vec<_> = operands.iter().map(|operand| operand.id).collect();
        let op = match operands {
            [x] => views::spelled_out(op, *x),
            _ => op,
        };
        let pushed = self.dag.borrow_mut().push(op, &args, self.origin());
        self.keep_error(pushed).map_or_else(|| self.stand_in(), |id| Value { graph: self, id })
    }

    /// Records that the function called `op` was misused.
    #[doc(hidden)]
    #[track_caller]
    pub fn fail(&self, op: &str, problem: impl Into<String>) -> Value<'_> {
        self.keep_error::<()>(Err(GraphError::op(op, &self.origin(), problem)));
        self.stand_in()
    }

    /// What `build` makes, or a stand-in and its problem as an error of `op`. All its nodes and errors
    /// have the caller's line, which a closure would otherwise hide.
    #[track_caller]
    fn attempt<'g>(
        &'g self,
        op: &str,
        build: impl FnOnce() -> Result<Value<'g>, String>,
    ) -> Value<'g> {
        let _origin = self.write_at(self.origin());
        build().unwrap_or_else(|problem| self.fail(op, problem))
    }

    #[track_caller]
    pub(crate) fn owns(&self, op: &str, values: &[Value<'_>]) -> bool {
        let owned = values.iter().all(|value| std::ptr::eq(value.graph, self));
        if !owned {
            let _ = self.fail(op, "an operand belongs to another graph");
        } else if values.iter().any(|value| self.bodies.borrow().holds(value.id)) {
            let _ = self.fail(op, bodies::ESCAPED);
            return false;
        }
        owned
    }

    #[track_caller]
    fn origin(&self) -> Origin {
        self.described.borrow().clone().unwrap_or(Origin::Source(Location::caller()))
    }

    fn named(&self, (name, &id): (&Arc<str>, &NodeId)) -> (String, Value<'_>) {
        (name.to_string(), Value { graph: self, id })
    }

    fn keep_error<T>(&self, result: Result<T, GraphError>) -> Option<T> {
        result.map_err(|error| _ = self.first_error.borrow_mut().get_or_insert(error)).ok()
    }

    fn stand_in(&self) -> Value<'_> {
        self.constant(Tensor::scalar(0.0_f32))
    }
}

/// The text form, which [`str::parse`] reads back.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bodies.borrow().compacted(Cow::Borrowed(&self.dag.borrow())).write_with_pins(f)
    }
}

#[doc(hidden)]
impl From<Dag> for Graph {
    fn from(dag: Dag) -> Self {
        Self { bodies: bodies::Bodies::of(&dag).into(), dag: dag.into(), ..Self::default() }
    }
}

impl<'g> Value<'g> {
    /// Pins the op that makes it to a kind of device, along with whatever is fused with that op.
    /// Other nodes are still placed by measurement.
    pub fn on(self, device: crate::DeviceKind) -> Self {
        self.graph.dag.borrow_mut().pin(self.id, device);
        self
    }

    /// The graph that it belongs to.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    /// Its dtype and shape.
    pub fn ty(self) -> Type {
        self.graph.dag.borrow()[self.id].ty.clone()
    }

    /// The type of its elements.
    pub fn dtype(self) -> DType {
        self.graph.dag.borrow()[self.id].ty.dtype
    }

    /// The sizes of its axes.
    pub fn shape(self) -> Shape {
        self.ty().shape
    }

    /// The number of its axes.
    pub fn rank(self) -> usize {
        self.graph.dag.borrow()[self.id].ty.shape.len()
    }

    /// The size of one axis.
    #[track_caller]
    pub fn dim(self, axis: isize) -> Dim {
        let axis = self.axis("dim", axis);
        self.shape().get(axis).cloned().unwrap_or(Dim::ONE)
    }

    /// Its node.
    #[doc(hidden)]
    pub fn id(self) -> NodeId {
        self.id
    }

    /// Its op and operands.
    #[doc(hidden)]
    pub fn definition(self) -> (Op, Vec<Self>) {
        let node = &self.graph.dag.borrow()[self.id];
        (node.op.clone(), node.args.iter().map(|&id| Self { id, ..self }).collect())
    }

    /// Begins to expand a `composite` of it. A guard, since a closure would hide the caller's line.
    fn expand(self, composite: Composite) -> Expansion<'g> {
        Expansion(self.graph, Instance { composite, start: self.graph.dag.borrow().len() as u32 })
    }

    /// `axis` counted from the start. One that does not exist is an error of `op`, and gives 0.
    #[track_caller]
    fn axis(self, op: &str, axis: isize) -> usize {
        let rank = self.rank() as isize;
        if (-rank..rank).contains(&axis) {
            return axis.rem_euclid(rank) as usize;
        }
        let _ = self.graph.fail(op, format!("{} has no axis {axis}", self.shape()));
        0
    }

    #[track_caller]
    fn apply(self, op: Op) -> Self {
        self.graph.apply(op, &[self])
    }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}: {}", self.id.index(), self.ty())
    }
}
