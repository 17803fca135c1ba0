//! Pairs of regions that one kernel could compute, and so keep a value out of memory.

use std::sync::Arc;

use pleach_graph::{Backing, Dag, GraphError, NodeId, Op, Origin};
use rustc_hash::FxHashMap;

use super::{Regions, Signature, Wire};
use crate::subgraph::inline;

impl Regions {
    /// Each region whose outputs only one other region reads, with that one.
    pub fn neighbours(&self) -> Vec<[usize; 2]> {
        let nodes = &self.flow.nodes;
        let mut readers = vec![Vec::new(); nodes.len()];
        let reads = nodes.iter().map(|own| &own.inputs).chain([&self.flow.results]).enumerate();
        for (reader, wires) in reads {
            for wire in wires {
                if let Wire::Made(value) = wire {
                    readers[self.flow.maker(*value)].push(reader);
                }
            }
        }
        let pairs = readers.into_iter().enumerate().filter_map(|(maker, readers)| {
            let &first = readers.first().filter(|&&first| first < nodes.len())?;
            readers.iter().all(|&reader| reader == first).then_some([maker, first])
        });
        pairs.collect()
    }

    /// The signature of two [neighbours](Self::neighbours) together.
    pub fn joined(&self, [maker, reader]: [usize; 2]) -> Result<Arc<Signature>, GraphError> {
        let (mut body, mut constant) = (Dag::default(), Vec::new());
        let (mut values, mut results) = (FxHashMap::<_, NodeId>::default(), Vec::new());
        for region in [maker, reader].map(|position| &self.flow.nodes[position]) {
            let (signature, mut operands) = (&region.work.signature, Vec::new());
            for (position, ty) in signature.input_types().enumerate() {
                let source = region.inputs.get(position).and_then(Source::of);
                let operand = match source.and_then(|source| values.get(&source)) {
                    Some(&id) if body[id].ty == *ty => id,
                    Some(&id) => {
                        body.push(Op::Reshape(ty.shape.clone()), &[id], Origin::Unknown)?
                    }
                    None => {
                        constant.push(signature.constant()[position]);
                        let id = body.push_numbered_input(ty.clone())?;
                        values.extend(source.zip(Some(id)));
                        id
                    }
                };
                operands.push(operand);
            }
            results = inline(&mut body, signature.body(), &operands)?;
            values.extend(region.outputs.clone().map(Source::Made).zip(results.iter().copied()));
        }
        results.into_iter().try_for_each(|result| body.add_numbered_output(result))?;
        Ok(Signature::new(body, constant, Backing::Generated))
    }
}

/// A wire that can be told from others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    Input(usize),
    Made(usize),
}

impl Source {
    fn of(wire: &Wire) -> Option<Self> {
        match *wire {
            Wire::Input(input) => Some(Self::Input(input)),
            Wire::Made(value) => Some(Self::Made(value)),
            Wire::Constant(_) => None,
        }
    }
}
