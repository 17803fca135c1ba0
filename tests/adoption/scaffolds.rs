//! From a miss to a kernel that competes for it.

use std::fs;

use pleach::telemetry::{Demand, Filter, Ranking, Reason};
use pleach::{Feed, KernelFolder, ProgramOptions, Scaffold};

use crate::*;

/// The regions of `graph` that went unfused on `builder`'s engine.
fn demand(
    engine: impl FnOnce(EngineBuilder) -> Option<Engine>,
    graph: &str,
    inputs: &[(&str, Tensor)],
) -> Option<(Engine, Vec<Demand>)> {
    let (feed, records) = Feed::channel(256);
    let engine =
        engine(builder().fusion(Fusion::Off).tuning(pleach::TuningMode::Off).telemetry(feed))?;
    engine.compile(&graph.parse().unwrap()).unwrap().run(inputs.to_vec()).unwrap();
    engine.flush_telemetry().unwrap();
    let mut ranking = Ranking::new(Filter::new());
    records.try_iter().for_each(|record| ranking.add(&record));
    let mut rows = ranking.rows();
    rows.retain(|row| row.reason == Some(Reason::Unfused));
    Some((engine, rows))
}

#[test]
fn a_scaffolded_shader_passes_its_checks_and_runs() {
    let graph = r#"input x: f32["odd \" name", 6] input i: i64[2] input at: i64[]
        output rows = cast(mul(gather(x, i, axis=0), 2.0), to=f16)
        output soft = softmax(add(x, f32[6] {1, 2, 3, 4, 5, 6}), axis=-1)
        output patched = update_slice(x, neg(slice(x, axis=1, start=0, length=2)), at, axis=1)"#;
    let inputs =
        [("x", values(&[3, 6], 0)), ("i", vec![2_i64, 0].into()), ("at", Tensor::scalar(3_i64))];
    let Some((engine, rows)) = demand(gpu_engine, graph, &inputs) else { return };
    assert_eq!(rows.len(), 3);
    let folder = tempfile::tempdir().unwrap();
    for row in &rows {
        for (name, text) in Scaffold::new(row, &row.identifier(), None).unwrap().files {
            fs::write(folder.path().join(name), text).unwrap();
        }
    }
    let changes = KernelFolder::new(&engine, folder.path()).sync().unwrap();
    assert!(changes.errors.is_empty(), "{:?}", changes.errors);
    changes.adopted.iter().for_each(|(_, id)| assert!(engine.pin(*id, true)));
    let graph = graph.parse().unwrap();
    let expected = engine.compile(&graph).unwrap().run(inputs.clone()).unwrap();
    let program = engine.compile_with(&graph, ProgramOptions::new().fusion(Fusion::On)).unwrap();
    let got = program.run(inputs).unwrap();
    assert_eq!(serving(&program).len(), 3, "{}", program.explain().unwrap());
    assert_eq!((&got["rows"], &got["patched"]), (&expected["rows"], &expected["patched"]));
}

#[test]
fn a_scaffold_has_the_winning_schedule_or_else_is_a_rewrite() {
    let graph = "input x: f32[n, 600] input w: f32[600, 40] output y = relu(matmul(x, w))";
    let inputs = [("x", values(&[48, 600], 0)), ("w", values(&[600, 40], 1))];
    let Some((engine, mut rows)) = demand(gpu_engine, graph, &inputs) else { return };
    let (gpu, row) = (engine.device(pleach::DeviceKind::Wgpu).unwrap(), &mut rows[0]);
    let folder = tempfile::tempdir().unwrap();
    let write = |row: &Demand, name: &str| {
        let files = Scaffold::new(row, name, Some(&gpu)).unwrap().files;
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        files.into_iter().map(|(_, text)| text).collect::<String>()
    };
    // It takes two passes, with a scratch buffer between them.
    row.fallback.kernel_source = "contraction/tiled/tile32x32x16/threads8x8x1/parts4".into();
    let text = write(row, "in_parts");
    assert!(text.contains(&row.fallback.kernel_source) && text.contains("main_2"), "{text}");
    row.pattern = Some("input x: f32[n, 6] output y = neg(scan(abs(x), axis=1, op=sum))".into());
    assert!(write(row, "two_kernels").contains("replacement"));
    let changes = KernelFolder::new(&engine, folder.path()).sync().unwrap();
    assert!(changes.errors.is_empty() && changes.adopted.len() == 2, "{:?}", changes.errors);
}

/// The module is part of this test's binary, so it compiles.
mod skeleton {
    include!("../fixtures/skeleton.rs.txt");
}

#[test]
fn a_cpu_miss_gives_a_module_that_is_right() {
    let graph = "input a: f32[n, 4] input b: f32[n, 4] output y = cast(relu(add(a, b)), to=f16)";
    let inputs = [("a", values(&[3, 4], 0)), ("b", values(&[3, 4], 1))];
    let (engine, mut rows) = demand(|builder| builder.build().ok(), graph, &inputs).unwrap();
    rows[0].structure_key = "../a key\nfn main() {}\u{1b}[2J".into();
    let files = Scaffold::new(&rows[0], "kernel", None).unwrap().files;
    assert_eq!(files, [("kernel.rs".into(), include_str!("../fixtures/skeleton.rs.txt").into())]);
    engine.adopt(skeleton::kernel().unwrap()).unwrap();
}
