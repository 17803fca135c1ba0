//! Which registers are needed, and for how long.

use super::{Class, Function, Lanes, Reg, Statement};

/// How many turns a loop is taken to make, for weighing the statements within it.
const TURNS: f32 = 8.0;

/// The statements over which a register must keep its value.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Life {
    pub(crate) reg: Reg,
    /// The statement that first sets it.
    pub(crate) first: usize,
    /// The last statement that needs it.
    pub(crate) last: usize,
    /// How often it is read or written, with inner loops counting for more.
    pub(crate) weight: f32,
}

/// Removes the statements whose results are never used.
pub(super) fn remove_dead(statements: &mut Vec<Statement>, registers: usize) {
    let mut is_read = vec![false; registers];
    let is_needed = |statement: &Statement, is_read: &[bool]| match statement {
        Statement::Set(reg, _) => is_read[reg.index()],
        _ => true,
    };
    // An accumulator may be read before the statement that updates it, so one pass is not always enough.
    let mut has_grown = true;
    while std::mem::take(&mut has_grown) {
        for statement in statements.iter().rev() {
            if is_needed(statement, &is_read) {
                for reg in statement.reads() {
                    has_grown |= !std::mem::replace(&mut is_read[reg.index()], true);
                }
            }
        }
    }
    statements.retain(|statement| is_needed(statement, &is_read));
}

impl Function {
    /// The life of each register that is used, in the order in which they begin.
    pub(crate) fn lives(&self) -> Vec<Life> {
        let ends = self.loop_ends();
        let (mut lives, mut positions) = (Vec::<Life>::new(), vec![None; self.registers.len()]);
        let mut open: Vec<usize> = Vec::new();
        for (at, statement) in self.statements.iter().enumerate() {
            let weight = TURNS.powi(open.len() as i32);
            for reg in statement.reads().into_iter().chain(statement.writes()) {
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
            match statement {
                Statement::Loop { .. } => open.push(at),
                Statement::Repeat { .. } => _ = open.pop(),
                _ => {}
            }
        }
        lives
    }

    /// For each statement that is a `Loop` or a `Repeat`, the position of the other.
    pub(crate) fn loop_ends(&self) -> Vec<usize> {
        let (mut partners, mut open) = (vec![0; self.statements.len()], Vec::new());
        for (at, statement) in self.statements.iter().enumerate() {
            match statement {
                Statement::Loop { .. } => open.push(at),
                Statement::Repeat { .. } => {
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
        self.statements.iter().any(|statement| match *statement {
            Statement::Set(reg, _) => self[reg].class == Class::Wide && !self[reg].is_uniform,
            Statement::Store(access, _) => {
                access.dtype.size() == 8 && !matches!(access.lanes, Lanes::Strided { count: 1, .. })
            }
            _ => false,
        })
    }
}
