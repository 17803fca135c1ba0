//! Which operators there are, and what is said of the others.

use std::collections::BTreeMap;
use std::{env, fs};

use crate::model::{FLOAT, Model, assert_says};

const MANUAL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/onnx.md");
const HEADER: &str = "| domain | operators |\n| --- | --- |\n";

#[test]
fn the_manual_lists_every_operator_once() {
    let (names, mut domains) = (pleach_onnx::operator_names(), BTreeMap::<_, Vec<_>>::new());
    assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
    for name in names {
        let (domain, name) = name.rsplit_once('.').unwrap_or(("ai.onnx", name));
        domains.entry(domain).or_default().push(name);
    }
    let row = |(domain, names): (_, Vec<_>)| format!("| `{domain}` | {} |", names.join(" "));
    let rows = Vec::from_iter(domains.into_iter().map(row)).join("\n");

    let manual = fs::read_to_string(MANUAL).unwrap().replace("\r\n", "\n");
    let (before, rest) = manual.split_once(HEADER).unwrap();
    let (listed, after) = rest.split_once("\n\n").unwrap();
    if env::var_os("PLEACH_WRITE_MANUAL").is_some() {
        return fs::write(MANUAL, format!("{before}{HEADER}{rows}\n\n{after}")).unwrap();
    }
    assert_eq!(listed, rows, "run this test with PLEACH_WRITE_MANUAL=1 to rewrite the list");
}

#[test]
fn operators_that_are_out_of_scope_say_why() {
    let nodes = "a = StringConcat x x; b = ImageDecoder a; y = Adam b";
    let mut model = Model::default().input("x", FLOAT, "2").nodes(nodes).outputs("y");
    model.graph.nodes[2].domain = "ai.onnx.preview.training".into();
    let problem = model.problem();
    assert_says(&problem, "StringConcat (strings are out of scope");
    assert_says(&problem, "ImageDecoder (image decoding is out of scope");
    assert_says(&problem, "training.Adam (ONNX's training operators are out of scope");
}
