//! The rule of each primitive.

use super::step::{Shares, Step, no_rule, replay, signed};
use super::{elementwise, movement, reductions};
use crate::{Dim, Op, Shape, Value};

/// The shares of the operands of the step's value, or why it has no gradient.
pub(super) fn shares<'g>(step: &Step<'_, 'g>) -> Result<Shares<'g>, String> {
    let (Step { y, dy, .. }, (op, operands)) = (*step, step.y.definition());
    let x = operands[0];
    let only = |share| vec![(x, share)];
    Ok(match op {
        Op::Input { .. } | Op::Constant(_) | Op::Size(_) | Op::Iota(_) => Vec::new(),
        // Integers, or made of them.
        Op::Order { .. } | Op::Random(_) => Vec::new(),
        // With the parts swapped, before and after, the transform turns the other way.
        Op::Dft => only(dy.flip(-1).fft(-1).flip(-1)),
        Op::Unary(op) => step.each(|_| elementwise::unary(step, op, x)),
        Op::Binary(op) => step.each(|side| elementwise::binary(step, op, [x, operands[1]], side)),
        Op::Select if operands[1] == operands[2] => vec![(operands[1], dy)],
        Op::Select => {
            step.each(|side| Some(if side == 1 { x.select(dy, 0) } else { x.select(0, dy) }))
        }
        Op::Cast(_) => only(dy.cast(x.dtype())),
        Op::Reduce { op, axes } => only(reductions::reduce(step, op, x, &signed(&axes))),
        Op::Scan { op, axis } => only(reductions::scan(step, op, x, axis as isize)),
        Op::Reshape(_) => only(dy.reshape(x.shape())),
        Op::Permute(order) => only(dy.permute(&movement::inverse(&order))),
        Op::Broadcast(_) => only(dy),
        Op::Slice { axis, start, step, .. } => {
            only(movement::slice(dy, axis as isize, start, step, x.dim(axis as isize)))
        }
        Op::Pad { axis, before, after } => step.each(|operand| {
            let (axis, end) = (axis as isize, &before + x.dim(axis as isize));
            Some(match operand {
                0 => dy.slice(axis, &before, x.dim(axis)),
                _ => dy.slice(axis, 0, &before).sum_all() + dy.slice(axis, end, &after).sum_all(),
            })
        }),
        Op::Concat { axis } => step.each(|part| {
            let length = |part: &Value| part.dim(axis as isize);
            let start: Dim = operands[..part].iter().map(length).sum();
            Some(dy.slice(axis as isize, start, length(&operands[part])))
        }),
        Op::Window { axis, size, stride, dilation } => {
            let sum = movement::overlap_add(dy, axis, size, stride, dilation);
            only(movement::placed(sum, axis as isize, Dim::ZERO, x.dim(axis as isize)))
        }
        Op::Gather { axis } => only(movement::gather(dy, axis, x, operands[1])),
        Op::Scatter { combine } => {
            let shares = reductions::scatter(step, combine, [x, operands[1], operands[2]]);
            step.each(|operand| Some(shares[operand / 2]))
        }
        Op::UpdateSlice { axis } => {
            step.each(|operand| Some(movement::update_slice(dy, axis, &operands, operand)))
        }
        Op::MatMul => step.each(|side| Some(matmul(dy, [x, operands[1]], side))),
        Op::WithGradient => step.each(|operand| {
            let is_source = operand > 0 && operand.is_multiple_of(2);
            // Where the rule reads the result, the gradient of the rule must come by the rule too.
            is_source.then(|| replay(operands[operand + 1], &[(operands[1], dy), (x, y)]).0)
        }),
        Op::If(_) | Op::Loop(_) | Op::Output(_) => unreachable!("the sweep takes these itself"),
        Op::Opaque { .. } | Op::Bitcast(_) | Op::Bind(_) | Op::Branch(_) | Op::Fused(_) => {
            return Err(no_rule(y));
        }
    })
}

/// The share of one of the `factors` of a product.
pub(super) fn matmul<'g>(dy: Value<'g>, factors: [Value<'g>; 2], side: usize) -> Value<'g> {
    let ([mut a, b], mut dy, own) = (factors, dy, factors[side]);
    // For weights that the whole batch shares, the batch is more rows: one product, and no sum.
    let is_shared = b.shape().iter().rev().skip(2).all(|size| *size == Dim::ONE);
    if side == 1 && is_shared {
        [a, dy] = [a, dy].map(|x| {
            let rows = x.shape().iter().rev().skip(1).product();
            x.reshape(Shape::from([rows, x.dim(-1)]))
        });
    }
    let turned = |x: Value<'g>| x.transpose(-1, -2);
    // Such a factor's gradient is computed in the layout of what it is a view of.
    let is_turned = matches!(own.definition().0, Op::Permute(order) if order.last() != Some(&(order.len() - 1)));
    let share = match (side, is_turned) {
        (0, false) => dy.matmul(turned(b)),
        (0, true) => turned(b.matmul(turned(dy))),
        (_, false) => turned(a).matmul(dy),
        (_, true) => turned(turned(dy).matmul(a)),
    };
    if side == 1 && is_shared { share.reshape(b.shape()) } else { share }
}
