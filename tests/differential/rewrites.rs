//! Rewriting keeps a graph's meaning in every arm, and the text form keeps the graph.

use std::sync::Arc;

use pleach_fusion::{Fusion, rewrite};
use pleach_graph::reference::{Report, evaluate};
use pleach_graph::{Branch, Dag, Op};
use pleach_random::Panel;

use crate::hunt::hunt;

/// More than any Branch has.
pub const ARMS: usize = 4;

/// The graph with each Branch's `arm`th arm, counted round and round, as its only one.
fn taking_arm(dag: &Dag, arm: usize) -> Dag {
    let taken = dag.rebuild(|new, id, args| match &dag[id].op {
        Op::Branch(branch) => {
            let arms = vec![branch.arms[arm % branch.arms.len()].clone()];
            new.push(Op::Branch(Arc::new(Branch { arms })), args, dag[id].origin.clone())
        }
        _ => new.push_like(&dag[id], args),
    });
    taken.unwrap()
}

/// The graph without its roundings, which the text form leaves out.
fn as_printed(dag: &Dag) -> Dag {
    let mut printed = Dag::default();
    for (_, node) in dag.nodes() {
        let mut op = node.op.clone();
        let bodies = match &mut op {
            Op::Branch(own) => {
                Arc::make_mut(own).arms.iter_mut().map(|arm| &mut arm.body).collect()
            }
            Op::Fused(own) => vec![&mut Arc::make_mut(own).body],
            _ => Vec::new(),
        };
        bodies.into_iter().for_each(|body| *body = as_printed(body));
        printed.push(op, &node.args, node.origin.clone()).unwrap();
    }
    printed.copy_results(dag, |id| id).unwrap();
    printed
}

#[test]
fn every_arm_means_what_the_graph_means() {
    hunt(500, |case| {
        let rewritten = rewrite(&case.dag, Fusion::On)?.dag;
        rewritten.verify()?;
        if rewritten.to_string().parse::<Dag>()? != as_printed(&rewritten) {
            return Err(format!("this does not parse back:\n{rewritten}").into());
        }
        let mut arms = Vec::from_iter((0..ARMS).map(|arm| taking_arm(&rewritten, arm)));
        arms.dedup();
        let mut report = Report::default();
        for run in &case.runs {
            let mut panel = Panel::new(&case.dag, run);
            for dag in &arms {
                let results = evaluate(dag, &run.inputs, &run.sizes)?;
                report +=
                    panel.check(results).map_err(|why| format!("{why}, in\n{}", dag.abridged()))?;
            }
        }
        Ok(report)
    });
}
