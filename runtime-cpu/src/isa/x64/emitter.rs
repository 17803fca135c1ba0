//! The assembler, with the homes of values and the pool of constants.

use std::ops::Range;

use fearless_simd::Level;
use iced_x86::Register;
use iced_x86::code_asm::*;
use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use super::Emitted;
use crate::evaluator::Invocation;
use crate::isa::Line;
use crate::isa::allocate::{Home, Homes};
use crate::machine::Isa;
use crate::memory::LINE;
use crate::vector_ir::{Class, Function, GROUP, Reg};

/// Vector registers that no value has. The third mostly holds a value that is [borrowed](Emitter::borrowed).
pub(super) const T0: u8 = 0;
pub(super) const T1: u8 = 1;
pub(super) const T2: u8 = 2;

pub(super) const WORKSPACE: AsmRegister64 = rbp;
pub(super) const CONSTANTS: AsmRegister64 = r15;
/// The integer registers that values may have. `rax` and `rdx` are for passing use.
pub(super) const INTEGERS: [AsmRegister64; 11] =
    [rbx, r12, r13, r14, rcx, rsi, rdi, r8, r9, r10, r11];
pub(super) const CALLEE_SAVED: [AsmRegister64; 6] = [rbx, rbp, r12, r13, r14, r15];
/// Where on the stack the address of the invocations is, after those of the three tables.
pub(super) const INVOCATIONS: i32 = 24;

/// The workspace starts with this many vectors, through which statements pass data for a moment.
const EXCHANGES: usize = 4;
const EXCHANGE_BYTES: usize = GROUP * size_of::<u64>();
/// Then comes room to save the registers around a call.
pub(super) const SAVED_VECTORS: usize = EXCHANGES * EXCHANGE_BYTES;
pub(super) const SAVED_INTEGERS: usize = SAVED_VECTORS + 32 * LINE;
pub(super) const RESERVED: usize = SAVED_INTEGERS + 2 * LINE;

/// Where an instruction finds a vector.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operand {
    Register(u8),
    Memory(AsmMemoryOperand),
}

pub(in crate::isa) struct Emitter<'a> {
    pub(super) asm: CodeAssembler,
    pub(super) function: &'a Function,
    pub(super) isa: Isa,
    pub(super) level: Level,
    pub(super) homes: Homes,
    pub(super) constants: IndexSet<Line, FxBuildHasher>,
    pub(super) invocations: Vec<Invocation>,
    /// The value from memory that `T2` holds.
    pub(super) borrowed: Option<Reg>,
    /// For each store past the caches: where to go if it is not aligned, where to return, and its value.
    pub(super) detours: Vec<([CodeLabel; 2], u8)>,
}

/// Evaluates `$body` with `$full` and `$half` as the functions that name a whole vector register
/// and its lower half.
macro_rules! sized {
    ($emitter:expr, |$full:ident, $half:pat_param| $body:expr) => {
        if $emitter.has_avx512() {
            let ($full, $half) = ($crate::isa::x64::emitter::zmm, $crate::isa::x64::emitter::ymm);
            $body
        } else {
            let ($full, $half) = ($crate::isa::x64::emitter::ymm, $crate::isa::x64::emitter::xmm);
            $body
        }
    };
}

/// Evaluates `$body` with `$operand` as the memory, or the register named by `$name`, of `$source`.
macro_rules! sourced {
    ($source:expr, $name:expr, |$operand:ident| $body:expr) => {
        match $source {
            $crate::isa::x64::emitter::Operand::Register(number) => {
                let $operand = $name(number);
                $body
            }
            $crate::isa::x64::emitter::Operand::Memory($operand) => $body,
        }
    };
}

/// Emits an instruction on whole registers, of which the last is a [`Operand`].
macro_rules! emit {
    ($emitter:expr, $mnemonic:ident $($register:expr),+; $source:expr $(; $immediate:expr)?) => {{
        let source: $crate::isa::x64::emitter::Operand = $source.into();
        sized!($emitter, |full, _| sourced!(source, full, |last| {
            $emitter.asm.$mnemonic($(full($register),)+ last $(, $immediate)?)
        }))
    }};
}

pub(super) fn xmm(number: u8) -> AsmRegisterXmm {
    xmm::get_xmm(Register::XMM0 + u32::from(number)).expect("there are 32")
}

pub(super) fn ymm(number: u8) -> AsmRegisterYmm {
    ymm::get_ymm(Register::YMM0 + u32::from(number)).expect("there are 32")
}

pub(super) fn zmm(number: u8) -> AsmRegisterZmm {
    zmm::get_zmm(Register::ZMM0 + u32::from(number)).expect("there are 32")
}

impl From<u8> for Operand {
    fn from(number: u8) -> Self {
        Self::Register(number)
    }
}

impl From<AsmMemoryOperand> for Operand {
    fn from(memory: AsmMemoryOperand) -> Self {
        Self::Memory(memory)
    }
}

/// The vector registers that values may have.
pub(super) fn vector_registers(isa: Isa) -> Range<u8> {
    T2 + 1..isa.registers() as u8
}

/// The offset in the workspace of one of the vectors for passing data.
pub(super) fn exchange(position: usize) -> usize {
    position * EXCHANGE_BYTES
}

pub(super) fn slot(offset: usize) -> AsmMemoryOperand {
    WORKSPACE + offset as i32
}

impl Emitter<'_> {
    pub(super) fn has_avx512(&self) -> bool {
        self.isa == Isa::Avx512
    }

    /// Whether 32-bit lanes fill a register. If so, the lanes of a 64-bit vector are all equal.
    pub(super) fn has_all_lanes(&self) -> bool {
        self.function.lanes == self.isa.lanes()
    }

    /// A constant vector with these bytes.
    pub(super) fn bytes(&mut self, byte: impl FnMut(usize) -> u8) -> AsmMemoryOperand {
        let (position, _) = self.constants.insert_full(Line(std::array::from_fn(byte)));
        CONSTANTS + (position * LINE) as i32
    }

    /// A constant vector with these 32-bit lanes.
    pub(super) fn words(&mut self, word: impl Fn(usize) -> i32) -> AsmMemoryOperand {
        self.bytes(|at| word(at / 4).to_le_bytes()[at % 4])
    }

    /// A constant vector with `bits` in each lane.
    pub(super) fn repeated(&mut self, class: Class, bits: u64) -> AsmMemoryOperand {
        let size = if class == Class::Narrow { 4 } else { 8 };
        self.bytes(|at| bits.to_le_bytes()[at % size])
    }

    /// An instruction can bear only one label, so each gets an empty one of its own.
    pub(super) fn place(&mut self, label: &mut CodeLabel) -> Emitted {
        self.asm.set_label(label)?;
        self.asm.zero_bytes()
    }

    pub(super) fn source(&mut self, reg: Reg) -> Operand {
        match self.homes.of(reg) {
            _ if self.borrowed == Some(reg) => T2.into(),
            Home::Register(number) => number.into(),
            Home::Slot(offset) => slot(offset).into(),
            Home::Constant => {
                let register = self.function[reg];
                self.repeated(register.class, register.constant.expect("a constant")).into()
            }
        }
    }

    /// The register that holds `source`: `spare`, if it has to be loaded.
    pub(super) fn loaded(&mut self, source: Operand, spare: u8) -> Emitted<u8> {
        match source {
            Operand::Register(number) => Ok(number),
            Operand::Memory(_) => self.copy(spare, source).map(|()| spare),
        }
    }

    /// The register that holds `reg`: `spare`, if it has to be loaded.
    pub(super) fn held(&mut self, reg: Reg, spare: u8) -> Emitted<u8> {
        let source = self.source(reg);
        self.loaded(source, spare)
    }

    pub(super) fn copy(&mut self, to: u8, from: impl Into<Operand>) -> Emitted {
        match from.into() {
            Operand::Register(from) if from == to => Ok(()),
            from => emit!(self, vmovups to; from),
        }
    }

    pub(super) fn spill(&mut self, to: AsmMemoryOperand, from: u8) -> Emitted {
        sized!(self, |full, _| self.asm.vmovups(to, full(from)))
    }

    /// Copies the first 32 bits of a register to all its lanes.
    pub(super) fn spread_first(&mut self, register: u8) -> Emitted {
        sized!(self, |full, _| self.asm.vbroadcastss(full(register), xmm(register)))
    }

    /// Sets `to` to the 32-bit lanes of `b` whose bits are set in `picked`, and the others of `a`.
    pub(super) fn blend(&mut self, to: u8, a: u8, b: Operand, picked: i32) -> Emitted {
        if self.has_avx512() {
            let picked = self.words(|_| picked);
            self.asm.kmovw(k1, picked)?;
            sourced!(b, zmm, |b| self.asm.vblendmps(zmm(to).k1(), zmm(a), b))
        } else {
            sourced!(b, ymm, |b| self.asm.vblendps(ymm(to), ymm(a), b, picked))
        }
    }

    /// Sets `to` to the 32-bit lanes of `from` that `lane` picks.
    pub(super) fn permute(
        &mut self,
        to: u8,
        from: Operand,
        lane: impl Fn(usize) -> usize,
    ) -> Emitted {
        let picks = self.words(|at| lane(at) as i32);
        self.copy(T1, picks)?;
        emit!(self, vpermps to, T1; from)
    }

    /// Sets `k1` to the function's lanes of a mask.
    pub(super) fn load_k1(&mut self, mask: Reg) -> Emitted {
        let mask = self.held(mask, T1)?;
        if self.has_all_lanes() {
            self.asm.vpmovd2m(k1, zmm(mask))
        } else {
            self.asm.vpmovd2m(k1, ymm(mask))
        }
    }
}
