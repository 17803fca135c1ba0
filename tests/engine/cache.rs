//! The tuning cache on disk.

use std::fs;
use std::path::{Path, PathBuf};

use pleach::DeviceKind::Cpu;
use pleach::{DType, Engine, Graph, Placement, TuningMode, shape};
use pleach_dispatch::Cache;

use crate::fake::{Fake, blocking, engine, negations, prepared, winners};
use crate::wave;

fn fake() -> Fake {
    Fake::new(Cpu, &["slow", "quick"], |_, name| if name == "slow" { 9e6 } else { 5e6 })
}

/// How many candidates a new engine measures for `lengths`. The quick one must win.
fn measured_with(fake: Fake, folder: &Path, lengths: &[usize]) -> u64 {
    let engine = engine(vec![fake.source()], blocking(), Cache::in_folder(folder.into(), 8 << 10));
    assert_eq!(winners(&prepared(&engine, &negations(lengths))), vec!["quick"; lengths.len()]);
    engine.statistics().measured
}

fn measured(folder: &Path, lengths: &[usize]) -> u64 {
    measured_with(fake(), folder, lengths)
}

fn files(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_warm_cache_tunes_only_what_is_new() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(
        [&[70][..], &[70], &[70, 71]].map(|lengths| measured(folder.path(), lengths)),
        [2, 0, 2]
    );
}

#[test]
fn another_device_driver_configuration_or_revision_tunes_again() {
    let folder = tempfile::tempdir().unwrap();
    let changes: [fn(&mut Fake); 6] = [
        |_| {},
        |fake| fake.info.name += " 2",
        |fake| fake.info.backend = "Vulkan".into(),
        |fake| fake.info.driver += " 2",
        |fake| fake.info.configuration += ", 4 threads",
        |fake| fake.info.revision += 1,
    ];
    for change in changes {
        let mut fake = fake();
        change(&mut fake);
        assert_eq!(measured_with(fake, folder.path(), &[70]), 2);
    }
    assert_eq!(measured(folder.path(), &[70]), 0);
}

#[test]
fn an_unoptimised_build_keeps_its_times_apart() {
    let (folder, graph) = (tempfile::tempdir().unwrap(), negations(&[70]));
    let measured_by = |build| {
        let cache = Cache::in_folder(folder.path().into(), 1 << 20).for_build(build);
        let engine = engine(vec![fake().source()], blocking(), cache);
        prepared(&engine, &graph);
        engine.statistics().measured
    };
    assert_eq!([", unoptimised", "", ", unoptimised", ""].map(measured_by), [2, 2, 0, 0]);

    let own = tempfile::tempdir().unwrap();
    prepared(&Engine::builder().cache_dir(own.path()).build().unwrap(), &graph);
    let record = fs::read_to_string(files(own.path()).remove(0)).unwrap();
    assert_eq!(record.contains("unoptimised"), cfg!(any(unoptimised, debug_assertions)));
}

#[test]
fn a_damaged_or_foreign_record_costs_one_retuning() {
    let folder = tempfile::tempdir().unwrap();
    measured(folder.path(), &[70]);
    let file = files(folder.path()).remove(0);
    let good = fs::read_to_string(&file).unwrap();
    let foreign = [
        good.replace("fake cpu", "other"),
        good.replace("\"version\":1", "\"version\":2"),
        good.replace("quick", "gone"),
        good.replace("\"won\"", "\"lost\""),
    ];
    for bad in
        [String::new(), good[..good.len() / 2].into(), "[1, 2]".into()].into_iter().chain(foreign)
    {
        fs::write(&file, &bad).unwrap();
        assert_eq!([0; 2].map(|_| measured(folder.path(), &[70])), [2, 0], "{bad}");
    }
}

#[test]
fn a_folder_that_cannot_be_written_is_no_failure() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_eq!([0; 2].map(|_| measured(&file.path().join("cache"), &[70])), [2, 2]);
}

#[test]
fn the_folder_stays_within_its_bound_and_keeps_what_is_not_ours() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("notes.txt"), "").unwrap();
    measured(folder.path(), &Vec::from_iter(2..60));
    let bytes: u64 = files(folder.path()).iter().map(|file| file.metadata().unwrap().len()).sum();
    assert!((4 << 10..=8 << 10).contains(&bytes), "{bytes}");
    assert!(folder.path().join("notes.txt").exists());
}

#[test]
fn a_cache_of_version_1_opens_wherever_it_is_copied() {
    let folder = tempfile::tempdir().unwrap();
    for file in files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/cache-v1")) {
        fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    assert_eq!(measured(folder.path(), &[70]), 0);
}

#[test]
fn structure_keys_stay_as_released() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape!["batch", 24]);
    g.output("y", (x.matmul(g.constant(wave(&[24, 40]))) + 1.0).softmax(-1));
    let engine =
        Engine::builder().placement(Placement::Cpu).tuning(TuningMode::Off).build().unwrap();
    let program = engine.compile(&g).unwrap();
    program.prepare(&[("batch", 5)]).unwrap();
    let keys: Vec<_> = program
        .explain()
        .unwrap()
        .regions
        .into_iter()
        .map(|region| region.choice.unwrap().key)
        .collect();
    assert_eq!(
        keys,
        [
            "v1/matmul/654a9eb725cd/f32:8x32%8,f32:32x64%8c>f32",
            "v1/reduce/6b6bab229ac6/f32:8x64%8>f32"
        ]
    );
}
