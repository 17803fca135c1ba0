//! Plans, by their text.

use pleach::DeviceKind::{Cpu, Wgpu};
use pleach::{DType, Graph, Opaque, Tuning, TuningMode};
use pleach_dispatch::Cache;

use crate::fake::{Fake, engine, prepared};

#[track_caller]
fn assert_steps(graph: &Graph, expected: &str) {
    let devices = [Cpu, Wgpu].map(|kind| Fake::new(kind, &["only"], |_, _| 1.0).source());
    let engine = engine(devices.into(), Tuning::new(TuningMode::Off), Cache::default());
    let steps = prepared(&engine, graph).explain().unwrap().plan.unwrap().steps;
    let expected: Vec<&str> = expected.lines().map(str::trim).collect();
    assert_eq!(steps, expected.join("\n"), "\n{steps}");
}

#[test]
fn values_take_turns_in_slots() {
    let text = "input x: f32[64, 64]
        output y = matmul(matmul(matmul(matmul(x, x), x), x), x)";
    assert_steps(
        &text.parse().unwrap(),
        "p2 = transfer p0 to cpu
        s0 = launch [matmul] p2
        s1 = launch [matmul] s0, p2
        s0 = launch [matmul] s1, p2
        p1 = launch [matmul] s0, p2
        return p1",
    );
}

#[test]
fn values_travel_by_ports_between_devices_and_the_host() {
    let same = Opaque::new("same", |types| Ok(types[0].clone()), |all| Ok(all[0].clone()));
    let g = Graph::new();
    let first = g.input("x", DType::F32, [9]).exp().on(Wgpu);
    g.output("y", (g.opaque(&same, &[first]) * g.constant(vec![2.0_f32; 9]).cos() + first).on(Cpu));
    assert_steps(
        &g,
        "p4 = transfer p0 to wgpu
        p1 = launch [exp] p4
        release p0, p4
        p2 = host [same] p1
        p5, p6 = transfer p2, p1 to cpu
        p3 = launch [mul, add] p5, w2, p6
        return p3",
    );
}

#[test]
fn a_session_saves_what_it_overwrites_where_a_run_copies() {
    let text = "input cache: f32[64, 4]
        input row: f32[1, 4]
        input at: i32
        update cache = update_slice(cache, row, at, axis=0)";
    assert_steps(
        &text.parse().unwrap(),
        "p4, p5, p6 = transfer p0, p2, p1 to cpu
        p3 = launch [copy] p4
        p3, flag = launch [update_slice] p5, p6
        return p3

        in a session:
        p4, p5, p6 = transfer p2, p1, p0 to cpu
        j0, j1, flag = launch [journal] p4, p5, p6
        p6, flag = launch [update_slice] p4, p5
        p3 = p6
        return p3",
    );
}
