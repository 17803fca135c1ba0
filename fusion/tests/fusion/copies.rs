//! Which values go through memory once, instead of being worked out each time that they are read.

use pleach_fusion::{Fusion, rewrite};
use pleach_graph::{BlockFormat, DType, Dag, Graph, Op, OpClass, Sliding, Tensor, Value, shape};

fn convolution(channels: usize, groups: usize) -> Graph {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [1, channels, 6, 6]);
    let weights = Tensor::from_fn(&[channels, channels / groups, 3, 3], |i| i as f32);
    let y = x.conv(graph.constant(weights), None, &Sliding::new().padding([1]));
    graph.output("y", y.permute(&[0, 2, 3, 1]));
    graph
}

/// The kernels that `graph` takes: with its boldest arms, and with its plainest.
fn kernels(graph: &Graph) -> (usize, usize) {
    let dag = rewrite(&graph.finish().unwrap(), Fusion::On).unwrap().dag;
    (launches(&dag, usize::min), launches(&dag, usize::max))
}

fn launches(dag: &Dag, choose: fn(usize, usize) -> usize) -> usize {
    let of_node = |op: &Op| match op {
        Op::Branch(branch) => {
            branch.arms[1..].iter().map(|arm| launches(&arm.body, choose)).reduce(choose).unwrap()
        }
        Op::Reshape(_) => 0,
        _ => usize::from(op.class() != OpClass::Source),
    };
    dag.nodes().map(|(_, node)| of_node(&node.op)).sum()
}

#[test]
fn many_channels_are_brought_together_before_a_product() {
    assert_eq!(kernels(&convolution(32, 1)), (2, 2));
}

#[test]
fn weights_that_change_are_brought_into_the_order_of_their_product() {
    let launches = |size: usize| {
        let graph = Graph::new();
        let x = graph.input("x", DType::F32, [1, 12, 12, 32]).permute(&[0, 3, 1, 2]);
        let y = x.conv(graph.input("w", DType::F32, [32, 32, size, size]), None, &Sliding::new());
        graph.output("y", y.permute(&[0, 2, 3, 1]));
        kernels(&graph)
    };
    assert_eq!([launches(1), launches(3)], [(1, 1), (2, 2)]);
}

#[test]
fn an_image_may_be_read_as_it_lies() {
    assert_eq!(kernels(&convolution(3, 1)), (1, 2));
}

#[test]
fn a_depthwise_convolution_may_read_a_padded_copy() {
    assert_eq!(kernels(&convolution(32, 32)), (1, 2));
}

#[test]
fn a_norm_over_groups_leaves_the_channels_together() {
    let graph = Graph::new();
    let weights = graph.constant(Tensor::from_fn(&[32, 32, 3, 3], |i| i as f32));
    let convolve = |x| Value::conv(x, weights, None, &Sliding::new().padding([1]));
    let x = graph.input("x", DType::F32, shape!["n", "h", 12, 32]).permute(&[0, 3, 1, 2]);
    let groups = convolve(x).reshape([x.dim(0), 8.into(), x.dim(2) * 48]).layer_norm(-1, 1e-5);
    let y = groups.reshape(x.shape()) * graph.input("gain", DType::F32, [32, 1, 1]);
    graph.output("y", convolve(y.silu()).permute(&[0, 2, 3, 1]));
    assert_eq!(kernels(&graph).0, 3);
}

#[test]
fn a_short_norm_shares_a_kernel_with_the_vector_that_it_scales() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [100, 3]).tanh();
    graph.output("y", x / (x * x).sum(1).sqrt());
    assert_eq!(kernels(&graph), (1, 1));
}

#[test]
fn a_value_is_stored_before_it_is_widened() {
    let graph = Graph::new();
    let [x, weights] = ["x", "weights"].map(|name| graph.input(name, DType::F16, [64, 64]));
    graph.output("y", (x.matmul(weights) + x).layer_norm(-1, 1e-5));
    let dag = rewrite(&graph.finish().unwrap(), Fusion::On).unwrap().dag;
    assert_eq!(kernels(&graph).0, 2);
    assert!(dag.nodes().all(|(_, node)| node.ty.dtype == DType::F16));
}

#[test]
fn attention_scales_its_slices_of_one_projection_itself() {
    let graph = Graph::new();
    let all = graph.input("x", DType::F32, [32, 16]).matmul(graph.input("w", DType::F32, [16, 48]));
    let [queries, keys, values] = [0, 16, 32].map(|start| all.slice(1, start, 16));
    let scores = (queries * 0.5).matmul((keys * 0.5).transpose(0, 1));
    graph.output("y", scores.softmax(-1).matmul(values));
    let dag = rewrite(&graph.finish().unwrap(), Fusion::On).unwrap().dag;
    assert_eq!(launches(&dag, usize::min), 2);
}

#[test]
fn a_product_reads_weights_of_any_block_format_from_their_one_constant() {
    for &format in BlockFormat::ALL {
        let graph = Graph::new();
        let codes = graph.input("codes", DType::I8, [3, 1024]);
        let x = codes.dequantize(graph.input("scales", DType::F32, [3, 32]), None);
        let bytes = Tensor::from_fn(&[128, 1024 / format.elements() * format.bytes()], |i| i as u8);
        graph
            .output("y", x.matmul(graph.constant(bytes).dequantize_blocks(format).transpose(0, 1)));
        let dag = rewrite(&graph.finish().unwrap(), Fusion::On).unwrap().dag;
        let are_bytes = |op: &Op| matches!(op, Op::Constant(own) if own.bytes().len() >= 128);
        let Op::Branch(branch) = &dag[dag.results().next().unwrap()].op else { panic!("{format}") };
        let constants = branch.arms[0].body.nodes().filter(|(_, node)| are_bytes(&node.op)).count();
        assert_eq!((launches(&dag, usize::min), constants), (1, 1), "{format}");
    }
}
