//! Fitting tasks into a limit on memory, by dropping values and computing them again.
//!
//! The run is played through beforehand. When a task's outputs do not fit, the value goes that saves
//! the most bytes for the longest, for the least time that it takes to get it back. A value that is
//! needed and gone is computed again, with whatever that needs in turn.

use pleach_graph::{GraphError, Sizes};
use rustc_hash::FxHashSet;

use crate::tasks::Tasks;

/// Past this many launches for each task, the limit counts as out of reach.
const MAX_REPEATS: usize = 8;

/// How many values that are gone are looked at to weigh one that is not.
const MAX_NEIGHBOURS: usize = 64;

/// The least that a launch is taken to cost, in nanoseconds.
const LAUNCH_NS: f64 = 1e3;

struct Rehearsal<'a> {
    tasks: &'a Tasks,
    limit: u64,
    /// By value. It is 0 for those that are always there: inputs, constants and results.
    bytes: Vec<u64>,
    /// By value: the tasks that read it, in order.
    readers: Vec<Vec<usize>>,
    /// The values that are in memory, and their bytes together.
    held: FxHashSet<usize>,
    total: u64,
    /// The first task that has not run yet.
    now: usize,
    order: Vec<usize>,
}

impl Tasks {
    /// The same results, with at most `limit` bytes of other values alive at once, if that can be had.
    pub fn within(&self, limit: u64, sizes: &Sizes) -> Result<Option<Self>, GraphError> {
        let (bytes, readers) = (self.working_bytes(sizes)?, self.readers());
        let (held, total, now, order) = Default::default();
        let mut rehearsal =
            Rehearsal { tasks: self, limit, bytes, readers, held, total, now, order };
        let fits = (0..self.list.len()).all(|task| rehearsal.reach(task).is_some());
        Ok(fits.then(|| self.arranged(&rehearsal.order)))
    }
}

impl Rehearsal<'_> {
    /// Runs the task at `position`, after those that bring back its inputs.
    fn reach(&mut self, position: usize) -> Option<()> {
        let (tasks, mut pending) = (self.tasks, vec![position]);
        self.now = position;
        while let Some(&task) = pending.last() {
            if self.order.len() > MAX_REPEATS * tasks.list.len() {
                return None;
            }
            if let Some(&gone) = tasks.list[task].inputs.iter().find(|&&value| self.is_gone(value))
            {
                pending.push(tasks.producer(gone)?);
                continue;
            }
            for output in tasks.list[task].outputs.clone().filter(|&output| self.bytes[output] > 0)
            {
                self.total += if self.held.insert(output) { self.bytes[output] } else { 0 };
            }
            self.make_room(&pending)?;
            self.order.extend(pending.pop());
        }
        Some(())
    }

    /// Drops values that none of the `pending` tasks uses, until the rest fit.
    fn make_room(&mut self, pending: &[usize]) -> Option<()> {
        let pending = || pending.iter().map(|&task| &self.tasks.list[task]);
        let is_free = |value: &usize| {
            !pending().any(|task| task.inputs.contains(value) || task.outputs.contains(value))
        };
        while self.total > self.limit {
            let losses =
                self.held.iter().copied().filter(is_free).map(|value| (self.loss(value), value));
            let (_, value) =
                losses.filter(|(loss, _)| loss.is_finite()).min_by(|a, b| a.0.total_cmp(&b.0))?;
            self.held.remove(&value);
            self.total -= self.bytes[value];
        }
        Some(())
    }

    /// What dropping `value` costs in time, for each byte and task that it frees.
    fn loss(&self, value: usize) -> f64 {
        let next_read = |value: usize| self.readers[value].iter().find(|&&task| task >= self.now);
        let computed_from = |value: usize| {
            let earlier = self.readers[value].iter().filter(|&&task| task < self.now);
            Vec::from_iter(earlier.flat_map(|&task| self.tasks.list[task].outputs.clone()))
        };
        let dependents = self.with_gone(value, computed_from);
        let Some(needed) = dependents.iter().filter_map(|&value| next_read(value)).min() else {
            return 0.0;
        };
        let task =
            |value: usize| &self.tasks.list[self.tasks.producer(value).expect("it has bytes")];
        let cost = |&value: &usize| match &task(value).kernel {
            kernel if kernel.is_host_call() => f64::INFINITY,
            kernel => kernel.expected_ns + LAUNCH_NS,
        };
        let sources = self.with_gone(value, |value| task(value).inputs.clone());
        let time: f64 = sources.iter().chain(&dependents[1..]).map(cost).sum();
        time / (self.bytes[value] as f64 * (needed - self.now + 1) as f64)
    }

    /// `value`, and the values that are gone and that `neighbours` leads to.
    fn with_gone(&self, value: usize, neighbours: impl Fn(usize) -> Vec<usize>) -> Vec<usize> {
        let (mut found, mut next) = (vec![value], 0);
        while next < found.len().min(MAX_NEIGHBOURS) {
            for other in neighbours(found[next]) {
                if self.is_gone(other) && !found.contains(&other) {
                    found.push(other);
                }
            }
            next += 1;
        }
        found
    }

    fn is_gone(&self, value: usize) -> bool {
        self.bytes[value] > 0 && !self.held.contains(&value)
    }
}
