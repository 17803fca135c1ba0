//! Attention for one query, where several threads share each key.

use pleach_graph::{DType, Scalar, Tensor, shape};
use pleach_harness::Case;

use crate::harness::Both;

#[test]
fn any_heads_and_numbers_of_keys() {
    let cases = [
        (DType::F32, [64, 64], 1),
        (DType::F32, [96, 40], 70),
        (DType::F16, [128, 128], 300),
        (DType::F32, [64, 6], 1100),
    ];
    for (dtype, [depth, columns], keys) in cases {
        let mut case = Case::<Both>::new(&[("keys", keys)], |g| {
            let queries = g.input("q", dtype, [3, 1, depth]);
            let keys = g.input("k", dtype, shape![3, "keys", depth]);
            let values = g.input("v", dtype, shape![3, "keys", columns]);
            vec![queries.attention(
                keys,
                values,
                Some(g.input("mask", dtype, shape![3, 1, "keys"])),
            )]
        });
        // The last head sees no key, and the others every third.
        let sees = |at: usize| (at as i64) < 2 * keys && (at as i64 % keys) % 3 == 0;
        let bias = |at| Scalar::Float(if sees(at) { 0.5 } else { f64::NEG_INFINITY });
        case.inputs[3] = Tensor::from_scalars(dtype, case.inputs[3].shape(), bias);
        case.also.clear();
        case.check();
    }
}
