//! Puts nodes after those that they read, and otherwise keeps the order of the file.

use std::collections::{HashMap, HashSet};

use crate::{ImportError, proto};

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Unseen,
    Waiting,
    Placed,
}

pub fn sorted(nodes: &[proto::Node]) -> Result<Vec<&proto::Node>, ImportError> {
    let mut producers = HashMap::new();
    for (position, node) in nodes.iter().enumerate() {
        for name in node.outputs.iter().filter(|name| !name.is_empty()) {
            if producers.insert(name.as_str(), position).is_some() {
                return Err(ImportError::invalid(
                    node.describe(),
                    format!("{name:?} is defined twice"),
                ));
            }
        }
    }
    let mut marks = vec![Mark::Unseen; nodes.len()];
    let mut order = Vec::with_capacity(nodes.len());
    let mut waiting = Vec::new();
    for root in 0..nodes.len() {
        if marks[root] == Mark::Unseen {
            marks[root] = Mark::Waiting;
            waiting.push((root, reads(&nodes[root]).into_iter()));
        }
        while let Some((position, unread)) = waiting.last_mut() {
            let Some(name) = unread.next() else {
                marks[*position] = Mark::Placed;
                order.push(&nodes[*position]);
                waiting.pop();
                continue;
            };
            match producers.get(name).map(|&producer| (producer, marks[producer])) {
                Some((producer, Mark::Unseen)) => {
                    marks[producer] = Mark::Waiting;
                    waiting.push((producer, reads(&nodes[producer]).into_iter()));
                }
                Some((producer, Mark::Waiting)) => {
                    let problem = format!("the graph has a cycle: {name:?} depends on itself");
                    return Err(ImportError::invalid(nodes[producer].describe(), problem));
                }
                _ => {}
            }
        }
    }
    Ok(order)
}

/// The names that `node` reads: its inputs, and what its subgraphs take from around them.
fn reads(node: &proto::Node) -> Vec<&str> {
    let mut names: Vec<_> = node.inputs.iter().map(String::as_str).collect();
    for graph in node.subgraphs() {
        let results = graph.nodes.iter().flat_map(|node| &node.outputs);
        let initializers = graph.initializers.iter().map(|tensor| &tensor.name);
        let inputs = graph.inputs.iter().map(|input| &input.name);
        let own: HashSet<_> =
            results.chain(initializers).chain(inputs).map(String::as_str).collect();
        let outputs = graph.outputs.iter().map(|output| output.name.as_str());
        names
            .extend(graph.nodes.iter().flat_map(reads).chain(outputs).filter(|n| !own.contains(n)));
    }
    names
}
