//! What patterns and CPU kernels can say.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pleach::{Gate, Opaque, f16, shape};

use crate::*;

/// Checks that `kernel` runs in `graph`, and gives the same as the generated kernels do.
fn assert_serves(kernel: Kernel, graph: &Graph, inputs: &[(&str, Tensor)]) -> Program {
    let engine = builder().fusion(Fusion::On).build().unwrap();
    let program = engine.compile(graph).unwrap();
    let expected = program.run(inputs.to_vec()).unwrap();
    let name = kernel.name().to_owned();
    engine.adopt(kernel.pinned().audit(1)).unwrap();
    let got = program.run(inputs.to_vec()).unwrap();
    assert_eq!(serving(&program), [name], "{}", program.explain().unwrap());
    for (output, _) in program.outputs() {
        for (a, b) in expected[output].scalars().zip(got[output].scalars()) {
            assert!((a.to_f64() - b.to_f64()).abs() < 1e-5, "{output}: {a} and {b}");
        }
    }
    program
}

#[test]
fn a_broadcast_operand_is_copied_or_read_through_strides() {
    let g: Graph =
        "input a: f32[n, 3, 5] input b: f32[5] output y = relu(add(a, b))".parse().unwrap();
    let inputs = [("a", values(&[2, 3, 5], 0)), ("b", values(&[5], 1))];
    let copied = assert_serves(relu_add_kernel("contiguous", || {}), &g, &inputs);
    assert_eq!(copied.explain().unwrap().kernels().count(), 2);

    let strided = Kernel::cpu("strided", relu_add(), |call| {
        let at = |input, row: usize, column: usize| {
            call.input::<f32>(input)[row * call.strides(input)[0] + column * call.strides(input)[1]]
        };
        let rows = call.output::<f32>(0).chunks_mut(call.shape(0)[1]).enumerate();
        call.parallel(rows, |(row, y)| {
            (0..y.len()).for_each(|i| y[i] = relu(at(0, row, i) + at(1, row, i)));
        });
    });
    let in_place = assert_serves(strided.clone().accept_strides(), &g, &inputs);
    assert_eq!(in_place.explain().unwrap().kernels().count(), 1);
    let g = "input a: f32[4, 6] input b: f32[3, 4]
        output y = relu(add(permute(slice(a, axis=1, start=1, length=3, step=2), order=[1, 0]), b))";
    let inputs = [("a", values(&[4, 6], 0)), ("b", values(&[3, 4], 1))];
    assert_serves(strided.accept_strides(), &g.parse().unwrap(), &inputs);
}

#[test]
fn an_epsilon_and_an_axis_reach_the_kernel() {
    let shapes = [shape!["outer", "n", "inner"], shape![]];
    let pattern = Pattern::shaped(shapes, |[x, epsilon]| [x / ((x * x).mean(-2) + epsilon).sqrt()]);
    let axis = Arc::new(AtomicUsize::new(9));
    let seen = Arc::clone(&axis);
    let kernel = Kernel::cpu("rms_norm", pattern.unwrap(), move |call| {
        seen.store(call.size("axis"), Relaxed);
        let (x, n, inner) = (call.input::<f32>(0), call.size("n"), call.size("inner"));
        for (i, y) in call.output::<f32>(0).iter_mut().enumerate() {
            let line = x[i / (n * inner) * n * inner + i % inner..].iter().step_by(inner).take(n);
            let mean = line.map(|x| x * x).sum::<f32>() / n as f32;
            *y = x[i] / (mean + call.scalar::<f32>(1)).sqrt();
        }
    });
    for along in 0..3 {
        let g = Graph::new();
        g.output("y", g.input("x", DType::F32, [5, 6, 7]).rms_norm(along, 0.5));
        assert_serves(kernel.clone(), &g, &[("x", values(&[5, 6, 7], 0))]);
        assert_eq!(axis.load(Relaxed), along as usize);
    }
}

#[test]
fn a_kernel_has_several_outputs_and_the_dtype_of_its_gate() {
    let pattern = Pattern::shaped([shape!["n"], shape!["n"]], |[a, b]| [a + b, a.less(b)]).unwrap();
    let kernel = Kernel::cpu("both", pattern, |call| {
        let (sums, less) = (call.output::<f16>(0), call.output::<bool>(1));
        for (i, (a, b)) in call.input::<f16>(0).iter().zip(call.input::<f16>(1)).enumerate() {
            (sums[i], less[i]) = (a + b, a < b);
        }
    });
    let g = "input a: f16[2, 3] input b: f16[2, 3] output y = select(lt(a, b), add(b, a), a)";
    let half = |seed| Tensor::from_scalars(DType::F16, &[2, 3], |i| values(&[6], seed).get(i));
    let inputs = [("a", half(0)), ("b", half(1))];
    assert_serves(kernel.gate(Gate::dtype(DType::F16)), &g.parse().unwrap(), &inputs);
}

#[test]
fn an_int8_weight_is_prepared_once() {
    let pattern = "input x: f32[m, k] input q: i8[k, n] input scale: f32[n]
        output y = matmul(x, mul(cast(q, to=f32), scale))";
    let preparations = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&preparations);
    let kernel = Kernel::cpu("int8", pattern.parse().unwrap(), |call| {
        let (x, columns, scale) = (call.input::<f32>(0), call.input::<i8>(1), call.input::<f32>(2));
        let (k, n) = (call.size("k"), call.size("n"));
        for (i, y) in call.output::<f32>(0).iter_mut().enumerate() {
            let terms = x[i / n * k..][..k].iter().zip(&columns[i % n * k..]);
            *y = terms.map(|(x, &q)| x * (f32::from(q) * scale[i % n])).sum();
        }
    })
    .prepare(1, move |q| {
        counter.fetch_add(1, Relaxed);
        let (&[k, n], q) = (q.shape(), q.as_slice::<i8>().unwrap()) else { unreachable!() };
        Tensor::from_fn(&[n, k], |i| q[i % k * n + i / k])
    });
    let g = Graph::new();
    let q = g.constant(Tensor::from_fn(&[6, 5], |i| i as i8 * 3 - 40));
    let weights = q.cast(DType::F32) * g.constant(values(&[5], 2));
    g.output("y", g.input("x", DType::F32, shape!["batch", 2, 6]).matmul(weights));
    let inputs = [("x", values(&[3, 2, 6], 0))];
    let program = assert_serves(kernel, &g, &inputs);
    let before = preparations.load(Relaxed);
    program.run([("x", values(&[4, 2, 6], 1))]).unwrap();
    assert_eq!(preparations.load(Relaxed), before);
}

#[test]
fn a_prepared_input_may_be_smaller_than_its_constant() {
    let pattern = Pattern::shaped([shape!["m"], shape!["n"]], |[x, w]| [x + w.max(0)]).unwrap();
    let kernel = Kernel::cpu("peak", pattern, |call| {
        let x = call.input::<f32>(0);
        call.output::<f32>(0).iter_mut().zip(x).for_each(|(y, x)| *y = x + call.scalar::<f32>(1));
    });
    let peak = |w: &Tensor| Tensor::scalar(floats(w).iter().copied().fold(f32::MIN, f32::max));
    let g = Graph::new();
    g.output("y", g.input("x", DType::F32, [3]) + g.constant(values(&[500], 1)).max(0));
    assert_serves(kernel.prepare(1, peak).domain(1, -9.0..=9.0), &g, &[("x", values(&[3], 0))]);
}

#[test]
fn a_kernel_takes_over_from_an_opaque_ops_reference() {
    let sorted = |x: &[f32]| {
        let mut sorted = x.to_vec();
        sorted.sort_by(f32::total_cmp);
        sorted
    };
    let sort = Opaque::new(
        "sort",
        |types| Ok(types[0].clone()),
        move |x| Ok(sorted(floats(&x[0])).into()),
    );
    let pattern = Pattern::shaped([shape!["n"]], |[x]| [x.graph().opaque(&sort, &[x])]).unwrap();
    let unsorted = Kernel::cpu("copy", pattern.clone(), |call| {
        call.output::<f32>(0).copy_from_slice(call.input(0));
    });
    engine().adopt(unsorted).unwrap_err();
    let kernel = Kernel::cpu("sort", pattern, move |call| {
        call.output::<f32>(0).copy_from_slice(&sorted(call.input(0)));
    });
    let g = Graph::new();
    g.output("y", g.opaque(&sort, &[g.input("x", DType::F32, [9]) * 2.0]) + 1.0);
    assert_serves(kernel, &g, &[("x", values(&[9], 0))]);
}

#[test]
fn indices_are_made_up_within_range() {
    let pattern = "input table: f32[v, d] input i: i64[n] output y = gather(table, i, axis=0)";
    let kernel = Kernel::cpu("rows", pattern.parse().unwrap(), |call| {
        let (table, d) = (call.input::<f32>(0), call.size("d"));
        for (y, &i) in call.output::<f32>(0).chunks_mut(d).zip(call.input::<i64>(1)) {
            let row = if i < 0 { i + call.size("v") as i64 } else { i };
            y.copy_from_slice(&table[row as usize * d..][..d]);
        }
    });
    let g = "input table: f32[5, 4] input i: i64[2, 2] output y = gather(table, i, axis=0)";
    let indices = Tensor::new(&[2, 2], vec![4_i64, 0, -1, 2]).unwrap();
    assert_serves(kernel, &g.parse().unwrap(), &[("table", values(&[5, 4], 0)), ("i", indices)]);
}

#[test]
fn explain_says_where_a_pattern_came_nearest() {
    let engine = engine();
    engine.adopt(relu_add_kernel("k", || {})).unwrap();
    let g: Graph = "input a: f32[4]\ninput b: f32[4]\noutput y = relu(mul(a, b))".parse().unwrap();
    let explanation = engine.compile(&g).unwrap().explain().unwrap();
    let why = "nearest at line 3, where the pattern has add and the graph has mul";
    assert_eq!((&*explanation.unmatched[0].kernel, &*explanation.unmatched[0].why), ("k", why));
    assert!(explanation.to_string().contains(why));
}
