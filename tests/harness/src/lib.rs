//! Runs a graph as one kernel, by each of a runtime's schedules, and judges the results.

use std::marker::PhantomData;
use std::sync::Arc;

use pleach_fusion::{Lowered, lower};
use pleach_graph::reference::Judge;
use pleach_graph::{DType, Dag, Graph, NodeId, Op, Scalar, Sizes, Tensor, Value};
use pleach_kernel::{Compiled, Kernel, Launch, Runtime, Schedule};

/// Results with more elements than this are judged by a sample.
const JUDGED_IN_FULL: usize = 20_000;

/// What outputs hold beforehand: a NaN as any float, and no valid `bool`.
const POISON: u8 = 0xff;

/// What is being tested.
pub trait Subject {
    /// The runtime, in each configuration that matters.
    fn runtimes() -> Vec<Arc<dyn Runtime>>;

    /// A schedule like `best`, with what only kernels too large for a test are offered.
    fn enlarged(_best: &Schedule, _: &Kernel, _: &Sizes) -> Option<Schedule> {
        None
    }
}

/// A graph that lowers to one kernel, and values for its inputs.
pub struct Case<S> {
    /// The graph.
    pub dag: Dag,
    /// The values of its named dimensions.
    pub sizes: Sizes,
    /// Its inputs, in order.
    pub inputs: Vec<Tensor>,
    /// The schedules to run beside those that the runtime offers; at first, `generic`.
    pub also: Vec<Schedule>,
    subject: PhantomData<S>,
}

/// Values of `dtype` at which implementations differ.
pub fn awkward(dtype: DType) -> Vec<Scalar> {
    let floats =
        [0.0, -0.0, 0.5, 1.0, -1.0, 1.5, 2.5, -3.0, 0.1, 7.0, 88.0, -200.0, 300.0, 65520.0];
    let extremes = [3e9, -3e9, 5e9, 1e19, -1e30, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 1e-20];
    let integers = [0, 1, -1, 2, -3, 7, 8, 31, 32, 33, 63, 64, 127, -128, 255, 16_777_217];
    let ends =
        [i32::MIN.into(), i32::MAX.into(), u32::MAX.into(), i64::MIN, i64::MAX, 1 << 32, -5 << 40];
    match dtype.is_float() {
        true => floats.into_iter().chain(extremes).map(Scalar::Float).collect(),
        false => integers.into_iter().chain(ends).map(Scalar::Int).collect(),
    }
}

impl<S: Subject> Case<S> {
    /// Floats are from -2 to 2, and integers from -3 to 3 as far as their type allows.
    pub fn new(
        sizes: &[(&str, i64)],
        build: impl for<'g> FnOnce(&'g Graph) -> Vec<Value<'g>>,
    ) -> Self {
        let graph = Graph::new();
        for (position, value) in build(&graph).into_iter().enumerate() {
            graph.output(&format!("y{position}"), value);
        }
        let (dag, sizes) = (graph.finish().unwrap(), sizes.iter().copied().collect());
        let mut random = fastrand::Rng::with_seed(7);
        let mut input = |&id: &NodeId| {
            let ty = &dag[id].ty;
            Tensor::from_scalars(ty.dtype, &ty.shape.evaluate(&sizes).unwrap(), |_| {
                match ty.dtype.integer_range() {
                    Some((least, greatest)) => {
                        Scalar::Int(random.i64(least.max(-3)..=greatest.min(3)))
                    }
                    None => Scalar::Float(random.f64() * 4.0 - 2.0),
                }
            })
        };
        let inputs = dag.inputs().values().map(&mut input).collect();
        Self::with_inputs(dag, sizes, inputs)
    }

    /// A case of a graph that is already built.
    pub fn with_inputs(dag: Dag, sizes: Sizes, inputs: Vec<Tensor>) -> Self {
        Self { dag, sizes, inputs, also: vec![Schedule::generic()], subject: PhantomData }
    }

    /// Checks every schedule on every runtime.
    #[track_caller]
    pub fn check(&self) {
        let mut judge = Judge::new(&self.dag, &self.inputs, &self.sizes).unwrap();
        self.for_each_schedule(|results, fault, described| {
            assert_eq!(fault, 0, "{}", described());
            let report = match results.iter().map(Tensor::len).sum() {
                0..=JUDGED_IN_FULL => judge.check(results),
                _ => judge.check_sampled(results, 300),
            };
            report.unwrap_or_else(|mismatch| panic!("{mismatch}\n{}", described()));
        });
    }

    /// Calls `inspect` with each schedule's results, what it reported as a fault, and a description.
    pub fn for_each_schedule(&self, mut inspect: impl FnMut(&[Tensor], u32, &dyn Fn() -> String)) {
        let lowered = lower(&self.dag).unwrap();
        for runtime in S::runtimes() {
            let mut schedules = runtime.schedules(&lowered.kernel, &self.sizes).unwrap();
            schedules.extend(S::enlarged(&schedules[0], &lowered.kernel, &self.sizes));
            for other in &self.also {
                if schedules.iter().all(|offered| offered.name != other.name) {
                    schedules.push(other.clone());
                }
            }
            for schedule in &schedules {
                let (results, fault) = self.run(&*runtime, &lowered, schedule);
                inspect(&results, fault, &|| {
                    let (name, setup) = (&schedule.name, &runtime.info().configuration);
                    format!("by {name} ({setup}) at {:?}\n{}", self.sizes, lowered.kernel)
                });
            }
        }
    }

    /// The tensor for the input or constant `id`.
    pub fn source(&self, id: NodeId) -> Tensor {
        match &self.dag[id].op {
            Op::Constant(tensor) => tensor.clone(),
            _ => self.inputs[self.dag.inputs().values().position(|&input| input == id).unwrap()]
                .clone(),
        }
    }

    /// The results of one schedule, and what it reported as a fault.
    pub fn run(
        &self,
        runtime: &dyn Runtime,
        lowered: &Lowered,
        schedule: &Schedule,
    ) -> (Vec<Tensor>, u32) {
        self.run_compiled(runtime, lowered, runtime.compile(&lowered.kernel, schedule).unwrap())
    }

    /// Like [`run`](Self::run), for a kernel that has been built.
    pub fn run_compiled(
        &self,
        runtime: &dyn Runtime,
        lowered: &Lowered,
        compiled: Arc<dyn Compiled>,
    ) -> (Vec<Tensor>, u32) {
        let Lowered { kernel, sources, starts_as } = lowered;
        let mut buffers = Vec::new();
        for (input, &id) in sources.iter().enumerate() {
            buffers.push(match compiled.packing(input) {
                Some(_) => compiled.pack(input, &self.source(id)).unwrap(),
                None => runtime.upload(&self.source(id)).unwrap(),
            });
        }
        let first_output = buffers.len();
        for output in &kernel.outputs {
            let bytes = output.bytes().evaluate(&self.sizes).unwrap() as usize;
            let buffer = runtime.allocate(bytes).unwrap();
            runtime.fill(&buffer, POISON).unwrap();
            buffers.push(buffer);
        }
        let mut launches = vec![Launch {
            compiled,
            inputs: (0..first_output).collect(),
            outputs: (first_output..buffers.len()).collect(),
        }];
        let fault = kernel.fault_output.map(|output| buffers[first_output + output].clone());
        fault.iter().for_each(|fault| runtime.fill(fault, 0).unwrap());
        if let Some(start) = starts_as.map(|id| self.source(id)) {
            launches.insert(0, copy(runtime, &start, buffers.len(), first_output));
            buffers.push(runtime.upload(&start).unwrap());
        }

        let mut sequence = runtime.sequence(&launches).unwrap();
        sequence.resize(&self.sizes).unwrap();
        sequence.run(&buffers).unwrap();
        let results = self.dag.results().zip(&buffers[first_output..]).map(|(id, buffer)| {
            let ty = &self.dag[id].ty;
            runtime.download(buffer, ty.dtype, &ty.shape.evaluate(&self.sizes).unwrap()).unwrap()
        });
        let fault = fault.map(|fault| runtime.download(&fault, DType::U32, &[]).unwrap());
        (results.collect(), fault.map_or(0, |fault| fault.get(0).to_i64() as u32))
    }
}

/// A launch that copies a buffer that holds something like `tensor`.
pub fn copy(runtime: &dyn Runtime, tensor: &Tensor, from: usize, to: usize) -> Launch {
    let graph = Graph::new();
    graph.output("y", graph.input("x", tensor.dtype(), tensor.shape()));
    let kernel = lower(&graph.finish().unwrap()).unwrap().kernel;
    let schedules = runtime.schedules(&kernel, &Sizes::default()).unwrap();
    Launch {
        compiled: runtime.compile(&kernel, &schedules[0]).unwrap(),
        inputs: vec![from],
        outputs: vec![to],
    }
}
