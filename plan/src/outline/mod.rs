//! Outlines: what is left of a graph's control flow once its straight stretches are cut out.
//!
//! Each stretch is a *block*: a graph without control flow, which is fused, tuned and planned like any
//! other, for the buckets of its own dimensions. Values pass between blocks in numbered *registers*, of
//! which the first are the inputs. Sizes pass by name.

mod blocks;
mod cut;
mod loops;
mod release;
mod text;

use std::sync::Arc;

use pleach_graph::{Bind, Dag, Dim, Origin};

/// The order in which blocks run.
pub struct Outline {
    /// What a run does.
    pub steps: Vec<Control>,
    /// There is at least one, and one step runs each.
    pub blocks: Vec<Block>,
    /// The registers of the outputs, and then of the next values of the state.
    pub results: Vec<usize>,
    /// How many registers there are.
    pub registers: usize,
}

/// A stretch without control flow.
pub struct Block {
    /// What it computes. An input that it may write over is state, and the result is its next value.
    pub dag: Dag,
    /// The register of each input.
    pub inputs: Vec<usize>,
    /// The register of each result.
    pub results: Vec<usize>,
    /// Whether it is in a loop.
    pub is_repeated: bool,
    /// Whether it may write over state of the whole graph, which a step that fails must get back.
    pub writes_state: bool,
}

/// A step of an outline.
#[allow(missing_docs, reason = "each variant's doc describes its fields")]
pub enum Control {
    /// Runs the block at this position.
    Run(usize),
    /// Refuses the sizes that this graph refuses.
    Require(Box<Dag>),
    /// Takes sizes from the elements of a register.
    Bind { register: usize, bind: Arc<Bind>, origin: Origin },
    /// Copies the first register of each pair to the second, and gives names sizes, all at once.
    Pass { registers: Vec<(usize, usize)>, sizes: Vec<(Arc<str>, Dim)> },
    /// The first of `branches` if the `condition` is true, and else the second.
    If { condition: usize, branches: [Vec<Control>; 2] },
    /// `body`, `count` times.
    Repeat { count: Dim, body: Vec<Control> },
    /// `body`, while `going` is true. Trips past the end keep it false, and add nothing to `count`,
    /// so they can be taken on trust and then given up.
    While { going: usize, count: usize, body: Vec<Control> },
    /// Empties the registers that nothing later reads.
    Release(Vec<usize>),
}

impl Control {
    /// `steps` and those within them, in order.
    pub fn all(steps: &[Self]) -> Vec<&Self> {
        let (mut all, mut pending) = (Vec::new(), Vec::from_iter(steps.iter().rev()));
        while let Some(step) = pending.pop() {
            all.push(step);
            match step {
                Self::If { branches, .. } => pending.extend(branches.iter().flatten().rev()),
                Self::Repeat { body, .. } | Self::While { body, .. } => {
                    pending.extend(body.iter().rev());
                }
                _ => {}
            }
        }
        all
    }

    /// The block that `steps` end with, if they end with one.
    pub fn last_block(steps: &[Self]) -> Option<usize> {
        match steps.iter().rfind(|step| !matches!(step, Self::Release(_)))? {
            Self::Run(block) => Some(*block),
            _ => None,
        }
    }

    /// The registers that a loop with this `body` carries from trip to trip.
    pub fn carried(body: &[Self]) -> impl Iterator<Item = usize> {
        let last = body.iter().rev().find_map(|step| match step {
            Self::Pass { registers, .. } => Some(registers),
            _ => None,
        });
        last.into_iter().flatten().map(|&(_, to)| to)
    }
}

impl Outline {
    /// Whether the host must read a value to know how a run goes on.
    pub fn depends_on_data(&self) -> bool {
        Control::all(&self.steps).iter().any(|step| {
            matches!(step, Control::Bind { .. } | Control::If { .. } | Control::While { .. })
        })
    }
}
