//! Attention, on every schedule.

use pleach_graph::{DType, Graph, Tensor, Value, shape};

use super::{check, check_at, random};
use crate::harness::Case;

fn operands(
    g: &Graph,
    dtype: DType,
    [queries, keys, depth, columns]: [usize; 4],
) -> [Value<'_>; 3] {
    [("q", queries, depth), ("k", keys, depth), ("v", keys, columns)]
        .map(|(name, positions, features)| g.input(name, dtype, [2, positions, features]))
}

/// PyTorch's spelling.
fn safe_softmax(scores: Value<'_>) -> Value<'_> {
    let weights = scores.softmax(-1);
    weights.is_nan().select(weights.scalar_like(0), weights)
}

#[test]
fn heads_of_any_size() {
    for sizes in
        [[1, 1, 1, 1], [1, 300, 64, 64], [3, 37, 20, 9], [29, 530, 8, 35], [300, 19, 5, 16]]
    {
        for dtype in [DType::F32, DType::F16] {
            let g = Graph::new();
            let [q, k, v] = operands(&g, dtype, sizes);
            g.output("y", q.attention(k, v, None));
            check(&g);
        }
    }
}

#[test]
fn grouped_heads_with_named_lengths_and_a_causal_mask() {
    let g = Graph::new();
    let q = g.input("q", DType::F32, shape!["new", 6, 16]).transpose(0, 1);
    let [k, v] = ["k", "v"].map(|name| {
        let shared = g.input(name, DType::F32, shape![2, 1, "keys", 16]);
        shared.broadcast(shape![2, 3, "keys", 16]).reshape(shape![6, "keys", 16])
    });
    let is_visible = g.iota("keys").less_equal(g.iota("new").unsqueeze(1) + 5);
    let mask = is_visible.select(q.scalar_like(0), f64::NEG_INFINITY);
    g.output("y", q.attention(k, v, Some(mask)));
    check_at(&g, ["new", "keys"], &[[1, 40], [17, 22], [0, 3], [2, 0], [45, 300]]);
}

#[test]
fn what_a_mask_hides_still_counts_if_it_is_not_finite() {
    for (spoiled, value) in [("q", 3e38), ("k", f32::NAN), ("k", 3e38), ("v", f32::INFINITY)] {
        let g = Graph::new();
        let [q, k, v] = [("q", 20), ("k", 100), ("v", 100)].map(|(name, positions)| {
            let is_spoiled = |at| name == spoiled && at == positions * 8 - 1;
            let element = |at| if is_spoiled(at) { value } else { 9.0 * fastrand::f32() };
            g.constant(Tensor::from_fn(&[positions, 8], element))
        });
        let is_visible = g.iota(100).less_equal(g.iota(20).unsqueeze(1));
        g.output("y", q.attention(k, v, Some(is_visible.select(0.0, f64::NEG_INFINITY))));
        check(&g);
    }
}

#[test]
fn threads_share_the_keys_of_a_few_queries() {
    const KEYS: usize = 1100;
    let mask = Tensor::from_fn(&[5, KEYS], |at| match (at / KEYS, at % KEYS) {
        (0, _) | (1, ..900) | (2, 3..) => f32::NEG_INFINITY,
        (3, 1000) => f32::NAN,
        _ => 0.0,
    });
    for (softmax, size) in [(safe_softmax as fn(Value) -> Value, 1.0), (|x| x.softmax(-1), 1e38)] {
        let g = Graph::new();
        let [q, k, v] = operands(&g, DType::F32, [5, KEYS, 32, 16]);
        let scores = q.matmul(k.transpose(1, 2)) * 0.1 + g.constant(&mask);
        g.output("y", softmax(scores).matmul((v + 2.0) * size));
        check(&g);
    }
}

#[test]
fn special_scores_and_values() {
    const KEYS: usize = 600;
    let mask = Tensor::from_fn(&[7, KEYS], |at| match (at / KEYS, at % KEYS) {
        (0, _) | (1, ..520) | (2, 3..) => f32::NEG_INFINITY,
        (3, 400) => f32::NAN,
        (4, 300) => f32::INFINITY,
        (5, _) => f32::MIN,
        (6, key) => key as f32,
        _ => 0.0,
    });
    let finite = random(DType::F32, &[KEYS, 4]);
    let values = Tensor::from_fn(&[KEYS, 4], |at| match at {
        41 => f32::NAN,
        _ => finite.get(at).to_f64() as f32,
    });
    for is_safe in [false, true] {
        let g = Graph::new();
        let (q, k) = (g.input("q", DType::F32, [7, 8]), g.input("k", DType::F32, [KEYS, 8]));
        let scores = q.matmul(k.transpose(0, 1)) + g.constant(&mask);
        let weights = if is_safe { safe_softmax(scores) } else { scores.softmax(-1) };
        g.output("y", weights.matmul(g.constant(&values)));
        check(&g);
    }
}

#[test]
fn blocks_that_a_mask_hides_still_pass_on_special_values() {
    const KEYS: usize = 600;
    for (hidden, value) in
        [(f32::NEG_INFINITY, 1.0), (-1e9, 1.0), (f32::NEG_INFINITY, f32::INFINITY)]
    {
        // The first queries see only early keys, and the others only late ones.
        let is_seen =
            |at: usize| (at / KEYS < 30) == (at % KEYS < 20) && !(20..570).contains(&(at % KEYS));
        let mask = Tensor::from_fn(&[60, KEYS], |at| if is_seen(at) { 0.0 } else { hidden });
        let values =
            Tensor::from_fn(
                &[KEYS, 19],
                |at| if at == 300 * 19 + 18 { value } else { (at % 7) as f32 },
            );
        let g = Graph::new();
        let (q, k) = (g.input("q", DType::F32, [60, 8]), g.input("k", DType::F32, [KEYS, 8]));
        g.output("y", q.attention(k, g.constant(&values), Some(g.constant(&mask))));
        check(&g);
    }
}

#[test]
fn scaled_operands_and_a_softmax_in_wider_floats() {
    let g = Graph::new();
    let [q, k, v] = operands(&g, DType::F16, [13, 21, 16, 16]);
    let scores = (q * 0.5).matmul(k.transpose(1, 2) * 0.5);
    g.output("y", safe_softmax(scores).matmul(v));
    check(&g);
}

/// The scores are all equal, but in a row whose last key outweighs the rest.
#[test]
fn huge_values_do_not_overflow_and_tiny_ones_beside_them_stay() {
    const KEYS: usize = 1024;
    const COLUMNS: [f32; 4] = [1e36, -3e38, 1e-30, f32::INFINITY];
    let mask = Tensor::from_fn(&[3, KEYS], |at| if at == 3 * KEYS - 1 { 50_f32 } else { 0.0 });
    for (is_safe, columns) in [(false, 3), (true, 3), (false, 4)] {
        let mut case = Case::new(&[], |g| {
            let [q, k, v] = operands(g, DType::F32, [3, KEYS, 8, columns]);
            let scores = q.matmul(k.transpose(1, 2)) + g.constant(&mask);
            vec![if is_safe { safe_softmax(scores) } else { scores.softmax(-1) }.matmul(v)]
        });
        case.inputs[0] = Tensor::zeros(DType::F32, &[2, 3, 8]);
        case.inputs[2] = Tensor::from_fn(&[2, KEYS, columns], |at| COLUMNS[at % columns]);
        case.for_each_schedule(|results, _, described| {
            for (at, &got) in results[0].as_slice::<f32>().unwrap().iter().enumerate() {
                let mean = COLUMNS[at % columns];
                assert!(got == mean || (got / mean - 1.0).abs() < 1e-4, "{got}\n{}", described());
            }
        });
    }
}
