use std::fs;
use std::io::Write;

use pleach_telemetry::{Kind, LineError, Reader, Record, Report};

use crate::{executions, fixture, read};

fn clean_text() -> String {
    fs::read_to_string(fixture("pleach/misses-0.jsonl")).unwrap()
}

fn read_bytes(bytes: impl AsRef<[u8]>) -> (Vec<Record>, Report) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes.as_ref()).unwrap();
    read([&file])
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let clean = clean_text();
    let sort_keys =
        |line| format!("{}\n", serde_json::from_str::<serde_json::Value>(line).unwrap());
    let variants = [
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        format!("\n{}", clean.replace('\n', "\n \t\r\n\n")),
        clean.trim_end().into(),
        clean.lines().map(sort_keys).collect(),
        clean.replace('ö', "\\u00f6"),
        clean.replace("\"version\":1", "\"version\":1,\"added_later\":[]"),
    ];
    let expected = read_bytes(&clean);
    assert_eq!(expected.0.len(), 2);
    for variant in variants {
        assert_ne!(variant, clean);
        assert_eq!(read_bytes(&variant), expected, "{variant}");
    }
}

#[test]
fn bad_lines_are_reported_with_their_numbers_and_the_rest_is_read() {
    let clean = clean_text();
    let (first, second) = clean.trim_end().split_once('\n').unwrap();
    let later = first.replace("\"version\":1", "\"version\":2");
    let long = vec![b'x'; 17 << 20];
    let lines: [&[u8]; 9] = [
        br#"{"schema":3,"anything":1}"#,
        first.as_bytes(),
        b"",
        later.as_bytes(),
        br#"{"schema":2,"count":1}"#,
        b"\xff\xfe",
        &long,
        second.as_bytes(),
        &second.as_bytes()[..50],
    ];
    let (records, report) = read_bytes(lines.join(&b'\n'));
    assert_eq!((records.len(), report.skipped), (2, 6));
    let warnings = report.to_string();
    for expected in [
        ":1: unknown schema 3",
        ":4: unknown version 2",
        ":5: not a record: expected either `chosen`",
        ":6: not a record: not UTF-8",
        ":7: not a record: longer than 16 MiB",
        ":9: the last line is torn",
    ] {
        assert!(warnings.contains(expected), "{expected} is not in {warnings}");
    }
}

#[test]
fn a_torn_line_is_read_once_its_writer_finishes_it() {
    let clean = clean_text();
    let inside_a_letter = clean.find('ö').unwrap() + 1;
    let (start, rest) = clean.as_bytes().split_at(inside_a_letter);
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(start).unwrap();
    let mut reader = Reader::open([&file]).unwrap();
    assert_eq!(reader.by_ref().count(), 1);
    assert_eq!(reader.report().skipped_lines[0].error, LineError::Torn);

    file.write_all(rest).unwrap();
    reader.refresh().unwrap();
    assert_eq!(reader.by_ref().count(), 1);
    assert!(reader.report().is_complete());
}

#[test]
fn overlapping_copies_count_once() {
    let copy = tempfile::tempdir().unwrap();
    fs::write(copy.path().join("копия.jsonl"), clean_text()).unwrap();
    let (records, report) = read([fixture("pleach"), copy.path().into()]);
    assert_eq!((records.len(), report.duplicates, report.to_string()), (4, 2, String::new()));
}

#[test]
fn other_writers_lines_are_read_in_both_schemas_and_a_file_named_twice_once() {
    let (records, report) = read([fixture("plain"), fixture("pleach/../plain/misses.jsonl")]);
    assert!(report.is_complete() && records.iter().all(|record| record.details.is_none()));
    assert_eq!([Kind::Dispatch, Kind::Miss].map(|kind| executions(&records, kind)), [11, 30]);
    assert_eq!(records[0].hardware.as_ref().unwrap().compute_capability, Some((8, 9)));
    assert_eq!((&records[1].hardware, &records[1].structure_key), (&None, &None));
}

#[test]
fn a_missing_feed_is_an_error_and_an_empty_one_a_warning() {
    let error = Reader::open([fixture("absent")]).unwrap_err();
    assert!(error.to_string().contains("absent"));
    assert!(read([&tempfile::tempdir().unwrap()]).1.to_string().contains("no .jsonl files"));
}
