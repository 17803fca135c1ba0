//! Ops on vectors. The result's register may be an operand's, or `T0`, so it is written last.

use pleach_graph::{BinaryOp, UnaryOp};
use pleach_kernel::Ty;

use super::emitter::{Emitter, I0, I1, I2, T0, T1};
use super::forms::*;
use super::instruction::Form;
use crate::vector_ir::{Class, Op, Reg, Shuffle};

impl Emitter<'_> {
    /// Computes `op`, which sets `reg`, into `to`.
    pub(super) fn compute_vector(&mut self, reg: Reg, op: Op, to: u8) {
        let class = self.function[reg].class;
        match op {
            Op::Constant(_, 0) => self.asm.emit(MOVI_ZERO, [to]),
            Op::Constant(class, bits) => {
                let constant = self.repeated(class, bits);
                self.transfer(LDR_Q, to, constant);
            }
            Op::LaneNumbers => {
                let numbers = self.words(|lane| lane as i32);
                self.transfer(LDR_Q, to, numbers);
            }
            Op::Splat(integer) => {
                let integer = self.integer(integer, I0);
                self.asm.emit(DUP_W, [to, integer]);
            }
            Op::Copy(from) => self.fetch(to, from),
            Op::Load(access) => self.load(&access, to),
            Op::LoadQuads { address, .. } => {
                let from = self.locate(address, size_of::<f32>(), LDR_Q);
                self.transfer(LDR_Q, to, from);
            }
            Op::Interleave { upper, a, b } => {
                let [a, b] = [a, b].map(|operand| self.held(operand));
                self.asm.emit(if upper { ZIP2 } else { ZIP1 }, [to, a, b]);
            }
            Op::Blend { picked, a, b } => {
                let mask = self.words(|lane| -i32::from(picked >> lane & 1));
                let (mask, a, b) = (self.load_recent(mask), self.held(a), self.held(b));
                self.select(to, mask, b, a);
            }
            Op::Unary(op, _, a) => self.in_turn(&[unary(op).on(class)], to, a),
            Op::Truncate(a) => self.in_turn(&[FRINTZ.on(class)], to, a),
            Op::Nearest(a) => self.nearest(to, a),
            Op::Binary(op @ (BinaryOp::Shl | BinaryOp::Shr), ty, a, b) => {
                self.shift(op, ty, to, a, b)
            }
            Op::Binary(op, ty, a, b) => {
                let [a, b] = [a, b].map(|operand| self.held(operand));
                self.binary(op, ty, to, a, b);
            }
            Op::Fma { negated, operands, .. } => self.fma(class, negated, to, operands),
            Op::Select(mask, if_set, if_clear) => {
                let [mut mask, if_set, if_clear] =
                    [mask, if_set, if_clear].map(|operand| self.held(operand));
                if class == Class::Wide {
                    self.asm.emit(SXTL_D, [T0, mask]);
                    mask = T0;
                }
                self.select(to, mask, if_set, if_clear);
            }
            Op::Convert { from, to: ty, value } => self.convert(from, ty, to, value),
            Op::RoundToHalf(a) => self.in_turn(&[FCVTN_H, FCVTL_S], to, a),
            Op::Shuffle(shuffle, a) => self.shuffle(shuffle, class, to, a),
            _ => unreachable!("{op:?} gives no vector in registers"),
        }
    }

    /// Takes `a` through instructions of one operand.
    fn in_turn(&mut self, forms: &[Form], to: u8, a: Reg) {
        let from = self.held(a);
        self.chain(forms, to, from);
    }

    fn convert(&mut self, from: Ty, ty: Ty, to: u8, value: Reg) {
        use Ty::*;
        let forms: &[Form] = match (from, ty) {
            (I64, I32 | U32) => {
                let longs = self.held(value);
                return self.asm.emit(UZP1, [to, longs, longs]);
            }
            (F64, F32) if self.has_all_lanes() => &[FCVTN_S, DUP_S],
            (F64, F32) => &[FCVTN_S],
            (F32, F64) => &[FCVTL_D],
            (F32, I32) => &[FCVTZS],
            (I32, F32) => &[SCVTF],
            (I32, F64) => &[SXTL_D, SCVTF.on(Class::Wide)],
            (I32, I64) => &[SXTL_D],
            (U32, I64) => &[UXTL_D],
            _ => unreachable!("a cast from {from:?} to {ty:?} is composed of others"),
        };
        self.in_turn(forms, to, value);
    }

    /// The instruction gives 0 for a NaN, and the greatest integer for what is beyond that.
    fn nearest(&mut self, to: u8, a: Reg) {
        let [beyond, least] = [2_147_483_648_f32.to_bits() as i32, i32::MIN].map(|word| {
            let constant = self.words(|_| word);
            self.load_recent(constant)
        });
        let a = self.held(a);
        self.asm.emit(FCMGT, [T1, beyond, a]);
        self.asm.emit(FCVTNS, [to, a]);
        self.select(to, T1, to, least);
    }

    fn binary(&mut self, op: BinaryOp, ty: Ty, to: u8, a: u8, b: u8) {
        use BinaryOp::*;
        let (class, is_float) = (Class::of(ty), ty.dtype().is_float());
        let form = match (op, ty) {
            (Eq | Ne | Lt | Le, _) => return self.comparison(op, ty, to, a, b),
            (Add, _) if is_float => FADD.on(class),
            (Sub, _) if is_float => FSUB.on(class),
            (Mul, _) if is_float => FMUL.on(class),
            (Div, _) if is_float => FDIV.on(class),
            (Max, _) if is_float => FMAX.on(class),
            (Min, _) if is_float => FMIN.on(class),
            (Mul | Div | Rem, Ty::I64) => return self.lane_by_lane(op, to, a, b),
            (Max | Min, Ty::I64) => {
                self.asm.emit(CMGT.on(class), if op == Max { [T0, a, b] } else { [T0, b, a] });
                return self.select(to, T0, a, b);
            }
            (Max, Ty::U32) => UMAX,
            (Min, Ty::U32) => UMIN,
            (Add, _) => ADD.on(class),
            (Sub, _) => SUB.on(class),
            (Mul, _) => MUL,
            (Max, _) => SMAX,
            (Min, _) => SMIN,
            (And, _) => AND,
            (Or, _) => ORR,
            (Xor, _) => EOR,
            (Div | Rem | Pow | Shl | Shr, _) => unreachable!("{op} of {ty:?} does not come here"),
        };
        self.asm.emit(form, [to, a, b]);
    }

    /// Multiplies or divides `I64`s in integer registers.
    fn lane_by_lane(&mut self, op: BinaryOp, to: u8, a: u8, b: u8) {
        for lane in 0..2 {
            self.asm.emit_with(UMOV, [I0, a], lane);
            self.asm.emit_with(UMOV, [I1, b], lane);
            self.asm.emit(if op == BinaryOp::Mul { MUL_X } else { SDIV }, [I2, I0, I1]);
            if op == BinaryOp::Rem {
                self.asm.emit(MSUB, [I2, I2, I1, I0]);
            }
            self.asm.emit_with(INS, [to, I2], lane);
        }
    }

    fn comparison(&mut self, op: BinaryOp, ty: Ty, to: u8, a: u8, b: u8) {
        let [equal, greater, not_less] = match ty {
            Ty::F32 | Ty::F64 => [FCMEQ, FCMGT, FCMGE],
            Ty::U32 => [CMEQ, CMHI, CMHS],
            Ty::I32 | Ty::I64 | Ty::Bool => [CMEQ, CMGT, CMGE],
        };
        let form = match op {
            BinaryOp::Lt => greater,
            BinaryOp::Le => not_less,
            _ => equal,
        };
        self.asm.emit(form.on(Class::of(ty)), [to, b, a]);
        if op == BinaryOp::Ne {
            self.asm.emit(MVN, [to, to]);
        }
        if Class::of(ty) == Class::Wide {
            self.asm.emit(UZP1, [to, to, to]);
        }
    }

    fn shift(&mut self, op: BinaryOp, ty: Ty, to: u8, a: Reg, count: Reg) {
        let (class, a) = (Class::of(ty), self.held(a));
        let [by_number, by_lanes] = match (op, ty) {
            (BinaryOp::Shl, _) => [SHL, USHL],
            (_, Ty::U32) => [USHR, USHL],
            _ => [SSHR, SSHL],
        }
        .map(|form| form.on(class));
        let number = self.function[count].constant.map(|bits| bits as i64);
        if let Some(number) = number.filter(|&number| by_number.holds(number)) {
            return self.asm.emit_with(by_number, [to, a], number);
        }
        // The instruction takes a count's low byte, as signed. So counts are saturated to 7 bits.
        let (count, spare_bits) = (self.held(count), 8 * ty.dtype().size() as i64 - 7);
        self.asm.emit_with(UQSHL.on(class), [T1, count], spare_bits);
        self.asm.emit_with(USHR.on(class), [T1, T1], spare_bits);
        if op == BinaryOp::Shr {
            self.asm.emit(NEG.on(class), [T1, T1]);
        }
        self.asm.emit(by_lanes, [to, a, T1]);
    }

    /// Each of the three instructions overwrites another of its operands.
    fn select(&mut self, to: u8, mask: u8, if_set: u8, if_clear: u8) {
        if to == if_clear {
            self.asm.emit(BIT, [to, if_set, mask]);
        } else if to == if_set {
            self.asm.emit(BIF, [to, if_clear, mask]);
        } else {
            self.copy(to, mask);
            self.asm.emit(BSL, [to, if_set, if_clear]);
        }
    }

    /// The instruction adds to its result, which must so start as `c`.
    fn fma(&mut self, class: Class, negated: [bool; 2], to: u8, [a, b, c]: [Reg; 3]) {
        let [a, b] = [a, b].map(|factor| self.held(factor));
        let sum = if to == a || to == b { T0 } else { to };
        if negated[1] {
            self.in_turn(&[FNEG.on(class)], sum, c)
        } else {
            self.fetch(sum, c)
        }
        self.asm.emit(if negated[0] { FMLS } else { FMLA }.on(class), [sum, a, b]);
        self.copy(to, sum);
    }

    fn shuffle(&mut self, shuffle: Shuffle, class: Class, to: u8, a: Reg) {
        let (a, lanes) = (self.held(a), self.function.lanes);
        let words = if class == Class::Wide { 2 } else { 1 };
        match shuffle {
            Shuffle::Swap(distance) if distance * words == 1 => self.asm.emit(REV64, [to, a]),
            Shuffle::Swap(distance) if distance * words == 2 => self.asm.emit(EXT_HALF, [to, a, a]),
            Shuffle::Last if words == 1 => self.asm.emit_with(DUP_S, [to, a], lanes as i64 - 1),
            _ => {
                let pick = |word| (shuffle.source(word / words, lanes) * words + word % words) % 4;
                let picks = self.picks(pick);
                self.asm.emit(TBL, [to, a, picks]);
            }
        }
    }
}

fn unary(op: UnaryOp) -> Form {
    match op {
        UnaryOp::Round => FRINTN,
        UnaryOp::Floor => FRINTM,
        UnaryOp::Ceil => FRINTP,
        UnaryOp::Sqrt => FSQRT,
        _ => unreachable!("{op} is expanded before it reaches a function"),
    }
}
