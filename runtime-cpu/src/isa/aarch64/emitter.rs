//! The assembler, with the homes of values and the pool of constants.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use super::assembler::Assembler;
use super::forms::*;
use super::instruction::Form;
use super::recent::Recent;
use crate::isa::allocate::{Home, Homes};
use crate::vector_ir::{Address, Class, Function, Reg};

/// The bytes of a vector.
pub(super) const VECTOR: usize = 16;

/// Vector registers for passing use. No operand is ever in them.
pub(super) const T0: u8 = 0;
pub(super) const T1: u8 = 1;
/// Those into which operands are loaded, as many as a statement can have.
pub(super) const LOADED: [u8; 3] = [2, 3, 4];

/// The function's arguments stay where they come.
pub(super) const TABLES: u8 = 0;
pub(super) const WORKSPACE: u8 = 1;
pub(super) const CONSTANTS: u8 = 2;
/// The integer registers in which addresses are worked out.
pub(super) const ANCHORS: [u8; 4] = [11, 12, 13, 14];
/// Integer registers for passing use. Any instruction whose number is too large may take the second.
pub(super) const I0: u8 = 15;
pub(super) const I1: u8 = 16;
pub(super) const I2: u8 = 17;

/// The memory at some bytes from an integer register.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Place {
    pub(super) base: u8,
    pub(super) offset: i64,
}

pub(in crate::isa) struct Emitter<'a> {
    pub(super) asm: Assembler,
    pub(super) function: &'a Function,
    pub(super) homes: Homes,
    pub(super) constants: IndexSet<[u8; VECTOR], FxBuildHasher>,
    /// Copies of slots and constants.
    pub(super) loaded: Recent<Place, { LOADED.len() }>,
    /// Addresses, each with the size of its elements.
    pub(super) anchors: Recent<(Address, usize), { ANCHORS.len() }>,
}

impl Place {
    pub(super) fn slot(offset: usize) -> Self {
        Self { base: WORKSPACE, offset: offset as i64 }
    }

    pub(super) fn skip(self, bytes: i64) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

impl Emitter<'_> {
    /// Whether 32-bit lanes fill a register. If so, the lanes of a 64-bit vector are all equal.
    pub(super) fn has_all_lanes(&self) -> bool {
        self.function.lanes == VECTOR / size_of::<f32>()
    }

    /// Is called where a loop's branches meet, since the registers then hold different things.
    pub(super) fn forget_recent(&mut self) {
        self.loaded.forget(|_| true);
        self.anchors.forget(|_| true);
    }

    pub(super) fn set_number(&mut self, to: u8, number: i64) {
        let part = |nth: usize| number >> (16 * nth) & 0xFFFF;
        let (form, filler) = if number < 0 { (MOVN, 0xFFFF) } else { (MOVZ, 0) };
        self.asm.emit_with(form, [to], part(0) ^ filler);
        for nth in (1..4).filter(|&nth| part(nth) != filler) {
            self.asm.emit_with(MOVK[nth - 1], [to], part(nth));
        }
    }

    pub(super) fn add_number(&mut self, to: u8, from: u8, number: i64) {
        match number {
            0 if to == from => {}
            _ if ADD_NUMBER.holds(number) => self.asm.emit_with(ADD_NUMBER, [to, from], number),
            _ if SUB_NUMBER.holds(number.wrapping_neg()) => {
                self.asm.emit_with(SUB_NUMBER, [to, from], -number)
            }
            _ => {
                self.set_number(I1, number);
                self.asm.emit(ADD_X, [to, from, I1]);
            }
        }
    }

    /// Loads or stores `register`, as `form` says.
    pub(super) fn transfer(&mut self, form: Form, register: u8, Place { base, offset }: Place) {
        if form.holds(offset) {
            return self.asm.emit_with(form, [register, base], offset);
        }
        self.add_number(I1, base, offset);
        self.asm.emit(form, [register, I1]);
    }

    /// A constant vector with these bytes.
    pub(super) fn bytes(&mut self, byte: impl FnMut(usize) -> u8) -> Place {
        let (position, _) = self.constants.insert_full(std::array::from_fn(byte));
        Place { base: CONSTANTS, offset: (position * VECTOR) as i64 }
    }

    /// A constant vector with these 32-bit lanes.
    pub(super) fn words(&mut self, word: impl Fn(usize) -> i32) -> Place {
        self.bytes(|at| word(at / 4).to_le_bytes()[at % 4])
    }

    /// A constant vector with `bits` in each lane.
    pub(super) fn repeated(&mut self, class: Class, bits: u64) -> Place {
        let size = if class == Class::Narrow { 4 } else { 8 };
        self.bytes(|at| bits.to_le_bytes()[at % size])
    }

    /// A register with the table by which `tbl` gives each 32-bit lane the one that `lane` picks.
    pub(super) fn picks(&mut self, lane: impl Fn(usize) -> usize) -> u8 {
        let table = self.bytes(|at| (4 * lane(at / 4) + at % 4) as u8);
        self.load_recent(table)
    }

    /// A register that holds a slot or a constant.
    pub(super) fn load_recent(&mut self, place: Place) -> u8 {
        if let Some((register, _)) = self.loaded.find(|held| held == place) {
            return register;
        }
        let register = self.loaded.claim(place);
        self.transfer(LDR_Q, register, place);
        register
    }

    /// The register that is the home of the vector `reg`, or else its place.
    fn source(&mut self, reg: Reg) -> Result<u8, Place> {
        match self.homes.of(reg) {
            Home::Register(register) => Ok(register),
            Home::Slot(offset) => Err(Place::slot(offset)),
            Home::Constant => {
                let register = self.function[reg];
                Err(self.repeated(register.class, register.constant.expect("a constant")))
            }
        }
    }

    /// The register that holds the vector `reg`, for this statement.
    pub(super) fn held(&mut self, reg: Reg) -> u8 {
        self.source(reg).unwrap_or_else(|place| self.load_recent(place))
    }

    /// Sets `to` to the vector `reg`.
    pub(super) fn fetch(&mut self, to: u8, reg: Reg) {
        match self.source(reg) {
            Ok(from) => self.copy(to, from),
            Err(place) => self.transfer(LDR_Q, to, place),
        }
    }

    /// Takes `from` through instructions of one operand, of which there may be none.
    pub(super) fn chain(&mut self, forms: &[Form], to: u8, mut from: u8) {
        for &form in forms {
            self.asm.emit(form, [to, from]);
            from = to;
        }
        self.copy(to, from);
    }

    pub(super) fn copy(&mut self, to: u8, from: u8) {
        if to != from {
            self.asm.emit(ORR, [to, from, from]);
        }
    }
}
