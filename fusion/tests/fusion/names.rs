//! What regions are called, whether their composites come from the builder or from text.

use pleach_fusion::{Fusion, describe, rewrite};
use pleach_graph::{DType, Dag, Graph, Sliding, Tensor, Value, shape};

fn regions(dag: &Dag) -> String {
    let rewritten = rewrite(dag, Fusion::On).unwrap().dag;
    Vec::from_iter(rewritten.nodes().filter_map(|(_, node)| node.op.body()).map(describe))
        .join("; ")
}

/// The names for the graph as it was built, and for its text, which has only primitives.
fn names(build: for<'g> fn(Value<'g>) -> Value<'g>) -> [String; 2] {
    let graph = Graph::new();
    graph.output("y", build(graph.input("x", DType::F32, shape!["batch", 8, "length", 16])));
    [graph.finish().unwrap(), graph.to_string().parse().unwrap()].map(|dag| regions(&dag))
}

#[test]
fn composites_go_by_their_names_in_built_and_in_expanded_graphs() {
    assert_eq!(names(|x| x.exp().layer_norm(-1, 1e-5) * 2), ["exp, layer norm, mul"; 2]);
    assert_eq!(names(|x| x.rms_norm(2, 1e-6).silu()), ["rms norm, silu"; 2]);
    assert_eq!(names(|x| x.gelu().gelu_tanh().sigmoid().relu()), ["gelu x2, sigmoid, relu"; 2]);
    assert_eq!(names(|x| x.softmax(1)), ["softmax"; 2]);
    assert_eq!(names(|x| x.log_softmax(-1)), ["log softmax"; 2]);
    assert_eq!(names(|x| x.attention(x, x, None)), ["attention", "permute, attention"]);
}

#[test]
fn a_composite_that_is_written_out_is_named_and_a_near_miss_is_not() {
    assert_eq!(names(|x| x * x.sigmoid()), ["silu"; 2]);
    assert_eq!(names(|x| x * ((x / 2_f64.sqrt()).erf() + 1) * 0.5), ["gelu"; 2]);
    assert_eq!(names(|x| x * (1.0 / (x.pow(2).mean(-1) + 1e-6).sqrt())), ["rms norm"; 2]);
    assert_eq!(names(|x| x * (x.erf() + 1) * 0.5), ["erf, add, mul x2"; 2]);
}

#[test]
fn the_builder_names_its_arithmetic_on_indices_and_codes() {
    let [taken, _] = names(|x| x.take_along(-1, x.cast(DType::I32)));
    assert!(taken.ends_with("take along") && !taken.contains("gather"), "{taken}");
    let [requantised, _] = names(|x| {
        let scale = x.graph().scalar(DType::F32, 0.3);
        x.quantize(scale, None, DType::I8).dequantize(scale, None).relu()
    });
    assert_eq!(requantised, "quantize, dequantize, relu");
}

#[test]
fn windows_are_convolutions_and_pools() {
    for name in names(|x| {
        let weights = x.graph().constant(Tensor::zeros(DType::F32, &[8, 8, 3, 3]));
        x.conv(weights, None, &Sliding::new().padding([1]))
            .relu()
            .max_pool(&[3, 3], &Sliding::new())
    }) {
        assert!(name.contains("conv, relu; pool") && !name.contains("window"), "{name}");
    }
}

#[test]
fn only_the_builder_knows_a_convolution_that_is_a_plain_product() {
    let [built, expanded] = names(|x| {
        let weights = x.graph().constant(Tensor::zeros(DType::F32, &[8, 8, 1, 1]));
        x.conv(weights, None, &Sliding::new()).permute(&[0, 2, 3, 1])
    });
    assert_eq!([built, expanded], ["conv", "permute, matmul"]);
}
