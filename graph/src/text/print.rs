//! Prints graphs: one statement for each node, in order, and then the results.

use std::fmt;

use super::literal::{is_literal_word, write_element};
use super::{VERSION, ops};
use crate::dim::is_identifier;
use crate::{Dag, Node, NodeId, Op, Table, Tensor};

/// A constant with more elements than this takes several lines, or is left out when abridging.
const ELEMENTS_PER_LINE: usize = 8;

impl fmt::Display for Dag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Printer::new(self, false, 0).document(f)
    }
}

impl Dag {
    /// The text form with `{...}` for the elements of large constants. Such text does not parse.
    pub fn abridged(&self) -> impl fmt::Display {
        fmt::from_fn(|f| Printer::new(self, true, 0).document(f))
    }

    /// The text form, and then the nodes' devices. Those are no part of what a graph computes, so
    /// the plain form, which names structures in caches and feeds, leaves them out.
    pub(crate) fn write_with_pins(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Printer { has_pins: true, ..Printer::new(self, false, 0) }.document(f)
    }
}

/// How a node's users refer to it.
#[derive(Clone, Copy)]
enum Label<'a> {
    Input(&'a str),
    Temporary(usize),
    /// A scalar constant that has no statement of its own.
    Inline(&'a Tensor),
}

impl fmt::Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Input(name) => write!(f, "{}", quoted_if_needed(name)),
            Self::Temporary(number) => write!(f, "%{number}"),
            Self::Inline(scalar) => write_element(f, scalar, 0),
        }
    }
}

fn quoted_if_needed(name: &str) -> impl fmt::Display {
    fmt::from_fn(move |f| {
        let plain = is_identifier(name) && !is_literal_word(name);
        if plain { f.write_str(name) } else { write!(f, "{name:?}") }
    })
}

struct Printer<'a> {
    dag: &'a Dag,
    labels: Table<Label<'a>>,
    abridged: bool,
    has_pins: bool,
    depth: usize,
}

impl<'a> Printer<'a> {
    fn new(dag: &'a Dag, abridged: bool, depth: usize) -> Self {
        let mut uses = dag.table(0_usize);
        let operands = dag.nodes().flat_map(|(_, node)| node.args.iter().copied());
        operands.chain(dag.results()).for_each(|id| uses[id] += 1);

        let (mut labels, mut temporaries) = (dag.table(Label::Temporary(0)), 0);
        let mut nodes = dag.nodes().peekable();
        while let Some((id, node)) = nodes.next() {
            // Only here does the parser put a bare number back in the same place.
            let mut only_feeds_next =
                || uses[id] == 1 && nodes.peek().is_some_and(|(_, next)| implies_dtype(next, id));
            labels[id] = match &node.op {
                Op::Input { name, .. } => Label::Input(name),
                Op::Constant(scalar) if scalar.shape().is_empty() && only_feeds_next() => {
                    Label::Inline(scalar)
                }
                _ => {
                    temporaries += 1;
                    Label::Temporary(temporaries - 1)
                }
            };
        }
        Self { dag, labels, abridged, has_pins: false, depth }
    }

    fn document(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "pleach {VERSION}")?;
        self.statements(f)
    }

    fn statements(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let margin = margin(self.depth);
        for (id, node) in self.dag.nodes() {
            match self.labels[id] {
                Label::Inline(_) => {}
                label @ Label::Input(_) => writeln!(f, "{margin}input {label}: {}", node.ty)?,
                label @ Label::Temporary(_) => {
                    write!(f, "{margin}{label} = ")?;
                    match &node.op {
                        Op::Constant(tensor) => self.constant(f, tensor)?,
                        _ => self.call(f, node)?,
                    }
                    writeln!(f)?;
                }
            }
        }
        for (name, &id) in self.dag.outputs() {
            writeln!(f, "{margin}output {} = {}", quoted_if_needed(name), self.labels[id])?;
        }
        self.dag.updates().iter().try_for_each(|update| {
            writeln!(
                f,
                "{margin}update {} = {}",
                self.labels[update.state], self.labels[update.next]
            )
        })?;
        let pinned = self.dag.nodes().filter(|_| self.has_pins);
        { pinned }.try_for_each(|(id, node)| match (self.labels[id], node.origin.pin()) {
            (Label::Inline(_), _) | (_, None) => Ok(()),
            (label, Some(device)) => writeln!(f, "{margin}pin {label} to {device}"),
        })
    }

    fn constant(&self, f: &mut fmt::Formatter<'_>, tensor: &Tensor) -> fmt::Result {
        let large = tensor.len() > ELEMENTS_PER_LINE;
        write!(f, "{} {{", tensor.ty())?;
        if large && self.abridged {
            return f.write_str("...}");
        }
        for position in 0..tensor.len() {
            if position > 0 {
                f.write_str(",")?;
            }
            if large && position % ELEMENTS_PER_LINE == 0 {
                write!(f, "\n{}", margin(self.depth + 1))?;
            } else if position > 0 {
                f.write_str(" ")?;
            }
            write_element(f, tensor, position)?;
        }
        if large {
            write!(f, "\n{}", margin(self.depth))?;
        }
        f.write_str("}")
    }

    fn call(&self, f: &mut fmt::Formatter<'_>, node: &Node) -> fmt::Result {
        write!(f, "{}(", node.op.name())?;
        let mut comma = "";
        for &arg in &node.args {
            write!(f, "{comma}{}", self.labels[arg])?;
            comma = ", ";
        }
        ops::write_attributes(f, &node.op, comma)?;
        f.write_str(")")?;
        match &node.op {
            Op::Fused(fused) => self.body(f, &fused.body, self.depth),
            Op::Loop(own) => self.body(f, &own.body, self.depth),
            Op::If(own) => {
                self.body(f, &own.branches[0], self.depth)?;
                f.write_str(" else")?;
                self.body(f, &own.branches[1], self.depth)
            }
            Op::Branch(branch) => {
                writeln!(f, " {{")?;
                for arm in &branch.arms {
                    write!(f, "{}arm {}", margin(self.depth + 1), arm.gate)?;
                    self.body(f, &arm.body, self.depth + 1)?;
                    writeln!(f)?;
                }
                write!(f, "{}}}", margin(self.depth))
            }
            _ => Ok(()),
        }
    }

    fn body(&self, f: &mut fmt::Formatter<'_>, body: &Dag, depth: usize) -> fmt::Result {
        writeln!(f, " {{")?;
        let printer = Printer::new(body, self.abridged, depth + 1);
        Printer { has_pins: self.has_pins, ..printer }.statements(f)?;
        write!(f, "{}}}", margin(depth))
    }
}

/// Whether `operand` is one of `user`'s that must share a dtype with another.
fn implies_dtype(user: &Node, operand: NodeId) -> bool {
    match user.op {
        Op::Binary(_) => user.args.contains(&operand),
        Op::Select | Op::Pad { .. } => user.args[1..].contains(&operand),
        _ => false,
    }
}

fn margin(depth: usize) -> impl fmt::Display {
    fmt::from_fn(move |f| write!(f, "{:1$}", "", 2 * depth))
}
