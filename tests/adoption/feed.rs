//! Counts stay exact while kernels are swapped under many threads and processes.

use std::path::Path;
use std::process::Command;
use std::sync::Barrier;

use pleach::Feed;
use pleach::telemetry::{Kind, Reader};

use crate::*;

const PROCESSES: u64 = 4;
const THREADS: u64 = 8;
const RUNS: u64 = 50;

/// Makes the test's own binary one of the writers.
const FOLDER_VARIABLE: &str = "PLEACH_TEST_FEED";

fn write(folder: &Path) {
    let engine = builder().telemetry(Feed::directory(folder).max_bytes(1 << 20)).build().unwrap();
    let program = engine.compile(&graph([4, 8])).unwrap();
    let midway = Barrier::new(THREADS as usize);
    let work = || {
        for round in 0..RUNS {
            if round == RUNS / 2 && midway.wait().is_leader() {
                engine.adopt(relu_add_kernel("swapped in", || {}).pinned()).unwrap();
                program.prepare(&[]).unwrap();
            }
            run(&program, &[4, 8]);
            if round % 8 == 0 {
                engine.flush_telemetry().unwrap();
            }
        }
    };
    std::thread::scope(|scope| (0..THREADS).for_each(|_| _ = scope.spawn(work)));
}

#[test]
fn every_execution_is_counted_once() {
    if let Some(folder) = std::env::var_os(FOLDER_VARIABLE) {
        return write(folder.as_ref());
    }
    let folder = tempfile::tempdir().unwrap();
    let start = |_| {
        let mut writer = Command::new(std::env::current_exe().unwrap());
        writer.args(["--exact", "feed::every_execution_is_counted_once"]);
        writer
            .env(FOLDER_VARIABLE, folder.path())
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap()
    };
    for mut writer in (0..PROCESSES).map(start).collect::<Vec<_>>() {
        assert!(writer.wait().unwrap().success());
    }
    let mut reader = Reader::open([folder.path()]).unwrap();
    let records: Vec<_> = reader.by_ref().map(Result::unwrap).collect();
    let count = |op: &str, source: Option<&str>| -> u64 {
        let dispatches = records.iter().filter(|it| it.kind == Kind::Dispatch);
        let chosen = dispatches.filter(|it| {
            let ran = &it.implementation;
            ran.op == op && source.is_none_or(|source| ran.kernel_source == source)
        });
        chosen.map(|record| record.count).sum()
    };
    let (all, adopted) = (PROCESSES * THREADS * RUNS, count("RuntimeFused", Some("swapped in")));
    assert_eq!(count("NegElementwise", None), all);
    assert_eq!(count("AddElementwise", None) + adopted, all);
    assert!((1..=all / 2).contains(&adopted), "{adopted}");
    assert!(reader.report().is_complete(), "{}", reader.report());
}
