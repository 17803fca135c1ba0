//! Integers: their arithmetic, and the addresses that they make.

use iced_x86::code_asm::*;

use super::Emitted;
use super::emitter::{Emitter, INTEGERS, T1, slot, xmm};
use crate::isa::allocate::Home;
use crate::vector_ir::{Address, Class, IntegerOp, Op, Reg};

/// Where an instruction finds an integer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Integer {
    Register(AsmRegister64),
    Memory(AsmMemoryOperand),
}

/// Evaluates `$body` with `$operand` as the register or memory that holds `$reg`.
macro_rules! integer {
    ($emitter:expr, $reg:expr, |$operand:ident| $body:expr) => {
        match $emitter.integer($reg) {
            $crate::isa::x64::integer::Integer::Register($operand) => $body,
            $crate::isa::x64::integer::Integer::Memory($operand) => $body,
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

impl Emitter<'_> {
    pub(super) fn immediate(&self, reg: Reg) -> Option<i32> {
        self.function[reg].constant.and_then(|bits| i32::try_from(bits as i64).ok())
    }

    pub(super) fn integer(&mut self, reg: Reg) -> Integer {
        match self.homes.of(reg) {
            Home::Register(number) => Integer::Register(INTEGERS[usize::from(number)]),
            Home::Slot(offset) => Integer::Memory(qword_ptr(slot(offset))),
            Home::Constant => {
                let bits = self.function[reg].constant.expect("a constant");
                Integer::Memory(qword_ptr(self.repeated(Class::Integer, bits)))
            }
        }
    }

    /// The register in which to compute `reg`.
    pub(super) fn target(&self, reg: Reg) -> AsmRegister64 {
        match self.homes.of(reg) {
            Home::Register(number) => INTEGERS[usize::from(number)],
            _ => rax,
        }
    }

    pub(super) fn fetch(&mut self, to: AsmRegister64, reg: Reg) -> Emitted {
        match self.function[reg].constant {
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

    pub(super) fn put(&mut self, reg: Reg, from: AsmRegister64) -> Emitted {
        if self.integer(reg) == Integer::Register(from) {
            return Ok(());
        }
        integer!(self, reg, |to| self.asm.mov(to, from))
    }

    pub(super) fn compute_integer(&mut self, reg: Reg, op: Op) -> Emitted {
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
}
