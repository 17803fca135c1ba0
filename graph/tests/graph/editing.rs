//! Walking, calling and editing graphs.

use std::collections::HashSet;

use pleach_graph::reference::evaluate;
use pleach_graph::{DType, Dim, Graph, Operation, Scalar, Sizes, Tensor, shape};

fn parsed(text: &str) -> Graph {
    text.parse().unwrap()
}

/// The elements of all the results, with `n` as the length of the first input.
fn run(g: &Graph, inputs: &[&[f32]]) -> Vec<f64> {
    let inputs: Vec<Tensor> = inputs.iter().map(|input| input.to_vec().into()).collect();
    let sizes = inputs.first().map(|first| ("n", first.len() as i64)).into_iter().collect();
    let results = evaluate(&g.finish().unwrap(), &inputs, &sizes).unwrap();
    results.iter().flat_map(Tensor::scalars).map(Scalar::to_f64).collect()
}

fn input_names(g: &Graph) -> Vec<String> {
    g.inputs().into_iter().map(|(name, _)| name).collect()
}

#[test]
fn a_value_tells_its_op_operands_users_and_origin() {
    let g = Graph::new();
    let (x, w) = (g.input("x", DType::F32, [2]), g.named_constant("w", [1.0_f32, 2.0]));
    let (y, line) = (x * w, line!());
    assert_eq!((y.op(), y.operands(), x.users()), (Operation::Binary("mul"), vec![x, w], vec![y]));
    assert_eq!(y.origin().to_string(), format!("{}:{line}", file!()));
    let z = (y + x).softmax(0);
    assert_eq!(x.users().len(), 2);
    assert_eq!(HashSet::<_>::from_iter(g.values().chain([x])).len(), g.values().count());
    assert_eq!([x, w, y].map(|it| it.name()), [Some("x".into()), Some("w".into()), None]);
    let layer = z.layer().unwrap();
    assert_eq!((layer.name, layer.operands), ("softmax", y.users()));
    assert_eq!(z.operands()[0].layer(), None);
}

#[test]
fn a_call_binds_sizes_and_shares_weights() {
    let scale = parsed("input x: f32[m] constant w = f32[1] {3} output y = mul(x, w)");
    let other = parsed("input x: f32[m] constant w = f32[1] {5} output y = add(x, w)");
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape!["n"]);
    let once = g.call(&scale, [("x", x.pad(0, 0, 1, 1))])["y"];
    let twice = g.call(&scale, [("x", once)])["y"];
    g.output("y", g.call(&other, [("x", twice)])["y"]);
    assert_eq!(twice.shape(), shape![Dim::named("n") + 1]);
    assert_eq!(Vec::from_iter(g.constants().into_iter().map(|(name, _)| name)), ["w", "w.2"]);
    assert_eq!(run(&g, &[&[2.0]]), [23.0, 14.0]);
}

#[test]
fn a_callees_state_is_taken_over_or_threaded_through() {
    let counter = parsed("input x: f32[1] input s: f32[1] output y = s update s = add(s, x)");
    let g = Graph::new();
    let x = g.input("x", DType::F32, [1]);
    let doubled = g.call(&counter, [("x", x), ("s", x)])["s.next"];
    g.output("y", g.call(&counter, [("x", doubled)])["y"]);
    assert_eq!(run(&g, &[&[1.0], &[10.0]]), [10.0, 12.0]);
}

#[test]
fn a_bad_call_names_the_input() {
    let callee = parsed("input a: f32[m] input b: f32[m] output y = add(a, b)");
    let error = |arguments: &[(&str, usize)]| {
        let g = Graph::new();
        let zeros =
            |&(name, size): &(&str, usize)| (name.to_owned(), g.constant(vec![0.0_f32; size]));
        g.output("y", g.call(&callee, arguments.iter().map(zeros))["y"]);
        g.check().unwrap_err().to_string()
    };
    assert!(error(&[("a", 2)]).contains("the input \"b\" (f32[2]) is missing"));
    assert!(error(&[("a", 2), ("b", 3)]).contains("\"b\" must be f32[2], not f32[3]"));
    assert!(error(&[("c", 2)]).contains("there is no input \"c\""));
}

#[test]
fn replacements_may_read_the_old_value_each_other_or_change_places() {
    let g = parsed(
        "input a: f32[1] input b: f32[1] output d = sub(a, b) output y = mul(sub(a, b), 2.0)",
    );
    let [a, b] = ["a", "b"].map(|name| g.find_input(name).unwrap());
    let y = g.find_output("y").unwrap();
    let inputs: &[&[f32]] = &[&[5.0], &[1.0]];
    assert_eq!(run(&g.replace([(a, b), (b, a)]), inputs), [-4.0, -8.0]);
    assert_eq!(run(&g.replace([(y, y + a), (a, a * 10.0)]), inputs), [49.0, 148.0]);
    let fixed = g.replace([(a, g.constant([2.0_f32]))]);
    assert_eq!((input_names(&fixed), run(&fixed, &[&[1.0]])), (vec!["b".into()], vec![1.0, 2.0]));

    let error = |g: Graph| g.check().unwrap_err().to_string();
    assert!(error(g.replace([(a, a.sum_all())])).contains("\"a\" is f32[1], not f32[]"));
    assert!(error(g.replace([(a, b + 1.0), (b, a + 1.0)])).contains("the other's old one"));
    assert_eq!(g.check(), Ok(()));
}

#[test]
fn a_part_keeps_only_what_it_needs() {
    let g = parsed(
        "input x: f32[n] input unused: f32[1] input s: f32[1] input t: f32[1] constant w = f32[] {2}
        output h = exp(x) output y = add(mul(exp(x), w), s) update s = neg(s) update t = neg(t)",
    );
    let y = g.find_output("y").unwrap();
    let part = g.extract(&[("x", y.operands()[0].operands()[0])], &[("out", y)]);
    assert_eq!(input_names(&part), ["x", "s"]);
    assert_eq!(run(&part, &[&[1.0, 2.0], &[10.0]]), [12.0, 14.0, -10.0]);
    assert!(part.find_constant("w").is_some());
}

#[test]
fn edits_tell_the_results_of_a_loop_apart_and_keep_sizes_from_data() {
    let model = Graph::new();
    let x = model.input("x", DType::F32, shape!["n"]);
    let kept = x.compress(0, x.greater(0));
    let (total, sums) =
        model.scan(x.sum_all(), kept, |sum, x| (sum + x * model.named_constant("w", 1.0_f32), sum));
    model.output("y", sums + total);
    let g = Graph::new();
    let once =
        g.call(&model.replace([(total, total * 0.0)]), [("x", g.input("x", DType::F32, ["n"]))]);
    g.output("y", g.call(&model, [("x", once["y"])])["y"]);
    assert_eq!(run(&g, &[&[1.0, -1.0, 2.0]]), [15.0, 17.0]);
    assert_eq!(g.constants().len(), 1);
}

#[test]
fn a_constant_becomes_state_and_a_constant_again() {
    let g = parsed("constant w = f32[1] {3} input x: f32[1] output y = mul(x, w)");
    let w = g.find_constant("w").unwrap();
    assert_eq!(g.constant_to_input("w"), Some([3.0_f32].into()));
    g.update(w, w + 1.0);
    assert_eq!(input_names(&g), ["w", "x"]);
    assert_eq!(run(&g, &[&[4.0], &[2.0]]), [8.0, 5.0]);
    g.set_constant("w", [5.0_f32]);
    assert_eq!(run(&parsed(&g.to_string()), &[&[2.0]]), [10.0]);
    g.set_constant("w", 5.0_f32);
    assert!(g.check().unwrap_err().to_string().contains("\"w\" is f32[1], not f32[]"));
}

#[test]
fn sizes_may_be_left_to_the_builder() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape!["n"]);
    let pairs = x.reshape([-1, 2]);
    assert_eq!(pairs.shape(), shape![Dim::named("n") / 2, 2]);
    g.output("sums", (1 - pairs).sum_axes(&[-1]));
    g.output("last", x.slice(0, -1, 1).mean_all() + g.constant(0.5_f32));
    assert_eq!(run(&g, &[&[1.0, 2.0, 3.0, 4.0]]), [-1.0, -5.0, 4.5]);
    let odd = g.finish().unwrap().verify_sizes(&Sizes::from_iter([("n", 5)])).unwrap_err();
    assert!(odd.to_string().contains("[n] has 5 elements, and [div(n, 2), 2] has 4"), "{odd}");
}

#[test]
fn text_has_argmax_and_transpose() {
    let g =
        parsed("input x: f32[n] output y = argmax(transpose(reshape(x, shape=[2, -1])), axis=1)");
    assert_eq!(run(&g, &[&[1.0, 5.0, 2.0, 3.0]]), [1.0, 0.0]);
}

#[test]
fn a_mistyped_output_of_a_call_is_a_kept_mistake() {
    let (g, callee) = (Graph::new(), "input x: f32[2] output y = neg(x)".parse().unwrap());
    g.output("y", g.call(&callee, [("x", g.zeros(DType::F32, [2]))])["Y"]);
    assert!(g.check().unwrap_err().to_string().contains(r#"no output "Y"; the outputs are ["y"]"#));
}
