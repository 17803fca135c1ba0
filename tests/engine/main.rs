//! Compiling, tuning, placing and running programs, on real devices and on made-up ones.

mod adaptive;
mod cache;
mod fake;
mod floors;
mod layers;
mod limits;
mod placement;
mod plans;
mod quantisation;
mod runs;
mod search;
mod survey;
mod training;
mod tuning;

use pleach::{Graph, Program, Tensor};
use pleach_graph::Sizes;
use pleach_graph::reference::Judge;

fn wave(shape: &[usize]) -> Tensor {
    Tensor::from_fn(shape, |i| (i as f32 * 0.37).sin())
}

/// Runs `program`, whose graph has no named dimensions, and holds the outputs against the reference.
#[track_caller]
fn assert_right(program: &Program, graph: &Graph) {
    let shape = |ty: &pleach::Type| ty.shape.evaluate(&Sizes::default()).unwrap();
    let inputs: Vec<_> = program.inputs().map(|(name, ty)| (name, wave(&shape(ty)))).collect();
    let outputs = program.run(inputs.clone()).unwrap();
    let inputs: Vec<Tensor> = inputs.into_iter().map(|(_, tensor)| tensor).collect();
    let outputs: Vec<Tensor> = outputs.iter().map(|(_, tensor)| tensor.clone()).collect();
    let mut judge = Judge::new(&graph.finish().unwrap(), &inputs, &Sizes::default()).unwrap();
    assert!(judge.check_sampled(&outputs, 64).unwrap().is_conclusive());
}
