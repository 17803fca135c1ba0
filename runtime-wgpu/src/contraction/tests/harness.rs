//! Runs a graph as one kernel by named schedules, emulating those that the adapter cannot run.

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use pleach_fusion::lower;
use pleach_graph::reference::Judge;
use pleach_graph::{Graph, Scalar, Tensor, Value};
use pleach_harness::Subject;
use pleach_kernel::Runtime;
use wgpu::Features;

use super::emulation;
use crate::caps::Caps;
use crate::executable::Executable;
use crate::{GpuError, GpuOptions, WgpuRuntime, schedule};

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

struct Plain;

impl Subject for Plain {
    fn runtimes() -> Vec<Arc<dyn Runtime>> {
        RUNTIMES.iter().map(|[_, plain]| plain.clone() as _).collect()
    }
}

pub(crate) struct Case {
    case: pleach_harness::Case<Plain>,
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

    /// Checks the offered schedules on a device with WebGPU's defaults, and `names` on a full one.
    #[track_caller]
    pub fn check(&self, names: &[&str]) {
        self.case.check();
        self.check_only(names);
    }

    /// Checks `names` on a full device.
    #[track_caller]
    pub fn check_only(&self, names: &[&str]) {
        let mut judge = Judge::new(&self.case.dag, &self.case.inputs, &self.case.sizes).unwrap();
        for name in names {
            if let Some(Err(mismatch)) = self.result(name).map(|result| judge.check(&[result])) {
                panic!("{mismatch}\nby {name} at {:?}", self.case.sizes);
            }
        }
    }

    /// Checks `names` on a real GPU only. A software one takes seconds to build each.
    #[track_caller]
    pub fn check_on_hardware(&self, names: &[&str]) {
        if RUNTIMES.as_ref().is_some_and(|[full, _]| !full.gpu.caps.software) {
            self.check_only(names);
        }
    }

    /// The result of the schedule called `name`, if there is an adapter that can run or emulate it.
    pub fn result(&self, name: &str) -> Option<Tensor> {
        let ([full, _], lowered) = (RUNTIMES.as_ref()?, lower(&self.case.dag).unwrap());
        let caps = Caps { reduced_precision: self.reduced_precision, ..full.gpu.caps.clone() };
        let generate = |caps| schedule::generate(&lowered.kernel, name, caps);
        let pretended = Caps { cooperative: true, ..caps.clone() };
        let program = match generate(&caps) {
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
                let mut program = generate(&pretended).unwrap();
                emulation::emulate(&mut program.passes[0], &pretended);
                program
            }
        };
        let built = Executable::build(&full.gpu, program, None, &self.case.sizes);
        let built = Arc::new(built.unwrap_or_else(|error| panic!("{name}: {error}")));
        BUILT.lock().push(built.clone());
        self.case.run_compiled(&**full, &lowered, built).0.pop()
    }
}
