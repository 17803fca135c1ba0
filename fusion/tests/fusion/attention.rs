//! What is taken for attention, and what only looks like it.

use pleach_fusion::{Fusion, lower, rewrite};
use pleach_graph::{DType, Graph, Value};
use pleach_kernel::Form;

/// Whether `attend(scores, others, values)` is offered as one kernel, which is an attention.
fn attends(attend: impl for<'g> Fn(Value<'g>, Value<'g>, Value<'g>) -> Value<'g>) -> bool {
    let graph = Graph::new();
    let [queries, keys, values, others] =
        ["queries", "keys", "values", "others"].map(|name| graph.input(name, DType::F32, [8, 8]));
    graph.output("y", attend(queries.matmul(keys), others, values));
    let rewritten = rewrite(&graph.finish().unwrap(), Fusion::On).unwrap().dag;
    rewritten.nodes().filter_map(|(_, node)| node.op.body()).any(|region| {
        lower(region).is_ok_and(|lowered| matches!(lowered.kernel.form, Form::Attention { .. }))
    })
}

/// Whether the product of `weigh(scores, others)` and some values is one.
fn is_attention(weigh: for<'g> fn(Value<'g>, Value<'g>) -> Value<'g>) -> bool {
    attends(|scores, others, values| weigh(scores, others).matmul(values))
}

fn powers(scores: Value) -> Value {
    (scores - scores.max(1)).exp()
}

fn or_for_nan<'g>(weights: Value<'g>, tested: Value<'g>, fill: f64) -> Value<'g> {
    tested.is_nan().select(weights.scalar_like(fill), weights)
}

#[test]
fn a_softmax_may_be_written_out_and_made_safe() {
    assert!(is_attention(|scores, _| {
        let powers = (scores - scores.max(1)).exp();
        powers / powers.sum(1)
    }));
    assert!(is_attention(|scores, others| {
        let weights = (scores + others).softmax(1);
        or_for_nan(weights, weights, 0.0)
    }));
}

#[test]
fn a_softmax_takes_the_maximum_and_the_sum_of_its_own_row() {
    assert!(!is_attention(|scores, others| {
        let powers = (scores - others.max(1)).exp();
        powers / powers.sum(1)
    }));
    assert!(!is_attention(|scores, others| (scores - scores.max(1)).exp() / others.sum(1)));
    assert!(!is_attention(|scores, _| {
        let powers = (scores - scores.max(1)).exp();
        powers / powers.sum(0)
    }));
    assert!(!is_attention(|scores, _| scores.softmax(0)));
}

#[test]
fn a_safe_softmax_puts_0_for_its_own_nans() {
    assert!(!is_attention(|scores, others| or_for_nan(scores.softmax(1), others, 0.0)));
    assert!(!is_attention(|scores, _| {
        let weights = scores.softmax(1);
        or_for_nan(weights, weights, 1.0)
    }));
}

#[test]
fn a_softmax_is_found_in_any_spelling() {
    assert!(is_attention(|x, _| powers(x) * (1.0 / powers(x).sum(1))));
    assert!(is_attention(|x, _| (1.0 / powers(x).sum(1)) * powers(x)));
    assert!(is_attention(|x, _| x.log_softmax(1).exp()));
    assert!(is_attention(|x, _| (x - (powers(x).sum(1).log() + x.max(1))).exp()));
    assert!(is_attention(|x, _| x.reshape([2, 4, 8]).softmax(2).reshape([8, 8])));
    assert!(is_attention(|x, _| {
        let powers = (-x.max(1) + x).exp();
        let weights = powers / powers.sum(1);
        weights.equal(weights).select(weights, 0)
    }));
    assert!(attends(|x, _, values| powers(x).matmul(values) / powers(x).sum(1)));
    assert!(attends(|x, _, values| ((1.0 / powers(x).sum(1)) * powers(x).matmul(values)).relu()));
}

#[test]
fn what_only_resembles_a_softmax_is_computed_as_written() {
    assert!(!is_attention(|x, _| powers(x) / powers(x).sum(1).reshape([1, 8])));
    assert!(!is_attention(|x, _| powers(x) / (powers(x).sum(1) * 1.000_000_2)));
    assert!(!is_attention(|x, _| {
        let powers = (x - x.max(1).cast(DType::F16).cast(DType::F32)).exp();
        powers / powers.sum(1)
    }));
    assert!(!is_attention(|x, _| x.softmax(1).cast(DType::BF16).cast(DType::F32)));
    assert!(!attends(|x, _, values| powers(x).matmul(values) / powers(x).sum(0)));
    assert!(!attends(|x, _, values| {
        let product = powers(x).matmul(values);
        product / powers(x).sum(1) + product
    }));
}
