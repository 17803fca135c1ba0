//! Finds where each register is read for the last time. Its buffer can then be used again.

use std::collections::BTreeSet;

use super::{Block, Control};

type Registers = BTreeSet<usize>;

/// Adds the releases to `steps`, after which only `results` are read.
pub(super) fn release(steps: &mut Vec<Control>, blocks: &[Block], results: &[usize]) {
    add_releases(steps, blocks, results.iter().copied().collect());
}

/// `live` is read after the steps.
fn add_releases(steps: &mut Vec<Control>, blocks: &[Block], mut live: Registers) {
    for mut step in std::mem::take(steps).into_iter().rev() {
        let [read, written] = uses(&step, blocks);
        let (kept, dead): (Registers, Registers) =
            read.union(&written).copied().partition(|own| live.contains(own));
        // The registers that must be filled when it begins.
        let needed = match &mut step {
            Control::If { branches, .. } => {
                branches.iter_mut().for_each(|own| add_releases(own, blocks, kept.clone()));
                &read - &written
            }
            Control::Repeat { body, .. } | Control::While { body, .. } => {
                let needed =
                    read.difference(&written).copied().chain(Control::carried(body)).collect();
                add_releases(body, blocks, &kept | &needed);
                needed
            }
            _ => read,
        };
        written.iter().for_each(|own| _ = live.remove(own));
        live.extend(needed);
        steps.extend((!dead.is_empty()).then(|| Control::Release(dead.into_iter().collect())));
        steps.push(step);
    }
    steps.reverse();
}

/// The registers that `step` and those within it read, and those that they write.
fn uses(step: &Control, blocks: &[Block]) -> [Registers; 2] {
    let [mut read, mut written]: [Registers; 2] = Default::default();
    for step in Control::all(std::slice::from_ref(step)) {
        match step {
            Control::Run(block) => {
                read.extend(&blocks[*block].inputs);
                written.extend(&blocks[*block].results);
            }
            Control::Pass { registers, .. } => {
                read.extend(registers.iter().map(|(from, _)| from));
                written.extend(registers.iter().map(|(_, to)| to));
            }
            Control::Bind { register, .. } | Control::If { condition: register, .. } => {
                read.insert(*register);
            }
            _ => {}
        }
    }
    [read, written]
}
