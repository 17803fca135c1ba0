//! Everyday bugs that plain random values do not show, each beside the kernel that is right.

use pleach::{Dim, ReduceOp, Value, shape};

use crate::*;

fn by_rows(pattern: &Pattern, row: impl Fn(&[f32], &mut [f32]) + Send + Sync + 'static) -> Kernel {
    Kernel::cpu("rows", pattern.clone(), move |call| {
        let (n, x) = (call.size("columns"), call.input::<f32>(0));
        call.output::<f32>(0).chunks_mut(n).zip(x.chunks(n)).for_each(|(y, x)| row(x, y));
    })
}

fn map(x: &[f32], y: &mut [f32], each: impl Fn(f32) -> f32) {
    y.iter_mut().zip(x).for_each(|(y, &x)| *y = each(x));
}

#[test]
fn a_variance_in_one_pass_cancels() {
    let pattern = Pattern::new(|[x]| x.layer_norm(-1, 1e-5)).unwrap();
    let norm = |in_one_pass: bool| {
        by_rows(&pattern, move |x, y| {
            let mean_of = |each: &dyn Fn(f32) -> f32| {
                x.iter().map(|&x| each(x)).sum::<f32>() / x.len() as f32
            };
            let mean = mean_of(&|x| x);
            let variance = match in_one_pass {
                true => mean_of(&|x| x * x) - mean * mean,
                false => mean_of(&|x| (x - mean) * (x - mean)),
            };
            map(x, y, |x| (x - mean) / (variance + 1e-5).sqrt());
        })
    };
    assert_says(&refusal(norm(true)), &["with values near"]);
    engine().adopt(norm(false)).unwrap();
}

#[test]
fn a_maximum_that_starts_at_zero_underflows() {
    let pattern = Pattern::new(|[x]| x.softmax(-1)).unwrap();
    let softmax = |start: f32| {
        by_rows(&pattern, move |x, y| {
            let most = x.iter().fold(start, |a, &b| a.max(b));
            let sum: f32 = x.iter().map(|x| (x - most).exp()).sum();
            map(x, y, |x| (x - most).exp() / sum);
        })
    };
    assert_says(&refusal(softmax(0.0)), &["a domain can rule them out"]);
    engine().adopt(softmax(0.0).domain(0, -20.0..=20.0)).unwrap();
    engine().adopt(softmax(f32::NEG_INFINITY)).unwrap();
}

#[test]
fn ties_and_thresholds_are_tried() {
    let rounds = Pattern::new(|[x]| x.round()).unwrap();
    assert_says(&refusal(by_rows(&rounds, |x, y| map(x, y, f32::round))), &["halves"]);
    engine().adopt(by_rows(&rounds, |x, y| map(x, y, f32::round_ties_even))).unwrap();

    let cuts = Pattern::new(|[x]| x.less(0.3).select(x * 0.0, x)).unwrap();
    let cut = |below: fn(f32) -> bool| {
        by_rows(&cuts, move |x, y| map(x, y, |x| if below(x) { x * 0.0 } else { x }))
    };
    assert_says(&refusal(cut(|x| x <= 0.3)), &["equal to its constants"]);
    engine().adopt(cut(|x| x < 0.3)).unwrap();
}

#[test]
fn a_few_wrong_elements_in_a_large_output_are_found() {
    fn with_neighbour(x: Value<'_>) -> Value<'_> {
        x + x.pad(0, 1, 0, 0.0).slice(0, 0, x.dim(0))
    }
    let g = Graph::new();
    g.output("y", with_neighbour(g.input("x", DType::F32, [300_000])));
    for (chunk, expected) in [(65_537, &[][..]), (usize::MAX, &["stencil"])] {
        let pattern = Pattern::shaped([shape!["n"]], |[x]| [with_neighbour(x)]).unwrap();
        let kernel = Kernel::cpu("stencil", pattern, move |call| {
            for (y, x) in
                call.output::<f32>(0).chunks_mut(chunk).zip(call.input::<f32>(0).chunks(chunk))
            {
                y[0] = x[0];
                y[1..].iter_mut().zip(x.windows(2)).for_each(|(y, x)| *y = x[0] + x[1]);
            }
        });
        let engine = engine();
        engine.adopt(kernel.pinned()).unwrap();
        let program = engine.compile(&g).unwrap();
        program.prepare(&[]).unwrap();
        assert_eq!(serving(&program), expected);
    }
}

#[test]
fn a_right_kernel_passes_where_the_judge_alone_is_too_slow() {
    let histogram = |n: Dim| {
        let g = Graph::new();
        let w = g.input("w", DType::F32, [n]);
        let zeros = w.scalar_like(0).broadcast([4096]);
        g.output("y", zeros.scatter(w.floor().cast(DType::I32), w, Some(ReduceOp::Sum)));
        g
    };
    let pattern = Pattern::from_graph(&histogram("n".into())).unwrap();
    let kernel = Kernel::cpu("histogram", pattern, |call| {
        let (w, y) = (call.input::<f32>(0), call.output::<f32>(0));
        y.fill(0.0);
        w.iter().for_each(|&w| y[w as usize] += w);
    });
    let engine = engine();
    engine.adopt(kernel.domain(0, 0.0..=4095.0).pinned()).unwrap();
    let program = engine.compile(&histogram(1_000_000.into())).unwrap();
    program.prepare(&[]).unwrap();
    assert_eq!(serving(&program), ["histogram"], "{}", program.explain().unwrap());
}

#[test]
fn the_first_live_runs_are_audited() {
    let pattern = Pattern::new(|[x]| x.abs()).unwrap();
    let kernel = by_rows(&pattern, |x, y| map(x, y, |x| if x == -1313.0 { 0.0 } else { x.abs() }));
    let (engine, g) = (engine(), Graph::new());
    engine.adopt(kernel.pinned()).unwrap();
    g.output("y", g.input("x", DType::F32, [100_000]).abs());
    let x = Tensor::from_fn(&[100_000], |i| if i == 54_321 { -1313.0_f32 } else { 1.0 });
    let outputs = engine.compile(&g).unwrap().run([("x", x)]).unwrap();
    assert_eq!(floats(&outputs["y"])[54_321], 1313.0);
    assert_says(engine.kernels()[0].quarantine.as_ref().unwrap(), &["audit"]);
}
