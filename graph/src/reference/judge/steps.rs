//! A graph made ready for reading single elements: regions inlined, sizes known, views composed.

use smallvec::SmallVec;

use super::elementwise::is_lossless;
use super::estimate::Estimate;
use crate::reference::layout::{Extents, Product, Strided};
use crate::reference::{fault, with_numbers};
use crate::{DType, Dag, GraphError, NodeId, Op, OpClass, Origin, Rounding, Sizes, Table, Tensor};

/// A step's place in the list of steps.
pub(super) type StepId = usize;

/// One primitive.
pub(super) struct Step {
    pub(super) op: Op,
    pub(super) args: SmallVec<[StepId; 4]>,
    pub(super) dtype: DType,
    pub(super) shape: Extents,
    pub(super) origin: Origin,
    pub(super) access: Access,
    pub(super) rounding: Rounding,
    /// The elementwise ops in one element, written out as a tree down to steps of other kinds.
    pub(super) expression_ops: u64,
}

/// How a step finds its elements.
pub(super) enum Access {
    /// They are in memory, along this walk.
    Stored(Tensor, Strided),
    /// They are its operand's, along this walk.
    Picked(Strided),
    /// From one element of each operand, along these walks. An operand of its own shape has none.
    Zipped(SmallVec<[Option<Strided>; 2]>),
    /// From a group of its operand's elements: the first of each group, and one group.
    Grouped(Strided, Strided),
    /// From a row and a column.
    Product(Product),
    /// As its op says.
    Direct,
}

impl Step {
    pub(super) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The range of a `result`, without its unrounded forms if those are not allowed.
    pub(super) fn narrowed(&self, result: Estimate) -> Estimate {
        if self.rounding == Rounding::Free { result } else { result.narrowed(self.dtype) }
    }
}

/// Appends the steps of `dag`, whose inputs are the steps `inputs`, and gives its results.
pub(super) fn inline(
    steps: &mut Vec<Step>,
    dag: &Dag,
    inputs: &[StepId],
    sizes: &Sizes,
) -> Result<Vec<StepId>, GraphError> {
    let (live, roundings) = (dag.live(), held_roundings(dag));
    let mut made: Table<SmallVec<[StepId; 2]>> = dag.table(SmallVec::new());
    for (&id, &input) in dag.inputs().values().zip(inputs) {
        made[id].push(input);
    }
    for (id, node) in dag.nodes().filter(|&(id, _)| live[id]) {
        let args: SmallVec<[_; 4]> = node.args.iter().map(|&arg| made[arg][0]).collect();
        made[id] = match (&node.op, node.op.body()) {
            (Op::Input { .. }, _) => continue,
            (Op::Output(position), _) => [made[node.args[0]][*position]][..].into(),
            (_, Some(body)) => inline(steps, body, &args, sizes)?.into(),
            (op, None) => {
                let op = with_numbers(op, sizes).map_err(|why| fault(node, why))?;
                let shape = sizes.shape(&node.ty.shape)?;
                let operands: SmallVec<[_; 4]> = args.iter().map(|&arg| &steps[arg]).collect();
                let (access, origin) = (access(&op, &operands, &shape), node.origin.clone());
                let below = operands.iter().map(|operand| operand.expression_ops);
                let expression_ops = match access {
                    Access::Zipped(_) => below.fold(1, u64::saturating_add),
                    Access::Picked(_) => below.sum(),
                    _ => 0,
                };
                drop(operands);
                let (dtype, rounding) = (node.ty.dtype, roundings[id]);
                steps.push(Step {
                    op,
                    args,
                    dtype,
                    shape,
                    origin,
                    access,
                    rounding,
                    expression_ops,
                });
                [steps.len() - 1][..].into()
            }
        };
    }
    Ok(dag.results().map(|id| made[id][0]).collect())
}

/// The roundings that every kernel keeps to. What goes from one product to another may be the scores
/// of attention, which are computed once, and so are repeatable however they are rounded.
fn held_roundings(dag: &Dag) -> Table<Rounding> {
    let (mut roundings, mut follows_product) = (dag.roundings(), dag.table(false));
    let is_product = |id: NodeId| dag[id].op == Op::MatMul;
    for (id, node) in dag.nodes() {
        follows_product[id] = node.args.iter().any(|&arg| follows_product[arg] || is_product(arg));
    }
    let ids = || dag.nodes().map(|(id, _)| id);
    let second_products = ids().filter(|&id| is_product(id) && follows_product[id]);
    let may_be_score = dag.ancestors(second_products.collect(), |_| true);
    for id in ids().filter(|&id| may_be_score[id]) {
        if roundings[id] == Rounding::Repeatable {
            roundings[id] = Rounding::Free;
        }
    }
    roundings
}

/// The step for a tensor that is given.
pub(super) fn given(tensor: &Tensor) -> Step {
    let (op, shape) = (Op::Constant(tensor.clone()), tensor.shape());
    let (access, origin) = (access(&op, &[], shape), Origin::Unknown);
    let (args, dtype, shape) = (SmallVec::new(), tensor.dtype(), shape.into());
    Step { op, args, dtype, shape, origin, access, rounding: Rounding::Free, expression_ops: 0 }
}

fn access(op: &Op, operands: &[&Step], shape: &[usize]) -> Access {
    if let [Step { access: Access::Stored(tensor, walk), dtype, .. }] = operands {
        let walk = match op {
            Op::Cast(to) if is_lossless(*dtype, *to) => Some(walk.clone()),
            _ => walk.clone().view(op, shape),
        };
        if let Some(walk) = walk {
            return Access::Stored(tensor.clone(), walk);
        }
    }
    match (op, operands) {
        (Op::Constant(tensor), _) => Access::Stored(tensor.clone(), Strided::dense(shape)),
        (Op::Reduce { axes, .. }, [x]) => {
            let (firsts, group) = Strided::reduction(&x.shape, axes);
            Access::Grouped(firsts, group)
        }
        (Op::MatMul, [a, b]) => Access::Product(Product::new(&a.shape, &b.shape, shape)),
        _ if op.class() == OpClass::Elementwise => {
            let walk =
                |x: &&Step| (*x.shape != *shape).then(|| Strided::broadcast(&x.shape, shape));
            Access::Zipped(operands.iter().map(walk).collect())
        }
        (_, [x]) => Strided::dense(&x.shape).view(op, shape).map_or(Access::Direct, Access::Picked),
        _ => Access::Direct,
    }
}
