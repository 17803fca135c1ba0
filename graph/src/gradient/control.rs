//! The rules of conditionals and loops. Each runs the body again, beside the body's own gradient, so
//! nothing is kept from the forward pass but what a loop carries into each trip.

use super::step::{Activity, Cotangents, Shares, alias, no_rule, zeros_like};
use crate::{Dag, Graph, If, Loop, Looping, Op, Value};

/// The shares of the operands of `y`, an op that may have several results.
pub(super) fn shares<'g>(
    activity: &Activity<'g>,
    y: Value<'g>,
    cotangents: &Cotangents<'g>,
) -> Result<Shares<'g>, String> {
    match y.definition() {
        (Op::If(own), operands) => Ok(conditional(activity, &own, &operands, cotangents)),
        (Op::Loop(own), operands) if own.varying.is_empty() => {
            Ok(repetition(activity, &own, &operands, cotangents))
        }
        (Op::Loop(_), _) => {
            Err(format!("{} has no gradient: what it carries changes size", y.described()))
        }
        _ => Err(no_rule(y)),
    }
}

fn conditional<'g>(
    activity: &Activity<'g>,
    own: &If,
    operands: &[Value<'g>],
    cotangents: &Cotangents<'g>,
) -> Shares<'g> {
    let (graph, condition, operands) = (operands[0].graph(), operands[0], &operands[1..]);
    let wanted = Vec::from_iter((0..operands.len()).filter(|&at| activity.is_active(operands[at])));
    let [then, otherwise] = (own.branches.each_ref())
        .map(|body| || pull_back(graph, body, operands.to_vec(), cotangents, &wanted));
    picked(operands, &wanted).into_iter().zip(graph.if_else(condition, then, otherwise)).collect()
}

/// A while loop has counted its trips by now, so it is no different.
fn repetition<'g>(
    activity: &Activity<'g>,
    own: &Loop,
    operands: &[Value<'g>],
    cotangents: &Cotangents<'g>,
) -> Shares<'g> {
    let (graph, stepped) = (operands[0].graph(), own.carried + own.sequences);
    let (sequences, captured) = (&operands[own.carried..stepped], &operands[stepped..]);
    let terms = |initial, sequences| Looping {
        trips: Some(own.count()),
        initial,
        sequences,
        shapes: Vec::new(),
    };
    let forward = terms(operands[..own.carried].to_vec(), sequences.to_vec());
    let (_, history) = graph.looped(forward, |carried, rows| {
        let mut next = graph.inline(&own.body, &[&carried, &rows, captured].concat());
        next.truncate(own.carried);
        (next, carried)
    });

    // Backwards, it carries the cotangents of the floats that were carried, then the sums for what
    // was captured, and it stacks those of the sequences.
    let is_active = |at: &usize| activity.is_active(operands[*at]);
    let floats = Vec::from_iter((0..own.carried).filter(|&at| operands[at].dtype().is_float()));
    let summed = Vec::from_iter((stepped..operands.len()).filter(is_active));
    let wanted =
        [floats.clone(), summed.clone(), (own.carried..stepped).filter(is_active).collect()]
            .concat();
    let last = floats
        .iter()
        .map(|at| cotangents.get(at).copied().unwrap_or_else(|| zeros_like(operands[*at])));
    let initial = last.chain(picked(operands, &summed).into_iter().map(zeros_like)).collect();
    let (positions, stacks): (Vec<usize>, Vec<Value>) = cotangents.range(own.carried..).unzip();
    let reversed =
        |stacks: Vec<Value<'g>>| Vec::from_iter(stacks.into_iter().map(|all| all.flip(0)));
    let backward = terms(initial, reversed([&history, sequences, &stacks].concat()));
    let (first, stacks) = graph.looped(backward, |carried, rows| {
        let seeds = floats.iter().zip(&carried).chain(positions.iter().zip(&rows[stepped..]));
        let seeds = seeds.map(|(&position, &seed)| (position, seed)).collect();
        let mut next =
            pull_back(graph, &own.body, [&rows[..stepped], captured].concat(), &seeds, &wanted);
        let rows = next.split_off(carried.len());
        next.iter_mut().zip(carried).skip(floats.len()).for_each(|(share, sum)| *share += sum);
        (next, rows)
    });
    picked(operands, &wanted).into_iter().zip(first.into_iter().chain(reversed(stacks))).collect()
}

/// The cotangents of the `wanted` among the `inputs` of `body`, from those of its outputs.
fn pull_back<'g>(
    graph: &'g Graph,
    body: &Dag,
    mut inputs: Vec<Value<'g>>,
    cotangents: &Cotangents<'g>,
    wanted: &[usize],
) -> Vec<Value<'g>> {
    wanted.iter().for_each(|&at| inputs[at] = alias(inputs[at]));
    let outputs = graph.inline(body, &inputs);
    let seed = |(&position, &cotangent): (&usize, &Value<'g>)| {
        let (output, mut seed) = (outputs[position], cotangent);
        // A size that differs between two branches has a name of its own outside them.
        for (axis, size) in (0..).zip(output.shape().iter()) {
            seed = if seed.dim(axis) == *size { seed } else { seed.slice(axis, 0, size) };
        }
        (output, seed)
    };
    graph.vjp(&Vec::from_iter(cotangents.iter().map(seed)), &picked(&inputs, wanted))
}

fn picked<'g>(values: &[Value<'g>], positions: &[usize]) -> Vec<Value<'g>> {
    positions.iter().map(|&position| values[position]).collect()
}
