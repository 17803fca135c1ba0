//! Runs a check on random graphs, and shrinks the first that fails.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};

use pleach_graph::reference::{Judge, Report, evaluate};
use pleach_graph::{Dag, Dim, NodeId, Op, OpClass, Origin, Tensor};
use proptest::prop_assume;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestError, TestRunner};

use crate::random::{Case, Run, pruned, recipes};

pub type Failure = Box<dyn std::error::Error>;

/// What a check found: the verdicts, or what is wrong.
pub type Outcome = Result<Report, Failure>;

/// A hunt that cannot judge more than this share of its elements proves too little.
const MOST_ILL_CONDITIONED: f64 = 0.05;

/// Holds `check` to `cases` random graphs, or to as many as `PLEACH_CASES` says.
pub fn hunt(cases: u32, check: impl Fn(&Case) -> Outcome) {
    hunt_among(cases, |_| true, check);
}

/// Like [`hunt`], among the graphs that are `wanted`.
pub fn hunt_among(cases: u32, wanted: impl Fn(&Case) -> bool, check: impl Fn(&Case) -> Outcome) {
    hunt_nested(0, cases, wanted, check);
}

/// Like [`hunt`], among graphs that have control flow.
pub fn hunt_control(cases: u32, check: impl Fn(&Case) -> Outcome) {
    hunt_nested(2, cases, |case| case.dag.has_control_flow(), check);
}

/// Like [`hunt_among`], with control flow that nests this deep.
pub fn hunt_nested(
    nesting: usize,
    cases: u32,
    wanted: impl Fn(&Case) -> bool,
    check: impl Fn(&Case) -> Outcome,
) {
    let config = Config {
        cases: setting("PLEACH_CASES").unwrap_or(cases),
        rng_seed: RngSeed::Fixed(setting("PLEACH_SEED").unwrap_or(0)),
        failure_persistence: None,
        max_shrink_iters: 100,
        max_global_rejects: u32::MAX,
        ..Config::default()
    };
    let (cases, total) = (config.cases, Cell::new(Report::default()));
    let vaguest = RefCell::new((0, String::new()));
    let recipes = recipes().prop_map(|recipe| recipe.nested(nesting));
    let outcome = TestRunner::new(config).run(&recipes, |recipe| {
        let case = recipe.case();
        prop_assume!(wanted(&case));
        let mut report = attempt(&check, &case).map_err(TestCaseError::fail)?;
        if report.ill_conditioned > vaguest.borrow().0 {
            vaguest.replace((report.ill_conditioned, case.dag.abridged().to_string()));
        }
        report += total.get();
        total.set(report);
        Ok(())
    });
    match outcome {
        Ok(()) => {}
        Err(TestError::Abort(why)) => panic!("{why}"),
        Err(TestError::Fail(why, recipe)) => {
            let case = minimised(&check, recipe.case());
            panic!("\n{case}{}", attempt(&check, &case).err().unwrap_or(why.to_string()));
        }
    }
    let Report { matched, ill_conditioned, .. } = total.get();
    let share = ill_conditioned as f64 / (matched + ill_conditioned) as f64;
    println!("{cases} graphs: {matched} elements match, {:.1}% are ill-conditioned", 100.0 * share);
    let (count, graph) = vaguest.into_inner();
    assert!(share < MOST_ILL_CONDITIONED, "{count} of them are in this graph:\n{graph}");
}

/// A number from the environment.
pub fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}")))
}

fn attempt(check: &impl Fn(&Case) -> Outcome, case: &Case) -> Result<Report, String> {
    let outcome = catch_unwind(AssertUnwindSafe(|| check(case).map_err(|error| error.to_string())));
    outcome.unwrap_or_else(|_| Err("it panicked, as printed above".into()))
}

/// Cuts away the start and the end of a failing graph, for as long as it still fails.
fn minimised(check: &impl Fn(&Case) -> Outcome, mut case: Case) -> Case {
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
            .filter(|&&id| case.dag[id].op.nested().is_empty())
            .map(|&id| beginning_at(&case, id));
        let is_better =
            |smaller: &Case| smaller.dag.len() < case.dag.len() && attempt(check, smaller).is_err();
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

impl Run {
    /// The reference results of `dag` for this run.
    pub fn reference(&self, dag: &Dag) -> Vec<Tensor> {
        evaluate(dag, &self.inputs, &self.sizes).unwrap()
    }
}

/// Judges many results of one run. Those with the same bits as earlier ones are not judged again.
pub struct Panel {
    judge: Judge,
    passed: Vec<Vec<Tensor>>,
}

impl Panel {
    pub fn new(dag: &Dag, run: &Run) -> Self {
        Self { judge: Judge::new(dag, &run.inputs, &run.sizes).unwrap(), passed: Vec::new() }
    }

    pub fn check(&mut self, results: Vec<Tensor>) -> Outcome {
        if self.passed.contains(&results) {
            return Ok(Report::default());
        }
        let report = self.judge.check(&results)?;
        self.passed.push(results);
        Ok(report)
    }
}
