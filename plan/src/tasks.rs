//! What a plan is laid out from: compiled kernels in order, over numbered values.

use std::ops::Range;
use std::sync::Arc;

use pleach_fusion::flow::{Regions, Signature, Wire, Wiring};
use pleach_graph::{GraphError, Sizes, Tensor, Type};
use pleach_kernel::Compiled;

use crate::{Data, Device, RunError};

/// Says whether a kernel may be launched on these inputs of its signature.
pub type Guard = dyn Fn(&[Data], &Sizes) -> Result<bool, RunError> + Send + Sync;

/// What computes one signature on one device.
pub struct Launchable {
    /// What it computes.
    pub signature: Arc<Signature>,
    /// Where.
    pub device: Device,
    /// What observers and the plan's text call it.
    pub name: String,
    /// `None` if its outputs are empty, or it runs on the host.
    pub compiled: Option<Arc<dyn Compiled>>,
    /// Which buffers it is given.
    pub wiring: Wiring,
    /// What makes the copy that its output starts as.
    pub copy: Option<Arc<Launchable>>,
    /// What is asked before each launch. If it says no, the run ends with [`RunError::Declined`].
    pub guard: Option<Arc<Guard>>,
    /// How long it is expected to take.
    pub expected_ns: f64,
}

impl Launchable {
    pub(crate) fn is_host_call(&self) -> bool {
        self.compiled.is_none() && !self.signature.is_idle()
    }
}

pub(crate) enum Producer {
    Input,
    Constant(Tensor),
    Task { task: usize, ty: Type },
}

pub(crate) struct Task {
    pub(crate) region: usize,
    pub(crate) kernel: Arc<Launchable>,
    /// A value for each input of the kernel's signature.
    pub(crate) inputs: Vec<usize>,
    pub(crate) outputs: Range<usize>,
}

/// One arm of each region, joined into one list.
pub struct Tasks {
    pub(crate) list: Vec<Task>,
    /// The inputs come first.
    pub(crate) values: Vec<Producer>,
    pub(crate) inputs: usize,
    pub(crate) results: Vec<usize>,
    /// The inputs that are state. Their next values are the last of the results.
    pub(crate) states: Vec<usize>,
}

impl Tasks {
    /// `arms` gives an arm for each of `regions`, and a kernel for each of its calls.
    pub fn new(
        regions: &Regions,
        arms: impl Iterator<Item = (usize, Vec<Arc<Launchable>>)>,
    ) -> Result<Self, GraphError> {
        let inputs: Vec<usize> = (0..regions.dag.inputs().len()).collect();
        let mut tasks = Self {
            list: Vec::new(),
            values: inputs.iter().map(|_| Producer::Input).collect(),
            inputs: inputs.len(),
            results: Vec::new(),
            states: regions.dag.state_positions().collect(),
        };
        let mut made = Vec::new();
        for (region, (wired, (arm, kernels))) in regions.flow.nodes.iter().zip(arms).enumerate() {
            let operands = tasks.values_on(&wired.inputs, &inputs, &made);
            let (calls, mut made_here) = (wired.work.calls(arm)?, Vec::new());
            for (call, kernel) in calls.nodes.iter().zip(kernels) {
                let inputs = tasks.values_on(&call.inputs, &operands, &made_here);
                let (task, first) = (tasks.list.len(), tasks.values.len());
                let types = call.work.output_types().cloned();
                tasks.values.extend(types.map(|ty| Producer::Task { task, ty }));
                let outputs = first..tasks.values.len();
                made_here.extend(outputs.clone());
                tasks.list.push(Task { region, kernel, inputs, outputs });
            }
            made.extend(tasks.values_on(&calls.results, &operands, &made_here));
        }
        tasks.results = tasks.values_on(&regions.flow.results, &inputs, &made);
        Ok(tasks)
    }

    fn values_on(&mut self, wires: &[Wire], inputs: &[usize], made: &[usize]) -> Vec<usize> {
        let values = wires.iter().map(|wire| match wire {
            Wire::Input(input) => inputs[*input],
            Wire::Made(position) => made[*position],
            Wire::Constant(tensor) => {
                self.values.push(Producer::Constant(tensor.clone()));
                self.values.len() - 1
            }
        });
        values.collect()
    }

    pub(crate) fn constant(&self, value: usize) -> Option<&Tensor> {
        if let Producer::Constant(tensor) = &self.values[value] { Some(tensor) } else { None }
    }

    /// The tasks of each *stage*: a stretch on one device, or one call on the host.
    pub(crate) fn stages(&self) -> Vec<Range<usize>> {
        let together = |Task { kernel: a, .. }: &Task, Task { kernel: b, .. }: &Task| {
            !a.is_host_call() && !b.is_host_call() && a.device == b.device
        };
        let mut start = 0;
        let stages = self.list.chunk_by(together).map(|stage| {
            start += stage.len();
            start - stage.len()..start
        });
        stages.collect()
    }
}
