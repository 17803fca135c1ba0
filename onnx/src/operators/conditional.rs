//! `If`. A condition that is known at import leaves just its branch.

use std::cell::RefCell;

use pleach_graph::{Dim, Value};

use super::Expansion::Many;
use super::{Outputs, Table};
use crate::Node;
use crate::known::Sequence;

pub const OPERATORS: Table = &[("If", Many(conditional))];

const BRANCHES: [&str; 2] = ["then_branch", "else_branch"];

/// What an output is made of.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Tensor,
    List(usize),
    Stacked,
}

fn conditional<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let condition = node.input(0)?;
    if let Some([holds]) = node.known.if_fixed(condition)?.as_deref() {
        return node.call_graph(BRANCHES[usize::from(*holds == Dim::ZERO)], &[]);
    }
    let (outcomes, kept) = (RefCell::new(Vec::new()), RefCell::new(Vec::new()));
    let made = RefCell::new(Vec::new());
    let branch = |name| {
        let mut outputs = node.known.sizes.in_branch(|| node.call_graph(name, &[]));
        for (at, output) in outputs.iter_mut().flatten().enumerate() {
            match kept_state(node, at, *output) {
                Some(past) => {
                    *output = past;
                    kept.borrow_mut().push((at, past.shape()));
                }
                None => made.borrow_mut().push((at, output.shape())),
            }
        }
        let mut tensors = Vec::new();
        let forms = outputs.and_then(|outputs| {
            let forms = outputs.into_iter().enumerate();
            forms.map(|(at, output)| taken_apart(node, at, output, &mut tensors)).collect()
        });
        outcomes.borrow_mut().push(forms);
        // The builder would report only that the branch which failed gives too few values.
        if let [Err(problem), _] | [_, Err(problem)] = &outcomes.borrow()[..] {
            let _ = node.graph().fail("if", String::clone(problem));
        }
        tensors
    };
    let tensors = node.graph().if_else(condition, || branch(BRANCHES[0]), || branch(BRANCHES[1]));
    let forms: Vec<Vec<Form>> = outcomes.into_inner().into_iter().collect::<Result<_, String>>()?;
    if let Some(at) = forms[0].iter().zip(&forms[1]).position(|(a, b)| a != b) {
        node.sizes().findings().loops.read.insert((node.address(), at));
        return Err(format!("its branches give output {at} in different forms"));
    }
    for (at, past) in kept.into_inner() {
        if let Some((_, new)) = made.borrow().iter().find(|(own, new)| *own == at && *new != past) {
            new.iter().zip(past.iter()).for_each(|(new, old)| node.sizes().equate(new, old));
            return Err(format!(
                "one branch keeps a state of {past}, and the other makes it {new}"
            ));
        }
    }
    let mut tensors = tensors.into_iter();
    let put_together = |form: &Form| match *form {
        Form::Tensor => tensors.next(),
        Form::Stacked => Some(node.known.handle(Sequence::Stacked(tensors.next()?))),
        Form::List(count) => {
            Some(node.known.handle(Sequence::List(tensors.by_ref().take(count).collect())))
        }
    };
    Ok(forms[0].iter().map_while(put_together).collect())
}

/// The state that the output at `position` is the next value of, if `output` is an empty stand-in for
/// it. That is how a merged decoder says that it keeps the keys of its encoder.
fn kept_state<'g>(node: &Node<'_, 'g>, position: usize, output: Value<'g>) -> Option<Value<'g>> {
    let past = node.known.pasts.borrow().get(node.proto.outputs.get(position)?).copied();
    past.filter(|_| output.shape().elements() == Dim::ZERO)
}

/// Adds the `tensors` of the output at `position`. Sequences whose lengths differ must be stacked.
fn taken_apart<'g>(
    node: &Node<'_, 'g>,
    position: usize,
    output: Value<'g>,
    tensors: &mut Vec<Value<'g>>,
) -> Result<Form, String> {
    let must_stack = node.sizes().loops().read.contains(&(node.address(), position));
    let (form, parts) = match node.known.sequence(output) {
        None => (Form::Tensor, vec![output]),
        Some(Sequence::List(list)) if !must_stack => (Form::List(list.len()), list),
        Some(_) => (Form::Stacked, vec![node.known.stacked(output)?]),
    };
    tensors.extend(parts);
    Ok(form)
}
