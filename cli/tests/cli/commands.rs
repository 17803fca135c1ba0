//! What each command prints.

use std::collections::BTreeSet;

use crate::{DOUBLE, desk};

#[test]
fn bench_reports_its_figures_and_tunes_nothing_after_tune() {
    let desk = desk();
    assert!(
        !desk.output("tune double.pleach --device cpu --dim rows=1000").starts_with("measured 0 ")
    );
    let figures =
        desk.json("bench double.pleach --device cpu --dim rows=1000 --json --trace trace.json");
    assert_eq!(figures["tuned"], 0);
    assert!(figures["peak_bytes"].as_u64().unwrap() >= 12_000);
    assert!(figures["first_result_ms"].as_f64() > figures["median_ms"].as_f64());
    let trace: serde_json::Value =
        serde_json::from_slice(&std::fs::read(desk.path("trace.json")).unwrap()).unwrap();
    let launches =
        trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    assert_eq!(figures["kernels"], launches.count());
}

#[test]
fn the_launches_in_a_trace_do_not_overlap() {
    let desk = desk();
    desk.output("bench double.pleach --device cpu --tune off --fusion off --trace trace.json");
    let trace: serde_json::Value =
        serde_json::from_slice(&std::fs::read(desk.path("trace.json")).unwrap()).unwrap();
    let [.., first, second] = &trace["traceEvents"].as_array().unwrap()[..] else { panic!() };
    let ns = |time: &serde_json::Value| time.as_f64().unwrap() * 1e3;
    assert!(ns(&first["ts"]).ceil() + ns(&first["dur"]).round() <= ns(&second["ts"]).floor());
}

#[test]
fn the_feed_names_an_op_only_as_its_schema_means_it() {
    let desk = desk();
    let ops = "output a = rem(x, x)\noutput b = gather(x, i32[3] {1, 0, 1}, axis=0)";
    desk.write("double.pleach", format!("input x: f32[2, 3]\n{ops}"));
    desk.output("run double.pleach --device cpu --fusion off --input x=x.npy --telemetry feed");
    let reader = pleach::telemetry::Reader::open([desk.path("feed")]).unwrap();
    let ops = BTreeSet::from_iter(reader.map(|record| record.unwrap().implementation.op));
    assert_eq!(Vec::from_iter(ops), ["IndexSelect", "RuntimeFused"]);
}

#[test]
fn a_full_cache_is_called_that() {
    let desk = desk();
    let step =
        "input x: f32[n, 3]\ninput k: f32[1, 3]\nupdate k = update_slice(k, x, size(of=0), axis=0)";
    desk.write("double.pleach", step);
    desk.assert_fails("bench double.pleach --dim n=2", 1, "the cache \"k\" is full");
}

#[test]
fn explain_shows_the_arms_in_each_form() {
    let desk = desk();
    let explain =
        |form: &str| desk.output(&format!("explain double.pleach --device cpu --tune off {form}"));
    assert!(explain("--dim rows=9").contains("* arm 1: 1 kernel, on cpu: not measured"));
    assert!(explain("--dim rows=9").starts_with("1 region, 1 Branch; 1 launch and "));
    assert!(explain("--fusion off").contains("* arm 0: 2 primitives"));
    assert!(explain("--dot").contains("r0 [label=\"0: mul, add"));
    assert!(explain("--graph").contains("branch"));
    let explanation: serde_json::Value = serde_json::from_str(&explain("--json")).unwrap();
    assert_eq!(explanation["regions"][0]["choice"]["arm"], 1);
}

#[test]
fn every_report_calls_a_composite_by_its_name() {
    let desk = desk();
    desk.write(
        "double.pleach",
        "input x: f32[2, 64]\noutput y = gelu(layer_norm(x, axis=1, epsilon=1e-5))",
    );
    let model = "double.pleach --device cpu --tune off";
    desk.output(&format!("bench {model} --fusion off --telemetry feed"));
    for command in
        [format!("explain {model}"), format!("bench {model} --profile"), "demand feed".into()]
    {
        assert!(desk.output(&command).contains("layer norm, gelu"), "{command}");
    }
}

#[test]
fn names_stay_text_in_a_page_and_in_dot() {
    let desk = desk();
    desk.write("double.pleach", DOUBLE.replace("rows", "\"</script>\\\"]\""));
    desk.output("explain double.pleach --device cpu --tune off --html page.html");
    assert_eq!(
        std::fs::read_to_string(desk.path("page.html")).unwrap().matches("</script>").count(),
        2
    );
    let dot = desk.output("explain double.pleach --device cpu --tune off --dot");
    assert_eq!(dot.replace("\\\\", "").replace("\\\"", "").matches('"').count(), 2, "{dot}");
}

#[test]
fn devices_are_listed_and_one_past_its_deadline_costs_a_row() {
    let desk = desk();
    assert!(desk.output("devices --list").contains("NPUs are not measured"));
    let rows = desk.json("devices --json --deadline 0");
    assert_eq!(
        (&rows[0]["kind"], &rows[0]["problem"]),
        (&"cpu".into(), &"no answer in 0ns".into())
    );
    assert!(rows[0]["gflops"].is_null());
}

#[test]
fn ranking_by_a_model_fails_for_a_bad_model_or_if_no_device_runs_it() {
    let desk = desk();
    desk.assert_fails("devices --model x.npy", 1, "it is not UTF-8 text");
    desk.assert_fails("devices --model double.pleach --dim cols=2", 1, "no dimension \"cols\"");
    desk.assert_fails("devices --model double.pleach --dim rows", 2, "NAME=N");
    let output = desk.command("devices --model double.pleach --deadline 0").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("no device ran the model"));
    assert_eq!(output.status.code(), Some(1));
}
