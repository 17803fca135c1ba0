//! Recurrent layers, unrolled over a sequence whose length is a number.

use pleach_graph::{DType, Dim, Value};

use super::Expansion::Many;
use super::{Outputs, Table, number, share};
use crate::Node;

pub const OPERATORS: Table = &[
    ("RNN", Many(|node| unroll(node, Kind::Plain))),
    ("GRU", Many(|node| unroll(node, Kind::Gated))),
    ("LSTM", Many(|node| unroll(node, Kind::Memory))),
];

/// The most steps that are unrolled. Each adds a few dozen nodes to the graph.
const MAX_STEPS: i64 = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Gated,
    Memory,
}

type Activation = for<'g> fn(Value<'g>) -> Value<'g>;

/// A layer's parameters for one direction. Gates lie side by side along the last axis.
struct Cell<'g> {
    kind: Kind,
    width: Dim,
    weights: Value<'g>,
    bias: Option<Value<'g>>,
    peepholes: Option<Value<'g>>,
    activations: Vec<Activation>,
    clip: Option<f64>,
    resets_last: bool,
}

fn unroll<'g>(node: &Node<'_, 'g>, kind: Kind) -> Outputs<'g> {
    require!(!node.flag("input_forget"), "coupled input and forget gates are not supported");
    let graph = node.graph();
    let batch_inward = |x: Value<'g>| if node.flag("layout") { x.transpose(0, 1) } else { x };
    let x = batch_inward(node.input(0)?);
    let steps = number(&x.dim(0))?;
    require!((1..=MAX_STEPS).contains(&steps), "it has {steps} steps, not 1 to {MAX_STEPS}");
    let reversals = match node.string("direction").unwrap_or("forward") {
        "forward" => &[false][..],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => return Err(format!("the direction {other:?} is not supported")),
    };
    let lengths = node.optional_input(4).map(|lengths| lengths.cast(DType::I64).unsqueeze(1));

    let mut results = [const { Vec::new() }; 3];
    for (direction, &is_reversed) in reversals.iter().enumerate() {
        let own = |x: Value<'g>| x.slice(0, direction, 1).squeeze(0);
        let (width, biases) = (node.input(2)?.dim(2), node.optional_input(3).map(own));
        let half = share(&biases.map_or(Dim::ZERO, |biases| biases.dim(0)), &2.into())?;
        let cell = Cell {
            kind,
            weights: own(node.input(2)?).transpose(0, 1),
            bias: biases.map(|biases| biases.slice(0, &half, &half)),
            peepholes: node.optional_input(7).map(own),
            activations: activations(node, kind, direction)?,
            clip: node.float("clip"),
            resets_last: node.flag("linear_before_reset"),
            width,
        };
        let drive = x.matmul(own(node.input(1)?).transpose(0, 1));
        let drive = biases.map_or(drive, |biases| drive + biases.slice(0, 0, half));
        let zeros = x.scalar_like(0).broadcast([x.dim(1), cell.width.clone()]);
        let mut state =
            [5, 6].map(|at| node.optional_input(at).map(batch_inward).map_or(zeros, own));
        let mut outputs = vec![zeros; steps as usize];
        for step in (0..steps).map(|step| if is_reversed { steps - 1 - step } else { step }) {
            let next = cell.step(drive.slice(0, step, 1).squeeze(0), state);
            let is_live = lengths.map(|lengths| lengths.greater(step));
            let or = |new: Value<'g>, old| is_live.map_or(new, |is_live| is_live.select(new, old));
            outputs[step as usize] = or(next[0], zeros).unsqueeze(0);
            state = [or(next[0], state[0]), or(next[1], state[1])];
        }
        for (all, one) in results.iter_mut().zip([graph.concat(&outputs, 0), state[0], state[1]]) {
            all.push(one.unsqueeze(-3));
        }
    }
    let [all, last, memory] = results.map(|directions| graph.concat(&directions, -3));
    let all = if node.flag("layout") { all.permute(&[2, 0, 1, 3]) } else { all };
    let memory = (kind == Kind::Memory).then_some(memory);
    Ok([all].into_iter().chain([last].into_iter().chain(memory).map(batch_inward)).collect())
}

fn activations(node: &Node, kind: Kind, direction: usize) -> Result<Vec<Activation>, String> {
    let usual = match kind {
        Kind::Plain => &["Tanh"][..],
        Kind::Gated => &["Sigmoid", "Tanh"],
        Kind::Memory => &["Sigmoid", "Tanh", "Tanh"],
    };
    let named = node.strings("activations").unwrap_or(usual.repeat(2));
    let names =
        named.chunks_exact(usual.len()).nth(direction).ok_or("it has too few activations")?;
    let activation = |name: &&str| -> Result<Activation, String> {
        match &*name.to_lowercase() {
            "sigmoid" => Ok(|x| x.sigmoid()),
            "tanh" => Ok(|x| x.tanh()),
            "relu" => Ok(|x| x.relu()),
            _ => Err(format!("the activation {name:?} is not supported")),
        }
    };
    names.iter().map(activation).collect()
}

impl<'g> Cell<'g> {
    fn gate(&self, gates: Value<'g>, position: usize) -> Value<'g> {
        gates.slice(-1, &self.width * position, &self.width)
    }

    fn activate(&self, position: usize, x: Value<'g>) -> Value<'g> {
        self.activations[position](self.clip.map_or(x, |clip| x.clamp(-clip, clip)))
    }

    /// The next hidden state and memory, where `drive` is what the input adds to the gates.
    fn step(&self, drive: Value<'g>, [hidden, memory]: [Value<'g>; 2]) -> [Value<'g>; 2] {
        let biased = |x: Value<'g>| self.bias.map_or(x, |bias| x + bias);
        let echo = biased(hidden.matmul(self.weights));
        let gates = drive + echo;
        match self.kind {
            Kind::Plain => [self.activate(0, gates), memory],
            Kind::Gated => {
                let [keep, reset] = [0, 1].map(|at| self.activate(0, self.gate(gates, at)));
                let recalled = if self.resets_last {
                    reset * self.gate(echo, 2)
                } else {
                    let product = (reset * hidden).matmul(self.gate(self.weights, 2));
                    self.bias.map_or(product, |bias| product + self.gate(bias, 2))
                };
                let fresh = self.activate(1, self.gate(drive, 2) + recalled);
                [(1.0 - keep) * fresh + keep * hidden, memory]
            }
            Kind::Memory => {
                let opening = |at, memory| {
                    let gate = self.gate(gates, at);
                    self.activate(
                        0,
                        self.peepholes.map_or(gate, |p| gate + self.gate(p, at) * memory),
                    )
                };
                let fresh = self.activate(1, self.gate(gates, 3));
                let memory = opening(2, memory) * memory + opening(0, memory) * fresh;
                [opening(1, memory) * self.activations[2](memory), memory]
            }
        }
    }
}
