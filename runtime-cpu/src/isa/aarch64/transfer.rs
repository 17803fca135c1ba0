//! Loads and stores. Elements of one or two bytes are *packed* into the start of a register on
//! their way, and *widened* from there. No instruction takes a mask, so branches pass over lanes.

use pleach_graph::DType;

use super::emitter::{Emitter, I1, I2, Place, T0, T1};
use super::forms::*;
use super::instruction::Form;
use crate::isa::pieces::pieces;
use crate::vector_ir::{Access, Lanes, Reg};

/// The instructions that move bytes one way, by the logarithm of their number.
#[derive(Clone, Copy)]
struct Direction {
    /// Those at the start of a register.
    first: &'static [Form],
    /// Those of any lane.
    lane: &'static [Form],
}

const IN: Direction = Direction { first: LDR, lane: LD1 };
const OUT: Direction = Direction { first: STR, lane: ST1 };

/// The instructions that widen elements of `dtype`, and those that pack them.
fn conversions(dtype: DType) -> [&'static [Form]; 2] {
    match dtype {
        DType::F16 => [&[FCVTL_S], &[FCVTN_H]],
        DType::BF16 => [&[SHLL_S], &[SHRN_H]],
        DType::I16 => [&[SXTL_S], &[XTN_H]],
        DType::U16 => [&[UXTL_S], &[XTN_H]],
        DType::I8 => [&[SXTL_H, SXTL_S], &[XTN_H, XTN_B]],
        DType::U8 | DType::Bool => [&[UXTL_H, UXTL_S], &[XTN_H, XTN_B]],
        _ => [&[], &[]],
    }
}

impl Emitter<'_> {
    pub(super) fn load(&mut self, access: &Access, to: u8) {
        let size = access.dtype.size();
        let packed = match access.lanes {
            Lanes::Strided { stride: 0, .. } => {
                let from = self.locate(access.address, size, ADD_NUMBER);
                let from = self.pointer(from);
                self.asm.emit(LD1R[size.ilog2() as usize], [to, from]);
                to
            }
            Lanes::Strided { stride: 1, .. } => self.carry(IN, access, to),
            Lanes::Strided { stride: stride @ -2..=2, count: 4 } if size == 4 => {
                self.load_by_windows(access, to, stride.into())
            }
            _ => {
                self.asm.emit(MOVI_ZERO, [T0]);
                self.carry(IN, access, T0)
            }
        };
        self.chain(conversions(access.dtype)[0], to, packed);
    }

    /// Loads four 32-bit elements that are close together, from one or two vectors that cover them.
    fn load_by_windows(&mut self, access: &Access, to: u8, stride: i64) -> u8 {
        let first = self.locate(access.address, 4, LDR_Q);
        let (least, greatest) = (3 * stride.min(0), 3 * stride.max(0));
        self.transfer(LDR_Q, T0, first.skip(4 * least));
        // The second window starts with the last element of the first.
        let picks = self.picks(|lane| {
            let within = (lane as i64 * stride - least) as usize;
            within + usize::from(within > 3)
        });
        if greatest - least == 3 {
            self.asm.emit(TBL, [to, T0, picks]);
        } else {
            self.transfer(LDR_Q, T1, first.skip(4 * (greatest - 3)));
            self.asm.emit(TBL_OF_TWO, [to, picks]);
        }
        to
    }

    pub(super) fn store_lanes(&mut self, access: &Access, value: Reg) {
        let ([_, packing], value) = (conversions(access.dtype), self.held(value));
        let packed = if packing.is_empty() { value } else { T0 };
        self.chain(packing, packed, value);
        self.carry(OUT, access, packed);
    }

    /// Moves the elements of `access` between memory and the register `packed`, which it gives back.
    fn carry(&mut self, direction: Direction, access: &Access, packed: u8) -> u8 {
        let (size, lanes) = (access.dtype.size(), self.function.lanes);
        if let Lanes::Strided { stride: 1, count } = access.lanes {
            let widest = direction.first[(count * size).ilog2() as usize];
            let place = self.locate(access.address, size, widest);
            self.carry_adjacent(direction, packed, place, count * size);
            return packed;
        }
        let form = direction.lane[size.ilog2() as usize];
        let place = self.locate(access.address, size, ADD_NUMBER);
        let strided = |stride: i32| {
            move |emitter: &mut Self, lane: i64| {
                emitter.pointer(place.skip(lane * i64::from(stride) * size as i64))
            }
        };
        match access.lanes {
            Lanes::Strided { stride, count } => {
                self.carry_each(form, packed, count, false, strided(stride))
            }
            Lanes::Masked(mask) => {
                self.mask_bits(mask);
                self.asm.emit_with(CMN_NUMBER, [I2], 1);
                let is_partial = self.asm.branch(B_NE, []);
                self.carry_adjacent(direction, packed, place, lanes * size);
                let is_done = self.asm.branch(B, []);
                self.asm.land(is_partial);
                self.carry_each(form, packed, lanes, true, strided(1));
                self.asm.land(is_done);
            }
            Lanes::Scattered { offsets, mask } => {
                let is_masked = self.function[mask].constant != Some(u32::MAX.into());
                if is_masked {
                    self.mask_bits(mask);
                }
                let (offsets, first) = (self.held(offsets), self.pointer(place));
                self.carry_each(form, packed, lanes, is_masked, |emitter, lane| {
                    emitter.asm.emit_with(SMOV, [I1, offsets], lane);
                    emitter.asm.emit_with(ADD_SHIFTED, [I1, first, I1], size.ilog2().into());
                    I1
                });
            }
        }
        packed
    }

    fn carry_adjacent(&mut self, direction: Direction, packed: u8, place: Place, bytes: usize) {
        for (at, size) in pieces(bytes) {
            let order = size.ilog2() as usize;
            if at == 0 {
                self.transfer(direction.first[order], packed, place);
            } else {
                let pointer = self.pointer(place.skip(at.into()));
                self.asm.emit_with(direction.lane[order], [packed, pointer], (at / size).into());
            }
        }
    }

    /// Moves `count` lanes one by one, each by the register that `point` gives. If it `is_masked`,
    /// those that are clear in the [mask's bits](Self::mask_bits) are passed over.
    fn carry_each(
        &mut self,
        form: Form,
        packed: u8,
        count: usize,
        is_masked: bool,
        point: impl Fn(&mut Self, i64) -> u8,
    ) {
        for (lane, &test) in (0..).zip(&TBZ[..count]) {
            let is_clear = is_masked.then(|| self.asm.branch(test, [I2]));
            let pointer = point(self, lane);
            self.asm.emit_with(form, [packed, pointer], lane);
            is_clear.into_iter().for_each(|branch| self.asm.land(branch));
        }
    }

    /// Sets each 16 bits of `I2` to a lane of `mask`. With only two lanes, they come twice.
    pub(super) fn mask_bits(&mut self, mask: Reg) {
        let mask = self.held(mask);
        let forms: &[Form] = if self.has_all_lanes() { &[XTN_H] } else { &[XTN_H, DUP_S] };
        self.chain(forms, T1, mask);
        self.asm.emit(UMOV, [I2, T1]);
    }
}
