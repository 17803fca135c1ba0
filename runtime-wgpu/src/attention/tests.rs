use pleach_graph::DType::{F16, F32};
use pleach_graph::{DType, Graph, Value, shape};

use crate::contraction::tests::harness::Case;

const TILED: &str = "attention/tiled/tile32x32x16/threads8x8";
const DECODE: &str = "attention/decode/keys64/parts1";
const DECODE_IN_PARTS: &str = "attention/decode/keys64/parts4";
const HALF: &str = "attention/half/rows1x32/keys32/step16";
const SPLIT: &str = "attention/split/rows2x16/keys32/step16";

const ROWS: usize = 37;
const KEYS: usize = 83;

/// Inputs: queries, keys, values and mask. The kernel is the same for any rows and keys.
fn attention(dtype: DType, [rows, keys, depth, columns]: [usize; 4], safe: bool) -> Case {
    Case::new(&[("rows", rows as i64), ("keys", keys as i64)], |g| {
        let q = g.input("q", dtype, shape![2, "rows", depth]);
        let k = g.input("k", dtype, shape![2, "keys", depth]);
        let v = g.input("v", dtype, shape![2, "keys", columns]);
        let mask = g.input("mask", dtype, shape!["rows", "keys"]);
        let mut weights = (q.matmul(k.transpose(1, 2)) * 0.25 + mask).softmax(-1);
        if safe {
            weights = weights.is_nan().select(weights.scalar_like(0), weights);
        }
        weights.matmul(v)
    })
}

fn single(safe: bool) -> Case {
    attention(F32, [ROWS, KEYS, 16, 16], safe)
}

fn half(safe: bool) -> Case {
    attention(F16, [ROWS, KEYS, 24, 20], safe)
}

#[test]
fn any_number_of_rows_and_keys() {
    for (rows, keys) in [(ROWS, KEYS), (3, 0), (0, 5), (1, 1)] {
        attention(F32, [rows, keys, 16, 16], false).check_only(&[TILED, DECODE_IN_PARTS, SPLIT]);
    }
}

#[test]
fn heads_of_any_size() {
    let odd = attention(F32, [35, 70, 19, 9], false);
    odd.check(&[DECODE]);
    odd.check_on_hardware(&[SPLIT]);
    attention(F32, [20, 48, 160, 136], false).check_only(&[TILED]);
    half(false).check_on_hardware(&["attention/half/rows2x16/keys32/step32", DECODE]);
}

#[test]
fn scores_that_keep_rising_shrink_the_sums() {
    let rising = |row: usize, key: usize, _| (key * (row % 3)) as f64 - 40.0;
    single(false).with(3, rising).check_only(&[TILED, DECODE_IN_PARTS, SPLIT]);
    half(true).with(3, rising).check_only(&[HALF]);
}

#[test]
fn special_scores_and_values() {
    let mask = |row, key, x| match (row, key) {
        (0, _) | (1, ..70) | (2, 1..) => f64::NEG_INFINITY,
        (3, 40) => f64::INFINITY,
        (4, 5) => f64::NAN,
        (5, _) | (6, ..70) => f32::MIN.into(),
        _ => x,
    };
    let values = |key, column, x| if (key, column) == (50, 3) { f64::INFINITY } else { x };
    let special = |case: Case| case.with(3, mask).with(2, values);
    special(single(false)).check_only(&["generic", TILED, DECODE_IN_PARTS, SPLIT]);
    special(single(true)).check_only(&["generic", TILED, DECODE, DECODE_IN_PARTS]);
    special(single(true)).check_on_hardware(&[SPLIT]);
    special(half(true)).check_only(&[HALF]);
    special(half(false)).check_on_hardware(&[HALF]);
}

#[test]
fn values_at_either_end_of_the_range_are_averaged_like_any_others() {
    let flat: fn(usize) -> f64 = |_| 0.0;
    let peaked: fn(usize) -> f64 = |key| if key == 700 { 30.0 } else { 0.0 };
    for (size, mask) in [(2_f64.powi(125), flat), (2_f64.powi(-123), peaked)] {
        let case = |size: f64| {
            let case = attention(F32, [5, 1000, 16, 16], false).with(0, |_, _, x| x / 8.0);
            case.with(2, |_, _, x| (x + 4.0) * size).with(3, |_, key, _| mask(key))
        };
        for name in [TILED, DECODE, DECODE_IN_PARTS, SPLIT, "generic"] {
            let [Some(far), Some(near)] = [size, 1.0].map(|size| case(size).result(name)) else {
                continue;
            };
            for (far, near) in far.scalars().zip(near.scalars()) {
                let error = far.to_f64() / size / near.to_f64() - 1.0;
                assert!(error.abs() < 1e-5, "{name}: {far} is not {near} times {size:e}");
            }
        }
    }
}

#[test]
fn split_attention_keeps_the_range_of_f32() {
    let case = || single(false);
    let power = |at: usize| 2_f64.powi(at as i32 * 5 - 40);
    for case in [
        case().with(0, |_, _, x| x * 1e-25).with(1, |_, _, x| x * 1e25).with(2, |_, _, x| x * 1e30),
        case().with(0, |_, depth, x| x * power(depth)).with(1, |_, depth, x| x / power(depth)),
        case().with(1, |key, _, x| if key % KEYS < 32 { x * 1e-4 } else { x }),
        case().with(2, |_, column, x| x * power(column)),
        case().with(2, |key, _, x| x * power(key % KEYS / 4)),
        case()
            .with(2, |key, _, x| if key % KEYS == 9 { 0.0 } else { x })
            .with(3, |_, key, _| if key == 9 { 50.0 } else { 0.0 }),
    ] {
        case.check_only(&[SPLIT]);
    }
}

/// One new token for each of six heads, which share two heads of keys and values.
fn grouped_decode(g: &Graph) -> Value<'_> {
    let cached = |name: &str| {
        let past = g.input(name, F32, shape![2, 1, "past", 16]);
        g.concat(&[past, g.input(&format!("new_{name}"), F32, [2, 1, 1, 16])], 2)
    };
    let scores = g.input("q", F32, [2, 3, 1, 16]).matmul(cached("k").transpose(2, 3));
    scores.softmax(-1).matmul(cached("v"))
}

#[test]
fn grouped_heads_over_a_growing_cache() {
    for past in [0, 63, 300] {
        Case::new(&[("past", past)], grouped_decode).check_only(&[DECODE]);
    }
}
