//! Runs a graph as one kernel by given schedules, emulating those that the adapter cannot run.

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use pleach_fusion::lower;
use pleach_graph::reference::Judge;
use pleach_graph::{DType, Graph, Scalar, Tensor, Value};
use pleach_harness::Subject;
use pleach_kernel::{ProductTypes, Runtime, Schedule};
use wgpu::Features;

use super::emulation;
use crate::codegen::generate;
use crate::device::executable::Executable;
use crate::{GpuError, GpuOptions, WgpuRuntime};

/// The best adapter with all that it has, and with WebGPU's defaults.
static RUNTIMES: LazyLock<Option<[Arc<WgpuRuntime>; 2]>> = LazyLock::new(|| {
    let open = |plain| open(GpuOptions::default().webgpu_limits(plain)).map(Arc::new);
    Some([open(false)?, open(true)?])
});

/// A runtime, unless the machine has no adapter.
pub(crate) fn open(options: GpuOptions) -> Option<WgpuRuntime> {
    let excuse = |error: &GpuError| {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "CI needs a GPU: {error}");
        skip(&error.to_string());
    };
    WgpuRuntime::open(&options).inspect_err(excuse).ok()
}

/// Kept so that cases with the same kernel share its pipelines.
static BUILT: Mutex<Vec<Arc<Executable>>> = Mutex::new(Vec::new());

/// The test runner hides what `eprintln!` writes.
fn skip(cause: &str) {
    let line = format!("GPU tests skipped: {cause}\n");
    let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
}

/// The devices under test.
pub(super) struct Full;
pub(super) struct Limited;
pub(super) struct Both;

impl Subject for Full {
    fn runtimes() -> Vec<Arc<dyn Runtime>> {
        RUNTIMES.iter().map(|[full, _]| full.clone() as _).collect()
    }
}

impl Subject for Limited {
    fn runtimes() -> Vec<Arc<dyn Runtime>> {
        RUNTIMES.iter().map(|[_, limited]| limited.clone() as _).collect()
    }
}

impl Subject for Both {
    fn runtimes() -> Vec<Arc<dyn Runtime>> {
        [Full::runtimes(), Limited::runtimes()].concat()
    }
}

/// A product or attention, whose schedules for matrix units are emulated where there are none.
pub(super) struct Case {
    case: pleach_harness::Case<Limited>,
    reduced_precision: bool,
}

impl Case {
    pub fn new(sizes: &[(&str, i64)], build: impl for<'g> FnOnce(&'g Graph) -> Value<'g>) -> Self {
        let mut case = pleach_harness::Case::new(sizes, |graph| vec![build(graph)]);
        case.also.clear();
        Self { case, reduced_precision: false }
    }

    /// With `change` applied to each element of a matrix input, given its row and column.
    pub fn with(mut self, input: usize, mut change: impl FnMut(usize, usize, f64) -> f64) -> Self {
        let old = &self.case.inputs[input];
        let columns = *old.shape().last().unwrap();
        let new = |at| Scalar::Float(change(at / columns, at % columns, old.get(at).to_f64()));
        self.case.inputs[input] = Tensor::from_scalars(old.dtype(), old.shape(), new);
        self
    }

    pub fn with_reduced_precision(self) -> Self {
        Self { reduced_precision: true, ..self }
    }

    pub fn inputs(&self) -> &[Tensor] {
        &self.case.inputs
    }

    /// Checks the offered schedules on a device with WebGPU's defaults.
    #[track_caller]
    pub fn check_offered(&self) -> &Self {
        self.case.check();
        self
    }

    /// Checks `schedules` on a full device.
    #[track_caller]
    pub fn check(&self, schedules: &[impl Clone + Into<Schedule>]) {
        let mut judge = Judge::new(&self.case.dag, &self.case.inputs, &self.case.sizes).unwrap();
        for schedule in schedules.iter().cloned().map(Into::into) {
            let name = schedule.name.clone();
            if let Some(Err(mismatch)) = self.result(schedule).map(|result| judge.check(&[result]))
            {
                panic!("{mismatch}\nby {name} at {:?}", self.case.sizes);
            }
        }
    }

    /// Checks `schedules` on a real GPU only. A software one takes seconds to build each.
    #[track_caller]
    pub fn check_on_hardware(&self, schedules: &[impl Clone + Into<Schedule>]) {
        if RUNTIMES.as_ref().is_some_and(|[full, _]| !full.gpu.caps.software) {
            self.check(schedules);
        }
    }

    /// Checks a few of the variations of each offered schedule, and on a real GPU many.
    #[track_caller]
    pub fn check_variations(&self) {
        let Some([full, _]) = RUNTIMES.as_ref() else { return };
        let (kernel, sizes) = (lower(&self.case.dag).unwrap().kernel, &self.case.sizes);
        let offered = full.schedules(&kernel, sizes).unwrap();
        let all =
            Vec::from_iter(offered.iter().flat_map(|own| full.variations(&kernel, sizes, own)));
        assert!(all.len() > 10);
        let count = if full.gpu.caps.software { 2 } else { 16 };
        let some = fastrand::Rng::with_seed(1).choose_multiple(all, count);
        self.check(&Vec::from_iter(some.into_iter().map(|own| own.schedule)));
    }

    /// The result of `schedule`, if there is an adapter that can run or emulate it.
    pub fn result(&self, schedule: impl Into<Schedule>) -> Option<Tensor> {
        let ([full, _], lowered) = (RUNTIMES.as_ref()?, lower(&self.case.dag).unwrap());
        let (schedule, mut caps) = (schedule.into(), full.gpu.caps.clone());
        caps.reduced_precision = self.reduced_precision;
        let name = &schedule.name;
        let program = match generate(&lowered.kernel, &schedule, &caps) {
            Ok(program) => program,
            Err(_)
                if !full
                    .device()
                    .features()
                    .contains(Features::SHADER_F16 | Features::SUBGROUP) =>
            {
                skip(&format!("this adapter cannot emulate {name}"));
                return None;
            }
            Err(_) => {
                caps.tiles.push(ProductTypes::of(DType::F16));
                let mut program = generate(&lowered.kernel, &schedule, &caps).unwrap();
                emulation::emulate(&mut program.passes[0], &caps);
                program
            }
        };
        let built = Executable::generated(&full.gpu, program, &self.case.sizes);
        let built = Arc::new(built.unwrap_or_else(|error| panic!("{name}: {error}")));
        BUILT.lock().push(built.clone());
        self.case.run_compiled(&**full, &lowered, built).0.pop()
    }
}
