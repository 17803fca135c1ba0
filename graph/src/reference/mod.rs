//! The reference interpreter: what a graph means.
//!
//! It is plain, and shares no code with the runtimes. Each node's result is rounded to that node's
//! dtype; only the running value inside a reduction, scan or matmul is wider, an `f64`, and that of a
//! 16-bit scatter, an `f32`.
//!
//! [`evaluate`] computes whole results. A [`Judge`] says whether someone else's are right.

mod control;
mod elements;
mod fourier;
mod judge;
mod layout;
mod order;
mod random;
mod scalar;
mod whole;

pub use judge::{Estimate, Judge, JudgeError, Mismatch, Report, Verdict};

use self::control::Interpreter;
use crate::{Dag, GraphError, NodeId, Op, OpClass, Origin, Sizes, Table, Tensor, Type};

/// The result of the primitive `op` on `operands`, which has the type `ty`. All its dimensions must
/// be numbers.
///
/// # Panics
/// May panic if the type rules do not give `ty` for these operands.
pub fn evaluate_op(op: &Op, operands: &[Tensor], ty: &Type) -> Result<Tensor, GraphError> {
    primitive(op, operands, ty, &Sizes::default(), &Origin::Unknown)
}

/// The results of `dag`, its outputs and then the next values of its state, for `inputs` in the
/// order of [`Dag::inputs`]. A `Branch` is computed by its arm 0.
pub fn evaluate(dag: &Dag, inputs: &[Tensor], sizes: &Sizes) -> Result<Vec<Tensor>, GraphError> {
    check_inputs(dag, inputs, sizes)?;
    Whole.run(dag, inputs, &mut sizes.clone())
}

/// Computes whole tensors.
struct Whole;

impl Interpreter for Whole {
    type Value = Tensor;

    fn run(
        &mut self,
        dag: &Dag,
        inputs: &[Tensor],
        sizes: &mut Sizes,
    ) -> Result<Vec<Tensor>, GraphError> {
        let (live, last_use) = (dag.live(), last_uses(dag));
        let mut values: Table<Vec<Tensor>> = dag.table(Vec::new());
        for (&id, input) in dag.inputs().values().zip(inputs) {
            values[id].push(input.clone());
        }
        for (id, node) in dag.nodes().filter(|&(id, _)| live[id]) {
            let operands: Vec<Tensor> =
                node.args.iter().map(|&arg| values[arg][0].clone()).collect();
            values[id] = match (&node.op, node.op.body()) {
                (Op::Input { .. }, _) => continue,
                (Op::Output(position), _) => vec![values[node.args[0]][*position].clone()],
                (_, Some(body)) => self.run(body, &operands, sizes)?,
                (op, None) if op.class() == OpClass::Control => {
                    self.follow(dag, id, &operands, sizes)?
                }
                (op, None) => vec![primitive(op, &operands, &node.ty, sizes, &node.origin)?],
            };
            for &arg in node.args.iter().filter(|&&arg| last_use[arg] == Some(id)) {
                values[arg].clear();
            }
        }
        Ok(dag.results().map(|id| values[id][0].clone()).collect())
    }

    fn apply(&mut self, op: Op, operands: &[Tensor], ty: &Type) -> Result<Tensor, GraphError> {
        evaluate_op(&op, operands, ty)
    }

    fn integers(&mut self, value: &Tensor) -> Result<Option<Vec<i64>>, GraphError> {
        Ok(Some(value.scalars().map(|element| element.to_i64()).collect()))
    }
}

/// The last node to read each value. Results have none, as they are kept.
fn last_uses(dag: &Dag) -> Table<Option<NodeId>> {
    let mut last_use = dag.table(None);
    for (id, node) in dag.nodes() {
        node.args.iter().for_each(|&arg| last_use[arg] = Some(id));
    }
    dag.results().for_each(|id| last_use[id] = None);
    last_use
}

fn primitive(
    op: &Op,
    operands: &[Tensor],
    ty: &Type,
    sizes: &Sizes,
    origin: &Origin,
) -> Result<Tensor, GraphError> {
    whole::apply(&with_numbers(op, sizes)?, operands, ty.dtype, &sizes.shape(&ty.shape)?)
        .map_err(|problem| GraphError::op(op.name(), origin, problem))
}

/// `op` with a number for each of its dimensions. The start of an empty slice may be negative.
fn with_numbers(op: &Op, sizes: &Sizes) -> Result<Op, GraphError> {
    let mut unbound = None;
    let op = op.map_dims(&mut |dim| match dim.evaluate(sizes) {
        Some(number) => number.into(),
        None => unbound.insert(dim.clone()).clone(),
    });
    unbound.map_or(Ok(op), |dim| Err(sizes.lack(&dim)))
}

fn check_inputs(dag: &Dag, inputs: &[Tensor], sizes: &Sizes) -> Result<(), GraphError> {
    if inputs.len() != dag.inputs().len() {
        let problem = format!("the graph takes {}, not {}", dag.inputs().len(), inputs.len());
        return Err(GraphError::op("inputs", &Origin::Unknown, problem));
    }
    for ((name, &id), given) in dag.inputs().iter().zip(inputs) {
        let node = &dag[id];
        let shape = sizes.shape(&node.ty.shape)?;
        if (given.dtype(), given.shape()) != (node.ty.dtype, &shape[..]) {
            let needed = Type::new(node.ty.dtype, &shape[..]);
            let problem = format!("{name:?} must be {needed}, not {}", given.ty());
            return Err(GraphError::op("input", &node.origin, problem));
        }
    }
    dag.verify_sizes(sizes)
}
