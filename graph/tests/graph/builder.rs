//! What the builder and the verifier refuse, and how they say so.

use pleach_graph::{DType, Dag, Dim, Graph, GraphError, MAX_RANK, Random, Sizes, Value, shape};

type Misuse = for<'g> fn(&'g Graph, Value<'g>) -> Value<'g>;

/// The error of a graph whose output is `misuse` of an `f32[4, 8]`.
fn error_of(misuse: Misuse) -> String {
    let g = Graph::new();
    g.output("y", misuse(&g, g.input("x", DType::F32, [4, 8])));
    g.finish().unwrap_err().to_string()
}

#[test]
fn an_error_gives_the_op_the_callers_line_and_the_shapes() {
    let (error, line) = (error_of(|g, x| x.matmul(g.input("w", DType::F32, [7, 2]))), line!());
    let expected = format!("matmul at {}:{line}: inner sizes differ: [4, 8] and [7, 2]", file!());
    assert_eq!(error, expected);
}

#[test]
fn each_misuse_names_its_cause_and_this_file() {
    let misuses: &[(Misuse, &str)] = &[
        (|_, x| x + x.transpose(0, 1), "do not broadcast: [4, 8] and [8, 4]"),
        (|_, x| x * x.cast(DType::F16), "dtypes differ"),
        (|_, x| x.cast(DType::I32).exp(), "not defined on i32"),
        (|_, x| x.cast(DType::U8) + 256, "256 is not a value of u8"),
        (|_, x| x.select(x, x), "not bool"),
        (|_, x| x.bitcast(DType::I64), "f32 and i64 differ in size"),
        (|_, x| x.gather(0, x.cast(DType::U64)), "an index cannot be a u64"),
        (|_, x| x.top_k(1, 9).0, "an axis of size 8 has no first 9 elements"),
        (|_, x| x.sum(0).squeeze(0).sum(0).squeeze(0).sort(0), "has no axis 0"),
        (|g, x| x.take_along(1, g.iota(3)), "[3] are not indices into [4, 8]"),
        (|g, x| x.scatter_slices(1, g.iota(3), x, None), "the updates are [4, 8], not [4, 3]"),
        (|_, x| x.split(1, [3, 4])[0], "[3, 4] do not add up to 8"),
        (|g, x| g.einsum("ij,jk", &[x, x]), "a label stands for both 8 and 4"),
        (|g, _| Random::new(g.size(0), g.size(0)).bits([70_000; 2]), "over 2^31 - 1 positions"),
        (|_, x| x.fft(0), "its last axis must be of size 2"),
        (|g, x| Random::new(x, g.size(0)).bits([2]), "f32[4, 8] is not an integer scalar"),
        (|_, x| x.softmax(2), "[4, 8] has no axis 2"),
        (|_, x| x.layer_norm(-3, 1e-5), "has no axis -3"),
        (|_, x| x.reshape([5, 7]), "different numbers of elements"),
        (|_, x| x.squeeze(0), "is not of size 1"),
        (|_, x| x.permute(&[0, 0]), "is not an order"),
        (|_, x| x.broadcast([2, 8]), "does not broadcast to [2, 8]"),
        (|_, x| x.slice(1, 6, 3), "elements 6 to 8 are out of range"),
        (|_, x| x.strided_slice(1, 0, 3, 0), "the step is 0"),
        (|_, x| x.strided_slice(1, 0, 3, i64::MAX), "out of range"),
        (|_, x| x.pad(0, -1, 0, 0), "negative"),
        (|_, x| x.windows(0, 9, 1, 1), "has a size of -4"),
        (|_, x| x.gather(0, x), "not integers"),
        (|g, x| x.scatter(g.iota(3), x, None), "the updates are [4, 8], not [3, 8]"),
        (|g, x| x.slice(0, 0, 2).update_slice(0, x, g.size(0)), "4 elements do not fit"),
        (|g, x| g.concat(&[x, x.slice(1, 0, 3)], 0), "differ in more than axis 0"),
        (|g, _| g.concat(&[], 0), "no parts"),
        (|g, _| g.input("x", DType::F32, [1]), "\"x\" is taken"),
        (|g, _| g.input("deep", DType::F32, [1; MAX_RANK + 1]), "more than 16 axes"),
        (|g, _| g.input("vast", DType::F32, [i64::MAX, i64::MAX, 0]), "too large"),
        (|_, x| x.pad(0, i64::MAX, i64::MAX, 0), "too large"),
        (|_, x| x.sum_all().quantize_blocks(1).0, "[] has no axis -1"),
    ];
    for &(misuse, cause) in misuses {
        let error = error_of(misuse);
        assert!(error.contains(cause) && error.contains(file!()), "{error}");
    }
}

#[test]
fn the_first_error_is_the_one_that_is_kept() {
    let error = error_of(|_, x| x.squeeze(0).matmul(x).attention(x, x, None).argmax(5));
    assert!(error.starts_with("squeeze"), "{error}");
}

#[test]
fn a_value_of_another_graph_is_refused() {
    let (g, other) = (Graph::new(), Graph::new());
    g.output("y", g.iota(2) + other.iota(2));
    assert!(g.finish().unwrap_err().to_string().contains("belongs to another graph"));
}

#[test]
fn a_graph_needs_results_and_a_value_for_each_name() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape![Dim::named("n") * 2]);
    assert_eq!(g.finish(), Err(GraphError::NoOutputs));
    g.output("y", x);
    assert_eq!(g.finish(), Err(GraphError::UnboundDimension("n".into())));
}

#[test]
fn one_op_cannot_give_a_name_two_values() {
    let dag: Dag = "output y = bind(i64[2] {2, 3}, names=[a, a])".parse().unwrap();
    assert!(dag.verify().unwrap_err().to_string().contains("\"a\" has a value already"));
}

#[test]
fn state_keeps_its_type_and_has_one_update() {
    let error_of = |updates: &str| {
        format!("input s: f32[2]\nt = neg(s)\n{updates}").parse::<Dag>().unwrap_err().to_string()
    };
    assert!(error_of("update s = sum(s, axis=0)").contains("its next value is f32[1]"));
    assert!(error_of("update s = t\nupdate s = s").contains("already has an update"));
    assert!(error_of("update t = s").contains("only state can be updated"));
}

#[test]
fn what_depends_on_names_is_checked_once_they_have_values() {
    let g = Graph::new();
    g.output("y", g.input("x", DType::F32, ["n"]).slice(0, 2, 3));
    let at = |n| g.finish().unwrap().verify_sizes(&Sizes::from_iter([("n", n)]));
    assert_eq!(at(5), Ok(()));
    let error = at(4).unwrap_err().to_string();
    assert!(error.ends_with("out of range for an axis of size 4, with n = 4"), "{error}");
    assert!(at(1 << 50).unwrap_err().to_string().contains("too large"));
}

#[test]
fn regions_nest_only_as_a_fused_node_in_a_later_arm() {
    let region = |kind: &str, inner: &str| match kind {
        "fused" => format!("fused(a) {{ input a: f32[2] output y = {inner} }}"),
        _ => format!("branch(a) {{ arm always {{ input a: f32[2] output y = {inner} }} }}"),
    };
    for (outer, inner, cause) in
        [("branch", "fused", "arm 0 must hold primitives"), ("fused", "branch", "primitives only")]
    {
        let text = format!("input a: f32[2] output y = {}", region(outer, &region(inner, "a")));
        let error = text.parse::<Dag>().unwrap().verify().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn numbers_in_a_select_take_the_dtype_of_the_value_beside_them() {
    let g = Graph::new();
    let x = g.input("x", DType::F16, [4]);
    let negative = x.less(0);
    let dtypes = [negative.select(0, x), negative.select(1, 0), negative.select(1, 0.5)];
    assert_eq!(dtypes.map(Value::dtype), [DType::F16, DType::I64, DType::F32]);
    assert_eq!(g.check(), Ok(()));
}

#[test]
fn inputs_and_outputs_are_listed_in_order() {
    let g = Graph::new();
    let (mut b, a) = (g.input("b", DType::F32, [2]), g.input("a", DType::F32, [3, 1]));
    b -= a / 3_usize;
    g.output("y", b);
    assert_eq!(Vec::from_iter(g.inputs().into_iter().map(|(name, _)| name)), ["b", "a"]);
    assert_eq!(g.outputs()[0].1.shape(), shape![3, 2]);
}

#[test]
fn a_scale_for_each_row_is_not_taken_for_blocks_of_columns() {
    let g = Graph::new();
    let _ = g.zeros(DType::F32, [2, 4]).quantize(g.zeros(DType::F32, [2]), None, DType::I8);
    let error = g.check().unwrap_err().to_string();
    assert!(error.starts_with("quantize") && error.contains("[2] does not broadcast"), "{error}");
}
