//! The judge passes what the numerical freedoms allow, and nothing else.

use pleach_graph::ReduceOp::Sum;
use pleach_graph::reference::{Judge, JudgeError, Verdict, evaluate};
use pleach_graph::{DType, Dag, Graph, Scalar, Sizes, Tensor, Value, shape};

/// Numbers from -1 to 1 that depend on `seed`.
fn noise(seed: u64, shape: &[usize]) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed);
    Tensor::from_fn(shape, |_| 2.0 * random.f32() - 1.0)
}

fn graph<const N: usize>(
    inputs: &[Tensor; N],
    build: impl for<'g> Fn([Value<'g>; N]) -> Value<'g>,
) -> Dag {
    let g = Graph::new();
    let input = |i: usize| g.input(&format!("x{i}"), inputs[i].dtype(), inputs[i].shape());
    g.output("y", build(std::array::from_fn(input)));
    g.finish().unwrap()
}

fn judge<const N: usize>(
    inputs: &[Tensor; N],
    build: impl for<'g> Fn([Value<'g>; N]) -> Value<'g>,
) -> Judge {
    Judge::new(&graph(inputs, build), inputs, &Sizes::default()).unwrap()
}

fn scalars<const N: usize>(values: [f32; N]) -> [Tensor; N] {
    values.map(Tensor::scalar)
}

fn verdict(judge: &mut Judge, position: usize, got: f32) -> Verdict {
    judge.verdict(0, position, Scalar::Float(got.into())).unwrap()
}

fn refuses(judge: &mut Judge, got: f32) -> bool {
    matches!(verdict(judge, 0, got), Verdict::Mismatch(_))
}

#[test]
fn a_gradient_of_the_users_own_leaves_the_value_as_it_is() {
    let mut judge = judge(&scalars([1.25]), |[x]| x.round().with_gradient(|dy| [(x, dy)]));
    assert!(!refuses(&mut judge, 1.0) && refuses(&mut judge, 1.25));
}

#[test]
fn a_tiny_addend_may_break_the_tie_of_a_fused_product() {
    let mut judge = judge(&scalars([3.0, 1e30, -0.5]), |[a, b, c]| a * b + c);
    let fused = 3.0_f32.mul_add(1e30, -0.5);
    assert_ne!(fused, 3.0 * 1e30);
    assert!(!refuses(&mut judge, fused) && !refuses(&mut judge, 3.0 * 1e30));
    assert!(refuses(&mut judge, fused.next_down()));
}

#[test]
fn it_agrees_with_the_interpreter_on_every_primitive() {
    let dag: Dag = "pleach 1
        input x: f32[4, 6]
        %0 = i32[3] {3, -4, 3}
        %1 = gather(x, %0, axis=0)
        %2 = exp(%1)
        %3 = scatter(x, %0, %2, op=sum)
        %4 = scan(%3, op=sum, axis=1)
        %5 = pad(%4, 2.0, axis=1, before=1, after=2)
        %6 = window(%5, axis=1, size=2, stride=3, dilation=2)
        %7 = reduce(%6, op=product, axes=[2])
        %8 = reshape(%7, shape=[3, 4])
        %9 = slice(x, axis=1, start=5, length=3, step=-2)
        %10 = matmul(%8, %9)
        %11 = permute(%10, order=[1, 0])
        %12 = concat(%11, %1, axis=1)
        %13 = i64[] {2}
        %14 = update_slice(%12, %8, %13, axis=1)
        %15 = iota(length=9)
        %16 = cast(%15, to=f32)
        %17 = lt(%14, %16)
        %18 = select(%17, %14, %16)
        output y = %18
        output z = %14
        update x = %3"
        .parse()
        .unwrap();
    let (inputs, sizes) = ([noise(0, &[4, 6])], Sizes::default());
    let results = evaluate(&dag, &inputs, &sizes).unwrap();
    let mut judge = Judge::new(&dag, &inputs, &sizes).unwrap();
    for (output, result) in results.iter().enumerate() {
        for (position, value) in result.scalars().enumerate() {
            assert_eq!(judge.expected(output, position).unwrap().unwrap().value, value);
        }
    }
    assert_eq!(judge.check(&results).unwrap().matched, 27 + 27 + 24);
    assert!(matches!(judge.check(&results[1..]), Err(JudgeError::Types { .. })));
}

#[test]
fn a_long_sum_may_be_serial_but_may_not_drop_a_term() {
    let inputs = [noise(1, &[1, 4096]), noise(2, &[4096, 50])];
    let mut judge = judge(&inputs, |[a, b]| a.matmul(b));
    let [a, b] = inputs.each_ref().map(|x| x.as_slice::<f32>().unwrap());
    let dots = |depth: usize| {
        [Tensor::from_fn(&[1, 50], |j| (0..depth).map(|k| a[k] * b[k * 50 + j]).sum::<f32>())]
    };
    assert_eq!(judge.check(&dots(4096)).unwrap().matched, 50);
    let Err(JudgeError::Mismatch(mismatch)) = judge.check_sampled(&dots(4095), 6) else { panic!() };
    assert_eq!((&*mismatch.name, mismatch.element.len()), ("y", 2));
}

#[test]
fn a_sample_finds_a_skipped_tail_on_any_axis() {
    let inputs = [noise(3, &[5, 33, 17])];
    let mut judge = judge(&inputs, |[x]| -x);
    let x = inputs[0].as_slice::<f32>().unwrap();
    for is_skipped in [|i| i % 17 == 16, |i| i / 17 % 33 == 32, |i: usize| i / (17 * 33) == 4] {
        let result = Tensor::from_fn(&[5, 33, 17], |i| if is_skipped(i) { 0.0 } else { -x[i] });
        assert!(judge.check_sampled(&[result], 8).is_err());
    }
}

#[test]
fn a_product_may_be_fused_but_a_sum_may_not_be_regrouped() {
    let a = 1.0 + f32::EPSILON;
    let mut fused = judge(&scalars([a, -a * a]), |[a, c]| a * a + c);
    assert!(!refuses(&mut fused, 0.0) && !refuses(&mut fused, a.mul_add(a, -a * a)));
    let mut absorbed = judge(&scalars([0.1, 1e8]), |[x, c]| (x + c) - c);
    assert!(!refuses(&mut absorbed, 0.0) && refuses(&mut absorbed, 0.1));
}

#[test]
fn a_cast_rounds_but_an_intermediate_need_not() {
    let mut cast = judge(&scalars([2049.0]), |[x]| x.cast(DType::F16).cast(DType::F32));
    assert!(!refuses(&mut cast, 2048.0) && refuses(&mut cast, 2049.0));
    let mut kept = judge(&scalars([2048.0]), |[x]| (x.cast(DType::F16) + 1.0).cast(DType::F32));
    assert!(!refuses(&mut kept, 2048.0) && !refuses(&mut kept, 2049.0));
}

#[test]
fn special_values_must_match() {
    let mut nan = judge(&scalars([f32::NAN]), |[x]| x.relu());
    assert!(verdict(&mut nan, 0, f32::NAN) == Verdict::Match && refuses(&mut nan, 0.0));
    let mut infinite = judge(&scalars([100.0]), |[x]| x.exp());
    assert!(!refuses(&mut infinite, f32::INFINITY) && refuses(&mut infinite, f32::MAX));
    assert!(!infinite.check(&scalars([f32::INFINITY])).unwrap().is_conclusive());
    let mut subnormal = judge(&scalars([1e-40]), |[x]| x * 1e30);
    assert!(!refuses(&mut subnormal, 0.0) && !refuses(&mut subnormal, 1e-40 * 1e30));
}

#[test]
fn a_tie_may_go_either_way_and_is_no_pass() {
    for (x, is_tie) in [(0.0, true), (0.1, false)] {
        let mut judge = judge(&scalars([x]), |[x]| x.exp().greater(1.0).cast(DType::F32));
        assert_eq!(verdict(&mut judge, 0, 1.0) == Verdict::IllConditioned, is_tie);
        assert_eq!(refuses(&mut judge, 0.0), !is_tie);
        assert!(refuses(&mut judge, 2.0));
    }
}

#[test]
fn what_reaches_a_floor_has_no_freedom() {
    let mut quotient = judge(&scalars([47.0]), |[x]| (x / 47.0 + 1.0).floor());
    assert!(verdict(&mut quotient, 0, 2.0) == Verdict::Match && refuses(&mut quotient, 1.0));
    let mut root = judge(&scalars([49.0]), |[x]| x.sqrt().floor());
    assert!(verdict(&mut root, 0, 7.0) == Verdict::Match && refuses(&mut root, 6.0));
    let mut product = judge(&scalars([10.0]), |[x]| (x * 0.1 - 1.0).ceil());
    assert!(verdict(&mut product, 0, 0.0) == Verdict::Match && refuses(&mut product, 1.0));
    let mut half =
        judge(&scalars([2048.0]), |[x]| ((x.cast(DType::F16) + 1.0) % 2.0).cast(DType::F32));
    assert!(verdict(&mut half, 0, 0.0) == Verdict::Match && refuses(&mut half, 1.0));
}

#[test]
fn a_value_less_its_own_maximum_is_zero() {
    let mut judge =
        judge(&[Tensor::from_fn(&[2], |i| 0.3 - i as f32)], |[x]| (x * 1e10).softmax(0));
    assert!(verdict(&mut judge, 0, 1.0) == Verdict::Match && refuses(&mut judge, f32::NAN));
}

#[test]
fn tolerance_widens_the_range() {
    let mut judge = judge(&scalars([1.0]), |[x]| x + x);
    assert!(refuses(&mut judge, 2.000001));
    judge.set_tolerance(8.0);
    assert!(!refuses(&mut judge, 2.000001) && refuses(&mut judge, 2.001));
}

#[test]
fn long_attention_is_judged_on_a_small_budget() {
    let inputs = [1, 2, 3].map(|seed| noise(seed, &[2, 4096, 64]));
    let mut judge = judge(&inputs, |[q, k, v]| q.attention(k, v, None));
    judge.set_budget(1000);
    assert_eq!(verdict(&mut judge, 0, 0.0), Verdict::OutOfBudget);
    judge.set_budget(100_000_000);
    for position in judge.sample(0, 36) {
        let value = judge.expected(0, position).unwrap().unwrap().value.to_f64() as f32;
        assert_eq!(verdict(&mut judge, position, value), Verdict::Match);
        assert!(matches!(verdict(&mut judge, position, value + 2e-4), Verdict::Mismatch(_)));
    }
}

#[test]
fn a_deep_graph_needs_no_deep_stack() {
    let inputs = [Tensor::from(vec![1_i32, 2])];
    let step = |x| -Value::reshape(x, shape![2]).flip(0) + 1;
    let g = Graph::new();
    g.output("y", (0..30_000).fold(g.input("x", DType::I32, [2]), |x, _| step(x)));
    let mut judge = Judge::new(&g.finish().unwrap(), &inputs, &Sizes::default()).unwrap();
    assert_eq!(judge.check(&inputs).unwrap().matched, 2);
}

#[test]
fn a_product_may_fuse_through_a_sum_of_one_term() {
    let (a, c) = (1.000_123_4_f32, -1.000_246_8_f32);
    let inputs = [a, c].map(|number| Tensor::from(vec![number]));
    let mut judge = judge(&inputs, |[a, c]| (a * a).sum(0) + c);
    assert_ne!(a.mul_add(a, c), a * a + c);
    assert!(!refuses(&mut judge, a.mul_add(a, c)) && !refuses(&mut judge, a * a + c));
}

#[test]
fn a_long_scan_is_gone_through_once_in_any_order() {
    const LENGTH: usize = 100_000;
    let mut judge = judge(&[Tensor::from(vec![1_i32; LENGTH])], |[x]| (x + 1).scan(Sum, 0).flip(0));
    judge.set_budget(250 * LENGTH as u64);
    let expected = Tensor::from_fn(&[LENGTH], |i| 2 * (LENGTH - i) as i32);
    assert_eq!(judge.check(&[expected]).unwrap().matched, LENGTH);
}

#[test]
fn a_reduction_past_the_budget_is_given_up_at_once() {
    let mut judge = judge(&[noise(0, &[100_000])], |[x]| (x.exp() * x).sum(0));
    judge.set_budget(5_000_000);
    assert!(verdict(&mut judge, 0, 0.0) == Verdict::OutOfBudget && judge.work() < 1000);
}
