//! What patterns match, and what the rewrite makes of a match.

use std::sync::Arc;

use pleach_fusion::{Binding, Fusion, Offer, Pattern, PatternError, near_misses, rewrite_with};
use pleach_graph::reference::evaluate;
use pleach_graph::{
    Backing, Branch, DType, Dag, DeviceKind, Fused, KernelId, Op, Sizes, Tensor, shape,
};

fn offer(id: u64, pattern: &Pattern) -> Offer {
    let template = pattern.templates()[0].clone();
    Offer {
        id: KernelId(id),
        name: "k".into(),
        device: Some(DeviceKind::Cpu),
        template,
        strided: false,
    }
}

fn branches(dag: &Dag) -> Vec<Arc<Branch>> {
    let branch = |op: &Op| if let Op::Branch(branch) = op { Some(branch.clone()) } else { None };
    dag.nodes().filter_map(|(_, node)| branch(&node.op)).collect()
}

fn adopted(body: &Dag) -> Vec<Arc<Fused>> {
    let adopted = |op: &Op| match op {
        Op::Fused(fused) if fused.backing != Backing::Generated => Some(fused.clone()),
        _ => None,
    };
    body.nodes().filter_map(|(_, node)| adopted(&node.op)).collect()
}

fn run(dag: &Dag) -> Vec<Tensor> {
    let mut sizes = Sizes::default();
    dag.dimension_names().into_iter().for_each(|name| sizes.set(name, 3));
    let input = |(seed, &id): (usize, _)| {
        let shape = dag[id].ty.shape.evaluate(&sizes).unwrap();
        let value = |i| pleach_graph::Scalar::Float(((i * 7 + seed * 3) % 11) as f64 / 4.0 - 0.6);
        Tensor::from_scalars(dag[id].ty.dtype, &shape, value)
    };
    let inputs: Vec<_> = dag.inputs().values().enumerate().map(input).collect();
    evaluate(dag, &inputs, &sizes).unwrap()
}

/// The Branches, once every arm of each is seen to compute what its arm 0 does.
fn rewritten(graph: &str, fusion: Fusion, offers: &[Offer]) -> Vec<Arc<Branch>> {
    let dag: Dag = graph.parse().unwrap();
    let new = rewrite_with(&dag, fusion, &offers.iter().cloned().collect()).unwrap().dag;
    // Every test reads the graph back from its text, which must therefore lose nothing.
    let (text, new) = (new.to_string(), new.to_string().parse::<Dag>().unwrap());
    assert_eq!(new.to_string(), text);
    assert_eq!(run(&new), run(&dag));
    for branch in branches(&new) {
        branch.arms.iter().for_each(|arm| assert_eq!(run(&arm.body), run(&branch.arms[0].body)));
    }
    branches(&new)
}

fn bindings(offer: &Offer, graph: &str) -> Vec<Binding> {
    let offers = std::slice::from_ref(offer);
    rewritten(graph, Fusion::On, offers);
    let branches = rewritten(graph, Fusion::Adopted, offers);
    let nodes = branches.iter().flat_map(|branch| adopted(&branch.arms[1].body));
    nodes.map(|fused| Binding::of(&offer.template, &fused.backing).unwrap()).collect()
}

/// The sizes at each site of `pattern`.
fn sites(pattern: &Pattern, graph: &str) -> Vec<String> {
    bindings(&offer(1, pattern), graph).iter().map(|b| format!("{:?}", b.sizes)).collect()
}

fn absence(pattern: &Pattern, graph: &str) -> String {
    assert_eq!(sites(pattern, graph), [""; 0]);
    let near_miss = near_misses(&graph.parse().unwrap(), &[&pattern.templates()[0]]);
    near_miss.unwrap().remove(0).unwrap().to_string()
}

fn relu_add() -> Pattern {
    Pattern::new(|[a, b]| (a + b).relu()).unwrap()
}

#[test]
fn only_a_match_makes_a_branch() {
    let graph = "input a: f32[4, 8] input b: f32[4, 8] output y = neg(relu(add(a, b)))";
    assert!(rewritten(graph, Fusion::Adopted, &[]).is_empty());
    let [branch] = &rewritten(graph, Fusion::Adopted, &[offer(1, &relu_add())])[..] else {
        panic!("not one Branch");
    };
    assert_eq!(branch.arms.len(), 2);
    assert_eq!(adopted(&branch.arms[1].body).len(), 1);
    assert_eq!(branch.arms[1].gate.device(), Some(DeviceKind::Cpu));
}

#[test]
fn any_rank_and_broadcast_fits() {
    for (a, b, sizes) in [
        ("[5]", "[5]", "[1, 5]"),
        ("[2, 3, 5]", "[5]", "[6, 5]"),
        ("[2, 1, 5]", "[3, 1]", "[6, 5]"),
        ("[n, 2, 5]", "[n, 2, 5]", "[2 * n, 5]"),
    ] {
        let graph = format!("input a: f32{a} input b: f32{b} output y = max(0.0, add(a, b))");
        assert_eq!(sites(&relu_add(), &graph), [sizes]);
    }
}

#[test]
fn spellings_of_one_formula_match() {
    let gelu = Pattern::new(|[x]| x.gelu_tanh()).unwrap();
    let graph = "input x: f32[3, 4]
        inner = mul(add(mul(pow(x, 3.0), 0.044715), x), 0.79788452)
        output y = div(mul(add(tanh(inner), 1.0), x), 2.0)";
    assert_eq!(sites(&gelu, graph), ["[3, 4]"]);
    let other = absence(&gelu, &graph.replace("0.044715", "0.05"));
    assert!(other.contains("line 2") && other.contains("0.05"), "{other}");

    let silu = Pattern::new(|[x]| x.silu()).unwrap();
    assert_eq!(
        sites(&silu, "input x: f32[4] output y = div(x, add(exp(neg(x)), 1.0))"),
        ["[1, 4]"]
    );
}

#[test]
fn a_hole_used_twice_needs_one_value() {
    let pattern = Pattern::new(|[x]| x * x.tanh()).unwrap();
    let graph = "input a: f32[4] input b: f32[4] output y = mul(tanh(a), a)";
    assert_eq!(sites(&pattern, graph).len(), 1);
    assert!(absence(&pattern, &graph.replace("(a)", "(b)")).contains("again"));
}

#[test]
fn scalars_and_sizes_are_captured() {
    let shapes = [shape!["rows", "n"], shape!["n"], shape![]];
    let norm = Pattern::shaped(shapes, |[x, gain, epsilon]| {
        [x / ((x * x).mean(-1) + epsilon).sqrt() * gain]
    });
    let norm = norm.unwrap();
    for n in ["8", "width"] {
        let graph = format!(
            "input x: f32[2, 3, {n}] input g: f32[{n}]
             output y = mul(g, rms_norm(x, axis=-1, epsilon=0.25))"
        );
        assert_eq!(sites(&norm, &graph), [format!("[6, {n}]")]);
    }
    let across =
        "input x: f32[8, 8] input g: f32[8] output y = mul(g, rms_norm(x, axis=0, epsilon=0.25))";
    assert!(absence(&norm, across).contains("other axes"));
}

#[test]
fn a_middle_axis_captures_any_axis() {
    let softmax = Pattern::shaped([shape!["outer", "n", "inner"]], |[x]| [x.softmax(-2)]).unwrap();
    for (axis, sizes) in ["[1, 2, 15]", "[2, 3, 5]", "[6, 5, 1]"].into_iter().enumerate() {
        let graph = format!("input x: f32[2, 3, 5] output y = softmax(x, axis={axis})");
        let found = bindings(&offer(1, &softmax), &graph);
        assert_eq!((format!("{:?}", found[0].sizes).as_str(), found[0].axis), (sizes, axis));
    }
}

#[test]
fn leading_axes_do_not_fold_into_a_scanned_one() {
    let pattern: Pattern =
        "input x: f32[n] output y = scan(x, op=sum, axis=0)".parse::<Pattern>().unwrap();
    assert_eq!(sites(&pattern, "input x: f32[1, 4] output y = scan(x, op=sum, axis=1)"), ["[4]"]);
    absence(&pattern, "input x: f32[3, 4] output y = scan(x, op=sum, axis=1)");
}

#[test]
fn several_outputs_make_one_node() {
    let both = Pattern::shaped([shape!["n"]], |[x]| [x.sin(), x.cos()]).unwrap();
    let graph = "input x: f32[2, 3] output y = add(cos(x), exp(sin(x)))";
    assert_eq!(sites(&both, graph), ["[6]"]);
    absence(&both, "input x: f32[2, 3] output y = add(cos(x), sin(exp(x)))");
}

#[test]
fn a_hole_cannot_wait_for_an_output() {
    let pair = Pattern::shaped([shape!["n"], shape!["n"]], |[a, b]| [a.sin(), a * b]).unwrap();
    let graph = "input x: f32[4] output y = mul(x, exp(sin(x)))";
    assert!(absence(&pair, graph).contains("a hole would need"));
}

#[test]
fn an_interior_value_that_is_used_outside_is_still_computed() {
    let graph =
        "input a: f32[4] input b: f32[4] s = add(a, b) output y = relu(s) output z = exp(s)";
    assert_eq!(sites(&relu_add(), graph), ["[1, 4]"]);
}

#[test]
fn a_match_survives_the_folding_of_weights() {
    let pattern = "input x: f32[m, k] input q: i8[k, n] input scale: f32[n]
        output y = matmul(x, mul(cast(q, to=f32), scale))";
    let graph = "input x: f32[5, 3, 2]
        output y = matmul(x, mul(cast(i8[2, 2] {1, 2, 3, 4}, to=f32), f32[2] {0.5, 2.0}))";
    assert_eq!(sites(&pattern.parse().unwrap(), graph), ["[15, 2, 2]"]);
}

#[test]
fn a_match_across_generated_kernels_competes_with_them() {
    let pattern = "input x: f32[m, k] input w: f32[k, n] output y = matmul(tanh(x), w)";
    let graph = "input x: f32[6, 6] input w: f32[6, 6]
        output y = exp(neg(matmul(tanh(add(matmul(x, w), 1.0)), w)))";
    let offers = [offer(1, &pattern.parse().unwrap())];
    let [branch] = &rewritten(graph, Fusion::On, &offers)[..] else { panic!("not one Branch") };
    let fused = |body: &Dag| body.nodes().filter(|(_, n)| matches!(n.op, Op::Fused(_))).count();
    let counts: Vec<_> =
        branch.arms.iter().map(|a| (fused(&a.body), adopted(&a.body).len())).collect();
    assert_eq!(counts, [(0, 0), (2, 0), (3, 1)]);
}

#[test]
fn overlapping_matches_get_arms_of_their_own() {
    let patterns = [relu_add(), Pattern::new(|[x]| x.relu().exp()).unwrap()];
    let offers = [offer(1, &patterns[0]), offer(2, &patterns[1])];
    let graph = "input a: f32[4] input b: f32[4] output y = exp(relu(add(a, b)))";
    let arms = &rewritten(graph, Fusion::Adopted, &offers)[0].arms;
    assert_eq!(arms.iter().map(|arm| adopted(&arm.body).len()).collect::<Vec<_>>(), [0, 1, 1]);
}

#[test]
fn a_strided_kernel_reads_through_views() {
    let strided = Offer { strided: true, ..offer(1, &relu_add()) };
    let places = |graph| {
        let holes = bindings(&strided, graph).remove(0).holes.into_iter();
        holes.map(|at| format!("{} {:?}", at.offset, at.strides)).collect::<Vec<_>>()
    };
    let views = "input a: f32[4, 6] input b: f32[3, 4]
        output y = relu(add(permute(slice(a, axis=1, start=1, length=3, step=2), order=[1, 0]), b))";
    assert_eq!(places(views), ["1 [2, 6]", "0 [4, 1]"]);
    let bias = "input a: f32[2, 3, 4] input b: f32[4] output y = relu(add(a, b))";
    assert_eq!(places(bias), ["0 [4, 1]", "0 [0, 1]"]);
    // No one stride steps through the rows of this `b`, so it is copied.
    let uneven = "input a: f32[2, 3, 4] input b: f32[3, 4] output y = relu(add(a, b))";
    assert_eq!(places(uneven), ["0 [4, 1]", "0 [4, 1]"]);
}

#[test]
fn a_pattern_stands_for_every_dtype_that_its_ops_accept() {
    let softmax = Pattern::new(|[x]| x.softmax(-1)).unwrap();
    let dtypes: Vec<_> =
        softmax.templates().iter().map(|at| at.holes().next().unwrap().1.dtype).collect();
    assert_eq!(dtypes, [DType::F32, DType::F16, DType::BF16, DType::F64]);
    let half = Offer { template: softmax.templates()[1].clone(), ..offer(1, &softmax) };
    assert_eq!(bindings(&half, "input x: f16[2, 5] output y = softmax(x, axis=1)").len(), 1);
}

#[test]
fn malformed_patterns_are_refused() {
    assert_eq!(Pattern::new(|[a, _]| a.exp()).unwrap_err(), PatternError::UnusedHole("in1".into()));
    assert_eq!(Pattern::new(|[a]| a).unwrap_err(), PatternError::IdleOutput("out0".into()));
    let error = Pattern::new(|[a, b]| a.matmul(b)).unwrap_err().to_string();
    assert!(error.contains("inner sizes differ") && error.contains("patterns.rs"), "{error}");
}

#[test]
fn a_region_matches_its_own_text_once_its_views_have_moved() {
    let graph = "input x: f32[2, 1, 4] output y = sum(mul(reshape(broadcast(x, shape=[2, 3, 4]), \
        shape=[6, 4]), 0.3), axis=-1)";
    let region = &rewritten(graph, Fusion::On, &[])[0].arms[0].body;
    assert_eq!(bindings(&offer(0, &region.to_string().parse().unwrap()), graph).len(), 1);
}

#[test]
fn a_16_bit_scatter_matches_although_its_sums_are_widened() {
    let scatter = |rows: &str, count: &str| {
        format!(
            "input x: f16[{rows}, 3] input at: i32[{count}] input u: f16[{count}, 3]
            output y = scatter(x, at, u, op=sum)"
        )
    };
    assert_eq!(sites(&scatter("rows", "count").parse().unwrap(), &scatter("50", "4")).len(), 1);
}
