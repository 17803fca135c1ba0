//! Sessions as a service uses them: forked, saved, awaited, and told their sizes.

use std::path::Path;

use pleach::{DType, Error, Graph, Session, Tensor, shape};

use crate::harness::{NO_INPUTS, assert_says, both, cpu, noise};
use crate::sessions::{cache, read};

fn row(seed: u64) -> [(&'static str, Tensor); 1] {
    [("row", noise(&[1, 4], seed))]
}

fn after(session: &mut Session, seeds: &[u64]) -> Tensor {
    seeds.iter().for_each(|&seed| _ = session.run(row(seed)).unwrap());
    read(session, "rows")
}

/// Adds the dimension `past` to each of `width` totals.
fn totals() -> Graph {
    let g = Graph::new();
    let totals = g.state("totals", DType::I32, shape!["width"]);
    g.update(totals, totals + g.size(g.dimension("past")).cast(DType::I32));
    g
}

#[test]
fn forks_go_their_own_ways() {
    for engine in both() {
        let program = engine.compile(&cache(64)).unwrap();
        let alone = |seeds: &[u64]| after(&mut program.session(NO_INPUTS).unwrap(), seeds);
        let mut first = program.session(NO_INPUTS).unwrap();
        after(&mut first, &[1, 2]);
        let in_use =
            || engine.device(first.state("rows").unwrap().device().kind()).unwrap().memory().in_use;
        let (before, mut second) = (in_use(), first.fork());
        assert_eq!((in_use(), second.steps()), (before, 2));
        for seed in [3, 5] {
            after(&mut first, &[seed]);
            after(&mut second, &[seed + 1]);
        }
        assert_eq!(read(&first, "rows"), alone(&[1, 2, 3, 5]));
        assert_eq!(read(&second, "rows"), alone(&[1, 2, 4, 6]));
    }
}

#[test]
fn a_restored_session_goes_on_where_it_was_saved() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("session.safetensors");
    let mut saved = cpu().compile(&cache(8)).unwrap().session(NO_INPUTS).unwrap();
    after(&mut saved, &[1, 2]);
    saved.save(&path).unwrap();
    let expected = after(&mut saved, &[3]);
    for engine in both() {
        let mut session = engine.compile(&cache(8)).unwrap().session(NO_INPUTS).unwrap();
        session.restore(&path).unwrap();
        assert_eq!((after(&mut session, &[3]), session.steps()), (expected.clone(), 3));
    }

    let mut other = cpu().compile(&cache(9)).unwrap().session(NO_INPUTS).unwrap();
    let before = after(&mut other, &[7]);
    assert_says(other.restore(&path), "\"rows\" must be f32[9, 4], not f32[8, 4]");
    let mut flipped = std::fs::read(&path).unwrap();
    *flipped.last_mut().unwrap() ^= 1;
    std::fs::write(&path, flipped).unwrap();
    assert_says(other.restore(&path), "session.safetensors: it is damaged");
    pleach::save_tensors(&path, row(1)).unwrap();
    assert_says(other.restore(&path), "it is not a saved session");
    assert_eq!((read(&other, "rows"), other.steps()), (before, 1));
}

#[test]
fn the_first_saved_session_still_opens() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/session-v1.safetensors");
    let mut session = cpu().compile(&totals()).unwrap().session(NO_INPUTS).unwrap();
    session.restore(path).unwrap();
    session.step(1).unwrap();
    assert_eq!((read(&session, "totals"), session.steps()), ([15, 15].into(), 3));
}

#[test]
fn dimensions_are_set_without_tensors() {
    for engine in both() {
        let mut session = engine.compile(&totals()).unwrap().session(NO_INPUTS).unwrap();
        session.set_dimension("width", 2).unwrap();
        for past in [3, 0, 1 << 20] {
            session.set_dimension("past", past).unwrap();
            session.step(1).unwrap();
        }
        assert_eq!(read(&session, "totals"), [3 + (1 << 20); 2].into());
        assert_says(session.set_dimension("future", 1), "is not one of the graph's");
        session.set_dimension("width", 3).unwrap();
        assert_says(session.step(1), "must be i32[width] with width = 3, not i32[2]");
    }
}

#[test]
fn steps_can_be_awaited_or_withdrawn() {
    fn awaited<F: Future + Send>(future: F) -> F::Output {
        pollster::block_on(future)
    }
    for engine in both() {
        let program = engine.compile(&cache(3)).unwrap();
        let [mut session, mut waiting] = [(); 2].map(|()| program.session(NO_INPUTS).unwrap());
        let outputs = awaited(session.submit(row(1))).unwrap();
        assert_eq!(outputs["first"], waiting.run(row(1)).unwrap()["first"]);
        assert!(matches!(awaited(session.submit_steps(5)), Err(Error::IndexOutOfRange { .. })));
        assert_eq!(read(&session, "rows"), after(&mut waiting, &[1, 1]));
    }

    let mut session =
        cpu().compile(&totals()).unwrap().session([("totals", Tensor::from([0]))]).unwrap();
    session.set_dimension("past", 1).unwrap();
    drop(session.submit_steps(usize::MAX));
    assert_eq!(read(&session, "totals"), [session.steps() as i32].into());
}
