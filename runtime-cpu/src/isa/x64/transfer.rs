//! Loads and stores. Elements of one or two bytes are *packed* into the start of a register on
//! their way, and *widened* from there.

use iced_x86::code_asm::*;
use pleach_graph::DType;
use pleach_kernel::Ty;

use super::Emitted;
use super::convert::TO_NEAREST;
use super::emitter::{Emitter, Operand, T0, T1, T2, exchange, slot, xmm, ymm, zmm};
use crate::isa::pieces::pieces;
use crate::vector_ir::{Access, Address, Class, Lanes, Reg};

impl Emitter<'_> {
    pub(super) fn can_load(&self, access: &Access) -> bool {
        match access.lanes {
            Lanes::Strided { .. } => true,
            Lanes::Masked(_) => access.dtype.size() >= 4 || self.has_avx512(),
            Lanes::Scattered { mask, .. } => access.dtype.size() >= 4 || self.is_all_set(mask),
        }
    }

    pub(super) fn can_store(&self, access: &Access) -> bool {
        match access.lanes {
            Lanes::Scattered { .. } => access.dtype.size() >= 4 && self.has_avx512(),
            _ => self.can_load(access),
        }
    }

    fn is_all_set(&self, mask: Reg) -> bool {
        self.function[mask].constant == Some(u32::MAX.into())
    }

    /// Whether `count` elements fill the lanes of a register.
    fn fills_register(&self, dtype: DType, count: usize) -> bool {
        count * dtype.size().max(4) == 4 * self.isa.lanes()
    }

    pub(super) fn load(&mut self, access: &Access, to: u8) -> Emitted {
        let (dtype, size) = (access.dtype, access.dtype.size());
        let from = self.address(access.address, size)?;
        match access.lanes {
            Lanes::Strided { stride: 0, .. } => self.broadcast(dtype, to, from),
            Lanes::Strided { stride: 1, count } if self.fills_register(dtype, count) => {
                self.widen(dtype, to, from.into())
            }
            Lanes::Strided { stride: 1, .. } | Lanes::Masked(_) if self.has_avx512() => {
                self.select_lanes(access.lanes)?;
                match (size, reach(access.lanes)) {
                    (8, _) => self.asm.vmovupd(zmm(to).k1().z(), from),
                    (4, ..=4) => self.asm.vmovups(xmm(to).k1().z(), from),
                    (4, ..=8) => self.asm.vmovups(ymm(to).k1().z(), from),
                    (4, _) => self.asm.vmovups(zmm(to).k1().z(), from),
                    (2, _) => self.asm.vmovdqu16(ymm(to).k1().z(), from),
                    _ => self.asm.vmovdqu8(xmm(to).k1().z(), from),
                }?;
                self.widen(dtype, to, to.into())
            }
            Lanes::Strided { stride: 1, count } if count * size <= 16 => {
                pieces(count * size)
                    .try_for_each(|(at, size)| self.insert(to, at, size, from + at))?;
                self.widen(dtype, to, to.into())
            }
            Lanes::Strided { stride: 1, count } => {
                let mask = self.words(|word| -i32::from(4 * word < count * size));
                self.copy(T1, mask)?;
                self.asm.vmaskmovps(ymm(to), ymm(T1), from)
            }
            Lanes::Masked(mask) => match self.mask_for(Class::of(Ty::of(dtype)), mask)? {
                mask if self.fills_register(dtype, self.function.lanes) => {
                    self.asm.vmaskmovps(ymm(to), ymm(mask), from)
                }
                mask => self.asm.vmaskmovps(xmm(to), xmm(mask), from),
            },
            Lanes::Strided { stride: stride @ -4..=4, count }
                if size == 4 && self.covers_a_register(stride, count) =>
            {
                self.load_by_windows(to, from, stride, count as i32)
            }
            Lanes::Strided { stride, count } => self
                .load_elements(dtype, to, count, |_, lane| Ok(from + lane * stride * size as i32)),
            Lanes::Scattered { offsets, mask } if self.is_all_set(mask) => {
                let offsets = self.offsets(offsets, from)?;
                self.spill(slot(exchange(1)), offsets)?;
                self.load_elements(dtype, to, self.function.lanes, |emitter, lane| {
                    emitter.asm.movsxd(rdx, dword_ptr(slot(exchange(1)) + 4 * lane))?;
                    Ok(rax + rdx * size as i32)
                })
            }
            Lanes::Scattered { offsets, mask } => self.gather(dtype, to, from, offsets, mask),
        }
    }

    /// Loads `count` lanes one by one, 16 bytes at a time, each from where `locate` says. On many
    /// processors that takes far less time than a gather.
    fn load_elements(
        &mut self,
        dtype: DType,
        to: u8,
        count: usize,
        mut locate: impl FnMut(&mut Self, i32) -> Emitted<AsmMemoryOperand>,
    ) -> Emitted {
        let (size, count) = (dtype.size() as i32, count as i32);
        for (nth, first) in (0..).zip((0..count).step_by(16 / dtype.size())) {
            let part = if nth == 0 { to } else { T1 };
            for lane in first..count.min(first + 16 / size) {
                let from = locate(self, lane)?;
                self.insert(part, (lane - first) * size, size, from)?;
            }
            if nth > 0 {
                self.insert_quad(to, nth, part.into())?;
            }
        }
        self.widen(dtype, to, to.into())
    }

    /// Loads `size` bytes to byte `at` of a register's first 16. At 0, it clears the rest.
    fn insert(&mut self, to: u8, at: i32, size: i32, from: AsmMemoryOperand) -> Emitted {
        let to = xmm(to);
        if at == 0 && size < 4 {
            self.asm.vxorps(to, to, to)?;
        }
        match (at, size) {
            (_, 16) => self.asm.vmovups(to, from),
            (0, 8) => self.asm.vmovsd(to, from),
            (_, 8) => self.asm.vmovhps_3(to, to, from),
            (0, 4) => self.asm.vmovss(to, from),
            (_, 4) => self.asm.vinsertps(to, to, from, (at / 4) << 4),
            (_, 2) => self.asm.vpinsrw(to, to, from, at / 2),
            _ => self.asm.vpinsrb(to, to, from, at),
        }
    }

    /// Sets the `nth` 16 bytes of a register.
    fn insert_quad(&mut self, to: u8, nth: i32, from: Operand) -> Emitted {
        sourced!(from, xmm, |from| match self.has_avx512() {
            true => self.asm.vinsertf32x4(zmm(to), zmm(to), from, nth),
            false => self.asm.vinsertf128(ymm(to), ymm(to), from, nth),
        })
    }

    /// See [`Op::LoadQuads`](crate::vector_ir::Op::LoadQuads).
    pub(super) fn load_quads(&mut self, to: u8, address: Address, apart: i32) -> Emitted {
        let first = self.address(address, 4)?;
        self.asm.vmovups(xmm(to), first)?;
        (1..self.function.lanes as i32 / 4)
            .try_for_each(|quad| self.insert_quad(to, quad, (first + 4 * quad * apart).into()))
    }

    /// Whether `count` 32-bit elements, `stride` apart, reach across a whole vector.
    fn covers_a_register(&self, stride: i32, count: usize) -> bool {
        count.saturating_sub(1) * stride.unsigned_abs() as usize + 1 >= self.isa.lanes()
    }

    /// Loads 32-bit elements that are close together, from a few whole vectors that cover them. The
    /// lanes past `count` repeat the last.
    fn load_by_windows(
        &mut self,
        to: u8,
        first: AsmMemoryOperand,
        stride: i32,
        count: i32,
    ) -> Emitted {
        let lanes = self.isa.lanes() as i32;
        let (least, greatest) = ((count - 1) * stride.min(0), (count - 1) * stride.max(0));
        let place = |lane: i32| lane.min(count - 1) * stride;
        if self.has_avx512() && (lanes..2 * lanes).contains(&(greatest - least)) {
            // The second vector ends with the last element, and so overlaps the first.
            let second = greatest + 1 - lanes;
            let picks = self.words(|lane| match place(lane as i32) {
                at if at < least + lanes => at - least,
                at => at - second + lanes,
            });
            self.copy(to, picks)?;
            self.asm.vmovups(zmm(T1), first + 4 * least)?;
            return self.asm.vpermi2ps(zmm(to), zmm(T1), first + 4 * second);
        }
        for start in (least..=greatest).step_by(lanes as usize) {
            let (target, start) =
                (if start == least { to } else { T1 }, start.min(greatest + 1 - lanes));
            let within = |lane: i32| place(lane) - start;
            self.permute(target, (first + 4 * start).into(), |lane| {
                within(lane as i32).rem_euclid(lanes) as usize
            })?;
            let picked: i32 = (0..lanes)
                .filter(|&lane| (0..lanes).contains(&within(lane)))
                .map(|lane| 1 << lane)
                .sum();
            if target == T1 {
                self.blend(to, to, T1.into(), picked)?;
            }
        }
        Ok(())
    }

    fn broadcast(&mut self, dtype: DType, to: u8, from: AsmMemoryOperand) -> Emitted {
        sized!(self, |full, half| match dtype.size() {
            8 => self.asm.vbroadcastsd(full(to), from),
            4 => self.asm.vbroadcastss(full(to), from),
            2 => self.asm.vpbroadcastw(half(to), from),
            _ => self.asm.vpbroadcastb(xmm(to), from),
        })?;
        self.widen(dtype, to, to.into())
    }

    fn widen(&mut self, dtype: DType, to: u8, from: Operand) -> Emitted {
        sized!(self, |full, half| match dtype {
            DType::F16 => sourced!(from, half, |from| self.asm.vcvtph2ps(full(to), from)),
            DType::BF16 => {
                sourced!(from, half, |from| self.asm.vpmovzxwd(full(to), from))?;
                self.asm.vpslld(full(to), full(to), 16)
            }
            DType::I16 => sourced!(from, half, |from| self.asm.vpmovsxwd(full(to), from)),
            DType::U16 => sourced!(from, half, |from| self.asm.vpmovzxwd(full(to), from)),
            DType::I8 => sourced!(from, xmm, |from| self.asm.vpmovsxbd(full(to), from)),
            DType::U8 | DType::Bool =>
                sourced!(from, xmm, |from| self.asm.vpmovzxbd(full(to), from)),
            _ => self.copy(to, from),
        })
    }

    /// Sets `k1` to the lanes that access an element.
    fn select_lanes(&mut self, lanes: Lanes) -> Emitted {
        match lanes {
            Lanes::Strided { count, .. } => {
                let bits = self.words(|_| (1 << count) - 1);
                self.asm.kmovw(k1, bits)
            }
            Lanes::Masked(mask) | Lanes::Scattered { mask, .. } => self.load_k1(mask),
        }
    }

    /// The register that holds `offsets`, which count from an address that is put in `rax`.
    fn offsets(&mut self, offsets: Reg, first: AsmMemoryOperand) -> Emitted<u8> {
        self.asm.lea(rax, first)?;
        self.held(offsets, T2)
    }

    fn gather(
        &mut self,
        dtype: DType,
        to: u8,
        from: AsmMemoryOperand,
        offsets: Reg,
        mask: Reg,
    ) -> Emitted {
        let (offsets, is_wide) = (self.offsets(offsets, from)?, dtype.size() == 8);
        emit!(self, vxorps T0, T0; T0)?;
        if self.has_avx512() {
            self.load_k1(mask)?;
        } else {
            // The instruction clears its mask.
            let mask = self.mask_for(Class::of(Ty::of(dtype)), mask)?;
            self.copy(T1, mask)?;
        }
        match (self.has_avx512(), is_wide) {
            (true, true) => self.asm.vgatherdpd(zmm(T0).k1(), rax + ymm(offsets) * 8),
            (true, false) => self.asm.vgatherdps(zmm(T0).k1(), rax + zmm(offsets) * 4),
            (false, true) => self.asm.vgatherdpd_3(ymm(T0), rax + xmm(offsets) * 8, ymm(T1)),
            _ if self.has_all_lanes() => {
                self.asm.vgatherdps_3(ymm(T0), rax + ymm(offsets) * 4, ymm(T1))
            }
            _ => self.asm.vgatherdps_3(xmm(T0), rax + xmm(offsets) * 4, xmm(T1)),
        }?;
        self.copy(to, T0)
    }

    pub(super) fn store_lanes(&mut self, access: &Access, value: Reg) -> Emitted {
        let (dtype, size) = (access.dtype, access.dtype.size());
        let to = self.address(access.address, size)?;
        let value = self.held(value, T0)?;
        let value = self.pack(dtype, value)?;
        match access.lanes {
            Lanes::Strided { stride: 1, count } if count * size == 4 * self.isa.lanes() => {
                if access.streams { self.stream(to, value) } else { self.spill(to, value) }
            }
            Lanes::Strided { stride: 1, count }
                if !self.has_avx512() || (count * size).is_power_of_two() =>
            {
                self.store_bytes(to, value, count * size)
            }
            Lanes::Strided { stride: 1, .. } | Lanes::Masked(_) if self.has_avx512() => {
                self.select_lanes(access.lanes)?;
                match (size, reach(access.lanes)) {
                    (8, _) => self.asm.vmovupd(to.k1(), zmm(value)),
                    (4, ..=4) => self.asm.vmovups(to.k1(), xmm(value)),
                    (4, ..=8) => self.asm.vmovups(to.k1(), ymm(value)),
                    (4, _) => self.asm.vmovups(to.k1(), zmm(value)),
                    (2, _) => self.asm.vmovdqu16(to.k1(), ymm(value)),
                    _ => self.asm.vmovdqu8(to.k1(), xmm(value)),
                }
            }
            Lanes::Masked(mask) => match self.mask_for(Class::of(Ty::of(dtype)), mask)? {
                mask if self.fills_register(dtype, self.function.lanes) => {
                    self.asm.vmaskmovps(to, ymm(mask), ymm(value))
                }
                mask => self.asm.vmaskmovps(to, xmm(mask), xmm(value)),
            },
            Lanes::Strided { stride, count } => {
                self.asm.lea(rax, to)?;
                self.spill(slot(exchange(0)), value)?;
                self.store_elements(size, count, stride)
            }
            Lanes::Scattered { offsets, mask } => {
                let offsets = self.offsets(offsets, to)?;
                self.load_k1(mask)?;
                match size {
                    8 => self.asm.vscatterdpd(ptr(rax + ymm(offsets) * 8).k1(), zmm(value)),
                    _ => self.asm.vscatterdps(ptr(rax + zmm(offsets) * 4).k1(), zmm(value)),
                }
            }
        }
    }

    /// Stores a whole register past the caches, which can be done only at an aligned address.
    fn stream(&mut self, to: AsmMemoryOperand, value: u8) -> Emitted {
        let (unaligned, mut after) = (self.asm.create_label(), self.asm.create_label());
        self.asm.lea(rax, to)?;
        self.asm.test(al, 4 * self.isa.lanes() as i32 - 1)?;
        self.asm.jnz(unaligned)?;
        sized!(self, |full, _| self.asm.vmovntps(ptr(rax), full(value)))?;
        self.place(&mut after)?;
        self.detours.push(([unaligned, after], value));
        Ok(())
    }

    /// The register that has `value` as elements of `dtype`. It may be `T0`.
    fn pack(&mut self, dtype: DType, value: u8) -> Emitted<u8> {
        match (dtype, dtype.size()) {
            (_, 4..) => return Ok(value),
            (DType::F16, _) => {
                sized!(self, |full, half| self.asm.vcvtps2ph(half(T0), full(value), TO_NEAREST))
            }
            (DType::BF16, _) if self.has_avx512() => {
                self.asm.vpsrld(zmm(T0), zmm(value), 16)?;
                self.asm.vpmovdw(ymm(T0), zmm(T0))
            }
            (_, 2) if self.has_avx512() => self.asm.vpmovdw(ymm(T0), zmm(value)),
            _ if self.has_avx512() => self.asm.vpmovdb(xmm(T0), zmm(value)),
            (_, size) => {
                // Each half of the register is packed into `size` words, and those are joined.
                let first = if dtype == DType::BF16 { 2 } else { 0 };
                let picks = self.bytes(|at| ((at % 16 / size * 4 + first + at % size) % 16) as u8);
                emit!(self, vpshufb T0, value; picks)?;
                self.permute(T0, T0.into(), |word| word / size * 4 + word % size)
            }
        }
        .map(|()| T0)
    }

    /// Stores up to 32 bytes, in pieces. A masked store is slow on many processors.
    fn store_bytes(&mut self, to: AsmMemoryOperand, mut from: u8, bytes: usize) -> Emitted {
        pieces(bytes).try_for_each(|(at, size)| {
            if at == 16 {
                self.asm.vextractf128(xmm(T1), ymm(from), 1)?;
                from = T1;
            }
            let (to, lane) = (to + at, at % 16 / size);
            match size {
                32 => self.asm.vmovups(to, ymm(from)),
                16 => self.asm.vmovups(to, xmm(from)),
                8 => self.asm.vmovsd(to, xmm(from)),
                4 => self.asm.vextractps(to, xmm(from), lane),
                2 => self.asm.vpextrw(to, xmm(from), lane),
                _ => self.asm.vpextrb(to, xmm(from), lane),
            }
        })
    }

    /// Copies elements one by one from the first exchange, to `rax` and every `stride` after it.
    fn store_elements(&mut self, size: usize, count: usize, stride: i32) -> Emitted {
        (0..count as i32).map(|lane| lane * size as i32).try_for_each(|at| {
            let (to, from) = (rax + at * stride, slot(exchange(0)) + at);
            match size {
                8 => self.asm.mov(rdx, from).and_then(|()| self.asm.mov(to, rdx)),
                4 => self.asm.mov(edx, from).and_then(|()| self.asm.mov(to, edx)),
                2 => self.asm.movzx(edx, word_ptr(from)).and_then(|()| self.asm.mov(to, dx)),
                _ => self.asm.movzx(edx, byte_ptr(from)).and_then(|()| self.asm.mov(to, dl)),
            }
        })
    }
}

/// How many of the first lanes may be accessed. A masked move pays for each cache line that its
/// register spans, so it takes the narrowest that holds them.
fn reach(lanes: Lanes) -> usize {
    if let Lanes::Strided { count, .. } = lanes { count } else { usize::MAX }
}
