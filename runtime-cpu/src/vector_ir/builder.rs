//! Writing a function. An op lands outside every loop that it does not vary with, and only once.

use pleach_kernel::Ty;
use rustc_hash::FxHashMap;

use super::{Class, Function, Lanes, Linear, Op, Reg, Register, Statement, Target, liveness};

/// A vector register, and how its lanes are read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Vector {
    pub(crate) reg: Reg,
    pub(crate) ty: Ty,
}

pub(crate) struct Builder {
    pub(crate) target: Target,
    registers: Vec<Register>,
    /// The top level, then each open loop.
    scopes: Vec<Scope>,
    /// The integer that each [mask](Self::mask) repeats.
    pub(super) conditions: FxHashMap<Reg, Linear>,
}

#[derive(Default)]
struct Scope {
    statements: Vec<Statement>,
    known: FxHashMap<Op, Reg>,
}

/// A loop that has been opened and must be closed.
#[must_use]
pub(crate) struct OpenLoop {
    pub(crate) counter: Reg,
    start: Reg,
    end: Reg,
    step: i32,
}

impl Builder {
    pub(crate) fn new(target: Target) -> Self {
        let (scopes, conditions) = (vec![Scope::default()], FxHashMap::default());
        Self { target, registers: Vec::new(), scopes, conditions }
    }

    pub(crate) fn finish(mut self) -> Function {
        let mut statements = self.scopes.swap_remove(0).statements;
        liveness::remove_dead(&mut statements, self.registers.len());
        Function { lanes: self.target.lanes, registers: self.registers, statements }
    }

    /// How many loops are open.
    pub(super) fn depth(&self) -> usize {
        self.scopes.len() - 1
    }

    pub(super) fn depth_of(&self, reg: Reg) -> usize {
        self.registers[reg.index()].depth
    }

    pub(crate) fn is_uniform(&self, vector: Vector) -> bool {
        self.registers[vector.reg.index()].is_uniform
    }

    pub(crate) fn as_constant(&self, reg: Reg) -> Option<u64> {
        self.registers[reg.index()].constant
    }

    pub(super) fn register(&mut self, class: Class, is_uniform: bool, depth: usize) -> Reg {
        self.registers.push(Register { class, is_uniform, constant: None, depth });
        Reg(self.registers.len() as u32 - 1)
    }

    /// The result of `op`, which depends only on its operands.
    pub(crate) fn pure(&mut self, class: Class, op: Op) -> Reg {
        let depth = self.deepest(&op.reads());
        if let Some(&reg) = self.scopes[depth].known.get(&op) {
            return reg;
        }
        let reg = self.define(class, op, depth);
        self.scopes[depth].known.insert(op, reg);
        reg
    }

    /// The result of `op` here and now, for an op that reads something that changes.
    pub(crate) fn pinned(&mut self, class: Class, op: Op) -> Reg {
        self.define(class, op, self.depth())
    }

    fn define(&mut self, class: Class, op: Op, depth: usize) -> Reg {
        let is_uniform = match op {
            Op::LaneNumbers | Op::Prefix(..) | Op::LoadQuads { .. } => false,
            Op::Blend { a, b, .. } if a != b => false,
            Op::Load(access) => matches!(access.lanes, Lanes::Strided { stride: 0, .. }),
            _ => op.reads().iter().all(|reg| self.registers[reg.index()].is_uniform),
        };
        let reg = self.register(class, is_uniform, depth);
        self.registers[reg.index()].constant = match op {
            Op::Number(number) => Some(number as u64),
            Op::Constant(_, bits) => Some(bits),
            _ => None,
        };
        self.push_at(depth, Statement::Set(reg, op));
        reg
    }

    /// Records that the lanes of `vector` are equal, for a reason that its op does not show.
    pub(crate) fn assume_uniform(&mut self, vector: Vector) {
        self.registers[vector.reg.index()].is_uniform = true;
    }

    fn deepest(&self, regs: &[Reg]) -> usize {
        regs.iter().map(|&reg| self.depth_of(reg)).max().unwrap_or(0)
    }

    /// Adds `statement` to the innermost open loop.
    pub(crate) fn push(&mut self, statement: Statement) {
        self.push_at(self.depth(), statement);
    }

    /// Adds `statement` outside the loops that it does not vary with.
    pub(crate) fn push_hoisted(&mut self, statement: Statement) {
        self.push_at(self.deepest(&statement.reads()), statement);
    }

    /// Adds `statement` just before the open loop, if there is one, that is within `depth` others.
    pub(super) fn push_at(&mut self, depth: usize, statement: Statement) {
        self.scopes[depth].statements.push(statement);
    }

    pub(crate) fn open(&mut self, start: &Linear, end: &Linear, step: usize) -> OpenLoop {
        let (start, end) = (self.materialise(start), self.materialise(end));
        self.scopes.push(Scope::default());
        let counter = self.register(Class::Integer, true, self.depth());
        OpenLoop { counter, start, end, step: step as i32 }
    }

    pub(crate) fn close(&mut self, OpenLoop { counter, start, end, step }: OpenLoop) {
        let body = self.scopes.pop().expect("an open loop has a scope").statements;
        self.push(Statement::Loop { counter, start, end });
        body.into_iter().for_each(|statement| self.push(statement));
        self.push(Statement::Repeat { counter, end, step });
    }
}
