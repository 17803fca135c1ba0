use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use pleach_telemetry::recording::Recorder;
use pleach_telemetry::{Feed, Kind, Reader};

use crate::{dispatch, executions, miss, read, register};

const PROCESSES: u64 = 4;
const THREADS: u64 = 8;
const RUNS: u64 = 2000;
const ENTRIES: u64 = 3;

fn start(folder: &Path, max_bytes: u64) -> Recorder {
    Recorder::start(Feed::directory(folder).max_bytes(max_bytes)).unwrap()
}

fn write_records(recorder: &Recorder, key: &str, records: u64) {
    let counter = register(recorder, [miss(key)]).counter(&[]);
    for _ in 0..records {
        counter.add(1);
        recorder.flush().unwrap();
    }
}

fn bytes_in(folder: &Path) -> u64 {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum()
}

/// Threads run one plan while sizes change, and swap it for another midway. One of them flushes 50
/// times, which writes from 150 to 400 kB however they are scheduled.
fn write_from_threads(folder: &Path, max_bytes: u64) {
    let recorder = start(folder, max_bytes);
    let plan = |prefix| {
        let keys = (0..ENTRIES).map(|entry| format!("{prefix}{entry}"));
        register(&recorder, keys.flat_map(|key| [dispatch(&key), miss(&key)]))
    };
    let plans = [plan("old"), plan("new")];
    thread::scope(|scope| {
        for (thread, plans) in vec![plans; THREADS as usize].into_iter().enumerate() {
            let recorder = &recorder;
            scope.spawn(move || {
                for plan in plans {
                    for run in 0..RUNS / 2 {
                        plan.counter(&[run % 100]).add(1);
                        if thread == 0 && run % 40 == 39 {
                            recorder.flush().unwrap();
                        }
                    }
                }
            });
        }
    });
}

/// Runs `test` again in child processes, where this writes to the folder and gives nothing.
fn write_from_processes(test: &str, max_bytes: u64) -> Option<tempfile::TempDir> {
    const VARIABLE: &str = "PLEACH_TEST_FEED";
    if let Some(folder) = env::var_os(VARIABLE) {
        write_from_threads(Path::new(&folder), max_bytes);
        return None;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", test]).env(VARIABLE, folder.path()).stdout(Stdio::null());
    let children: Vec<_> = (0..PROCESSES).map(|_| command.spawn().unwrap()).collect();
    for mut child in children {
        assert!(child.wait().unwrap().success());
    }
    Some(folder)
}

#[test]
fn processes_count_exactly_under_the_bound() {
    let test = "folder::processes_count_exactly_under_the_bound";
    let Some(folder) = write_from_processes(test, 2 << 20) else { return };
    let (records, report) = read([&folder]);
    assert!(report.is_complete() && report.duplicates == 0, "{report}");
    assert!(report.files as u64 > 2 * PROCESSES, "no segment was rotated");
    for kind in [Kind::Dispatch, Kind::Miss] {
        assert_eq!(executions(&records, kind), PROCESSES * THREADS * RUNS * ENTRIES);
    }
}

#[test]
fn processes_keep_the_bound_and_the_gap_is_reported() {
    let test = "folder::processes_keep_the_bound_and_the_gap_is_reported";
    let Some(folder) = write_from_processes(test, 32 << 10) else { return };
    let (records, report) = read([&folder]);
    assert!((16 << 10..=32 << 10).contains(&bytes_in(folder.path())));
    assert!(executions(&records, Kind::Miss) < PROCESSES * THREADS * RUNS * ENTRIES);
    assert_eq!((report.skipped, report.trimmed.len()), (0, 1));
    assert!(!report.gaps.is_empty() && report.to_string().contains("gap: "));
}

#[test]
fn the_bound_holds_across_restarts_and_spares_other_files() {
    let folder = tempfile::tempdir().unwrap();
    let notes = folder.path().join("misses-of-mine.jsonl");
    fs::write(&notes, "").unwrap();
    for _ in 0..30 {
        write_records(&start(folder.path(), 4096), "a", 1);
        assert!(bytes_in(folder.path()) <= 4096);
    }
    let (_, report) = read([&folder]);
    assert!(report.gaps.is_empty() && !report.is_complete(), "whole engines are gone");
    assert!(notes.exists());
}

#[test]
fn a_segment_is_spared_only_while_its_engine_lives() {
    let folder = tempfile::tempdir().unwrap();
    let quiet_survives_a_flood = || {
        write_records(&start(folder.path(), 32 << 10), "loud", 300);
        read([&folder]).0.iter().any(|record| record.structure_key.as_deref() == Some("quiet"))
    };
    let quiet = start(folder.path(), 32 << 10);
    write_records(&quiet, "quiet", 1);
    assert!(quiet_survives_a_flood());
    drop(quiet);
    assert!(!quiet_survives_a_flood());
}

#[test]
fn a_follower_sees_every_record_once_across_rotation_and_trimming() {
    let folder = tempfile::tempdir().unwrap();
    let recorder = start(folder.path(), 32 << 10);
    let mut reader = Reader::open([&folder]).unwrap();
    let mut follower = reader.follow(Duration::ZERO);
    for expected in 0..300 {
        if expected % 5 == 0 {
            write_records(&recorder, "a", 5);
        }
        assert_eq!(follower.next().unwrap().unwrap().details.unwrap().sequence, expected);
    }
    drop(follower);
    assert!(reader.report().is_complete() && reader.report().duplicates == 0);
    assert!(!read([&folder]).1.is_complete(), "the folder was trimmed meanwhile");
}

#[test]
fn the_bound_holds_while_another_program_has_the_oldest_segment_open() {
    let folder = tempfile::tempdir().unwrap();
    write_records(&start(folder.path(), 32 << 10), "old", 1);
    let oldest = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    let mut options = fs::File::options();
    // As most programs do, it lets others read and write the file, but not delete it.
    #[cfg(windows)]
    std::os::windows::fs::OpenOptionsExt::share_mode(&mut options, 3);
    let viewer = options.read(true).open(&oldest).unwrap();
    let recorder = start(folder.path(), 32 << 10);
    write_records(&recorder, "new", 300);
    assert!(bytes_in(folder.path()) <= 32 << 10);
    drop(viewer);
    write_records(&recorder, "new", 10);
    assert!(!oldest.exists());
}

/// Windows may refuse to delete a folder with open files.
#[test]
#[cfg(unix)]
fn writing_goes_on_after_the_folder_is_deleted() {
    let folder = tempfile::tempdir().unwrap();
    let recorder = start(folder.path(), 1 << 20);
    write_records(&recorder, "a", 2);
    fs::remove_dir_all(&folder).unwrap();
    write_records(&recorder, "a", 1);
    let (records, report) = read([&folder]);
    assert_eq!((records.len(), report.gaps[0].sequences.clone()), (1, 0..2));
}

#[test]
fn a_feed_that_cannot_work_is_refused_at_the_start() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let refusal = |feed| Recorder::start(feed).unwrap_err().to_string();
    let name = file.path().file_name().unwrap().to_str().unwrap();
    assert!(refusal(Feed::directory(file.path())).contains(name));
    assert!(refusal(Feed::directory(file.path()).max_bytes(10)).contains("at least 4096 bytes"));
}
