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
        let [read, written] = uses(std::slice::from_ref(&step), blocks);
        let outer = match step {
            Control::If { .. } | Control::Repeat { .. } | Control::While { .. } => {
                needed_from_outside(&step, blocks)
            }
            _ => read,
        };
        let dead = outer.iter().chain(&written).filter(|own| !live.contains(own));
        let dead: Registers = dead.copied().collect();
        match &mut step {
            Control::If { branches, .. } => {
                branches.iter_mut().for_each(|own| add_releases(own, blocks, live.clone()));
            }
            Control::Repeat { body, .. } | Control::While { body, .. } => {
                add_releases(body, blocks, &live | &outer);
            }
            _ => {}
        }
        live = &(&live - &written) | &outer;
        steps.extend((!dead.is_empty()).then(|| Control::Release(dead.into_iter().collect())));
        steps.push(step);
    }
    steps.reverse();
}

/// The registers that a conditional or a loop needs to be filled when it begins.
fn needed_from_outside(step: &Control, blocks: &[Block]) -> Registers {
    let [read, written] = uses(std::slice::from_ref(step), blocks);
    let mut needed = &read - &written;
    if let Control::Repeat { body, .. } | Control::While { body, .. } = step {
        needed.extend(Control::carried(body));
    }
    needed
}

/// The registers that `steps` and those within them read, and those that they write.
fn uses(steps: &[Control], blocks: &[Block]) -> [Registers; 2] {
    let [mut read, mut written]: [Registers; 2] = Default::default();
    for step in Control::all(steps) {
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
