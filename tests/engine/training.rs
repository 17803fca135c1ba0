//! What the plans of gradients keep in memory, and how many calls an opaque op takes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pleach::{
    DType, Engine, Error, Graph, Opaque, Placement, Program, ProgramOptions, TuningMode, Value,
};

use crate::{assert_right, wave};

fn compiled(graph: &Graph, options: ProgramOptions) -> Program {
    let engine = Engine::builder().placement(Placement::Cpu).tuning(TuningMode::Off).strict(true);
    engine.build().unwrap().compile_with(graph, options).unwrap()
}

/// The gradient of `layers` of `layer`, one after the other.
fn backward(
    shape: &[usize],
    layers: usize,
    layer: impl for<'g> Fn(Value<'g>) -> Value<'g>,
) -> Graph {
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape);
    g.output("slopes", (0..layers).fold(x, |x, _| layer(x)).sin().sum_all().gradient(x));
    g
}

fn peak_bytes(graph: &Graph) -> u64 {
    let program = compiled(graph, ProgramOptions::new());
    program.prepare(&[]).unwrap();
    program.explain().unwrap().plan.unwrap().peak_bytes
}

#[test]
fn attention_keeps_no_scores() {
    let bytes = |length: usize, layers| {
        peak_bytes(&backward(&[length, 4], layers, |x| x.attention(x, x, None)))
    };
    assert!(bytes(512, 12) - bytes(512, 2) < 4 * 512 * 512);
    assert!(bytes(1 << 14, 1) < (4 << 28) / 8);
}

#[test]
fn an_activation_keeps_only_its_operand() {
    let bytes = |layers| {
        peak_bytes(&backward(&[4096, 8], layers, |x| {
            x.matmul(x.graph().constant(wave(&[8, 8]))).gelu()
        }))
    };
    assert!(bytes(12) - bytes(2) <= 10 * 4 * 4096 * 8);
}

#[test]
fn values_are_computed_again_to_stay_within_a_limit() {
    let graph = backward(&[512, 16], 32, |x| {
        x + x.layer_norm(-1, 1e-5).matmul(x.graph().constant(wave(&[16, 16]))).tanh()
    });
    let slopes = |options| {
        compiled(&graph, options).run([("x", wave(&[512, 16]))]).map(|all| all["slopes"].clone())
    };
    let within = |share: u64| slopes(ProgramOptions::new().max_memory(peak_bytes(&graph) / share));
    let expected = slopes(ProgramOptions::new());
    assert_eq!([within(2), within(3)], [expected.clone(), expected]);
    assert!(matches!(within(100), Err(Error::MemoryLimit { .. })));
}

#[test]
fn the_results_of_an_opaque_op_share_one_call() {
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&calls);
    let swap = Opaque::several(
        "swap",
        |types| Ok([types[1].clone(), types[0].clone()]),
        move |x| {
            counted.fetch_add(1, Relaxed);
            Ok([x[1].clone(), x[0].clone()])
        },
    );
    let g = Graph::new();
    let operands = [g.input("a", DType::F32, [3]), g.input("b", DType::F32, [2, 1])];
    let [b, a] = swap.map(|op| g.opaque(&op, &operands));
    g.output("y", a - b);
    let program = compiled(&g, ProgramOptions::new());
    program.run([("a", wave(&[3])), ("b", wave(&[2, 1]))]).unwrap();
    assert_eq!(calls.load(Relaxed), 1);
    assert_right(&program, &g);
}
