//! Making a failing case small enough to read.

use pleach_graph::{Dag, Dim, NodeId, Op, OpClass, Origin, Tensor};

use super::{Case, Run, pruned};

/// Cuts away the start and the end of `case`, for as long as it still `fails`.
pub fn minimised(mut case: Case, fails: impl Fn(&Case) -> bool) -> Case {
    loop {
        let computed = case.dag.nodes().filter(|(_, node)| {
            let is_free = |size: &Dim| size.evaluate(&case.runs[0].sizes).is_some();
            node.op.class() != OpClass::Source && node.ty.shape.iter().all(is_free)
        });
        let ids: Vec<_> = computed.map(|(id, _)| id).collect();
        let endings = ids.iter().map(|&id| ending_at(&case, id));
        let beginnings = ids
            .iter()
            .rev()
            .filter(|&&id| case.dag[id].op.class() != OpClass::Control)
            .map(|&id| beginning_at(&case, id));
        let is_better = |smaller: &Case| smaller.dag.len() < case.dag.len() && fails(smaller);
        let Some(smaller) = endings.chain(beginnings).find(is_better) else { return case };
        case = smaller;
    }
}

/// The case with `last` as its only result.
fn ending_at(case: &Case, last: NodeId) -> Case {
    let mut dag = Dag::default();
    case.dag.nodes().for_each(|(_, node)| _ = dag.push_like(node, &node.args).unwrap());
    dag.add_output("y", last, &Origin::Unknown).unwrap();
    with_graph(case, &dag, |_| unreachable!("there is no new input"))
}

/// The case with an input in place of `first`, holding its reference value.
fn beginning_at(case: &Case, first: NodeId) -> Case {
    let name =
        (0..).map(|n| format!("cut{n}")).find(|name| !case.dag.inputs().contains_key(&**name));
    let input = Op::Input { name: name.unwrap().into(), ty: case.dag[first].ty.clone() };
    let dag = case.dag.rebuild(|new, id, args| match id == first {
        true => new.push(input.clone(), &[], Origin::Unknown),
        false => new.push_like(&case.dag[id], args),
    });
    let start = ending_at(case, first);
    with_graph(case, &dag.unwrap(), |run| start.runs[run].reference(&start.dag).remove(0))
}

fn with_graph(case: &Case, dag: &Dag, new_input: impl Fn(usize) -> Tensor) -> Case {
    let dag = pruned(dag);
    let runs = case.runs.iter().enumerate().map(|(nth, run)| {
        let input = |name| match case.dag.inputs().get_index_of(name) {
            Some(position) => run.inputs[position].clone(),
            None => new_input(nth),
        };
        Run { sizes: run.sizes.clone(), inputs: dag.inputs().keys().map(input).collect() }
    });
    Case { runs: runs.collect(), dag }
}
