//! Attention keeps its queries, keys and values for the backward pass, and none of its scores.
//!
//! Those are computed again. For a long or named sequence, that is a loop over blocks of queries, so
//! memory grows with the length and not with its square.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;

use super::layers::Softmax;
use super::primitives::matmul;
use super::recompute::tied;
use super::step::{Shares, Step, alias, replay, sum_to, zeros_like};
use crate::{Dim, Op, OpClass, UnaryOp, Value};

/// The most values between the two products that are searched, or computed by blocks.
const MAX_NODES: usize = 64;

/// With wider heads, the scores are dearer to compute again than to keep.
const HEAD_SIZES: RangeInclusive<i64> = 1..=256;

/// The queries in a block. Up to twice as many are taken at once, with no loop.
const BLOCK: i64 = 256;

/// `weights @ values`, where the weights come from the softmax `normalised`, and that from `product`.
#[derive(Clone, Copy)]
struct Attention<'g> {
    product: Value<'g>,
    normalised: Value<'g>,
    weights: Value<'g>,
    values: Value<'g>,
}

pub(super) fn attention<'g>(step: &Step<'_, 'g>) -> Option<Shares<'g>> {
    let (Step { y, dy, activity }, [weights, values]) =
        (*step, step.operands(step.y, &Op::MatMul)?);
    let weights = unguarded(step, weights).unwrap_or(weights);
    let (normalised, softmax) = beneath(weights, |x| Some((x, Softmax::at(step, x)?)))?;
    let (product, [queries, keys]) =
        beneath(softmax.x, |x| Some((x, step.operands(x, &Op::MatMul)?)))?;
    let rows = |x: Value| x.shape().with_axis(x.rank() - 1, [1]);
    let is_head = |x: Value| x.dim(-1).known().is_some_and(|size| HEAD_SIZES.contains(&size));
    if activity.has_made(y)
        || [product, weights].map(rows) != [y, y].map(rows)
        || !is_head(queries)
        || !is_head(y)
    {
        return None;
    }
    let attention = Attention { product, normalised, weights, values };
    if y.dim(-2).known().is_none_or(|length| length > 2 * BLOCK) {
        return Some(attention.by_blocks(step));
    }
    let again =
        step.recomputed(normalised, product, tied(queries, dy.slice(-1, 0, 1)).matmul(keys))?;
    let factors =
        [step.recomputed(weights, normalised, Softmax::at(step, again)?.seen(again))?, values];
    let sides = (0..2).filter(|&side| activity.is_active(factors[side]));
    Some(sides.map(|side| (factors[side], matmul(dy, factors, side))).collect())
}

/// What a block of the weights is computed from.
#[derive(Default)]
struct Cut<'g> {
    /// The values that are computed for each block, the latest first.
    inner: Vec<Value<'g>>,
    /// Those that each block takes its rows of.
    by_rows: Vec<Value<'g>>,
    /// Those that each block reads whole.
    whole: Vec<Value<'g>>,
}

impl<'g> Attention<'g> {
    fn by_blocks(self, step: &Step<'_, 'g>) -> Shares<'g> {
        let (graph, length, cut) = (step.y.graph(), step.y.dim(-2), self.cut(step));
        let (block, count) = (length.at_most(BLOCK), (&length + BLOCK - 1) / BLOCK);
        let active = |all: &[Value<'g>]| {
            Vec::from_iter(all.iter().copied().filter(|&x| step.activity.is_active(x)))
        };
        let (summed, stacked) = (active(&cut.whole), active(&cut.by_rows));
        let zeros = Vec::from_iter(summed.iter().copied().map(zeros_like));
        let (sums, stacks): (_, Vec<_>) = graph.scan(zeros, graph.iota(count), |sums, trip| {
            // The last block repeats the last query, with a cotangent of 0.
            let (wanted, last) = (trip * BLOCK + graph.iota(&block), graph.size(&length - 1));
            let taken = |x: Value<'g>| x.gather(-2, wanted.minimum(last));
            let dy = wanted.less_equal(last).unsqueeze(-1).select(taken(step.dy), 0);
            let whole = HashMap::<_, _>::from_iter(cut.whole.iter().map(|&x| (x.id(), alias(x))));
            let mut rows =
                HashMap::<_, _>::from_iter(cut.by_rows.iter().map(|&x| (x.id(), taken(x))));
            let targets =
                summed.iter().map(|x| whole[&x.id()]).chain(stacked.iter().map(|x| rows[&x.id()]));
            let targets = Vec::from_iter(targets);
            for &value in cut.inner.iter().rev() {
                let (mut op, operands) = value.definition();
                if let Op::Reshape(shape) | Op::Broadcast(shape) = &mut op {
                    *shape = shape.with_axis(shape.len() - 2, [&block]);
                }
                let operand = |(position, x): (usize, &Value)| {
                    if has_rows(&op, position, *x) { rows[&x.id()] } else { whole[&x.id()] }
                };
                let operands = Vec::from_iter(operands.iter().enumerate().map(operand));
                rows.insert(value.id(), graph.apply(op, &operands));
            }
            let seen = rows
                .get(&self.normalised.id())
                .and_then(|&own| Some((own, Softmax::at(step, own)?.seen(own))));
            let factors =
                [replay(rows[&self.weights.id()], seen.as_slice()).0, whole[&self.values.id()]];
            let seed = |side: usize| {
                (factors[side], sum_to(matmul(dy, factors, side), &factors[side].shape()))
            };
            let mut shares = graph.vjp(&[0, 1].map(seed), &targets);
            let stacks = shares.split_off(sums.len());
            (sums.into_iter().zip(shares).map(|(sum, share)| sum + share).collect(), stacks)
        });
        let joined = stacks.into_iter().map(|stack| joined(stack).slice(-2, 0, &length));
        summed.into_iter().zip(sums).chain(stacked.into_iter().zip(joined)).collect()
    }

    /// Goes back from the weights for as long as each row is computed by itself.
    fn cut(self, step: &Step<'_, 'g>) -> Cut<'g> {
        let (mut cut, graph) = (Cut { whole: vec![self.values], ..Cut::default() }, step.y.graph());
        let (mut pending, queries) =
            (BTreeSet::from([self.weights.id()]), self.product.operands()[0]);
        while let Some(value) = pending.pop_last().map(|id| graph.value(id)) {
            let last_two = |x: Value| Vec::from_iter(x.shape().iter().rev().take(2).cloned());
            let keeps_rows = |(op, operands): &(Op, Vec<Value>)| match op {
                Op::MatMul => value == self.product,
                Op::Reduce { axes, .. } => axes[..] == [value.rank() - 1],
                Op::Reshape(_) => last_two(operands[0]) == last_two(value),
                Op::Broadcast(_) => true,
                _ => op.class() == OpClass::Elementwise,
            };
            let inside = step.inside(value).filter(keeps_rows);
            let Some((op, operands)) =
                inside.filter(|_| value != queries && cut.inner.len() < MAX_NODES)
            else {
                cut.by_rows.push(value);
                continue;
            };
            cut.inner.push(value);
            for (position, operand) in operands.into_iter().enumerate() {
                if has_rows(&op, position, operand) {
                    pending.insert(operand.id());
                } else if !cut.whole.contains(&operand) {
                    cut.whole.push(operand);
                }
            }
        }
        cut
    }
}

/// Whether the `operand` at `position` of `op` has a row for each query.
fn has_rows(op: &Op, position: usize, operand: Value) -> bool {
    (op, position) != (&Op::MatMul, 1) && operand.rank() > 1 && operand.dim(-2) != Dim::ONE
}

/// `[blocks, batch..., rows, columns]` as `[batch..., blocks * rows, columns]`.
fn joined(stack: Value) -> Value {
    let shape = stack.shape();
    // A loop that could not be built gives a scalar.
    let [blocks, batch @ .., rows, columns] = &*shape else { return stack };
    let order = Vec::from_iter((1..=batch.len()).chain([0, batch.len() + 1, batch.len() + 2]));
    stack.permute(&order).reshape([batch, &[blocks * rows, columns.clone()]].concat())
}

/// `w`, if `weights` is `select(is_nan(w), 0, w)`.
fn unguarded<'g>(step: &Step<'_, 'g>, weights: Value<'g>) -> Option<Value<'g>> {
    let [is_nan, zero, inner] = step.operands(weights, &Op::Select)?;
    (step.unary(is_nan, UnaryOp::IsNan)? == inner && step.is_number(zero, 0.0)).then_some(inner)
}

/// What `find` makes of the latest value that `root` is an elementwise function of, with as many
/// elements, and that it accepts.
fn beneath<'g, T>(root: Value<'g>, find: impl Fn(Value<'g>) -> Option<T>) -> Option<T> {
    let (elements, mut pending) = (root.shape().elements(), BTreeSet::from([root.id()]));
    let visited = std::iter::from_fn(|| {
        let value = root.graph().value(pending.pop_last()?);
        let (op, operands) = value.definition();
        if op.class() == OpClass::Elementwise || matches!(op, Op::Reshape(_)) {
            let whole = operands.into_iter().filter(|x| x.shape().elements() == elements);
            pending.extend(whole.map(Value::id));
        }
        Some(value)
    });
    visited.take(MAX_NODES).find_map(find)
}
