//! Subgraphs: parts of a graph, copied out as graphs of their own.

use std::collections::BTreeSet;
use std::sync::Arc;

use pleach_graph::{Backing, Dag, Fused, GraphError, NodeId, Op, Table};
use rustc_hash::FxHashMap;

/// Part of a graph. Constants that it reads are copied into its body, which costs nothing.
#[derive(Clone, Debug)]
pub struct Subgraph {
    /// The part alone, with inputs `in0, in1, ...` and outputs `out0, out1, ...`.
    pub body: Dag,
    /// The values in the whole graph that are its inputs.
    pub inputs: Vec<NodeId>,
    /// The values in the whole graph that are its outputs.
    pub outputs: Vec<NodeId>,
}

impl Subgraph {
    /// All that `outputs` need, back to the graph's inputs and the values that are `outside`.
    ///
    /// Nodes are numbered in the order in which the outputs need them, so regions of the same
    /// structure come out equal wherever they stand.
    pub fn extract(
        dag: &Dag,
        outputs: &[NodeId],
        outside: impl Fn(NodeId) -> bool,
    ) -> Result<Self, GraphError> {
        let (mut body, mut inputs) = (Dag::default(), Vec::new());
        let mut moved = FxHashMap::<NodeId, NodeId>::default();
        let mut stack: Vec<NodeId> = outputs.iter().rev().copied().collect();
        while let Some(&id) = stack.last() {
            let node = &dag[id];
            let is_input = match node.op {
                Op::Input { .. } => true,
                Op::Constant(_) => false,
                _ => outside(id),
            };
            let copy = if let Some(&copy) = moved.get(&id) {
                copy
            } else if is_input {
                inputs.push(id);
                body.push_numbered_input(node.ty.clone())?
            } else if !node.args.iter().all(|arg| moved.contains_key(arg)) {
                stack.extend(node.args.iter().rev());
                continue;
            } else {
                body.push_like(node, &node.args.iter().map(|arg| moved[arg]).collect::<Vec<_>>())?
            };
            moved.insert(id, copy);
            stack.pop();
        }
        outputs.iter().try_for_each(|id| body.add_numbered_output(moved[id]))?;
        Ok(Self { body, inputs, outputs: outputs.to_vec() })
    }

    /// The node `id` alone.
    pub fn of_node(dag: &Dag, id: NodeId) -> Result<Self, GraphError> {
        Self::extract(dag, &[id], |other| other != id)
    }
}

/// All that `outputs` need, back to and with the values that are `outside`, operands first.
pub(crate) fn cone(dag: &Dag, outputs: &[NodeId], outside: impl Fn(NodeId) -> bool) -> Vec<NodeId> {
    let (mut needed, mut stack) = (BTreeSet::new(), outputs.to_vec());
    while let Some(id) = stack.pop() {
        if needed.insert(id) && !outside(id) {
            stack.extend(&dag[id].args);
        }
    }
    needed.into_iter().collect()
}

/// What stands for a region in a contracted graph.
pub(crate) enum Replacement {
    /// Its own primitives.
    Primitives,
    /// One Branch or Fused node.
    Node(Op),
}

impl Replacement {
    /// One generated kernel for all of `region`.
    pub(crate) fn generated(region: &Subgraph) -> Self {
        let fused = Fused { backing: Backing::Generated, body: region.body.clone() };
        Self::Node(Op::Fused(Arc::new(fused)))
    }
}

/// `dag` with each of `regions`, which are in an order in which they can run, replaced as `replace`
/// says. Between the regions there may be only inputs, constants and reshapes.
pub(crate) fn contract(
    dag: &Dag,
    regions: Vec<Subgraph>,
    mut replace: impl FnMut(&Subgraph) -> Result<Replacement, GraphError>,
) -> Result<Dag, GraphError> {
    let mut new = Contraction { old: dag, dag: Dag::default(), moved: dag.table(None) };
    for &input in dag.inputs().values() {
        new.carry_over(input)?;
    }
    for region in regions {
        let args =
            region.inputs.iter().map(|&id| new.carry_over(id)).collect::<Result<Vec<_>, _>>()?;
        let results = match replace(&region)? {
            Replacement::Primitives => inline(&mut new.dag, &region.body, &args)?,
            Replacement::Node(op) => {
                let origin = dag[region.outputs[0]].origin.clone();
                let mut results = vec![new.dag.push(op, &args, origin.clone())?];
                for position in 1..region.outputs.len() {
                    results.push(new.dag.push(
                        Op::Output(position),
                        &results[..1],
                        origin.clone(),
                    )?);
                }
                results
            }
        };
        region.outputs.iter().zip(results).for_each(|(&old, result)| new.moved[old] = Some(result));
    }
    for result in dag.results() {
        new.carry_over(result)?;
    }
    new.dag.copy_results(dag, |id| new.moved[id].expect("carried over above"))?;
    Ok(new.dag)
}

struct Contraction<'a> {
    old: &'a Dag,
    dag: Dag,
    moved: Table<Option<NodeId>>,
}

impl Contraction<'_> {
    /// The new graph's value for `id`, copying the nodes between regions that it needs.
    fn carry_over(&mut self, id: NodeId) -> Result<NodeId, GraphError> {
        let mut needed = cone(self.old, &[id], |id| self.moved[id].is_some());
        needed.retain(|&id| self.moved[id].is_none());
        for id in needed {
            let args: Vec<_> =
                self.old[id].args.iter().filter_map(|&arg| self.moved[arg]).collect();
            self.moved[id] = Some(self.dag.push_like(&self.old[id], &args)?);
        }
        Ok(self.moved[id].expect("copied above"))
    }
}

/// `dag` with the primitives of each Branch and Fused node in its place.
pub(crate) fn primitives(dag: &Dag) -> Result<Dag, GraphError> {
    let mut results = dag.table(Vec::new());
    dag.rebuild(|new, id, args| match (&dag[id].op, dag[id].op.body()) {
        (&Op::Output(position), _) => Ok(results[dag[id].args[0]][position]),
        (_, Some(body)) => {
            results[id] = inline(new, body, args)?;
            dag[id].origin.pin().into_iter().for_each(|device| new.pin(results[id][0], device));
            Ok(results[id][0])
        }
        _ => new.push_like(&dag[id], args),
    })
}

/// Adds the nodes of `body` to `dag`, reading `args` for its inputs, and gives its outputs.
pub(crate) fn inline(
    dag: &mut Dag,
    body: &Dag,
    args: &[NodeId],
) -> Result<Vec<NodeId>, GraphError> {
    let (mut moved, mut args) = (Vec::with_capacity(body.len()), args.iter());
    for (_, node) in body.nodes() {
        moved.push(match node.op {
            Op::Input { .. } => *args.next().expect("one argument for each input"),
            _ => {
                let operands: Vec<_> = node.args.iter().map(|arg| moved[arg.index()]).collect();
                dag.push_like(node, &operands)?
            }
        });
    }
    Ok(body.outputs().values().map(|id| moved[id.index()]).collect())
}

/// The value whose memory `id` is another shape of.
pub(crate) fn beneath_reshapes(dag: &Dag, mut id: NodeId) -> NodeId {
    while let Op::Reshape(_) = dag[id].op {
        id = dag[id].args[0];
    }
    id
}
