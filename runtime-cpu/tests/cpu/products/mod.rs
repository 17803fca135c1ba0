//! The kernels with inner loops of their own.

mod attention;
mod contraction;
mod narrow;

use pleach_graph::{DType, Graph, NodeId, Scalar, Sizes, Tensor};

use crate::harness::Case;

/// Floats from -1 to 1, or small integers. Each call gives others.
fn random(dtype: DType, shape: &[usize]) -> Tensor {
    let scale = if dtype.is_float() { 1.0 } else { 100.0 };
    Tensor::from_scalars(dtype, shape, |_| Scalar::Float((fastrand::f64() * 2.0 - 1.0) * scale))
}

#[track_caller]
fn check(graph: &Graph) {
    check_at(graph, [], &[[]]);
}

/// Checks `graph` with each of the `values` for its named dimensions.
#[track_caller]
fn check_at<const N: usize>(graph: &Graph, names: [&str; N], values: &[[i64; N]]) {
    fastrand::seed(7);
    for values in values {
        let dag = graph.finish().unwrap();
        let sizes: Sizes = names.into_iter().zip(*values).collect();
        let input =
            |&id: &NodeId| random(dag[id].ty.dtype, &dag[id].ty.shape.evaluate(&sizes).unwrap());
        let inputs = dag.inputs().values().map(input).collect();
        Case::with_inputs(dag, sizes, inputs).check();
    }
}
