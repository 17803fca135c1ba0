//! Kernels whose body is another graph.

use std::ops::Neg;

use pleach::{Value, shape};

use crate::*;

fn chain(build: for<'g> fn([Value<'g>; 3]) -> [Value<'g>; 1]) -> Pattern {
    Pattern::shaped([shape!["m", "k"], shape!["k", "n"], shape!["n", "p"]], build).unwrap()
}

/// `(a b) c` as `a (b c)`, which differs where `a` or `c` has an infinity.
fn unbounded_reassociation() -> Kernel {
    let written = chain(|[a, b, c]| [a.matmul(b).matmul(c)]);
    Kernel::rewrite("right first", written, chain(|[a, b, c]| [a.matmul(b.matmul(c))]))
}

fn reassociation() -> Kernel {
    unbounded_reassociation().domain(0, -1e3..=1e3).domain(2, -1e3..=1e3)
}

/// Two such chains in a row, which share scratch memory, and an op after them.
fn chains(k: usize) -> Graph {
    let g = Graph::new();
    let a = g.input("a", DType::F32, shape!["rows", k]);
    let [b, c] = [1, 2].map(|seed| g.constant(values(&[k, k], seed)));
    let [d, e] = [[k, 2 * k], [2 * k, 1]].map(|shape| g.constant(values(&shape, 3)));
    g.output("y", -a.matmul(b).matmul(c).abs().minimum(2.0).matmul(d).matmul(e));
    g
}

fn engines(builder: impl Fn() -> EngineBuilder) -> Vec<Engine> {
    #[cfg(feature = "wgpu")]
    let gpu = gpu_engine(builder());
    #[cfg(not(feature = "wgpu"))]
    let gpu = None;
    [builder().build().unwrap()].into_iter().chain(gpu).collect()
}

#[test]
fn one_rewrite_serves_every_device_and_size_until_it_is_revoked() {
    let plain = engine().compile(&chains(6)).unwrap();
    for engine in engines(builder) {
        let program = engine.compile(&chains(6)).unwrap();
        let id = engine.adopt(reassociation().pinned()).unwrap();
        for rows in [5, 8, 1, 70] {
            let inputs = || [("a", values(&[rows, 6], 0))];
            assert_eq!(program.run(inputs()).unwrap()["y"], plain.run(inputs()).unwrap()["y"]);
            assert_eq!(serving(&program), ["right first"; 2]);
        }
        assert!(engine.kernels()[0].quarantine.is_none());
        engine.revoke(id);
        program.run([("a", values(&[70, 6], 0))]).unwrap();
        assert_eq!(serving(&program), NONE);
    }
}

#[test]
fn a_rewrite_that_differs_only_on_a_lone_infinity_needs_a_domain() {
    assert_says(&refusal(unbounded_reassociation()), &["a domain can rule"]);
    let half_bounded = unbounded_reassociation().domain(0, -1e3..=1e3);
    assert_says(&refusal(half_bounded), &["one infinity in hole 2"]);
}

#[test]
fn a_rewrite_keeps_its_own_constants_and_several_outputs() {
    let shapes = || [shape!["n", 3], shape!["n", 3]];
    let written = Pattern::shaped(shapes(), |[a, b]| [(a + b).abs(), (a + b) * 2.0]).unwrap();
    let replacement = Pattern::shaped(shapes(), |[a, b]| {
        let doubling = Tensor::from_fn(&[3, 3], |i| if i % 4 == 0 { 2.0_f32 } else { 0.0 });
        [(a + b).maximum(-a - b), (a + b).matmul(a.graph().constant(doubling))]
    });
    let domain = |kernel: Kernel, hole| kernel.domain(hole, -9.0..=9.0);
    let kernel =
        [0, 1].into_iter().fold(Kernel::rewrite("k", written, replacement.unwrap()), domain);
    let g = Graph::new();
    let [a, b] = ["a", "b"].map(|name| g.input(name, DType::F32, [4, 3]));
    g.output("size", (a + b).abs());
    g.output("twice", (a + b) * 2.0);
    for engine in engines(builder) {
        engine.adopt(kernel.clone().pinned()).unwrap();
        let (program, x) = (engine.compile(&g).unwrap(), values(&[4, 3], 0));
        let outputs = program.run([("a", &x), ("b", &x)]).unwrap();
        assert_eq!(serving(&program), ["k"]);
        let each = |f: fn(f32) -> f32| Vec::from_iter(floats(&x).iter().copied().map(f));
        assert_eq!(floats(&outputs["size"]), each(|x| 2.0 * x.abs()));
        assert_eq!(floats(&outputs["twice"]), each(|x| 4.0 * x));
    }
}

#[test]
fn a_replacement_passes_a_hole_on_by_a_product_with_one() {
    let bare = Pattern::new(|[x]| x).unwrap_err();
    assert_says(&format!("{bare:?}"), &["computes nothing", "`x * 1`"]);
    let written = Pattern::new(|[x]| x.neg().neg()).unwrap();
    let engine = engine();
    engine
        .adopt(Kernel::rewrite("k", written, Pattern::new(|[x]| x * 1).unwrap()).pinned())
        .unwrap();
    let g = Graph::new();
    g.output("y", g.input("x", DType::F32, [4, 3]).neg().neg());
    let (program, x) = (engine.compile(&g).unwrap(), values(&[4, 3], 0));
    assert_eq!(program.run([("x", &x)]).unwrap()["y"], x);
    assert_eq!(serving(&program), ["k"]);
}

#[test]
fn a_wrong_or_misfitting_rewrite_is_refused_with_the_cause() {
    let of = |replacement| Kernel::rewrite("k", relu_add(), replacement);
    let wrong = Pattern::new(|[a, b]| a.relu() + b.relu()).unwrap();
    assert_says(&refusal(of(wrong)), &["element", "should be"]);
    let short = Pattern::new(|[a]| a.relu()).unwrap();
    assert_says(&refusal(of(short)), &["replacement", "f32[rows, columns], f32[rows, columns]"]);
    let summed = Pattern::new(|[a, b]| (a + b).sum(0)).unwrap();
    assert_says(&refusal(of(summed)), &["replacement", "outputs"]);
    assert_says(&refusal(of(relu_add()).tunable("T", [1])), &["a rewrite"]);
}

#[cfg(feature = "wgpu")]
#[test]
fn a_manifest_holds_a_rewrite_and_needs_no_gpu() {
    const MANIFEST: &str = r#"version = 1
name = "by negation"
pinned = true
pattern = """
input a: f32[n]
input b: f32[n]
output y = relu(add(a, b))
"""
replacement = """
input a: f32[n]
input b: f32[n]
output y = relu(neg(sub(neg(a), b)))
"""
"#;
    let (engine, folder) = (engine(), tempfile::tempdir().unwrap());
    let mut kernels = pleach::KernelFolder::new(&engine, folder.path());
    let mut errors = |text: &str| {
        std::fs::write(folder.path().join("k.toml"), text).unwrap();
        Vec::from_iter(kernels.sync().unwrap().errors.iter().map(ToString::to_string)).concat()
    };
    assert_eq!(errors(MANIFEST), "");
    let program = engine.compile(&graph([4, 8])).unwrap();
    run(&program, &[4, 8]);
    assert_eq!(serving(&program), ["by negation"]);
    assert_says(&errors(&MANIFEST.replace("neg(sub", "nag(sub")), &["`replacement`", "nag"]);
    assert_says(&errors(&format!("wgsl = 'k.toml'\n{MANIFEST}")), &["either `wgsl`"]);
}
