//! From tasks to a plan: the steps, and the buffer that each operand is in.

mod failures;
mod in_place;
mod renewal;
mod slots;

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexSet;
use pleach_graph::{Sizes, Type};
use pleach_kernel::{Compiled, DeviceError, Kernel, Launch};
use rustc_hash::{FxHashMap, FxHashSet};

use self::in_place::Overwritten;
use self::renewal::{Renewals, with_renewals};
use self::slots::Slots;
use crate::plan::{Binding, Call, Export, Launches, Save, Step, Supply};
use crate::tasks::{Producer, Task};
use crate::weights::WeightKey;
use crate::{Device, Launchable, Plan, RunError, SizeRules, Tasks, Weight, Weights};
use crate::{check_indexable, journal_kernel};

/// Compiles the [journal's kernel](journal_kernel) for a writer.
pub type CompileJournal<'a> =
    dyn Fn(&Launchable, &Kernel) -> Result<Arc<dyn Compiled>, DeviceError> + 'a;

/// Whether state that is only written in part, as a key/value cache is, is written in place.
#[derive(Clone, Copy)]
pub enum Overwriting<'a> {
    /// No input changes.
    Never,
    /// It is, and what it held is saved. State that is renewed as a whole is written in place too.
    Journaled(&'a CompileJournal<'a>),
    /// It is, with no way back.
    Freely,
}

/// The plan that carries out `tasks`, with slots shared as suits `sizes`.
pub fn lay_out(
    tasks: &Tasks,
    weights: &Weights,
    rules: &Arc<SizeRules>,
    sizes: &Sizes,
    overwriting: Overwriting<'_>,
) -> Result<Plan, RunError> {
    let mut seen = FxHashSet::default();
    let kernels = tasks.list.iter().filter(|task| seen.insert(Arc::as_ptr(&task.kernel)));
    let mut varying: IndexSet<Type> =
        kernels.flat_map(|task| task.kernel.indexed_types()).collect();
    varying.iter().try_for_each(|ty| check_indexable(ty, sizes))?;
    varying.retain(|ty| ty.shape.iter().any(|dim| dim.known().is_none()));

    let renewed = match overwriting {
        Overwriting::Journaled(_) => with_renewals(tasks, sizes)?,
        _ => None,
    };
    let (arranged, renewals) = renewed.unzip();
    let tasks = arranged.as_ref().unwrap_or(tasks);
    let _packed = pack_largest_first(tasks, weights)?;
    let stages = tasks.stages();
    let mut layout = Layout::new(tasks, &stages, weights, sizes, overwriting);
    layout.renewals = renewals.unwrap_or_default();
    stages.into_iter().try_for_each(|stage| layout.add_stage(stage))?;
    weights.forget_unused();
    let plan = Plan {
        results: tasks.results.iter().map(|&value| layout.supply(value)).collect(),
        steps: layout.steps,
        ports: layout.port_count,
        slots: layout.slots.finish(),
        readers: layout.readers,
        overwritten: layout.overwritten,
        rules: Arc::clone(rules),
        varying,
        expected_ns: tasks.list.iter().map(|task| task.kernel.expected_ns).sum(),
    };
    for binding in plan.launches().flat_map(|launches| &launches.bindings) {
        // Its source may have been read since it was copied.
        if let Binding::Weight(weight) = binding {
            weight.release_source();
        }
    }
    Ok(plan)
}

/// The large weights of `tasks`. Each is in memory twice while it is packed, so the largest goes
/// first, when the least else is there.
fn pack_largest_first(tasks: &Tasks, weights: &Weights) -> Result<Vec<Arc<Weight>>, DeviceError> {
    const LARGE_BYTES: usize = 4 << 20;
    let mut large = Vec::new();
    for Task { kernel, inputs, .. } in &tasks.list {
        for (input, &position) in kernel.wiring.inputs.iter().enumerate() {
            if let Some(tensor) = tasks.constant(inputs[position])
                && tensor.bytes().len() >= LARGE_BYTES
                && let Some(compiled) = &kernel.compiled
            {
                large.push((tensor, &kernel.device, &**compiled, input));
            }
        }
    }
    large.sort_by_key(|(tensor, ..)| Reverse(tensor.bytes().len()));
    let packed = large.into_iter();
    packed
        .map(|(tensor, device, kernel, input)| weights.get(device, kernel, input, tensor))
        .collect()
}

struct Layout<'a> {
    tasks: &'a Tasks,
    weights: &'a Weights,
    sizes: &'a Sizes,
    overwriting: Overwriting<'a>,
    renewals: Renewals,
    /// By value: its port, if it is an input or leaves its stage.
    ports: Vec<Option<usize>>,
    port_count: usize,
    /// By value: the last task that reads it, or the end if it is a result.
    last_use: Vec<Option<usize>>,
    steps: Vec<Step>,
    readers: Vec<Option<Device>>,
    overwritten: Vec<usize>,
    slots: Slots,
}

/// A stage on a device, while its launches are gathered.
struct Stage {
    launches: Launches,
    transfers: Vec<(usize, usize)>,
    of_values: FxHashMap<usize, usize>,
    of_slots: FxHashMap<usize, usize>,
    of_weights: FxHashMap<WeightKey, usize>,
    flag: Option<usize>,
}

impl Launches {
    fn bind(&mut self, binding: Binding) -> usize {
        if !matches!(binding, Binding::Weight(_) | Binding::Slot(_)) {
            self.changing.push(self.bindings.len());
        }
        self.bindings.push(binding);
        self.bindings.len() - 1
    }
}

impl<'a> Layout<'a> {
    fn new(
        tasks: &'a Tasks,
        stages: &[Range<usize>],
        weights: &'a Weights,
        sizes: &'a Sizes,
        overwriting: Overwriting<'a>,
    ) -> Self {
        let mut travels: Vec<bool> = (0..tasks.values.len()).map(|v| v < tasks.inputs).collect();
        let mut last_use = vec![None; tasks.values.len()];
        let mut read = |value: usize, reader: usize, stage_start: usize| {
            let producer = &tasks.values[value];
            travels[value] |=
                matches!(*producer, Producer::Task { task, .. } if task < stage_start);
            last_use[value] = Some(reader);
        };
        for stage in stages {
            for task in stage.clone() {
                tasks.list[task].inputs.iter().for_each(|&value| read(value, task, stage.start));
            }
        }
        tasks.results.iter().for_each(|&value| read(value, tasks.list.len(), tasks.list.len()));
        let mut numbers = 0..;
        let ports = travels.into_iter().map(|travels| travels.then(|| numbers.next())?).collect();
        let (port_count, readers) = (numbers.start, vec![None; tasks.inputs]);
        let (steps, overwritten, slots) = Default::default();
        Self {
            tasks,
            weights,
            sizes,
            overwriting,
            renewals: Renewals::default(),
            ports,
            port_count,
            last_use,
            steps,
            readers,
            overwritten,
            slots,
        }
    }

    fn add_stage(&mut self, range: Range<usize>) -> Result<(), RunError> {
        let tasks = &self.tasks.list[range.clone()];
        let read = tasks.iter().flat_map(|task| &task.inputs);
        let dying = read.filter(|&&value| self.last_use[value] < Some(range.end));
        let mut dying: IndexSet<usize> = dying.filter_map(|&value| self.ports[value]).collect();
        if tasks[0].kernel.is_host_call() {
            let inputs = tasks[0].inputs.iter().map(|&value| self.supply(value)).collect();
            let outputs = tasks[0].outputs.clone().map(|value| self.ports[value]).collect();
            let call = self.call(&tasks[0], &tasks[0].kernel);
            self.steps.push(Step::HostCall { call, inputs, outputs });
        } else {
            let Stage { launches, transfers: ports, .. } = self.launches(range.clone())?;
            dying.extend(ports.iter().map(|(_, copy)| copy));
            let device = launches.device.clone();
            self.steps.extend((!ports.is_empty()).then_some(Step::Transfer { device, ports }));
            self.steps.push(Step::Launch(launches));
        }
        // The end of a run empties every port.
        if !dying.is_empty() && range.end < self.tasks.list.len() {
            self.steps.push(Step::Release(dying.into_iter().collect()));
        }
        Ok(())
    }

    fn supply(&self, value: usize) -> Supply {
        match self.tasks.constant(value) {
            Some(tensor) => Supply::Constant(tensor.clone()),
            None => Supply::Port(self.ports[value].expect("it leaves its stage")),
        }
    }

    fn call(&self, task: &Task, kernel: &Arc<Launchable>) -> Call {
        let constants = task.inputs.iter().map(|&v| self.tasks.constant(v).cloned()).collect();
        Call { region: task.region, kernel: Arc::clone(kernel), is_journal: false, constants }
    }

    fn launches(&mut self, range: Range<usize>) -> Result<Stage, RunError> {
        let device = self.tasks.list[range.start].kernel.device.clone();
        let (bindings, changing, launches, calls, exports, saves, renews_from) = Default::default();
        let launches =
            Launches { device, bindings, changing, launches, calls, exports, saves, renews_from };
        let (transfers, of_values, of_slots, of_weights, flag) = Default::default();
        let mut stage = Stage { launches, transfers, of_values, of_slots, of_weights, flag };
        let Self { tasks, last_use, ports, sizes, .. } = &*self;
        let overwrites = !matches!(self.overwriting, Overwriting::Never);
        let states =
            overwrites.then(|| Overwritten::within(tasks, range.clone(), last_use, ports, sizes));
        for position in range {
            let state = states.iter().flatten().find(|state| state.writers.contains(&position));
            self.add_task(&mut stage, position, state)?;
        }
        self.overwritten.extend(states.iter().flatten().map(|state| state.input));
        Ok(stage)
    }

    /// Adds the launches of the task at `position`, which may be one of the writers of `state`.
    fn add_task(
        &mut self,
        stage: &mut Stage,
        position: usize,
        state: Option<&Overwritten>,
    ) -> Result<(), RunError> {
        let task = &self.tasks.list[position];
        let (kernel, output) = (&task.kernel, task.outputs.start);
        let base = kernel.wiring.starts_as.map(|input| task.inputs[input]);
        let reads: Vec<usize> = kernel.wiring.inputs.iter().map(|&i| task.inputs[i]).collect();
        if let Some((base, state)) = base.zip(state) {
            self.add_save(stage, task, &[&reads[..], &[base]].concat(), state.input)?;
            self.read(stage, base);
        }
        let reused = base.filter(|&base| {
            state.is_some()
                || self.last_use[base] == Some(position)
                    && !reads.contains(&base)
                    && [base, output].iter().all(|&value| self.ports[value].is_none())
                    && stage.of_values.contains_key(&base)
        });
        if let Some(base) = reused {
            let binding = stage.of_values.remove(&base).expect("it was read or written before");
            stage.of_values.insert(output, binding);
            if state.is_some_and(|state| state.next == output) {
                self.export(stage, output, binding);
            }
        }
        let renewal = self.renewals.remove(&position);
        for &(state, next) in renewal.iter().flat_map(|own| &own.states) {
            let binding = self.read(stage, state);
            stage.of_values.insert(next, binding);
            self.export(stage, next, binding);
            self.overwritten.push(state);
            stage.launches.renews_from.get_or_insert(stage.launches.launches.len());
        }
        let outputs = task.outputs.clone().map(|value| self.output(stage, value));
        let outputs = outputs.collect::<Result<Vec<_>, _>>()?;
        let copying = kernel.copy.as_ref().zip(base).filter(|_| reused.is_none());
        let copying = copying.map(|(copy, base)| (copy, vec![base]));
        for (kernel, reads) in copying.into_iter().chain([(kernel, reads)]) {
            if let Some(compiled) =
                renewal.as_ref().map(|own| &own.compiled).or(kernel.compiled.as_ref())
            {
                self.add_launch(stage, self.call(task, kernel), compiled, &reads, outputs.clone())?;
            }
        }
        for value in task.inputs.iter().copied().chain(task.outputs.clone()) {
            if self.last_use[value] <= Some(position)
                && let Some(binding) = stage.of_values.remove(&value)
                && let Binding::Slot(slot) = stage.launches.bindings[binding]
            {
                self.slots.release(slot);
            }
        }
        Ok(())
    }

    /// Adds the launch that saves what `task` is about to overwrite in the state `input`.
    fn add_save(
        &mut self,
        stage: &mut Stage,
        task: &Task,
        reads: &[usize],
        input: usize,
    ) -> Result<(), RunError> {
        let Overwriting::Journaled(compile) = self.overwriting else { return Ok(()) };
        let kernel = journal_kernel(&task.kernel.signature.generated()?.kernel);
        let compiled = compile(&task.kernel, &kernel)?;
        let (saved, own) = (&kernel.outputs[..2], &mut stage.launches);
        let outputs = saved.iter().map(|saved| own.bind(Binding::Saved(saved.bytes()))).collect();
        let (dtype, elements) = (saved[0].dtype, saved[0].elements.clone());
        own.saves.push(Save { launch: own.launches.len(), input, dtype, elements });
        let call = Call { is_journal: true, ..self.call(task, &task.kernel) };
        self.add_launch(stage, call, &compiled, reads, outputs)
    }

    fn add_launch(
        &mut self,
        stage: &mut Stage,
        call: Call,
        compiled: &Arc<dyn Compiled>,
        reads: &[usize],
        mut outputs: Vec<usize>,
    ) -> Result<(), RunError> {
        let inputs = reads.iter().enumerate();
        let inputs = inputs.map(|(input, &value)| self.input(stage, value, &**compiled, input));
        let inputs = inputs.collect::<Result<_, _>>()?;
        if call.kernel.wiring.faults {
            outputs.push(*stage.flag.get_or_insert_with(|| stage.launches.bind(Binding::Flag)));
        }
        stage.launches.launches.push(Launch { compiled: Arc::clone(compiled), inputs, outputs });
        stage.launches.calls.push(call);
        Ok(())
    }

    fn input(
        &mut self,
        stage: &mut Stage,
        value: usize,
        kernel: &dyn Compiled,
        input: usize,
    ) -> Result<usize, DeviceError> {
        let Some(tensor) = self.tasks.constant(value) else { return Ok(self.read(stage, value)) };
        let Stage { launches, of_weights, .. } = stage;
        let weight = self.weights.get(&launches.device, kernel, input, tensor)?;
        let key = WeightKey::new(&launches.device, kernel, input, tensor);
        Ok(*of_weights.entry(key).or_insert_with(|| launches.bind(Binding::Weight(weight))))
    }

    /// The binding of `value`, which is no constant.
    fn read(&mut self, stage: &mut Stage, value: usize) -> usize {
        let Stage { launches, transfers, of_values, .. } = stage;
        if let Some(reader @ None) = self.readers.get_mut(value) {
            *reader = Some(launches.device.clone());
        }
        *of_values.entry(value).or_insert_with(|| {
            transfers.push((self.ports[value].expect("made earlier"), self.port_count));
            self.port_count += 1;
            launches.bind(Binding::Read(self.port_count - 1))
        })
    }

    fn output(&mut self, stage: &mut Stage, value: usize) -> Result<usize, RunError> {
        if let Some(&binding) = stage.of_values.get(&value) {
            return Ok(binding);
        }
        let (bytes, launches) = (self.type_of(value).bytes(), &mut stage.launches);
        let binding = match self.ports[value] {
            Some(port) => {
                let binding = launches.bind(Binding::Write { port, bytes });
                self.export(stage, value, binding);
                binding
            }
            None => {
                let needed = self.sizes.size(&bytes)?;
                let slot = self.slots.take(&launches.device, bytes, needed);
                *stage.of_slots.entry(slot).or_insert_with(|| launches.bind(Binding::Slot(slot)))
            }
        };
        stage.of_values.insert(value, binding);
        Ok(binding)
    }

    fn export(&self, stage: &mut Stage, value: usize, binding: usize) {
        let (port, ty) = (self.ports[value].expect("it leaves its stage"), self.type_of(value));
        stage.launches.exports.push(Export { binding, port, ty: ty.clone() });
    }

    fn type_of(&self, value: usize) -> &'a Type {
        let Producer::Task { ty, .. } = &self.tasks.values[value] else {
            unreachable!("a task makes it")
        };
        ty
    }
}
