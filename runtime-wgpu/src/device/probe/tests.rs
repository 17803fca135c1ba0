//! The probe against drivers that are broken on purpose, by rewriting each shader on its way in.

use std::sync::{Arc, LazyLock};

use pleach_graph::{DType, ReduceOp, Scalar, Tensor};
use pleach_harness::{Case, Subject, awkward};
use pleach_kernel::Runtime;

use crate::codegen::Flaw;
use crate::tests::harness::open;
use crate::{GpuError, GpuOptions, WgpuRuntime};

fn through(driver: fn(&str) -> String) -> GpuOptions {
    let mut options = GpuOptions::default();
    options.miscompile = Some(driver);
    options
}

fn flaws(runtime: &WgpuRuntime) -> Vec<Flaw> {
    runtime.gpu.caps.flaws.iter().copied().collect()
}

/// `source` with a function that is `defined` so in place of the built-in `name`.
fn replacing(source: &str, name: &str, defined: &str) -> String {
    let call = format!(" {name}(");
    if !source.contains(&call) || source.contains(&format!("fn{call}")) {
        return source.to_owned();
    }
    source.replace(&call, &format!(" broken_{name}(")) + &format!("fn broken_{name}{defined}\n")
}

/// Much as under fast math: it has every flaw of `f32`s, for each of which there is safer code.
fn careless(source: &str) -> String {
    let mut source = source.replace("a * scale / (b * scale)", "a / clamp(b, -1e38f, 1e38f)");
    for line in source.clone().lines() {
        let Some((name, value)) = line.trim().trim_start_matches("let ").split_once(" = ") else {
            continue;
        };
        source = match value {
            _ if value.starts_with('(') && value.contains(" - ") => {
                source.replace(&format!("f32_is_nan({name})"), "false")
            }
            _ if value.starts_with('(') && value.contains(" <= ") => {
                source.replace(line, &line.replace("= (", "= !(").replace(" <= ", " > "))
            }
            _ if value.starts_with("f32(") => {
                source.replace(line, &line.replace(" + zero)", " >> 1u) * 2f"))
            }
            _ => source,
        };
    }
    let built_ins = [
        ("sqrt", "(x: f32) -> f32 { return x / sqrt(x); }"),
        ("exp", "(x: f32) -> f32 { return exp(clamp(x, -80f, 80f)); }"),
        ("round", "(x: f32) -> f32 { return floor(x + 0.5f); }"),
        ("unpack2x16float", "(x: u32) -> vec2<f32> { return unpack2x16float(x & 0xfffefffeu); }"),
    ];
    built_ins.iter().fold(source, |source, (name, defined)| replacing(&source, name, defined))
}

/// It gets wrong what is optional.
fn boastful(source: &str) -> String {
    let shuffle = "(x: u32, mask: u32) -> u32 { return subgroupShuffleXor(x, mask ^ 3u); }";
    replacing(
        &source.replace("(subgroupShuffleXor", "( subgroupShuffleXor"),
        "subgroupShuffleXor",
        shuffle,
    )
    .replace("u16(bits)", "u16(bits + 1u)")
    .replace("fn f64_of_bits", "does not compile")
}

struct Careless;
struct Boastful;

static CARELESS: LazyLock<Option<Arc<WgpuRuntime>>> =
    LazyLock::new(|| open(through(careless).webgpu_limits(true)).map(Arc::new));
static BOASTFUL: LazyLock<Option<Arc<WgpuRuntime>>> =
    LazyLock::new(|| open(through(boastful)).map(Arc::new));

impl Subject for Careless {
    fn runtimes() -> Vec<Arc<dyn Runtime>> {
        CARELESS.iter().map(|runtime| runtime.clone() as _).collect()
    }
}

impl Subject for Boastful {
    fn runtimes() -> Vec<Arc<dyn Runtime>> {
        BOASTFUL.iter().map(|runtime| runtime.clone() as _).collect()
    }
}

#[test]
fn a_driver_that_is_careless_with_floats_gets_safer_code_and_is_then_right() {
    const LENGTH: usize = 1500;
    let Some(runtime) = &*CARELESS else { return };
    assert_eq!(flaws(runtime), Flaw::ALL[..=Flaw::Halves as usize]);

    let dtypes = [DType::F32, DType::F32, DType::F16, DType::I32, DType::U32, DType::I64];
    let mut case = Case::<Careless>::new(&[], |g| {
        let mut names = "abhiuw".split_inclusive(|_| true);
        let [a, b, others @ ..] =
            dtypes.map(|dtype| g.input(names.next().unwrap(), dtype, [LENGTH]));
        let compared = [a.less(b), a.less_equal(b), a.equal(b), a.not_equal(b), (a * b).is_nan()];
        let computed = [a / b, a.sqrt(), a.exp(), b.round(), b.cast(DType::F16)];
        [&compared[..], &computed, &others.map(|other| other.cast(DType::F32))].concat()
    });
    // Every pair of awkward values, and then any bits.
    let mut random = fastrand::Rng::with_seed(1);
    for (nth, (input, dtype)) in case.inputs.iter_mut().zip(dtypes).enumerate() {
        let bytes = Vec::from_iter((0..LENGTH * dtype.size()).map(|_| random.u8(..)));
        let (any, values) = (Tensor::from_bytes(dtype, &[LENGTH], &bytes).unwrap(), awkward(dtype));
        let period = if nth == 1 { values.len() } else { 1 };
        *input = Tensor::from_scalars(dtype, &[LENGTH], |at| match at < values.len().pow(2) {
            true => values[at / period % values.len()],
            false if nth == 1 && at % 2 == 0 => Scalar::Float(f64::from(random.i32(-99..99)) / 2e6),
            false => any.get(at),
        });
    }
    case.also.clear();
    case.check();
}

#[test]
fn features_that_a_driver_gets_wrong_are_not_used() {
    let (Some(runtime), Some(sound)) = (&*BOASTFUL, open(GpuOptions::default())) else { return };
    let (caps, offered) = (&runtime.gpu.caps, &sound.gpu.caps);
    assert!(!caps.f64 && !caps.u16 && caps.subgroup_size.is_none());
    assert_eq!(caps.flaws.contains(&Flaw::Subgroups), offered.subgroup_size.is_some());
    assert_eq!(
        runtime.info().configuration == sound.info().configuration,
        caps.flaws == offered.flaws
    );
    Case::<Boastful>::new(&[], |g| vec![g.input("x", DType::F16, [3, 999]).scan(ReduceOp::Max, 1)])
        .check();
}

#[test]
fn a_driver_that_no_safer_code_helps_is_refused_with_the_reason() {
    let Some(_) = open(GpuOptions::default()) else { return };
    let truncates = |source: &str| source.replace(" floor(", " trunc(");
    let Err(GpuError::DeviceRefused { cause, .. }) = WgpuRuntime::open(&through(truncates)) else {
        panic!("it was not refused")
    };
    assert!(
        cause.contains("`floor(a)` of -1.5 and 0") && cause.ends_with("exactly -2.0"),
        "{cause}"
    );
}

#[test]
fn a_record_spares_the_probe_unless_it_is_damaged_or_of_another_device() {
    let folder = tempfile::tempdir().unwrap();
    let found = |options: GpuOptions, plain| {
        open(options.pipeline_cache(folder.path()).webgpu_limits(plain)).map(|own| flaws(&own))
    };
    let rounds_down = |source: &str| source.replace("= round(", "= floor(");
    let Some(first) = found(through(rounds_down), true) else { return };
    let has_flaw = |plain| found(GpuOptions::default(), plain).unwrap().contains(&Flaw::Round);
    assert!(first.contains(&Flaw::Round) && has_flaw(true) && !has_flaw(false));
    for entry in std::fs::read_dir(&folder).unwrap() {
        std::fs::write(entry.unwrap().path(), "Round\n").unwrap();
    }
    assert!(!has_flaw(true));
}
