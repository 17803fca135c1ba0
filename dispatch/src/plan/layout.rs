//! The layout of a plan: its launches in order, and the buffer that each operand is in.
//!
//! A *stage* is a stretch of launches on one device, or one opaque op on the host. A value that
//! leaves its stage, as every result does, gets a new buffer in each run and travels by a *port*;
//! the inputs are the first ports. Every other value is in a *slot*, which is reused once it is dead.
//!
//! State that is only written in part, as a key/value cache is, is *overwritten*: its old and next
//! values have one buffer. If the old value must be kept, the stage first makes a copy to work on.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use pleach_graph::{DeviceKind, Dim, Sizes, Tensor, Type};
use pleach_kernel::{Buffer, Compiled, DeviceError, Launch};
use rustc_hash::FxHashMap;

use super::audit::Audit;
use super::overwrite::Overwritten;
use super::slots::{Slot, Slots};
use super::tasks::{Source, Task, Tasks};
use crate::Device;
use crate::select::{Means, Pick};
use crate::weights::{Weight, WeightKey, Weights};

/// The expected time of one GPU submit. Desktops reset a GPU that is busy with one for about two
/// seconds, and an estimate for a slow GPU may be short by a factor of a hundred.
pub(crate) const SUBMIT_NS: f64 = 10e6;

pub(crate) struct Layout {
    pub(crate) stages: Vec<Stage>,
    pub(crate) slots: Vec<Slot>,
    pub(crate) ports: usize,
    pub(crate) results: Vec<Supply>,
    /// By input.
    readers: Vec<Option<Device>>,
    pub(crate) weights: Vec<Arc<Weight>>,
}

/// Where a result, or an operand of a stage on the host, is to be found.
pub(crate) enum Supply {
    Port(usize),
    Constant(Tensor),
}

pub(crate) struct Stage {
    pub(crate) work: Work,
    /// The ports that nothing later reads.
    pub(crate) releases: Vec<usize>,
}

pub(crate) enum Work {
    Launches(Launches),
    Host { launcher: Launcher, inputs: Vec<Supply>, outputs: Vec<Option<usize>> },
}

pub(crate) struct Launches {
    pub(crate) device: Device,
    /// What each position that the launches name stands for.
    pub(crate) bindings: Vec<Binding>,
    /// The positions whose buffers change from run to run.
    pub(crate) changing: Vec<usize>,
    pub(crate) launches: Vec<Launch>,
    pub(crate) launchers: Vec<Launcher>,
    /// The launches that copy overwritten state, for runs that must keep its old value.
    pub(crate) copies: Vec<Launch>,
    pub(super) audits: Vec<Audit>,
}

/// What a launch is for.
pub(crate) struct Launcher {
    pub(crate) site: usize,
    pub(crate) pick: Arc<Pick>,
}

pub(crate) enum Binding {
    Constant(Buffer),
    Slot(usize),
    Import {
        port: usize,
    },
    Export {
        port: usize,
        ty: Type,
        bytes: Dim,
        /// The position of the state whose buffer it takes over, if it may.
        overwrites: Option<usize>,
    },
    /// Where the stage's kernels report a bad index.
    Flag,
}

impl Layout {
    /// Lays out `tasks`, whose picks are built.
    pub(super) fn new(
        tasks: &Tasks,
        weights: &Weights,
        sizes: &Sizes,
    ) -> Result<Self, DeviceError> {
        let _packed = pack_largest_first(tasks, weights)?;
        let stages = tasks.stages();
        let mut builder = Builder::new(tasks, &stages, weights, sizes);
        let stages =
            stages.into_iter().map(|range| builder.stage(range)).collect::<Result<_, _>>()?;
        Ok(Self {
            stages,
            results: tasks.results.iter().map(|&value| builder.supply(value)).collect(),
            readers: builder.readers,
            slots: builder.slots.finish(),
            ports: builder.ports.iter().flatten().count(),
            weights: builder.held,
        })
    }

    pub(crate) fn launches(&self) -> impl Iterator<Item = &Launches> {
        self.stages.iter().filter_map(|stage| match &stage.work {
            Work::Launches(launches) => Some(launches),
            Work::Host { .. } => None,
        })
    }

    /// The inputs that a session's step overwrites.
    pub(crate) fn overwritten_inputs(&self) -> impl Iterator<Item = usize> {
        self.launches().flat_map(Launches::overwritten_inputs)
    }

    /// The port of the result at `position`, unless it is a constant.
    pub(crate) fn port_of(&self, position: usize) -> Option<usize> {
        if let Supply::Port(port) = self.results[position] { Some(port) } else { None }
    }

    /// Whether the result at `position` is one of the inputs.
    pub(crate) fn is_input(&self, position: usize) -> bool {
        self.port_of(position).is_some_and(|port| port < self.readers.len())
    }

    /// The first device whose kernels read `input`.
    pub(crate) fn reader_of(&self, input: usize) -> Option<&Device> {
        self.readers[input].as_ref()
    }

    /// The memory that one run works in, without inputs and weights.
    pub(crate) fn peak_bytes(&self, sizes: &Sizes) -> u64 {
        let bindings = self.launches().flat_map(|stage| &stage.bindings);
        let exports = bindings.filter_map(|binding| match binding {
            Binding::Export { bytes, .. } => bytes.evaluate(sizes),
            _ => None,
        });
        let slots = self.slots.iter().map(|slot| slot.bytes(sizes) as u64);
        slots.chain(exports.map(|bytes| bytes as u64)).sum()
    }
}

impl Launches {
    pub(crate) fn overwritten_inputs(&self) -> impl Iterator<Item = usize> {
        self.copies.iter().filter_map(|copy| match self.bindings[copy.inputs[0]] {
            Binding::Import { port } => Some(port),
            _ => None,
        })
    }

    /// The launches, cut into stretches that are each issued as one.
    pub(crate) fn batches(&self, is_observed: bool) -> Vec<Range<usize>> {
        let is_gpu = self.device.kind() != DeviceKind::Cpu;
        let (mut batches, mut total_ns) = (Vec::<Range<usize>>::new(), 0.0);
        for (position, launcher) in self.launchers.iter().enumerate() {
            let ns = launcher.pick.expected_ns();
            total_ns += ns;
            match batches.last_mut() {
                Some(batch) if !(is_observed || is_gpu && total_ns > SUBMIT_NS) => batch.end += 1,
                _ => {
                    batches.push(position..position + 1);
                    total_ns = ns;
                }
            }
        }
        batches
    }
}

/// The large weights of `tasks`. Each is in memory twice while it is packed, so the largest goes
/// first, when the least else is there.
fn pack_largest_first(tasks: &Tasks, weights: &Weights) -> Result<Vec<Arc<Weight>>, DeviceError> {
    const LARGE_BYTES: usize = 4 << 20;
    let mut large = Vec::new();
    for Task { pick, inputs, .. } in &tasks.list {
        for (input, &position) in pick.wiring.inputs.iter().enumerate() {
            if let Source::Constant(tensor) = &tasks.values[inputs[position]]
                && tensor.bytes().len() >= LARGE_BYTES
                && let Some(kernel) = pick.compiled()
            {
                large.push((tensor, &pick.device, &**kernel, input));
            }
        }
    }
    large.sort_by_key(|(tensor, ..)| Reverse(tensor.bytes().len()));
    let packed = large.into_iter();
    packed
        .map(|(tensor, device, kernel, input)| weights.get(device, kernel, input, tensor))
        .collect()
}

struct Builder<'a> {
    tasks: &'a Tasks,
    weights: &'a Weights,
    sizes: &'a Sizes,
    /// By value.
    ports: Vec<Option<usize>>,
    /// By value: the last task that reads it, or the end if it is a result.
    last_use: Vec<Option<usize>>,
    readers: Vec<Option<Device>>,
    slots: Slots,
    held: Vec<Arc<Weight>>,
}

/// A stage's bindings while they are gathered.
#[derive(Default)]
struct Bindings {
    list: Vec<Binding>,
    of_values: FxHashMap<usize, usize>,
    of_slots: FxHashMap<usize, usize>,
    of_weights: FxHashMap<WeightKey, usize>,
    flag: Option<usize>,
}

fn push(list: &mut Vec<Binding>, binding: Binding) -> usize {
    list.push(binding);
    list.len() - 1
}

impl<'a> Builder<'a> {
    fn new(
        tasks: &'a Tasks,
        stages: &[Range<usize>],
        weights: &'a Weights,
        sizes: &'a Sizes,
    ) -> Self {
        let mut travels: Vec<bool> =
            tasks.values.iter().map(|value| matches!(value, Source::Input)).collect();
        let mut last_use = vec![None; tasks.values.len()];
        let made_before = |value: usize, start| matches!(tasks.values[value], Source::Made { task, .. } if task < start);
        for (stage, task) in
            stages.iter().flat_map(|stage| stage.clone().map(move |task| (stage, task)))
        {
            for &value in &tasks.list[task].inputs {
                travels[value] |= made_before(value, stage.start);
                last_use[value] = Some(task);
            }
        }
        for &value in &tasks.results {
            travels[value] |= made_before(value, tasks.list.len());
            last_use[value] = Some(tasks.list.len());
        }
        let mut numbers = 0..;
        let ports = travels.into_iter().map(|travels| travels.then(|| numbers.next())?).collect();
        let inputs = tasks.values.iter().take_while(|value| matches!(value, Source::Input));
        let (readers, slots) = (inputs.map(|_| None).collect(), Slots::default());
        Self { tasks, weights, sizes, ports, last_use, readers, slots, held: Vec::new() }
    }

    fn stage(&mut self, range: Range<usize>) -> Result<Stage, DeviceError> {
        let tasks = &self.tasks.list[range.clone()];
        let dying = tasks
            .iter()
            .flat_map(|task| &task.inputs)
            .filter(|&&value| self.last_use[value] < Some(range.end));
        let releases = dying.filter_map(|&value| self.ports[value]).collect();
        let work = match &tasks[0] {
            Task { pick, site, inputs, outputs } if matches!(pick.means, Means::Host) => {
                Work::Host {
                    launcher: Launcher { site: *site, pick: Arc::clone(pick) },
                    inputs: inputs.iter().map(|&value| self.supply(value)).collect(),
                    outputs: outputs.clone().map(|value| self.ports[value]).collect(),
                }
            }
            _ => Work::Launches(self.launches(range)?),
        };
        Ok(Stage { work, releases })
    }

    fn supply(&self, value: usize) -> Supply {
        match (&self.tasks.values[value], self.ports[value]) {
            (Source::Constant(tensor), _) => Supply::Constant(tensor.clone()),
            (_, port) => Supply::Port(port.expect("it leaves its stage")),
        }
    }

    fn launches(&mut self, range: Range<usize>) -> Result<Launches, DeviceError> {
        let device = self.tasks.list[range.start].pick.device.clone();
        let (mut bindings, mut launches, mut launchers) =
            (Bindings::default(), Vec::new(), Vec::new());
        let mut audits = Vec::new();
        let states = Overwritten::within(self.tasks, range.clone(), &self.last_use, &self.ports);
        let copies = states.iter().map(|state| self.overwrite(&mut bindings, state, &device));
        let copies = copies.collect();
        for position in range {
            let task = &self.tasks.list[position];
            let (wiring, copy) = (&task.pick.wiring, task.pick.copy.as_ref());
            let base = wiring.starts_as.map(|input| task.inputs[input]);
            let reads: Vec<usize> = wiring.inputs.iter().map(|&input| task.inputs[input]).collect();
            let overwritten = base.filter(|&base| {
                let is_private = |value: usize| self.ports[value].is_none();
                states.iter().any(|state| state.writers.contains(&position))
                    || self.last_use[base] == Some(position)
                        && !reads.contains(&base)
                        && is_private(base)
                        && is_private(task.outputs.start)
                        && bindings.of_values.contains_key(&base)
            });
            if let Some(base) = overwritten {
                let binding = bindings.of_values.remove(&base).expect("seen above");
                bindings.of_values.insert(task.outputs.start, binding);
            }
            let mut outputs: Vec<usize> = task
                .outputs
                .clone()
                .map(|value| self.output(&mut bindings, value, &device))
                .collect();
            let copying = copy.zip(base).filter(|_| overwritten.is_none());
            let steps = copying
                .map(|(copy, base)| (copy, vec![base]))
                .into_iter()
                .chain([(&task.pick, reads)]);
            for (pick, reads) in steps {
                let Some(compiled) = pick.compiled() else { continue };
                let inputs = reads.iter().enumerate().map(|(input, &value)| {
                    self.input(&mut bindings, value, &device, &**compiled, input)
                });
                let inputs = inputs.collect::<Result<_, _>>()?;
                if pick.wiring.faults {
                    outputs.push(
                        *bindings
                            .flag
                            .get_or_insert_with(|| push(&mut bindings.list, Binding::Flag)),
                    );
                }
                if let Some(period) = pick.entry().and_then(|entry| entry.kernel.recipe.audit) {
                    let constants =
                        task.inputs.iter().map(|&value| match &self.tasks.values[value] {
                            Source::Constant(tensor) => Some(tensor.clone()),
                            _ => None,
                        });
                    audits.push(Audit::new(launches.len(), period, constants.collect()));
                }
                launches.push(Launch {
                    compiled: Arc::clone(compiled),
                    inputs,
                    outputs: outputs.clone(),
                });
                launchers.push(Launcher { site: task.site, pick: Arc::clone(pick) });
            }
            for value in task.inputs.iter().copied().chain(task.outputs.clone()) {
                if self.last_use[value] <= Some(position)
                    && let Some(binding) = bindings.of_values.remove(&value)
                    && let Binding::Slot(slot) = bindings.list[binding]
                {
                    self.slots.release(slot);
                }
            }
        }
        let bindings = bindings.list;
        let is_changing =
            |&i: &usize| !matches!(bindings[i], Binding::Constant(_) | Binding::Slot(_));
        let changing = (0..bindings.len()).filter(is_changing).collect();
        Ok(Launches { device, bindings, changing, launches, launchers, copies, audits })
    }

    /// Binds `state` to the buffer of its last value, and gives the launch that copies it there.
    fn overwrite(
        &mut self,
        bindings: &mut Bindings,
        state: &Overwritten,
        device: &Device,
    ) -> Launch {
        let old = push(&mut bindings.list, Binding::Import { port: state.input });
        let new = self.output(bindings, state.last_value, device);
        if let Binding::Export { overwrites, .. } = &mut bindings.list[new] {
            *overwrites = Some(old);
        }
        bindings.of_values.insert(state.input, new);
        self.readers[state.input] = Some(device.clone());
        Launch { compiled: Arc::clone(&state.copy), inputs: vec![old], outputs: vec![new] }
    }

    fn input(
        &mut self,
        bindings: &mut Bindings,
        value: usize,
        device: &Device,
        kernel: &dyn Compiled,
        input: usize,
    ) -> Result<usize, DeviceError> {
        let Bindings { list, of_values, of_weights, .. } = bindings;
        let Source::Constant(tensor) = &self.tasks.values[value] else {
            if let Some(reader @ None) = self.readers.get_mut(value) {
                *reader = Some(device.clone());
            }
            let import =
                || push(list, Binding::Import { port: self.ports[value].expect("made earlier") });
            return Ok(*of_values.entry(value).or_insert_with(import));
        };
        let weight = self.weights.get(device, kernel, input, tensor)?;
        Ok(*of_weights.entry(WeightKey::new(device, kernel, input, tensor)).or_insert_with(|| {
            self.held.push(Arc::clone(&weight));
            push(list, Binding::Constant(weight.buffer.clone()))
        }))
    }

    fn output(&mut self, bindings: &mut Bindings, value: usize, device: &Device) -> usize {
        let Bindings { list, of_values, of_slots, .. } = bindings;
        let Source::Made { ty, .. } = &self.tasks.values[value] else {
            unreachable!("a task makes it")
        };
        *of_values.entry(value).or_insert_with(|| match self.ports[value] {
            Some(port) => push(
                list,
                Binding::Export { port, ty: ty.clone(), bytes: ty.bytes(), overwrites: None },
            ),
            None => {
                let slot = self.slots.take(device, ty.bytes(), self.sizes);
                *of_slots.entry(slot).or_insert_with(|| push(list, Binding::Slot(slot)))
            }
        })
    }
}
