//! The capability matrix, with scripts in place of the child processes that probe.
#![cfg(unix)]

use std::process::Command;
use std::time::Duration;

use pleach::survey::{Capability, Survey};
use pleach::{DType, DeviceKind, Engine, Graph, Placement, TuningMode};

fn survey(script: String) -> Survey {
    Survey::new().isolated_in(Duration::from_secs(2), move || {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("[ $PLEACH_PROBE = cpu ] || exit 3; {script}")]);
        Ok(command)
    })
}

fn cpu_row(survey: Survey) -> Capability {
    survey.run().into_iter().find(|row| row.kind == "cpu").unwrap()
}

#[test]
fn a_probe_that_hangs_crashes_or_is_wrong_costs_its_row() {
    let scripts = [
        ("exec sleep 60", "no answer in 2s"),
        ("echo bad driver >&2; kill -SEGV $$", "bad driver"),
        (r#"echo '{"Err": "a wrong result"}'"#, "a wrong result"),
        ("echo hello", "answer_probe"),
    ];
    for (script, problem) in scripts {
        let row = cpu_row(survey(script.into()));
        assert!(row.problem.as_ref().unwrap().contains(problem) && row.score.is_none(), "{row:?}");
    }
}

#[test]
fn a_stored_matrix_supplies_the_floors() {
    let folder = tempfile::tempdir().unwrap();
    let engine = || {
        let builder = Engine::builder().placement(Placement::Cpu).tuning(TuningMode::Off);
        builder.cache_dir(folder.path()).build().unwrap()
    };
    let info = engine().device(DeviceKind::Cpu).unwrap().info().clone();
    let answer = serde_json::json!({"Ok": {"name": info.name, "driver": info.driver, "figures": {
        "gflops": 2.0, "half_gflops": 2.0, "matvec_gflops": 1.0, "memory_gbps": 5.0, "launch_us": 1.0,
        "round_trip_us": 1.0, "configuration": info.configuration,
    }}});
    let row = cpu_row(survey(format!("cat <<'END'\n{answer}\nEND")).cache_dir(folder.path()));
    assert_eq!((row.problem, row.score), (None, Some(1.0)));

    let g = Graph::new();
    g.output(
        "y",
        g.input("a", DType::F32, [100, 100]).matmul(g.input("b", DType::F32, [100, 100])),
    );
    let program = engine().compile(&g).unwrap();
    program.prepare(&[]).unwrap();
    assert_eq!(program.explain().unwrap().regions[0].choice.as_ref().unwrap().floor_ns, 1e6);
}
