//! *Renewals*: state whose every element is computed from its own old value, as an optimiser's is.
//!
//! One can be written in place, but not undone. So renewals go last, after every task that can fail on
//! its inputs, and the run looks at its flag before the first.

use std::sync::Arc;

use pleach_graph::{GraphError, Sizes};
use pleach_kernel::Compiled;
use rustc_hash::FxHashMap;

use crate::tasks::Tasks;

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

/// By task.
pub(super) type Renewals = FxHashMap<usize, Renewal>;

/// `tasks` with their renewals last, if they have any and that saves memory.
pub(super) fn renewals_last(
    tasks: &Tasks,
    sizes: &Sizes,
) -> Result<Option<(Tasks, Renewals)>, GraphError> {
    let (list, bytes) = (&tasks.list, tasks.bytes(sizes)?);
    let mut leads_to_failure = Vec::from_iter(list.iter().map(|task| task.kernel.may_fail()));
    let waits = leads_to_failure.contains(&true) && !list[0].kernel.device.is_cpu();
    let is_brief =
        list.iter().map(|task| task.kernel.expected_ns).sum::<f64>() < LEAST_NS_FOR_A_WAIT;
    if tasks.stages().len() != 1 || (waits && is_brief) {
        return Ok(None);
    }
    for task in (0..list.len()).rev() {
        tasks.sources(task).for_each(|source| leads_to_failure[source] |= leads_to_failure[task]);
    }
    let mut updates = Vec::from_iter(tasks.updates().filter(|&(state, next)| {
        tasks.producer(next).is_some_and(|task| !leads_to_failure[task])
            && bytes[next] >= LEAST_BYTES
            && pair(tasks, state, next).is_some()
    }));
    let mut is_late = vec![false; list.len()];
    updates
        .iter()
        .flat_map(|&(_, next)| tasks.producer(next))
        .for_each(|task| is_late[task] = true);
    (0..list.len())
        .for_each(|task| is_late[task] |= tasks.sources(task).any(|source| is_late[source]));
    let mut order = Vec::from_iter(0..list.len());
    order.sort_by_key(|&task| is_late[task]);
    let arranged = tasks.arranged(&order);

    let mut last_reader = vec![None; tasks.inputs];
    for (position, task) in arranged.list.iter().enumerate() {
        task.inputs
            .iter()
            .filter(|&&value| value < tasks.inputs)
            .for_each(|&input| last_reader[input] = Some(position));
    }
    updates.retain(|&(state, next)| last_reader[state] == arranged.producer(next));
    let saved: u64 = updates.iter().map(|&(_, next)| bytes[next]).sum();
    if arranged.peak_bytes(sizes)? >= tasks.peak_bytes(sizes)? + saved {
        return Ok(None);
    }
    let renewals = compile(&arranged, updates);
    Ok((!renewals.is_empty()).then_some((arranged, renewals)))
}

fn compile(tasks: &Tasks, mut updates: Vec<(usize, usize)>) -> Renewals {
    updates.sort_by_key(|&(_, next)| next);
    let mut known = FxHashMap::default();
    let by_task = updates.chunk_by(|a, b| tasks.producer(a.1) == tasks.producer(b.1));
    let renewal = |states: &[(usize, usize)]| {
        let task = tasks.producer(states[0].1)?;
        let plain = tasks.list[task].kernel.compiled.as_ref()?;
        let pairs: Vec<_> =
            states.iter().filter_map(|&(state, next)| pair(tasks, state, next)).collect();
        let compiled = known
            .entry((Arc::as_ptr(plain).addr(), pairs))
            .or_insert_with_key(|(_, pairs)| plain.in_place(pairs));
        Some((task, Renewal { compiled: compiled.clone()?, states: states.to_vec() }))
    };
    by_task.filter_map(renewal).collect()
}

/// The input and the output of the kernel that makes `next`, if those can be the buffer of `state`.
fn pair(tasks: &Tasks, state: usize, next: usize) -> Option<[usize; 2]> {
    let task = &tasks.list[tasks.producer(next)?];
    let (kernel, output) =
        (&task.kernel.signature.generated().ok()?.kernel, next - task.outputs.start);
    let reads = task
        .kernel
        .wiring
        .inputs
        .iter()
        .enumerate()
        .filter(|(_, input)| task.inputs[**input] == state);
    let [(input, _)] = Vec::from_iter(reads)[..] else { return None };
    let is_own =
        !tasks.results.contains(&state) && tasks.updates().filter(|own| own.1 == next).count() == 1;
    (is_own && kernel.may_overwrite(input, output)).then_some([input, output])
}
