//! The text form.

use pleach_graph::{DType, Dag, DeviceKind, Dim, Gate, Graph, Tensor, shape};
use proptest::prelude::*;

fn fixture() -> String {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/graph-v1.pleach");
    std::fs::read_to_string(path).unwrap().replace("\r\n", "\n")
}

fn error(text: &str) -> String {
    text.parse::<Dag>().unwrap_err().to_string()
}

#[test]
fn the_first_version_reads_and_prints_unchanged() {
    let dag: Dag = fixture().parse().unwrap();
    dag.verify().unwrap();
    assert_eq!(dag.to_string(), fixture());
}

#[test]
fn line_ends_marks_and_comments_change_nothing() {
    let saved = format!("\u{feff}# saved\r\n\r\n{}", fixture().replace('\n', "\t # note\r\n"));
    assert_eq!(saved.parse::<Dag>(), fixture().parse());
}

#[test]
fn text_by_hand_is_the_graph_that_the_builder_makes() {
    let g = Graph::new();
    let (x, u) = (g.input("x", DType::F32, shape!["n", 8]), g.state("u", DType::F32, shape![]));
    let y = (0.5 * (x + u).gelu()).softmax(-1).layer_norm(-1, 1e-5);
    g.output("y", y);
    g.update(u, u - 1.0);
    let text = "
        input x: f32[n, 8]
        input u: f32
        scaled = mul(0.5, gelu(add(x, u)))
        y = layer_norm(softmax(scaled, axis=-1), axis=-1, epsilon=1e-5)
        output y
        update u = sub(u, 1)";
    assert_eq!(text.parse(), Ok(g.finish().unwrap()));
    assert_eq!(g.to_string().parse(), Ok(g.finish().unwrap()));
    assert_eq!(text.parse::<Graph>().unwrap().to_string(), g.to_string());
}

#[test]
fn pins_are_kept() {
    let graph = Graph::new();
    let x = graph.input("pin", DType::F32, [4]);
    graph.output("y", (x + 1.0).on(DeviceKind::Wgpu).exp().reshape([2, 2]).on(DeviceKind::Cpu));
    let text = graph.to_string();
    assert!(text.ends_with("pin %0 to wgpu\npin %1 to cpu\n"), "{text}");
    assert_eq!(text.parse::<Graph>().unwrap().to_string(), text);
    assert!(error("input x: f32\npin x to tpu").contains("line 2: expected `cpu` or `wgpu`"));
}

#[test]
fn errors_give_the_line_and_the_cause() {
    for (statements, expected) in [
        ("y = add(x, z)", "line 2: \"z\" is undefined"),
        ("output y", "line 2: \"y\" is undefined"),
        ("y = neg(z)\nz = neg(x)", "line 2: \"z\" is used before it is defined, on line 3"),
        ("y = neg(y)", "line 2: there is a cycle"),
        ("%0 = neg(%1)\n%1 = neg(%2)\n%2 = add(x, abs(%0))", "line 2: there is a cycle"),
        ("x = neg(x)", "line 2: \"x\" is defined twice"),
        ("y = rleu(x)", "line 2: rleu: there is no such op"),
        ("y = matmul(x, x)", "line 2: matmul: inner sizes differ: [2, 3] and [2, 3]"),
        ("y = neg(x, axis=1)", "line 2: neg: it has no attribute `axis`"),
        ("y = concat(x, x)", "line 2: concat: it needs `axis=`"),
        ("y = concat(x, x, axis=-3)", "has no axis -3"),
        ("y = add(1, 2)", "nothing gives this number a dtype"),
        ("y = u8[2] {1,\n256}", "line 3: 256 is not a value of u8"),
        ("y = f32[1000000000000] {1}", "1 elements do not fill"),
        ("y = iota(length=99999999999999999999)", "out of range"),
        ("y = neg(x\n\n", "line 2: expected `,` or `)`, found the end of the text"),
        ("output \"y = x", "line 2: a quote is not closed"),
        ("y = fused(x) {\noutput y = x }", "line 3: \"x\" is undefined"),
    ] {
        let error = error(&format!("input x: f32[2, 3]\n{statements}"));
        assert!(error.contains(expected), "{statements}: {error}");
    }
    assert!(error("pleach 2\n\"").contains("version 2 of the text form"));
}

#[test]
fn limits_are_refused_by_name() {
    assert!(error(&format!("y = {}", "neg(".repeat(100_000))).contains("limit of 64"));
    assert!(error(&format!("\n#{}", " ".repeat(2 << 20))).starts_with("line 2: the line is long"));
    let factors: Vec<_> = (0..40).map(|i| format!("(a{i} + b{i})")).collect();
    assert!(error(&format!("input x: f32[{}]", factors.join("*"))).contains("256 symbols"));
    for size in ["4294967296 * 4294967296 - 9223372036854775800", "n - 9223372036854775807 - 1"] {
        assert!(error(&format!("input x: f32[{size}]")).contains("limit of 64 bits"), "{size}");
    }
    "input x: f32[min(n, 9223372036854775807)]".parse::<Dag>().unwrap();
    let sums = Vec::from_iter((0..15).map(|i| format!("a{i} + b{i} + c{i} + d{i}"))).join(", ");
    assert!(error(&format!("input x: f32[{sums}]")).contains("4096 terms"));
    let reshape = format!("input x: f32[n]\ny = reshape(x, shape=[-1, {sums}])");
    assert!(error(&reshape).contains("4096 terms"));
}

#[test]
fn a_division_that_would_not_end_stays_a_quotient() {
    let quotient = format!("div({}, a + b + c + d + e + f)", ["a"; 40].join(" * "));
    let dag: Dag = format!("input x: f32[{quotient}]").parse().unwrap();
    assert!(dag.to_string().contains(&quotient));
}

#[test]
fn the_body_of_a_region_is_held_to_the_rules_of_any_body() {
    let fault = |lines: &str| {
        let text = format!("input x: f32[2]\noutput y = fused(x) {{\ninput a: f32[2]\n{lines}\n}}");
        text.parse::<Dag>().unwrap().verify().unwrap_err().to_string()
    };
    assert!(fault("output b = add(a, cast(size(of=k), to=f32))").contains("\"k\""));
    assert!(fault("output b = neg(a)\nupdate a = abs(a)").contains("no state"));
}

#[test]
fn a_long_chain_needs_no_stack() {
    let g = Graph::new();
    g.output("y", (0..50_000).fold(g.input("x", DType::F32, [4]), |x, _| x + 1.0));
    assert!(g.to_string().parse() == Ok(g.finish().unwrap()));
}

#[test]
fn abridged_text_leaves_out_large_constants_only() {
    let text = fixture().parse::<Dag>().unwrap().abridged().to_string();
    assert!(text.contains("%0 = f32[4, 3] {...}\n%1 = f16[2] {0.33325195, 0x7c01}"), "{text}");
    assert!(error(&text).contains("left out"));
}

#[test]
fn dimensions_and_gates_parse_alone() {
    let past = Dim::named("past length");
    let dim = ((&past + 1) * "div" - 7).floor_div(2).at_most(-past);
    assert_eq!(dim.to_string().parse(), Ok(dim));
    assert_eq!("2 * (n + 1) - n".parse(), Ok(Dim::named("n") + 2));
    let gate = Gate::dtype(DType::F16).inner_multiple_of(8);
    assert_eq!("dtype(f16) and multiple_of(0, -1, 8)".parse(), Ok(gate));
    assert!("always or".parse::<Gate>().is_err());
}

proptest! {
    #[test]
    fn constants_and_names_keep_every_bit(
        dtype in prop::sample::select(DType::ALL),
        mut bytes in prop::collection::vec(prop_oneof![any::<u8>(), Just(0xff), Just(0)], 160),
        name in prop::collection::vec(any::<char>(), 0..6).prop_map(String::from_iter),
    ) {
        if dtype == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte &= 1);
        }
        let g = Graph::new();
        let tensor = |shape: &[usize], bytes| Tensor::from_bytes(dtype, shape, bytes).unwrap();
        let x = g.input(&name, dtype, [name.as_str()]);
        g.output(&name, x.maximum(g.constant(tensor(&[], &bytes[..dtype.size()]))));
        g.output("all the bits", g.constant(tensor(&[160 / dtype.size()], &bytes)));
        prop_assert_eq!(g.to_string().parse(), Ok(g.finish().unwrap()));
    }

    #[test]
    fn damaged_text_is_refused_or_reads_back(cut in 0..2000_usize, length in 0..12_usize, new in "[ -~]{0,3}") {
        let mut chars: Vec<_> = fixture().chars().collect();
        chars.splice(cut..cut + length, new.chars());
        if let Ok(dag) = String::from_iter(chars).parse::<Dag>() {
            prop_assert_eq!(dag.to_string().parse(), Ok(dag));
        }
    }
}
