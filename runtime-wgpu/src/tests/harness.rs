//! Runs a graph as one kernel by given schedules.

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use pleach_fusion::lower;
use pleach_graph::reference::Judge;
use pleach_graph::{Graph, Scalar, Tensor, Value};
use pleach_harness::Subject;
use pleach_kernel::{Runtime, Schedule};

use crate::codegen::{Capabilities, MatrixUnits, generate, schedules, variations};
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

/// The matrix units of the best adapter. A test that needs them is skipped without, unless
/// `PLEACH_TEST_MATRIX_UNITS` is set.
pub(super) fn matrix_units() -> Option<MatrixUnits> {
    let units = RUNTIMES.as_ref().and_then(|[full, _]| full.gpu.caps.matrix_units);
    if units.is_none() {
        let cause = "this adapter has no matrix units";
        assert!(std::env::var_os("PLEACH_TEST_MATRIX_UNITS").is_none(), "{cause}");
        skip(cause);
    }
    units
}

pub(super) const NVIDIA_UNITS: MatrixUnits =
    MatrixUnits { side: 16, lanes: 32, most_lanes: 32, takes_quads: true, outrun_f32: true };

/// Units whose subgroups might have been larger, or smaller, and that load only from scalars. Vulkan
/// would not align an array of those as a real GPU's units need.
pub(super) const OTHER_UNITS: [fn(&mut Capabilities); 3] = [
    |caps| caps.matrix_units.iter_mut().for_each(|units| units.most_lanes *= 2),
    |caps| caps.matrix_units.iter_mut().for_each(|units| units.lanes /= 2),
    |caps| caps.matrix_units.iter_mut().for_each(|units| units.takes_quads = !caps.software),
];

/// A product or attention.
pub(super) struct Case {
    case: pleach_harness::Case<Limited>,
    /// Makes the device seem other than it is.
    disguise: fn(&mut Capabilities),
}

impl Case {
    pub fn new(sizes: &[(&str, i64)], build: impl for<'g> FnOnce(&'g Graph) -> Value<'g>) -> Self {
        let mut case = pleach_harness::Case::new(sizes, |graph| vec![build(graph)]);
        case.also.clear();
        Self { case, disguise: |_| {} }
    }

    /// With `change` applied to each element of a matrix input, given its row and column.
    pub fn with(mut self, input: usize, mut change: impl FnMut(usize, usize, f64) -> f64) -> Self {
        let old = &self.case.inputs[input];
        let columns = *old.shape().last().unwrap();
        let new = |at| Scalar::Float(change(at / columns, at % columns, old.get(at).to_f64()));
        self.case.inputs[input] = Tensor::from_scalars(old.dtype(), old.shape(), new);
        self
    }

    pub fn disguised(self, disguise: fn(&mut Capabilities)) -> Self {
        Self { disguise, ..self }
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
    pub fn check(&self, schedules: &[impl Clone + Into<Schedule>]) -> &Self {
        let mut judge = Judge::new(&self.case.dag, &self.case.inputs, &self.case.sizes).unwrap();
        for schedule in schedules.iter().cloned().map(Into::into) {
            let name = schedule.name.clone();
            if let Some(Err(mismatch)) = self.result(schedule).map(|result| judge.check(&[result]))
            {
                panic!("{mismatch}\nby {name} at {:?}", self.case.sizes);
            }
        }
        self
    }

    /// Checks what each of `schedules` comes to for the adapter's matrix units, if it has any.
    #[track_caller]
    pub fn check_on_units<S: Clone + Into<Schedule>>(&self, schedules: &[fn(MatrixUnits) -> S]) {
        if let Some(units) = matrix_units() {
            self.check(&Vec::from_iter(schedules.iter().map(|schedule| schedule(units))));
        }
    }

    /// Checks a few of the variations of each offered schedule, and on a real GPU many.
    #[track_caller]
    pub fn check_variations(&self) {
        let Some([full, _]) = RUNTIMES.as_ref() else { return };
        let (kernel, sizes) = (lower(&self.case.dag).unwrap().kernel, &self.case.sizes);
        // A software adapter is not offered its matrix units.
        let caps = &Capabilities { software: false, ..full.gpu.caps.clone() };
        let offered = schedules(&kernel, sizes, caps).unwrap();
        let all =
            Vec::from_iter(offered.iter().flat_map(|own| variations(&kernel, sizes, own, caps)));
        assert!(all.len() > 10);
        let count = if full.gpu.caps.software { 2 } else { 16 };
        let some = fastrand::Rng::with_seed(1).choose_multiple(all, count);
        self.check(&Vec::from_iter(some.into_iter().map(|own| own.schedule)));
    }

    /// The result of `schedule`, if there is an adapter.
    pub fn result(&self, schedule: impl Into<Schedule>) -> Option<Tensor> {
        let ([full, _], lowered) = (RUNTIMES.as_ref()?, lower(&self.case.dag).unwrap());
        let (schedule, mut caps) = (schedule.into(), full.gpu.caps.clone());
        (self.disguise)(&mut caps);
        let name = &schedule.name;
        let program = generate(&lowered.kernel, &schedule, &caps).unwrap();
        let built = Executable::generated(&full.gpu, program, &self.case.sizes);
        let built = Arc::new(built.unwrap_or_else(|error| panic!("{name}: {error}")));
        BUILT.lock().push(built.clone());
        self.case.run_compiled(&**full, &lowered, built).0.pop()
    }
}
