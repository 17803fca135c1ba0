//! A graph made ready for reading single elements: regions inlined, sizes known, views composed.

use smallvec::SmallVec;

use super::elementwise::is_lossless;
use super::estimate::Estimate;
use crate::reference::layout::{Extents, Factors, Strided};
use crate::{DType, Dag, Op, OpClass, Origin, Rounding, Table, Tensor, UnaryOp};

/// A primitive's place in the judge's list.
pub(super) type PrimitiveId = usize;

/// A node whose dimensions are numbers.
pub(super) struct Primitive {
    pub(super) op: Op,
    pub(super) args: SmallVec<[PrimitiveId; 4]>,
    pub(super) dtype: DType,
    pub(super) shape: Extents,
    pub(super) origin: Origin,
    pub(super) access: Access,
    pub(super) rounding: Rounding,
    /// Whether it is computed in a user's own way.
    pub(super) is_regrouped: bool,
    /// Whether it may be among the weights of an attention.
    pub(super) is_weight: bool,
    /// Whether its elements are made from integers, with no sum on the way.
    pub(super) is_dequantised: bool,
    /// The elementwise ops in one element, written out as a tree down to ops of other kinds.
    pub(super) expression_ops: u64,
}

/// How a primitive finds its elements.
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
    Factors(Factors),
    /// As its op says.
    Direct,
}

impl Primitive {
    /// The primitive for a tensor that is given.
    pub(super) fn given(tensor: &Tensor) -> Self {
        let op = Op::Constant(tensor.clone());
        Self::new(&[], op, SmallVec::new(), tensor.dtype(), tensor.shape().into())
    }

    pub(super) fn new(
        primitives: &[Self],
        op: Op,
        args: SmallVec<[PrimitiveId; 4]>,
        dtype: DType,
        shape: Extents,
    ) -> Self {
        let operands: Vec<_> = args.iter().map(|&arg| &primitives[arg]).collect();
        let access = access(&op, &operands, &shape);
        let below = operands.iter().map(|operand| operand.expression_ops);
        let expression_ops = match access {
            Access::Zipped(_) => below.fold(1, u64::saturating_add),
            Access::Picked(_) => operands[0].expression_ops,
            _ => 0,
        };
        let is_dequantised = match access {
            Access::Grouped(..) | Access::Factors(_) => false,
            _ if matches!(op, Op::Cast(_)) && operands[0].dtype.is_integer() => true,
            _ => operands.iter().any(|operand| operand.is_dequantised),
        };
        let (origin, rounding) = (Origin::Unknown, Rounding::Free);
        let (is_regrouped, is_weight) = (false, false);
        Self {
            op,
            args,
            dtype,
            shape,
            origin,
            access,
            rounding,
            is_regrouped,
            is_weight,
            is_dequantised,
            expression_ops,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The range of a `result`, without its unrounded forms if those are not allowed.
    pub(super) fn narrowed(&self, result: Estimate) -> Estimate {
        if self.rounding == Rounding::Free { result } else { result.narrowed(self.dtype) }
    }
}

/// The roundings that every kernel keeps to, and which nodes may be the weights of an attention.
///
/// An attention is taken to be whatever leads to a product of an exponential of a product. Its scores
/// are computed once, and so are repeatable however they are rounded. Its sums may be left unrounded
/// until they are divided.
pub(super) fn freedoms(dag: &Dag) -> (Table<Rounding>, Table<bool>) {
    let (mut follows_product, mut is_weight) = (dag.table(false), dag.table(false));
    let mut sums = Vec::new();
    for (id, node) in dag.nodes() {
        let reads = |table: &Table<bool>| node.args.iter().any(|&arg| table[arg]);
        let (is_product, is_power) = (node.op == Op::MatMul, node.op == Op::Unary(UnaryOp::Exp));
        sums.extend((is_product && reads(&is_weight)).then_some(id));
        is_weight[id] = !is_product && (reads(&is_weight) || (is_power && reads(&follows_product)));
        follows_product[id] = is_product || reads(&follows_product);
    }
    let mut roundings = dag.roundings();
    sums.iter().for_each(|&id| roundings[id] = Rounding::Free);
    let is_inside = dag.ancestors(sums, |_| true);
    for (id, _) in dag.nodes() {
        is_weight[id] &= is_inside[id];
        if is_inside[id] && roundings[id] == Rounding::Repeatable {
            roundings[id] = Rounding::Free;
        }
    }
    (roundings, is_weight)
}

fn access(op: &Op, operands: &[&Primitive], shape: &[usize]) -> Access {
    if let [Primitive { access: Access::Stored(tensor, walk), dtype, .. }] = operands {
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
        (Op::MatMul, [a, b]) => Access::Factors(Factors::new(&a.shape, &b.shape, shape)),
        _ if op.class() == OpClass::Elementwise => {
            let walk =
                |x: &&Primitive| (*x.shape != *shape).then(|| Strided::broadcast(&x.shape, shape));
            Access::Zipped(operands.iter().map(walk).collect())
        }
        (_, [x]) | (Op::WithGradient, [x, ..]) => {
            Strided::dense(&x.shape).view(op, shape).map_or(Access::Direct, Access::Picked)
        }
        _ => Access::Direct,
    }
}
