//! Workers that are forked from a server that has warmed up.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use pleach::{DType, Graph, Program, Tensor, TuningMode, shape};

use crate::harness::{assert_says, gpu, untuned};

/// Whether `work` returns in a forked child, without a panic and within a minute.
#[allow(unsafe_code, reason = "the standard library has no fork")]
fn succeeds_in_a_fork(work: impl FnOnce()) -> bool {
    let mut status = 0;
    // SAFETY: the child runs `work` and exits, and the test has the process to itself.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    status == 0
}

fn row_sums() -> Graph {
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape!["batch", 256]);
    g.output("y", x.matmul(g.constant(Tensor::from_fn(&[256, 256], |_| 1.0_f32))));
    g
}

fn ones(batch: usize) -> [(&'static str, Tensor); 1] {
    [("x", Tensor::from_fn(&[batch, 256], |_| 1.0_f32))]
}

fn assert_serves(program: &Program, batch: usize) {
    let submitted = pollster::block_on(program.submit(ones(batch)));
    program.wait_for_tuning();
    for outputs in
        [submitted, pollster::block_on(program.submit(ones(batch))), program.run(ones(batch))]
    {
        assert_eq!(outputs.unwrap()["y"], Tensor::from_fn(&[batch, 256], |_| 256.0_f32));
    }
}

/// Another test's thread could hold some lock of the process at the fork.
#[test]
fn forked_workers_answer() {
    let mut alone = Command::new(std::env::current_exe().unwrap());
    let output = alone.args(["--ignored", "--exact", "forks::alone"]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
}

#[test]
#[ignore = "run by forked_workers_answer"]
fn alone() {
    for mode in [TuningMode::Blocking, TuningMode::Background] {
        let program = untuned().tuning(mode).build().unwrap().compile(&row_sums()).unwrap();
        assert_serves(&program, 64);
        assert!(succeeds_in_a_fork(|| {
            [64, 7].into_iter().for_each(|batch| assert_serves(&program, batch));
            drop(program);
        }));
    }
    if let Some(engine) = gpu() {
        let program = engine.compile(&row_sums()).unwrap();
        assert_serves(&program, 2);
        assert!(succeeds_in_a_fork(|| {
            assert_says(program.run(ones(2)), "opened before a fork");
            drop((program, engine));
        }));
    }
}
