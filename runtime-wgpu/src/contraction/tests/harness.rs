//! Runs a graph as one kernel, by schedules that are given or offered, and has the reference judge it.

use std::sync::{Arc, LazyLock};

use pleach_fusion::{Lowered, lower};
use pleach_graph::reference::Judge;
use pleach_graph::{Dag, Graph, NodeId, Op, Scalar, Sizes, Tensor, Value};
use pleach_kernel::{Compiled, Launch, Runtime};
use wgpu::Features;

use super::emulation;
use crate::caps::Caps;
use crate::executable::Executable;
use crate::{GpuOptions, WgpuRuntime, schedule};

/// Results with more elements than this are judged by a sample.
const JUDGED_IN_FULL: usize = 20_000;

/// The best adapter with all that it has, and with WebGPU's defaults.
static RUNTIMES: LazyLock<Option<[WgpuRuntime; 2]>> = LazyLock::new(|| {
    let open = |plain| WgpuRuntime::open(&GpuOptions::default().webgpu_limits(plain));
    match (open(false), open(true)) {
        (Ok(full), Ok(plain)) => Some([full, plain]),
        (Err(error), _) | (_, Err(error)) => {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "CI needs a GPU: {error}");
            eprintln!("skipped: {error}");
            None
        }
    }
});

/// A graph that lowers to one kernel, and values for its inputs.
pub(crate) struct Case {
    dag: Dag,
    lowered: Lowered,
    sizes: Sizes,
    inputs: Vec<Tensor>,
    reduced_precision: bool,
}

impl Case {
    /// With inputs from -2 to 2.
    pub fn new(sizes: &[(&str, i64)], build: impl for<'g> FnOnce(&'g Graph) -> Value<'g>) -> Self {
        let graph = Graph::new();
        graph.output("y", build(&graph));
        let (dag, sizes) = (graph.finish().unwrap(), sizes.iter().copied().collect());
        let mut random = fastrand::Rng::with_seed(7);
        let mut input = |&id: &NodeId| {
            let ty = &dag[id].ty;
            Tensor::from_scalars(ty.dtype, &ty.shape.evaluate(&sizes).unwrap(), |_| {
                Scalar::Float(random.f64() * 4.0 - 2.0)
            })
        };
        let inputs = dag.inputs().values().map(&mut input).collect();
        Self { lowered: lower(&dag).unwrap(), dag, sizes, inputs, reduced_precision: false }
    }

    /// With `change` applied to each element of a matrix input, given its row and column.
    pub fn with(mut self, input: usize, mut change: impl FnMut(usize, usize, f64) -> f64) -> Self {
        let old = &self.inputs[input];
        let columns = *old.shape().last().unwrap();
        let new = |at| Scalar::Float(change(at / columns, at % columns, old.get(at).to_f64()));
        self.inputs[input] = Tensor::from_scalars(old.dtype(), old.shape(), new);
        self
    }

    pub fn with_reduced_precision(self) -> Self {
        Self { reduced_precision: true, ..self }
    }

    /// Checks the offered schedules on a device with WebGPU's defaults, and `names` on a full one.
    #[track_caller]
    pub fn check(&self, names: &[&str]) {
        let Some([_, plain]) = &*RUNTIMES else { return };
        for schedule in plain.schedules(&self.lowered.kernel, &self.sizes).unwrap() {
            assert!(!schedule.generic, "only the generic schedule for\n{}", self.lowered.kernel);
            let compiled = plain.compile(&self.lowered.kernel, &schedule).unwrap();
            self.judge(&schedule.name, self.run(plain, compiled));
        }
        self.check_only(names);
    }

    /// Checks `names` on a full device.
    #[track_caller]
    pub fn check_only(&self, names: &[&str]) {
        for name in names {
            self.result(name).into_iter().for_each(|result| self.judge(name, result));
        }
    }

    /// The result of the schedule called `name`, if there is an adapter that can run or emulate it.
    pub fn result(&self, name: &str) -> Option<Tensor> {
        let [full, _] = RUNTIMES.as_ref()?;
        let caps = Caps { reduced_precision: self.reduced_precision, ..full.gpu.caps.clone() };
        let generate = |caps| schedule::generate(&self.lowered.kernel, name, caps);
        let pretended = emulation::pretend(&caps);
        let program = match generate(&caps) {
            Ok(program) => program,
            Err(_)
                if !full
                    .device()
                    .features()
                    .contains(Features::SHADER_F16 | Features::SUBGROUP) =>
            {
                eprintln!("skipped: this adapter cannot emulate {name}");
                return None;
            }
            Err(_) => {
                let mut program = generate(&pretended).unwrap();
                emulation::emulate(&mut program.passes[0], &pretended);
                program
            }
        };
        let executable = Executable::build(&full.gpu, program, None, &self.sizes);
        Some(self.run(full, Arc::new(executable.unwrap_or_else(|error| panic!("{name}: {error}")))))
    }

    pub fn inputs(&self) -> &[Tensor] {
        &self.inputs
    }

    #[track_caller]
    fn judge(&self, name: &str, result: Tensor) {
        let mut judge = Judge::new(&self.dag, &self.inputs, &self.sizes).unwrap();
        let report = match result.len() {
            0..=JUDGED_IN_FULL => judge.check(&[result]),
            _ => judge.check_sampled(&[result], 300),
        };
        if let Err(mismatch) = report {
            panic!("{mismatch}\nby {name} at {:?}\n{}", self.sizes, self.lowered.kernel);
        }
    }

    fn run(&self, runtime: &WgpuRuntime, compiled: Arc<dyn Compiled>) -> Tensor {
        let mut buffers = Vec::new();
        for (input, &id) in self.lowered.sources.iter().enumerate() {
            let tensor = match &self.dag[id].op {
                Op::Constant(tensor) => tensor,
                _ => {
                    &self.inputs[self.dag.inputs().values().position(|&other| other == id).unwrap()]
                }
            };
            let buffer = if compiled.packing(input).is_some() {
                compiled.pack(input, tensor)
            } else {
                runtime.upload(tensor)
            };
            buffers.push(buffer.unwrap());
        }
        let first_output = buffers.len();
        for output in &self.lowered.kernel.outputs {
            let bytes =
                output.elements.evaluate(&self.sizes).unwrap() as usize * output.dtype.size();
            buffers.push(runtime.allocate(bytes).unwrap());
            // A large finite number in every float type, which no special result can be taken for.
            runtime.fill(&buffers[buffers.len() - 1], 0x7b).unwrap();
        }
        let (inputs, outputs) =
            ((0..first_output).collect(), (first_output..buffers.len()).collect());
        let mut sequence = runtime.sequence(&[Launch { compiled, inputs, outputs }]).unwrap();
        sequence.resize(&self.sizes).unwrap();
        sequence.run(&buffers).unwrap();
        let ty = &self.dag[self.dag.results().next().unwrap()].ty;
        runtime
            .download(&buffers[first_output], ty.dtype, &ty.shape.evaluate(&self.sizes).unwrap())
            .unwrap()
    }
}
