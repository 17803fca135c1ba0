//! WGSL functions for the operations that the language lacks or leaves to the driver.

use indexmap::IndexSet;

/// Functions, set apart by empty lines.
const SOURCES: [&str; 5] = [
    include_str!("library/f32.wgsl"),
    include_str!("library/f64.wgsl"),
    include_str!("library/i32.wgsl"),
    include_str!("library/i64.wgsl"),
    include_str!("library/fixed.wgsl"),
];

/// The functions that are `called`, and those that they call.
pub(super) fn definitions(called: &IndexSet<String>) -> String {
    let named =
        |function: &'static str| Some((function.split_once("fn ")?.1.split_once('(')?.0, function));
    let (direct, mut unused): (Vec<_>, Vec<_>) = (SOURCES.iter())
        .flat_map(|source| source.split("\n\n").filter_map(named))
        .partition(|(name, _)| called.contains(*name));
    let (mut needed, mut callers) = (direct.clone(), direct);
    while let Some((_, caller)) = callers.pop() {
        for callee in unused.extract_if(.., |(name, _)| caller.contains(&format!("{name}("))) {
            needed.push(callee);
            callers.push(callee);
        }
    }
    needed.iter().flat_map(|(_, function)| [function.trim_end(), "\n"]).collect()
}
