//! Runs a check on random graphs, and shrinks the first that fails.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};

use pleach_graph::reference::Report;
use pleach_random::{Case, Outcome, minimised, recipes};
use proptest::prop_assume;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestError, TestRunner};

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
            let case = minimised(recipe.case(), |case| attempt(&check, case).is_err());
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
