//! Sessions.

use std::time::Duration;

use pleach::{Cancellation, DType, Dim, Error, Graph, Program, ReduceOp, Session, Tensor, shape};

use crate::harness::{NO_INPUTS, assert_says, both, cpu, gpu, noise};

type Named = Vec<(String, Tensor)>;

fn stencil() -> Graph {
    let g = Graph::new();
    let u = g.state("u", DType::F32, shape!["n", 19]);
    let rate = g.input("rate", DType::F32, shape![]);
    let neighbours = |axis| {
        let padded = u.pad(axis, 1, 1, 0.0);
        padded.slice(axis, 0, u.dim(axis)) + padded.slice(axis, 2, u.dim(axis))
    };
    g.update(u, u + (neighbours(0) + neighbours(1) - u * 4.0) * rate);
    g.output("heat", u.sum(0));
    g
}

/// A graph whose states `a`, `b` and `c` have the next values that `next` gives.
fn three_states(next: impl for<'g> Fn([pleach::Value<'g>; 3]) -> [pleach::Value<'g>; 3]) -> Graph {
    let g = Graph::new();
    let states = ["a", "b", "c"].map(|name| g.state(name, DType::F32, shape![8, 4]));
    let next = next(states);
    states.into_iter().zip(next).for_each(|(state, next)| g.update(state, next));
    g.output("first", next[0]);
    g
}

/// Appends `row` to a cache of `capacity` rows, and sums those in use.
pub fn cache(capacity: usize) -> Graph {
    let g = Graph::new();
    let rows = g.state("rows", DType::F32, shape![capacity, 4]);
    let used = g.state("used", DType::I32, shape![]);
    let row = g.input("row", DType::F32, shape![1, 4]);
    let next = rows.update_slice(0, row + used.cast(DType::F32), used);
    g.update(rows, next);
    g.update(used, used + 1);
    g.output("first", next.slice(0, 0, 2).sum(0));
    g
}

pub fn named(values: &[(&str, Tensor)]) -> Named {
    values.iter().map(|(name, tensor)| (name.to_string(), tensor.clone())).collect()
}

pub fn read(session: &Session, name: &str) -> Tensor {
    session.state(name).unwrap().to_host().unwrap()
}

/// Runs once on `inputs`, puts the next state there, and holds `session` to the same if given.
pub fn feed_back(program: &Program, inputs: &mut Named, session: Option<&Session>) {
    let outputs = program.run(inputs.clone()).unwrap();
    for (name, next) in outputs.next_state() {
        inputs.iter_mut().find(|(own, _)| own == name).unwrap().1 = next.clone();
    }
    let Some(session) = session else { return };
    inputs.iter().for_each(|(name, value)| assert_eq!(read(session, name), *value, "{name}"));
    for (name, value) in outputs.iter() {
        assert_eq!(session.output(name).unwrap().to_host().unwrap(), *value, "{name}");
    }
}

/// Ten steps, taken together and one by one, give the bits of ten plain runs.
fn assert_steps_like_runs(graph: &Graph, start: &[(&str, Tensor)]) {
    for engine in both() {
        let program = engine.compile(graph).unwrap();
        let kept: Vec<Vec<u8>> = start.iter().map(|(_, value)| value.bytes().to_vec()).collect();
        let mut inputs = named(start);
        let [mut together, mut singly] = [(); 2].map(|()| program.session(named(start)).unwrap());
        for _ in 0..9 {
            singly.step(1).unwrap();
            feed_back(&program, &mut inputs, Some(&singly));
        }
        together.step(10).unwrap();
        feed_back(&program, &mut inputs, Some(&together));
        assert!(start.iter().zip(&kept).all(|((_, value), kept)| value.bytes() == kept));
    }
}

fn three_values() -> [(&'static str, Tensor); 3] {
    [("a", noise(&[8, 4], 1)), ("b", noise(&[8, 4], 2)), ("c", noise(&[8, 4], 3))]
}

#[test]
fn a_stencil_steps_like_plain_runs() {
    let start = [("u", noise(&[37, 19], 1)), ("rate", Tensor::scalar(0.2_f32))];
    assert_steps_like_runs(&stencil(), &start);
}

#[test]
fn states_that_change_places_step_like_plain_runs() {
    assert_steps_like_runs(&three_states(|[a, b, c]| [b, a, c]), &three_values());
    assert_steps_like_runs(&three_states(|[a, b, c]| [b, c, a * 0.5 + b]), &three_values());
    assert_steps_like_runs(&three_states(|[a, b, _]| [a + b, a + b, a]), &three_values());
    let constant = three_states(|[a, b, c]| [a - b * c, a.graph().constant(noise(&[8, 4], 9)), b]);
    assert_steps_like_runs(&constant, &three_values());
}

#[test]
fn partial_writes_step_like_plain_runs() {
    fn shifted<'g>(
        state: pleach::Value<'g>,
        from: pleach::Value<'g>,
        to: i32,
    ) -> pleach::Value<'g> {
        let start = state.graph().constant(Tensor::scalar(to));
        state.update_slice(0, from.slice(0, 1, 3).sin(), start)
    }
    let graphs = [
        three_states(|[a, b, c]| [shifted(shifted(a, b, 0), c, 2), b * 0.9, c + b]),
        // The old value is also read: by the write itself, by a later kernel, and as a result.
        three_states(|[a, b, c]| [shifted(a, a, 2), b, c]),
        three_states(|[a, b, c]| {
            let rotation = a.graph().constant(Tensor::from_fn(&[8], |row| (row as i32 + 1) % 8));
            [a.scatter(rotation, a, None), b, c]
        }),
        three_states(|[a, b, c]| [shifted(a, b, 1), shifted(a, b, 1) + a.sum(0), c]),
        three_states(|[a, b, c]| [shifted(a, c, 1), a, c + b]),
        // Each is written where the other was.
        three_states(|[a, b, c]| [shifted(b, c, 0), shifted(a, c, 4), c + 0.1]),
    ];
    graphs.iter().for_each(|graph| assert_steps_like_runs(graph, &three_values()));
    let start =
        [("rows", noise(&[12, 4], 1)), ("used", Tensor::scalar(0)), ("row", noise(&[1, 4], 2))];
    assert_steps_like_runs(&cache(12), &start);
}

#[test]
fn a_cache_is_appended_to_in_place() {
    const CAPACITY: usize = 1 << 16;
    for engine in both() {
        let program = engine.compile(&cache(CAPACITY)).unwrap();
        let mut session = program.session([("row", noise(&[1, 4], 1))]).unwrap();
        session.step(600).unwrap();
        let rows = session.state("rows").unwrap();
        let memory = rows.device().memory();
        let bytes = (CAPACITY * 4 * size_of::<f32>()) as u64;
        assert!((bytes..2 * bytes).contains(&(memory.in_use + memory.pooled)), "{memory:?}");

        // What was read stays as it was, though the session goes on.
        session.step(1).unwrap();
        let element = |rows: &Tensor| rows.as_slice::<f32>().unwrap()[600 * 4];
        assert_eq!(element(&rows.to_host().unwrap()), 0.0);
        assert!(element(&read(&session, "rows")) >= 599.0);
    }
}

#[test]
fn a_cache_may_grow_by_a_named_dimension() {
    let g = Graph::new();
    let rows = g.state("rows", DType::I32, shape![40]);
    _ = g.input("mask", DType::Bool, shape!["past"]);
    let next = rows.update_slice(0, g.input("new", DType::I32, shape![1]), g.size("past"));
    g.update(rows, next);
    g.output("sum", next.slice(0, 0, Dim::named("past") + 1).sum(0));
    for engine in both() {
        let mut session = engine.compile(&g).unwrap().session(NO_INPUTS).unwrap();
        for past in 0..40 {
            let (mask, new) = (vec![true; past as usize], vec![past + 1]);
            let outputs = session.run([("mask", Tensor::from(mask)), ("new", new.into())]).unwrap();
            assert_eq!(outputs["sum"].as_slice::<i32>().unwrap(), [(past + 1) * (past + 2) / 2]);
        }
    }
}

#[test]
fn inputs_change_and_state_is_replaced_and_reset_with_no_new_plan() {
    for engine in both() {
        let program = engine.compile(&stencil()).unwrap();
        let start = [("u", noise(&[9, 19], 1)), ("rate", Tensor::scalar(0.1_f32))];
        let (mut session, mut inputs) = (program.session(named(&start)).unwrap(), named(&start));
        session.step(1).unwrap();
        feed_back(&program, &mut inputs, Some(&session));
        let before = engine.statistics();
        for (position, value) in [(1, Tensor::scalar(0.2_f32)), (0, noise(&[13, 19], 2))] {
            session.set(start[position].0, &value).unwrap();
            inputs[position].1 = value;
            session.step(1).unwrap();
            feed_back(&program, &mut inputs, Some(&session));
        }
        assert_eq!(session.steps(), 3);
        session.reset();
        assert_eq!((session.steps(), read(&session, "u")), (0, start[0].1.clone()));
        assert_eq!(engine.statistics(), before);
    }
}

#[test]
fn warm_steps_allocate_nothing() {
    let engine = cpu();
    let stencil_start = [("u", noise(&[37, 19], 1)), ("rate", Tensor::scalar(0.2_f32))];
    let cases = [(stencil(), &stencil_start[..]), (cache(4096), &[("row", noise(&[1, 4], 1))])];
    for (graph, start) in cases {
        let mut session = engine.compile(&graph).unwrap().session(named(start)).unwrap();
        session.step(5).unwrap();
        let (name, value) = start.last().unwrap();
        let allocated = allocation_counter::measure(|| {
            session.step(1000).unwrap();
            session.set(name, value).unwrap();
            session.step(1).unwrap();
        });
        assert_eq!(allocated.count_total, 0);
    }
}

#[test]
fn the_steps_before_a_full_cache_stand() {
    for (engine, capacity) in both().flat_map(|engine| [3, 70].map(|own| (engine.clone(), own))) {
        let program = engine.compile(&cache(capacity)).unwrap();
        let [mut session, mut twin] =
            [(); 2].map(|()| program.session([("row", noise(&[1, 4], 1))]).unwrap());
        twin.step(capacity).unwrap();
        for _ in 0..2 {
            assert_says(session.step(300), r#"the cache "rows" is full"#);
            assert_eq!(snapshot(&session, &["rows", "used"]), snapshot(&twin, &["rows", "used"]));
        }
        session.set("used", Tensor::scalar(1)).unwrap();
        session.step(2).unwrap();
    }
}

/// How many steps `session` has taken, its output `first`, and the values of `inputs`.
fn snapshot(session: &Session, inputs: &[&str]) -> (u64, Tensor, Vec<Tensor>) {
    let first = session.output("first").unwrap().to_host().unwrap();
    (session.steps(), first, inputs.iter().map(|name| read(session, name)).collect())
}

/// Writes a token's row to two caches, and then looks up a label and the sum of the first.
fn decoder(dtype: DType) -> Graph {
    let g = Graph::new();
    let [keys, counts] = ["keys", "counts"].map(|name| g.state(name, dtype, shape![32, 3]));
    let [token, label] = ["token", "label"].map(|name| g.input(name, DType::I64, shape![1]));
    let table = g.constant(Tensor::from_fn(&[10, 3], |i| i as i32)).cast(dtype);
    let position = g.input("position", DType::I64, shape![]);
    let next = keys.update_slice(0, table.gather(0, token), position);
    g.update(keys, next);
    g.update(counts, counts.scatter(label, table.gather(0, token), Some(ReduceOp::Sum)));
    let total = next.cast(DType::I32).sum(0).slice(1, 0, 1).reshape(shape![1]);
    g.output("first", next);
    g.output("late", g.constant(noise(&[25], 1)).gather(0, total));
    g
}

#[test]
fn a_step_that_fails_on_its_inputs_changes_nothing() {
    let step = |token: i64, position: i64, label: i64| {
        let [token, label] = [token, label].map(|index| Tensor::from(vec![index]));
        [("token", token), ("position", Tensor::scalar(position)), ("label", label)]
    };
    let bad = [
        (step(10, 1, 0), "the index 10 is out of range for 10 positions"),
        (step(1, 32, 0), r#"the cache "keys" is full: 1 from the index 32 do not fit in 32"#),
        (step(1, -1, 0), "1 from the index -1"),
        (step(1, 0, i64::MIN), "the index -9223372036854775808 is out of range for 32"),
        // This one is known only after the write.
        (step(9, 2, 5), "the index 36 is out of range for 25 positions"),
    ];
    let all = ["keys", "counts", "token", "position", "label"];
    for (engine, dtype) in
        both().flat_map(|own| [DType::F32, DType::F16, DType::U8].map(|dtype| (own.clone(), dtype)))
    {
        let program = engine.compile(&decoder(dtype)).unwrap();
        for (inputs, words) in &bad {
            let [mut session, mut twin] = [(); 2].map(|()| program.session(NO_INPUTS).unwrap());
            for own in [&mut session, &mut twin] {
                own.run(step(1, 0, 0)).unwrap();
                own.run(step(2, 1, 0)).unwrap();
            }
            assert_says(session.run(inputs.clone()), words);
            assert_eq!(snapshot(&session, &all), snapshot(&twin, &all), "{words}");
            for own in [&mut session, &mut twin] {
                own.run(step(3, 2, 7)).unwrap();
            }
            assert_eq!(snapshot(&session, &all), snapshot(&twin, &all), "{words}");
        }
    }
}

#[test]
fn a_first_step_that_fails_does_not_fix_the_sizes_of_the_state() {
    let g = Graph::new();
    let total = g.state("total", DType::F32, shape!["batch"]);
    let tokens = g.input("tokens", DType::I32, shape!["batch"]);
    g.update(total, total + g.constant(vec![5.0_f32]).gather(0, tokens));
    let mut session = cpu().compile(&g).unwrap().session(NO_INPUTS).unwrap();
    assert_says(session.run([("tokens", Tensor::from(vec![0, 1, 0]))]), "the index 1");
    session.run([("tokens", Tensor::from(vec![0, 0]))]).unwrap();
    assert_eq!(read(&session, "total"), Tensor::from(vec![5.0_f32; 2]));
}

#[test]
fn an_input_from_a_run_that_failed_does_not_reach_the_state() {
    let Some(engine) = gpu() else { return };
    let g = Graph::new();
    g.output("y", g.constant(noise(&[2, 4], 1)).gather(0, g.input("i", DType::I32, shape![1])));
    let failed = engine.compile(&g).unwrap().run_on_device([("i", Tensor::from(vec![2]))]).unwrap();
    let mut session = engine.compile(&cache(9)).unwrap().session(NO_INPUTS).unwrap();
    assert_says(session.run([("row", &failed["y"])]), "the index 2 is out of range");
    session.run([("row", noise(&[1, 4], 1))]).unwrap();
    assert_eq!(read(&session, "used"), Tensor::scalar(1));
}

#[test]
fn stepping_stops_at_a_deadline_after_a_whole_step() {
    let g = Graph::new();
    let count = g.state("count", DType::I32, shape![]);
    g.update(count, count + 1);
    for engine in both() {
        let mut session = engine.compile(&g).unwrap().session(NO_INPUTS).unwrap();
        session.step(1).unwrap();
        let soon = Cancellation::new().timeout(Duration::from_millis(30));
        assert_eq!(session.step_until(usize::MAX, &soon), Err(Error::DeadlinePassed));
        assert_eq!(read(&session, "count"), Tensor::scalar(session.steps() as i32));
    }
}

#[test]
fn misuse_is_named() {
    let program = cpu().compile(&stencil()).unwrap();
    let mut session = program.session(NO_INPUTS).unwrap();
    assert_says(session.output("heat"), "has not stepped");
    assert_says(session.output("cold"), r#"the outputs are ["heat"]"#);
    assert_says(session.step(1), r#""u" (f32[n, 19]) and "rate" (f32[]) are missing"#);
    assert_says(session.set("u", noise(&[3, 4], 1)), "must be f32[n, 19]");
    assert_says(session.set("v", noise(&[3, 4], 1)), "there is no input");
    session.set("u", noise(&[3, 19], 1)).unwrap();
    assert_says(session.step(1), r#""rate" (f32[]) is missing"#);
}
