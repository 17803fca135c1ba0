//! Flows: a graph as a list of steps that take time, with the wires between them.
//!
//! Inputs, constants and reshapes take none: a reshape is the same memory as its operand.

use pleach_graph::{Dag, GraphError, NodeId, Op, Tensor};

/// Where a value comes from.
#[derive(Clone)]
pub(crate) enum Wire {
    Input(usize),
    Constant(Tensor),
    /// A position among the outputs of all the steps.
    Made(usize),
}

pub(crate) struct Step<T> {
    pub(crate) work: T,
    pub(crate) inputs: Vec<Wire>,
    pub(crate) outputs: std::ops::Range<usize>,
}

pub(crate) struct Flow<T> {
    pub(crate) steps: Vec<Step<T>>,
    pub(crate) results: Vec<Wire>,
}

/// The work that a node stands for, the wires that it reads and how many outputs it has.
pub(crate) type Described<T> = (T, Vec<Wire>, usize);

impl<T> Flow<T> {
    /// The flow of `dag`. `describe` is given each node that takes time, and a way to find wires.
    pub(crate) fn of(
        dag: &Dag,
        mut describe: impl FnMut(NodeId, &dyn Fn(NodeId) -> Wire) -> Result<Described<T>, GraphError>,
    ) -> Result<Self, GraphError> {
        let (mut steps, mut wires) = (Vec::new(), dag.table(Wire::Made(0)));
        let (mut inputs, mut made, live) = (0, 0, dag.live());
        for (id, node) in dag.nodes() {
            wires[id] = match &node.op {
                Op::Input { .. } => {
                    inputs += 1;
                    Wire::Input(inputs - 1)
                }
                _ if !live[id] => continue,
                Op::Constant(tensor) => Wire::Constant(tensor.clone()),
                Op::Reshape(_) => wires[node.args[0]].clone(),
                Op::Output(position) => match wires[node.args[0]] {
                    Wire::Made(first) => Wire::Made(first + position),
                    _ => unreachable!("only regions have several outputs"),
                },
                _ => {
                    let (work, inputs, outputs) = describe(id, &|arg| wires[arg].clone())?;
                    steps.push(Step { work, inputs, outputs: made..made + outputs });
                    made += outputs;
                    Wire::Made(made - outputs)
                }
            };
        }
        Ok(Self { steps, results: dag.results().map(|id| wires[id].clone()).collect() })
    }

    /// How many outputs its steps have in all.
    pub(crate) fn made(&self) -> usize {
        self.steps.last().map_or(0, |step| step.outputs.end)
    }
}
