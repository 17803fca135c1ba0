//! The search for the least specialised graph that a model allows.
//!
//! A model is first translated with every input left to run time and every named dimension left
//! named. Each time that fails, it starts again with the first remedy that applies: an input's value
//! fixed, a loop of a less simple kind, an assumption reversed, an equation between names, and more
//! assumed of slices. If those do not help, the sizes are fixed, and then come the last [`Resort`]s.

use pleach_graph::Graph;

use crate::ImportError;
use crate::inputs::Inputs;
use crate::known::{Assumptions, Findings, Resort};

/// How many assumptions a model is tried without. Each try translates it again.
const MAX_WITHDRAWALS: usize = 32;

type Translate<'a> = dyn Fn(&Inputs, &Assumptions) -> (Result<Graph, ImportError>, Findings) + 'a;

pub fn least_specialised(mut inputs: Inputs, translate: &Translate) -> Result<Graph, ImportError> {
    let (error, is_refusal) = match with_remedies(&mut inputs, translate, Resort::default()) {
        Ok(graph) => match inputs.check(&graph) {
            Ok(()) => return Ok(graph),
            Err(error) => (error, true),
        },
        Err(error) => (error, false),
    };
    let first = inputs.fix_sizes().then(Resort::default);
    let last = [Some(Resort::ComputeAll), inputs.has_values().then_some(Resort::Freeze)];
    let mut later = None;
    for resort in first.into_iter().chain(last.into_iter().flatten().filter(|_| !is_refusal)) {
        match with_remedies(&mut inputs, translate, resort) {
            Ok(graph) => return inputs.check(&graph).map(|()| graph),
            Err(error) => later = later.or(first.map(|_| error)),
        }
        inputs.forget_equations();
    }
    // A refusal says that a sequence is too long, where numbers only give shapes that disagree.
    inputs.check_names().and(Err(later.filter(|_| !is_refusal).unwrap_or(error)))
}

fn with_remedies(
    inputs: &mut Inputs,
    translate: &Translate,
    resort: Resort,
) -> Result<Graph, ImportError> {
    let mut assumptions = Assumptions { resort, ..Assumptions::default() };
    loop {
        let (error, found) = match translate(inputs, &assumptions) {
            (Ok(graph), found) => return Ok(widened(graph, found, assumptions, inputs, translate)),
            (Err(error), found) => (error, found),
        };
        if inputs.fix_values(&found.wanted_inputs) || assumptions.loops.learn(found.loops) {
            // Sizes from data are named by their places, which may now be others.
            assumptions.equations.clear();
            continue;
        }
        let is_remedied = found.mistaken.is_some_and(|dim| assumptions.reversed.insert(dim))
            || found.equation.is_some_and(|new| match new.is_of_inputs() {
                true => inputs.equate(new.name, new.size),
                false => assumptions.equate(new),
            });
        if !is_remedied {
            assumptions.level = found.wanted_level.ok_or(error)?;
            assumptions.equations.clear();
            inputs.forget_equations();
        }
    }
}

/// `graph` without the assumptions that it can do without. One slice that needs its bound to be in
/// range must not restrict the sizes of the others.
fn widened(
    mut graph: Graph,
    found: Findings,
    mut assumptions: Assumptions,
    inputs: &Inputs,
    translate: &Translate,
) -> Graph {
    let (mut needed, mut tries) = (Vec::new(), 0..MAX_WITHDRAWALS);
    for bound in found.assumed_bounds {
        if needed.iter().any(|other| (&bound - other).is_never_negative()) {
            continue;
        }
        let mut fewer = assumptions.clone();
        fewer.withdrawn.insert(bound.clone());
        match tries.next().map(|_| translate(inputs, &fewer).0) {
            Some(Ok(wider)) => (graph, assumptions) = (wider, fewer),
            _ => needed.push(bound),
        }
    }
    graph
}
