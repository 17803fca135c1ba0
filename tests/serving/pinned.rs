//! Pinned plans.

use pleach::explain::RegionReport;
use pleach::{
    DType, DeviceKind, Engine, Fusion, Graph, PinnedPlans, Placement, Program, ProgramOptions,
    Tuning, TuningMode, shape,
};

use crate::harness::{assert_says, both, cpu, encoder, gpu, judge_encoder, untuned, words};

const FIXTURE: &str = include_str!("../fixtures/plans-v1.json");

fn pinned(text: &str) -> ProgramOptions {
    ProgramOptions::new().pinned_plans(text.parse().unwrap()).tuning(TuningMode::Blocking)
}

fn warm(engine: &Engine, options: ProgramOptions) -> Program {
    let program = engine.compile_with(&encoder(), options.range("length", 20..=40)).unwrap();
    program.warm_up().unwrap();
    program
}

fn kernels(program: &Program) -> Vec<String> {
    let plans: serde_json::Value = program.pin_plans().unwrap().to_string().parse().unwrap();
    let newest = plans["plans"].as_array().unwrap().last().unwrap()["regions"].as_array().unwrap();
    let kernels = newest.iter().flat_map(|region| region["kernels"].as_array().unwrap());
    kernels.map(|kernel| kernel["schedule"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn another_engine_gives_the_same_bits_with_no_tuning() {
    for (first, second) in both().zip(both()) {
        // Neither is what the second engine would choose by itself.
        let tuned = ProgramOptions::new().tuning(Tuning::default().samples(1, 1).patience(1));
        for options in [ProgramOptions::new().forced(0, 1), tuned] {
            let original = warm(&first, options);
            let text = original.pin_plans().unwrap().to_string();
            let copy = second.compile_with(&encoder(), pinned(&text)).unwrap();
            let loaded = second.statistics();
            for length in [20, 27, 32, 33, 40] {
                let run = |program: &Program| program.run([("words", words(length))]).unwrap();
                assert_eq!(run(&copy)["y"], run(&original)["y"]);
            }
            assert_eq!((second.statistics(), loaded.measured), (loaded, 0));
            let shown = copy.explain().unwrap().to_string();
            assert!(kernels(&original).iter().all(|name| shown.contains(name)), "{shown}");
            assert_says(copy.run([("words", words(3))]), "none is for length = 3");
        }
    }
}

/// The schedules that `program` runs at the last length that it was pinned for.
fn schedules(program: &Program) -> Vec<String> {
    program.explain().unwrap().kernels().map(|kernel| kernel.name.clone()).collect()
}

fn assert_runs_untuned(engine: &Engine, text: &str) -> Program {
    let program = engine.compile_with(&encoder(), pinned(text)).unwrap();
    for length in [20, 33, 40] {
        judge_encoder(length, &[program.run([("words", words(length))]).unwrap()]);
    }
    assert_eq!(engine.statistics().measured, 0);
    program
}

#[test]
fn plans_that_the_first_release_pinned_still_run() {
    assert_runs_untuned(&cpu(), include_str!("../fixtures/plans-v1-cpu.json"));
    // Other adapters offer other schedules.
    let is_lavapipe = |engine: &Engine| {
        let device = engine.device(DeviceKind::Wgpu).unwrap();
        device.name().starts_with("llvmpipe") && device.info().backend == "Vulkan"
    };
    if let Some(engine) = gpu().filter(is_lavapipe) {
        let program =
            assert_runs_untuned(&engine, include_str!("../fixtures/plans-v1-lavapipe.json"));
        assert_eq!(schedules(&program), kernels(&program));
        assert_ne!(schedules(&program), schedules(&warm(&engine, ProgramOptions::new())));
    }
}

#[test]
fn another_release_keeps_the_choices_that_exist_and_the_cost_model_makes_the_rest() {
    let original = warm(&cpu(), ProgramOptions::new().forced(0, 1));
    let mut plans: serde_json::Value = original.pin_plans().unwrap().to_string().parse().unwrap();
    plans["devices"][0]["revision"] = 1.into();
    assert_eq!(schedules(&assert_runs_untuned(&cpu(), &plans.to_string())), schedules(&original));

    // The first region was cut otherwise, and the last one's schedules are gone.
    let regions = plans["plans"][1]["regions"].as_array_mut().unwrap();
    regions.remove(0);
    for kernel in regions.last_mut().unwrap()["kernels"].as_array_mut().unwrap() {
        kernel["schedule"] = "gone".into();
    }
    let by_region = |program: &Program| -> Vec<(usize, Vec<String>)> {
        let regions = program.explain().unwrap().regions.into_iter();
        let names = |region: &RegionReport| region.kernels().map(|own| own.name.clone()).collect();
        regions.map(|region| (region.choice.as_ref().unwrap().arm, names(&region))).collect()
    };
    let now = by_region(&assert_runs_untuned(&cpu(), &plans.to_string()));
    let (then, modelled) = (by_region(&original), by_region(&warm(&cpu(), ProgramOptions::new())));
    let last = now.len() - 1;
    assert_eq!((&now[0], &now[1..last], now[last].0), (&modelled[0], &then[1..last], 0));
}

#[test]
fn choices_that_do_not_fit_say_why() {
    let text = warm(&cpu(), ProgramOptions::new()).pin_plans().unwrap().to_string();
    let load = |engine: Engine, graph: &Graph, text: &str| engine.compile_with(graph, pinned(text));
    assert_says(load(untuned().threads(1).build().unwrap(), &encoder(), &text), "2 threads");
    assert_says(
        load(untuned().fusion(Fusion::Adopted).build().unwrap(), &encoder(), &text),
        "regions",
    );
    let renamed = text.replace(r#""schedule": ""#, r#""schedule": "old/"#);
    assert_says(load(cpu(), &encoder(), &renamed), r#"has no schedule "old/"#);
    assert_says(load(cpu(), &encoder(), &text.replace(r#""arm": "#, r#""arm": 9"#)), "no arm 9");

    let unary = |op: fn(pleach::Value<'_>) -> pleach::Value<'_>| {
        let g = Graph::new();
        g.output("y", op(g.input("x", DType::F32, shape![8])));
        g
    };
    assert_says(load(cpu(), &unary(|x| x.exp()), &text), "but the dimensions are []");
    let program = cpu().compile(&unary(|x| x.exp())).unwrap();
    assert_says(program.pin_plans(), "has no plans yet");
    program.prepare(&[]).unwrap();
    let text = program.pin_plans().unwrap().to_string();
    assert_says(load(cpu(), &unary(|x| x.sin()), &text), "a kernel computed exp");
}

#[test]
fn the_first_version_of_the_format_is_still_read() {
    let plans: PinnedPlans = FIXTURE.parse().unwrap();
    assert_eq!(plans.to_string(), FIXTURE.replace("\r\n", "\n"));
    assert_eq!(format!("\u{feff}{}", FIXTURE.replace('\n', "\r\n")).parse(), Ok(plans.clone()));
    let options = ProgramOptions::new().placement(Placement::Cpu).pinned_plans(plans);
    assert_says(cpu().compile_with(&encoder(), options), r#""fast_gelu" is not adopted"#);

    let newer = FIXTURE.replace(r#""pleach_plans": 1"#, r#""pleach_plans": 2"#);
    assert_says(newer.parse::<PinnedPlans>(), "their format is version 2, not 1");
    for text in ["", "{}", &FIXTURE[..FIXTURE.len() / 2]] {
        assert_says(text.parse::<PinnedPlans>(), "not in their format");
    }
}
