//! Prints graphs: one statement for each node, in order, and then the results.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;

use super::literal::{is_literal_word, write_element};
use super::{VERSION, ops};
use crate::dim::is_identifier;
use crate::{Dag, Node, NodeId, Op, Table, Tensor};

/// A constant with more elements than this takes several lines, or is left out when abridging.
const ELEMENTS_PER_LINE: usize = 8;

impl fmt::Display for Dag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Printer::new(self, Elements::All, 0).document(f)
    }
}

impl Dag {
    /// The text form with `{...}` for the elements of large constants. Such text does not parse.
    pub fn abridged(&self) -> impl fmt::Display {
        fmt::from_fn(|f| Printer::new(self, Elements::Abridged, 0).document(f))
    }

    /// The text form, and then the nodes' devices. Those are no part of what a graph computes, so
    /// the plain form, which names structures in caches and feeds, leaves them out.
    pub(crate) fn write_with_pins(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "pleach {VERSION}")?;
        self.write_statements(f, Elements::All)
    }

    pub(super) fn write_statements(
        &self,
        f: &mut fmt::Formatter<'_>,
        elements: Elements<'_>,
    ) -> fmt::Result {
        Printer { has_pins: true, ..Printer::new(self, elements, 0) }.statements(f)
    }
}

/// What becomes of the elements of large constants.
#[derive(Clone, Copy)]
pub(super) enum Elements<'a> {
    All,
    Abridged,
    /// They go here by name, and so do those of named constants.
    Apart(&'a RefCell<BTreeMap<String, Tensor>>),
}

/// How a node's users refer to it.
#[derive(Clone, Copy)]
enum Label<'a> {
    Input(&'a str),
    Constant(&'a str),
    Temporary(usize),
    /// A scalar constant that has no statement of its own.
    Inline(&'a Tensor),
}

impl fmt::Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Input(name) | Self::Constant(name) => write!(f, "{}", quoted_if_needed(name)),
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
    elements: Elements<'a>,
    has_pins: bool,
    depth: usize,
}

impl<'a> Printer<'a> {
    fn new(dag: &'a Dag, elements: Elements<'a>, depth: usize) -> Self {
        let mut uses = dag.table(0_usize);
        let operands = dag.nodes().flat_map(|(_, node)| node.args.iter().copied());
        operands.chain(dag.results()).for_each(|id| uses[id] += 1);

        let (mut labels, mut temporaries) = (dag.table(Label::Temporary(0)), 0);
        dag.constants().iter().for_each(|(name, &id)| labels[id] = Label::Constant(name));
        let mut nodes = dag.nodes().peekable();
        while let Some((id, node)) = nodes.next() {
            // Only here does the parser put a bare number back in the same place.
            let mut only_feeds_next =
                || uses[id] == 1 && nodes.peek().is_some_and(|(_, next)| implies_dtype(next, id));
            labels[id] = match &node.op {
                Op::Input { name, .. } => Label::Input(name),
                _ if matches!(labels[id], Label::Constant(_)) => continue,
                Op::Constant(scalar) if scalar.shape().is_empty() && only_feeds_next() => {
                    Label::Inline(scalar)
                }
                _ => {
                    temporaries += 1;
                    Label::Temporary(temporaries - 1)
                }
            };
        }
        Self { dag, labels, elements, has_pins: false, depth }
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
                label @ (Label::Constant(_) | Label::Temporary(_)) => {
                    let keyword = if let Label::Constant(_) = label { "constant " } else { "" };
                    write!(f, "{margin}{keyword}{label} = ")?;
                    match &node.op {
                        Op::Constant(tensor) => self.constant(f, tensor, label)?,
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

    fn constant(
        &self,
        f: &mut fmt::Formatter<'_>,
        tensor: &Tensor,
        label: Label<'_>,
    ) -> fmt::Result {
        let large = tensor.len() > ELEMENTS_PER_LINE;
        write!(f, "{} {{", tensor.ty())?;
        match (self.elements, label) {
            (Elements::Abridged, _) if large => return f.write_str("...}"),
            (Elements::Apart(tensors), _) if large || matches!(label, Label::Constant(_)) => {
                let mut name =
                    if let Label::Constant(name) = label { name.into() } else { label.to_string() };
                // Bodies number their own temporaries.
                while tensors.borrow().get(&name).is_some_and(|other| other != tensor) {
                    name = format!("{name}.{}", tensors.borrow().len());
                }
                tensors.borrow_mut().insert(name.clone(), tensor.clone());
                return write!(f, "{name:?}}}");
            }
            _ => {}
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
        let printer = Printer::new(body, self.elements, depth + 1);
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
