//! A rewritten graph as the work that there is to do.
//!
//! A [`Flow`] lists the nodes that take time, with the wires between them. Inputs, constants and
//! reshapes take none: a reshape is the same memory as its operand. A graph is a flow of
//! [`Region`]s, each arm of which is a flow of [`KernelCall`]s. Calls that differ only in their
//! weights share a [`Signature`].

mod key;
mod neighbours;
mod region;
mod signature;

use pleach_graph::{Dag, GraphError, NodeId, Op, Tensor};

pub use self::key::bucket;
pub use self::region::{KernelCall, Region, Regions, adopted_in, kernel_count};
pub use self::signature::{Generated, Signature, Signatures, Wiring, bytes_of};

/// Where a value comes from.
#[derive(Clone)]
pub enum Wire {
    /// A position among the inputs.
    Input(usize),
    /// A constant.
    Constant(Tensor),
    /// A position among the outputs of all the nodes.
    Made(usize),
}

/// Some work, and its place in a flow.
pub struct Wired<T> {
    /// What is done.
    pub work: T,
    /// What it reads.
    pub inputs: Vec<Wire>,
    /// What it makes, as [`Wire::Made`] counts them.
    pub outputs: std::ops::Range<usize>,
}

/// The nodes of a graph that take time, in order.
pub struct Flow<T> {
    /// The nodes.
    pub nodes: Vec<Wired<T>>,
    /// The graph's results.
    pub results: Vec<Wire>,
}

/// The work that a node stands for, the wires that it reads and how many outputs it has.
type Described<T> = (T, Vec<Wire>, usize);

impl<T> Flow<T> {
    /// The position of the node that makes a [`Wire::Made`] value.
    pub fn maker(&self, value: usize) -> usize {
        self.nodes.partition_point(|node| node.outputs.end <= value)
    }

    /// The flow of `dag`. `describe` is given each node that takes time, and a way to find wires.
    fn of(
        dag: &Dag,
        mut describe: impl FnMut(NodeId, &dyn Fn(NodeId) -> Wire) -> Result<Described<T>, GraphError>,
    ) -> Result<Self, GraphError> {
        let (mut nodes, mut wires) = (Vec::new(), dag.table(Wire::Made(0)));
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
                    nodes.push(Wired { work, inputs, outputs: made..made + outputs });
                    made += outputs;
                    Wire::Made(made - outputs)
                }
            };
        }
        Ok(Self { nodes, results: dag.results().map(|id| wires[id].clone()).collect() })
    }
}
