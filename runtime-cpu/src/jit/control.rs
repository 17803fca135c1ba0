//! The frame of a routine, its loops, its integers, and calls of the evaluator.

use iced_x86::code_asm::*;

use super::Emitted;
use super::allocate::Home;
use super::emitter::{
    CONSTANTS, Emitter, INTEGERS, SAVED_INTEGERS, SAVED_VECTORS, T0, T1, WORKSPACE, exchange, slot,
    xmm, ymm,
};
use crate::evaluator::Invocation;
use crate::memory::LINE;
use crate::routine::{Address, Class, IntegerOp, Op, Reg, Step};

const CALLEE_SAVED: [AsmRegister64; 6] = [rbx, rbp, r12, r13, r14, r15];
/// The stack holds the three tables, then the invocations, then a word that aligns it for calls.
const FRAME_BYTES: i32 = 40;
const INVOCATIONS: i32 = 24;

/// Where an instruction finds an integer.
#[derive(Clone, Copy, PartialEq)]
enum Integer {
    Register(AsmRegister64),
    Memory(AsmMemoryOperand),
}

/// Evaluates `$body` with `$operand` as the register or memory that holds `$reg`.
macro_rules! integer {
    ($emitter:expr, $reg:expr, |$operand:ident| $body:expr) => {
        match $emitter.integer($reg) {
            Integer::Register($operand) => $body,
            Integer::Memory($operand) => $body,
        }
    };
}

/// Emits `$mnemonic $to, $reg`, with an immediate if `$reg` is a small number.
macro_rules! with_integer {
    ($emitter:expr, $mnemonic:ident $to:expr, $reg:expr) => {
        match $emitter.immediate($reg) {
            Some(number) => $emitter.asm.$mnemonic($to, number),
            None => integer!($emitter, $reg, |operand| $emitter.asm.$mnemonic($to, operand)),
        }
    };
}

/// # Safety
/// That of [`Invocation::call`].
unsafe extern "sysv64" fn invoke(invocation: &Invocation, workspace: *mut u8, memory: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { invocation.call(workspace, memory) }
}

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
            Step::Store(..) => self.delegate(step, T0),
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

    fn immediate(&self, reg: Reg) -> Option<i32> {
        self.routine[reg].constant.and_then(|bits| i32::try_from(bits as i64).ok())
    }

    fn integer(&mut self, reg: Reg) -> Integer {
        match self.homes.of(reg) {
            Home::Register(number) => Integer::Register(INTEGERS[usize::from(number)]),
            Home::Slot(offset) => Integer::Memory(qword_ptr(slot(offset))),
            Home::Constant => {
                let bits = self.routine[reg].constant.expect("a constant");
                Integer::Memory(qword_ptr(self.repeated(Class::Integer, bits)))
            }
        }
    }

    /// The register in which to compute `reg`.
    fn target(&self, reg: Reg) -> AsmRegister64 {
        match self.homes.of(reg) {
            Home::Register(number) => INTEGERS[usize::from(number)],
            _ => rax,
        }
    }

    fn fetch(&mut self, to: AsmRegister64, reg: Reg) -> Emitted {
        match self.routine[reg].constant {
            Some(bits) => self.asm.mov(to, bits),
            None if self.integer(reg) == Integer::Register(to) => Ok(()),
            None => integer!(self, reg, |from| self.asm.mov(to, from)),
        }
    }

    /// The register that holds `reg`: `spare`, if it has to be loaded.
    pub(super) fn in_register(&mut self, reg: Reg, spare: AsmRegister64) -> Emitted<AsmRegister64> {
        match self.homes.of(reg) {
            Home::Register(number) => Ok(INTEGERS[usize::from(number)]),
            _ => self.fetch(spare, reg).map(|()| spare),
        }
    }

    fn put(&mut self, reg: Reg, from: AsmRegister64) -> Emitted {
        if self.integer(reg) == Integer::Register(from) {
            return Ok(());
        }
        integer!(self, reg, |to| self.asm.mov(to, from))
    }

    fn set_integer(&mut self, reg: Reg, op: Op) -> Emitted {
        let mut to = self.target(reg);
        match op {
            Op::Argument(table, word) => {
                self.asm.mov(rax, rsp + 8 * table as i32)?;
                self.asm.mov(to, rax + 8 * word as i32)?;
            }
            Op::FirstLane(vector) => {
                let vector = self.held(vector, T1)?;
                self.asm.vmovd(eax, xmm(vector))?;
                self.asm.movsxd(to, eax)?;
            }
            Op::Integer(op, a, b) => {
                if op == IntegerOp::Div || self.homes.of(b) == self.homes.of(reg) {
                    to = rax;
                }
                self.fetch(to, a)?;
                self.integer_op(op, to, b)?;
            }
            _ => unreachable!("{op:?} gives no integer that has a home"),
        }
        self.put(reg, to)
    }

    fn integer_op(&mut self, op: IntegerOp, to: AsmRegister64, b: Reg) -> Emitted {
        match op {
            IntegerOp::Add => with_integer!(self, add to, b),
            IntegerOp::Sub => with_integer!(self, sub to, b),
            IntegerOp::And => with_integer!(self, and to, b),
            IntegerOp::Mul => match self.immediate(b) {
                Some(number) => self.asm.imul_3(to, to, number),
                None => integer!(self, b, |b| self.asm.imul_2(to, b)),
            },
            IntegerOp::Div => self.asm.cqo().and_then(|()| integer!(self, b, |b| self.asm.idiv(b))),
            IntegerOp::Min => with_integer!(self, cmp to, b)
                .and_then(|()| integer!(self, b, |b| self.asm.cmovg(to, b))),
            IntegerOp::Max => with_integer!(self, cmp to, b)
                .and_then(|()| integer!(self, b, |b| self.asm.cmovl(to, b))),
            IntegerOp::Below => with_integer!(self, cmp to, b).and_then(|()| self.asm.sbb(to, to)),
        }
    }

    /// The element of `size` bytes at `address`. It may be held in `rax` and `rdx`.
    pub(super) fn address(&mut self, address: Address, size: usize) -> Emitted<AsmMemoryOperand> {
        let base = self.in_register(address.base, rax)?;
        let Some(index) = address.index else { return Ok(base + address.offset) };
        let index = self.in_register(index, rdx)?;
        Ok(base + index * size as i32 + address.offset)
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

    /// Has the evaluator do `step`, for which there is no instruction. Its result goes to `to`.
    pub(super) fn delegate(&mut self, step: &Step, to: u8) -> Emitted {
        let routine = self.routine;
        let operands = Vec::from_iter(
            step.reads().into_iter().filter(|&reg| routine[reg].class != Class::Integer),
        );
        for (position, &operand) in operands.iter().enumerate() {
            let register = self.held(operand, T1)?;
            self.spill(slot(exchange(position + 1)), register)?;
        }
        if let Step::Set(_, Op::Load(access)) | Step::Store(access, _) = step {
            let address = self.address(access.address, access.dtype.size())?;
            self.asm.lea(rdx, address)?;
        }
        let home = |reg| exchange(1 + operands.iter().take_while(|&&other| other != reg).count());
        let position = self.invocations.len();
        let invocation = Invocation::of(routine, step, self.level, &home, exchange(0));
        self.invocations.push(invocation.expect("the step is on vectors"));
        self.call(position)?;
        self.borrowed = None;

        let Some(result) = step.writes().map(|reg| routine[reg]) else { return Ok(()) };
        self.copy(to, slot(exchange(0)))?;
        // A 64-bit operand may have had fewer lanes than the result.
        if result.is_uniform && result.class == Class::Narrow {
            self.spread_first(to)
        } else {
            Ok(())
        }
    }

    /// Calls an invocation, with its memory in `rdx`.
    fn call(&mut self, invocation: usize) -> Emitted {
        let vectors = self
            .vectors
            .clone()
            .into_iter()
            .map(|n| (n, slot(SAVED_VECTORS + usize::from(n) * LINE)));
        let integers = INTEGERS.into_iter().filter(|register| !CALLEE_SAVED.contains(register));
        let integers = integers.zip((SAVED_INTEGERS..).step_by(8).map(slot));
        vectors.clone().try_for_each(|(register, saved)| self.spill(saved, register))?;
        integers.clone().try_for_each(|(register, saved)| self.asm.mov(saved, register))?;
        self.asm.mov(rdi, rsp + INVOCATIONS)?;
        self.asm.add(rdi, (invocation * size_of::<Invocation>()) as i32)?;
        self.asm.mov(rsi, WORKSPACE)?;
        self.asm.mov(rax, (invoke as *const ()).expose_provenance() as u64)?;
        self.asm.vzeroupper()?;
        self.asm.call(rax)?;
        integers.into_iter().try_for_each(|(register, saved)| self.asm.mov(register, saved))?;
        vectors.into_iter().try_for_each(|(register, saved)| self.copy(register, saved))
    }
}
