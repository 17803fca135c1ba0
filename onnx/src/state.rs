//! Turns pairs of an input and an output, such as past and present keys, into a session's state.
//!
//! A pair of one type is plain state. One whose output is longer along an axis is a *cache*: state
//! with a fixed capacity along that axis, of which the model sees the part in use.

use std::collections::HashMap;
use std::sync::Arc;

use pleach_graph::{DType, Dag, Dim, Graph, GraphError, NodeId, Op, Origin, Type, Update};

use crate::ImportError;

/// The inputs whose names start with `past`, each paired with the output that has `present` there.
#[derive(Debug)]
pub struct Pairing {
    pub past: String,
    pub present: String,
    pub capacity: usize,
}

impl Pairing {
    /// The name of the output that is the next value of `input`, if that is one of these.
    pub fn output_for(&self, input: &str) -> Option<String> {
        Some(format!("{}{}", self.present, input.strip_prefix(&self.past)?))
    }
}

struct Pair {
    input: NodeId,
    output: Arc<str>,
    cache: Option<Cache>,
}

struct Cache {
    axis: usize,
    /// The named dimension that says how much is in use.
    length: Arc<str>,
    capacity: usize,
}

pub fn bind(graph: Graph, pairings: &[Pairing]) -> Result<Graph, ImportError> {
    if pairings.is_empty() {
        return Ok(graph);
    }
    let dag = graph.finish()?;
    let mut pairs = Vec::new();
    for pairing in pairings {
        pairs.extend(find_pairs(&dag, pairing)?);
    }
    let mut bound = with_state(&dag, &pairs)?;
    for cache in pairs.iter().filter_map(|pair| pair.cache.as_ref()) {
        bound = with_length(bound, &cache.length)?;
    }
    bound.verify()?;
    Ok(bound.into())
}

fn find_pairs(dag: &Dag, pairing: &Pairing) -> Result<Vec<Pair>, ImportError> {
    let mut pairs = Vec::new();
    for (name, &input) in dag.inputs() {
        let Some(output) = pairing.output_for(name) else { continue };
        let invalid = |problem| ImportError::invalid(format!("input {name:?}"), problem);
        let next = dag.outputs().get(&*output);
        let next = next.ok_or_else(|| invalid(format!("the model has no output {output:?}")))?;
        let (past, present) = (&dag[input].ty, &dag[*next].ty);
        let grows_along = |(axis, size): (usize, &Dim)| {
            let grown = past.shape.with_axis(axis, [present.shape.get(axis)?]);
            let length = size.as_shared_name().filter(|_| grown == present.shape)?.clone();
            Some(Cache { axis, length, capacity: pairing.capacity })
        };
        let misfit = || invalid(format!("{past} does not grow to {present} along a named axis"));
        let cache = || past.shape.iter().enumerate().find_map(grows_along).ok_or_else(misfit);
        let cache = (past != present).then(cache).transpose()?;
        pairs.push(Pair { input, output: output.into(), cache });
    }
    if pairs.is_empty() {
        let inputs = dag.inputs().keys().map(|name| name.to_string()).collect();
        return Err(ImportError::UnknownInput { name: format!("{}*", pairing.past), inputs });
    }
    Ok(pairs)
}

fn with_state(dag: &Dag, pairs: &[Pair]) -> Result<Dag, GraphError> {
    let by_input: HashMap<_, _> = pairs.iter().map(|pair| (pair.input, pair)).collect();
    let by_output: HashMap<_, _> = pairs.iter().map(|p| (dag.outputs()[&p.output], p)).collect();
    let (mut new, mut moved, mut states) = (Dag::default(), Vec::new(), HashMap::new());
    for (id, node) in dag.nodes() {
        let args: Vec<NodeId> = node.args.iter().map(|arg| moved[arg.index()]).collect();
        let mut push = |op, args: &[NodeId]| new.push(op, args, node.origin.clone());
        let in_use = |axis| Op::Slice {
            axis,
            start: 0.into(),
            length: node.ty.shape[axis].clone(),
            step: 1,
        };
        let mut value = match (&node.op, by_input.get(&id).and_then(|pair| pair.cache.as_ref())) {
            (Op::Input { name, ty }, Some(cache)) => {
                let ty = Type::new(ty.dtype, ty.shape.with_axis(cache.axis, [cache.capacity]));
                states.insert(id, push(Op::Input { name: name.clone(), ty }, &[])?);
                push(in_use(cache.axis), &[states[&id]])?
            }
            (op, _) => push(op.clone(), &args)?,
        };
        if let Some(Pair { input, cache: Some(Cache { axis, length, .. }), .. }) =
            by_output.get(&id)
            && let Some(&state) = states.get(input)
        {
            // Where the model only appends, only what it appends is written.
            let (part, start) = match (&node.op, &node.args[..]) {
                (Op::Concat { .. }, [past, _]) if past == input => (args[1], Dim::named(length)),
                _ => (value, Dim::ZERO),
            };
            let start = push(Op::Size(start), &[])?;
            let next = push(Op::UpdateSlice { axis: *axis }, &[state, part, start])?;
            value = push(in_use(*axis), &[next])?;
            new.add_update(Update { state, next }, &node.origin)?;
        }
        moved.push(value);
    }
    new.copy_names(dag, |id| Some(moved[id.index()]));
    new.copy_results(dag, |id| moved[id.index()])?;
    for pair in pairs {
        if let (Some(next), None) = (new.remove_output(&pair.output), &pair.cache) {
            new.add_update(Update { state: moved[pair.input.index()], next }, &Origin::Unknown)?;
        }
    }
    Ok(new)
}

/// `dag`, with an input whose shape tells the dimension `length`, now that no cache's does.
fn with_length(mut dag: Dag, length: &Arc<str>) -> Result<Dag, GraphError> {
    let dim = Dim::named(length);
    let axes = dag.inputs().values().flat_map(|&id| dag[id].ty.shape.iter());
    let sums = axes.filter(|size| size.names().contains(length)).map(|size| size - &dim);
    let addend = sums.filter(|addend| !addend.names().contains(length)).min();
    match addend {
        _ if !dag.dimension_names().contains(length) => Ok(dag),
        Some(addend) if addend == Dim::ZERO => Ok(dag),
        Some(addend) => {
            let solved = Dim::named(&(&dim + &addend).to_string()) - addend;
            dag.substitute(&|name| (name == &**length).then(|| solved.clone()))
        }
        None => {
            let input = Op::Input { name: length.clone(), ty: Type::new(DType::Bool, [dim]) };
            dag.push(input, &[], Origin::Unknown).map(|_| dag)
        }
    }
}
