//! AArch64, with the Advanced SIMD (NEON) that every such processor has.
//!
//! As on x86-64, a function with 64-bit lanes has half as many lanes, and its 32-bit vectors fill
//! only the lower half of their registers. A function calls nothing and leaves the stack alone. Nor
//! does it touch `x18`, which is the system's on Apple's platforms, Android and Windows.

mod arithmetic;
mod assembler;
mod emitter;
mod forms;
mod instruction;
mod integer;
mod recent;
mod transfer;

use std::ops::Range;

use self::assembler::{Assembler, Forward, Label};
pub(super) use self::emitter::Emitter;
use self::emitter::{ANCHORS, I0, I1, I2, LOADED, Place, T0, VECTOR};
use self::forms::*;
use self::instruction::Form;
use self::recent::Recent;
use super::allocate::{Home, Homes, Registers};
use super::{Companions, InstructionSet, Line};
use crate::machine::{Isa, Machine};
use crate::memory::LINE;
use crate::vector_ir::{Access, Address, Class, Function, Op, Reg, Statement};

/// The registers that a function must leave as they were; of the vectors, only their low halves.
const KEPT_INTEGERS: Range<u8> = 19..29;
const KEPT_VECTORS: Range<u8> = 8..16;
/// They are saved at the start of the workspace, 8 bytes for each number of a register.
const RESERVED: usize = 32 * size_of::<u64>();

type Emitted<T = ()> = Result<T, String>;

impl Emitter<'_> {
    /// Saves or restores those of the caller's registers that are the homes of values.
    fn keep_registers(&mut self, for_integers: Form, for_vectors: Form) {
        let homes = self.function.statements.iter().filter_map(Statement::writes);
        let mut kept = [None; 32];
        for (class, home) in homes.map(|reg| (self.function[reg].class, self.homes.of(reg))) {
            let (range, form) = match class {
                Class::Integer => (KEPT_INTEGERS, for_integers),
                Class::Narrow | Class::Wide => (KEPT_VECTORS, for_vectors),
            };
            if let Home::Register(register) = home
                && range.contains(&register)
            {
                kept[usize::from(register)] = Some((form, register));
            }
        }
        for (form, register) in kept.into_iter().flatten() {
            self.transfer(form, register, Place::slot(usize::from(register) * size_of::<u64>()));
        }
    }
}

impl<'a> InstructionSet<'a> for Emitter<'a> {
    type Error = String;
    /// The branch to its test, which is at its end, and its top.
    type Loop = (Forward, Label);

    fn registers(_: Isa) -> Registers {
        Registers {
            integers: KEPT_INTEGERS.chain(3..ANCHORS[0]).collect(),
            vectors: KEPT_VECTORS.chain(LOADED[2] + 1..8).chain(16..32).collect(),
            vector_bytes: VECTOR,
            reserved: RESERVED,
            is_immediate: |number| ADD_NUMBER.holds(number.saturating_abs()),
            overwritten: |op| match *op {
                Op::Fma { operands: [.., addend], .. } => Some(addend),
                _ => None,
            },
        }
    }

    fn start(function: &'a Function, homes: Homes, _: &Machine) -> Emitted<Self> {
        let (asm, constants) = (Assembler::default(), Default::default());
        let (loaded, anchors) = (Recent::new(LOADED), Recent::new(ANCHORS));
        let mut emitter = Self { asm, function, homes, constants, loaded, anchors };
        emitter.keep_registers(STR_X, STR_D);
        Ok(emitter)
    }

    fn set_integer(&mut self, reg: Reg, op: Op) -> Emitted {
        self.compute_integer(reg, op);
        Ok(())
    }

    fn set_vector(&mut self, reg: Reg, op: Op) -> Emitted {
        match self.homes.of(reg) {
            Home::Register(to) => self.compute_vector(reg, op, to),
            Home::Slot(offset) => {
                self.compute_vector(reg, op, T0);
                self.transfer(STR_Q, T0, Place::slot(offset));
                self.loaded.forget(|place| place == Place::slot(offset));
            }
            Home::Constant => unreachable!("a constant is not set"),
        }
        Ok(())
    }

    /// The hint to go past the caches is dropped: the processor sees such stores by itself.
    fn store(&mut self, access: Access, value: Reg) -> Emitted {
        self.store_lanes(&access, value);
        Ok(())
    }

    fn prefetch(&mut self, address: Address, size: usize) -> Emitted {
        let Place { base, offset } = self.locate(address, size, PRFM);
        self.asm.emit_with(PRFM, [base], offset);
        Ok(())
    }

    fn report(&mut self, failed: Reg, address: Reg, code: Reg) -> Emitted {
        self.mask_bits(failed);
        let none_failed = self.asm.branch(CBZ, [I2]);
        let (address, code) = (self.integer(address, I0), self.integer(code, I1));
        self.asm.emit(STR_W, [code, address]);
        self.asm.land(none_failed);
        Ok(())
    }

    fn open_loop(&mut self, counter: Reg, [start, _]: [Reg; 2]) -> Emitted<Self::Loop> {
        let register = self.target(counter);
        let start = self.integer(start, register);
        if start != register {
            self.asm.emit(MOV_X, [register, start]);
        }
        self.put(counter);
        self.forget_recent();
        Ok((self.asm.branch(B, []), self.asm.label()))
    }

    fn close_loop(&mut self, (entry, top): Self::Loop, counter: Reg, end: Reg, by: i32) -> Emitted {
        let register = self.integer(counter, I0);
        self.add_number(register, register, by.into());
        self.put(counter);
        self.asm.land(entry);
        self.compare(register, end);
        self.asm.repeat_if_less(top);
        self.forget_recent();
        Ok(())
    }

    fn finish(mut self) -> Emitted<(Vec<u8>, Companions)> {
        self.keep_registers(LDR_X, LDR_D);
        self.asm.emit(RET, []);
        let (code, bytes) = (self.asm.assemble()?, Vec::from_iter(self.constants).concat());
        let line = |bytes: &[u8]| Line(std::array::from_fn(|at| *bytes.get(at).unwrap_or(&0)));
        let (constants, asm) = (bytes.chunks(LINE).map(line).collect(), self.asm);
        let listing = Box::new(move || asm.to_string());
        Ok((code, Companions { constants, invocations: Vec::new(), listing }))
    }
}
