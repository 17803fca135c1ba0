//! Joins the projections of one value, such as those to queries, keys and values, into one product.
//!
//! In 16 bits each alone is over so soon that a GPU spends much of it starting and finishing. A
//! projection's bias and scale join too, so that what is left of it is a slice.

use indexmap::IndexMap;
use pleach_graph::{
    BinaryOp, Dag, GraphError, NodeId, Op, OpClass, Rounding, Scalar, Table, Tensor,
};
use smallvec::SmallVec;

/// A product with fewer rows is bound by reading its weights, which takes no less time if they are joined.
const MIN_ROWS: i64 = 512;

/// `(x @ weights + bias) * scale`, which is only read rearranged. Joining would take any further step
/// out of its kernel.
struct Projection<'a> {
    product: NodeId,
    weights: &'a Tensor,
    bias: Option<&'a Tensor>,
    scale: Option<&'a Tensor>,
    result: NodeId,
}

/// Who reads each node.
struct Readers {
    users: Table<SmallVec<[NodeId; 4]>>,
    is_result: Table<bool>,
}

pub(super) fn join_projections(dag: Dag) -> Result<Dag, GraphError> {
    let readers = Readers { users: dag.users(), is_result: dag.result_table() };
    let mut siblings = IndexMap::<_, Vec<_>>::new();
    for own in dag.nodes().filter_map(|(id, _)| Projection::of(&dag, id, &readers)) {
        siblings.entry(dag[own.product].args[0]).or_default().push(own);
    }
    siblings.retain(|_, all| all.len() > 1);
    if siblings.is_empty() {
        return Ok(dag);
    }

    // The joined product takes the place of the first, which is before every sibling's result.
    let mut slices = dag.table(None);
    let joined = dag.rebuild(|new, id, args| {
        let node = &dag[id];
        let all = node.args.first().and_then(|x| siblings.get(x));
        if let Some(all) = all.filter(|all| all[0].product == id) {
            let (whole, mut start) = (join(new, &dag, args[0], all)?, 0);
            for own in all {
                let (axis, length) = (node.ty.shape.len() - 1, own.columns());
                let slice = Op::Slice { axis, start: start.into(), length: length.into(), step: 1 };
                slices[own.result] =
                    Some(new.push(slice, &[whole], dag[own.result].origin.clone())?);
                start += length;
            }
        }
        slices[id].map_or_else(|| new.push_like(node, args), Ok)
    })?;
    joined.pruned()
}

/// Adds `all` of `x` side by side. Adding -0 and multiplying by 1 change nothing.
fn join(new: &mut Dag, dag: &Dag, x: NodeId, all: &[Projection]) -> Result<NodeId, GraphError> {
    let (first, origin) = (all[0].weights, &dag[all[0].product].origin);
    let (dtype, depth) = (first.dtype(), first.shape()[0]);
    let columns: usize = all.iter().map(Projection::columns).sum();
    let mut bytes = Vec::with_capacity(depth * columns * dtype.size());
    for (row, own) in (0..depth).flat_map(|row| all.iter().map(move |own| (row, own))) {
        let length = own.columns() * dtype.size();
        bytes.extend_from_slice(&own.weights.bytes()[row * length..][..length]);
    }
    let weights = Tensor::from_bytes(dtype, &[depth, columns], &bytes).expect("whole rows");

    let mut steps = vec![(Op::MatMul, weights)];
    let biases = Vec::from_iter(all.iter().map(|own| own.bias));
    let scales = Vec::from_iter(all.iter().map(|own| own.scale));
    for (op, operands, idle) in [(BinaryOp::Add, biases, -0.0), (BinaryOp::Mul, scales, 1.0)] {
        let by_column = Vec::from_iter(all.iter().zip(&operands).flat_map(|(own, operand)| {
            (0..own.columns()).map(move |column| {
                operand.map_or(Scalar::Float(idle), |operand| operand.get(column % operand.len()))
            })
        }));
        if operands.iter().any(Option::is_some) {
            steps.push((
                Op::Binary(op),
                Tensor::from_scalars(dtype, &[columns], |at| by_column[at]),
            ));
        }
    }
    steps.into_iter().try_fold(x, |value, (op, operand)| {
        let operand = new.push(Op::Constant(operand), &[], origin.clone())?;
        new.push(op, &[value, operand], origin.clone())
    })
}

impl<'a> Projection<'a> {
    /// The one whose product is `id`. One that widens its value fills the device by itself.
    fn of(dag: &'a Dag, id: NodeId, readers: &Readers) -> Option<Self> {
        let (Op::MatMul, &[_, factor]) = (&dag[id].op, &dag[id].args[..]) else { return None };
        let Op::Constant(weights) = &dag[factor].op else { return None };
        let &[depth, columns] = weights.shape() else { return None };
        let rows = dag[id].ty.shape.elements().known()?.checked_div(columns as i64)?;
        let is_plain =
            |id: NodeId| dag[id].rounding == Rounding::Free && dag[id].origin.pin().is_none();
        let suits = weights.dtype().is_half() && rows >= MIN_ROWS && columns <= depth;
        (suits && is_plain(id) && readers.only(factor).is_some()).then_some(())?;

        let mut result = id;
        let [bias, scale] = [BinaryOp::Add, BinaryOp::Mul].map(|op| {
            let next = readers.only(result).filter(|&next| dag[next].op == Op::Binary(op))?;
            let other = dag[next].args.iter().find(|&&arg| arg != result)?;
            let Op::Constant(operand) = &dag[*other].op else { return None };
            let is_a_row = operand.shape().last().is_none_or(|&last| last == operand.len());
            (is_a_row && is_plain(next) && dag[next].ty == dag[id].ty).then(|| result = next)?;
            Some(operand)
        });
        let reshaped =
            readers.only(result).filter(|&next| matches!(dag[next].op, Op::Reshape(_)))?;
        let is_rearranged =
            readers.users[reshaped].iter().any(|&user| dag[user].op.class() == OpClass::View);
        is_rearranged.then_some(Self { product: id, weights, bias, scale, result })
    }

    fn columns(&self) -> usize {
        self.weights.shape()[1]
    }
}

impl Readers {
    /// The one node that reads `id`.
    fn only(&self, id: NodeId) -> Option<NodeId> {
        let [only] = self.users[id][..] else { return None };
        (!self.is_result[id]).then_some(only)
    }
}
