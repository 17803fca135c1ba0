//! Which quotients are exact, as their kernels see it: with none of their readers in sight.

use pleach_fusion::{Fusion, Subgraph, lower, rewrite};
use pleach_graph::{BinaryOp, Dag, Op};

/// Whether the one division in `lines` is exact in a kernel of its own.
fn is_exact(lines: &str) -> bool {
    let dag: Dag = format!("input x: f32[8, 8] input s: f32[8, 8] {lines}").parse().unwrap();
    let dag = rewrite(&dag, Fusion::Adopted).unwrap().dag;
    let (id, _) = dag.nodes().find(|(_, node)| node.op == Op::Binary(BinaryOp::Div)).unwrap();
    let kernel = lower(&Subgraph::of_node(&dag, id).unwrap().body).unwrap().kernel;
    kernel.body.iter().any(|(_, inst)| inst.is_exact())
}

#[test]
fn a_quotient_is_exact_however_it_reaches_a_step() {
    for lines in [
        "output y = floor(log(div(x, 224.0)))",
        "output y = cast(matmul(div(x, 47.0), s), to=i32)",
        "output y = pow(s, div(x, 47.0))",
        "output y = lt(s, x) update s = div(x, 47.0)",
        "output y = ceil(fused(x) { input a: f32[8, 8] output q = div(a, 47.0) })",
    ] {
        assert!(is_exact(lines), "{lines}");
    }
}

#[test]
fn elsewhere_it_keeps_its_freedom() {
    for lines in [
        "output y = div(floor(x), s)",
        "output y = softmax(x, axis=1)",
        "q = div(x, s) output y = select(is_nan(q), 0.0, q)",
        "unused = floor(div(x, s)) output y = div(x, s)",
    ] {
        assert!(!is_exact(lines), "{lines}");
    }
}
