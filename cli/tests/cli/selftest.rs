//! `pleach selftest`, and its report.

use crate::Desk;

/// The report of a self-test that fails.
fn failing(desk: &Desk, words: &str) -> String {
    let output = desk.command(words).output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1), "{report}");
    report
}

#[test]
fn without_python_the_graphs_still_run_and_the_report_says_what_is_missing() {
    let desk = Desk::new();
    let output =
        desk.command("selftest --device cpu --graphs 8").env("PATH", desk.path("")).output();
    let report = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(report.contains("left out, as they need `python"), "{report}");
    assert!(report.contains("random graphs: 8 passed, 0 failed; "), "{report}");
    assert!(report.ends_with("\n8 passed, 0 failed\n"), "{report}");
    assert!(!failing(&desk, "selftest --python no-such-python").contains("passed"));
}

#[test]
fn failures_are_named_until_there_are_too_many() {
    let desk = Desk::new();
    for number in 10..35 {
        std::fs::create_dir_all(desk.path(format!("cases/{number}"))).unwrap();
        desk.write(&format!("cases/{number}/model.onnx"), "no model");
    }
    let report = failing(&desk, "selftest --device cpu --cases cases --graphs 2 --jobs 1");
    assert!(report.contains("case 29 failed:") && report.contains("7 more were not"), "{report}");
    assert!(report.ends_with("\n0 passed, 20 failed\n"), "{report}");
}

#[test]
fn a_device_that_is_asked_for_must_open_and_answer() {
    let desk = Desk::new();
    let report = failing(&desk, "selftest --no-cases --graphs 0 --adapter no-such-gpu");
    assert!(report.contains("\ncpu: ") && report.ends_with("\n0 passed, 1 failed\n"), "{report}");
    let report = failing(&desk, "selftest --no-cases --device cpu --deadline 0");
    assert!(report.contains("cpu: no answer in 0ns"), "{report}");
    desk.assert_fails("selftest --cases nowhere", 1, "nowhere");
}

/// Reading a pipe that nobody writes to takes for ever.
#[cfg(unix)]
#[test]
fn a_worker_that_hangs_costs_one_case() {
    let desk = Desk::new();
    std::fs::create_dir(desk.path("stuck")).unwrap();
    desk.write("stuck/model.onnx", "");
    let made = std::process::Command::new("mkfifo").arg(desk.path("stuck/data.json")).status();
    assert!(made.unwrap().success());
    let report =
        failing(&desk, "selftest --device cpu --cases stuck --graphs 1 --jobs 1 --deadline 10");
    assert!(report.ends_with("no answer in 10s\n\n1 passed, 1 failed\n"), "{report}");
}
