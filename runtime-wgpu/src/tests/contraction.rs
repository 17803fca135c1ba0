use pleach_graph::DType::{BF16, F16, F32, I8};
use pleach_graph::{DType, Scalar, Tensor, shape};
use pleach_kernel::Schedule;

use super::harness::{Case, NVIDIA_UNITS, OTHER_UNITS, matrix_units};
use crate::codegen::MatrixUnits;
use crate::codegen::contraction::{Contraction, Cooperative, Method, Thin, Tiled};
use crate::codegen::tiles::{Format, Tile};

const TILED: Contraction = tiled([64, 64, 16], [8, 8, 1], 1);
const SLICED: Contraction = tiled([16, 32, 64], [4, 8, 8], 2);
const THIN: Contraction =
    Contraction { method: Method::Thin(Thin { rows: 2, across: 4, slices: 32 }), parts: 4 };

/// A schedule for given matrix units.
type OnUnits = fn(MatrixUnits) -> Contraction;

const HALF: OnUnits = |units| cooperative(units, Format::Half, [2, 2, 2], [2, 1], 1);
const HALF_IN_PARTS: OnUnits = |units| cooperative(units, Format::Half, [2, 2, 1], [2, 2], 2);
const HALF_BY_THREES: OnUnits = |units| cooperative(units, Format::Half, [3, 6, 3], [3, 2], 1);
const SPLIT: OnUnits = |units| cooperative(units, Format::Split, [2, 2, 2], [2, 2], 1);
const SPLIT_IN_PARTS: OnUnits = |units| cooperative(units, Format::Split, [2, 2, 1], [2, 1], 2);

const SIDE: usize = 40;

const fn tiled([rows, columns, depth]: [u32; 3], threads: [u32; 3], parts: u32) -> Contraction {
    let (tile, [down, across, slices]) = (Tile { rows, columns, depth }, threads);
    Contraction { method: Method::Tiled(Tiled { tile, down, across, slices }), parts }
}

/// Its `tile` counts fragments.
fn cooperative(
    units: MatrixUnits,
    format: Format,
    tile: [u32; 3],
    subgroups: [u32; 2],
    parts: u32,
) -> Contraction {
    let ([rows, columns, depth], [down, across]) =
        (tile.map(|count| count * units.side), subgroups);
    let tile = Tile { rows, columns, depth };
    Contraction { method: Method::Cooperative(Cooperative { format, tile, down, across }), parts }
}

fn product(dtype: DType, rows: usize, depth: usize, columns: usize) -> Case {
    Case::new(&[], |g| {
        g.input("a", dtype, [rows, depth]).matmul(g.input("b", dtype, [depth, columns]))
    })
}

/// The same kernel for any depth.
fn square(dtype: DType, depth: usize) -> Case {
    Case::new(&[("k", depth as i64)], |g| {
        g.input("a", dtype, shape![SIDE, "k"]).matmul(g.input("b", dtype, shape!["k", SIDE]))
    })
}

/// Caches and pinned plans hold them.
#[test]
fn labels() {
    let expected = [
        "contraction/tiled/tile16x32x64/threads4x8x8/parts2",
        "contraction/thin/rows2/threads4x32/parts4",
        "contraction/half/tile32x32x32/subgroups2x1/parts1",
    ];
    let half = HALF(NVIDIA_UNITS);
    assert_eq!([SLICED, THIN, half].map(|own| Schedule::from(own).name), expected);
}

#[test]
fn odd_sizes_with_an_epilogue() {
    let layer = |dtype| {
        Case::new(&[], |g| {
            let y = g.input("x", dtype, [67, 37]).matmul(g.input("w", dtype, [37, 71]));
            (y + g.input("bias", dtype, [71])).relu() + g.input("skip", dtype, [67, 71])
        })
    };
    layer(F32).check_offered().check(&[TILED, SLICED, THIN]).check_on_units(&[SPLIT_IN_PARTS]);
    layer(F16).check_on_units(&[HALF, HALF_BY_THREES]);
}

#[test]
fn subgroups_of_any_size_and_memory_of_scalars() {
    for disguise in OTHER_UNITS {
        let layer = |dtype| {
            let case = Case::new(&[], |g| {
                let y = g.input("x", dtype, [50, 40]).matmul(g.input("w", dtype, [40, 56]));
                y + g.input("skip", dtype, [50, 56])
            });
            case.disguised(disguise)
        };
        layer(F16).check_on_units(&[HALF_BY_THREES]);
        layer(F32).check_on_units(&[SPLIT]);
    }
}

#[test]
fn variations() {
    for dtype in [F32, F16] {
        product(dtype, 267, 200, 264).check_variations();
    }
    product(F32, 2, 600, 136).check_variations();
}

#[test]
fn both_operands_transposed_in_batches() {
    let batches = |dtype| {
        Case::new(&[], |g| {
            let (a, b) = (g.input("a", dtype, [3, 80, 40]), g.input("b", dtype, [3, 72, 80]));
            a.transpose(1, 2).matmul(b.transpose(1, 2))
        })
    };
    batches(F32).check(&[TILED, THIN]);
    batches(F32).check_on_units(&[SPLIT]);
    batches(F16).check_on_units(&[HALF, HALF_IN_PARTS]);
    batches(BF16).check_offered();
}

#[test]
fn named_sizes_may_be_anything() {
    for (rows, depth, columns) in [(33, 70, 45), (1, 1, 1), (5, 0, 3), (0, 4, 4)] {
        let case = Case::new(&[("m", rows), ("k", depth), ("n", columns)], |g| {
            g.input("a", F32, shape!["m", "k"]).matmul(g.input("b", F32, shape!["k", "n"])) + 1.0
        });
        case.check(&[SLICED, THIN]);
        case.check_on_units(&[SPLIT]);
    }
}

#[test]
fn vectors_on_either_side() {
    product(F32, 1, 300, 200).check_offered();
    product(F16, 3, 256, 136).check_offered();
    product(F32, 150, 96, 1).check_offered().check(&[Contraction {
        method: Method::Narrow(Thin { rows: 2, across: 8, slices: 8 }),
        parts: 2,
    }]);
    product(F32, 3, 700, 2).check_offered();
    product(F32, 9, 0, 9).check_offered().check(&[TILED]);
}

#[test]
fn many_small_products() {
    let batch = |[count, rows, depth, columns]: [usize; 4]| {
        Case::new(&[], |g| {
            let a = g.input("a", F32, [count, rows, depth]);
            a.matmul(g.input("b", F32, [count, depth, columns]))
        })
    };
    batch([1, 500, 3, 3]).check_offered();
    batch([1, 300, 7, 5]).check_offered();
    batch([9, 17, 19, 13]).check_offered().check(&[tiled([32, 32, 8], [8, 8, 1], 1)]);
    batch([2, 11, 70, 67]).check_offered().check(&[tiled([16, 64, 32], [4, 16, 2], 1)]);
}

#[test]
fn weights_are_dequantised_on_the_way() {
    for rows in [1, 20] {
        let case = Case::new(&[], |g| {
            let weights = g.input("w", I8, [48, 160]).cast(F32) * g.input("scale", F32, [48, 1]);
            g.input("x", F32, [rows, 160]).matmul(weights.transpose(0, 1))
        });
        case.with(0, |_, _, x| x * 40.0).check_offered();
    }
}

#[test]
fn convolutions() {
    let convolution = |dtype, channels: usize, groups: usize| {
        Case::new(&[], |g| {
            let shared = channels / groups;
            let filters = Tensor::from_scalars(dtype, &[groups, 32, shared, 9], |at| {
                Scalar::Float((at as f64).sin())
            });
            let filters =
                g.constant(filters).permute(&[0, 3, 2, 1]).reshape([groups, 9 * shared, 32]);
            let x = g.input("x", dtype, [9, 7, groups, shared]).pad(0, 1, 1, 0).pad(1, 1, 1, 0);
            let taps = x.windows(1, 3, 1, 1).windows(0, 3, 2, 1).permute(&[4, 0, 2, 1, 3, 5]);
            taps.reshape([groups, 5 * 7, 9 * shared]).matmul(filters)
        })
    };
    convolution(F32, 16, 1).check_offered();
    convolution(F32, 16, 1).check_on_units(&[SPLIT]);
    convolution(F32, 6, 2).check_offered();
    convolution(F16, 16, 1).check_on_units(&[HALF]);
}

#[test]
fn long_sums_of_equal_terms_do_not_drift() {
    let case = product(F32, 4, 40_000, 4).with(0, |_, _, _| 0.1).with(1, |_, _, _| 0.7);
    case.check(&[
        TILED,
        Contraction { method: Method::Thin(Thin { rows: 4, across: 32, slices: 2 }), parts: 1 },
    ]);
}

#[test]
fn special_values_reach_only_their_own_row_and_column() {
    let special = |at: [usize; 2], special: f64| {
        move |row, column, x| if [row, column] == at { special } else { x }
    };
    let case = |dtype| {
        square(dtype, 37)
            .with(0, special([39, 36], f64::INFINITY))
            .with(0, special([3, 0], f64::NAN))
            .with(1, special([36, 39], f64::NEG_INFINITY))
    };
    case(F32).check(&[TILED]).check_on_units(&[SPLIT]);
    case(F16).check_on_units(&[HALF]);
}

#[test]
fn split_products_keep_the_range_of_f32() {
    let case = || square(F32, 96);
    let mut random = fastrand::Rng::with_seed(3);
    let mut scattered = |_, _, x: f64| x * 2_f64.powi(random.i32(-60..60));
    let by_depth = |depth: usize| 2_f64.powi(depth as i32 - 48);
    for case in [
        case().with(0, |_, _, x| x * 1e-30).with(1, |_, _, x| x * 1e35),
        case().with(0, |_, _, x| x * 1e-17).with(1, |_, _, x| x * 1e-17),
        case().with(0, |_, _, x| x * 1e18).with(1, |_, _, x| x * 1e18),
        case().with(0, |row, _, x| x * by_depth(2 * row)),
        case()
            .with(0, |_, depth, x| x * by_depth(depth))
            .with(1, |depth, _, x| x / by_depth(depth)),
        case().with(0, |row, depth, x| if depth < 32 || row == 5 { 0.0 } else { x * 1e-9 }),
        case().with(0, &mut scattered).with(1, &mut scattered),
    ] {
        case.check_on_units(&[SPLIT]);
    }
}

#[test]
fn a_split_sum_starts_anew_whenever_its_terms_outgrow_their_scale() {
    let growing = |_, depth: usize, x: f64| x * 2_f64.powi(depth.max(1).ilog2() as i32 * 8 - 40);
    square(F32, 600).with(0, growing).check_on_units(&[SPLIT]);
}

/// The judge allows a sum its worst case, which would hide a loss of several bits.
#[test]
fn split_products_are_as_accurate_as_plain_ones() {
    let Some(units) = matrix_units() else { return };
    let (size, depth) = (SIDE, 2048);
    for offset in [0.0, 2.0] {
        let case = square(F32, depth).with(0, |_, _, x| x + offset).with(1, |_, _, x| x + offset);
        let [a, b] = [0, 1].map(|input| case.inputs()[input].as_slice::<f32>().unwrap());
        let term = |at: usize, k: usize| {
            f64::from(a[at / size * depth + k]) * f64::from(b[k * size + at % size])
        };
        let error = |schedule: Contraction| {
            let result = case.result(schedule)?;
            let errors = result
                .scalars()
                .enumerate()
                .map(|(at, got)| got.to_f64() - (0..depth).map(|k| term(at, k)).sum::<f64>());
            Some(errors.map(|error| error * error).sum::<f64>().sqrt())
        };
        if let (Some(split), Some(plain)) = (error(SPLIT(units)), error(TILED)) {
            assert!(split <= plain, "the errors are {split:e} and {plain:e}");
        }
    }
}

#[test]
fn reduced_precision_rounds_operands_but_keeps_their_range() {
    let case =
        square(F32, 96).with(0, |_, _, x| (x + 3.0) * 1e20).with(1, |_, _, x| (x + 3.0) * 1e-30);
    let Some(units) = matrix_units() else { return };
    let case = case.disguised(|caps| caps.reduced_precision = true);
    let rounded = case.result(cooperative(units, Format::Scaled, [2, 2, 2], [2, 2], 1));
    if let (Some(rounded), Some(plain)) = (rounded, case.result(TILED)) {
        let errors = rounded
            .scalars()
            .zip(plain.scalars())
            .map(|(a, b)| (a.to_f64() / b.to_f64() - 1.0).abs());
        let worst = errors.max_by(f64::total_cmp).unwrap();
        assert!((1e-6..1e-3).contains(&worst), "the worst relative error is {worst:e}");
    }
}
