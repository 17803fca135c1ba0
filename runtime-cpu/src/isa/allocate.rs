//! Register allocation. A value has one home for its whole life, so loops need no fix-ups.
//!
//! Values are first admitted to registers, those used most densely first, for as long as no statement
//! needs more than there are. The admitted lives are intervals, so one scan then colours them all.
//! The rest live in memory, in slots of the workspace.

use crate::vector_ir::{Class, Function, Life, Op, Reg, Statement};

/// Where a value lives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Home {
    Register(u8),
    /// At this offset in the workspace.
    Slot(usize),
    /// Nowhere: it is a constant, which each reader spells out.
    Constant,
}

#[derive(Clone)]
pub(super) struct Homes {
    homes: Vec<Home>,
    pub(super) workspace: usize,
}

/// The machine's registers that values may have, those to take first at the end.
pub(super) struct Registers {
    pub(super) integers: Vec<u8>,
    pub(super) vectors: Vec<u8>,
    /// The size of a vector's slot.
    pub(super) vector_bytes: usize,
    /// The bytes at the start of the workspace that no value may have.
    pub(super) reserved: usize,
    /// Whether instructions take a number as it is, so that it needs no register.
    pub(super) is_immediate: fn(i64) -> bool,
    /// The operand whose register an op's instruction must overwrite with the result, if any.
    pub(super) overwritten: fn(&Op) -> Option<Reg>,
}

impl Homes {
    pub(super) fn assign(function: &Function, registers: &Registers) -> Self {
        let mut homes = Self {
            homes: vec![Home::Constant; function.registers.len()],
            workspace: registers.reserved,
        };
        let lives = function.lives().into_iter();
        let (mut integers, mut vectors): (Vec<_>, Vec<_>) =
            lives.partition(|life| function[life.reg].class == Class::Integer);
        let is_immediate = |bits| (registers.is_immediate)(bits as i64);
        integers.retain(|life| !function[life.reg].constant.is_some_and(is_immediate));
        let overwritten = |at: usize| match &function.statements[at] {
            Statement::Set(_, op) => (registers.overwritten)(op),
            _ => None,
        };
        // If the result took the register of any other operand, that would have to be moved aside.
        for life in &mut vectors {
            life.last += usize::from(overwritten(life.last).is_some_and(|reg| reg != life.reg));
        }
        homes.place(function, &vectors, &registers.vectors, registers.vector_bytes, overwritten);
        homes.place(function, &integers, &registers.integers, size_of::<i64>(), |_| None);
        homes
    }

    pub(super) fn of(&self, reg: Reg) -> Home {
        self.homes[reg.index()]
    }

    /// The result of each statement takes the home of its `preferred` operand, if that is free.
    fn place(
        &mut self,
        function: &Function,
        lives: &[Life],
        registers: &[u8],
        bytes: usize,
        preferred: impl Fn(usize) -> Option<Reg>,
    ) {
        let is_admitted = admit(function, lives, registers.len());
        // Each home, and the statement from which it is free. A result may take that of its operand.
        let mut in_registers: Vec<(Home, usize)> =
            registers.iter().map(|&n| (Home::Register(n), 0)).collect();
        let mut in_slots: Vec<(Home, usize)> = Vec::new();
        for (life, is_admitted) in lives.iter().zip(is_admitted) {
            if !is_admitted && function[life.reg].constant.is_some() {
                continue;
            }
            if !is_admitted && in_slots.iter().all(|&(_, free)| free > life.first) {
                in_slots.push((Home::Slot(self.workspace), 0));
                self.workspace += bytes;
            }
            let places = if is_admitted { &mut in_registers } else { &mut in_slots };
            // The latest to come free is an operand's, which spares destructive instructions a move.
            let free = places.iter_mut().filter(|(_, free)| *free <= life.first);
            let preferred = preferred(life.first).map(|reg| self.of(reg));
            let best = free.max_by_key(|(home, free)| (Some(*home) == preferred, *free));
            let (home, free) = best.expect("admission left room");
            (self.homes[life.reg.index()], *free) = (*home, end(life));
        }
    }
}

/// The first statement whose result can take over the home.
fn end(life: &Life) -> usize {
    life.last.max(life.first + 1)
}

fn admit(function: &Function, lives: &[Life], registers: usize) -> Vec<bool> {
    let worth = |life: &Life| {
        let gain = match function.statements[life.first] {
            Statement::Set(_, Op::Constant(..)) => 0.5,
            // In memory, each turn of a loop would wait for the last one's store.
            Statement::Set(_, Op::Copy(_)) | Statement::Loop { .. } => 16.0,
            _ => 1.0,
        };
        gain * life.weight / (end(life) - life.first) as f32
    };
    let mut order: Vec<(f32, usize)> = lives.iter().map(worth).zip(0..).collect();
    order.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (mut pressure, mut is_admitted) =
        (vec![0_u8; function.statements.len()], vec![false; lives.len()]);
    for (_, position) in order {
        let during = &mut pressure[lives[position].first..end(&lives[position])];
        if during.iter().all(|&taken| usize::from(taken) < registers) {
            during.iter_mut().for_each(|taken| *taken += 1);
            is_admitted[position] = true;
        }
    }
    is_admitted
}
