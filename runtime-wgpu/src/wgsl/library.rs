//! WGSL functions for the operations that the language lacks or leaves to the driver.

/// Functions, set apart by empty lines.
const SOURCES: [&str; 4] = [
    include_str!("library/f32.wgsl"),
    include_str!("library/f64.wgsl"),
    include_str!("library/i32.wgsl"),
    include_str!("library/i64.wgsl"),
];

/// The functions that `code` calls, and those that they call.
pub(crate) fn needed_by(code: &str) -> String {
    let call = |function: &'static str| {
        let name = function.split_once("fn ")?.1;
        Some((&name[..=name.find('(')?], function))
    };
    let mut unused: Vec<_> =
        SOURCES.iter().flat_map(|source| source.split("\n\n")).filter_map(call).collect();
    let (mut needed, mut callers) = (String::new(), vec![code]);
    while let Some(caller) = callers.pop() {
        for (_, function) in unused.extract_if(.., |(call, _)| caller.contains(*call)) {
            needed.extend([function.trim_end(), "\n"]);
            callers.push(function);
        }
    }
    needed
}
