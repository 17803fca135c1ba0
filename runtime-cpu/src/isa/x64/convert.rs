//! Casts between the types of lanes.

use pleach_kernel::Ty;

use super::Emitted;
use super::arithmetic::{GREATER_OR_EQUAL, ORDERED};
use super::emitter::{Emitter, Operand, T0, T1, exchange, slot};
use crate::vector_ir::{Class, Reg};

/// The rounding of `vcvtps2ph`.
pub(super) const TO_NEAREST: i32 = 0;

impl Emitter<'_> {
    pub(super) fn convert(&mut self, from: Ty, ty: Ty, to: u8, value: Reg) -> Emitted {
        use Ty::*;
        let a = self.held(value, T0)?;
        match (from, ty) {
            (I64, I32 | U32) => return self.low_halves(to, a.into()),
            (F32, I32) => self.saturate(to, a),
            (I32, F32) => emit!(self, vcvtdq2ps to; a),
            _ => sized!(self, |full, half| match (from, ty) {
                (F64, F32) => self.asm.vcvtpd2ps(half(to), full(a)),
                (F32, F64) => self.asm.vcvtps2pd(full(to), half(a)),
                (I32, F64) => self.asm.vcvtdq2pd(full(to), half(a)),
                (I32, I64) => self.asm.vpmovsxdq(full(to), half(a)),
                (U32, I64) => self.asm.vpmovzxdq(full(to), half(a)),
                _ => unreachable!("there is no instruction from {from:?} to {ty:?}"),
            }),
        }?;
        let narrows = (Class::of(from), Class::of(ty)) == (Class::Wide, Class::Narrow);
        if narrows && self.has_all_lanes() { self.spread_first(to) } else { Ok(()) }
    }

    /// The low 32 bits of each 64-bit lane, and then the same again.
    pub(super) fn low_halves(&mut self, to: u8, from: Operand) -> Emitted {
        let words = self.isa.lanes();
        self.permute(to, from, |lane| 2 * lane % words)
    }

    /// The instruction gives the least integer for whatever is out of range.
    fn saturate(&mut self, to: u8, a: u8) -> Emitted {
        let (beyond, is_beyond) =
            (self.words(|_| 2_147_483_648_f32.to_bits() as i32), slot(exchange(0)));
        self.compare_floats(Ty::F32, T1, a, beyond.into(), GREATER_OR_EQUAL)?;
        self.spill(is_beyond, T1)?;
        self.compare_floats(Ty::F32, T1, a, a.into(), ORDERED)?;
        emit!(self, vandps T1, T1; a)?;
        emit!(self, vcvttps2dq T1; T1)?;
        emit!(self, vxorps to, T1; is_beyond)
    }

    pub(super) fn round_to_half(&mut self, to: u8, value: Reg) -> Emitted {
        let a = self.held(value, T0)?;
        sized!(self, |full, half| {
            self.asm.vcvtps2ph(half(to), full(a), TO_NEAREST)?;
            self.asm.vcvtph2ps(full(to), half(to))
        })
    }
}
