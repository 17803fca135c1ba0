use pleach_fusion::lower;
use pleach_graph::DType::{F16, F32};
use pleach_graph::{DType, Graph, Tensor, Value, shape};
use pleach_harness::Subject;
use pleach_kernel::{Launch, Schedule};

use super::harness::{Case, Limited, NVIDIA_UNITS, OTHER_UNITS, matrix_units};
use crate::codegen::MatrixUnits;
use crate::codegen::attention::{Attention, Cooperative, Decode, Tiled};
use crate::codegen::tiles::Format;

const TILED: Attention =
    Attention::Tiled(Tiled { rows: 32, keys: 32, chunk: 16, down: 8, across: 8 });
const DECODE: Attention = Attention::Decode(Decode { threads: 64, parts: 1 });
const DECODE_IN_PARTS: Attention = Attention::Decode(Decode { threads: 64, parts: 4 });

/// A schedule for given matrix units.
type OnUnits = fn(MatrixUnits) -> Attention;

const HALF: OnUnits = |units| cooperative(units, Format::Half, [1, 2, 2, 1]);
const HALF_BY_THREES: OnUnits = |units| cooperative(units, Format::Half, [3, 2, 4, 2]);
const SPLIT: OnUnits = |units| cooperative(units, Format::Split, [2, 1, 2, 1]);

const ROWS: usize = 37;
const KEYS: usize = 83;

/// Its rows, keys and step count fragments.
fn cooperative(units: MatrixUnits, format: Format, [subgroups, sizes @ ..]: [u32; 4]) -> Attention {
    let [rows, keys, step] = sizes.map(|count| count * units.side);
    let rows = rows.max(4 * units.lanes / units.side);
    Attention::Cooperative(Cooperative { format, subgroups, rows, keys, step })
}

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

/// Caches and pinned plans hold them.
#[test]
fn labels() {
    let expected = [
        "attention/tiled/tile32x32x16/threads8x8",
        "attention/decode/keys64/parts4",
        "attention/split/rows2x16/keys32/step16",
    ];
    let split = SPLIT(NVIDIA_UNITS);
    assert_eq!([TILED, DECODE_IN_PARTS, split].map(|own| Schedule::from(own).name), expected);
}

#[test]
fn any_number_of_rows_and_keys() {
    for (rows, keys) in [(ROWS, KEYS), (3, 0), (0, 5), (1, 1)] {
        attention(F32, [rows, keys, 16, 16], false)
            .check(&[TILED, DECODE_IN_PARTS])
            .check_on_units(&[SPLIT]);
    }
}

#[test]
fn variations() {
    attention(F32, [150, 530, 32, 32], false).check_variations();
    attention(F16, [150, 170, 64, 64], true).check_variations();
    attention(F32, [2, 700, 24, 20], false).check_variations();
}

#[test]
fn heads_of_any_size() {
    let odd = attention(F32, [35, 70, 19, 9], false);
    odd.check_offered().check(&[DECODE]);
    odd.check_on_units(&[SPLIT]);
    attention(F32, [20, 48, 160, 136], false).check(&[TILED]);
    half(false).check(&[DECODE]).check_on_units(&[HALF_BY_THREES]);
}

#[test]
fn scores_that_keep_rising_shrink_the_sums() {
    let rising = |row: usize, key: usize, _| (key * (row % 3)) as f64 - 40.0;
    single(false).with(3, rising).check(&[TILED, DECODE_IN_PARTS]).check_on_units(&[SPLIT]);
    half(true).with(3, rising).check_on_units(&[HALF]);
}

#[test]
fn a_constant_scale_may_wait_for_the_exponential() {
    let case = Case::new(&[], |g| {
        let [q, k, v] = ["q", "k", "v"].map(|name| g.input(name, F16, [KEYS, 16]));
        (q.matmul(k.transpose(0, 1)) * 0.3).softmax(-1).matmul(v)
    });
    case.with(1, |key, _, x| x * key as f64 / 8.0).check_on_units(&[HALF]);
}

#[test]
fn subgroups_of_any_size_and_memory_of_scalars() {
    let rising_and_causal =
        |row, key, _| if key > 2 * row { -6e4 } else { (key * (row % 3)) as f64 };
    for disguise in OTHER_UNITS {
        half(true).with(3, rising_and_causal).disguised(disguise).check_on_units(&[HALF_BY_THREES]);
        single(false).with(3, rising_and_causal).disguised(disguise).check_on_units(&[SPLIT]);
    }
}

/// A band of keys for each row, and `masked` elsewhere.
fn banded(dtype: DType, masked: f64) -> Case {
    let mask = |row: usize, key, x| if (row + 70..row + 90).contains(&key) { x } else { masked };
    attention(dtype, [ROWS, 200, 16, 16], false).with(3, mask)
}

#[test]
fn masked_keys_count_only_where_they_would_have() {
    let at =
        |place, special| move |row, column, x| if [row, column] == place { special } else { x };
    for (dtype, schedule) in [(F16, HALF), (F32, SPLIT)] {
        for case in [
            banded(dtype, f64::NEG_INFINITY),
            banded(dtype, -2000.0),
            banded(dtype, -2000.0).with(1, at([3, 5], 3e4)).with(1, at([395, 1], -3e4)),
            banded(dtype, f64::NEG_INFINITY).with(1, at([199, 0], f64::NAN)),
            banded(dtype, f64::NEG_INFINITY).with(2, at([2, 7], f64::INFINITY)),
            banded(dtype, f64::NEG_INFINITY).with(3, at([5, 170], 1.0)).with(3, at([21, 9], 1.0)),
            banded(dtype, f64::NEG_INFINITY).with(3, at([5, 170], f64::NAN)),
            banded(dtype, -2000.0).with(3, |row, _, x| if row == 9 { -2000.0 } else { x }),
        ] {
            case.check_on_units(&[schedule]);
        }
    }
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
    special(single(false)).check(&[Schedule::generic()]);
    special(single(false)).check(&[TILED, DECODE_IN_PARTS]).check_on_units(&[SPLIT]);
    special(single(true)).check(&[Schedule::generic()]);
    special(single(true)).check(&[TILED, DECODE, DECODE_IN_PARTS]);
    special(single(true)).check_on_units(&[SPLIT]);
    special(half(true)).check_on_units(&[HALF]);
    special(half(false)).check_on_units(&[HALF]);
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
        let tuned = [TILED, DECODE, DECODE_IN_PARTS].into_iter().chain(matrix_units().map(SPLIT));
        for schedule in tuned.map(Schedule::from).chain([Schedule::generic()]) {
            let name = &schedule.name;
            let [Some(far), Some(near)] =
                [size, 1.0].map(|size| case(size).result(schedule.clone()))
            else {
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
        case.check_on_units(&[SPLIT]);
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
        Case::new(&[("past", past)], grouped_decode).check(&[DECODE]);
    }
}

#[test]
fn long_loops_run_to_their_end_or_are_refused() {
    let attention = |keys: i64| {
        let mut case = pleach_harness::Case::<Limited>::new(&[("n", keys)], |g| {
            let [k, v] = ["k", "v"].map(|name| g.input(name, F32, shape!["n", 4]));
            vec![g.input("q", F32, shape![20, 4]).attention(k, v, None)]
        });
        // Only the last value counts, and every key has the same weight.
        let shape = [keys as usize, 4];
        case.inputs[0] = Tensor::from_fn(&shape, |_| 0_f32);
        case.inputs[1] = Tensor::from_fn(&shape, |at| f32::from(at / 4 + 1 == shape[0]));
        case
    };
    let schedule =
        Attention::Tiled(Tiled { rows: 32, keys: 32, chunk: 4, down: 8, across: 8 }).into();
    for (runtime, keys) in Limited::runtimes().iter().flat_map(|it| [(it, 1 << 16), (it, 1 << 19)])
    {
        let case = attention(keys);
        let lowered = lower(&case.dag).unwrap();
        let compiled = runtime.compile(&lowered.kernel, &schedule).unwrap();
        let launch = Launch { compiled: compiled.clone(), inputs: vec![0, 1, 2], outputs: vec![3] };
        if let Err(refusal) = runtime.sequence(&[launch]).unwrap().resize(&case.sizes) {
            assert!(runtime.info().software && keys > 1 << 16, "{refusal}");
            assert!(refusal.to_string().contains("limit of 65535"), "{refusal}");
            continue;
        }
        let (results, _) = case.run_compiled(&**runtime, &lowered, compiled);
        assert_eq!(results[0].get(0).to_f64(), 1.0 / keys as f64);
    }
}
