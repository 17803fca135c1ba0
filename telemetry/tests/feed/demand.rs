use std::time::{Duration, SystemTime};

use pleach_telemetry::recording::{Entry, Recorder};
use pleach_telemetry::{Demand, Feed, Filter, Hardware, Ranking, Reader, Reason};
use serde_json::{Value, json};

use crate::{Timed, dispatch, fixture, kernel, miss, read, register_timed};

fn timed(entry: Entry, measured_us: u64, floor_us: u64) -> Timed {
    crate::timed(entry, 1000 * measured_us, 1000 * floor_us)
}

/// Two engines each run the entries 10 times, over several flushes.
fn rank(entries: &[Timed]) -> Ranking {
    let folder = tempfile::tempdir().unwrap();
    for _engine in 0..2 {
        let recorder = Recorder::start(Feed::directory(folder.path())).unwrap();
        let plan = register_timed(&recorder, entries.to_vec());
        for (size, runs) in [(8, 1), (16, 2), (16, 7)] {
            plan.counter(&[size]).add(runs);
            recorder.flush().unwrap();
        }
    }
    let (mut whole, mut one_by_one) = (Ranking::default(), Ranking::default());
    whole.read(&mut Reader::open([&folder]).unwrap()).unwrap();
    read([&folder]).0.iter().for_each(|record| one_by_one.add(record));
    assert_eq!(whole.rows(), one_by_one.rows());
    whole
}

fn summary(rows: &[Demand]) -> Vec<(&str, u64, Option<f64>)> {
    rows.iter().map(|row| (row.structure_key.as_str(), row.count, row.lost_ms)).collect()
}

#[test]
fn rows_are_ordered_by_time_to_be_won_and_no_time_is_invented() {
    let entries = [
        timed(dispatch("no miss"), 9000, 1),
        (miss("rare"), None),
        timed(miss("under its floor"), 5, 6),
        timed(miss("slow"), 1000, 900),
        (miss("frequent").label("untimed"), None),
    ];
    let repeated =
        [vec![(miss("unmeasured"), None); 1000], vec![timed(miss("frequent"), 30, 10); 10]];
    let rows = rank(&[entries.to_vec(), repeated.concat()].concat()).rows();
    let expected = [
        ("frequent", 220, Some(4.0)),
        ("slow", 20, Some(2.0)),
        ("under its floor", 20, Some(0.0)),
        ("unmeasured", 20_000, None),
        ("rare", 20, None),
    ];
    assert_eq!(summary(&rows), expected);
    let headline = "4.000 ms to win: 200 executions of 30.0µs, floor 10.0µs, and 20 unmeasured\n";
    assert!(rows[0].to_string().starts_with(headline));
    assert!(rows[3].to_string().starts_with("unmeasured, 20000 executions\n"));
}

#[test]
fn a_time_without_a_floor_counts_as_unmeasured() {
    let mut record = read([fixture("pleach/misses-0.jsonl")]).0.remove(1);
    record.details.as_mut().unwrap().floor_ns = None;
    let mut ranking = Ranking::default();
    ranking.add(&record);
    assert_eq!(summary(&ranking.rows()), [("v1:contract:cd34", 6, None)]);
}

#[test]
fn timings_are_not_pooled_across_different_or_unknown_hardware() {
    let on = |name, driver, time| {
        timed(
            Entry::miss("a", kernel("k"), Hardware::new(name, driver), Reason::Unfused),
            time,
            100,
        )
    };
    let entries = [on("A", "1", 500), on("A", "2", 400), on("B", "1", 300), on("B", "", 200)];
    let expected = [(20, 8.0), (20, 6.0), (20, 4.0), (10, 1.0), (10, 1.0)];
    assert_eq!(summary(&rank(&entries).rows()), expected.map(|(count, ms)| ("a", count, Some(ms))));
}

#[test]
fn json_has_what_a_scaffold_needs() {
    let entry = miss("v1:map").ops("exp").pattern("y = exp x").constant_operands([0]).label("l");
    let expected = json!([{
        "structure_key": "v1:map", "count": 20, "lost_ms": 0.04,
        "measured_count": 20, "measured_ns": 3000, "floor_ns": 1000,
        "sampled_runs": null, "share": null,
        "reason": "unfused", "explanation": null,
        "ops": "exp", "pattern": "y = exp x", "constant_operands": [0],
        "shapes": [{"operands": [[16]], "count": 18}, {"operands": [[8]], "count": 2}],
        "fallback": {
            "backend": "Cpu", "op": "RuntimeFused", "dtypes": ["F32", "F32"],
            "kernel_source": "primitives", "kernel_revision_hash": (1u64 << 53) - 1,
        },
        "hardware": {"hardware_sku": "AMD EPYC", "driver_version": "n/a"},
        "engine": null, "labels": ["l"],
    }]);
    assert_eq!(
        serde_json::from_str::<Value>(&rank(&[timed(entry, 3, 1)]).to_json()).unwrap(),
        expected
    );
    assert_eq!(serde_json::from_str::<Value>(&Ranking::default().to_json()).unwrap(), json!([]));
}

#[test]
fn filters_choose_by_time_label_and_device() {
    let counts = |filter| {
        let mut ranking = Ranking::new(filter);
        ranking.read(&mut Reader::open(["pleach", "plain"].map(fixture)).unwrap()).unwrap();
        Vec::from_iter(ranking.rows().iter().map(|row| row.count))
    };
    let flushed = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000);
    let later = flushed + Duration::from_millis(1);
    assert_eq!(counts(Filter::new()), [6, 20, 10, 3]);
    assert_eq!(counts(Filter::new().since(flushed).until(later)), [6, 3]);
    assert!(counts(Filter::new().since(later)).is_empty());
    assert!(counts(Filter::new().until(flushed)).is_empty());
    assert_eq!(counts(Filter::new().label("encoder")), [6]);
    assert_eq!(counts(Filter::new().device("cpu")), [3]);
    assert_eq!(counts(Filter::new().device("wgpu")), [6, 20, 10]);
    assert_eq!(counts(Filter::new().device("CUDA")), [20, 10]);
    assert_eq!(counts(Filter::new().device("h100")), [6]);
}

#[test]
fn text_from_a_feed_cannot_act_on_a_terminal_or_name_a_path() {
    let text = "../\u{1b}[2J\u{9b}\r\u{202e}größe\n1";
    let entry = Entry::miss(text, kernel(text), Hardware::new(text, text), Reason::CheckFailed);
    let ranking = rank(&[(entry.label(text).explanation(text).pattern(text), None)]);
    let row = &ranking.rows()[0];
    for shown in [row.to_string(), ranking.to_json()] {
        assert!(!shown.contains(['\u{1b}', '\u{9b}', '\r', '\u{202e}']), "{shown:?}");
        assert!(shown.contains("größe") && !shown.contains("\n1"));
    }
    assert_eq!(serde_json::from_str::<Value>(&ranking.to_json()).unwrap()[0]["pattern"], text);
    assert_eq!(row.identifier(), "kernel_2j_gr_e");
}
