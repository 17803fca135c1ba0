//! Integers: their arithmetic, and the addresses that they make.

use super::emitter::{Emitter, I0, I1, Place, TABLES};
use super::forms::*;
use super::instruction::Form;
use crate::isa::allocate::Home;
use crate::vector_ir::{Address, IntegerOp, Op, Reg};

impl Emitter<'_> {
    /// The value of `reg`, if it is a number that has no register.
    fn number(&self, reg: Reg) -> Option<i64> {
        let bits = self.function[reg].constant.filter(|_| self.homes.of(reg) == Home::Constant);
        bits.map(|bits| bits as i64)
    }

    /// The register in which to compute `reg`.
    pub(super) fn target(&self, reg: Reg) -> u8 {
        if let Home::Register(register) = self.homes.of(reg) { register } else { I0 }
    }

    /// The register that holds `reg`: `spare`, if it has to be loaded. That may overwrite `I1`.
    pub(super) fn integer(&mut self, reg: Reg, spare: u8) -> u8 {
        match self.homes.of(reg) {
            Home::Register(register) => return register,
            Home::Slot(offset) => self.transfer(LDR_X, spare, Place::slot(offset)),
            Home::Constant => self.set_number(spare, self.number(reg).expect("a number")),
        }
        spare
    }

    /// Takes `reg` home from its [target](Self::target).
    pub(super) fn put(&mut self, reg: Reg) {
        if let Home::Slot(offset) = self.homes.of(reg) {
            self.transfer(STR_X, I0, Place::slot(offset));
        }
    }

    pub(super) fn compare(&mut self, a: u8, b: Reg) {
        match self.number(b).filter(|&number| CMP_NUMBER.holds(number)) {
            Some(number) => self.asm.emit_with(CMP_NUMBER, [a], number),
            None => {
                let b = self.integer(b, I1);
                self.asm.emit(CMP, [a, b]);
            }
        }
    }

    pub(super) fn compute_integer(&mut self, reg: Reg, op: Op) {
        let to = self.target(reg);
        match op {
            Op::Number(number) => self.set_number(to, number),
            Op::Argument(table, word) => {
                self.transfer(LDR_X, to, Place { base: TABLES, offset: 8 * table as i64 });
                self.transfer(LDR_X, to, Place { base: to, offset: 8 * word as i64 });
            }
            Op::FirstLane(vector) => {
                let vector = self.held(vector);
                self.asm.emit(SMOV, [to, vector]);
            }
            Op::Integer(op, a, b) => self.integer_op(op, to, a, b),
            _ => unreachable!("{op:?} gives no integer"),
        }
        self.put(reg);
    }

    fn integer_op(&mut self, op: IntegerOp, to: u8, a: Reg, b: Reg) {
        let a = self.integer(a, I0);
        let form = match (op, self.number(b)) {
            (IntegerOp::Add, Some(number)) => return self.add_number(to, a, number),
            (IntegerOp::Below, _) => {
                self.compare(a, b);
                return self.asm.emit(CSETM_LO, [to]);
            }
            (IntegerOp::Add, None) => ADD_X,
            (IntegerOp::Sub, _) => SUB_X,
            (IntegerOp::Mul, _) => MUL_X,
            (IntegerOp::Div, _) => SDIV,
            (IntegerOp::And, _) => AND_X,
            (IntegerOp::Min, _) => CSEL_LT,
            (IntegerOp::Max, _) => CSEL_GT,
        };
        let b = self.integer(b, I1);
        if matches!(op, IntegerOp::Min | IntegerOp::Max) {
            self.asm.emit(CMP, [a, b]);
        }
        self.asm.emit(form, [to, a, b]);
    }

    /// The element of `size` bytes at `address`, with an offset that `form` holds.
    ///
    /// No instruction takes both an index and an offset. So the index is added in an *anchor*, from
    /// which later accesses nearby need only their offsets.
    pub(super) fn locate(&mut self, address: Address, size: usize, form: Form) -> Place {
        let Address { base, index, offset } = address;
        if let (Home::Register(base), None) = (self.homes.of(base), index)
            && form.holds(offset.into())
        {
            return Place { base, offset: offset.into() };
        }
        let distance = |anchor: Address| i64::from(offset) - i64::from(anchor.offset);
        let is_near = |(anchor, own): (Address, usize)| {
            (anchor.base, anchor.index, own) == (base, index, size) && form.holds(distance(anchor))
        };
        if let Some((register, (anchor, _))) = self.anchors.find(is_near) {
            return Place { base: register, offset: distance(anchor) };
        }
        let anchor =
            if form.holds(offset.into()) { Address { offset: 0, ..address } } else { address };
        let register = self.anchors.claim((anchor, size));
        let mut sum = self.integer(base, register);
        if let Some(index) = index {
            let index = self.integer(index, I1);
            self.asm.emit_with(ADD_SHIFTED, [register, sum, index], size.ilog2().into());
            sum = register;
        }
        self.add_number(register, sum, anchor.offset.into());
        Place { base: register, offset: distance(anchor) }
    }

    /// A register with the address of `place`. It may be `I0`.
    pub(super) fn pointer(&mut self, Place { base, offset }: Place) -> u8 {
        if offset == 0 {
            return base;
        }
        self.add_number(I0, base, offset);
        I0
    }
}
