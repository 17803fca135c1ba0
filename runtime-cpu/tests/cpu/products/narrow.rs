//! Products of codes and of 16-bit floats, on each unit that the processor has.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Arc;

use pleach_graph::DType::{BF16, F16, F32, I8, I32, U8};
use pleach_graph::reference::Judge;
use pleach_graph::{
    BlockFormat, DType, Dim, Graph, Narrow, NodeId, Op, Scalar, Sizes, Sliding, Tensor, Value,
    shape,
};
use pleach_harness::Subject;
use pleach_kernel::Runtime;
use pleach_runtime_cpu::{CpuOptions, CpuRuntime};

use crate::harness::{Case, Cpu, guarded};

/// Rows, depths and columns, around the edges of tiles, panels, slices and patches.
const SIZES: [[usize; 3]; 6] =
    [[1, 64, 64], [3, 5, 9], [7, 130, 97], [37, 1100, 40], [50, 2304, 130], [300, 24, 200]];

/// Floats from -1 to 1, or any integers, of which many are the type's ends.
fn random(dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_scalars(dtype, shape, |_| match dtype.integer_range() {
        Some((least, greatest)) => {
            Scalar::Int(fastrand::i64(least - 60..greatest + 60).clamp(least, greatest))
        }
        None => Scalar::Float(fastrand::f64() * 2.0 - 1.0),
    })
}

fn constant<'g>(graph: &'g Graph, dtype: DType, shape: &[usize]) -> Value<'g> {
    graph.constant(random(dtype, shape))
}

/// The case for what `build` makes, with `rows` as its one named size.
fn case(rows: usize, build: impl for<'g> FnOnce(&'g Graph) -> Value<'g>) -> Case {
    fastrand::seed(7);
    let graph = Graph::new();
    graph.output("y", build(&graph));
    let (dag, sizes) = (graph.finish().unwrap(), Sizes::from_iter([("rows", rows as i64)]));
    let input = |&id: &NodeId| random(dag[id].ty.dtype, &sizes.shape(&dag[id].ty.shape).unwrap());
    let inputs = dag.inputs().values().map(input).collect();
    Case::with_inputs(dag, sizes, inputs)
}

/// The schedules that any runtime offers.
fn offered(case: &Case) -> BTreeSet<String> {
    let kernel = pleach_fusion::lower(&case.dag).unwrap().kernel;
    let runtimes = Cpu::runtimes().into_iter();
    let schedules = runtimes.flat_map(|runtime| runtime.schedules(&kernel, &case.sizes).unwrap());
    schedules.map(|schedule| schedule.name).collect()
}

/// Holds the schedules of `method` to the judge, each to the same sample if the case is large.
#[track_caller]
fn judge(case: &Case, method: &str, runtimes: Vec<Arc<dyn Runtime>>) {
    let lowered = pleach_fusion::lower(&case.dag).unwrap();
    let is_small = lowered.kernel.work(&case.sizes).unwrap().operations < 3e5;
    for runtime in runtimes {
        let mut judge = Judge::new(&case.dag, &case.inputs, &case.sizes).unwrap();
        if runtime.info().reduced_precision {
            judge.allow_reduced_precision();
        }
        for schedule in runtime.schedules(&lowered.kernel, &case.sizes).unwrap() {
            if schedule.group.ends_with(method) {
                let (results, _) = case.run(&*runtime, &lowered, &schedule);
                let report = if is_small {
                    judge.check(&results)
                } else {
                    judge.check_sampled(&results, 100)
                };
                report
                    .unwrap_or_else(|why| panic!("{why} by {}\n{}", schedule.name, lowered.kernel));
                let is_written = |value: Scalar| !value.to_f64().is_nan();
                assert!(results[0].scalars().all(is_written), "{}", schedule.name);
            }
        }
    }
}

/// Checks the schedules of `method`, which must be on offer.
#[track_caller]
fn check(method: &str, rows: usize, build: impl for<'g> FnOnce(&'g Graph) -> Value<'g>) {
    let case = case(rows, build);
    assert!(offered(&case).contains(&format!("contraction/{method}/portable")), "{}", case.dag);
    judge(&case, method, Cpu::runtimes());
}

/// The matmul beneath the views of a convolution's result.
fn product_in(mut y: Value) -> Value {
    while y.definition().0 != Op::MatMul {
        y = y.definition().1[0];
    }
    y
}

fn centred<'g>(codes: Value<'g>, zero: Value<'g>) -> Value<'g> {
    codes.cast(I32) - zero.cast(I32)
}

#[test]
fn integers_are_summed_exactly() {
    let types = [[U8, I8], [I8, I8], [U8, U8], [I8, U8]];
    for ([rows, depth, columns], [left, right]) in SIZES.into_iter().zip(types.into_iter().cycle())
    {
        check("integers", rows, |g| {
            let x = centred(g.input("x", left, shape!["rows", depth]), g.input("zero", left, [1]));
            x.matmul(centred(constant(g, right, &[depth, columns]), constant(g, right, &[columns])))
        });
    }
}

#[test]
fn bytes_are_read_in_place_with_any_known_zero_point() {
    for (columns, zero) in [(8, 0), (16, 3), (24, 128), (100, 255), (144, 7)] {
        check("integers", 29, |g| {
            let x = g.input("x", U8, shape![2, "rows", 56]).slice(2, 8, 48);
            centred(x, g.scalar(U8, zero)).matmul(constant(g, I8, &[2, 48, columns]).cast(I32))
        });
    }
}

#[test]
fn rows_that_are_read_in_place_may_start_at_any_byte() {
    check("integers", 29, |g| {
        let x = g.input("x", I8, shape!["rows", 67]).slice(1, 1, 64);
        x.cast(I32).matmul(constant(g, U8, &[64, 32]).cast(I32))
    });
}

#[test]
fn unsigned_nibbles_meet_nothing_past_the_depth() {
    check("integers", 29, |g| {
        let weights = constant(g, U8, &[40, 16]).unpack(Narrow::U4);
        g.input("x", I8, shape!["rows", 40]).cast(I32).matmul(weights.cast(I32))
    });
}

#[test]
fn the_greatest_codes_do_not_saturate() {
    for (left, right) in [(255, -128), (255, 127), (-128, -128), (-128, 255)] {
        let filled = |value: i64, shape: &[usize]| {
            Tensor::from_scalars(if value > 127 { U8 } else { I8 }, shape, |_| Scalar::Int(value))
        };
        check("integers", 0, |g| {
            let [x, weights] = [filled(left, &[20, 4096]), filled(right, &[4096, 16])];
            g.constant(x).cast(I32).matmul(g.constant(weights).cast(I32))
        });
    }
}

#[test]
fn both_factors_may_change_from_run_to_run() {
    for rows in [0, 1, 33] {
        check("integers", rows, |g| {
            let x = g.input("x", U8, shape![3, 40, "rows"]);
            let x = centred(x, g.input("zero_of_each_row", U8, [40, 1]));
            x.matmul(g.input("other", I8, shape![3, 70, "rows"]).cast(I32).transpose(1, 2))
        });
    }
    check("integers", 20, |g| {
        g.input("x", I8, shape!["rows", 30]).matmul(g.input("w", I8, [30, 9]))
    });
}

#[test]
fn dequantised_factors_are_multiplied_as_integers() {
    for ([rows, depth, columns], float) in
        SIZES.into_iter().zip([F32, F32, F16].into_iter().cycle())
    {
        check("integers", rows, |g| {
            let (step, zero) = (g.scalar(float, 0.01), Some(g.scalar(U8, 131)));
            let x = g.input("x", U8, shape!["rows", depth]).dequantize(step, zero);
            let weights = constant(g, I8, &[columns, depth]);
            let weights = weights.dequantize(constant(g, float, &[columns, 1]) * 0.01, None);
            let y = x.matmul(weights.transpose(0, 1)) + constant(g, float, &[columns]);
            if depth > 100 { y.relu() } else { y.quantize(step * 9, zero, U8) }
        });
    }
}

#[test]
fn a_sum_that_integers_cannot_hold_stays_in_floats() {
    let long = case(20, |g| {
        let x = g.input("x", U8, shape!["rows", 70_000]).cast(F32);
        x.matmul(constant(g, I8, &[70_000, 8]).cast(F32))
    });
    assert!(offered(&long).iter().all(|name| !name.contains("integers")));
}

#[test]
fn convolutions_are_padded_with_their_zero_point() {
    for (channels, groups, filters, taps, stride) in [
        (3, 1, 20, 7, 2),
        (16, 1, 70, 3, 1),
        (70, 1, 16, 3, 2),
        (24, 1, 8, 1, 1),
        (40, 2, 32, 3, 1),
    ] {
        for is_channels_last in [false, true] {
            check("integers", 9, |g| {
                let x = match is_channels_last {
                    true => g.input("x", U8, shape![2, "rows", 8, channels]).permute(&[0, 3, 1, 2]),
                    false => g.input("x", U8, shape![2, channels, "rows", 8]),
                };
                let x = x.dequantize(g.scalar(F32, 0.1), Some(g.input("zero", U8, [1])));
                let weights = constant(g, I8, &[filters, channels / groups, taps, taps]);
                let weights = weights.dequantize(constant(g, F32, &[filters, 1, 1, 1]), None);
                product_in(x.conv(
                    weights,
                    None,
                    &Sliding::new().stride([stride]).padding([taps / 2]),
                ))
            });
        }
    }
}

#[test]
fn depthwise_convolutions_read_their_codes_in_place() {
    for (channels, dtype, stride, padding) in
        [(9, U8, 1, 1), (24, I8, 2, 1), (64, U8, 1, 0), (150, U8, 2, 2), (123, U8, 1, 1)]
    {
        check("depthwise", 11, |g| {
            let x = g.input("x", dtype, shape![2, "rows", 7, channels]).permute(&[0, 3, 1, 2]);
            let x = x.dequantize(g.scalar(F32, 0.1), Some(g.scalar(dtype, 100)));
            let zeros = Some(constant(g, I8, &[channels, 1, 1, 1])).filter(|_| stride == 2);
            let weights = constant(g, I8, &[channels, 1, 3, 3]);
            let weights = weights.dequantize(constant(g, F32, &[channels, 1, 1, 1]), zeros);
            let y = x.conv(weights, None, &Sliding::new().stride([stride]).padding([padding]));
            y.definition().1[0].relu()
        });
    }
}

/// Rows of floats, or of codes with a scale for each `block`.
fn activations(graph: &Graph, depth: usize, block: Option<usize>) -> Value<'_> {
    let shape = |depth: usize| [Dim::named("rows"), depth.into()];
    let Some(block) = block else { return graph.input("x", F32, shape(depth)) };
    let scales = graph.input("scales", F32, shape(depth / block));
    graph.input("x", I8, shape(depth)).dequantize(scales, None)
}

#[test]
fn blocks_have_scales_and_zero_points_of_their_own() {
    let formats =
        [(4, 32, F32), (4, 16, F16), (8, 32, F16), (2, 64, F32), (4, 128, F32), (2, 24, F16)];
    for (nth, (bits, block, float)) in formats.into_iter().enumerate() {
        for (rows, blocks, columns) in [(1, 40, 70), (5, 3, 20), (45, 18, 100)] {
            for (method, own_block) in [("integers", Some(block)), ("dequantised", None)] {
                check(method, rows, |g| {
                    let bytes = constant(g, U8, &[columns, blocks * block * bits / 8]);
                    let zero = match (nth + rows) % 3 {
                        0 => g.scalar(U8, 3),
                        1 => constant(g, U8, &[columns, blocks]) & ((1 << bits) - 1),
                        _ => constant(g, F32, &[columns, blocks]),
                    };
                    let scales = constant(g, float, &[columns, blocks]).cast(F32);
                    let weights = bytes.unpack_bits(bits, 1).dequantize(scales, Some(zero));
                    activations(g, blocks * block, own_block).matmul(weights.transpose(0, 1))
                });
            }
        }
    }
}

#[test]
fn floats_meet_weights_with_one_scale_for_each_column() {
    for [rows, depth, columns] in SIZES {
        let depth = depth.next_multiple_of(8);
        check("dequantised", rows, |g| {
            let codes = match columns % 2 {
                0 => constant(g, U8, &[depth, columns / 2]).unpack(Narrow::I4),
                _ => constant(g, I8, &[depth, columns]),
            };
            activations(g, depth, None).matmul(codes.dequantize(constant(g, F32, &[columns]), None))
        });
    }
}

#[test]
fn two_bit_weights_meet_activations_with_one_scale() {
    for [rows, depth, columns] in SIZES {
        check("integers", rows, |g| {
            let codes = constant(g, U8, &[columns, depth.div_ceil(4)]).unpack(Narrow::I2);
            let weights = codes.slice(1, 0, depth).cast(I32).transpose(0, 1);
            g.input("x", U8, shape!["rows", depth]).cast(I32).matmul(weights)
        });
    }
}

/// The bytes that the weights of `case` take, as the first schedule packs them.
fn packed_bytes(case: &Case) -> u64 {
    let (runtime, lowered) =
        (crate::harness::runtime(true), pleach_fusion::lower(&case.dag).unwrap());
    let first = runtime.schedules(&lowered.kernel, &case.sizes).unwrap().remove(0);
    let compiled = runtime.compile(&lowered.kernel, &first).unwrap();
    let packed =
        lowered.sources.iter().enumerate().filter(|(input, _)| compiled.packing(*input).is_some());
    let _held =
        Vec::from_iter(packed.map(|(input, &id)| compiled.pack(input, &case.source(id)).unwrap()));
    runtime.memory().in_use
}

#[test]
fn levels_that_are_unevenly_spaced_come_from_a_table() {
    let floats = Narrow::ALL.iter().copied().filter(|narrow| narrow.float_fields().is_some());
    for (narrow, [rows, depth, columns]) in floats.zip(SIZES) {
        let blocks = depth.div_ceil(16);
        for rows in [1, rows + 1] {
            check("dequantised", rows, |g| {
                // These are the bits that leave no kind of float infinite or NaN.
                let shape = [columns, blocks * 2 * narrow.bits()];
                let finite =
                    |_| [fastrand::u8(1..0x7C), fastrand::u8(0x81..0xFC)][fastrand::usize(..2)];
                let levels = g.constant(Tensor::from_fn(&shape, finite)).unpack(narrow);
                let weights = levels.dequantize(constant(g, F32, &[columns, blocks]), None);
                activations(g, 16 * blocks, None).matmul(weights.transpose(0, 1))
            });
        }
    }
    check("dequantised", 5, |g| {
        let codes = constant(g, U8, &[40, 35]).unpack(Narrow::U4);
        let levels = codes.look_up(&std::array::from_fn(|code| (code as f64).sin()), F16);
        g.input("x", F16, shape!["rows", 40]).matmul(levels * constant(g, F16, &[70]))
    });
}

#[test]
fn packed_codes_take_no_more_bits_than_they_came_in() {
    use BlockFormat::{IQ4_NL, MXFP4, Q2_0, Q8_0};
    for (format, bits) in [(Q2_0, 2), (IQ4_NL, 4), (MXFP4, 4), (Q8_0, 8)] {
        for block in [Some(32), None] {
            let case = case(1, |g| {
                let bytes = constant(g, U8, &[64, 1024 / format.elements() * format.bytes()]);
                activations(g, 1024, block).matmul(bytes.dequantize_blocks(format).transpose(0, 1))
            });
            // A scale takes at most one more bit for each weight.
            let each = packed_bytes(&case) * 8 / (64 * 1024);
            assert!((bits..=bits + 1).contains(&each), "{format} takes {each} bits");
        }
    }
}

#[test]
fn every_block_format_is_read_packed() {
    for (nth, &format) in BlockFormat::ALL.iter().enumerate() {
        for (method, block) in [("integers", Some(32)), ("dequantised", None)] {
            check(method, [1, 14][nth % 2], |g| {
                // With bit 6 clear, any two bytes are a finite scale.
                let shape = [9, 512 / format.elements() * format.bytes()];
                let bytes = g.constant(Tensor::from_fn(&shape, |_| fastrand::u8(..) & 0xBF));
                activations(g, 512, block).matmul(bytes.dequantize_blocks(format).transpose(0, 1))
            });
        }
    }
}

fn halves(dtype: DType, [rows, depth, columns]: [usize; 3]) -> Case {
    case(rows, |g| {
        let weights = match rows % 2 {
            0 => g.input("weights", dtype, [columns, depth]).transpose(0, 1),
            _ => constant(g, dtype, &[depth, columns]),
        };
        g.input("x", dtype, shape!["rows", depth]).matmul(weights)
    })
}

#[test]
fn bf16_products_keep_their_sums_in_f32() {
    SIZES.into_iter().for_each(|sizes| judge(&halves(BF16, sizes), "bf16", Cpu::runtimes()));
}

#[test]
fn f16_products_lose_no_bit_of_their_operands() {
    for [rows, depth, columns] in SIZES {
        judge(&halves(F16, [rows + 32, depth, columns]), "/f16", Cpu::runtimes());
    }
    // Each result is one product, so the judge leaves it no room.
    let awkward = pleach_harness::awkward(F16).into_iter().chain([6e-8, 1.001].map(Scalar::Float));
    let all = Vec::from_iter(awkward.cycle().take(40));
    let graph = Graph::new();
    let [x, weights] =
        [[40, 1], [1, 40]].map(|shape| Tensor::from_scalars(F16, &shape, |at| all[at]));
    graph.output("y", graph.input("x", F16, [40, 1]).matmul(graph.constant(weights)));
    let case = Case::with_inputs(graph.finish().unwrap(), Sizes::default(), vec![x]);
    assert!(offered(&case).contains("contraction/f16/portable"));
    case.check();
}

#[test]
fn reduced_precision_rounds_the_operands_of_products_and_convolutions() {
    let reduced = || -> Vec<Arc<dyn Runtime>> {
        let options = |jit| CpuOptions { reduced_precision: true, jit, ..guarded() };
        [true, false].map(|jit| Arc::new(CpuRuntime::new(options(jit)).unwrap()) as _).into()
    };
    for [rows, depth, columns] in SIZES {
        let product =
            case(rows, |g| activations(g, depth, None).matmul(constant(g, F32, &[depth, columns])));
        assert!(offered(&product).iter().all(|name| !name.contains("bf16")));
        judge(&product, "bf16", reduced());
    }
    let convolution = case(9, |g| {
        let x = g.input("x", F32, shape![1, 5, "rows", 8]);
        product_in(x.conv(constant(g, F32, &[20, 5, 3, 3]), None, &Sliding::new().padding([1])))
    });
    judge(&convolution, "bf16", reduced());
}

#[test]
fn quantisation_rounds_ties_to_even_and_saturates() {
    fastrand::seed(7);
    for (dtype, zero) in [(U8, 0), (U8, 131), (I8, 0), (I8, -7), (DType::I16, 5)].repeat(6) {
        let step = (fastrand::f32() * 40.0 - 20.0).exp2();
        let graph = Graph::new();
        let (x, zero) = (graph.input("x", F32, shape!["n"]), Some(graph.scalar(dtype, zero)));
        graph.output("y", x.quantize(graph.scalar(F32, step), zero, dtype));
        let ties = (-300..300).map(|steps| (steps as f32 + 0.5) * step);
        let near = ties.flat_map(|tie| [tie.next_down(), tie, tie.next_up()]);
        let awkward = pleach_harness::awkward(F32).into_iter().map(|value| value.to_f64() as f32);
        let values = Vec::from_iter(near.chain(awkward).chain([f32::MAX, f32::MIN, -f32::NAN]));
        let sizes = Sizes::from_iter([("n", values.len() as i64)]);
        Case::with_inputs(graph.finish().unwrap(), sizes, vec![values.into()]).check();
    }
}

/// It writes past the test harness, which would hide the note.
#[test]
fn the_units_that_this_processor_lacks_are_named() {
    let integers =
        case(40, |g| g.input("x", I8, shape!["rows", 64]).matmul(constant(g, I8, &[64, 64])));
    let cases = [integers, halves(BF16, [40, 64, 64]), halves(F16, [40, 64, 64])];
    let tested = BTreeSet::from_iter(cases.iter().flat_map(offered));
    assert!(tested.contains("contraction/integers/portable"));
    let (units, others): (&[_], &[_]) = match cfg!(target_arch = "aarch64") {
        true => (&["neon", "dotprod", "i8mm"], &[]),
        false => (
            &["avx2", "avx-vnni", "avx512", "avx512-vnni", "amx"],
            &["bf16/avx512", "bf16/amx", "f16/amx"],
        ),
    };
    let names = units.iter().map(|unit| format!("contraction/integers/{unit}"));
    for name in names.chain(others.iter().map(|own| format!("contraction/{own}"))) {
        if !tested.contains(&name) {
            writeln!(std::io::stderr(), "skipped {name}: this processor lacks it").unwrap();
        }
    }
}
