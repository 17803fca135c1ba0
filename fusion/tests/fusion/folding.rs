//! What is computed once, when a graph is compiled.

use pleach_fusion::{Fusion, rewrite};
use pleach_graph::{DType, Dag, Graph, Op, Tensor, Value};

/// The largest constant of each dtype that is left of a product with weights that `quantised` makes.
fn constants_left(quantised: for<'g> fn(Value<'g>) -> Value<'g>) -> [usize; 2] {
    let g = Graph::new();
    let weights = g.constant(Tensor::from_fn(&[128, 128], |i| (i as f32).sin()));
    g.output("y", g.input("x", DType::F32, [1, 128]).matmul(quantised(weights).transpose(0, 1)));
    let dag = rewrite(&g.finish().unwrap(), Fusion::On).unwrap().dag;
    let bodies = || dag.nodes().filter_map(|(_, node)| node.op.body());
    [DType::F32, DType::I8].map(|dtype| {
        let sizes = bodies().flat_map(Dag::nodes).filter_map(|(_, node)| match &node.op {
            Op::Constant(tensor) if tensor.dtype() == dtype => Some(tensor.len()),
            _ => None,
        });
        sizes.max().unwrap_or(0)
    })
}

#[test]
fn a_constant_is_quantised_once_and_only_its_codes_and_scales_are_kept() {
    let by_blocks = constants_left(|weights| {
        let (codes, scales) = weights.quantize_blocks(32);
        codes.dequantize(scales, None)
    });
    assert_eq!(by_blocks, [128 * 4, 128 * 128]);
    let by_own_blocks = constants_left(|weights| {
        let scales = weights.reshape([128, 2, 64]).abs().max(-1).squeeze(-1) / 7;
        weights.quantize(scales, None, DType::I8).dequantize(scales, None)
    });
    assert_eq!(by_own_blocks, [128 * 2, 128 * 128]);
}
