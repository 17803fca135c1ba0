//! Every schedule of every kernel in every arm, each judged alone on exact operands.
//!
//! No tuner stands between, whose own check would hide a wrong schedule.

use std::sync::Arc;

use pleach_fusion::{Fusion, Lowered, Subgraph, lower, rewrite};
use pleach_graph::reference::Report;
use pleach_graph::{
    DType, Dag, Dim, Graph, NodeId, Op, OpClass, Origin, Sizes, Table, Tensor, shape,
};
use pleach_kernel::{Buffer, Compiled, DeviceError, Launch, Runtime, Sequence};
use pleach_random::{Case, Failure, Outcome, Panel, Run};

use crate::devices;
use crate::hunt::hunt;

/// Fills outputs before a launch. It is huge as a float, and not a `bool`.
const POISON: u8 = 0x7B;

#[test]
fn every_schedule_is_right_on_the_cpu() {
    let runtime = devices::guarded_cpu(true);
    hunt(300, |case| check_kernels(&runtime, case));
}

#[test]
fn every_schedule_is_right_without_avx512() {
    let runtime = devices::guarded_cpu(false);
    hunt(100, |case| check_kernels(&runtime, case));
}

#[cfg(feature = "wgpu")]
#[test]
fn every_schedule_is_right_on_a_gpu() {
    let Some(runtime) = devices::gpu(false) else { return };
    hunt(20, |case| check_kernels(&runtime, case));
}

#[cfg(feature = "wgpu")]
#[test]
fn every_schedule_is_right_within_webgpu_limits() {
    let Some(runtime) = devices::gpu(true) else { return };
    hunt(20, |case| check_kernels(&runtime, case));
}

/// Holds each kernel of `graph` to the judge on the CPU, which must be able to tell every element.
fn check_exactly(graph: Graph, sizes: &[(&str, i64)], inputs: Vec<Tensor>) {
    let runs = vec![Run { sizes: Sizes::from_iter(sizes.iter().copied()), inputs }];
    let case = Case { dag: graph.finish().unwrap(), runs };
    assert_eq!(check_kernels(&devices::guarded_cpu(true), &case).unwrap().ill_conditioned, 0);
}

/// Random graphs seldom have a row long enough to be split, whose passes each compute it anew.
#[test]
fn every_pass_over_a_long_row_sees_the_same_bits() {
    let graph = Graph::new();
    graph.output("y", (graph.input("x", DType::F32, [1, 70_001]) * 1e10).softmax(-1));
    let row = Tensor::from_fn(&[1, 70_001], |i| (i as f32).sin() * (i as f32).sqrt());
    check_exactly(graph, &[], vec![row]);
}

#[test]
fn a_long_sum_of_equal_doubles_may_be_nearer_than_the_reference() {
    let graph = Graph::new();
    graph.output("y", graph.input("x", DType::F64, [70_001]).sum(0));
    check_exactly(graph, &[], vec![Tensor::from_fn(&[70_001], |_| 17.311_967_361_851_938_f64)]);
}

#[test]
fn an_exponential_overflows_before_it_is_added_to() {
    let graph = Graph::new();
    let [x, y] = ["x", "y"].map(|name| graph.input(name, DType::F64, [2]));
    graph.output("difference", y - x.exp());
    let inputs = [vec![f64::INFINITY, 1000.0], vec![f64::INFINITY, f64::MAX]];
    check_exactly(graph, &[], inputs.map(Tensor::from).into());
}

#[test]
fn attention_that_divides_last_is_nan_without_keys() {
    let graph = Graph::new();
    let queries = graph.input("queries", DType::F32, [2, 4]);
    let scores = queries.matmul(graph.input("keys", DType::F32, shape![4, "n"]));
    let powers = (scores - scores.max(1)).exp();
    let values = graph.input("values", DType::F32, shape!["n", 3]);
    graph.output("y", powers.matmul(values) / powers.sum(1));
    let inputs = [[2, 4], [4, 0], [0, 3]].map(|shape| Tensor::from_fn(&shape, |_| 1.0_f32));
    check_exactly(graph, &[("n", 0)], inputs.into());
}

#[test]
fn hidden_rows_of_attention_are_nan_beside_one_whose_sums_overflow() {
    let graph = Graph::new();
    let [queries, keys, mask, values] = [("q", 512), ("k", 4), ("mask", 512), ("v", 4)]
        .map(|(name, rows)| graph.input(name, DType::F32, [rows, 4]));
    graph.output("y", (queries.matmul(keys) + mask).softmax(1).matmul(values));
    let filled = |rows, value: f32| Tensor::from_fn(&[rows, 4], |_| value);
    let mask = Tensor::from_fn(&[512, 4], |i| if i < 4 { 0.0 } else { f32::NEG_INFINITY });
    check_exactly(graph, &[], vec![filled(512, 0.0), filled(4, 0.0), mask, filled(4, 1e38)]);
}

fn check_kernels(runtime: &dyn Runtime, case: &Case) -> Outcome {
    let rewritten = Case { dag: rewrite(&case.dag, Fusion::On)?.dag, runs: case.runs.clone() };
    let (mut regions, mut report) = (Vec::new(), Report::default());
    collect_regions(&rewritten, &mut regions);
    for region in &regions {
        report += check_schedules(runtime, region)
            .map_err(|why| format!("{why}, in\n{}", region.dag.abridged()))?;
    }
    Ok(report)
}

/// Adds each distinct region that would be one kernel, with the reference values of its operands.
fn collect_regions(case: &Case, regions: &mut Vec<Case>) {
    let mut values: Table<Vec<Vec<Tensor>>> = case.dag.table(Vec::new());
    for (position, &id) in case.dag.inputs().values().enumerate() {
        values[id] = case.runs.iter().map(|run| vec![run.inputs[position].clone()]).collect();
    }
    for (id, node) in case.dag.nodes() {
        let applied = |dag: &Dag, args: &[NodeId]| {
            let runs = case.runs.iter().enumerate().map(|(nth, run)| Run {
                sizes: run.sizes.clone(),
                inputs: args.iter().map(|&arg| values[arg][nth][0].clone()).collect(),
            });
            Case { dag: dag.clone(), runs: runs.collect() }
        };
        let region = match &node.op {
            Op::Input { .. } => continue,
            &Op::Output(position) => {
                let results = values[node.args[0]].iter().map(|all| vec![all[position].clone()]);
                values[id] = results.collect();
                continue;
            }
            Op::Branch(branch) => {
                let arms = branch.arms.iter().map(|arm| applied(&arm.body, &node.args));
                arms.for_each(|arm| collect_regions(&arm, regions));
                applied(&branch.arms[0].body, &node.args)
            }
            Op::Fused(fused) => applied(&fused.body, &node.args),
            _ => {
                let Subgraph { body, inputs, .. } = Subgraph::of_node(&case.dag, id).unwrap();
                applied(&body, &inputs)
            }
        };
        values[id] = region.runs.iter().map(|run| run.reference(&region.dag)).collect();
        let has_kernel = !matches!(node.op, Op::Branch(_) | Op::Reshape(_))
            && !matches!(node.op.class(), OpClass::Source | OpClass::Opaque)
            && region.dag.results().any(|id| region.dag[id].ty.shape.elements() != Dim::ZERO);
        if has_kernel && regions.iter().all(|known| known.dag != region.dag) {
            regions.push(region);
        }
    }
}

/// Compiles each schedule once, and holds it to every run.
fn check_schedules(runtime: &dyn Runtime, region: &Case) -> Outcome {
    let lowered = lower(&region.dag)?;
    let schedules = match runtime.schedules(&lowered.kernel, &region.runs[0].sizes) {
        Err(DeviceError::Unsupported(_)) if devices::may_refuse(runtime, &region.dag) => Vec::new(),
        other => other?,
    };
    let mut panels: Vec<_> = region.runs.iter().map(|run| Panel::new(&region.dag, run)).collect();
    let mut report = Report::default();
    for schedule in schedules {
        let mut check = || -> Outcome {
            let compiled = runtime.compile(&lowered.kernel, &schedule)?;
            let mut kernel = Launcher::new(runtime, &region.dag, &lowered, compiled)?;
            let mut report = Report::default();
            for (run, panel) in region.runs.iter().zip(&mut panels) {
                report += panel.check(kernel.run(run)?)?;
            }
            Ok(report)
        };
        report += check().map_err(|why| format!("{}: {why}", schedule.name))?;
    }
    Ok(report)
}

/// One compiled kernel, ready to run on host tensors.
pub struct Launcher<'a> {
    runtime: &'a dyn Runtime,
    region: &'a Dag,
    lowered: &'a Lowered,
    compiled: Arc<dyn Compiled>,
    sequence: Box<dyn Sequence>,
}

impl<'a> Launcher<'a> {
    pub fn new(
        runtime: &'a dyn Runtime,
        region: &'a Dag,
        lowered: &'a Lowered,
        compiled: Arc<dyn Compiled>,
    ) -> Result<Self, Failure> {
        let (inputs, outputs) = (lowered.kernel.inputs.len(), lowered.kernel.outputs.len());
        let mut launches = Vec::new();
        if let Some(source) = lowered.starts_as {
            let compiled = copier(runtime, region, source)?;
            launches.push(Launch {
                compiled,
                inputs: vec![inputs + outputs],
                outputs: vec![inputs],
            });
        }
        launches.push(Launch {
            compiled: compiled.clone(),
            inputs: (0..inputs).collect(),
            outputs: (inputs..inputs + outputs).collect(),
        });
        Ok(Self { runtime, region, lowered, compiled, sequence: runtime.sequence(&launches)? })
    }

    pub fn run(&mut self, run: &Run) -> Result<Vec<Tensor>, Failure> {
        let Self { runtime, region, lowered, .. } = *self;
        let tensor = |id: NodeId| match &region[id].op {
            Op::Constant(tensor) => tensor,
            _ => &run.inputs[region.inputs().values().position(|&input| input == id).unwrap()],
        };
        let mut buffers = Vec::new();
        for (input, &id) in lowered.sources.iter().enumerate() {
            buffers.push(match self.compiled.packing(input) {
                Some(_) => self.compiled.pack(input, tensor(id))?,
                None => runtime.upload(tensor(id))?,
            });
        }
        for (output, operand) in lowered.kernel.outputs.iter().enumerate() {
            let elements = operand.elements.evaluate(&run.sizes).unwrap() as usize;
            let buffer = runtime.allocate(elements * operand.dtype.size())?;
            let is_flag = lowered.kernel.fault_output == Some(output);
            runtime.fill(&buffer, if is_flag { 0 } else { POISON })?;
            buffers.push(buffer);
        }
        buffers.extend(lowered.starts_as.map(|id| runtime.upload(tensor(id))).transpose()?);

        self.sequence.resize(&run.sizes)?;
        self.sequence.run(&buffers)?;

        let outputs = &buffers[lowered.sources.len()..];
        if let Some(flag) = lowered.kernel.fault_output
            && runtime.download(&outputs[flag], DType::U32, &[])? != Tensor::scalar(0_u32)
        {
            return Err("an index in range was reported as a fault".into());
        }
        let download = |(id, buffer): (NodeId, &Buffer)| {
            let shape = region[id].ty.shape.evaluate(&run.sizes).unwrap();
            Ok(runtime.download(buffer, region[id].ty.dtype, &shape)?)
        };
        region.results().zip(outputs).map(download).collect()
    }
}

/// A kernel that copies a value of the type of `source`.
fn copier(
    runtime: &dyn Runtime,
    region: &Dag,
    source: NodeId,
) -> Result<Arc<dyn Compiled>, Failure> {
    let (mut dag, nowhere) = (Dag::default(), Origin::Unknown);
    let input = Op::Input { name: "x".into(), ty: region[source].ty.clone() };
    let x = dag.push(input, &[], nowhere.clone())?;
    dag.add_output("y", x, &nowhere)?;
    let kernel = lower(&dag)?.kernel;
    let sizes = Sizes::from_iter(dag.dimension_names().into_iter().map(|name| (name, 1)));
    Ok(runtime.compile(&kernel, &runtime.schedules(&kernel, &sizes)?[0])?)
}
