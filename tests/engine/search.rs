//! The wide search, and the confirmation of choices in the whole plan.

use pleach::{DType, DeviceKind, Graph, ProgramOptions, Tuning};
use pleach_dispatch::Cache;
use pleach_kernel::{Kernel, Role};

use crate::fake::{Fake, blocking, engine, negations, prepared, winners};

fn searching() -> Tuning {
    blocking().search(true)
}

fn by_name(_: &Kernel, name: &str) -> f64 {
    match name {
        "short" => 4e5,
        "fast" | "fast but dawdles" => 6e5,
        "fair" => 8e5,
        _ => 1e6,
    }
}

fn with_variations(candidates: &[&'static str], variations: &[&'static str]) -> Fake {
    let mut fake = Fake::new(DeviceKind::Cpu, candidates, by_name);
    fake.variations = variations.into();
    fake
}

#[test]
fn what_a_search_finds_is_checked_kept_and_pinned() {
    let folder = tempfile::tempdir().unwrap();
    let start = |tuning| {
        let fake = with_variations(&["dawdles"], &["panics", "short", "fair", "fast"]);
        engine(vec![fake.source()], tuning, Cache::in_folder(folder.path().into(), 1 << 20))
    };
    let graph = negations(&[4096]);
    assert_eq!(winners(&prepared(&start(blocking()), &graph)), ["dawdles"]);
    assert_eq!(winners(&prepared(&start(searching()), &graph)), ["fast"]);
    for later in [blocking(), searching()].map(start) {
        let program = prepared(&later, &graph);
        assert_eq!((winners(&program), later.statistics().measured), (vec!["fast".into()], 0));
        let pinned = ProgramOptions::new().pinned_plans(program.pin_plans().unwrap());
        assert_eq!(winners(&later.compile_with(&graph, pinned).unwrap()), ["fast"]);
    }
}

#[test]
fn a_winner_that_slows_the_whole_plan_is_undone() {
    let graph = negations(&[4096]);
    let winner = |tuning| {
        let fake = with_variations(&["plain", "fast but dawdles"], &[]);
        winners(&prepared(&fake.engine(tuning), &graph))
    };
    assert_eq!(winner(blocking()), ["fast but dawdles"]);
    assert_eq!(winner(searching()), ["plain"]);
}

#[test]
fn a_search_weighs_cuts_that_are_not_on_offer() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, [64, 64]);
    g.output("y", ((x * x + x).sum(1) * 2.0 + 1.0).exp());
    // A reduction is slow here with anything after it, and every kernel has its price.
    let ns = |kernel: &Kernel, name: &str| {
        let is_mixed = !kernel.axes_of(Role::Reduced).is_empty() && kernel.body.len() > 6;
        (if is_mixed { 3e6 } else { 1e6 }) * if name == "quick" { 0.9 } else { 1.0 }
    };
    let folder = tempfile::tempdir().unwrap();
    let kernels = |tuning| {
        let fake = Fake::new(DeviceKind::Cpu, &["dawdles", "quick"], ns);
        let cache = Cache::in_folder(folder.path().into(), 1 << 20);
        winners(&prepared(&engine(vec![fake.source()], tuning, cache), &g)).len()
    };
    assert_eq!([blocking(), searching(), blocking()].map(kernels), [1, 2, 2]);
}
