//! Manifests, and folders of them.

use std::fs;

use pleach::KernelFolder;

use crate::wgsl::RELU_ADD;
use crate::*;

const MANIFEST: &str = r#"version = 1
name = "größe 核"
wgsl = "größe.wgsl"
gate = "between(0, 0, 1, 4096)"
pinned = true
pattern = """
input in0: f32[rows, columns]
input in1: f32[rows, columns]
output out0 = relu(add(in0, in1))
"""
tunables = { THREADS = [64] }
domains = { in0 = [-9, 9], in1 = [-9.0, 9.0] }
pass = [{ entry = "main", grid = ["rows * columns", 1] }]
"#;

fn folder_with(manifest: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("nested")).unwrap();
    fs::write(folder.path().join("nested/核.toml"), manifest).unwrap();
    fs::write(folder.path().join("nested/größe.wgsl"), RELU_ADD).unwrap();
    folder
}

#[test]
fn an_engine_keeps_in_step_with_a_folder() {
    let Some(engine) = gpu_engine(builder()) else { return };
    let (program, directory) = (engine.compile(&graph([4, 8])).unwrap(), folder_with(MANIFEST));
    let [manifest, shader] =
        ["核.toml", "größe.wgsl"].map(|f| directory.path().join("nested").join(f));
    let mut folder = KernelFolder::new(&engine, directory.path());
    let mut sync = |expected: [usize; 3], kernels: &[&str]| {
        let changes = folder.sync().unwrap();
        let counts = [changes.adopted.len(), changes.removed.len(), changes.errors.len()];
        assert_eq!(counts, expected, "{changes:?}");
        run(&program, &[4, 8]);
        assert_eq!(serving(&program), kernels);
        assert_eq!(engine.kernels().len(), kernels.len());
    };
    sync([1, 0, 0], &["größe 核"]);

    // Saved another way, it is the same revision.
    let (first, rest) = MANIFEST.split_at(MANIFEST.find("pattern").unwrap());
    let on_windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    fs::write(&manifest, on_windows(&format!("{rest}\n{first}"))).unwrap();
    fs::write(&shader, on_windows(RELU_ADD)).unwrap();
    sync([0, 0, 0], &["größe 核"]);

    fs::write(&shader, RELU_ADD.replace("+ in1", "* in1")).unwrap();
    sync([0, 0, 1], &["größe 核"]);
    fs::write(&manifest, "name = ").unwrap();
    sync([0, 0, 1], &["größe 核"]);
    fs::write(&shader, RELU_ADD).unwrap();
    fs::write(&manifest, MANIFEST.replace("größe 核", "second")).unwrap();
    sync([1, 0, 0], &["second"]);
    engine.clear_kernels();
    sync([1, 0, 0], &["second"]);
    fs::remove_file(&manifest).unwrap();
    sync([0, 1, 0], &[]);
}

#[test]
fn a_manifest_of_the_first_version_still_serves() {
    let Some(engine) = gpu_engine(builder()) else { return };
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/manifest-v1/relu_add.toml");
    engine.adopt(Kernel::from_manifest(path).unwrap()).unwrap();
    let program = engine.compile(&graph([4, 8])).unwrap();
    run(&program, &[4, 8]);
    assert_eq!(serving(&program), ["relu_add"]);
}

#[test]
fn a_mistake_is_named_with_its_file_and_key() {
    for (right, wrong, cause) in [
        ("gate", "gaet", "line 4: unknown field `gaet`"),
        ("entry", "entyr", "unknown field `entyr`"),
        ("version = 1", "version = 2\nnovelty = 1", "`version` is 2"),
        ("version = 1\n", "", "missing field `version`"),
        ("relu(", "rule(", "`pattern`"),
        ("between", "betwixt", "`gate`"),
        ("in1 = [", "in2 = [", "`domains`"),
        ("größe.wgsl", "gone.wgsl", "`wgsl`: cannot read"),
        ("größe.wgsl", ".", "not a file"),
        ("\", 1]", "\", 1.5]", "a whole number"),
    ] {
        let folder = folder_with(&MANIFEST.replace(right, wrong));
        let error =
            Kernel::from_manifest(folder.path().join("nested/核.toml")).unwrap_err().to_string();
        assert!(error.contains("核.toml") && error.contains(cause), "{error}");
    }
}
