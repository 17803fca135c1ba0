//! What the feed says of live runs: their times, and exact counts while kernels are swapped.

use std::path::Path;
use std::process::Command;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use pleach::Feed;
use pleach::telemetry::{Kind, Ranking, Reader, Reason};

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

#[test]
fn a_loop_counts_once_for_each_trip() {
    let ((feed, records), g) = (Feed::channel(64), Graph::new());
    let engine = builder().telemetry(feed).build().unwrap();
    g.output("y", g.repeat(700, g.input("x", DType::F32, [4]), |_, x| x.tanh()));
    let program = engine.compile(&g).unwrap();
    (0..3).for_each(|_| drop(program.run([("x", Tensor::zeros(DType::F32, &[4]))]).unwrap()));
    engine.flush_telemetry().unwrap();
    let dispatches = records.try_iter().filter(|record| record.kind == Kind::Dispatch);
    assert_eq!(dispatches.map(|record| record.count).sum::<u64>(), 2100);
}

#[test]
fn times_are_those_of_live_runs_tuned_or_not() {
    const DELAY: Duration = Duration::from_millis(20);
    static IS_LIVE: AtomicBool = AtomicBool::new(false);
    for mode in [TuningMode::Off, TuningMode::Blocking] {
        let (feed, records) = Feed::channel(64);
        let engine = builder().tuning(mode).telemetry(feed).build().unwrap();
        let dawdle = || _ = IS_LIVE.load(Relaxed).then(|| std::thread::sleep(DELAY));
        IS_LIVE.store(false, Relaxed);
        engine.adopt(relu_add_kernel("slow when live", dawdle).pinned()).unwrap();
        let program = engine.compile(&graph([4, 8])).unwrap();
        program.prepare(&[]).unwrap();
        IS_LIVE.store(true, Relaxed);
        (0..5).for_each(|_| run(&program, &[4, 8]));
        engine.flush_telemetry().unwrap();

        let (records, mut ranking) = (Vec::from_iter(records.try_iter()), Ranking::default());
        records.iter().for_each(|record| ranking.add(record));
        let top = &ranking.rows()[0];
        assert_eq!(top.fallback.kernel_source, "slow when live");
        assert_eq!((top.reason, top.count), (Some(Reason::AboveFloor), 5));
        assert!(matches!(top.sampled_runs, Some(3 | 4)), "{top}");
        assert!(top.measured_ns.unwrap() >= DELAY.as_nanos() as u64, "{top}");
        assert!(top.share.unwrap() > 0.5, "{top}");
        let dispatches = records.iter().filter(|record| record.kind == Kind::Dispatch);
        let kernels = dispatches.filter(|own| !own.implementation.kernel_source.contains(" + "));
        let shares = kernels.map(|record| record.details.as_ref().unwrap().share_ppm.unwrap());
        assert!(shares.sum::<u64>().abs_diff(1_000_000) <= 2);
    }
}
