//! Which tasks can be the first to fail a run.
//!
//! An embedding's gradient is the last thing that a step of training computes, and it has indices. But
//! they are those of the gather that the step began with, so a bad one has shown long before.

use indexmap::IndexSet;
use pleach_graph::{Backing, Dag, Dim, NodeId, Op, OpClass, Shape, Table};
use rustc_hash::FxHashSet;

use crate::tasks::{Task, Tasks};

/// Some elements, in whatever shape. Equal terms have equal elements, in whichever task they stand.
#[derive(PartialEq, Eq, Hash)]
enum Term {
    Value(usize),
    /// Each operand is the number of a term, with its shape.
    Computed(Op, Vec<(usize, Shape)>),
}

/// By task: whether it can fail although the devices work and the tasks before it have not failed.
pub(super) fn may_fail_first(tasks: &Tasks) -> Vec<bool> {
    let (mut terms, mut checked) = (IndexSet::new(), FxHashSet::default());
    let may_fail = |task: &Task| {
        let (kernel, body) = (&task.kernel, task.kernel.signature.body());
        if !kernel.wiring.faults || *kernel.signature.backing() != Backing::Generated {
            return kernel.may_fail();
        }
        let (numbers, is_whole) = (number_indices(tasks, task, &mut terms), computed_whole(body));
        let mut is_first = false;
        for own in body.index_uses() {
            let check = (numbers[own.indices], own.range());
            is_first |= !checked.contains(&check);
            let is_gather = body[own.node].op.class() == OpClass::Gather;
            if is_gather && is_whole[own.node] && reads_all(body, own.node, own.indices) {
                checked.insert(check);
            }
        }
        is_first
    };
    tasks.list.iter().map(may_fail).collect()
}

/// The number among `terms` of each node that the indices of `task` are computed from.
fn number_indices(tasks: &Tasks, task: &Task, terms: &mut IndexSet<Term>) -> Table<usize> {
    let body = task.kernel.signature.body();
    let needed = body.needed_for(body.index_uses().map(|own| own.indices).collect());
    let mut numbers = body.table(0);
    for (id, node) in body.nodes().filter(|(id, _)| needed[*id]) {
        let term = match &node.op {
            Op::Reshape(_) => {
                numbers[id] = numbers[node.args[0]];
                continue;
            }
            Op::Input { name, .. } => {
                let value = task.inputs[body.inputs().get_index_of(name).expect("it is an input")];
                let constant = tasks.constant(value).map(|tensor| Op::Constant(tensor.clone()));
                constant.map_or(Term::Value(value), |op| Term::Computed(op, Vec::new()))
            }
            op => {
                let operands =
                    node.args.iter().map(|&arg| (numbers[arg], body[arg].ty.shape.clone()));
                Term::Computed(op.clone(), operands.collect())
            }
        };
        numbers[id] = terms.insert_full(term).0;
    }
    numbers
}

/// The nodes of which a kernel is sure to compute every element. Of a sliced one it computes a part.
fn computed_whole(body: &Dag) -> Table<bool> {
    let mut is_whole = body.table(false);
    body.results().for_each(|id| is_whole[id] = true);
    for (id, node) in body.nodes().rev() {
        for &arg in &node.args {
            let passes_on = match node.op.class() {
                OpClass::Reduce => true,
                OpClass::Elementwise => reads_all(body, id, arg),
                _ => matches!(node.op, Op::Reshape(_) | Op::Permute(_)),
            };
            is_whole[arg] |= is_whole[id] && passes_on;
        }
    }
    is_whole
}

/// Whether `id` has some elements for each of `arg`, whatever the sizes.
fn reads_all(body: &Dag, id: NodeId, arg: NodeId) -> bool {
    let [own, operand] = [id, arg].map(|id| body[id].ty.shape.elements());
    own.exact_div(&operand).as_ref().and_then(Dim::known) > Some(0)
}
