use std::io::{self, Write};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use pleach_platform::Mutex;
use pleach_telemetry::recording::{Entry, Recorder};
use pleach_telemetry::{Error, Feed, Hardware, Implementation, Kind, Mode, Reason, Record, Sink};

use crate::{dispatch, executions, fixture, kernel, miss, read, register, register_timed, timed};

const NEVER: Duration = Duration::MAX;

fn on_channel(capacity: usize) -> (Recorder, mpsc::Receiver<Record>) {
    let (feed, records) = Feed::channel(capacity);
    (Recorder::start(feed.interval(NEVER)).unwrap(), records)
}

/// Every line of the fixture deserializes with the record types of `fuel-dispatch` 0.36.7.
#[test]
fn lines_match_the_fixture() {
    let matmul = |name| Implementation::new("Vulkan", "MatMul", ["F16"; 3], name, 77);
    let h100 = || Hardware::new("NVIDIA H100 80GB HBM3", "NVIDIA 580.65.06");
    let tiled = Entry::dispatch("v1:contract:cd34", matmul("tile 128x128"), h100())
        .candidate(matmul("tile 128x128"), Some(Duration::from_nanos(900)))
        .candidate(matmul("generic"), None);
    let refused =
        Entry::miss("v1:contract:cd34", matmul("tile 128x128"), h100(), Reason::GateRefused)
            .explanation("größe: the inner size is not a multiple of 8")
            .label("encoder")
            .constant_operands([1]);
    let entries = [
        (dispatch("v1:map:ab12").label("模型"), None),
        timed(tiled, 900, 400),
        (miss("v1:map:ab12").pattern("x = input\ny = exp x\n"), None),
        timed(refused.clone(), 900, 400),
        timed(refused, 900, 400),
    ];
    let (recorder, records) = on_channel(8);
    register_timed(&recorder, entries).counter(&[4, 7]).add(3);
    drop(recorder);

    let lines = records.iter().map(|mut record| {
        let details = record.details.as_mut().unwrap();
        (details.engine, details.time_ms) = ("0123456789abcdef".into(), 1_800_000_000_000);
        // The release that wrote the fixture gave only a miss its floor.
        details.floor_ns.take_if(|_| record.kind == Kind::Dispatch);
        serde_json::to_value(&record).unwrap()
    });
    let expected = ["dispatches-0.jsonl", "misses-0.jsonl"]
        .map(|file| std::fs::read_to_string(fixture("pleach").join(file)).unwrap())
        .concat();
    let expected = expected.lines().map(|line| line.parse::<serde_json::Value>().unwrap());
    assert_eq!(Vec::from_iter(lines), Vec::from_iter(expected));
}

#[test]
fn only_detailed_mode_keeps_candidates_and_off_makes_nothing() {
    for (mode, candidates) in
        [(Mode::Detailed, Some(1)), (Mode::Coarse, Some(0)), (Mode::Off, None)]
    {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("feed");
        let recorder = Recorder::start(Feed::directory(&folder).mode(mode)).unwrap();
        register(&recorder, [dispatch("a").candidate(kernel("loser"), None)]).counter(&[]).add(1);
        recorder.flush().unwrap();
        assert_eq!(folder.exists().then(|| read([&folder]).0[0].candidates.len()), candidates);
    }
}

#[test]
fn counts_are_executions_since_the_last_flush_and_equal_entries_merge() {
    let (recorder, records) = on_channel(8);
    let plan = register(&recorder, ["a"; 3].map(dispatch));
    let _never_run = register(&recorder, [dispatch("b")]);
    for runs in [5, 0, 1] {
        plan.counter(&[]).add(runs);
        recorder.flush().unwrap();
    }
    assert_eq!(Vec::from_iter(records.try_iter().map(|record| record.count)), [15, 3]);
}

#[test]
fn a_counter_still_counts_after_its_plan_is_dropped() {
    let (recorder, records) = on_channel(8);
    let owned_by_plan = Arc::new(());
    let held = Arc::clone(&owned_by_plan);
    let shapes = move |_, _: &[u64]| vec![vec![Arc::strong_count(&held) as u64]];
    let counter = recorder.register(vec![dispatch("a")], shapes, Vec::new).counter(&[]);
    recorder.flush().unwrap();
    counter.add(4);
    drop(counter);
    recorder.flush().unwrap();
    assert_eq!(records.try_recv().unwrap().count, 4);
    assert_eq!(Arc::strong_count(&owned_by_plan), 1, "a finished plan is released");
}

#[test]
fn many_sizes_keep_an_exact_count_and_a_bounded_histogram() {
    let (recorder, records) = on_channel(8);
    let plan = register(&recorder, [miss("a")]);
    for length in 1000..2000 {
        plan.counter(&[length]).add(1);
        plan.counter(&[7]).add(2);
    }
    drop(recorder);
    let record = records.recv().unwrap();
    let shapes = record.details.unwrap().shapes;
    assert_eq!((record.count, shapes.len()), (3000, 8));
    assert_eq!((&shapes[0].operands, shapes[0].count), (&vec![vec![7]], 2000));
}

#[test]
fn the_interval_flushes_without_being_asked() {
    let (feed, records) = Feed::channel(1);
    let recorder = Recorder::start(feed.interval(Duration::from_millis(2))).unwrap();
    register(&recorder, [dispatch("a")]).counter(&[]).add(9);
    assert_eq!(records.recv_timeout(Duration::from_secs(60)).unwrap().count, 9);
}

#[test]
fn a_full_channel_keeps_counts_and_serves_entries_in_turn() {
    let (recorder, records) = on_channel(1);
    let counter = register(&recorder, ["a", "b", "c"].map(dispatch)).counter(&[]);
    let mut received = Vec::new();
    for _ in 0..4 {
        counter.add(1);
        assert!(matches!(recorder.flush(), Err(Error::Sink(_))));
        let record = records.recv().unwrap();
        received.push(format!("{}{}", record.structure_key.unwrap(), record.count));
    }
    assert_eq!(received, ["a1", "b2", "c3", "a3"]);
}

#[test]
fn counts_past_the_backlog_are_reported_as_dropped() {
    let (recorder, records) = on_channel(1);
    let entries = (0..65_536 + 5).map(|key| dispatch(&key.to_string()));
    register(&recorder, entries).counter(&[]).add(2);
    recorder.flush().unwrap_err();
    let file = tempfile::NamedTempFile::new().unwrap();
    serde_json::to_writer(&file, &records.recv().unwrap()).unwrap();
    let (_, report) = read([&file]);
    assert_eq!((report.dropped, report.is_complete()), (10, false));
}

/// Holds the bytes written, and how many it has room for.
#[derive(Clone, Default)]
struct Disk(Arc<Mutex<(Vec<u8>, usize)>>);

impl Write for Disk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (written, capacity) = &mut *self.0.lock();
        match bytes.len().min(*capacity - written.len()) {
            0 => Err(io::ErrorKind::StorageFull.into()),
            length => written.write(&bytes[..length]),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_full_disk_loses_no_count_and_tears_no_line() {
    let disk = Disk::default();
    let recorder = Recorder::start(Feed::writer(disk.clone()).interval(NEVER)).unwrap();
    let counter = register(&recorder, [dispatch("a"), miss("a")]).counter(&[]);
    for room in [0, 100, 0, 400, 1] {
        disk.0.lock().1 += room;
        counter.add(1);
        recorder.flush().unwrap_err();
    }
    disk.0.lock().1 = usize::MAX;
    drop(recorder);
    let text = String::from_utf8(disk.0.lock().0.clone()).unwrap();
    let records: Vec<Record> = text.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!([Kind::Dispatch, Kind::Miss].map(|kind| executions(&records, kind)), [5, 5]);
}

struct Calls<F>(F);

impl<F: FnMut(&Record) + Send + 'static> Sink for Calls<F> {
    fn write(&mut self, record: &Record) -> io::Result<()> {
        self.0(record);
        Ok(())
    }
}

#[test]
fn a_stuck_sink_does_not_stall_runs() {
    let (enter, entered) = mpsc::channel();
    let (release, released) = mpsc::channel::<()>();
    let sink = Calls(move |record: &Record| {
        enter.send(record.count).unwrap();
        released.recv().ok();
    });
    let recorder = Recorder::start(Feed::sink(sink).interval(Duration::ZERO)).unwrap();
    let plan = register(&recorder, [dispatch("a")]);
    plan.counter(&[1]).add(1);
    assert_eq!(entered.recv().unwrap(), 1);

    plan.counter(&[2]).add(10);
    register(&recorder, [dispatch("b")]).counter(&[]).add(100);
    drop(release);
    drop(recorder);
    assert_eq!(entered.iter().sum::<u64>(), 110);
}

#[test]
fn a_sink_that_panics_stops_only_telemetry() {
    let recorder = Recorder::start(Feed::sink(Calls(|_: &Record| panic!("a bug")))).unwrap();
    register(&recorder, [dispatch("a")]).counter(&[]).add(1);
    assert!(matches!(recorder.flush(), Err(Error::Stopped)));
    register(&recorder, [dispatch("b")]).counter(&[]).add(1);
}
