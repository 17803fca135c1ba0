//! Feeds from end to end, through the public API.

mod demand;
mod folder;
mod reader;
mod recorder;

use std::path::{Path, PathBuf};

use pleach_telemetry::recording::{Entry, LiveTime, PlanCounter, Recorder};
use pleach_telemetry::{Hardware, Implementation, Kind, Reader, Reason, Record, Report};

fn kernel(name: &str) -> Implementation {
    Implementation::new("Cpu", "RuntimeFused", ["F32", "F32"], name, u64::MAX)
}

fn epyc() -> Hardware {
    Hardware::new("AMD EPYC", "n/a")
}

fn dispatch(key: &str) -> Entry {
    Entry::dispatch(key, kernel("jit/map"), epyc())
}

fn miss(key: &str) -> Entry {
    Entry::miss(key, kernel("primitives"), epyc(), Reason::Unfused)
}

type Timed = (Entry, Option<LiveTime>);

/// `entry` with a time of the tuner's.
fn timed(entry: Entry, ns: u64, floor_ns: u64) -> Timed {
    (entry, Some(LiveTime { ns, floor_ns, runs: 0, share: 0.0 }))
}

/// Registers entries that have one input, whose shape is the plan's sizes.
fn register_timed(recorder: &Recorder, entries: impl IntoIterator<Item = Timed>) -> PlanCounter {
    let (entries, times): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
    recorder.register(entries, |_, sizes| vec![sizes.to_vec()], move || times.clone())
}

fn register(recorder: &Recorder, entries: impl IntoIterator<Item = Entry>) -> PlanCounter {
    register_timed(recorder, entries.into_iter().map(|entry| (entry, None)))
}

fn read(feeds: impl IntoIterator<Item: AsRef<Path>>) -> (Vec<Record>, Report) {
    let mut reader = Reader::open(feeds).unwrap();
    (reader.by_ref().map(Result::unwrap).collect(), reader.report())
}

fn executions(records: &[Record], kind: Kind) -> u64 {
    records.iter().filter(|record| record.kind == kind).map(|record| record.count).sum()
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}
