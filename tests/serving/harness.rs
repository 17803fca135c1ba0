//! Engines, graphs and data that the tests share.

use pleach::{DType, Engine, EngineBuilder, Graph, Outputs, Placement, Tensor, TuningMode, shape};
use pleach_graph::Sizes;
use pleach_graph::reference::Judge;

pub const WIDTH: usize = 10;
pub const WORDS: usize = 50;
pub const NO_INPUTS: Option<(&str, Tensor)> = None;

pub fn untuned() -> EngineBuilder {
    Engine::builder().placement(Placement::Cpu).tuning(TuningMode::Off).threads(2)
}

pub fn cpu() -> Engine {
    untuned().memory_checks(false, true).build().unwrap()
}

/// An engine on a GPU, unless there is none and the tests may do without.
pub fn gpu() -> Option<Engine> {
    let engine = untuned().placement(Placement::Wgpu).build();
    let is_required = cfg!(feature = "wgpu") && std::env::var("CI").is_ok_and(|ci| ci == "true");
    if let Err(error) = &engine {
        assert!(!is_required, "{error}");
        eprintln!("skipped on the GPU: {error}");
    }
    engine.ok()
}

pub fn both() -> impl Iterator<Item = Engine> {
    [cpu()].into_iter().chain(gpu())
}

/// Numbers from -1 to 1.
pub fn noise(shape: &[usize], seed: u64) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed);
    Tensor::from_fn(shape, |_| 2.0 * random.f32() - 1.0)
}

pub fn words(length: usize) -> Tensor {
    Tensor::from_fn(&[length], |position| ((position * 7 + length) % WORDS) as i32)
}

/// One layer of a transformer, from `words` to `y`.
pub fn encoder() -> Graph {
    let g = Graph::new();
    let weights = |seed| g.constant(noise(&[WIDTH, WIDTH], seed)) * 0.3;
    let words = g.input("words", DType::I32, shape!["length"]);
    let x = g.constant(noise(&[WORDS, WIDTH], 0)).gather(0, words);
    let attended = x.matmul(weights(1)).attention(x.matmul(weights(2)), x, None);
    g.output("y", (attended.matmul(weights(3)).gelu() + x).layer_norm(-1, 1e-5));
    g
}

/// Holds each of `outputs`, of the [`encoder`] for [`words`], against the reference.
pub fn judge_encoder(length: usize, outputs: &[Outputs]) {
    let sizes: Sizes = [("length", length as i64)].into_iter().collect();
    let mut judge = Judge::new(&encoder().finish().unwrap(), &[words(length)], &sizes).unwrap();
    for outputs in outputs {
        let report = judge.check(&[outputs["y"].clone()]);
        assert!(report.unwrap_or_else(|error| panic!("length {length}: {error}")).is_conclusive());
    }
}

#[track_caller]
pub fn assert_says<T>(result: Result<T, impl std::fmt::Display>, words: &str) {
    let message = result.err().expect("it should have failed").to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}
