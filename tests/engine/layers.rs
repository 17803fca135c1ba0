//! The order of the crates, as the architecture page gives it.

use std::fs::read_to_string;
use std::path::Path;

/// The crates that a manifest's library depends on, by folder.
fn dependencies(manifest: &str) -> Vec<&str> {
    let (_, section) = manifest.split_once("\n[dependencies]\n").unwrap_or_default();
    let lines = section.lines().take_while(|line| !line.starts_with('['));
    let names = lines.filter_map(|line| line.split(['.', ' ']).next()?.strip_prefix("pleach"));
    names.map(|name| name.strip_prefix('-').unwrap_or("src")).collect()
}

#[test]
fn each_crate_uses_just_what_the_page_says_and_only_those_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = read_to_string(root.join("docs/architecture.md")).unwrap();
    let (_, section) = page.split_once("## Crates").unwrap();
    let table = section.lines().skip_while(|line| !line.starts_with("| `"));
    let mut above = Vec::new();
    for row in table.take_while(|line| line.starts_with('|')) {
        let cells: Vec<&str> = row.split('|').map(str::trim).collect();
        let folder = cells[1].trim_matches(['`', '/']);
        let manifest = root.join(if folder == "src" { "" } else { folder }).join("Cargo.toml");
        let manifest = read_to_string(manifest).unwrap();
        let mut used = dependencies(&manifest);
        let mut listed = match cells[3] {
            "all" => above.clone(),
            some => some.split(", ").filter(|name| !name.is_empty()).collect(),
        };
        assert!(listed.iter().all(|name| above.contains(name)), "{folder} lists {listed:?}");
        [&mut used, &mut listed].into_iter().for_each(|names| names.sort());
        assert_eq!(used, listed, "{folder}");
        above.push(folder);
    }
    let folders = root.read_dir().unwrap().map(|entry| entry.unwrap().path());
    for folder in folders.filter(|folder| folder.join("Cargo.toml").exists()) {
        assert!(above.iter().any(|name| folder.ends_with(name)), "{folder:?} is not on the page");
    }
}
