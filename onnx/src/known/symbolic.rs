//! Ops on small values whose elements are expressions over named dimensions.

use pleach_graph::{
    BinaryOp, DType, Dim, Op, OpClass, Sizes, Tensor, Type, UnaryOp, Value, reference,
};

use super::{Elements, Reasoner};

/// The most elements of such a value. One that holds shapes has a few.
const MAX_ELEMENTS: i64 = 1024;

/// The elements of `value`, given those of its operands, if expressions can stand for them.
pub(super) fn apply(sizes: &Reasoner, value: Value, elements: &[Elements]) -> Option<Vec<Dim>> {
    let (op, operands) = value.definition();
    let is_small = |x: &Value| x.shape().elements().known().is_some_and(|n| n <= MAX_ELEMENTS);
    if !operands.iter().chain([&value]).all(is_small) {
        return None;
    }
    let lists: Vec<_> = elements.iter().map(|list| list.dims().ok()).collect::<Option<_>>()?;
    let dims = match (&op, op.class()) {
        (Op::Size(dim), _) => vec![dim.clone()],
        (Op::Gather { .. }, _) => {
            let Elements::Numbers(indices) = &elements[1] else { return None };
            rearranged(&op, value, &operands[..1], &lists, Some(indices))?
        }
        (Op::Reduce { op, .. }, _) if value.shape().elements() == Dim::ONE => {
            let (first, rest) = lists[0].split_first()?;
            let combine = |a: Dim, b| binary(sizes, op.binary(), &a, b).filter(Dim::is_short);
            vec![rest.iter().try_fold(first.clone(), combine).filter(|_| is_exact(value))?]
        }
        (_, OpClass::View) => rearranged(&op, value, &operands, &lists, None)?,
        (_, OpClass::Elementwise) => {
            let widen = Op::Broadcast(value.shape());
            let widened = |i| rearranged(&widen, value, &operands[i..=i], &lists[i..=i], None);
            let lists: Vec<_> = (0..operands.len()).map(widened).collect::<Option<_>>()?;
            let element = |position: usize| {
                let args: Vec<_> = lists.iter().map(|list| &list[position]).collect();
                elementwise(sizes, &op, &args, value)
            };
            (0..lists[0].len()).map(element).collect::<Option<_>>()?
        }
        _ => return None,
    };
    dims.iter().all(Dim::is_short).then_some(dims)
}

/// Finds where a view or a gather puts each element by applying it to their positions.
fn rearranged(
    op: &Op,
    result: Value,
    operands: &[Value],
    lists: &[Vec<Dim>],
    indices: Option<&Tensor>,
) -> Option<Vec<Dim>> {
    let (mut all, mut tensors) = (Vec::new(), Vec::new());
    for (operand, list) in operands.iter().zip(lists) {
        let shape = operand.shape().evaluate(&Sizes::default())?;
        tensors.push(Tensor::from_fn(&shape, |position| (all.len() + position) as i64));
        all.extend(list);
    }
    tensors.extend(indices.cloned());
    let positions = reference::evaluate_op(op, &tensors, &Type::new(DType::I64, result.shape()));
    Some(positions.ok()?.scalars().map(|at| Dim::clone(all[at.to_i64() as usize])).collect())
}

/// Whether arithmetic that gives `value` is that of sizes, with no rounding and no wrapping.
fn is_exact(value: Value) -> bool {
    matches!(value.dtype(), DType::I64 | DType::I32 | DType::Bool)
}

fn elementwise(sizes: &Reasoner, op: &Op, args: &[&Dim], result: Value) -> Option<Dim> {
    match (op, args) {
        (Op::Cast(DType::Bool), [x]) => binary(sizes, BinaryOp::Ne, x, &Dim::ZERO),
        (Op::Cast(DType::I64 | DType::I32 | DType::F32 | DType::F64), [x]) => Some(Dim::clone(x)),
        (Op::Select, [condition, a, b]) => {
            Some(Dim::clone(if condition.known()? == 0 { b } else { a }))
        }
        _ if !is_exact(result) => None,
        (Op::Unary(UnaryOp::Neg), [x]) => Some(-Dim::clone(x)),
        (Op::Unary(UnaryOp::Abs), [x]) => Some(x.at_least(-Dim::clone(x))),
        (Op::Binary(op), [a, b]) => binary(sizes, *op, a, b),
        _ => None,
    }
}

fn binary(sizes: &Reasoner, op: BinaryOp, a: &Dim, b: &Dim) -> Option<Dim> {
    let at_most = |a: &Dim, b: &Dim| match b.known() {
        _ if sizes.is_never_negative(&(b - a)) => Some(true),
        Some(..0) if sizes.is_never_negative(a) => Some(false),
        _ => sizes.is_never_negative(&(a - b - 1)).then_some(false),
    };
    let equal = || match (at_most(a, b), at_most(b, a)) {
        (Some(false), _) | (_, Some(false)) => Some(false),
        _ => (a == b).then_some(true),
    };
    let truth = |holds: bool| Dim::from(i64::from(holds));
    Some(match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => sizes.quotient(a, b)?,
        BinaryOp::Rem if b.known().is_some_and(|b| b > 0) => a - sizes.quotient(a, b)? * b,
        BinaryOp::Min => a.at_most(b),
        BinaryOp::Max => a.at_least(b),
        BinaryOp::Eq => truth(equal()?),
        BinaryOp::Ne => truth(!equal()?),
        BinaryOp::Le => truth(at_most(a, b)?),
        BinaryOp::Lt => truth(!at_most(b, a)?),
        _ => return None,
    })
}
