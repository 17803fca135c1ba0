//! State that is computed anew in its own buffer, as an optimiser's is.

use pleach::{DType, DeviceKind, Error, Graph, ProgramOptions, Tensor};

use crate::harness::{both, noise};
use crate::sessions::{feed_back, named, read};

const ROWS: usize = 67;
const COLUMNS: usize = 4099;

/// Momentum on a product, on a sum and on the rows of a table.
fn learner() -> Graph {
    let g = Graph::new();
    let [table, w] = ["table", "w"].map(|name| g.state(name, DType::F32, [ROWS, COLUMNS]));
    let bias = g.state("bias", DType::F32, [COLUMNS]);
    let (x, words) = (g.input("x", DType::F32, [9, ROWS]), g.input("words", DType::I32, [9]));
    let loss = (x.matmul(w) + bias + table.gather(0, words)).sin().sum_all();
    for (state, gradient) in [table, w, bias].into_iter().zip(g.gradients(loss, &[table, w, bias]))
    {
        let speed = g.state(&format!("{} speed", state.name().unwrap()), DType::F32, state.shape());
        let faster = 0.5 * speed + gradient;
        g.update(speed, faster);
        g.update(state, state - 0.01 * faster);
    }
    g.output("loss", loss);
    g
}

fn start(graph: &Graph) -> Vec<(String, Tensor)> {
    let value = |(seed, (name, input)): (u64, (String, pleach::Value))| {
        let shape = Vec::from_iter(input.shape().iter().map(|size| size.known().unwrap() as usize));
        let is_words = input.dtype() == DType::I32;
        (
            name,
            if is_words { Tensor::from_fn(&shape, |i| i as i32 % 4) } else { noise(&shape, seed) },
        )
    };
    (0..).zip(graph.inputs()).map(value).collect()
}

#[test]
fn every_schedule_gives_the_same_bits_in_place() {
    let graph = learner();
    for (engine, schedule) in both().flat_map(|engine| (0..4).map(move |n| (engine.clone(), n))) {
        let program =
            engine.compile_with(&graph, ProgramOptions::new().forced(1, schedule)).unwrap();
        let (mut inputs, mut session) = (start(&graph), program.session(start(&graph)).unwrap());
        session.step(2).unwrap();
        feed_back(&program, &mut inputs, None);
        feed_back(&program, &mut inputs, Some(&session));
    }
}

#[test]
fn renewed_state_has_one_buffer_and_survives_a_bad_index() {
    let graph = learner();
    for engine in both() {
        let mut session = engine.compile(&graph).unwrap().session(start(&graph)).unwrap();
        session.step(3).unwrap();
        let (device, state) = (session.state("w").unwrap().device().clone(), 4 * ROWS * COLUMNS);
        // A fast GPU would lose more by looking at its flag in between.
        let is_lean = device.memory().in_use < 7 * state as u64;
        assert!(is_lean || device.kind() != DeviceKind::Cpu, "{:?}", device.memory());

        let (before, mut twin) = (read(&session, "w").bytes().to_vec(), session.fork());
        twin.step(1).unwrap();
        let bad = session.run(named(&[("words", Tensor::from([ROWS as i32; 9]))]));
        assert!(matches!(bad, Err(Error::IndexOutOfRange { .. })));
        assert!(read(&session, "w").bytes() == before);
        session.step(1).unwrap();
        assert_eq!(read(&session, "table"), read(&twin, "table"));
    }
}
