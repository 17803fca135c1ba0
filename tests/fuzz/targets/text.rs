//! Any text is refused, or is a graph that prints, parses back and can be rewritten.

#![no_main]

use pleach_fusion::{Fusion, rewrite};
use pleach_graph::Dag;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(dag) = text.parse::<Dag>() else { return };
    // A dimension that an op works out may be past the limit for one that is written.
    match dag.to_string().parse::<Dag>() {
        Ok(again) => assert_eq!(again, dag),
        Err(error) => assert!(error.problem().contains("limit"), "{error}"),
    }
    if dag.verify().is_ok() && dag.has_only_primitives() {
        let _ = rewrite(&dag, Fusion::On);
    }
});
