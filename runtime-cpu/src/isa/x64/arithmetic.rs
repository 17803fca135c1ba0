//! Ops on vectors. The result's register may be an operand's, or `T0`, so it is written last.

use iced_x86::code_asm::*;
use pleach_graph::{BinaryOp, UnaryOp};
use pleach_kernel::Ty;

use super::Emitted;
use super::emitter::{Emitter, Operand, T0, T1, exchange, slot, xmm, ymm, zmm};
use crate::vector_ir::{Class, Op, Reg, Shuffle, Statement};

// The predicates of `vcmpps`.
const EQUAL: i32 = 0;
const LESS: i32 = 0x11;
const LESS_OR_EQUAL: i32 = 0x12;
const UNORDERED: i32 = 3;
const UNEQUAL: i32 = 4;
pub(super) const ORDERED: i32 = 7;
pub(super) const GREATER_OR_EQUAL: i32 = 0x1D;

// The modes of `vroundps`.
const TO_EVEN: i32 = 0;
const DOWN: i32 = 1;
const UP: i32 = 2;
const TOWARDS_ZERO: i32 = 3;
const NO_EXCEPTIONS: i32 = 8;

/// Emits the first instruction for `F32` and the second for `F64`.
macro_rules! float {
    ($emitter:expr, $ty:expr, $single:ident $double:ident $($operands:tt)*) => {
        if $ty == Ty::F32 { emit!($emitter, $single $($operands)*) } else { emit!($emitter, $double $($operands)*) }
    };
}

impl Emitter<'_> {
    /// Computes `op`, which sets `reg`, into `to`.
    pub(super) fn compute_vector(&mut self, reg: Reg, op: Op, to: u8) -> Emitted {
        let class = self.function[reg].class;
        match op {
            Op::Constant(class, bits) => {
                let constant = self.repeated(class, bits);
                self.copy(to, constant)
            }
            Op::LaneNumbers => {
                let numbers = self.words(|lane| lane as i32);
                self.copy(to, numbers)
            }
            Op::Splat(integer) => {
                let integer = self.in_register(integer, rax)?;
                self.asm.vmovq(xmm(to), integer)?;
                self.spread_first(to)
            }
            Op::Copy(from) => {
                let from = self.source(from);
                self.copy(to, from)
            }
            Op::Load(access) if self.can_load(&access) => self.load(&access, to),
            Op::Load(access) => {
                self.delegate(&Statement::Set(reg, op), &access)?;
                self.copy(to, slot(exchange(0)))
            }
            Op::Unary(op, ty, a) => self.unary(op, ty, to, a),
            Op::Truncate(a) => self.round(TOWARDS_ZERO, Ty::F64, to, a),
            Op::Nearest(a) => emit!(self, vcvtps2dq to; self.source(a)),
            Op::Binary(op @ (BinaryOp::Div | BinaryOp::Rem), Ty::I64, a, b) => {
                self.divide_longs(op, to, [a, b])
            }
            Op::Binary(op, ty, a, b) => self.binary(op, ty, to, a, b),
            Op::LoadQuads { address, apart } => self.load_quads(to, address, apart),
            Op::Interleave { upper, a, b } => {
                let (a, b) = (self.held(a, T0)?, self.source(b));
                if upper {
                    emit!(self, vunpckhps to, a; b)
                } else {
                    emit!(self, vunpcklps to, a; b)
                }
            }
            Op::Blend { picked, a, b } => {
                let (a, b) = (self.held(a, T0)?, self.source(b));
                self.blend(to, a, b, picked.into())
            }
            Op::Fma { ty, negated, operands } => {
                let operands = operands.map(|operand| self.source(operand));
                self.fma(ty, negated, to, operands)
            }
            Op::Select(mask, if_set, if_clear) => self.select(class, to, mask, if_set, if_clear),
            Op::Convert { from, to: ty, value } => self.convert(from, ty, to, value),
            Op::RoundToHalf(a) => self.round_to_half(to, a),
            Op::Shuffle(shuffle, a) => self.shuffle(shuffle, class, to, a),
            _ => unreachable!("{op:?} gives no vector in registers"),
        }
    }

    fn unary(&mut self, op: UnaryOp, ty: Ty, to: u8, a: Reg) -> Emitted {
        match op {
            UnaryOp::Round => self.round(TO_EVEN, ty, to, a),
            UnaryOp::Floor => self.round(DOWN, ty, to, a),
            UnaryOp::Ceil => self.round(UP, ty, to, a),
            UnaryOp::Sqrt => float!(self, ty, vsqrtps vsqrtpd to; self.source(a)),
            _ => unreachable!("{op} is expanded before it reaches a function"),
        }
    }

    fn round(&mut self, mode: i32, ty: Ty, to: u8, a: Reg) -> Emitted {
        let (a, mode) = (self.source(a), mode | NO_EXCEPTIONS);
        match ty {
            _ if self.has_avx512() => float!(self, ty, vrndscaleps vrndscalepd to; a; mode),
            Ty::F32 => sourced!(a, ymm, |a| self.asm.vroundps(ymm(to), a, mode)),
            _ => sourced!(a, ymm, |a| self.asm.vroundpd(ymm(to), a, mode)),
        }
    }

    /// Divides lane by lane.
    fn divide_longs(&mut self, op: BinaryOp, to: u8, operands: [Reg; 2]) -> Emitted {
        for (position, operand) in operands.into_iter().enumerate() {
            let register = self.held(operand, T1)?;
            self.spill(slot(exchange(position)), register)?;
        }
        for at in (0..self.isa.lanes() / 2).map(|lane| lane * size_of::<i64>()) {
            self.asm.mov(rax, slot(exchange(0) + at))?;
            self.asm.cqo()?;
            self.asm.idiv(qword_ptr(slot(exchange(1) + at)))?;
            self.asm.mov(slot(exchange(0) + at), if op == BinaryOp::Div { rax } else { rdx })?;
        }
        self.copy(to, slot(exchange(0)))
    }

    fn binary(&mut self, op: BinaryOp, ty: Ty, to: u8, left: Reg, right: Reg) -> Emitted {
        use BinaryOp::*;
        let (mut a, mut b) = (self.source(left), self.source(right));
        let is_float = ty.dtype().is_float();
        let is_number = |bits| !ty.scalar(bits).to_f64().is_nan();
        if is_float
            && matches!(op, Max | Min)
            && self.function[right].constant.is_some_and(is_number)
        {
            // These give their second operand if either is a NaN.
            let b = self.loaded(b, T1)?;
            return if op == Max {
                float!(self, ty, vmaxps vmaxpd to, b; a)
            } else {
                float!(self, ty, vminps vminpd to, b; a)
            };
        }
        if op.is_commutative() && matches!(a, Operand::Memory(_)) {
            (a, b) = (b, a);
        }
        let a = self.loaded(a, T0)?;
        match (op, ty) {
            (Eq | Ne | Lt | Le, _) => self.comparison(op, ty, to, a, b),
            (Max | Min, _) if is_float => self.extreme_float(op, ty, to, a, b),
            (Add, _) if is_float => float!(self, ty, vaddps vaddpd to, a; b),
            (Sub, _) if is_float => float!(self, ty, vsubps vsubpd to, a; b),
            (Mul, _) if is_float => float!(self, ty, vmulps vmulpd to, a; b),
            (Div, _) => float!(self, ty, vdivps vdivpd to, a; b),
            (And, _) => emit!(self, vandps to, a; b),
            (Or, _) => emit!(self, vorps to, a; b),
            (Xor, _) => emit!(self, vxorps to, a; b),
            (Max | Min | Shr | Mul, Ty::I64) if !self.has_avx512() => {
                self.missing_from_avx2(op, to, a, b)
            }
            (Add, Ty::I64) => emit!(self, vpaddq to, a; b),
            (Sub, Ty::I64) => emit!(self, vpsubq to, a; b),
            (Mul, Ty::I64) => emit!(self, vpmullq to, a; b),
            (Max, Ty::I64) => emit!(self, vpmaxsq to, a; b),
            (Min, Ty::I64) => emit!(self, vpminsq to, a; b),
            (Shl, Ty::I64) => emit!(self, vpsllvq to, a; b),
            (Shr, Ty::I64) => emit!(self, vpsravq to, a; b),
            (Max, Ty::U32) => emit!(self, vpmaxud to, a; b),
            (Min, Ty::U32) => emit!(self, vpminud to, a; b),
            (Shr, Ty::U32) => emit!(self, vpsrlvd to, a; b),
            (Add, _) => emit!(self, vpaddd to, a; b),
            (Sub, _) => emit!(self, vpsubd to, a; b),
            (Mul, _) => emit!(self, vpmulld to, a; b),
            (Max, _) => emit!(self, vpmaxsd to, a; b),
            (Min, _) => emit!(self, vpminsd to, a; b),
            (Shl, _) => emit!(self, vpsllvd to, a; b),
            (Shr, _) => emit!(self, vpsravd to, a; b),
            (Rem | Pow, _) => unreachable!("{op} is expanded before it reaches a function"),
        }
    }

    /// The instruction passes on a NaN in `b`, and this one in `a` too.
    fn extreme_float(&mut self, op: BinaryOp, ty: Ty, to: u8, a: u8, b: Operand) -> Emitted {
        if op == BinaryOp::Max {
            float!(self, ty, vmaxps vmaxpd T1, a; b)
        } else {
            float!(self, ty, vminps vminpd T1, a; b)
        }?;
        if self.has_avx512() {
            self.compare_into_k1(ty, a, a.into(), UNORDERED)?;
            return self.blend_by_k1(Class::of(ty), to, T1, a.into());
        }
        self.compare_floats(ty, T0, a, a.into(), UNORDERED)?;
        emit!(self, vorps to, T0; T1)
    }

    fn missing_from_avx2(&mut self, op: BinaryOp, to: u8, a: u8, b: Operand) -> Emitted {
        let (to, spare, a) = (ymm(to), ymm(T1), ymm(a));
        if op == BinaryOp::Mul {
            // The product of the low halves, and in the high half the sum of the two cross products.
            let to_high_halves =
                self.bytes(|at| if at % 8 < 4 { 0x80 } else { (at % 16 / 8 * 4 + at % 4) as u8 });
            self.asm.vpshufd(spare, a, 0b10_11_00_01)?;
            sourced!(b, ymm, |b| self.asm.vpmulld(spare, spare, b))?;
            sourced!(b, ymm, |b| self.asm.vpmuludq(ymm(T0), a, b))?;
            self.asm.vphaddd(spare, spare, spare)?;
            self.asm.vpshufb(spare, spare, to_high_halves)?;
            return self.asm.vpaddq(to, ymm(T0), spare);
        }
        if op == BinaryOp::Shr {
            // Zeros are shifted into the complement of a negative number.
            self.asm.vpxor(spare, spare, spare)?;
            self.asm.vpcmpgtq(spare, spare, a)?;
            self.asm.vpxor(ymm(T0), a, spare)?;
            sourced!(b, ymm, |b| self.asm.vpsrlvq(ymm(T0), ymm(T0), b))?;
            return self.asm.vpxor(to, ymm(T0), spare);
        }
        sourced!(b, ymm, |b| self.asm.vpcmpgtq(spare, a, b))?;
        if op == BinaryOp::Max {
            self.invert(T1, T1)?;
        }
        sourced!(b, ymm, |b| self.asm.vblendvpd(to, a, b, spare))
    }

    fn invert(&mut self, to: u8, from: u8) -> Emitted {
        let ones = self.words(|_| -1);
        emit!(self, vxorps to, from; ones)
    }

    fn compare_into_k1(&mut self, ty: Ty, a: u8, b: Operand, predicate: i32) -> Emitted {
        // Integers have the first eight predicates of floats.
        let (a, integer) = (zmm(a), predicate & 7);
        sourced!(b, zmm, |b| match ty {
            Ty::F32 => self.asm.vcmpps(k1, a, b, predicate),
            Ty::F64 => self.asm.vcmppd(k1, a, b, predicate),
            Ty::I64 => self.asm.vpcmpq(k1, a, b, integer),
            Ty::U32 => self.asm.vpcmpud(k1, a, b, integer),
            Ty::I32 | Ty::Bool => self.asm.vpcmpd(k1, a, b, integer),
        })
    }

    /// With AVX2, the lanes of the result are as wide as the operands'.
    pub(super) fn compare_floats(
        &mut self,
        ty: Ty,
        to: u8,
        a: u8,
        b: Operand,
        predicate: i32,
    ) -> Emitted {
        match ty {
            _ if self.has_avx512() => {
                self.compare_into_k1(ty, a, b, predicate)?;
                self.asm.vpmovm2d(zmm(to), k1)
            }
            Ty::F32 => sourced!(b, ymm, |b| self.asm.vcmpps(ymm(to), ymm(a), b, predicate)),
            _ => sourced!(b, ymm, |b| self.asm.vcmppd(ymm(to), ymm(a), b, predicate)),
        }
    }

    fn comparison(&mut self, op: BinaryOp, ty: Ty, to: u8, a: u8, b: Operand) -> Emitted {
        let predicate = match op {
            BinaryOp::Eq => EQUAL,
            BinaryOp::Ne => UNEQUAL,
            BinaryOp::Lt => LESS,
            _ => LESS_OR_EQUAL,
        };
        if self.has_avx512() || ty.dtype().is_float() {
            self.compare_floats(ty, to, a, b, predicate)?;
        } else {
            self.compare_integers(op, ty, to, a, b)?;
        }
        match Class::of(ty) {
            Class::Wide if !self.has_avx512() => self.low_halves(to, to.into()),
            Class::Wide if self.has_all_lanes() => self.spread_first(to),
            _ => Ok(()),
        }
    }

    /// AVX2 can only ask whether signed integers are equal, or one is the greater.
    fn compare_integers(
        &mut self,
        op: BinaryOp,
        ty: Ty,
        to: u8,
        mut a: u8,
        mut b: Operand,
    ) -> Emitted {
        let is_order = matches!(op, BinaryOp::Lt | BinaryOp::Le);
        if is_order && ty == Ty::U32 {
            let (sign, held) = (self.words(|_| i32::MIN), self.loaded(b, T1)?);
            emit!(self, vxorps T0, a; sign)?;
            emit!(self, vxorps T1, held; sign)?;
            (a, b) = (T0, T1.into());
        }
        if op == BinaryOp::Lt {
            (a, b) = (self.loaded(b, T1)?, a.into());
        }
        sourced!(b, ymm, |b| match (is_order, ty) {
            (true, Ty::I64) => self.asm.vpcmpgtq(ymm(to), ymm(a), b),
            (true, _) => self.asm.vpcmpgtd(ymm(to), ymm(a), b),
            (false, Ty::I64) => self.asm.vpcmpeqq(ymm(to), ymm(a), b),
            (false, _) => self.asm.vpcmpeqd(ymm(to), ymm(a), b),
        })?;
        if matches!(op, BinaryOp::Ne | BinaryOp::Le) { self.invert(to, to) } else { Ok(()) }
    }

    fn blend_by_k1(&mut self, class: Class, to: u8, if_clear: u8, if_set: Operand) -> Emitted {
        sourced!(if_set, zmm, |if_set| match class {
            Class::Wide => self.asm.vblendmpd(zmm(to).k1(), zmm(if_clear), if_set),
            _ => self.asm.vblendmps(zmm(to).k1(), zmm(if_clear), if_set),
        })
    }

    fn select(&mut self, class: Class, to: u8, mask: Reg, if_set: Reg, if_clear: Reg) -> Emitted {
        let (if_set, if_clear) = (self.source(if_set), self.held(if_clear, T0)?);
        if self.has_avx512() {
            self.load_k1(mask)?;
            return self.blend_by_k1(class, to, if_clear, if_set);
        }
        let mask = self.mask_for(class, mask)?;
        sourced!(if_set, ymm, |if_set| self.asm.vblendvps(
            ymm(to),
            ymm(if_clear),
            if_set,
            ymm(mask)
        ))
    }

    /// A register with `mask` in lanes of `class`, for AVX2. It may be `T1`.
    pub(super) fn mask_for(&mut self, class: Class, mask: Reg) -> Emitted<u8> {
        let mask = self.held(mask, T1)?;
        if class == Class::Wide {
            self.asm.vpmovsxdq(ymm(T1), xmm(mask)).map(|()| T1)
        } else {
            Ok(mask)
        }
    }

    /// The instruction overwrites one of its operands, and only its last can be in memory.
    fn fma(&mut self, ty: Ty, negated: [bool; 2], to: u8, mut operands: [Operand; 3]) -> Emitted {
        macro_rules! signed {
            ($add:ident $add_d:ident $sub:ident $sub_d:ident $nadd:ident $nadd_d:ident $nsub:ident $nsub_d:ident, $second:expr; $third:expr) => {
                match negated {
                    [false, false] => float!(self, ty, $add $add_d to, $second; $third),
                    [false, true] => float!(self, ty, $sub $sub_d to, $second; $third),
                    [true, false] => float!(self, ty, $nadd $nadd_d to, $second; $third),
                    [true, true] => float!(self, ty, $nsub $nsub_d to, $second; $third),
                }
            };
        }
        let target = Operand::Register(to);
        if !operands.contains(&target) {
            let moved = operands
                .iter()
                .position(|operand| matches!(operand, Operand::Memory(_)))
                .unwrap_or(2);
            self.copy(to, operands[moved])?;
            operands[moved] = target;
        }
        let [mut a, mut b, c] = operands;
        if b == target || (c == target && matches!(a, Operand::Memory(_))) {
            (a, b) = (b, a);
        }
        match (b, c) {
            _ if c == target => {
                let a = self.loaded(a, T1)?;
                signed!(vfmadd231ps vfmadd231pd vfmsub231ps vfmsub231pd vfnmadd231ps vfnmadd231pd vfnmsub231ps vfnmsub231pd, a; b)
            }
            (Operand::Memory(_), Operand::Register(c)) => {
                signed!(vfmadd132ps vfmadd132pd vfmsub132ps vfmsub132pd vfnmadd132ps vfnmadd132pd vfnmsub132ps vfnmsub132pd, c; b)
            }
            _ => {
                let b = self.loaded(b, T1)?;
                signed!(vfmadd213ps vfmadd213pd vfmsub213ps vfmsub213pd vfnmadd213ps vfnmadd213pd vfnmsub213ps vfnmsub213pd, b; c)
            }
        }
    }

    fn shuffle(&mut self, shuffle: Shuffle, class: Class, to: u8, a: Reg) -> Emitted {
        let (a, lanes) = (self.source(a), self.function.lanes);
        let words = if class == Class::Wide { 2 } else { 1 };
        let pick = |lane: usize| shuffle.source(lane, lanes);
        // Moves within 128 bits have a quicker instruction.
        match shuffle {
            Shuffle::Swap(distance) if distance * words == 1 => {
                emit!(self, vpshufd to; a; 0b10_11_00_01)
            }
            Shuffle::Swap(distance) if distance * words == 2 => {
                emit!(self, vpshufd to; a; 0b01_00_11_10)
            }
            _ if class == Class::Wide && !self.has_avx512() => {
                let picks: i32 = (0..4).map(|lane| (pick(lane) as i32 % 4) << (2 * lane)).sum();
                sourced!(a, ymm, |a| self.asm.vpermpd(ymm(to), a, picks))
            }
            _ => self.permute(to, a, |word| pick(word / words) * words + word % words),
        }
    }
}
