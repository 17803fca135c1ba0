//! The frame of a routine, its loops, and the other steps that branch.

use iced_x86::code_asm::*;

use super::Emitted;
use super::allocate::Home;
use super::emitter::{CONSTANTS, Emitter, T0, T1, WORKSPACE, slot, ymm};
use crate::routine::{Class, Reg, Step};

pub(super) const CALLEE_SAVED: [AsmRegister64; 6] = [rbx, rbp, r12, r13, r14, r15];
/// The stack holds the three tables, then the invocations, then a word that aligns it for calls.
const FRAME_BYTES: i32 = 40;
pub(super) const INVOCATIONS: i32 = 24;

impl Emitter<'_> {
    /// The code of the whole routine.
    pub(super) fn routine(&mut self) -> Emitted<Vec<u8>> {
        CALLEE_SAVED.into_iter().try_for_each(|register| self.asm.push(register))?;
        self.asm.sub(rsp, FRAME_BYTES)?;
        for table in [0, 8, 16] {
            self.asm.mov(rax, rdi + table)?;
            self.asm.mov(rsp + table, rax)?;
        }
        self.asm.mov(WORKSPACE, rsi)?;
        self.asm.mov(CONSTANTS, rdx)?;
        self.asm.mov(rsp + INVOCATIONS, rcx)?;
        let mut open_loops = Vec::new();
        let steps = &self.routine.steps;
        for (at, step) in steps.iter().enumerate() {
            self.borrow(step, steps.get(at + 1).unwrap_or(step))?;
            self.step(step, &mut open_loops)?;
        }
        if !self.detours.is_empty() {
            // Stores past the caches are not ordered with the others.
            self.asm.sfence()?;
        }
        self.asm.vzeroupper()?;
        self.asm.add(rsp, FRAME_BYTES)?;
        CALLEE_SAVED.into_iter().rev().try_for_each(|register| self.asm.pop(register))?;
        self.asm.ret()?;
        for ([mut unaligned, after], value) in std::mem::take(&mut self.detours) {
            self.place(&mut unaligned)?;
            self.spill(ptr(rax), value)?;
            self.asm.jmp(after)?;
        }
        self.asm.assemble(0)
    }

    fn step(&mut self, step: &Step, open_loops: &mut Vec<[CodeLabel; 2]>) -> Emitted {
        match *step {
            Step::Set(reg, op) => match (self.routine[reg].class, self.homes.of(reg)) {
                (_, Home::Constant) => Ok(()),
                (Class::Integer, _) => self.set_integer(reg, op),
                (_, Home::Register(to)) => self.set_vector(step, to),
                (_, Home::Slot(offset)) => {
                    self.set_vector(step, T0).and_then(|()| self.spill(slot(offset), T0))
                }
            },
            Step::Store(access, value) if self.can_store(&access) => self.store(&access, value),
            Step::Store(access, _) => self.delegate(step, &access),
            Step::Prefetch(address, size) => {
                self.address(address, size).and_then(|address| self.asm.prefetcht1(address))
            }
            Step::Report { failed, address, code } => self.report(failed, address, code),
            Step::Loop { counter, start, end } => {
                let (mut top, after) = (self.asm.create_label(), self.asm.create_label());
                let register = self.target(counter);
                self.fetch(register, start)?;
                self.put(counter, register)?;
                with_integer!(self, cmp register, end)?;
                self.asm.jge(after)?;
                self.place(&mut top)?;
                open_loops.push([top, after]);
                Ok(())
            }
            Step::Repeat { counter, end, step } => {
                let [top, mut after] = open_loops.pop().expect("loops nest");
                let register = self.in_register(counter, rax)?;
                self.asm.add(register, step)?;
                self.put(counter, register)?;
                with_integer!(self, cmp register, end)?;
                self.asm.jl(top)?;
                self.place(&mut after)
            }
        }
    }

    /// An instruction can bear only one label, so each gets an empty one of its own.
    fn place(&mut self, label: &mut CodeLabel) -> Emitted {
        self.asm.set_label(label)?;
        self.asm.zero_bytes()
    }

    /// Stores a whole register past the caches, which can be done only at an aligned address.
    pub(super) fn stream(&mut self, to: AsmMemoryOperand, value: u8) -> Emitted {
        let (unaligned, mut after) = (self.asm.create_label(), self.asm.create_label());
        self.asm.lea(rax, to)?;
        self.asm.test(al, 4 * self.isa.lanes() as i32 - 1)?;
        self.asm.jnz(unaligned)?;
        sized!(self, |full, _| self.asm.vmovntps(ptr(rax), full(value)))?;
        self.place(&mut after)?;
        self.detours.push(([unaligned, after], value));
        Ok(())
    }

    fn report(&mut self, failed: Reg, address: Reg, code: Reg) -> Emitted {
        if self.has_avx512() {
            self.load_k1(failed)?;
            self.asm.kmovw(eax, k1)?;
        } else {
            let failed = self.held(failed, T1)?;
            self.asm.vmovmskps(eax, ymm(failed))?;
        }
        let mut after = self.asm.create_label();
        self.asm.test(eax, (1 << self.routine.lanes) - 1)?;
        self.asm.jz(after)?;
        let address = self.in_register(address, rax)?;
        self.fetch(rdx, code)?;
        self.asm.mov(dword_ptr(address), edx)?;
        self.place(&mut after)
    }
}
