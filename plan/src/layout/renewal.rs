//! *Renewals*: state whose every element is computed from its own old value, as an optimiser's is.
//!
//! One can be written in place, but not undone. So renewals wait for every task that can fail on its
//! inputs or is on another device, and the run looks at its flags before the first.

use std::sync::Arc;

use pleach_graph::{GraphError, Sizes};
use pleach_kernel::Compiled;
use rustc_hash::FxHashMap;

use super::failures::may_fail_first;
use crate::tasks::{Task, Tasks};

/// Smaller state takes turns between two buffers at no cost.
const LEAST_BYTES: u64 = 16 << 10;

/// A GPU is waited for before the first renewal, if the run has indices. Only a long run repays that.
const LEAST_NS_FOR_A_WAIT: f64 = 1e6;

/// A task that renews some state.
pub(super) struct Renewal {
    /// Its kernel, made to work in place.
    pub(super) compiled: Arc<dyn Compiled>,
    /// Each state, and its next value.
    pub(super) states: Vec<(usize, usize)>,
}

/// A state, its next value, and the task that makes that.
struct Update {
    state: usize,
    next: usize,
    task: usize,
}

/// By task.
pub(super) type Renewals = FxHashMap<usize, Renewal>;

/// `tasks` in an order in which they can renew state in place, if they have any and that saves memory.
pub(super) fn with_renewals(
    tasks: &Tasks,
    sizes: &Sizes,
) -> Result<Option<(Tasks, Renewals)>, GraphError> {
    let (list, bytes) = (&tasks.list, tasks.bytes(sizes)?);
    let mut updates = Vec::from_iter(tasks.updates().filter_map(|(state, next)| {
        let update = Update { state, next, task: tasks.producer(next)? };
        (bytes[next] >= LEAST_BYTES && update.pair(tasks).is_some()).then_some(update)
    }));
    let Some(largest) = updates.iter().max_by_key(|own| bytes[own.next]) else { return Ok(None) };
    let home = &list[largest.task].kernel.device;
    let is_away = |task: &Task| task.kernel.is_host_call() || task.kernel.device != *home;

    let may_fail = may_fail_first(tasks);
    let waits = may_fail.contains(&true) && !home.is_cpu();
    if waits && list.iter().map(|task| task.kernel.expected_ns).sum::<f64>() < LEAST_NS_FOR_A_WAIT {
        return Ok(None);
    }
    let mut is_early =
        Vec::from_iter(list.iter().zip(may_fail).map(|(task, may)| may || is_away(task)));
    for task in (0..list.len()).rev() {
        tasks.sources(task).for_each(|source| is_early[source] |= is_early[task]);
    }
    // What is read elsewhere may share the state's buffer.
    let readers = tasks.readers();
    let stays = |state: usize| !readers[state].iter().any(|&reader| is_away(&list[reader]));
    updates.retain(|own| !is_early[own.task] && stays(own.state));

    let arranged = delayed(tasks, &updates, &is_early);
    let readers = arranged.readers();
    updates.retain_mut(|own| {
        own.task = arranged.producer(own.next).expect("it had one before");
        readers[own.state].last() == Some(&own.task)
    });
    let saved: u64 = updates.iter().map(|own| bytes[own.next]).sum();
    if arranged.peak_bytes(sizes)? >= tasks.peak_bytes(sizes)? + saved {
        return Ok(None);
    }
    let renewals = compile(&arranged, updates);
    Ok((!renewals.is_empty()).then_some((arranged, renewals)))
}

/// `tasks` with the early ones first. Each of `updates` is put off until the other readers of its state
/// have run, and no longer: what it reads stays in memory meanwhile.
fn delayed(tasks: &Tasks, updates: &[Update], is_early: &[bool]) -> Tasks {
    let (readers, mut awaited) = (tasks.readers(), vec![Vec::new(); tasks.list.len()]);
    for own in updates {
        let others = readers[own.state].iter().copied().filter(|&reader| reader != own.task);
        awaited[own.task].extend(others);
    }
    // By task: the one whose turn it follows, and by how many steps.
    let mut turns = Vec::from_iter((0..tasks.list.len()).map(|task| (task, 0)));
    for (task, awaited) in awaited.into_iter().enumerate() {
        for earlier in tasks.sources(task).chain(awaited) {
            turns[task] = turns[task].max((turns[earlier].0, turns[earlier].1 + 1));
        }
    }
    let mut order = Vec::from_iter(0..tasks.list.len());
    order.sort_by_key(|&task| (!is_early[task], turns[task]));
    tasks.arranged(&order)
}

fn compile(tasks: &Tasks, mut updates: Vec<Update>) -> Renewals {
    updates.sort_by_key(|own| own.next);
    let mut known = FxHashMap::default();
    let renewal = |updates: &[Update]| {
        let task = updates[0].task;
        let plain = tasks.list[task].kernel.compiled.as_ref()?;
        let pairs: Vec<_> = updates.iter().filter_map(|own| own.pair(tasks)).collect();
        let compiled = known
            .entry((Arc::as_ptr(plain).addr(), pairs))
            .or_insert_with_key(|(_, pairs)| plain.in_place(pairs));
        let states = updates.iter().map(|own| (own.state, own.next)).collect();
        Some((task, Renewal { compiled: compiled.clone()?, states }))
    };
    updates.chunk_by(|a, b| a.task == b.task).filter_map(renewal).collect()
}

impl Update {
    /// The input and the output of its kernel, if those can be the buffer of the state.
    fn pair(&self, tasks: &Tasks) -> Option<[usize; 2]> {
        let Task { kernel, inputs, outputs, .. } = &tasks.list[self.task];
        let (generated, output) = (kernel.signature.generated().ok()?, self.next - outputs.start);
        let reads = kernel.wiring.inputs.iter().enumerate();
        let reads = reads.filter(|(_, input)| inputs[**input] == self.state);
        let [(input, _)] = Vec::from_iter(reads)[..] else { return None };
        let is_own = !tasks.results.contains(&self.state)
            && tasks.updates().filter(|own| own.1 == self.next).count() == 1;
        (is_own && generated.kernel.may_overwrite(input, output)).then_some([input, output])
    }
}
