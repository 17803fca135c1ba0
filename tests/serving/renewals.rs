//! State that is computed anew in its own buffer, as an optimiser's is.

use pleach::{
    DType, DeviceKind, Engine, Error, Graph, Opaque, ProgramOptions, Session, Tensor, Value,
};

use crate::harness::{both, cpu, noise};
use crate::sessions::{feed_back, named, read};

const ROWS: usize = 67;
const COLUMNS: usize = 4099;

/// What is done to a learner's activations.
type Detour = for<'g> fn(Value<'g>) -> Value<'g>;

/// None, a loop, a conditional and a call on the host.
const DETOURS: [Detour; 4] = [
    |y| y,
    |y| y.graph().repeat(2, y, |_, y| y.sin()),
    |y| y.graph().if_else(y.sum_all().greater(0), || y.cos(), || y * 2),
    |y| {
        let same = Opaque::new("same", |types| Ok(types[0].clone()), |x| Ok(x[0].clone()));
        y.graph().opaque(&same, &[y]).with_gradient(|dy| [(y, dy)])
    },
];

/// Momentum on a product, on a sum and on the rows of a table.
fn learner(detour: Detour) -> Graph {
    let g = Graph::new();
    let [table, w] = ["table", "w"].map(|name| g.state(name, DType::F32, [ROWS, COLUMNS]));
    let bias = g.state("bias", DType::F32, [COLUMNS]);
    let (x, words) = (g.input("x", DType::F32, [9, ROWS]), g.input("words", DType::I32, [9]));
    let loss = detour(x.matmul(w) + bias + table.gather(0, words)).sin().sum_all();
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
    let value = |(seed, (name, input)): (u64, (String, Value))| {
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
    let graph = learner(DETOURS[0]);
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
    for graph in DETOURS.map(learner) {
        both().for_each(|engine| assert_renews(&engine, &graph));
    }
}

#[cfg(feature = "wgpu")]
#[test]
fn so_it_does_beside_another_device() {
    let Some(_) = crate::harness::gpu() else { return };
    let graph = learner(|y| {
        let columns = y.graph().input("columns", DType::I32, [9]);
        (y * y.gather(1, columns).mean_all()).on(DeviceKind::Wgpu)
    });
    graph.updates().into_iter().for_each(|(_, next)| _ = next.on(DeviceKind::Cpu));
    let engine = crate::harness::untuned().placement(pleach::Placement::Auto);
    assert_renews(&engine.add_gpu(pleach::gpu::GpuOptions::default()).build().unwrap(), &graph);
}

/// Any of the graph's indices may be the bad one.
fn assert_renews(engine: &Engine, graph: &Graph) {
    let (program, mut inputs) = (engine.compile(graph).unwrap(), start(graph));
    let mut session = program.session(start(graph)).unwrap();
    session.step(2).unwrap();
    // On the CPU, reading shares the buffer.
    let places = |session: &Session| ["w", "table"].map(|own| read(session, own).bytes().as_ptr());
    let before = places(&session);
    session.step(1).unwrap();
    let is_on_cpu = session.state("w").unwrap().device().kind() == DeviceKind::Cpu;
    assert!(places(&session) == before || !is_on_cpu, "{graph}");

    for (indices, _) in graph.inputs().iter().filter(|(_, own)| own.dtype() == DType::I32) {
        let bad = session.run(named(&[(indices, Tensor::from([COLUMNS as i32; 9]))]));
        assert!(matches!(bad, Err(Error::IndexOutOfRange { .. })), "{bad:?}");
    }
    let mut twin = session.fork();
    twin.step(1).unwrap();
    session.step(1).unwrap();
    assert_eq!(read(&session, "table"), read(&twin, "table"));
    (0..3).for_each(|_| feed_back(&program, &mut inputs, None));
    feed_back(&program, &mut inputs, Some(&session));
}

/// An embedding's gradient has indices and comes last, but the updates before it need not wait for it.
#[test]
fn an_update_is_not_put_off_for_indices_that_were_checked() {
    const ACTIVATION: u64 = 4 * 2048 * 64;
    let bytes = |layers: usize| {
        let (g, engine) = (Graph::new(), cpu());
        let weights = (0..=layers).map(|n| g.state(&format!("w{n}"), DType::F32, [64, 64]));
        let weights = Vec::from_iter(weights);
        let x = weights[0].gather(0, g.input("words", DType::I32, [2048]));
        let loss = weights[1..].iter().fold(x, |x, &w| x.matmul(w).relu()).sum_all();
        weights.iter().zip(g.gradients(loss, &weights)).for_each(|(&w, dw)| g.update(w, w - dw));
        let mut session = engine.compile(&g).unwrap().session(start(&g)).unwrap();
        session.step(1).unwrap();
        let state = session.state("w0").unwrap();
        state.device().memory().in_use
    };
    // Out of place, each layer would take a second weight. Put off, it would keep its cotangent.
    assert_eq!((bytes(12) - bytes(4)) / 8, ACTIVATION + 4 * 64 * 64);
}

/// Only some of the indices are checked before the scatter.
#[test]
fn an_update_waits_for_indices_that_a_slice_left_unchecked() {
    let g = Graph::new();
    let [w, table] = ["w", "table"].map(|name| g.state(name, DType::F32, [ROWS, COLUMNS]));
    let words = g.input("words", DType::I32, [9]);
    let first = table.gather(0, words).slice(0, 0, 1).sum_all();
    g.update(w, w + first);
    g.output("rows", table.scatter(words, first.broadcast([9, COLUMNS]), None).sum(0));
    let mut session = cpu().compile(&g).unwrap().session(start(&g)).unwrap();
    session.step(1).unwrap();
    let before = read(&session, "w").bytes().to_vec();
    assert!(session.run([("words", Tensor::from_fn(&[9], |i| 10 * i as i32))]).is_err());
    assert!(read(&session, "w").bytes() == before);
}
