//! An explanation as one self-contained page.
//!
//! The page carries the explanation as JSON, and its script builds every element from that with
//! `textContent`, so names from a model are never markup.

use anyhow::Result;
use pleach::explain::Explanation;
use serde_json::json;

pub fn page(title: &str, explanation: &Explanation) -> Result<String> {
    // Regions that are alike share their code, which is most of the page.
    let mut listings = indexmap::IndexSet::new();
    let code = explanation.regions.iter().map(|region| {
        let codes = region.kernels().filter_map(|kernel| kernel.code());
        codes.map(|code| listings.insert_full(code).0).collect::<Vec<_>>()
    });
    let code: Vec<_> = code.collect();
    let data = json!({ "title": title, "explanation": explanation, "code": code, "listings": Vec::from_iter(listings) });
    // In JSON, `<` occurs only inside strings, where its escape means the same.
    let data = serde_json::to_string(&data)?.replace('<', "\\u003c");
    Ok(format!(
        include_str!("page.html"),
        style = include_str!("page.css"),
        script = include_str!("page.js"),
        data = data
    ))
}
