//! The gradients of random graphs: against finite differences in `f64`, and through the engine.

use std::sync::Arc;

use fastrand::Rng;
use pleach::{Engine, ProgramOptions};
use pleach_graph::reference::{Report, evaluate};
use pleach_graph::{DType, Dag, Graph, If, Loop, Node, Op, Origin, Scalar, Tensor, Type};
use pleach_random::{Case, Failure, Outcome, Run};

use crate::hunt::{hunt_among, hunt_nested};
use crate::programs::{check_programs, each_arm, results, strict};

/// The steps of the differences. A gradient must agree with either.
const STEPS: [f64; 2] = [1e-5, 1e-7];
const TOLERANCE: f64 = 1e-5;

#[test]
fn gradients_agree_with_finite_differences() {
    hunt_among(600, is_smooth_enough, |case| check(&in_f64(case)));
}

#[test]
fn gradients_of_gradients_do_too() {
    hunt_among(300, is_smooth_enough, |case| check(&differentiated(&in_f64(case))?));
}

#[test]
fn gradients_through_control_flow_do_too() {
    let grows =
        |(_, node): (_, &Node)| matches!(&node.op, Op::Loop(own) if !own.varying.is_empty());
    let is_wanted = |case: &Case| {
        let bodies = case.dag.with_nested();
        bodies.len() > 1
            && !bodies.iter().any(|dag| dag.nodes().any(grows))
            && is_smooth_enough(case)
    };
    let engine = strict(pleach::Placement::Cpu).memory_checks(false, true).build().unwrap();
    hunt_nested(2, 150, is_wanted, |case| check(&in_f64(case)));
    hunt_nested(1, 40, is_wanted, |case| check(&differentiated(&in_f64(case))?));
    hunt_nested(2, 40, is_wanted, |case| {
        check_program(&engine, &in_f64(case), ProgramOptions::new())
    });
}

#[test]
fn every_arm_of_a_gradient_is_right_on_the_cpu() {
    let engine = strict(pleach::Placement::Cpu).memory_checks(false, true).build().unwrap();
    hunt_among(100, is_smooth_enough, |case| {
        let judged = check_programs(&engine, &differentiated(case)?, each_arm())?;
        if 10 * judged.ill_conditioned <= judged.matched {
            return Ok(judged);
        }
        // The gradient of a maximum compares rounded values, and where those may tie, the judge allows
        // anything. Differences decide such a graph.
        let mut report = Report::default();
        for arm in each_arm() {
            report += check_program(&engine, &in_f64(case), arm)?;
        }
        Ok(report)
    });
}

fn is_differentiable(case: &Case) -> bool {
    let (dag, is_float) = (&case.dag, |id| case.dag[id].ty.dtype.is_float());
    !dag.has_opaque_ops()
        && dag.results().all(|id| dag[id].ty.shape.evaluate(&case.runs[0].sizes).is_some())
        && dag.results().any(is_float)
        && dag.inputs().values().any(|&id| is_float(id))
}

/// A step does not move a huge number, and there are no differences between NaNs.
fn is_smooth_enough(case: &Case) -> bool {
    let is_plain = |x: Scalar| x.to_f64() == f64::NEG_INFINITY || x.to_f64().abs() < 1e4;
    let nodes = || case.dag.with_nested().into_iter().flat_map(Dag::nodes);
    let has_bits = nodes().any(|(_, node)| node.op.name() == "bitcast");
    let constants = nodes().filter_map(|(_, node)| match &node.op {
        Op::Constant(tensor) => Some(tensor),
        _ => None,
    });
    let floats = case.runs[0].inputs.iter().chain(constants).filter(|x| x.dtype().is_float());
    is_differentiable(case) && !has_bits && floats.flat_map(Tensor::scalars).all(is_plain) && {
        let case = in_f64(case);
        is_finite(&case.runs[0].reference(&case.dag))
    }
}

fn is_finite(tensors: &[Tensor]) -> bool {
    tensors.iter().flat_map(Tensor::scalars).all(|x| x.to_f64().is_finite())
}

/// The first run of `case` with `f64` for every float, and its inputs nudged off their ties.
fn in_f64(case: &Case) -> Case {
    let (mut random, mut run) = (Rng::with_seed(1), case.runs[0].clone());
    for input in run.inputs.iter_mut().filter(|input| input.dtype().is_float()) {
        *input = Tensor::from_fn(input.shape(), |i| input.get(i).to_f64() + 0.1 * random.f64());
    }
    Case { dag: widened(&case.dag), runs: vec![run] }
}

fn widened(dag: &Dag) -> Dag {
    let copy = dag.rebuild(|new, id, args| {
        let op = match dag[id].op.clone() {
            Op::If(own) => {
                let branches = own.branches.each_ref().map(widened);
                Op::If(Arc::new(If { branches, ..If::clone(&own) }))
            }
            Op::Loop(own) => {
                Op::Loop(Arc::new(Loop { body: widened(&own.body), ..Loop::clone(&own) }))
            }
            op if !dag[id].ty.dtype.is_float() => op,
            Op::Input { name, ty } => Op::Input { name, ty: Type::new(DType::F64, ty.shape) },
            Op::Constant(x) => Op::Constant(Tensor::from_fn(x.shape(), |i| x.get(i).to_f64())),
            Op::Cast(_) => Op::Cast(DType::F64),
            Op::Random(_) => {
                let drawn = new.push_like(&dag[id], args)?;
                return new.push(Op::Cast(DType::F64), &[drawn], Origin::Unknown);
            }
            op => op,
        };
        new.push_like(&Node { op, ..dag[id].clone() }, args)
    });
    copy.unwrap()
}

/// The case whose outputs are the gradients for its float inputs. It has a seed for each float
/// result as a further input.
fn differentiated(case: &Case) -> Result<Case, pleach::GraphError> {
    let graph = Graph::from(case.dag.clone());
    let results = graph.outputs().into_iter().map(|(_, value)| value);
    let results = results.chain(graph.updates().into_iter().map(|(_, next)| next));
    let (inputs, mut runs, mut random) = (graph.inputs(), case.runs.clone(), Rng::with_seed(2));
    let mut seeds = Vec::new();
    for result in results.filter(|result| result.dtype().is_float()) {
        let name = format!("seed{}", graph.inputs().len());
        seeds.push((result, graph.input(&name, result.dtype(), result.shape())));
        for run in &mut runs {
            let shape = result.shape().evaluate(&run.sizes).unwrap();
            let element = |_| Scalar::Float(2.0 * random.f64() - 1.0);
            run.inputs.push(Tensor::from_scalars(result.dtype(), &shape, element));
        }
    }
    let targets = inputs.iter().map(|(_, input)| *input).filter(|input| input.dtype().is_float());
    for (name, _) in graph.outputs() {
        _ = graph.remove_output(&name);
    }
    for (position, gradient) in graph.vjp(&seeds, &Vec::from_iter(targets)).into_iter().enumerate()
    {
        graph.output(&format!("gradient{position}"), gradient);
    }
    let (stateful, mut dag) = (graph.finish()?, Dag::default());
    stateful.nodes().try_for_each(|(_, node)| dag.push_like(node, &node.args).map(drop))?;
    stateful
        .outputs()
        .iter()
        .try_for_each(|(name, &id)| dag.add_output(name, id, &Origin::Unknown))?;
    Ok(Case { dag, runs })
}

fn check(case: &Case) -> Outcome {
    check_by(case, |backward| Ok(backward.runs[0].reference(&backward.dag)))
}

fn check_program(engine: &Engine, case: &Case, options: ProgramOptions) -> Outcome {
    check_by(case, |backward| {
        let program = engine.compile_with(&backward.dag.clone().into(), options.clone())?;
        Ok(results(&program, backward, &backward.runs[0])?)
    })
}

/// Holds each input's gradient, as `compute` gives it and along a random direction, to the change in the seeded results.
fn check_by(case: &Case, compute: impl Fn(&Case) -> Result<Vec<Tensor>, Failure>) -> Outcome {
    let (backward, run) = (differentiated(case)?, &case.runs[0]);
    let seeds = &backward.runs[0].inputs[run.inputs.len()..];
    let gradients = compute(&backward)?;
    let terms = |run: &Run| -> Result<Vec<f64>, pleach::GraphError> {
        let results = evaluate(&case.dag, &run.inputs, &run.sizes)?;
        let floats = results.iter().filter(|result| result.dtype().is_float());
        Ok(floats.zip(seeds).flat_map(|(result, seed)| products(result, seed)).collect())
    };
    let (here, mut random, mut report) = (terms(run)?, Rng::with_seed(3), Report::default());
    let floats = run.inputs.iter().enumerate().filter(|(_, input)| input.dtype().is_float());
    for ((position, input), gradient) in floats.zip(&gradients) {
        let direction = Tensor::from_fn(input.shape(), |_| 2.0 * random.f64() - 1.0);
        let slope = |step: f64| {
            let mut moved = run.clone();
            let element = |i| input.get(i).to_f64() + step * direction.get(i).to_f64();
            moved.inputs[position] = Tensor::from_fn(input.shape(), element);
            let changes = terms(&moved).unwrap_or(vec![f64::NAN; 1]).into_iter().zip(&here);
            changes.map(|(there, here)| (there - here) / step).sum::<f64>()
        };
        let parts = products(gradient, &direction);
        let (claimed, size) = (parts.iter().sum::<f64>(), magnitude(&parts));
        let [coarse, fine] = STEPS.map(|step| [slope(step), slope(-step)]);
        let noise = 1e-14 * (1.0 + magnitude(&here));
        let is_near =
            |a: f64, b: f64, size: f64, step: f64| (a - b).abs() <= TOLERANCE * size + noise / step;
        let central = |[ahead, behind]: [f64; 2]| (ahead + behind) / 2.0;
        let agrees = |(sides, step)| is_near(central(sides), claimed, size, step);
        let is_settled = is_near(fine[0], fine[1], 10.0 * fine[0].abs(), STEPS[1])
            && is_near(central(fine), central(coarse), fine[0].abs() / 10.0, STEPS[1]);
        if claimed.is_finite() && [coarse, fine].into_iter().zip(STEPS).any(agrees) {
            report.matched += 1;
        } else if !is_settled || (claimed.is_nan() && has_singular_values(case)) {
            report.ill_conditioned += 1;
        } else {
            let (name, found) = (&case.dag.inputs().keys()[position], central(fine));
            return Err(format!(
                "along {name} the gradient gives {claimed}, and differences {found}"
            )
            .into());
        }
    }
    Ok(report)
}

/// Whether a value on the way is NaN or infinite, or is the root of 0, where the slope is.
fn has_singular_values(case: &Case) -> bool {
    let mut dag = case.dag.clone();
    let (before, live) = (dag.outputs().len(), dag.live());
    let nodes = Vec::from_iter(case.dag.nodes().filter(|(id, _)| live[*id]));
    for (id, _) in &nodes {
        dag.add_output(&format!("%{}", id.index()), *id, &Origin::Unknown).unwrap();
    }
    let values = case.runs[0].reference(&dag);
    nodes.iter().zip(&values[before..]).any(|((_, node), value)| {
        let is_root = matches!(node.op.name(), "sqrt" | "pow");
        value.scalars().map(Scalar::to_f64).any(|x| !x.is_finite() || (is_root && x == 0.0))
    })
}

fn products(a: &Tensor, b: &Tensor) -> Vec<f64> {
    a.scalars().zip(b.scalars()).map(|(a, b)| a.to_f64() * b.to_f64()).collect()
}

fn magnitude(terms: &[f64]) -> f64 {
    terms.iter().map(|term| term.abs()).sum()
}
