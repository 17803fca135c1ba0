//! x86-64, with AVX2 or AVX-512.
//!
//! A function with 64-bit lanes has half as many lanes, and its 32-bit vectors fill only the lower
//! half of their registers. Masks are vectors on both instruction sets.

#[macro_use]
mod emitter;
#[macro_use]
mod integer;
mod arithmetic;
mod call;
mod convert;
mod transfer;

use iced_x86::code_asm::*;
use iced_x86::{Code, Instruction};

pub(super) use self::emitter::Emitter;
use self::emitter::{
    CALLEE_SAVED, CONSTANTS, INTEGERS, INVOCATIONS, RESERVED, T0, T1, T2, WORKSPACE, slot,
    vector_registers, ymm,
};
use super::allocate::{Home, Homes, Registers};
use super::{Companions, InstructionSet};
use crate::machine::{Isa, Machine};
use crate::memory::LINE;
use crate::vector_ir::{Access, Address, Function, Op, Reg, Statement};

type Emitted<T = ()> = Result<T, IcedError>;

/// The stack holds the three tables, then the invocations, then a word that aligns it for calls.
const FRAME_BYTES: i32 = 40;

impl<'a> InstructionSet<'a> for Emitter<'a> {
    type Error = IcedError;
    /// Its top, and what comes after it.
    type Loop = [CodeLabel; 2];

    fn registers(isa: Isa) -> Registers {
        Registers {
            integers: (0..INTEGERS.len() as u8).collect(),
            vectors: vector_registers(isa).collect(),
            vector_bytes: LINE,
            reserved: RESERVED,
            is_immediate: |_| true,
            overwritten: |_| None,
        }
    }

    fn start(function: &'a Function, homes: Homes, machine: &Machine) -> Emitted<Self> {
        let mut asm = CodeAssembler::new(64)?;
        // The older encoding cannot name the upper 16 registers.
        asm.set_prefer_vex(machine.isa != Isa::Avx512);
        CALLEE_SAVED.into_iter().try_for_each(|register| asm.push(register))?;
        asm.sub(rsp, FRAME_BYTES)?;
        for table in [0, 8, 16] {
            asm.mov(rax, rdi + table)?;
            asm.mov(rsp + table, rax)?;
        }
        asm.mov(WORKSPACE, rsi)?;
        asm.mov(CONSTANTS, rdx)?;
        asm.mov(rsp + INVOCATIONS, rcx)?;
        let (constants, invocations, borrowed, detours) = Default::default();
        let Machine { isa, level, .. } = *machine;
        Ok(Self { asm, function, isa, level, homes, constants, invocations, borrowed, detours })
    }

    /// If `statement` and the `next` read the same value from memory, loads it once for both. The statements of
    /// an unrolled loop share their constants like this, and would otherwise wait on the load ports.
    fn look_ahead(&mut self, statement: &Statement, next: &Statement) -> Emitted {
        let Statement::Set(result, Op::Binary(..) | Op::Fma { .. } | Op::Select(..)) = *statement
        else {
            self.borrowed = None;
            return Ok(());
        };
        let (reads, next_reads) = (statement.reads(), next.reads());
        self.borrowed = self.borrowed.filter(|reg| reads.contains(reg) && *reg != result);
        let is_shared = |reg: &&Reg| {
            **reg != result
                && next_reads.contains(reg)
                && !matches!(self.homes.of(**reg), Home::Register(_))
        };
        if let (None, Some(&reg)) = (self.borrowed, reads.iter().find(is_shared)) {
            let from = self.source(reg);
            self.copy(T2, from)?;
            self.borrowed = Some(reg);
        }
        Ok(())
    }

    fn set_integer(&mut self, reg: Reg, op: Op) -> Emitted {
        self.compute_integer(reg, op)
    }

    fn set_vector(&mut self, reg: Reg, op: Op) -> Emitted {
        match self.homes.of(reg) {
            Home::Register(to) => self.compute_vector(reg, op, to),
            Home::Slot(at) => {
                self.compute_vector(reg, op, T0).and_then(|()| self.spill(slot(at), T0))
            }
            Home::Constant => unreachable!("a constant is not set"),
        }
    }

    fn store(&mut self, access: Access, value: Reg) -> Emitted {
        match self.can_store(&access) {
            true => self.store_lanes(&access, value),
            false => self.delegate(&Statement::Store(access, value), &access),
        }
    }

    fn prefetch(&mut self, address: Address, size: usize) -> Emitted {
        self.address(address, size).and_then(|address| self.asm.prefetcht1(address))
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
        self.asm.test(eax, (1 << self.function.lanes) - 1)?;
        self.asm.jz(after)?;
        let address = self.in_register(address, rax)?;
        self.fetch(rdx, code)?;
        self.asm.mov(dword_ptr(address), edx)?;
        self.place(&mut after)
    }

    fn open_loop(&mut self, counter: Reg, [start, end]: [Reg; 2]) -> Emitted<Self::Loop> {
        let (mut top, after) = (self.asm.create_label(), self.asm.create_label());
        let register = self.target(counter);
        self.fetch(register, start)?;
        self.put(counter, register)?;
        with_integer!(self, cmp register, end)?;
        self.asm.jge(after)?;
        self.place(&mut top)?;
        Ok([top, after])
    }

    fn close_loop(
        &mut self,
        [top, mut after]: Self::Loop,
        counter: Reg,
        end: Reg,
        by: i32,
    ) -> Emitted {
        let register = self.in_register(counter, rax)?;
        self.asm.add(register, by)?;
        self.put(counter, register)?;
        with_integer!(self, cmp register, end)?;
        self.asm.jl(top)?;
        self.place(&mut after)
    }

    fn finish(mut self) -> Emitted<(Vec<u8>, Companions)> {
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
        let (code, instructions) = (self.asm.assemble(0)?, self.asm.take_instructions());
        let line = |instruction: &Instruction| match instruction.code() {
            Code::Zero_bytes => format!("{:016X}h:\n", instruction.ip()),
            _ => format!("  {instruction}\n"),
        };
        let listing = Box::new(move || instructions.iter().map(line).collect());
        let constants = self.constants.into_iter().collect();
        Ok((code, Companions { constants, invocations: self.invocations, listing }))
    }
}
