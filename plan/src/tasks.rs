//! What a plan is laid out from: compiled kernels in order, over numbered values.

use std::ops::Range;
use std::sync::Arc;

use pleach_fusion::flow::{Regions, Signature, Wire, Wiring};
use pleach_graph::{Backing, DType, GraphError, Sizes, Tensor, Type};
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

    /// The types of the values whose positions it counts in 32 bits.
    pub(crate) fn indexed_types(&self) -> impl Iterator<Item = Type> {
        let is_generated =
            self.compiled.is_some() && *self.signature.backing() == Backing::Generated;
        let generated = is_generated.then(|| self.signature.generated().ok()).flatten();
        let divided = generated.into_iter().flat_map(|own| own.kernel.divided_positions());
        let views = divided.map(|positions| Type::new(DType::I32, [positions]));
        self.signature.operand_types().cloned().chain(views)
    }

    /// Whether it can fail a run although its device works.
    pub(crate) fn may_fail(&self) -> bool {
        self.wiring.faults || self.is_host_call() || *self.signature.backing() != Backing::Generated
    }
}

#[derive(Clone)]
pub(crate) enum Producer {
    Input,
    Constant(Tensor),
    Task { task: usize, ty: Type },
}

#[derive(Clone)]
pub(crate) struct Task {
    pub(crate) region: usize,
    pub(crate) kernel: Arc<Launchable>,
    /// A value for each input of the kernel's signature.
    pub(crate) inputs: Vec<usize>,
    pub(crate) outputs: Range<usize>,
}

/// One arm of each region, joined into one list.
#[derive(Clone)]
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

    /// The task that makes `value`.
    pub(crate) fn producer(&self, value: usize) -> Option<usize> {
        if let Producer::Task { task, .. } = self.values[value] { Some(task) } else { None }
    }

    /// By value: its bytes, if a task makes it.
    pub(crate) fn bytes(&self, sizes: &Sizes) -> Result<Vec<u64>, GraphError> {
        let bytes = |producer: &Producer| match producer {
            Producer::Task { ty, .. } => Ok(sizes.size(&ty.bytes())? as u64),
            _ => Ok(0),
        };
        self.values.iter().map(bytes).collect()
    }

    /// Like [`bytes`](Self::bytes), with 0 for the results, whose buffers are there from the start.
    pub(crate) fn working_bytes(&self, sizes: &Sizes) -> Result<Vec<u64>, GraphError> {
        let mut bytes = self.bytes(sizes)?;
        self.results.iter().for_each(|&result| bytes[result] = 0);
        Ok(bytes)
    }

    /// The task that makes each input of `task`, if one does.
    pub(crate) fn sources(&self, task: usize) -> impl Iterator<Item = usize> {
        self.list[task].inputs.iter().filter_map(|&value| self.producer(value))
    }

    /// By value: the tasks that read it, in order.
    pub(crate) fn readers(&self) -> Vec<Vec<usize>> {
        let mut readers = vec![Vec::new(); self.values.len()];
        for (position, task) in self.list.iter().enumerate() {
            task.inputs.iter().for_each(|&value| readers[value].push(position));
        }
        readers
    }

    /// Each state that has an update, with its next value.
    pub(crate) fn updates(&self) -> impl Iterator<Item = (usize, usize)> + Clone {
        let next = &self.results[self.results.len() - self.states.len()..];
        self.states.iter().copied().zip(next.iter().copied())
    }

    /// The tasks at the positions in `order`. One that comes again makes new values, which later tasks read.
    pub(crate) fn arranged(&self, order: &[usize]) -> Self {
        let mut new = Self { list: Vec::new(), ..self.clone() };
        let (mut latest, mut has_run) =
            (Vec::from_iter(0..self.values.len()), vec![false; self.list.len()]);
        for (place, &position) in order.iter().enumerate() {
            let mut task = self.list[position].clone();
            task.inputs.iter_mut().for_each(|input| *input = latest[*input]);
            if std::mem::replace(&mut has_run[position], true) {
                let first = new.values.len();
                new.values.extend_from_slice(&self.values[task.outputs.clone()]);
                let old = std::mem::replace(&mut task.outputs, first..new.values.len());
                old.zip(first..).for_each(|(old, value)| latest[old] = value);
            }
            for producer in &mut new.values[task.outputs.clone()] {
                if let Producer::Task { task, .. } = producer {
                    *task = place;
                }
            }
            new.list.push(task);
        }
        new
    }

    /// The most bytes that are alive at once, not counting the results.
    pub fn peak_bytes(&self, sizes: &Sizes) -> Result<u64, GraphError> {
        let mut unseen = self.working_bytes(sizes)?;
        let (bytes, mut alive, mut peak) = (unseen.clone(), 0, 0);
        for task in self.list.iter().rev() {
            let used = task.inputs.iter().copied().chain(task.outputs.clone());
            alive += used.map(|value| std::mem::take(&mut unseen[value])).sum::<u64>();
            peak = alive.max(peak);
            alive -= bytes[task.outputs.clone()].iter().sum::<u64>();
        }
        Ok(peak)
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
