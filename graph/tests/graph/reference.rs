//! The reference interpreter against values worked out from each op's definition.

use pleach_graph::reference::{evaluate, evaluate_op};
use pleach_graph::{
    DType, Dag, Graph, GraphError, Op, Scalar, Sizes, Sliding, Tensor, Type, shape,
};

/// The outputs of a graph without inputs, in which `m` and `i` are defined.
fn outputs(lines: &str) -> Result<Vec<Tensor>, GraphError> {
    let text =
        format!("pleach 1\n%m = f32[2, 3] {{1, 2, 3, 4, 5, 6}}\n%i = i32[3] {{1, -2, 1}}\n{lines}");
    let text = text.replace("%m", "%100").replace("%i", "%101");
    evaluate(&text.parse().unwrap(), &[], &Sizes::default())
}

/// Checks that the last of `lines`, `%0 = ...`, gives the literal `expected`.
#[track_caller]
fn gives(lines: &str, expected: &str) {
    let both =
        outputs(&format!("{lines}\n%99 = {expected}\noutput a = %0\noutput b = %99")).unwrap();
    let show =
        |x: &Tensor| (x.ty(), x.scalars().map(|value| value.to_string()).collect::<Vec<_>>());
    assert_eq!(show(&both[0]), show(&both[1]), "{lines}");
}

#[test]
fn views_pick_elements() {
    gives("%0 = permute(%m, order=[1, 0])", "f32[3, 2] {1, 4, 2, 5, 3, 6}");
    gives("%0 = slice(%m, axis=1, start=2, length=2, step=-2)", "f32[2, 2] {3, 1, 6, 4}");
    gives("%0 = broadcast(%i, shape=[2, 3])", "i32[2, 3] {1, -2, 1, 1, -2, 1}");
    gives(
        "%0 = pad(%m, 9.0, axis=1, before=1, after=1)",
        "f32[2, 5] {9, 1, 2, 3, 9, 9, 4, 5, 6, 9}",
    );
    gives(
        "%1 = f32[2, 1] {7, 8}\n%0 = concat(%1, %m, axis=1)",
        "f32[2, 4] {7, 1, 2, 3, 8, 4, 5, 6}",
    );
    gives(
        "%1 = iota(length=7)\n%0 = window(%1, axis=0, size=2, stride=2, dilation=3)",
        "i64[2, 2] {0, 3, 2, 5}",
    );
}

#[test]
fn indices_pick_and_place_elements() {
    gives("%0 = gather(%m, %i, axis=1)", "f32[2, 3] {2, 2, 2, 5, 5, 5}");
    let operands = "%1 = f32[2] {10, 20}\n%2 = f32[3] {1, 2, 3}";
    gives(&format!("{operands}\n%0 = scatter(%1, %i, %2)"), "f32[2] {2, 3}");
    gives(&format!("{operands}\n%0 = scatter(%1, %i, %2, op=sum)"), "f32[2] {12, 24}");
    gives(
        "%1 = f32[2, 1] {7, 8}\n%2 = i64[] {2}\n%0 = update_slice(%m, %1, %2, axis=1)",
        "f32[2, 3] {1, 2, 7, 4, 5, 8}",
    );
}

#[test]
fn an_index_out_of_range_is_an_error() {
    for lines in [
        "%1 = i64[1] {3}\n%0 = gather(%m, %1, axis=1)",
        "%1 = i64[1] {-4}\n%0 = gather(%m, %1, axis=1)",
        "%1 = i64[2] {0, 2}\n%0 = scatter(%m, %1, %m)",
        "%1 = i64[] {1}\n%0 = update_slice(%m, %m, %1, axis=0)",
        "%1 = i64[] {-1}\n%0 = update_slice(%m, %m, %1, axis=0)",
    ] {
        let error = outputs(&format!("{lines}\noutput y = %0")).unwrap_err().to_string();
        assert!(error.contains("out of range") && error.contains("line 5"), "{error}");
    }
}

#[test]
fn elements_combine() {
    gives("%0 = reduce(%m, op=sum, axes=[0])", "f32[1, 3] {5, 7, 9}");
    gives("%0 = reduce(%m, op=product, axes=[0, 1])", "f32[1, 1] {720}");
    gives("%0 = scan(%m, op=sum, axis=1)", "f32[2, 3] {1, 3, 6, 4, 9, 15}");
    gives("%1 = f32[0, 2] {}\n%0 = reduce(%1, op=max, axes=[0])", "f32[1, 2] {-inf, -inf}");
    gives("%1 = f32[3] {1, nan, 2}\n%0 = reduce(%1, op=min, axes=[0])", "f32[1] {nan}");
    gives("%1 = f32[3] {1e8, 1, -1e8}\n%0 = reduce(%1, op=sum, axes=[0])", "f32[1] {1}");
    gives(
        "%1 = f32[2, 3, 1] {1, 0, 1, 0, 2, 0}\n%0 = matmul(%m, %1)",
        "f32[2, 2, 1] {4, 10, 4, 10}",
    );
    gives("%1 = f32[2, 0] {}\n%2 = f32[0, 1] {}\n%0 = matmul(%1, %2)", "f32[2, 1] {0, 0}");
}

#[test]
fn integers_wrap_and_never_trap() {
    let operands = "%1 = i8[4] {-128, 7, -7, -1}\n%2 = i8[4] {-1, 0, 2, -3}";
    for (op, expected) in [
        ("add", "127, 7, -5, -4"),
        ("div", "-128, 0, -3, 0"),
        ("rem", "0, 0, -1, -1"),
        ("pow", "0, 1, 49, -1"),
        ("shl", "0, 7, -28, 0"),
        ("shr", "-1, 7, -2, -1"),
    ] {
        gives(&format!("{operands}\n%0 = {op}(%1, %2)"), &format!("i8[4] {{{expected}}}"));
    }
    gives("%1 = u8[2] {0, 200}\n%0 = not(%1)", "u8[2] {255, 55}");
    gives("%1 = f32[4] {nan, 300, -1, 2.9}\n%0 = cast(%1, to=u8)", "u8[4] {0, 255, 0, 2}");
}

#[test]
fn each_node_rounds_to_its_dtype() {
    gives("%1 = f16[1] {2048}\n%2 = add(%1, 1.0)\n%0 = sub(%2, %1)", "f16[1] {0}");
    gives("%1 = f32[4] {0.5, 1.5, 2.5, -0.5}\n%0 = round(%1)", "f32[4] {0, 2, 2, -0.0}");
}

#[test]
fn a_cast_rounds_once_just_past_a_tie() {
    gives("%1 = f32[2] {1.00390625, 1.0039064}\n%0 = cast(%1, to=bf16)", "bf16[2] {1, 1.0078125}");
    gives("%1 = f64[2] {2049, 2049.00000001}\n%0 = cast(%1, to=f16)", "f16[2] {2048, 2050}");
}

#[test]
fn regions_state_and_names_evaluate() {
    let dag: Dag = "pleach 1
        input x: i64[n]
        %0 = fused(x) {
          input a: i64[n]
          %0 = neg(a)
          %1 = size(of=2 * n)
          %2 = add(a, %1)
          output first = %0
          output second = %2
        }
        %1 = result(%0, position=1)
        output y = %0
        update x = %1"
        .parse()
        .unwrap();
    let sizes = Sizes::from_iter([("n", 2)]);
    let results = evaluate(&dag, &[vec![1_i64, 2].into()], &sizes).unwrap();
    assert_eq!(results, [vec![-1_i64, -2].into(), Tensor::from(vec![5_i64, 6])]);
    let error = evaluate(&dag, &[vec![1_i64].into()], &sizes).unwrap_err().to_string();
    assert!(error.contains("\"x\" must be i64[2], not i64[1]"), "{error}");
}

#[test]
fn a_result_larger_than_memory_is_an_error() {
    let ty = Type::new(DType::F64, [1_i64 << 24, 1 << 24]);
    let error = evaluate_op(&Op::Broadcast(ty.shape.clone()), &[Tensor::scalar(1.0_f64)], &ty);
    assert!(error.unwrap_err().to_string().contains("too large for the memory"));
}

#[test]
fn a_mean_of_integers_is_exact_and_then_truncated() {
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_integer()) {
        let (least, greatest) = dtype.integer_range().unwrap();
        let ends = [least, least + 1, least / 3, 0, 1, greatest / 3, greatest - 1, greatest];
        let element = |i: usize| ends[(i / 3) >> (3 * (i % 3)) & 7];
        let x = Tensor::from_scalars(dtype, &[1, 512, 3], |i| Scalar::Int(element(i)));
        let g = Graph::new();
        let rows = g.input("x", dtype, shape![1, 512, "n"]);
        g.output("mean", rows.mean(-1));
        g.output("pooled", rows.average_pool(&[3], &Sliding::new()));
        let sizes = [("n", 3)].into_iter().collect();
        for means in evaluate(&g.finish().unwrap(), &[x], &sizes).unwrap() {
            for (row, mean) in means.scalars().enumerate() {
                let sum: i128 = (0..3).map(|i| i128::from(element(3 * row + i))).sum();
                assert_eq!(i128::from(mean.to_i64()), sum / 3, "{sum} in {dtype}");
            }
        }
    }
}

#[test]
fn a_scatter_sums_16_bit_floats_in_f32() {
    let operands = "%1 = f16[2] {0, 2048}\n%2 = f16[3] {1, 1, 2}";
    gives(
        &format!("{operands}\n%0 = scatter(%1, i32[3] {{1, -1, 0}}, %2, op=sum)"),
        "f16[2] {2, 2050}",
    );
}

#[test]
fn the_greatest_u64s_are_not_negative() {
    let operands = "%1 = u64[2] {18446744073709551615, 3}\n%2 = u64[2] {2, 9223372036854775809}";
    for (call, expected) in [
        ("div(%1, %2)", "u64[2] {9223372036854775807, 0}"),
        ("shr(%1, %2)", "u64[2] {4611686018427387903, 0}"),
        ("max(%1, %2)", "u64[2] {18446744073709551615, 9223372036854775809}"),
        ("pow(%1, %2)", "u64[2] {1, 3}"),
        ("cast(%1, to=f32)", "f32[2] {1.8446744e19, 3}"),
    ] {
        gives(&format!("{operands}\n%0 = {call}"), expected);
    }
}

#[test]
fn every_16_bit_float_has_its_own_bits() {
    let bits = Tensor::from_fn(&[1 << 16], |i| i as u16);
    for dtype in [DType::F16, DType::BF16] {
        let g = Graph::new();
        let floats = g.constant(bits.clone()).bitcast(dtype);
        g.output("floats", floats);
        g.output("bits", floats.bitcast(DType::U16));
        let results = evaluate(&g.finish().unwrap(), &[], &Default::default()).unwrap();
        let expected = Tensor::from_bytes(dtype, bits.shape(), bits.bytes()).unwrap();
        for (at, float) in expected.scalars().enumerate() {
            if float.to_f64().is_nan() {
                assert!(results[0].get(at).to_f64().is_nan());
            } else {
                assert_eq!(results[0].get(at).to_f64().to_bits(), float.to_f64().to_bits());
                assert_eq!(results[1].get(at), bits.get(at));
            }
        }
    }
}

#[test]
fn sorts_keep_ties_in_order_and_nans_last() {
    let x = "%1 = f32[6] {2, nan, -0.0, inf, 0, 2}";
    for (call, expected) in [
        ("argsort(%1, axis=0)", "i64[6] {2, 4, 0, 5, 3, 1}"),
        ("argsort_descending(%1, axis=0)", "i64[6] {3, 0, 5, 2, 4, 1}"),
        ("sort(%1, axis=0)", "f32[6] {-0.0, 0, 2, 2, inf, nan}"),
        ("top_k(%1, axis=0, count=2)", "f32[2] {inf, 2}"),
        ("sort_descending(%m, axis=0)", "f32[2, 3] {4, 5, 6, 1, 2, 3}"),
        ("arg_top_k(i8[3] {-128, 127, 0}, axis=0, count=3)", "i64[3] {1, 2, 0}"),
    ] {
        gives(&format!("{x}\n%0 = {call}"), expected);
    }
}

#[test]
fn indexing_along_any_axis() {
    for (call, expected) in [
        ("take_along(%m, i8[2, 1] {-1, 0}, axis=1)", "f32[2, 1] {3, 4}"),
        (
            "scatter_along(%m, i8[1, 2] {1, 1}, f32[1, 2] {7, 8}, axis=1, op=sum)",
            "f32[2, 3] {1, 17, 3, 4, 5, 6}",
        ),
        (
            "scatter_slices(%m, i8[1, 1] {2}, f32[2, 1, 1] {7, 8}, axis=1)",
            "f32[2, 3] {1, 2, 7, 4, 5, 8}",
        ),
        ("segment_sum(%m, i32[2] {1, 1}, count=2)", "f32[2, 3] {0, 0, 0, 5, 7, 9}"),
        ("one_hot(%i, count=2, dtype=u8)", "u8[3, 2] {0, 1, 0, 0, 0, 1}"),
        ("stack(%i, neg(%i), axis=-1)", "i32[3, 2] {1, -1, -2, 2, 1, -1}"),
        ("einsum(%m, %m, equation=\"ij,kj->ki\")", "f32[2, 2] {14, 32, 32, 77}"),
    ] {
        gives(&format!("%0 = {call}"), expected);
    }
    assert!(outputs("output y = take_along(%m, i8[2, 1] {3, 0}, axis=1)").is_err());
}

#[test]
fn fourier_transforms_and_their_inverses() {
    let x = "%1 = f32[4] {1, 2, 3, 5}\n%2 = rfft(%1, axis=0)";
    gives(&format!("{x}\n%0 = round(%2)"), "f32[3, 2] {11, 0, -2, 3, -3, 0}");
    gives(&format!("{x}\n%0 = irfft(%2, axis=0, length=4)"), "f32[4] {1, 2, 3, 5}");
    let numbers = "f32[3, 2] {1, 2, 3, 5, 8, 13}";
    gives(&format!("%0 = round(ifft(fft({numbers}, axis=0), axis=-1))"), numbers);
}

/// The numbers are what JAX 0.10 gives for `jax.random.key((7 << 32) + 42)`.
#[test]
fn random_numbers_are_those_of_threefry() {
    let source = "u64[] {30064771114}, u32[] {0}, shape=[4]";
    gives(
        &format!("%0 = random_bits({source})"),
        "u32[4] {1608166506, 2351936236, 3787152164, 3901638075}",
    );
    gives(
        &format!("%0 = uniform({source}, dtype=f32)"),
        "f32[4] {0.37443042, 0.5476028, 0.881765, 0.9084208}",
    );
    let normal = outputs(&format!("output y = normal({source}, dtype=f32)")).unwrap();
    for (got, expected) in
        normal[0].scalars().zip([-0.320_141_8, 0.119_607_1, 1.183_856_4, 1.331_093_3])
    {
        assert!((got.to_f64() - expected).abs() < 3e-6, "{got} is not {expected}");
    }
}

#[test]
fn categories_are_drawn_with_their_chances() {
    let logits = "%1 = broadcast(add(log(f32[4] {0.5, 0, 0.125, 0.375}), 1000), shape=[40000, 4])";
    let drawn = "%2 = categorical(i32[] {1}, i32[] {9}, %1, axis=1)";
    let shares =
        format!("{logits}\n{drawn}\noutput y = mean(one_hot(%2, count=4, dtype=f32), axis=0)");
    for (got, chance) in outputs(&shares).unwrap()[0].scalars().zip([0.5, 0.0, 0.125, 0.375]) {
        assert!((got.to_f64() - chance).abs() <= 0.05 * chance, "{got} is not near {chance}");
    }
}
