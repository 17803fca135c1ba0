//! How compile time grows with the size of a graph: `cargo bench --bench scale`.
//!
//! Each form of graph is compiled without tuning and run once, on a thread with a 2 MiB stack. The two
//! sizes take turns, so that a noisy machine slows both alike, and the medians are printed.

use std::error::Error;
use std::time::Instant;

use pleach::{DType, Engine, Graph, Placement, Tensor, TuningMode, Value};

const STACK_BYTES: usize = 2 << 20;
const NODES: [usize; 2] = [10_000, 100_000];
const ROUNDS: usize = 5;
const SHAPE: [usize; 2] = [4, 16];

type Failure = Box<dyn Error + Send + Sync>;

/// Adds about this many nodes after a value, and gives the last.
type Form = for<'g> fn(Value<'g>, usize) -> Value<'g>;

const FORMS: [(&str, Form); 4] =
    [("chain", chain), ("diamonds", diamonds), ("fan", fan), ("layers", layers)];

fn chain(x: Value<'_>, nodes: usize) -> Value<'_> {
    (0..nodes / 3).fold(x, |x, _| (x + 0.25).tanh())
}

fn diamonds(x: Value<'_>, nodes: usize) -> Value<'_> {
    (0..nodes / 4).fold(x, |x, _| x.tanh() - x.abs().sqrt())
}

/// Many readers of one value, each with a constant of its own, summed in pairs.
fn fan(x: Value<'_>, nodes: usize) -> Value<'_> {
    let mut terms: Vec<_> = (0..nodes / 3).map(|i| x * (1.0 / (i + 2) as f64)).collect();
    while terms.len() > 1 {
        terms = terms.chunks(2).map(|pair| pair[1..].iter().fold(pair[0], |a, &b| a + b)).collect();
    }
    terms[0]
}

fn layers(x: Value<'_>, nodes: usize) -> Value<'_> {
    let weights = x.graph().constant(Tensor::from_fn(&[SHAPE[1]; 2], |i| (i % 7) as f32 - 3.0));
    (0..nodes / 7).fold(x, |x, _| x + x.matmul(weights).softmax(-1))
}

/// The seconds from compiling to the first result.
fn time(form: Form, nodes: usize) -> Result<f64, Failure> {
    let graph = Graph::new();
    graph.output("y", form(graph.input("x", DType::F32, SHAPE), nodes));
    let engine = Engine::builder().placement(Placement::Cpu).tuning(TuningMode::Off).build()?;
    let x = Tensor::from_fn(&SHAPE, |i| i as f32 / 64.0);
    let start = Instant::now();
    engine.compile(&graph)?.run([("x", x)])?;
    Ok(start.elapsed().as_secs_f64())
}

fn medians(form: Form) -> Result<[f64; 2], Failure> {
    let round = |_| Ok([time(form, NODES[0])?, time(form, NODES[1])?]);
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>, Failure>>()?;
    Ok([0, 1].map(|size| {
        let mut seconds = Vec::from_iter(rounds.iter().map(|round| round[size]));
        seconds.sort_by(f64::total_cmp);
        seconds[ROUNDS / 2]
    }))
}

fn main() -> Result<(), Failure> {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    println!("{:10}{:>12}{:>12}{:>8}", "nodes", NODES[0], NODES[1], "ratio");
    for (name, form) in FORMS {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            let thread =
                std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || medians(form))?;
            let [small, large] = thread.join().map_err(|_| "it panicked")??;
            println!("{name:10}{small:>10.3} s{large:>10.3} s{:>8.1}", large / small);
        }
    }
    Ok(())
}
