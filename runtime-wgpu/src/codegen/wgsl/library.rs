//! WGSL functions for the operations that the language lacks or leaves to the driver.

use std::collections::BTreeSet;

use indexmap::IndexSet;

use crate::codegen::Flaw;

/// Functions, set apart by empty lines.
const SOURCES: [&str; 5] = [
    include_str!("library/f32.wgsl"),
    include_str!("library/f64.wgsl"),
    include_str!("library/i32.wgsl"),
    include_str!("library/i64.wgsl"),
    include_str!("library/fixed.wgsl"),
];

/// The name and the text of each function in `source`.
fn functions(source: &str) -> impl Iterator<Item = (&str, &str)> {
    source
        .split("\n\n")
        .filter_map(|text| Some((text.split_once("fn ")?.1.split_once('(')?.0, text)))
}

/// The functions that do without what a driver with `flaws` gets wrong. Each takes the place of the
/// operation, or the other function, that has its name.
pub(super) fn safer(flaws: &BTreeSet<Flaw>) -> impl Iterator<Item = (&'static str, &'static str)> {
    flaws.iter().flat_map(|flaw| {
        functions(match flaw {
            Flaw::Comparisons => include_str!("library/safer/comparisons.wgsl"),
            Flaw::Division => include_str!("library/safer/division.wgsl"),
            Flaw::Sqrt => include_str!("library/safer/sqrt.wgsl"),
            Flaw::Round => include_str!("library/safer/round.wgsl"),
            Flaw::IntegerCasts => include_str!("library/safer/integer_casts.wgsl"),
            Flaw::Halves => include_str!("library/safer/halves.wgsl"),
            Flaw::Algebra | Flaw::Exp | Flaw::U16 | Flaw::F64 | Flaw::Subgroups => "",
        })
    })
}

/// The functions that are `called` or [safer], and those that they call.
pub(super) fn definitions(called: &IndexSet<String>, flaws: &BTreeSet<Flaw>) -> String {
    let (mut needed, mut unused): (Vec<_>, Vec<_>) = (SOURCES.into_iter().flat_map(functions))
        .filter(|(name, _)| safer(flaws).all(|(other, _)| other != *name))
        .partition(|(name, _)| called.contains(*name));
    needed.extend(safer(flaws));
    let mut callers = needed.clone();
    while let Some((_, caller)) = callers.pop() {
        for callee in unused.extract_if(.., |(name, _)| caller.contains(&format!("{name}("))) {
            needed.push(callee);
            callers.push(callee);
        }
    }
    needed.iter().flat_map(|(_, function)| [function.trim_end(), "\n"]).collect()
}
