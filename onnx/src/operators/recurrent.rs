//! Recurrent layers, each direction of which is a loop over its sequence.

use pleach_graph::{DType, Dim, Value};

use super::Expansion::Many;
use super::activations::activated;
use super::quantization::by_range;
use super::{Outputs, Table, share};
use crate::Node;

pub const OPERATORS: Table = &[
    ("RNN", Many(|node| layer(node, Kind::Plain))),
    ("GRU", Many(|node| layer(node, Kind::Gated))),
    ("LSTM", Many(|node| layer(node, Kind::Memory))),
    ("com.microsoft.DynamicQuantizeLSTM", Many(|node| layer(node, Kind::Memory))),
];

/// The activations, and how many of `activation_alpha` and `activation_beta` each takes one from.
const ACTIVATIONS: [(&str, usize); 11] = [
    ("Affine", 2),
    ("Elu", 1),
    ("HardSigmoid", 2),
    ("LeakyRelu", 1),
    ("Relu", 0),
    ("ScaledTanh", 2),
    ("Sigmoid", 0),
    ("Softplus", 0),
    ("Softsign", 0),
    ("Tanh", 0),
    ("ThresholdedRelu", 1),
];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Gated,
    Memory,
}

/// One of [`ACTIVATIONS`], and its parameters.
type Activation = (&'static str, [Option<f64>; 2]);

/// A layer's parameters for one direction. Gates lie side by side along the last axis.
struct Cell<'g> {
    kind: Kind,
    width: Dim,
    weights: Value<'g>,
    /// Whether the weights came as 8-bit codes. What they multiply is then rounded to 8 bits too.
    quantizes: bool,
    bias: Option<Value<'g>>,
    peepholes: Option<Value<'g>>,
    activations: Vec<Activation>,
    clip: Option<f64>,
    resets_last: bool,
    /// Whether the forget gate is one minus the input gate.
    forgets_for_input: bool,
}

fn layer<'g>(node: &Node<'_, 'g>, kind: Kind) -> Outputs<'g> {
    let graph = node.graph();
    let batch_inward = |x: Value<'g>| if node.flag("layout") { x.transpose(0, 1) } else { x };
    let x = batch_inward(node.input(0)?);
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
        let matrix = |position: usize| {
            let weights = own(node.input(position)?);
            let Some(scales) = node.optional_input(6 + 2 * position).map(own) else {
                return Ok::<_, String>(weights.transpose(0, 1));
            };
            let zeros = node.optional_input(7 + 2 * position).map(own);
            let codes = weights.cast(x.dtype());
            Ok(zeros.map_or(codes, |zeros| codes - zeros.cast(x.dtype())) * scales)
        };
        let (weights, biases) = (matrix(2)?, node.optional_input(3).map(own));
        let half = share(&biases.map_or(Dim::ZERO, |biases| biases.dim(0)), &2.into())?;
        let cell = Cell {
            kind,
            weights,
            quantizes: node.optional_input(8).is_some(),
            bias: biases.map(|biases| biases.slice(0, &half, &half)),
            peepholes: node.optional_input(7).map(own),
            activations: activations(node, kind, direction)?,
            clip: node.float("clip"),
            resets_last: node.flag("linear_before_reset"),
            forgets_for_input: node.flag("input_forget"),
            width: weights.dim(0),
        };
        let drive = cell.rounded(x).matmul(matrix(1)?);
        let drive = biases.map_or(drive, |biases| drive + biases.slice(0, 0, half));
        let zeros = x.scalar_like(0).broadcast([x.dim(1), cell.width.clone()]);
        let first = [5, 6].map(|at| node.optional_input(at).map(batch_inward).map_or(zeros, own));
        first.iter().for_each(|state| node.sizes().equate(&x.dim(1), &state.dim(0)));
        let turned = |x: Value<'g>| if is_reversed { x.flip(0) } else { x };
        let sequences = [drive, graph.iota(x.dim(0))].map(turned);
        let (last, outputs) = graph.scan(first, sequences, |state, [drive, step]| {
            let next = cell.step(drive, state);
            let is_live = lengths.map(|lengths| lengths.greater(step));
            let or = |new: Value<'g>, old| is_live.map_or(new, |is_live| is_live.select(new, old));
            ([or(next[0], state[0]), or(next[1], state[1])], or(next[0], zeros))
        });
        // A sequence of no steps ends in zeros, as in ONNX Runtime.
        let last = last.map(|last| lengths.map_or(last, |own| own.greater(0).select(last, zeros)));
        for (all, one) in results.iter_mut().zip([turned(outputs), last[0], last[1]]) {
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
    let mut parameters = ["activation_alpha", "activation_beta"]
        .map(|name| node.floats(name).unwrap_or_default().iter().map(|&own| f64::from(own)));
    let mut activation = |name: &&str| {
        let found = ACTIVATIONS.iter().find(|(own, _)| own.eq_ignore_ascii_case(name));
        let &(name, count) = found.ok_or(format!("the activation {name:?} is not supported"))?;
        Ok((name, [0, 1].map(|at| (at < count).then(|| parameters[at].next()).flatten())))
    };
    let all = named.iter().map(&mut activation).collect::<Result<Vec<_>, String>>()?;
    Ok(all.chunks_exact(usual.len()).nth(direction).ok_or("it has too few activations")?.to_vec())
}

impl<'g> Cell<'g> {
    fn gate(&self, gates: Value<'g>, position: usize) -> Value<'g> {
        gates.slice(-1, &self.width * position, &self.width)
    }

    fn rounded(&self, x: Value<'g>) -> Value<'g> {
        if !self.quantizes {
            return x;
        }
        let [codes, step, zero] = by_range(x);
        codes.dequantize(step, Some(zero))
    }

    fn activate(&self, position: usize, x: Value<'g>) -> Value<'g> {
        self.unclipped(position, self.clip.map_or(x, |clip| x.clamp(-clip, clip)))
    }

    fn unclipped(&self, position: usize, x: Value<'g>) -> Value<'g> {
        let (name, parameters) = self.activations[position];
        activated(name, x, parameters).expect("each of the activations is known there")
    }

    /// The next hidden state and memory, where `drive` is what the input adds to the gates.
    fn step(&self, drive: Value<'g>, [hidden, memory]: [Value<'g>; 2]) -> [Value<'g>; 2] {
        // What `x` adds to so many gates from the `first`.
        let echo_of = |x: Value<'g>, first: usize, count: usize| {
            let part = |all: Value<'g>| all.slice(-1, &self.width * first, &self.width * count);
            let product = self.rounded(x).matmul(part(self.weights));
            self.bias.map_or(product, |bias| product + part(bias))
        };
        let count = match self.kind {
            Kind::Plain => 1,
            Kind::Gated => 2 + usize::from(self.resets_last),
            Kind::Memory => 4,
        };
        let echo = echo_of(hidden, 0, count);
        let gates = drive.slice(-1, 0, &self.width * count) + echo;
        match self.kind {
            Kind::Plain => [self.activate(0, gates), memory],
            Kind::Gated => {
                let [keep, reset] = [0, 1].map(|at| self.activate(0, self.gate(gates, at)));
                let recalled = match self.resets_last {
                    true => reset * self.gate(echo, 2),
                    false => echo_of(reset * hidden, 2, 1),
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
                let enter = opening(0, memory);
                let keep = if self.forgets_for_input { 1.0 - enter } else { opening(2, memory) };
                let memory = keep * memory + enter * fresh;
                [opening(1, memory) * self.unclipped(2, memory), memory]
            }
        }
    }
}
