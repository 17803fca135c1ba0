//! A forked process. The test has a binary of its own, so that no other's threads are forked.

#![cfg(unix)]
#![allow(unsafe_code)]

use pleach_telemetry::recording::{Entry, Recorder};
use pleach_telemetry::{Feed, Hardware, Implementation, Reader};

unsafe extern "C" {
    fn fork() -> i32;
    fn waitpid(process: i32, status: &mut i32, options: i32) -> i32;
    safe fn _exit(status: i32) -> !;
}

#[test]
fn parent_and_child_each_write_their_own_runs_once() {
    let folder = tempfile::tempdir().unwrap();
    let recorder = Recorder::start(Feed::directory(folder.path())).unwrap();
    let kernel = Implementation::new("Cpu", "Copy", ["F32"; 2], "copy", 1);
    let entry = Entry::dispatch("key", kernel, Hardware::new("AMD EPYC", "n/a"));
    let counter = recorder.register(vec![entry], |_, _| Vec::new(), Vec::new).counter(&[]);
    counter.add(1);
    recorder.flush().unwrap();
    counter.add(10);
    // SAFETY: The only other thread that holds anything is the recorder's, which is under test.
    let child = unsafe { fork() };
    if child == 0 {
        counter.add(100);
        let flushed = recorder.flush();
        counter.add(1000);
        drop(recorder);
        _exit(flushed.is_err().into());
    }
    let mut status = -1;
    // SAFETY: `status` outlives the call.
    assert_eq!((unsafe { waitpid(child, &mut status, 0) }, status), (child, 0));
    drop(recorder);

    let mut reader = Reader::open([folder.path()]).unwrap();
    let mut counts = Vec::from_iter(reader.by_ref().map(|record| record.unwrap().count));
    counts.sort();
    assert_eq!(counts, [1, 10, 100, 1000]);
    assert!(reader.report().is_complete(), "{}", reader.report());
}
