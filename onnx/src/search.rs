//! The search for the least specialised graph that a model allows.
//!
//! A model is first translated with every input left to run time and every named dimension left
//! named. Each time that fails, it starts again with the first remedy that applies: an input's value
//! fixed, an assumption reversed, an equation between names, more assumed of slices, and last of all
//! the sizes fixed.

use pleach_graph::Graph;

use crate::ImportError;
use crate::inputs::Inputs;
use crate::known::{Assumptions, Findings};

/// How many assumptions a model is tried without. Each try translates it again.
const MAX_WITHDRAWALS: usize = 32;

type Translate<'a> = dyn Fn(&Inputs, &Assumptions) -> (Result<Graph, ImportError>, Findings) + 'a;

pub fn least_specialised(mut inputs: Inputs, translate: &Translate) -> Result<Graph, ImportError> {
    let (error, is_refusal) = match with_remedies(&mut inputs, translate) {
        Ok(graph) => match inputs.check(&graph) {
            Ok(()) => return Ok(graph),
            Err(error) => (error, true),
        },
        Err(error) => (error, false),
    };
    let fixed = match inputs.fix_sizes().then(|| with_remedies(&mut inputs, translate)) {
        Some(Ok(graph)) => return inputs.check(&graph).map(|()| graph),
        fixed => fixed.and_then(Result::err),
    };
    // A refusal says that a sequence is too long, where numbers only give shapes that disagree.
    inputs.check_names().and(Err(fixed.filter(|_| !is_refusal).unwrap_or(error)))
}

fn with_remedies(inputs: &mut Inputs, translate: &Translate) -> Result<Graph, ImportError> {
    let mut assumptions = Assumptions::default();
    loop {
        let (error, found) = match translate(inputs, &assumptions) {
            (Ok(graph), found) => return Ok(widened(graph, found, assumptions, inputs, translate)),
            (Err(error), found) => (error, found),
        };
        let is_remedied = inputs.fix_values(&found.wanted_inputs)
            || found.mistaken.is_some_and(|dim| assumptions.reversed.insert(dim))
            || found.equation.is_some_and(|(name, size)| inputs.equate(name, size));
        if !is_remedied {
            assumptions.level = found.wanted_level.ok_or(error)?;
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
