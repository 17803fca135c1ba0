//! Which projections of one value become one product.

use pleach_fusion::{Fusion, rewrite};
use pleach_graph::reference::evaluate;
use pleach_graph::{DType, Dag, Graph, Op, Scalar, Sizes, Tensor, Value};

const WIDTH: usize = 8;

fn numbers(dtype: DType, shape: &[usize], seed: usize) -> Tensor {
    Tensor::from_scalars(dtype, shape, |at| Scalar::Float(((at * 7 + seed) as f64).sin()))
}

/// Three projections, each finished by `finish`: plain, with a bias, and with a bias and a scale.
fn projections(dtype: DType, rows: usize, finish: for<'g> fn(Value<'g>) -> Value<'g>) -> Dag {
    let graph = Graph::new();
    let x = graph.input("x", dtype, [rows, WIDTH]);
    for (steps, columns) in [4, WIDTH, 6].into_iter().enumerate() {
        let mut y = x.matmul(graph.constant(numbers(dtype, &[WIDTH, columns], steps)));
        if steps > 0 {
            y += graph.constant(numbers(dtype, &[columns], steps));
        }
        let heads = finish(y).reshape([rows, 2, columns / 2]).transpose(0, 1);
        graph.output(&format!("y{steps}"), if steps > 1 { heads * 0.3 } else { heads });
    }
    graph.finish().unwrap()
}

fn simplified(dag: &Dag) -> Dag {
    rewrite(dag, Fusion::Adopted).unwrap().dag
}

fn products(dag: &Dag) -> usize {
    simplified(dag).nodes().filter(|(_, node)| node.op == Op::MatMul).count()
}

#[test]
fn projections_to_heads_are_joined_and_keep_their_values() {
    let dag = projections(DType::F16, 512, |y| y);
    assert_eq!(products(&dag), 1);
    let inputs = [numbers(DType::F16, &[512, WIDTH], 9)];
    let [joined, apart] =
        [simplified(&dag), dag].map(|dag| evaluate(&dag, &inputs, &Sizes::default()).unwrap());
    assert_eq!(joined, apart);
}

#[test]
fn those_that_would_gain_nothing_stay_apart() {
    assert_eq!(products(&projections(DType::F32, 512, |y| y)), 3);
    assert_eq!(products(&projections(DType::F16, 8, |y| y)), 3);
    assert_eq!(products(&projections(DType::F16, 512, |y| y.tanh())), 3);
}
