//! A damaged tuning cache costs time and nothing else. Damaged pinned plans are refused, or are right.
//!
//! Both name this machine's processor, so the input is a list of edits to files that are made here.

#![no_main]

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use pleach::{DType, Engine, Error, Graph, Placement, Program, ProgramOptions, Tensor, shape};

/// Where, how many bytes to remove, and what to put there.
type Edit<'a> = (u16, u8, &'a [u8]);

struct Stored {
    records: Vec<(OsString, Vec<u8>)>,
    plans: String,
}

static STORED: LazyLock<Stored> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let program = run(folder.path(), ProgramOptions::new()).unwrap();
    let files = fs::read_dir(&folder).unwrap().map(Result::unwrap);
    let records = files.map(|file| (file.file_name(), fs::read(file.path()).unwrap())).collect();
    Stored { records, plans: program.pin_plans().unwrap().to_string() }
});

fn run(cache: &Path, options: ProgramOptions) -> Result<Program, Error> {
    let g = Graph::new();
    g.output("y", (g.input("x", DType::F32, shape!["rows", 3]) + 1).sum(-1));
    let builder = Engine::builder().placement(Placement::Cpu).threads(1).cache_dir(cache);
    let program = builder.build().unwrap().compile_with(&g, options)?;
    let outputs = program.run([("x", Tensor::from_fn(&[3, 3], |i| i as f32))])?;
    assert_eq!(outputs["y"].as_slice::<f32>()?, [6.0, 15.0, 24.0]);
    program.explain()?.to_string();
    Ok(program)
}

fn edited(bytes: &[u8], edits: &[Edit]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for &(place, removed, inserted) in edits {
        let start = usize::from(place) % (bytes.len() + 1);
        let end = bytes.len().min(start + usize::from(removed));
        bytes.splice(start..end, inserted.iter().copied());
    }
    bytes
}

libfuzzer_sys::fuzz_target!(|edits: Vec<Edit>| {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in &STORED.records {
        fs::write(folder.path().join(name), edited(bytes, &edits)).unwrap();
    }
    run(folder.path(), ProgramOptions::new()).unwrap();
    if let Ok(plans) = String::from_utf8_lossy(&edited(STORED.plans.as_bytes(), &edits)).parse() {
        _ = run(folder.path(), ProgramOptions::new().pinned_plans(plans));
    }
});
