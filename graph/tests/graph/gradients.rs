//! Gradients at the places that finite differences cannot judge, and what has none.

use pleach_graph::reference::evaluate;
use pleach_graph::{DType, Graph, Opaque, ReduceOp, Scalar, Sizes, Sliding, Tensor, Value, shape};

type Function = for<'g> fn(Value<'g>) -> Value<'g>;

const INF: f32 = f32::INFINITY;

fn outputs(g: &Graph, inputs: &[Tensor]) -> Vec<Vec<f64>> {
    let results = evaluate(&g.finish().unwrap(), inputs, &Sizes::default()).unwrap();
    results.iter().map(|result| result.scalars().map(Scalar::to_f64).collect()).collect()
}

/// The gradient of the sum of `function` at `x` must be `expected`, as built and after printing.
#[track_caller]
fn assert_slopes(function: Function, x: &[f32], expected: &[f64]) {
    let built = Graph::new();
    built.output("y", function(built.input("x", DType::F32, [x.len()])));
    for g in [built.to_string().parse().unwrap(), built] {
        let loss = g.remove_output("y").unwrap().sum_all();
        g.output("slopes", loss.gradient(g.find_input("x").unwrap()));
        let found = outputs(&g, &[x.to_vec().into()]).remove(0);
        let is_near = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-5 * b.abs() + 1e-30;
        assert!(found.iter().zip(expected).all(is_near), "{found:?}, not {expected:?}");
    }
}

#[test]
fn saturated_activations_have_finite_gradients() {
    let x = [-1e30, -100.0, 0.0, 100.0, 1e30];
    assert_slopes(|x| x.sigmoid(), &x, &[0.0, 0.0, 0.25, 0.0, 0.0]);
    assert_slopes(|x| 1.0 / ((-x).exp() + 1.0), &x, &[0.0, 0.0, 0.25, 0.0, 0.0]);
    assert_slopes(|x| x / (1.0 + (-x).exp()), &x, &[0.0, 0.0, 0.5, 1.0, 1.0]);
    assert_slopes(|x| x.tanh(), &x, &[0.0, 0.0, 1.0, 0.0, 0.0]);
    let ramps: [Function; 4] =
        [|x| x.silu(), |x| x.gelu(), |x| x.gelu_tanh(), |x| x.relu() + (-x.abs()).exp().log1p()];
    ramps.into_iter().for_each(|ramp| assert_slopes(ramp, &x, &[0.0, 0.0, 0.5, 1.0, 1.0]));
    assert_slopes(|x| x.sigmoid().log(), &[-60.0], &[1.0]);
}

#[test]
fn huge_and_masked_logits_have_finite_gradients() {
    assert_slopes(|x| x.log_softmax(0).slice(0, 1, 1), &[1e30, -1e30, -INF], &[-1.0, 1.0, 0.0]);
    assert_slopes(|x| x.softmax(0).log().slice(0, 0, 1), &[1e4, 1e4, -INF], &[0.5, -0.5, 0.0]);
    let entropy: Function = |x| x.softmax(0).greater(0).select(x.softmax(0) * x.log_softmax(0), 0);
    assert_slopes(entropy, &[2.0, -INF], &[0.0, 0.0]);
    let first_row: Function = |x| x.reshape([2, 2]).softmax(1).slice(0, 0, 1).slice(1, 0, 1);
    assert_slopes(first_row, &[0.0, 0.0, -INF, -INF], &[0.25, -0.25, 0.0, 0.0]);
}

#[test]
fn a_query_that_sees_no_key_spoils_no_gradient() {
    let attend: Function = |x| {
        let (x, sees) = (x.unsqueeze(1), x.graph().constant([true, false, false, false]));
        x.attention(x, x, Some(sees.reshape([2, 2])))
    };
    assert_slopes(attend, &[0.5, 2.0], &[1.0, 0.0]);
}

/// A target among its weights keeps attention from being known as such.
#[test]
fn attention_by_blocks_agrees_with_its_primitives() {
    let g = Graph::new();
    let [x, bias] = [("x", shape![2, "n", 3]), ("bias", shape!["n", "n"])]
        .map(|(name, shape)| g.input(name, DType::F64, shape));
    let sees = g.iota("n").less_equal(g.iota("n").unsqueeze(-1));
    let scores = x.matmul(x.slice(0, 0, 1).transpose(1, 2)).tanh() + bias;
    let weights = sees.select(scores, -INF).softmax(-1);
    let loss = (weights * bias.cos()).matmul(x).sin().sum_all();
    let both = [g.gradients(loss, &[x, bias]), g.gradients(loss, &[x, bias, weights])];
    (0..2).for_each(|at| {
        g.output(&format!("error{at}"), (both[0][at] - both[1][at]).abs().max_all())
    });
    assert_eq!(g.values().filter(|value| !value.bodies().is_empty()).count(), 1);
    for n in [0, 1, 5, 300] {
        let inputs =
            [&[2, n, 3][..], &[n, n]].map(|shape| Tensor::from_fn(shape, |i| (i as f64).sin()));
        let errors = evaluate(&g.finish().unwrap(), &inputs, &Sizes::from_iter([("n", n as i64)]));
        assert!(errors.unwrap().iter().all(|error| error.get(0).to_f64() < 1e-12));
    }
}

#[test]
fn a_nan_among_the_logits_is_not_hidden() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, [2]);
    g.output("slopes", x.softmax(0).slice(0, 0, 1).gradient(x));
    assert!(outputs(&g, &[[f32::NAN, 1.0].into()])[0].iter().all(|slope| slope.is_nan()));
}

#[test]
fn the_side_that_is_not_selected_passes_nothing() {
    assert_slopes(
        |x| x.greater(0).select(x.sqrt().tanh() * 0.0 + x.log(), x),
        &[-1.0, 0.0, 4.0],
        &[1.0, 1.0, 0.25],
    );
    assert_slopes(|x| x / (x * x).sum(0).sqrt().maximum(0.5), &[0.0, 0.0], &[2.0, 2.0]);
    assert_slopes(|x| x.pow(0.0) + x.pow(2.0), &[0.0, -3.0], &[0.0, -6.0]);
}

#[test]
fn products_with_zeros_have_exact_gradients() {
    let product: Function = |x| x.reduce(ReduceOp::Product, &[0]);
    assert_slopes(product, &[2.0, 0.0, 3.0], &[0.0, 6.0, 0.0]);
    assert_slopes(product, &[0.0, 0.0, 3.0], &[0.0; 3]);
    assert_slopes(|x| x.scan(ReduceOp::Product, 0), &[2.0, 0.0, 3.0, 0.0], &[1.0, 8.0, 0.0, 0.0]);
    let scattered: Function = |x| {
        let at = x.graph().constant([0, 0]);
        x.slice(0, 0, 1).scatter(at, x.slice(0, 1, 2), Some(ReduceOp::Product))
    };
    assert_slopes(scattered, &[2.0, 0.0, 3.0], &[0.0, 6.0, 0.0]);
}

#[test]
fn ties_go_as_in_pytorch() {
    assert_slopes(|x| x.max(0), &[3.0, 1.0, 3.0], &[0.5, 0.0, 0.5]);
    assert_slopes(|x| x.relu() + x.abs(), &[0.0], &[0.0]);
    assert_slopes(|x| x.maximum(x), &[1.0], &[1.0]);
    assert_slopes(|x| x.scan(ReduceOp::Max, 0), &[1.0, 1.0, 0.0], &[1.0, 2.0, 0.0]);
    let pool: Function = |x| x.reshape([1, 1, 2, 2]).max_pool(&[2, 2], &Sliding::new());
    assert_slopes(pool, &[0.0, 5.0, 5.0, 5.0], &[0.0, 1.0, 0.0, 0.0]);
}

#[test]
fn long_windows_add_up_where_they_overlap() {
    let expected =
        [1.0, 1.0, 2.0, 2.0].into_iter().chain([3.0; 15]).chain([2.0, 2.0, 1.0, 1.0, 0.0]);
    assert_slopes(|x| x.windows(0, 19, 2, 1), &[0.0; 24], &Vec::from_iter(expected));
}

#[test]
fn a_gradient_can_be_stopped_or_replaced() {
    assert_slopes(|x| x * x.stop_gradient(), &[3.0], &[3.0]);
    assert_slopes(|x| x.round().with_gradient(|dy| [(x, dy)]).pow(2), &[1.25], &[2.0]);
    assert_slopes(|x| x.with_gradient(|dy| [(x, -dy)]) * 2.0, &[1.0], &[-2.0]);
}

#[test]
fn an_opaque_op_has_the_gradients_of_its_rule_or_is_named() {
    let exp = Opaque::new(
        "own exp",
        |types| Ok(types[0].clone()),
        |x| Ok((x[0].get(0).to_f64().exp()).into()),
    );
    let g = Graph::new();
    let x = g.input("x", DType::F64, [0; 0]);
    let y = g.opaque(&exp, &[x]);
    let squared = y.with_gradient(|dy| [(x, dy * y)]).pow(2);
    g.output("second", squared.gradient(x).gradient(x));
    assert_eq!(outputs(&g, &[0.0_f64.into()]), [[4.0]]);

    _ = y.gradient(x);
    let error = g.check().unwrap_err().to_string();
    assert!(error.contains(&format!("the opaque op \"own exp\" at {}", file!())), "{error}");
}

#[test]
fn values_inside_a_layer_can_be_targets() {
    let g = Graph::new();
    let x = g.constant([1.0_f32, 1.0]).reshape([2, 1]);
    let weights = x.matmul(x.transpose(0, 1)).softmax(1);
    let loss = weights.matmul(g.constant([2.0_f32, 4.0]).reshape([2, 1])).sum_all();
    let found = g.gradients(loss, &[weights, weights.operands()[0], x]);
    g.output("weights", found[0]);
    g.output("powers", found[1]);
    assert_eq!(outputs(&g, &[]), [[2.0, 4.0, 2.0, 4.0], [-0.5, 0.5, -0.5, 0.5]]);
}

#[test]
fn what_has_no_gradient_is_an_error_that_names_it() {
    let error = |text: &str| {
        format!("input x: f32[2] input n: i32[] {text}").parse::<Graph>().unwrap_err().to_string()
    };
    assert!(error("output y = gradient(x, x)").contains("the loss is f32[2], not a scalar"));
    assert!(error("output y = gradient(sum(x), n)").contains("the input \"n\" is i32[]"));
    assert!(error("output y = gradient(x)").contains("it takes a loss and a value"));
}

#[test]
fn a_gradient_that_passes_a_limit_is_an_error() {
    let ones = "1, ".repeat(14);
    let attention = "matmul(softmax(matmul(x, transpose(x)), axis=-1), x)";
    for (shape, y, limit) in [
        (format!("{ones}4"), "window(x, axis=-1, size=2)", "16 axes"),
        (format!("{ones}1, 4"), "slice(x, axis=-1, start=0, length=2, step=2)", "16 axes"),
        (format!("{ones}600, 2"), attention, "16 axes"),
        ("n".into(), "slice(x, axis=0, start=0, length=n, step=9000000000000000000)", "2^48"),
    ] {
        let text = format!("input x: f32[{shape}] output dx = gradient(sum({y}), x)");
        let error = text.parse::<Graph>().unwrap_err().to_string();
        assert!(error.contains(limit), "{y}: {error}");
    }
}

#[test]
fn text_shares_one_sweep_among_the_gradients_of_a_loss() {
    let text = "input a: f32[] input b: f32[] loss = exp(mul(a, b))
        output da = gradient(loss, a) output db = gradient(loss, b)";
    let g: Graph = text.parse().unwrap();
    assert_eq!(outputs(&g, &[0.0_f32.into(), 3.0_f32.into()]), [[3.0], [0.0]]);
    let loss = g.values().find(|value| value.op() == pleach_graph::Operation::Unary("exp"));
    assert_eq!(loss.unwrap().users().len(), 1);
}
