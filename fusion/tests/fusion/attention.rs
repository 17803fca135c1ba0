//! What is taken for attention, and what only looks like it.

use pleach_fusion::lower;
use pleach_graph::{DType, Graph, Value};
use pleach_kernel::Form;

/// Whether the product of `weigh(scores, others)` and some values becomes an attention kernel.
fn is_attention(weigh: for<'g> fn(Value<'g>, Value<'g>) -> Value<'g>) -> bool {
    let graph = Graph::new();
    let [queries, keys, values, others] =
        ["queries", "keys", "values", "others"].map(|name| graph.input(name, DType::F32, [8, 8]));
    graph.output("y", weigh(queries.matmul(keys), others).matmul(values));
    let lowered = lower(&graph.finish().unwrap());
    lowered.is_ok_and(|lowered| matches!(lowered.kernel.form, Form::Attention { .. }))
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
