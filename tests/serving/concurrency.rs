//! Threads, futures, and the limits on runs in flight.

use std::pin::pin;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};
use std::time::Duration;

use pleach::{
    Cancellation, DType, DeviceKind, Error, Graph, Observer, ProgramOptions, Tensor, Tuning,
    TuningMode, shape,
};
use pollster::block_on;

use crate::harness::{WORDS, both, cpu, encoder, judge_encoder, noise, untuned, words};

/// Holds up the first thread that passes after it is shut, until the test lets it go.
#[derive(Clone, Default)]
struct Turnstile(Arc<Mutex<Option<Ends>>>);

type Ends = (Sender<()>, Receiver<()>);

impl Turnstile {
    /// Shuts it and calls `send`. Once a thread is held, gives what to drop to let that one go.
    fn hold<T>(&self, send: impl FnOnce() -> T) -> (T, Sender<()>) {
        let ((arrive, arrived), (release, released)) = (channel(), channel());
        *self.0.lock().unwrap() = Some((arrive, released));
        let sent = send();
        arrived.recv_timeout(Duration::from_secs(120)).unwrap();
        (sent, release)
    }

    fn pass(&self) {
        let shut = self.0.lock().unwrap().take();
        if let Some((arrive, released)) = shut {
            arrive.send(()).unwrap();
            _ = released.recv();
        }
    }

    fn in_tuning(&self, mode: TuningMode) -> Tuning {
        let turnstile = self.clone();
        Tuning::new(mode).samples(1, 1).patience(1).progress(move |_| turnstile.pass())
    }

    fn in_runs(&self) -> ProgramOptions {
        let turnstile = self.clone();
        ProgramOptions::new().observer(Observer::new(move |_| turnstile.pass()))
    }
}

#[test]
fn a_new_bucket_is_planned_once_while_the_others_run() {
    let turnstile = Turnstile::default();
    let engine = untuned().tuning(turnstile.in_tuning(TuningMode::Blocking)).build().unwrap();
    let program = engine.compile(&encoder()).unwrap();
    program.prepare(&[("length", 4)]).unwrap();
    let submit = |length| (length, program.submit([("words", words(length))]));
    let (mut cold, release) = turnstile.hold(|| (9..=16).map(submit).collect::<Vec<_>>());

    assert!(pin!(&mut cold[0].1).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    judge_encoder(3, &[program.run([("words", words(3))]).unwrap()]);
    judge_encoder(4, &[block_on(submit(4).1).unwrap()]);
    let hurried = program.with_cancellation(Cancellation::new().timeout(Duration::from_millis(20)));
    assert_eq!(hurried.run([("words", words(9))]).err(), Some(Error::DeadlinePassed));

    drop(release);
    for (length, pending) in cold {
        judge_encoder(length, &[block_on(pending).unwrap()]);
    }
    assert_eq!(engine.statistics().planned, 2);
}

#[test]
fn in_background_mode_a_caller_does_not_wait_for_tuning() {
    let turnstile = Turnstile::default();
    let engine = untuned().tuning(turnstile.in_tuning(TuningMode::Background)).build().unwrap();
    let program = engine.compile(&encoder()).unwrap();
    let (outputs, release) = turnstile.hold(|| program.run([("words", words(5))]).unwrap());
    judge_encoder(5, &[outputs]);
    assert_eq!(engine.statistics().measured, 0);
    drop(release);
    program.wait_for_tuning();
    assert!(engine.statistics().measured > 0);
}

#[test]
fn a_run_past_the_limit_is_refused_until_one_ends() {
    let turnstile = Turnstile::default();
    let program = cpu().compile_with(&encoder(), turnstile.in_runs().max_runs(1)).unwrap();
    let (first, release) = turnstile.hold(|| program.submit([("words", words(5))]));
    let refusals =
        [program.run([("words", words(5))]), block_on(program.submit([("words", words(5))]))];
    assert!(refusals.iter().all(|run| matches!(run, Err(Error::TooManyRuns { limit: 1, .. }))));
    drop(release);
    block_on(first).unwrap();
    program.run([("words", words(5))]).unwrap();
}

#[test]
fn runs_in_flight_share_the_memory_limit() {
    let g = Graph::new();
    g.output("y", -g.input("x", DType::F32, shape![1000]));
    let (turnstile, inputs) = (Turnstile::default(), [("x", noise(&[1000], 1))]);
    let program = cpu().compile_with(&g, turnstile.in_runs().max_memory(6000)).unwrap();
    let (first, release) = turnstile.hold(|| program.submit(inputs.clone()));
    let refusal = program.run(inputs.clone());
    assert!(matches!(refusal, Err(Error::MemoryLimit { needed: 4000, in_use: 4000, .. })));
    drop(release);
    block_on(first).unwrap();
    program.run(inputs).unwrap();
}

#[test]
fn futures_may_be_dropped_and_may_outlive_their_engine() {
    for engine in both() {
        let program = engine.compile(&encoder()).unwrap();
        let mut pending: Vec<_> =
            (1..=12).map(|n| (n, program.submit([("words", words(n))]))).collect();
        pending.retain(|(length, _)| length % 3 == 0);
        drop((program, engine));
        for (length, outputs) in pending {
            judge_encoder(length, &[block_on(outputs).unwrap()]);
        }
    }
}

#[test]
fn a_bad_index_fails_that_request_alone() {
    for engine in both() {
        let program = engine.compile(&encoder()).unwrap();
        let good = program.run([("words", words(6))]).unwrap();
        let bad = Tensor::from(vec![1, 2, WORDS as i32, 4, 5, 6]);
        let request = |turn: usize| if turn % 3 == 1 { bad.clone() } else { words(6) };
        let pending: Vec<_> =
            (0..60).map(|turn| program.submit([("words", request(turn))])).collect();
        let unread: Vec<_> =
            (0..60).map(|turn| program.run_on_device([("words", request(turn))])).collect();
        let read = unread.into_iter().map(|outputs| outputs?.to_host());
        for (turn, outcome) in pending.into_iter().map(block_on).chain(read).enumerate() {
            match outcome {
                Ok(outputs) => assert!(turn % 3 != 1 && outputs["y"] == good["y"]),
                Err(error) => {
                    assert!(turn % 3 == 1 && matches!(error, Error::IndexOutOfRange { .. }))
                }
            }
        }
    }
}

#[test]
fn threads_share_one_copy_of_the_weights() {
    const SIDE: usize = 1024;
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape![8, SIDE]);
    g.output("y", x.matmul(g.constant(noise(&[SIDE, SIDE], 1))));
    let engine = cpu();
    let program = engine.compile(&g).unwrap();
    std::thread::scope(|scope| {
        for program in vec![program.clone(); 4] {
            scope.spawn(move || program.run([("x", noise(&[8, SIDE], 2))]).unwrap());
        }
    });
    let in_use = engine.device(DeviceKind::Cpu).unwrap().memory().in_use;
    assert!(in_use < (2 * SIDE * SIDE * size_of::<f32>()) as u64, "{in_use} bytes");
}
