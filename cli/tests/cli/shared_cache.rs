//! Processes that tune into one folder at once.

use std::process::Stdio;
use std::time::Duration;

use crate::Desk;

const REGIONS: usize = 24;

/// Half of each model's regions are also in the next model.
fn model(number: usize) -> String {
    let regions = (0..REGIONS).map(|i| {
        let length = 100 + number * REGIONS / 2 + i;
        format!("input x{i}: f32[{length}]\n%{i} = exp(x{i})\noutput y{i} = %{i}\n")
    });
    format!("pleach 1\n{}", regions.collect::<String>())
}

#[test]
fn what_finished_processes_stored_survives_those_that_were_killed() {
    let desk = Desk::new();
    let tune = |number: usize| format!("tune {number}.pleach --device cpu --threads 1");
    (0..8).for_each(|number| desk.write(&format!("{number}.pleach"), model(number)));
    let start = |number| desk.command(&tune(number)).stdout(Stdio::null()).spawn().unwrap();
    let mut children: Vec<_> = (0..8).map(start).collect();
    let stored = || std::fs::read_dir(desk.path("cache")).map_or(0, Iterator::count);
    for (turn, victim) in [1, 4, 6].into_iter().enumerate() {
        while stored() < 8 * (turn + 1) && children[victim].try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        children[victim].kill().unwrap();
    }
    let finished: Vec<bool> =
        children.iter_mut().map(|child| child.wait().unwrap().success()).collect();
    assert!([0, 2, 3, 5, 7].iter().all(|&number| finished[number]));
    for (number, finished) in finished.into_iter().enumerate() {
        let again = desk.command(&tune(number)).output().unwrap();
        assert!(again.status.success() && again.stderr.is_empty(), "{again:?}");
        assert!(!finished || again.stdout.starts_with(b"measured 0 "), "{again:?}");
    }
}
