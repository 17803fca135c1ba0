//! Which registers are needed, and for how long.

use super::{Class, Lanes, Reg, Routine, Step};

/// How many turns a loop is taken to make, for weighing the steps within it.
const TURNS: f32 = 8.0;

/// The steps over which a register must keep its value.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Life {
    pub(crate) reg: Reg,
    /// The step that first sets it.
    pub(crate) first: usize,
    /// The last step that needs it.
    pub(crate) last: usize,
    /// How often it is read or written, with inner loops counting for more.
    pub(crate) weight: f32,
}

/// Removes the steps whose results are never used.
pub(super) fn remove_dead(steps: &mut Vec<Step>, registers: usize) {
    let mut is_read = vec![false; registers];
    let is_needed = |step: &Step, is_read: &[bool]| match step {
        Step::Set(reg, _) => is_read[reg.index()],
        _ => true,
    };
    // An accumulator may be read before the step that updates it, so one pass is not always enough.
    let mut has_grown = true;
    while std::mem::take(&mut has_grown) {
        for step in steps.iter().rev() {
            if is_needed(step, &is_read) {
                for reg in step.reads() {
                    has_grown |= !std::mem::replace(&mut is_read[reg.index()], true);
                }
            }
        }
    }
    steps.retain(|step| is_needed(step, &is_read));
}

impl Routine {
    /// The life of each register that is used, in the order in which they begin.
    pub(crate) fn lives(&self) -> Vec<Life> {
        let ends = self.loop_ends();
        let (mut lives, mut positions) = (Vec::<Life>::new(), vec![None; self.registers.len()]);
        let mut open: Vec<usize> = Vec::new();
        for (at, step) in self.steps.iter().enumerate() {
            let weight = TURNS.powi(open.len() as i32);
            for reg in step.reads().into_iter().chain(step.writes()) {
                let position = *positions[reg.index()].get_or_insert_with(|| {
                    lives.push(Life { reg, first: at, last: at, weight: 0.0 });
                    lives.len() - 1
                });
                let life = &mut lives[position];
                // What is set before a loop and used within it is needed by every turn.
                let entered = open.iter().find(|&&start| start > life.first);
                life.last = life.last.max(entered.map_or(at, |&start| ends[start]));
                life.weight += weight;
            }
            match step {
                Step::Loop { .. } => open.push(at),
                Step::Repeat { .. } => _ = open.pop(),
                _ => {}
            }
        }
        lives
    }

    /// For each step that is a `Loop` or a `Repeat`, the position of the other.
    pub(crate) fn loop_ends(&self) -> Vec<usize> {
        let (mut partners, mut open) = (vec![0; self.steps.len()], Vec::new());
        for (at, step) in self.steps.iter().enumerate() {
            match step {
                Step::Loop { .. } => open.push(at),
                Step::Repeat { .. } => {
                    let start = open.pop().expect("loops nest");
                    (partners[start], partners[at]) = (at, start);
                }
                _ => {}
            }
        }
        partners
    }

    /// Whether it needs every lane of some 64-bit vector, and not only the first.
    pub(crate) fn has_wide_lanes(&self) -> bool {
        self.steps.iter().any(|step| match *step {
            Step::Set(reg, _) => self[reg].class == Class::Wide && !self[reg].is_uniform,
            Step::Store(access, _) => {
                access.dtype.size() == 8 && !matches!(access.lanes, Lanes::Strided { count: 1, .. })
            }
            _ => false,
        })
    }
}
