//! From a feed to tuned or rewritten kernels.

use crate::*;

fn rewrite(replacement: &str) -> String {
    format!(
        "version = 1\nname = 'twice'\npattern = '''\ninput x: f32[n]\noutput y = abs(add(x, x))\n'''\n\
         replacement = '''\ninput x: f32[n]\noutput y = {replacement}\n'''\n"
    )
}

#[test]
fn one_call_gives_each_kernels_verdict_and_times() {
    let desk = Desk::new();
    desk.write("a.toml", rewrite("mul(abs(x), 2.0)"));
    desk.write("b.toml", rewrite("mul(x, 2.0)"));
    desk.write("c.toml", rewrite("mull(x, 2.0)"));
    let output = desk.command("kernel . --json --device cpu --dim n=1000").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let [right, wrong, invalid]: [serde_json::Value; 3] =
        serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        [&right, &wrong, &invalid].map(|it| &it["verdict"]),
        ["passed", "refused", "invalid"]
    );
    assert_eq!(right["inputs"][0], "f32[1000]");
    for time in ["time_ns", "best_ns", "floor_ns"] {
        assert!(right[time].as_f64().unwrap() > 0.0, "{right}");
    }
    assert!(wrong["failing_input"].as_str().unwrap().starts_with("x: f32["), "{wrong}");
    assert!(invalid["problem"].as_str().unwrap().contains("mull"), "{invalid}");
}

#[test]
fn a_trial_ends_at_its_deadline() {
    let desk = Desk::new();
    desk.write("a.toml", rewrite("mul(abs(x), 2.0)"));
    let output = desk.command("kernel . --device cpu --deadline 0").output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "0 passed, 1 failed\n");
    assert!(String::from_utf8_lossy(&output.stderr).contains("a.toml: no answer in"));
    desk.assert_fails("kernel . --dim m=3", 1, "no pattern has a dimension \"m\"");
}

#[test]
fn a_feed_alone_fills_the_cache_for_its_model() {
    let desk = Desk::new();
    let model = "input x: f32[batch, length, 3]
%0 = mul(x, f32[3] {1, 2, 3})
output y = exp(%0)
";
    desk.write("m.pleach", model);
    let run = "m.pleach --dim batch=3 --dim length=9 --device cpu --fusion off";
    desk.output(&format!("bench {run} --tune off --telemetry feed"));
    let tuned = desk.output("tune --demand feed --device cpu --fusion off");
    assert!(tuned.starts_with("tuned mul, exp\n") && !tuned.contains("measured 0 "), "{tuned}");
    assert!(desk.output(&format!("tune {run}")).starts_with("measured 0 "));
}
