//! An order of tasks that keeps fewer values alive.
//!
//! Tasks stay as they come, with two exceptions. One that makes little of much, as the gradient of a
//! weight does, runs as soon as it can. One that reads nothing that was computed runs as late as it can.

use pleach_graph::{GraphError, Sizes};

use crate::tasks::Tasks;

/// A task makes little of much if it reads this many times what it leaves to be kept.
const SHRINKAGE: u64 = 4;

impl Tasks {
    /// The same tasks in that order, if it takes less memory and they are all on one device.
    pub fn tidied(self, sizes: &Sizes) -> Result<Self, GraphError> {
        if self.stages().len() != 1 {
            return Ok(self);
        }
        let tidied = self.arranged(&self.thrifty_order(&self.working_bytes(sizes)?));
        Ok(if tidied.peak_bytes(sizes)? < self.peak_bytes(sizes)? { tidied } else { self })
    }

    fn thrifty_order(&self, bytes: &[u64]) -> Vec<usize> {
        let count = self.list.len();
        let is_source = Vec::from_iter((0..count).map(|task| self.sources(task).next().is_none()));
        let (mut readers, mut awaited) = (vec![Vec::new(); count], vec![0_usize; count]);
        for (task, awaited) in awaited.iter_mut().enumerate() {
            for source in self.sources(task).filter(|&source| !is_source[source]) {
                readers[source].push(task);
                *awaited += 1;
            }
        }
        let shrinks = |task: usize| {
            let (inputs, outputs) = (&self.list[task].inputs, self.list[task].outputs.clone());
            let read: u64 = inputs.iter().map(|&value| bytes[value]).sum();
            SHRINKAGE * bytes[outputs].iter().sum::<u64>() <= read
        };
        let (mut order, mut is_placed) = (Vec::new(), vec![false; count]);
        let [sources, others] = [true, false].map(|wanted| {
            Vec::from_iter((0..count).rev().filter(|&task| is_source[task] == wanted))
        });
        let mut pending = [sources, others].concat();
        while let Some(task) = pending.pop() {
            for next in self.sources(task).chain([task]) {
                if !std::mem::replace(&mut is_placed[next], true) {
                    order.push(next);
                    for &reader in &readers[next] {
                        awaited[reader] -= 1;
                        pending.extend((awaited[reader] == 0 && shrinks(reader)).then_some(reader));
                    }
                }
            }
        }
        order
    }
}
